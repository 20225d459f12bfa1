"""Finds the `Reader` of any buffer. Only TF-Agents' buffers load TensorFlow."""

from typing import Any

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.sampling import reading

KINDS = (
  'a uniform or episodic replay buffer, a HindsightReplayBuffer, a GoalBuffer, '
  'a TaskBuffer or a HierarchyBuffer'
)


def find(buffer: Any) -> reading.Reader | None:
  """Returns a buffer's reader, or None. A Reverb buffer is an error."""
  if hasattr(buffer, '_open_reader'):
    return buffer._open_reader()
  if not hasattr(buffer, 'data_spec'):
    return None
  from relabel.replay import datasets

  return datasets.reader_of(buffer)


def require(buffer: Any, purpose: str, otherwise: str) -> reading.Reader:
  """Does `find`, or says that `purpose` takes a buffer, or else `otherwise`."""
  if (reader := find(buffer)) is None:
    raise errors.InputError(
      f"Can't {purpose} a {type(buffer).__name__}. Pass {KINDS}. {otherwise}"
    )
  return reader


def read_episodes(
  replay_buffer: Any,
  *,
  last_step: Any = None,
  boundary_terminates: bool = False,
) -> Episodes:
  """Returns a copy of the episodes in a buffer, oldest first.

  A uniform buffer is read row by row, and a buffer of many tasks task by task.

  Args:
    replay_buffer: Any buffer but Reverb's. It is not changed.
    last_step: The `TimeStep` that the driver returned. It holds the observation
      after each row's last frame, which a TF-Agents buffer may still lack.
    boundary_terminates: As in `Episodes.from_trajectory`.
  """
  otherwise = 'For frames that you hold, call `Episodes.from_trajectory`.'
  reader = require(replay_buffer, 'read episodes from', otherwise)
  return reader.episodes(last_step, boundary_terminates)
