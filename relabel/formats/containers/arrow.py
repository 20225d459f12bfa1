"""Turns Arrow's columns, as in Parquet files, into arrays."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import columns, support


def _unwrapped(kind: Any) -> Iterator[Any]:
  """Yields an Arrow type, and then that of the items at each level of lists."""
  while True:
    yield (kind := getattr(kind, 'storage_type', kind))
    if not hasattr(kind, 'value_field'):
      return
    kind = kind.value_type


def role(kind: Any) -> str | None:
  """Says whether a column holds an `image`, an `array`, or neither."""
  types = support.require('pyarrow.types', 'lerobot')
  *lists, leaf = _unwrapped(kind)
  support.check_limit('levels of nesting', len(lists), support.MAX_DEPTH)
  if types.is_dictionary(leaf):
    leaf = leaf.value_type
  if types.is_struct(leaf):
    is_image = not lists and {field.name for field in leaf} == {'bytes', 'path'}
    return 'image' if is_image else None
  if types.is_string(leaf) or types.is_large_string(leaf):
    return None if lists else 'array'
  tests = types.is_integer, types.is_floating, types.is_boolean
  return 'array' if any(test(leaf) for test in tests) else None


def array(key: str, column: Any) -> np.ndarray:
  """Returns a column whose `role` is `array`. An empty float is NaN."""
  types = support.require('pyarrow.types', 'lerobot')
  shape = [len(column)]
  while True:
    column = getattr(column, 'storage', column)
    if hasattr(column, 'dictionary') and not column.null_count:
      return _decoded(key, column).reshape(shape)
    if column.null_count and not types.is_floating(column.type):
      raise errors.InputError(f'{key} has empty cells. Fill them in.')
    if not hasattr(column.type, 'value_field'):
      return column.to_numpy(zero_copy_only=False).reshape(shape)
    sizes = np.unique(column.value_lengths())
    if len(sizes) > 1:
      raise errors.InputError(f'The rows of {key} differ in size. Pad them.')
    shape.append(int(sizes.max(initial=0)))
    column = column.flatten()


def _decoded(key: str, column: Any) -> np.ndarray:
  """Expands a dictionary. Equal texts are one object, across calls too."""
  used, places = np.unique(column.indices.to_numpy(), return_inverse=True)
  values = array(key, column.dictionary.take(used))
  if values.dtype.hasobject:
    values[:] = [sys.intern(text) for text in values]
  return values[places]


def _cells(column: Any) -> list[Any]:
  """Does `to_pylist`, without a copy of a dictionary's text for each row."""
  if hasattr(column, 'dictionary') and role(column.type) == 'array':
    items = iter(_decoded('text', column.drop_null()))
    return [next(items) if x else None for x in column.is_valid().to_pylist()]
  if hasattr(column.type, 'value_field'):
    items = iter(_cells(column.flatten()))
    sizes = column.value_lengths().to_pylist()
    return [list(itertools.islice(items, size or 0)) for size in sizes]
  return column.to_pylist()


def records(batch: Any) -> list[dict[str, Any]]:
  """Returns a dictionary for each row of a batch."""
  rows = zip(*map(_cells, batch.columns), strict=True)
  names = batch.schema.names
  return [dict(zip(names, row, strict=True)) for row in rows]


def parquet(path: str, name: str) -> Any:
  """Opens a Parquet file, having checked the sizes that it states.

  Text that the file stores as a dictionary is read as one, since a long text
  on many rows would otherwise fill the memory.
  """
  library = support.require('pyarrow.parquet', 'lerobot')
  path = os.path.abspath(path)
  about, size = library.read_metadata(path), 0
  support.check_limit('arrays', about.num_columns, support.MAX_COLUMNS)
  leaves = map(about.schema.column, range(about.num_columns))
  texts = {leaf.path for leaf in leaves if leaf.logical_type.type == 'STRING'}
  for group in map(about.row_group, range(about.num_row_groups)):
    for column in map(group.column, range(group.num_columns)):
      size += max(column.total_uncompressed_size, 4 * column.num_values)
      if not column.has_dictionary_page:
        texts.discard(column.path_in_schema)
  limit = support.expansion_limit(os.path.getsize(path))
  support.check_limit(f'bytes in {name}', size, limit)
  return library.ParquetFile(path, metadata=about, read_dictionary=list(texts))


def batches(file: Any, keys: list[str] | None = None) -> Iterator[Any]:
  """Yields the rows of what `parquet` opened, a few hundred at a time."""
  # Arrow can't read a nested dictionary across groups of rows.
  for group in range(file.num_row_groups):
    yield from file.iter_batches(512, [group], keys)


def lengths(lists: Any) -> np.ndarray:
  library = support.require('pyarrow.compute', 'lerobot')
  return library.list_value_length(lists).to_numpy()


def flattened(key: str, lists: Any) -> columns.Column:
  """Lays a chunked column with a list for each episode end to end."""
  library = support.require('pyarrow.compute', 'lerobot')
  with support.reading(key):
    items = library.list_flatten(lists)
    if role(items.type) != 'array':
      return columns.Column.of(np.array(None))
    first = array(key, items[:1].combine_chunks())

  def fetch(start: int, stop: int) -> np.ndarray:
    if start == stop:
      return first[:0]
    block = array(key, items[start:stop].combine_chunks())
    if block.shape[1:] != first.shape[1:]:
      raise errors.InputError(f'The rows of {key} differ in size. Pad them.')
    return block

  return columns.Column((len(items), *first.shape[1:]), first.dtype, fetch)


def mapped(paths: Iterable[str]) -> Any:
  """Returns files of Arrow's stream format as one table, mapped into memory."""
  library = support.require('pyarrow', 'lerobot')
  held = []
  for path in paths:
    with support.reading(os.path.basename(path)):
      limit, size = support.expansion_limit(os.path.getsize(path)), 0
      for batch in library.ipc.open_stream(library.memory_map(path)):
        size += batch.nbytes
        support.check_limit('bytes in it', size, limit)
        batch.validate(full=True)
        held.append(batch)
  with support.reading('its rows'):
    return library.Table.from_batches(held)
