"""Prepares episodes for the stores of their tasks."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors, nest
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes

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
  return joined.replace(facts={'task': np.full(len(joined), task)})


def bare(
  episodes: Episodes, visible: Visible | None, **fields: Any
) -> Episodes:
  """Drops extras, policy info and what isn't visible; replaces `fields`."""
  observation = episodes.observation
  if visible:
    observation = visible(nest.map(np.copy, observation))
    if observation is None:
      raise errors.InputError('visible must return observations, not None.')
  fields = {'observation': observation, 'extras': {}, **fields}
  return episodes.replace(policy_info=(), **fields)


def without_filler(episodes: Episodes) -> Episodes:
  """Drops each step whose next observation is unknown."""
  if not (filler := episodes.facts['filler']).any():
    return episodes
  return assembly.truncate(episodes, episodes.lengths - 1 - filler)
