"""Frames: the fields of a TF-Agents `Trajectory`, as NumPy columns."""

from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest

# The values of `tf_agents.trajectories.StepType`.
FIRST, MID, LAST = 0, 1, 2


class Frames(NamedTuple):
  """A `Trajectory` that needs no TensorFlow. Leaves share their first axes."""

  step_type: np.ndarray
  observation: nest.Nest
  action: nest.Nest
  policy_info: nest.Nest
  next_step_type: np.ndarray
  reward: nest.Nest
  discount: np.ndarray


def as_frames(trajectory: Any) -> Frames:
  """Converts anything with the fields of a `Trajectory`, sharing its arrays."""
  missing = [name for name in Frames._fields if not hasattr(trajectory, name)]
  if missing:
    raise errors.InputError(
      f'Expected a Trajectory, but got a {type(trajectory).__name__} with no '
      f'{", ".join(missing)}. `trajectory.from_transition` makes one from a '
      'transition.'
    )
  return Frames(
    *[nest.to_numpy(getattr(trajectory, name)) for name in Frames._fields]
  )


def as_trajectory(frames: Frames) -> Any:
  """Returns a real `Trajectory` of the same arrays. Imports TensorFlow."""
  from tf_agents.trajectories import trajectory

  return trajectory.Trajectory(*frames)


def check_columns(columns: nest.Nest, outer: tuple[int, ...], of: str) -> None:
  """Checks that every leaf's shape begins with `outer`."""
  for name, column in nest.named(columns).items():
    if column.shape[: len(outer)] != outer:
      raise errors.InputError(
        f'{name} has shape {column.shape}, but must begin with {outer}: one '
        f'entry for each {of}.'
      )


def continues(before: Frames, step_type: np.ndarray) -> np.ndarray:
  """Says whether a frame of `step_type` goes on from each frame of `before`."""
  return (
    (before.next_step_type == step_type)
    & (before.step_type != LAST)
    & (step_type != FIRST)
  )


def gather_episodes(
  frames: Frames, index: np.ndarray, boundaries: np.ndarray
) -> Frames:
  """Gathers frames, and makes some of them the boundary of an episode.

  Args:
    frames: Columns of shape [N, ...].
    index: [M], the frames to take.
    boundaries: Positions in `index`, each after a step. Their observation is
      kept, their action and policy info repeat that step's, their reward is 0
      and their discount 1.

  Returns:
    New columns of shape [M, ...].
  """
  result = nest.take(frames, index)
  for column in nest.flatten((result.action, result.policy_info)):
    column[boundaries] = column[boundaries - 1]
  result.next_step_type[boundaries - 1] = LAST
  mark_boundaries(result, boundaries)
  return result


def mark_boundaries(frames: Frames, where: Any, discount: float = 1) -> None:
  """Gives `frames[where]` the types, reward and discount of a boundary."""
  frames.step_type[where] = LAST
  frames.next_step_type[where] = FIRST
  frames.discount[where] = discount
  single = isinstance(frames.reward, np.ndarray)
  for column in [frames.reward] if single else nest.flatten(frames.reward):
    column[where] = 0


def lengths_of(frames: Frames) -> np.ndarray:
  """Returns the number of frames in each of the whole episodes in `frames`."""
  return np.diff((frames.step_type == LAST).nonzero()[0], prepend=-1)
