"""Opens the datasets of an HDF5 file as columns."""

import contextlib
import math
import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, guards, support

SIGNATURE = b'\x89HDF\r\n\x1a\n'
# What h5py turns the library's errors into.
_DAMAGE = (KeyError, OSError, RuntimeError, TypeError, ValueError)


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
  try:
    with guards.signals_held():
      yield
  except errors.InputError:
    raise
  except _DAMAGE as error:
    raise support.DamageError(place, str(error).strip('\'".')[:160]) from error


def open_table(source: base.Input) -> columns.Table:
  """Returns the renamed datasets, each to be read from its first row."""
  with reading('its index'):
    table = group_table(source.path, open_file(source))
    if has_text(table):
      check_heaps(source.path)
  return source.renamed(table)


def group_table(path: str, root: Any) -> columns.Table:
  """Returns the datasets under a group. Call it within `reading`."""
  h5py = support.require('h5py', 'hdf5')
  limit = support.expansion_limit(os.path.getsize(path))
  table: columns.Table = {}
  groups = [('', root)]
  for prefix, group in groups:  # The list grows.
    for key in group:
      name = f'{prefix}{key}'
      support.check_names([name])
      support.check_limit(
        'arrays', len(groups) + len(table), support.MAX_COLUMNS
      )
      if isinstance(group.get(key, getlink=True), h5py.ExternalLink):
        raise _elsewhere(name)
      item = group[key]
      if isinstance(item, h5py.Group):
        groups.append((f'{name}/', item))
      elif isinstance(item, h5py.Dataset):
        table[name] = _column(name, item, limit)
  return table


def subgroup(group: Any, key: str) -> Any:
  """Returns the group of that name, or None. It follows no link."""
  h5py = support.require('h5py', 'hdf5')
  if not isinstance(group.get(key, getlink=True), h5py.HardLink):
    return None
  return group[key] if isinstance(group[key], h5py.Group) else None


def has_text(table: columns.Table) -> bool:
  """Says whether to `check_heaps` before reading: only text lies in them."""
  return any(c.shape and c.dtype.hasobject for c in table.values())


def open_file(source: base.Input) -> Any:
  """Opens a file that has too many datasets for `open_table`."""
  h5py = support.require('h5py', 'hdf5')
  with reading('its index'):
    return source.stack.enter_context(h5py.File(source.path, 'r'))


def holds(file: Any, name: str) -> bool:
  with reading(name):
    return file.get(name, getlink=True) is not None


def read_whole(file: Any, name: str, limit: int) -> np.ndarray:
  """Returns a dataset of numbers, which may have no axis."""
  h5py = support.require('h5py', 'hdf5')
  with reading(name):
    if isinstance(file.get(name, getlink=True), h5py.ExternalLink):
      raise _elsewhere(name)
    item = file[name]
    if not isinstance(item, h5py.Dataset) or item.dtype.kind not in 'biufc':
      raise errors.InputError(f'{name} must be an array of numbers.')
    column = _column(name, item, limit)
    return column.read_all() if column.shape else np.asarray(item[()])


def limit_cache(file: Any) -> None:
  """Keeps HDF5's cache of metadata small: in memory it is many times larger."""
  config = file.id.get_mdc_config()
  # The names in an old-style group are one entry, which must fit.
  size = (128 << 10) + min(64 * len(file), 64 << 20)
  config.set_initial_size = True
  config.initial_size = config.min_size = config.max_size = size
  file.id.set_mdc_config(config)


def check_heaps(path: str) -> None:
  """Refuses a damaged heap of strings or images, on which HDF5 would hang.

  A heap has a header of 16 bytes that ends in its size, and so has each object
  in it. HDF5 steps from object to object, for ever if a step comes out as 0.
  """
  size = os.path.getsize(path)
  with open(path, 'rb') as file:

    def header(at: int) -> tuple[int, int]:
      """Returns the number and the size that a header states."""
      file.seek(at)
      return struct.unpack('<H6xQ', file.read(16).ljust(16, b'\0'))

    at = 0
    while (start := _find(file, b'GCOL\x01', at)) >= 0:
      at, end = start + 16, start + header(start)[1]
      while at + 16 <= end <= size:
        number, step = header(at)
        if number:  # Object 0, the free space, counts its own header.
          step = 16 + (step + 7) // 8 * 8
        if not 0 < step <= end - at:
          raise ValueError(f'the heap at byte {start:,} is broken')
        at += step


def _find(file: BinaryIO, mark: bytes, at: int) -> int:
  """Searches in blocks: a mapped file would all count as memory in use."""
  while True:
    file.seek(at)
    block = file.read(1 << 16)
    if (found := block.find(mark)) >= 0:
      return at + found
    if len(block) < 1 << 16:
      return -1
    at += len(block) - len(mark) + 1


def _elsewhere(name: str) -> errors.InputError:
  return errors.InputError(
    f'{name} lies in another file, which is not opened. Copy it into this one.'
  )


def _column(name: str, dataset: Any, limit: int) -> columns.Column:
  if dataset.is_virtual or dataset.external:
    raise _elsewhere(name)
  shape, dtype = dataset.shape, dataset.dtype
  is_text = (dtype.metadata or {}).get('vlen') in (bytes, str)
  if not shape or not (is_text or dtype.kind in 'biufcS'):
    return columns.Column.of(np.array(None))
  support.check_row(name, shape[1:], dtype.itemsize)
  size = math.prod(shape) * dtype.itemsize
  support.check_limit(f'bytes in {name}', size, limit)
  dtype = np.dtype(dtype.newbyteorder('=').str)

  def fetch(start: int, stop: int) -> np.ndarray:
    with reading(f'row {start:,} of {name}'):
      return dataset[start:stop].astype(dtype, copy=False)

  return columns.Column(shape, dtype, fetch)
