"""Opens the datasets of an HDF5 file as columns."""

import contextlib
import math
import os
import struct
import traceback
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, guards, support

SIGNATURE = b'\x89HDF\r\n\x1a\n'
# What h5py turns the library's errors into.
_DAMAGE = (KeyError, OSError, RuntimeError, TypeError, ValueError)
_MAX_LINKED_BYTES = 1 << 27  # What links may add to a small file.
_LINK_BYTES = 1 << 13  # What a link counts for, so that empty ones count too.
_MAX_FIXED_TEXT = 1 << 10  # Wider text of fixed width becomes Python objects.


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
  try:
    with guards.signals_held():
      yield
  except errors.InputError:
    raise
  except _DAMAGE as error:
    cause = str(error).strip('\'".')[:160]
    if _is_damage(error):
      raise support.DamageError(place, cause) from error
    raise errors.InputError(
      f"It has a layout or a type at {place} that can't be read: {cause}. "
      'Save that part as plain arrays of numbers or text, or delete it.'
    ) from error


def _is_damage(error: Exception) -> bool:
  """Tells a failure to read bytes from contents that are only unusual."""
  if str(error).startswith('No NumPy equivalent'):
    return False
  return isinstance(error, OSError) or any(
    frame.f_globals.get('__name__', '').startswith('h5py')
    for frame, _ in traceback.walk_tb(error.__traceback__)
  )


class Index:
  """Lists the datasets of one file, within limits that hold for all of it.

  Call its methods within `reading`.
  """

  def __init__(self, path: str) -> None:
    self._path = path
    self._limit = support.expansion_limit(os.path.getsize(path))
    self._seen: set[Any] = set()
    self._bytes = self._linked_bytes = 0
    self._has_sound_heaps = False

  def table(self, root: Any) -> columns.Table:
    """Returns the datasets under a group. None of their rows is read."""
    h5py = support.require('h5py', 'hdf5')
    table: columns.Table = {}
    groups, top = [('', root)], root.name.rstrip('/')
    for prefix, group in groups:  # The list grows.
      for key in group:
        name = f'{prefix}{key}'
        support.check_names([name])
        support.check_limit(
          'arrays', len(groups) + len(table), support.MAX_COLUMNS
        )
        item = member(group, key, name)
        size = 0
        if isinstance(item, h5py.Group):
          groups.append((f'{name}/', item))
        elif isinstance(item, h5py.Dataset):
          column = table[name] = _column(name, item, self._limit)
          if column.shape:
            column.place = f'{top}/{name}'
            size = math.prod(column.shape) * item.dtype.itemsize
            if item.dtype.hasobject:
              self._check_heaps()
        self._count(name, h5py.h5g.get_objinfo(item.id).objno, size)
    return table

  def value(self, group: Any, name: str) -> Any:
    """Returns the one number or text in an attribute or a dataset, or None."""
    h5py = support.require('h5py', 'hdf5')
    if is_attribute := name in group.attrs:
      item = group.attrs.get_id(name)
    else:
      item = member(group, name, name) if holds(group, name) else None
      if not isinstance(item, h5py.Dataset):
        return None
      if item.is_virtual or item.external:
        raise _elsewhere(name)
    if item.shape is None or math.prod(item.shape) != 1:
      return None
    if _is_text(item.dtype):
      self._check_heaps()
    elif item.dtype.kind not in 'biufS':
      return None
    support.check_limit(f'bytes in {name}', item.dtype.itemsize, 1 << 26)
    value = np.asarray(group.attrs[name] if is_attribute else item[()]).item()
    return value.decode(errors='replace') if isinstance(value, bytes) else value

  def _check_heaps(self) -> None:
    if not self._has_sound_heaps:
      check_heaps(self._path)
      self._has_sound_heaps = True

  def _count(self, name: str, address: Any, size: int) -> None:
    """Refuses a file that holds far more than it stores."""
    if address not in self._seen:
      self._seen.add(address)
      self._bytes += size
      support.check_limit(
        f'bytes in the arrays up to {name}', self._bytes, self._limit
      )
      return
    self._linked_bytes += size + _LINK_BYTES
    own = self._bytes + _LINK_BYTES * len(self._seen)
    if self._linked_bytes > _MAX_LINKED_BYTES + min(
      own, 2 * os.path.getsize(self._path)
    ):
      raise errors.InputError(
        f'{name} is one of many links to the same arrays, which would each be '
        f'loaded as a copy, {self._linked_bytes:,} bytes or more in all. '
        'Delete the links that you do not need.'
      )


def open_table(source: base.Input) -> columns.Table:
  """Returns the renamed datasets, each to be read from its first row."""
  with reading('its index'):
    table = Index(source.path).table(open_file(source))
  return source.renamed(table)


def member(group: Any, key: str, name: str) -> Any:
  """Returns what a group holds under `key`, which messages call `name`."""
  h5py = support.require('h5py', 'hdf5')
  for _ in range(support.MAX_DEPTH):
    link = group.get(key, getlink=True)
    if isinstance(link, h5py.ExternalLink):
      raise _elsewhere(name)
    if not isinstance(link, h5py.SoftLink):
      return group[key]
    # Each part of the path is checked, since it may lead to another file.
    *parents, key = link.path.rstrip('/').split('/')
    group = group.file if link.path.startswith('/') else group
    for parent in [x for x in parents if x]:
      group = None if group is None else subgroup(group, parent)
    if group is None or not key or not holds(group, key):
      break
  raise errors.InputError(
    f'{name} is a link that leads to no array or group of this file. Delete '
    'the link, or copy its target into its place.'
  )


def subgroup(group: Any, key: str) -> Any:
  """Returns the group of that name, or None. It follows no link."""
  h5py = support.require('h5py', 'hdf5')
  if not isinstance(group.get(key, getlink=True), h5py.HardLink):
    return None
  return group[key] if isinstance(group[key], h5py.Group) else None


def open_file(source: base.Input) -> Any:
  """Opens a file that has too many datasets for `open_table`."""
  h5py = support.require('h5py', 'hdf5')
  with reading('its index'):
    try:
      return source.stack.enter_context(h5py.File(source.path, 'r'))
    except BlockingIOError as error:
      raise errors.InputError(
        'Another program has it open for writing. Close it there first.'
      ) from error


def holds(file: Any, name: str) -> bool:
  with reading(name):
    return file.get(name, getlink=True) is not None


def read_whole(file: Any, name: str, limit: int) -> np.ndarray:
  """Returns a dataset of numbers, which may have no axis."""
  h5py = support.require('h5py', 'hdf5')
  with reading(name):
    item = member(file, name, name)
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
          raise OSError(f'the heap at byte {start:,} is broken')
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


def _is_text(dtype: np.dtype) -> bool:
  metadata: Any = dtype.metadata or {}
  return metadata.get('vlen') in (bytes, str)


def _column(name: str, dataset: Any, limit: int) -> columns.Column:
  """Returns a dataset as a column whose rows can be fetched in any order."""
  if dataset.is_virtual or dataset.external:
    raise _elsewhere(name)
  shape, stored = dataset.shape, dataset.dtype
  is_bytes = (stored.metadata or {}).get('vlen') == np.uint8
  if not shape or not (_is_text(stored) or is_bytes or stored.kind in 'biufcS'):
    return columns.Column.of(np.array(None))
  support.check_row(name, shape[1:], stored.itemsize)
  for what, sizes in ((name, shape), (f'a chunk of {name}', dataset.chunks)):
    size = math.prod(sizes or ()) * stored.itemsize
    support.check_limit(f'bytes in {what}', size, limit)
  dtype = np.dtype(stored.newbyteorder('=').str)
  if stored.itemsize > _MAX_FIXED_TEXT:
    dtype = np.dtype(object)

  def fetch(start: int, stop: int) -> np.ndarray:
    with reading(f'row {start:,} of {name}'):
      try:
        if dtype.hasobject:
          return _shared_bytes(dataset, start, stop)
        return dataset[start:stop].astype(dtype, copy=False)
      except OSError:
        _check_filters(name, dataset)
        raise

  return columns.Column(shape, dtype, fetch)


def _shared_bytes(dataset: Any, start: int, stop: int) -> np.ndarray:
  """Reads strings a few rows at a time, and keeps equal ones only once."""
  known: dict[bytes, bytes] = {}
  items = []
  count = max(32, (dataset.chunks or (0,))[0])  # A chunk is unpacked whole.
  for at in range(start, stop, count):
    for item in map(bytes, dataset[at : min(at + count, stop)].ravel()):
      items.append(known.setdefault(item, item))
  return np.array(items, object).reshape(stop - start, *dataset.shape[1:])


def _check_filters(name: str, dataset: Any) -> None:
  """Tells a compression that this HDF5 library lacks from damage."""
  h5py = support.require('h5py', 'hdf5')
  settings = dataset.id.get_create_plist()
  for position in range(settings.get_nfilters()):
    if not h5py.h5z.filter_avail(code := settings.get_filter(position)[0]):
      raise errors.InputError(
        f'{name} is compressed with the HDF5 filter {code}, which h5py lacks. '
        'Import hdf5plugin before loading, or save the array with gzip.'
      )
