"""Prepares episodes for the stores of their tasks, and for relabeling."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors, nest
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes
from relabel.goals import labels, layouts, strategies, values
from relabel.goals import source as source_lib
from relabel.sampling import intake, reading, store_source
from relabel.sampling import sampler as sampler_lib
from relabel.sampling import store as store_lib
from relabel.transforms import hindsight as hindsight_lib

# Maps observations [N, ...] to the part of them that a learner may see.
Visible = Callable[[nest.Nest], nest.Nest]


def check_function(name: str, value: Any) -> None:
  if value is not None:
    errors.instance(name, value, '__call__')


def with_tasks(
  episodes: Episodes | Iterable[Episodes], task: int | None
) -> Episodes | None:
  """Joins chunks, and gives each episode its task. None if there is none."""
  if task is not None:
    task = errors.whole_number('task', task, 0)
  chunks = [chunk for chunk in episodes_lib.chunks_of(episodes) if len(chunk)]
  if not chunks:
    return None
  joined = Episodes.concatenate(chunks)
  known = joined.facts['task']
  if task is None:
    if known.min() < 0:
      raise errors.InputError(
        f'The episode with id {joined.facts["id"][known.argmin()]} has no '
        "task. Pass task=..., set facts['task'], or apply PresetTasks first."
      )
    return joined
  if len(other := known[(known >= 0) & (known != task)]):
    raise errors.InputError(
      f"Got task={task}, but an episode's facts['task'] is {other[0]}. Leave "
      'out the argument, or change the fact.'
    )
  tasks = np.full(len(joined), task)
  return joined.replace(facts={**joined.facts, 'task': tasks})


def bare(
  episodes: Episodes, visible: Visible | None, **fields: Any
) -> Episodes:
  """Drops extras, policy info and what isn't visible; replaces `fields`."""
  observation = _seen(episodes.observation, visible)
  fields = {'observation': observation, 'extras': {}, **fields}
  return episodes.replace(policy_info=(), **fields)


def _seen(observation: nest.Nest, visible: Visible | None) -> nest.Nest:
  if not visible:
    return observation
  if (result := visible(nest.map(np.copy, observation))) is None:
    raise errors.InputError('visible must return observations, not None.')
  return nest.to_numpy(result)


def without_filler(episodes: Episodes) -> Episodes:
  """Drops each step whose next observation is unknown."""
  if not (filler := episodes.facts['filler']).any():
    return episodes
  return assembly.truncate(episodes, episodes.lengths - 1 - filler)


class Relabeling:
  """What a buffer of tasks does for its hindsight; with none, nothing.

  A new goal is read from whole observations and written into them. So with a
  hindsight they are stored whole, and `visible` is applied to each batch. For
  the arguments see `TaskBuffer`.

  Attributes:
    intake: Audits and scores episodes, and knows whether the task goes on.
  """

  def __init__(
    self,
    hindsight: hindsight_lib.Hindsight | None = None,
    probability: float = 0.0,
    visible: Visible | None = None,
  ) -> None:
    self.intake = intake.Intake(hindsight, None, (), None)
    if hindsight:
      strategies.check_draws(hindsight.strategy)
    self.hindsight, self.probability = hindsight, probability
    self._visible = visible if hindsight else None

  def prepare(self, episodes: Episodes) -> tuple[Episodes, Episodes]:
    """Audits episodes. Returns them with rewards, and as they are stored."""
    (part,) = self.intake.prepare([episodes], None)
    if part.failure:
      raise part.failure
    if self._visible:
      self._check_goal_is_visible(part.source)
    index = store_source.index_columns(part.source, always=True)
    scored = part.source.episodes
    return scored, bare(scored, None, extras=index)

  def without_index(self, episodes: Episodes) -> Episodes:
    """Gives stored episodes the extras that they came with."""
    if not self.hindsight:
      return episodes
    episodes = reading.without_index(episodes, self.intake.unsafe_key)
    crashes = episodes.extras.get(labels.CRASH)
    if crashes is not None and not crashes.any():
      return episodes.replace(extras={})
    return episodes

  def sampler(
    self,
    store: store_lib.Store,
    rng: np.random.Generator,
    gamma: float | None = None,
  ) -> sampler_lib.Sampler:
    return sampler_lib.Sampler(store, self.hindsight, gamma=gamma, seed=rng)

  def updated(self, sampler: sampler_lib.Sampler) -> sampler_lib.Sampler:
    """Returns the sampler, with the settings that may change during a run."""
    sampler.relabel_probability = self.probability
    sampler.goes_on = self.intake.goes_on
    return sampler

  def shown(self, observation: nest.Nest, outer: tuple[int, ...]) -> nest.Nest:
    """Returns the visible part of sampled observations [*outer, ...]."""
    if not self._visible:
      return observation
    count, rank = math.prod(outer), len(outer)
    rows = nest.map(lambda x: x.reshape(count, *x.shape[rank:]), observation)
    rows = _seen(rows, self._visible)
    return nest.map(lambda x: x.reshape(outer + x.shape[1:]), rows)

  def _check_goal_is_visible(self, source: source_lib.EpisodeSource) -> None:
    """Raises if giving frames other goals changes nothing that is visible."""
    frame = np.arange(source.episodes.num_frames)
    old = source.desired(frame)
    new = values.cast(source.achieved(frame), old)
    if not len(frame := frame[values.differ(old, new)]):
      return
    frame = frame[:: len(frame) // 256 + 1]
    before, after = (
      nest.take(source.episodes.observation, frame) for _ in 'ab'
    )
    layout: Any = source.layout
    after = layouts.set_goal(layout, after, nest.take(new, frame))
    seen = [nest.flatten(_seen(x, self._visible)) for x in (before, after)]
    if all(a.tobytes() == b.tobytes() for a, b in zip(*seen, strict=True)):
      raise errors.InputError(
        'visible hides the goal, so a relabeled step would be rewarded for a '
        "goal that the learner can't see. Keep the goal visible, or leave out "
        'the hindsight and get other goals as tasks from PresetTasks.'
      )
