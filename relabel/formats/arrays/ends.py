"""Says where episodes end, from each way in which columns mark that.

Each `from_` function returns the rows of each episode, as int64 [episodes]. An
episode always ends with the last row. `name` is for messages.
"""

import numpy as np

from relabel.episodes import errors


def flags(name: str, values: np.ndarray) -> np.ndarray:
  """Returns a column of 0 and 1 as bool [rows]."""
  values = values.reshape(-1)
  if (bad := (values != 0) & (values != 1)).any():
    raise errors.InputError(
      f'{name} holds {values[bad][0]}. Use 1 in the rows that it marks, else 0.'
    )
  return values != 0


def from_ends(name: str, values: np.ndarray) -> np.ndarray:
  """Takes a column that is 1 in the last row of each episode."""
  is_last = flags(name, values)
  is_last[-1:] = True
  return np.diff(is_last.nonzero()[0], prepend=-1)


def from_starts(name: str, values: np.ndarray) -> np.ndarray:
  """Takes a column that is 1 in the first row of each episode."""
  return from_ends(name, np.roll(flags(name, values), -1))


def from_indices(name: str, values: np.ndarray) -> np.ndarray:
  """Takes a column that names the episode of each row."""
  values = values.reshape(-1)
  sizes = from_ends(name, values != np.roll(values, -1))
  return sizes


def from_lengths(name: str, values: np.ndarray, rows: int) -> np.ndarray:
  """Takes the rows of each episode, which must add up to `rows`."""
  values = np.reshape(values, -1)
  if not (_are_counts(values, rows) and values.astype(np.int64).sum() == rows):
    raise errors.InputError(
      f'{name} must be whole numbers, 1 or more, that add up to the {rows:,} '
      'rows of actions. Correct it.'
    )
  return values.astype(np.int64)


def from_stops(name: str, values: np.ndarray, rows: int) -> np.ndarray:
  """Takes cumulative ends: the row after each episode, up to `rows`."""
  values = np.reshape(values, -1)
  if _are_counts(values, rows):
    sizes = np.diff(values.astype(np.int64), prepend=0)
    if (sizes > 0).all() and sizes.sum() == rows:
      return sizes
  raise errors.InputError(
    f'{name} must be whole numbers that rise from 1 or more to the {rows:,} '
    'rows of actions: the row after each episode. Correct it.'
  )


def _are_counts(values: np.ndarray, rows: int) -> bool:
  return bool(
    values.dtype.kind in 'iuf'
    and ((values >= 1) & (values <= rows)).all()
    and (values % 1 == 0).all()
  )
