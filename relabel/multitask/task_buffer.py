"""`TaskBuffer`: transitions and contexts, as in PEARL (Rakelly et al. 2019)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, rewards
from relabel.goals import source as source_lib
from relabel.multitask import intake, reader, stores
from relabel.sampling import around, reading, sampler
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import store as store_lib
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rules


class TaskBuffer(stores.MultiStoreBuffer):
  """Keeps a replay store and a context store for each task.

  Tasks are whole numbers from 0, and need no declaring. Any thread may call any
  method.

  Args:
    capacity: The frames that each task's replay store holds.
    context_capacity: The same for its context store; by default `capacity`.
    context_reward: The reward that contexts show, if not the stored one: a
      reward to score steps with, or the name of a column of `extras`. The
      stored reward then never enters a context store.
    layout: Where the goals are, if `context_reward` reads them.
    next_observation: Whether a context's features end with it.
    visible: Maps observations [N, ...] to the part that batches and contexts
      show, such as all but the goal. Rewards still see the whole. Only that
      part is stored, unless there is a `hindsight`.
    hindsight: Gives the steps of the replay stores new goals as they are
      sampled, each from its own task's episodes. Contexts keep their goals.
    relabel_probability: The chance that a step gets a new goal; 0.8 by default.
      It is also an attribute.
    seed: Fixes the batches, given the same order of calls.
  """

  def __init__(
    self,
    capacity: int,
    *,
    context_capacity: int | None = None,
    context_reward: rewards.Reward | str | None = None,
    layout: layouts.Layout | None = None,
    next_observation: bool = False,
    visible: intake.Visible | None = None,
    hindsight: hindsight_lib.Hindsight | None = None,
    relabel_probability: float = buffer_lib.DEFAULTS['relabel_probability'],
    seed: int | None = None,
  ) -> None:
    if not isinstance(context_reward, str):
      intake.check_function('context_reward', context_reward)
    intake.check_function('visible', visible)
    layouts.check(layout)
    self._reward = context_reward
    self._layout = layout
    self._next_observation = bool(next_observation)
    self._visible = visible
    self._relabeling = intake.Relabeling(hindsight, visible=visible)
    self.relabel_probability = relabel_probability
    kind = 'a reward' if callable(context_reward) else repr(context_reward)
    settings = {
      'context_reward': kind,
      'next_observation': self._next_observation,
    }
    if hindsight:
      settings['hindsight'] = f'one with unsafe_key={hindsight.unsafe_key!r}'
    super().__init__(
      {
        'replay': capacity,
        'context': capacity if context_capacity is None else context_capacity,
      },
      settings,
      seed,
    )

  @property
  def relabel_probability(self) -> float:
    """The chance that a sampled step gets a new goal, given a hindsight."""
    return self._relabeling.probability

  @relabel_probability.setter
  def relabel_probability(self, value: float) -> None:
    value = errors.number('relabel_probability', value, 0, 1)
    self._relabeling.probability = value

  def add(
    self,
    episodes: Episodes | Iterable[Episodes],
    task: int | None = None,
    *,
    replay: bool = True,
    context: bool = True,
  ) -> None:
    """Stores all the episodes or, after an error, none.

    Args:
      episodes: Whole episodes, or chunks of them.
      task: Theirs; by default each one's `facts['task']`.
      replay: Whether they go into the replay store.
      context: Whether they go into the context store.
    """
    if not (replay or context):
      raise errors.InputError(
        'With replay and context both off, nothing is stored. Turn one on.'
      )
    joined = intake.with_tasks(episodes, task)
    if joined is None:
      return
    whole = None
    if self._relabeling.hindsight:
      joined, whole = self._relabeling.prepare(joined)
    source = source_lib.EpisodeSource(joined, self._layout)
    bare = intake.bare(joined, self._visible)
    parts = {'replay': bare if whole is None else whole} if replay else {}
    if context:
      parts['context'] = self._for_context(source, bare)
    self._add(parts)

  def sample(
    self, tasks: stores.Tasks, batch_size: int = 256
  ) -> stores.Transitions:
    """Returns uniform steps [task, batch_size, ...] of the replay stores."""
    errors.whole_number('batch_size', batch_size)
    with self._lock:
      samplers = self._stores['replay'].samplers(tasks, self._sampler)
    relabeling = self._relabeling
    batch = stores.sample(list(map(relabeling.updated, samplers)), batch_size)
    outer = len(samplers), batch_size
    return batch._replace(
      observation=relabeling.shown(batch.observation, outer),
      next_observation=relabeling.shown(batch.next_observation, outer),
    )

  def sample_context(self, tasks: stores.Tasks, size: int = 64) -> np.ndarray:
    """Returns independent, uniform steps as float32 [task, size, features]."""
    errors.whole_number('size', size)
    with self._lock:
      parts = [
        self._features(store, store.draw_steps(self._rng, size))
        for store in self._stores['context'].filled(tasks)
      ]
    return np.stack(parts)

  def sample_sequence(
    self, tasks: stores.Tasks, size: int = 64
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns a context of consecutive steps of one episode, for each task.

    The episode is drawn in proportion to its steps, and the start uniformly
    from those where `size` steps fit. A shorter episode is given whole.

    Args:
      tasks: One task, or many.
      size: The steps in a sequence.

    Returns:
      float32 [task, size, features], with zeros after a short episode; and a
      float32 mask [task, size] that is 1 for real steps.
    """
    offsets = range(errors.whole_number('size', size))
    firsts, lefts = [], []
    with self._lock:
      filled = self._stores['context'].filled(tasks)
      for store in filled:
        first, steps = self._draw_sequence(store, size)
        firsts.append(first)
        lefts.append(steps - 1)
      frames, mask = around.ahead(np.array(firsts), np.array(lefts), offsets)
      features = np.stack(list(map(self._features, filled, frames)))
    features[~mask] = 0
    return features, mask.astype(np.float32)

  def clear_context(self, tasks: stores.Tasks | None = None) -> None:
    """Empties the context stores of `tasks`; by default, of every task."""
    self._clear(['context'], tasks)

  def num_steps(self, *, context: bool = False) -> dict[int, int]:
    """Returns the steps in each replay or context store that has any."""
    with self._lock:
      return self._stores['context' if context else 'replay'].num_steps()

  def _sampler(self, store: store_lib.Store) -> sampler.Sampler:
    return self._relabeling.sampler(store, self._rng)

  def _open_reader(self) -> reading.Reader:
    return reader.TasksReader(
      lambda: self._filled('replay'), self._rng, self._relabeling
    )

  def _learned(self) -> dict[str, Any]:
    return {'goes_on': True} if self._relabeling.intake.goes_on else {}

  def _restore_learned(self, state: dict[str, Any]) -> None:
    self._relabeling.intake.goes_on = 'goes_on' in state

  def _draw_sequence(
    self, store: store_lib.Store, size: int
  ) -> tuple[int, int]:
    """Returns where a sequence begins, and its episode's steps from there."""
    at = store.draw_steps(self._rng, 1).item()
    before = store.columns.time.item(at)
    steps = before + store.columns.steps_to_end.item(at)
    skipped = int(self._rng.integers(max(steps - size, 0) + 1))
    return at - before + skipped, steps - skipped

  def _for_context(
    self, source: source_lib.EpisodeSource, bare: Episodes
  ) -> Episodes:
    fields = {'observation': bare.observation, 'action': bare.action}
    for name, column in nest.named(fields).items():
      if column.dtype.kind not in 'biuf':
        raise errors.InputError(
          f'A context is made of numbers, but {name} is {column.dtype}. Leave '
          'it out with visible=..., or add with context=False.'
        )
    reward = self._context_rewards(source).astype(np.float32)
    episodes = bare.replace(reward=reward)
    # A step into a filler boundary can be neither scored nor shown in full.
    if self._next_observation or callable(self._reward):
      return intake.without_filler(episodes)
    return episodes

  def _context_rewards(self, source: source_lib.EpisodeSource) -> np.ndarray:
    """Returns [num_frames]."""
    episodes, name = source.episodes, self._reward
    if name is None:
      return episodes.reward
    if not isinstance(name, str):
      frame, reward = source.real_steps(), np.zeros_like(episodes.reward)
      reward[frame], _ = rules.Rules(name).score(source, frame, None)
      return reward
    column = episodes.extras.get(name)
    if (
      not isinstance(column, np.ndarray)
      or column.ndim != 1
      or column.dtype.kind not in 'biuf'
      or not np.isfinite(np.delete(column, episodes.boundaries)).all()
    ):
      raise errors.InputError(
        f'context_reward needs extras[{name!r}], one finite number a step. The '
        f'episodes have the extras {nest.row_types(episodes.extras)}.'
      )
    if (episodes.facts['id'] != episodes.facts['source_id']).any():
      raise errors.InputError(
        f'These are relabeled copies, whose extras[{name!r}] is still that of '
        "the original's goal. Pass a reward as context_reward, with a layout."
      )
    return column

  def _features(
    self, store: store_lib.Store, position: np.ndarray
  ) -> np.ndarray:
    """Returns float32 [N, features] for the steps at `position` [N]."""
    step = stores.transitions(store, position)
    after = step.next_observation if self._next_observation else ()
    leaves = nest.flatten((step.observation, step.action, step.reward, after))
    columns = [leaf.reshape(len(position), -1) for leaf in leaves]
    return np.concatenate(columns, axis=1, dtype=np.float32)
