"""Gives episodes from any source the nests and dtypes that a buffer stores."""

from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, matching, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames


def of_episodes(episodes: Episodes) -> Frames:
  """Returns no frames, in the types that a buffer keeps for these episodes."""
  fields = episodes.observation, episodes.action
  return _empty(*fields, episodes.reward.shape[1:])


def of_env(env: Any) -> Frames:
  """Returns the same for a Gymnasium environment, single or vector."""
  from gymnasium.vector import utils

  single = 'single_' if hasattr(env, 'single_action_space') else ''
  observation, action = (
    utils.create_empty_array(getattr(env, f'{single}{name}_space'), 1)
    for name in ('observation', 'action')
  )
  return _empty(observation, action, ())


def _empty(observation: Any, action: Any, reward_shape: Any) -> Frames:
  observation, action = nest.map(
    lambda column: np.zeros((0, *column.shape[1:]), column.dtype),
    (observation, action),
  )
  kinds, discount = np.zeros(0, np.int32), np.zeros(0, np.float32)
  reward = np.zeros((0, *reward_shape), np.float32)
  return Frames(kinds, observation, action, (), kinds, reward, discount)


class Fields:
  """The types of a buffer's frames."""

  def __init__(self, like: Frames) -> None:
    self._like, self._pack = nest.named(like), nest.packer(like)
    self._match = matching.matcher(like, any_length=True)

  def conform(self, episodes: Episodes) -> Episodes:
    """Returns the episodes with `convert` applied to their frames."""
    return episodes_lib.unchecked(
      self.convert(episodes.frames),
      episodes.lengths,
      episodes.extras,
      episodes.facts,
    )

  def convert(self, frames: Frames) -> Frames:
    """Drops `policy_info`, and gives numbers the widths that are stored."""
    if leaves := self._match(frames):
      return self._pack(leaves)
    given = nest.named(frames._replace(policy_info=()))
    same = given.keys() == self._like.keys()
    for name, like in self._like.items():
      if (column := given.get(name)) is None:
        continue
      if column.dtype != like.dtype:
        column = given[name] = _cast(name, column, like.dtype)
      same &= column.dtype == like.dtype and column.shape[1:] == like.shape[1:]
    if not same and (
      problem := nest.differences(*map(nest.row_types, (given, self._like)))
    ):
      raise errors.InputError(
        f"These steps don't match the buffer's: {problem} in the buffer. Use "
        'another buffer, or convert episodes with '
        '`episodes.replace(observation=..., action=...)`.'
      )
    return self._pack([given[name] for name in self._like])


def _cast(name: str, column: np.ndarray, dtype: np.dtype) -> np.ndarray:
  """Returns the column in `dtype`, unless that would change what it means."""
  kinds = column.dtype.kind + dtype.kind
  if kinds == 'ff' or (name in ('reward', 'discount') and kinds[0] in 'biu'):
    return column.astype(dtype)
  if set(kinds) <= set('iu'):
    result = column.astype(dtype)
    return result if np.array_equal(result, column) else column
  return column
