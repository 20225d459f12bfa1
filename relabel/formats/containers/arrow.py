"""Turns Arrow's columns, as in Parquet files, into arrays."""

import os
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
    if column.null_count and not types.is_floating(column.type):
      raise errors.InputError(f'{key} has empty cells. Fill them in.')
    if not hasattr(column.type, 'value_field'):
      return column.to_numpy(zero_copy_only=False).reshape(shape)
    sizes = np.unique(column.value_lengths())
    if len(sizes) > 1:
      raise errors.InputError(f'The rows of {key} differ in size. Pad them.')
    shape.append(int(sizes.max(initial=0)))
    column = column.flatten()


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
  batches = []
  for path in paths:
    with support.reading(os.path.basename(path)):
      limit, size = support.expansion_limit(os.path.getsize(path)), 0
      for batch in library.ipc.open_stream(library.memory_map(path)):
        size += batch.nbytes
        support.check_limit('bytes in it', size, limit)
        batch.validate(full=True)
        batches.append(batch)
  with support.reading('its rows'):
    return library.Table.from_batches(batches)
