"""Named arrays that are read a block of rows at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.formats import support


class Column:
  """An array, in memory or in a file, to be read once from front to back.

  Attributes:
    parts: If it has no shape because its rows differ in length, those rows.
    place: If it is a dataset of an HDF5 file, its full name there.
    is_decoded: Whether that dataset holds each row as a JPEG or PNG file.
  """

  parts: Sequence[np.ndarray] = ()
  place = ''
  is_decoded = False

  def __init__(
    self,
    shape: tuple[int, ...],
    dtype: np.dtype,
    fetch: Callable[[int, int], np.ndarray],
  ) -> None:
    """`fetch(start, stop)` returns rows; it is called for them in order."""
    self.shape, self.dtype = shape, dtype
    self.position = 0
    self._fetch = fetch

  @classmethod
  def of(cls, array: np.ndarray) -> 'Column':
    rows = np.atleast_1d(array)
    return cls(array.shape, array.dtype, lambda start, stop: rows[start:stop])

  @property
  def rows(self) -> int:
    return self.shape[0] if self.shape else 1

  @property
  def row_bytes(self) -> int:
    return int(np.prod(self.shape[1:])) * self.dtype.itemsize

  def read(self, count: int) -> np.ndarray:
    """Returns the next `count` rows, or all that are left."""
    start, self.position = self.position, min(self.position + count, self.rows)
    return self._fetch(start, self.position)

  def read_all(self) -> np.ndarray:
    return self.read(self.rows).reshape(self.shape)


# Columns by names like `observation/achieved_goal`.
Table = dict[str, Column]


def from_objects(name: str, value: Any) -> Table:
  """Makes columns of what a pickle held: arrays, lists and dictionaries.

  A list of dictionaries, or a list of such lists, becomes a column for each
  key. What is irregular becomes a column of no shape, for the format to refuse
  or to leave out.
  """
  value = _unboxed(value)
  if isinstance(value, list | tuple) and value:
    value = _by_key(value)
  if not isinstance(value, Mapping):
    column = Column.of(_regular(value))
    if not column.shape and isinstance(value, list | tuple):
      parts = [_regular(_unboxed(row)) for row in value]
      kinds = {(p.dtype.hasobject, p.shape[1:]) for p in parts if p.size}
      if all(part.ndim for part in parts) and len(kinds) == 1:
        column.parts = parts
    return {name: column}
  table = {}
  for key, item in value.items():
    table.update(from_objects(f'{name}/{key}' if name else str(key), item))
    support.check_limit('arrays', len(table), support.MAX_COLUMNS)
  return table


def _unboxed(value: Any) -> Any:
  is_boxed = isinstance(value, np.ndarray) and value.dtype.hasobject
  return value.tolist() if is_boxed else value


def _by_key(rows: Sequence[Any]) -> Any:
  """Turns (lists of) lists of dictionaries inside out; leaves other lists."""
  if all(isinstance(row, Mapping) for row in rows):
    return {key: [row.get(key) for row in rows] for key in _keys(rows)}
  lists = [_unboxed(row) for row in rows]
  if any(not isinstance(row, list | tuple) for row in lists) or not any(lists):
    return rows
  if not all(isinstance(item, Mapping) for row in lists for item in row):
    return rows
  return {
    key: [[item.get(key) for item in row] for row in lists]
    for key in _keys([item for row in lists for item in row])
  }


def _keys(rows: Sequence[Mapping[Any, Any]]) -> list[Any]:
  keys = list(dict.fromkeys(key for row in rows for key in row))
  support.check_limit('arrays', len(keys), support.MAX_COLUMNS)
  return keys


def _regular(value: Any) -> np.ndarray:
  irregular = np.array(None)
  try:
    array = np.asarray(value)
  except ValueError:
    return irregular
  if array.dtype.kind in 'SU' and not isinstance(value, np.ndarray):
    array = np.array(value, object)  # Keeps trailing zero bytes.
    is_text = any(
      all(isinstance(item, kind) for item in array.flat)
      for kind in (bytes, str)
    )
    return array if is_text else irregular
  return irregular if array.dtype.hasobject else array


def first(fields: nest.Nest) -> Any:
  """Returns the first column or array of a nest."""
  return nest.flatten(fields)[0]


def rewind(fields: nest.Nest) -> None:
  """Goes back to the first row, of columns that `rows.table_of` gave."""
  for column in nest.flatten(fields):
    column.position = 0


def gather(column: Column, index: np.ndarray, chunk_bytes: int) -> np.ndarray:
  """Returns the rows at a rising `index`, and rewinds the column."""
  parts = [column.read(0)]
  stop = index.max(initial=-1) + 1
  count = max(chunk_bytes // max(column.row_bytes, 1), 1)
  try:
    while (start := column.position) < stop:
      block = column.read(min(count, stop - start))
      low, high = index.searchsorted([start, column.position])
      parts.append(block[index[low:high] - start])
  finally:
    column.position = 0
  return np.concatenate(parts)


def roots(table: Mapping[str, Any]) -> set[str]:
  """Returns the first parts of the names."""
  return {name.split('/')[0] for name in table}


def nested(table: Mapping[str, Any]) -> dict[str, nest.Nest]:
  """Turns names like `a/b` into dictionaries within dictionaries."""
  result: dict[str, Any] = {}
  for name in sorted(table, key=lambda name: name.count('/')):
    *parents, key = name.split('/')
    node = result
    for parent in parents:
      node = node.setdefault(parent, {})
      if not isinstance(node, dict):
        raise errors.InputError(
          f'{parent} is an array, and also a part of {name}. Rename one.'
        )
    node[key] = table[name]
  return result


def check_rows(fields: nest.Nest, outer: tuple[int, ...], of: str) -> None:
  """Checks that every column's shape begins with `outer`, as `of` does."""
  for name, column in nest.named(fields).items():
    if column.shape[: len(outer)] != outer:
      found = f'shape {column.shape}' if column.shape else 'no regular shape'
      raise errors.InputError(
        f'{name} has {found}, but must begin with {outer}, as {of} does. Save '
        'equally many rows of each, all of one size.'
      )


def spare(table: Table, known: set[str], outer: tuple[int, ...]) -> Table:
  """Returns the other columns that can be extras, and warns of the rest."""
  others = {k: v for k, v in table.items() if k.split('/')[0] not in known}
  fit = {k: v for k, v in others.items() if v.shape[: len(outer)] == outer}
  warn_irregular([k for k, v in others.items() if k not in fit and v.rows])
  return fit


def warn_irregular(names: Sequence[str]) -> None:
  if names:
    errors.warn(
      f'Left out {", ".join(names)}: an extra needs one value, of one size, in '
      'every row.'
    )


def blocks(
  fields: nest.Nest,
  chunk_bytes: int,
  ends: Callable[[nest.Nest], np.ndarray] | None = None,
) -> Iterator[tuple[nest.Nest, nest.Nest]]:
  """Reads columns of equal length side by side.

  Args:
    fields: A nest of columns.
    chunk_bytes: About how much to read at once.
    ends: Says for all rows but the last of a block whether it may be cut after
      them. By default it may be cut anywhere.

  Yields:
    At least one block, and with each the rows that were read beyond it.
  """
  leaves = nest.flatten(fields)
  rows = max(chunk_bytes // max(sum(c.row_bytes for c in leaves), 1), 1)
  rest = _read(fields, 0)
  held = 0
  while True:
    block = _read(fields, max(rows, held))
    if held:
      block = nest.concatenate([rest, block])
    size = cut = len(nest.flatten(block)[0])
    done = leaves[0].position == leaves[0].rows
    if ends and not done:
      cut = int(ends(block).nonzero()[0].max(initial=-1)) + 1
    rest, held = part(block, slice(cut, None)), size - cut
    if cut or done:
      yield part(block, slice(cut)), rest
    if done:
      return


def part(block: nest.Nest, rows: slice) -> nest.Nest:
  """Returns views of some rows of each array."""
  return nest.map(lambda array: array[rows], block)


def _read(fields: nest.Nest, count: int) -> nest.Nest:
  """Reads `count` rows, or fewer where damage lies among them."""
  leaves = nest.flatten(fields)
  start = leaves[0].position
  try:
    return nest.map(lambda column: column.read(count), fields)
  except support.DamageError:  # Only columns that can go back raise it.
    if count <= 1:
      raise
  for column in leaves:
    column.position = start
  return _read(fields, min(count, leaves[0].rows - start) // 2)
