"""`HierarchyBuffer`: batches for a policy that sets subgoals, and one below."""

from collections.abc import Callable, Iterable

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, rewards, values
from relabel.goals import source as source_lib
from relabel.multitask import intake, low_level, reader, stores
from relabel.sampling import reading
from relabel.sampling import store as store_lib
from relabel.transforms import rules


class HierarchyBuffer(stores.MultiStoreBuffer):
  """Keeps each task's episodes step by step, and period by period.

      period = 3    s0  s1  s2  s3  s4  s5  s6  s7  s8
      subgoal       g0  g0  g0  g1  g1  g1  g2  g2
      high level    s0 -------> s3 -------> s6 ---> s8

  Any thread may call any method.

  Args:
    capacity: The frames that each task's store holds, at each level. The high
      level needs one for each period, so it reaches further back.
    layout: Where an observation shows what is achieved, and takes a subgoal.
    reward: The low level's: it scores a step under a subgoal.
    period: A subgoal is set every this many steps, from an episode's first.
    subgoal: Maps `Episodes` to the subgoal that each frame was given,
      [num_frames, ...], as in `lambda episodes: episodes.policy_info`. A
      goal of several arrays has the nest of the layout's desired goal.
    terminate: Whether a low-level step that reaches its subgoal gets discount
      0.
    gamma: The discount for each step inside a high-level move.
    visible: Maps observations [N, ...] to the high level's states.
    seed: Fixes the batches, given the same order of calls.
  """

  def __init__(
    self,
    capacity: int,
    layout: layouts.Layout,
    reward: rewards.Reward,
    *,
    period: int,
    subgoal: Callable[[Episodes], values.Goals],
    terminate: bool = False,
    gamma: float = 1.0,
    visible: intake.Visible | None = None,
    seed: int | None = None,
  ) -> None:
    errors.instance('layout', layout, 'achieved', 'desired', 'set_goal')
    errors.instance('reward', reward, '__call__')
    errors.instance('subgoal', subgoal, '__call__')
    intake.check_function('visible', visible)
    self._layout = layout
    self._rules = rules.Rules(reward, bool(terminate))
    self._period = errors.whole_number('period', period)
    self._subgoal = subgoal
    self._gamma = errors.number('gamma', gamma, 0, 1)
    self._visible = visible
    super().__init__(
      {'low-level': capacity, 'high-level': capacity},
      {'period': self._period, 'gamma': self._gamma},
      seed,
    )

  def add(
    self, episodes: Episodes | Iterable[Episodes], task: int | None = None
  ) -> None:
    """Stores all the episodes or, after an error, none.

    Args:
      episodes: Whole episodes, or chunks of them.
      task: Theirs; by default each one's `facts['task']`.
    """
    joined = intake.with_tasks(episodes, task)
    if joined is None:
      return
    source = source_lib.EpisodeSource(joined, self._layout)
    given = self._subgoals(source)
    low = intake.bare(joined, None, extras={'subgoal': given})
    high = self._periods(source, given)
    self._add({'low-level': intake.without_filler(low), 'high-level': high})

  def sample_low(
    self, batch_size: int = 256, *, relabel_probability: float = 0.0
  ) -> stores.Transitions:
    """Returns steps [batch_size, ...], uniform over those of all tasks.

    Both observations hold the subgoal as their desired goal.

    Args:
      batch_size: How many.
      relabel_probability: The chance that a step's subgoal is replaced by what
        its period achieved in the end.
    """
    _check_batch(batch_size, relabel_probability)
    with self._lock:
      if not (filled := self._filled('low-level')):
        raise errors.InputError(
          'The low-level store is empty for every task. Add a whole episode.'
        )
      counts, _ = stores.share_out(filled, self._rng, batch_size)
      samplers = self._stores['low-level'].samplers(counts, self._low_sampler)
    parts = [
      each.transitions(count, relabel_probability)
      for each, count in zip(samplers, counts.values(), strict=True)
    ]
    return nest.take(nest.concatenate(parts), self._rng.permutation(batch_size))

  def sample_high(
    self,
    tasks: stores.Tasks,
    batch_size: int = 256,
    *,
    relabel_probability: float = 0.0,
  ) -> stores.Transitions:
    """Returns uniform periods [task, batch_size, ...]; actions are subgoals.

    Args:
      tasks: One task, or many.
      batch_size: How many periods of each.
      relabel_probability: The chance that a subgoal is replaced by the one
        achieved, as in Levy et al. 2019. The reward stays.
    """
    _check_batch(batch_size, relabel_probability)
    parts = []
    with self._lock:
      for store in self._stores['high-level'].filled(tasks):
        start = store.draw_steps(self._rng, batch_size)
        swap = self._rng.random(batch_size) < relabel_probability
        parts.append(stores.transitions(store, start))
        achieved = nest.take(store.columns.extras['achieved'], start[swap])
        low_level.put_goals(parts[-1].action, swap, achieved)
    return stores.stack(parts)

  def num_periods(self) -> dict[int, int]:
    """Returns the high-level moves of each task that has any."""
    with self._lock:
      return self._stores['high-level'].num_steps()

  def _open_reader(self) -> reading.Reader:
    return reader.TasksReader(lambda: self._filled('low-level'), self._rng)

  def _low_sampler(self, store: store_lib.Store) -> low_level.LowLevelSampler:
    return low_level.LowLevelSampler(
      store, self._layout, self._rules, self._period, self._rng
    )

  def _subgoals(self, source: source_lib.EpisodeSource) -> values.Goals:
    """Returns the checked subgoals [num_frames, ...]."""
    episodes = source.episodes
    if (headless := episodes.facts['headless']).any():
      raise errors.InputError(
        f'The episode with id {episodes.facts["id"][headless][0]} lacks its '
        'first steps, so where its periods begin is unknown. Add '
        "episodes[~episodes.facts['headless']]."
      )
    given = nest.map(np.array, values.convert(self._subgoal(episodes)))
    frame, last = np.arange(episodes.num_frames), episodes.boundaries
    for part in values.parts(given) or [np.zeros(0)]:
      if part.dtype.kind not in 'biuf' or part.shape[:1] != frame.shape:
        raise errors.InputError(
          f'subgoal returned {part.dtype}{list(part.shape)}. Return goals of '
          f'numbers, with a row for each of the {len(frame)} frames.'
        )
      part[last] = part[last - 1]  # A boundary's subgoal is never acted on.
    given = values.cast(given, source.desired(episodes.starts))
    if values.first_not_finite(given) is not None:
      raise errors.InputError(
        'A subgoal is NaN or infinite. Mend or drop its episode.'
      )
    time, keys = source.time(frame), values.keys(given)
    changed = keys != keys[frame - 1]
    if len(wrong := frame[changed & (time % self._period > 0)]):
      episode = episodes.boundaries.searchsorted(wrong[0])
      raise errors.InputError(
        f'The subgoal changes at step {time[wrong[0]]} of the episode with id '
        f'{episodes.facts["id"][episode]}, inside a period of {self._period}. '
        'Check period and subgoal; give subgoals as absolute goals.'
      )
    return given

  def _periods(
    self, source: source_lib.EpisodeSource, given: values.Goals
  ) -> Episodes:
    """Returns episodes of one step a period, with `extras['achieved']`."""
    episodes, period = source.episodes, self._period
    lengths = (episodes.lengths - 2) // period + 2
    last = episodes.boundaries.repeat(lengths)
    first = episodes.starts.repeat(lengths) + period * ranges.spans(0, lengths)
    first = np.minimum(first, last)
    end = np.minimum(first + period, last)

    reward, discount = np.zeros(len(first)), np.ones(len(first))
    for time in range((end - first).max()):
      going = (first + time < end).nonzero()[0]
      frame = first[going] + time
      reward[going] += discount[going] * episodes.reward[frame]
      discount[going] *= self._gamma * episodes.discount[frame].astype(float)

    achieved = values.cast(source.achieved(end), given)
    unknown = (end == last) & episodes.facts['filler'].repeat(lengths)
    low_level.put_goals(achieved, unknown, nest.take(given, first[unknown]))
    states = intake.bare(episodes, self._visible, action=given)
    frames = frames_lib.gather_episodes(
      states.frames, first, lengths.cumsum() - 1
    )
    # Sums of whole numbers would overflow, or lose their discount.
    floats = np.result_type(episodes.reward, episodes.discount, np.float32)
    frames = frames._replace(
      reward=reward.astype(floats), discount=discount.astype(floats)
    )
    return Episodes(
      frames, lengths, extras={'achieved': achieved}, facts=episodes.facts
    )


def _check_batch(batch_size: int, relabel_probability: float) -> None:
  errors.whole_number('batch_size', batch_size)
  errors.number('relabel_probability', relabel_probability, 0, 1)
