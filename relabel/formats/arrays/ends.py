"""Says where episodes end, from each way in which columns mark that.

Each `from_` function returns the rows of each episode, as int64 [episodes]. An
episode always ends with the last row. `name` is for messages. `find` picks the
way from the names in a table, and `autoreset` judges what the ends hold.
"""

from collections.abc import Collection

import numpy as np

from relabel.episodes import errors, ranges
from relabel.formats import columns, names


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
  return from_ends(name, values != np.roll(values, -1))


def from_counter(name: str, values: np.ndarray) -> np.ndarray:
  """Takes a column that counts the rows of each episode."""
  values = values.reshape(-1)
  if values.dtype.kind in 'iuf' and len(values):
    is_first = values == values.min()
    counts = np.diff(values.astype(float))[~is_first[1:]] == 1
    if counts.all() and is_first[1:].any() and not is_first.all():
      return from_starts(name, is_first)
  raise errors.InputError(
    f'{name} must count up by 1, and start over with each episode. Correct it.'
  )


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


def as_marks(sizes: np.ndarray) -> np.ndarray:
  """Returns [rows], true in the last row of each episode."""
  result = np.zeros(sizes.sum(), bool)
  result[sizes.cumsum() - 1] = True
  return result


def limited(sizes: np.ndarray, limit: int) -> np.ndarray:
  """Returns [rows], true in every `limit`-th row of each episode."""
  return (ranges.spans(np.ones_like(sizes), sizes) % limit) == 0


def find(
  table: columns.Table, rows: int, chosen: Collection[str]
) -> dict[str, np.ndarray]:
  """Reads the columns of `names.MARKS`.

  Args:
    table: Columns that can be rewound.
    rows: How many steps they hold.
    chosen: Names that the caller mapped. These are read or refused. Others are
      read if they fit, and if no `timeouts` or `done` gives the ends already.
      With no `terminals`, `timeouts` is only a part of `dones`.

  Returns:
    For each name that was used, [rows]: true in the last row of each episode.
  """
  is_marked = 'timeouts' in table or 'done' in table
  needed = {'done'} if 'terminals' in table else {'done', 'dones'}
  result = {}
  for kind, others in names.MARKS.items():
    for name in table.keys() & {kind, *others}:
      if name in chosen or name in needed or not is_marked:
        try:
          result[name] = _marks(kind, name, table[name], rows)
        except errors.InputError:
          if name in chosen or name == 'done':
            raise
        finally:
          table[name].position = 0
  return result


def _marks(
  kind: str, name: str, column: columns.Column, rows: int
) -> np.ndarray:
  is_by_row = column.shape in ((rows,), (rows, 1))
  if kind == 'episode_sizes':
    return as_marks(from_lengths(name, column.read_all(), rows))
  if kind == 'episode_ends':
    values = column.read_all()
    if is_by_row and np.isin(values, (0, 1)).all():
      return flags(name, values)
    return as_marks(from_stops(name, values, rows))
  if not is_by_row:
    raise errors.InputError(
      f'{name} must hold one number for each step. Save it with the shape '
      '[steps] or [steps, 1], with all episodes end to end.'
    )
  if kind == 'done':
    return flags(name, column.read_all())
  read = {
    'episode_starts': from_starts,
    'episode_index': from_indices,
    'episode_step': from_counter,
  }[kind]
  result = as_marks(read(name, column.read_all()))
  result[-1:] = False  # The log may stop in the middle of an episode.
  return result
