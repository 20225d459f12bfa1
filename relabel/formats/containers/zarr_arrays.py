"""Opens the arrays of a zarr folder or zip as columns.

Zarr runs whichever codec an array's metadata names, and `pickle` is one. So all
metadata is checked against a list before the library sees any.
"""

import collections
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, support
from relabel.formats.containers import zarr_chunks

_METADATA = {'.zarray': 2, 'zarr.json': 3}  # With the version that has it.
_MAX_METADATA_BYTES = 16 << 20
_MAX_MISSING_CHUNKS = 100_000  # Zarr looks for each one.
_IMAGE_CODECS = {
  f'imagecodecs_{name}' for name in ('jpeg', 'jpeg2k', 'jpegxl', 'png', 'webp')
}
_CODECS = {
  *('blosc', 'bz2', 'gzip', 'lz4', 'lzma', 'zlib', 'zstd'),
  *('adler32', 'crc32', 'crc32c', 'fletcher32'),
  *('bitround', 'delta', 'fixedscaleoffset', 'packbits', 'quantize', 'shuffle'),
  *('bytes', 'sharding_indexed', 'transpose', 'vlen-bytes', 'vlen-utf8'),
  *_IMAGE_CODECS,
}


def find(source: base.Input, array: str) -> str | None:
  """Returns the prefix under which a source holds `array`, or None."""
  marks = [f'{array}/{name}' for name in _METADATA]
  if source.is_folder:
    found = any(os.path.isfile(os.path.join(source.path, m)) for m in marks)
    return '' if found else None
  if not source.head.startswith(b'PK'):
    return None
  try:
    with zipfile.ZipFile(source.path) as archive:
      members = archive.namelist()
  except (zipfile.BadZipFile, NotImplementedError, ValueError):
    return None  # The reader of .npz files says what is wrong with it.
  prefixes = {
    name.removesuffix(mark)
    for name in members
    for mark in marks
    if f'/{name}'.endswith(f'/{mark}')
  }
  if len(prefixes) > 1:
    raise errors.InputError('It holds several zarr groups. Unpack it first.')
  return min(prefixes, default=None)


def _files(folder: str) -> dict[str, int]:
  """Returns the size of each file, by its path from `folder`."""
  sizes = {}
  for parent, folders, files in os.walk(folder):
    for name in (*folders, *files):
      path = os.path.join(parent, name)
      key = os.path.relpath(path, folder).replace(os.sep, '/')
      if os.path.isfile(path):
        sizes[key] = os.path.getsize(path)
      elif os.path.islink(path) or name in files:
        raise errors.InputError(
          f'{key} is a link to a folder, or no regular file. Store the data in '
          'its place.'
        )
  return sizes


def _codecs(metadata: dict[str, Any]) -> Iterator[str]:
  """Yields the names of an array's codecs, in either version of the format."""
  for codec in (metadata.get('compressor'), *(metadata.get('filters') or ())):
    if codec is not None:
      yield codec['id']
  for key in ('codecs', 'index_codecs'):
    for codec in metadata.get(key, ()):
      codec = {'name': codec} if isinstance(codec, str) else codec
      yield codec['name'].removeprefix('numcodecs.')
      yield from _codecs(codec.get('configuration', {}))


def _check(name: str, metadata: dict[str, Any]) -> None:
  """Refuses unknown codecs, and makes those for images known to zarr."""
  codecs = set(_codecs(metadata))
  if unknown := codecs - _CODECS:
    raise errors.InputError(
      f'{name} is stored with the codec {min(unknown)}, which is not run: some '
      'codecs run code from the file. Save it as numbers, with Blosc.'
    )
  if images := codecs & _IMAGE_CODECS:
    library = support.require('imagecodecs.numcodecs', 'zarr')
    library.register_codecs(images, verbose=False)


def open_table(
  source: base.Input, array: str
) -> tuple[columns.Table, list[str]]:
  """Returns the arrays of the group that has `array`, and attributes' names."""
  zarr = support.require('zarr', 'zarr')
  is_old = hasattr(zarr.storage, 'DirectoryStore')  # Zarr 2.
  prefix = find(source, array) or ''
  opener: Callable[[str], IO[bytes]]
  if source.is_folder:
    sizes = _files(source.path)
    limit = support.expansion_limit(sum(sizes.values()))
    kind = zarr.storage.DirectoryStore if is_old else zarr.storage.LocalStore
    store = kind(source.path)
    opener = lambda key: open(os.path.join(source.path, key), 'rb')  # noqa: E731, SIM115
  else:
    archive = source.stack.enter_context(zipfile.ZipFile(source.path))
    sizes = {m.filename: m.file_size for m in archive.infolist()}
    sizes = {k: v for k, v in sizes.items() if not k.endswith('/')}
    limit = support.expansion_limit(os.path.getsize(source.path))
    support.check_limit('bytes in it', sum(sizes.values()), limit)
    store = zarr.storage.ZipStore(source.path, mode='r')
    opener = archive.open

  arrays = {}
  attributes: list[str] = []
  stored: dict[str, list[str]] = collections.defaultdict(list)
  for key, size in sorted(sizes.items()):
    if not key.startswith(prefix):
      continue
    if '\\' in key or {'', '.', '..'} & set(key.split('/')):
      raise errors.InputError(f'{key} is no plain path. Rename it.')
    path, _, leaf = key.rpartition('/')
    if leaf in (*_METADATA, '.zattrs'):
      support.check_limit(f'bytes in {key}', size, _MAX_METADATA_BYTES)
      with support.reading(key), opener(key) as file:
        metadata = json.load(file)
        if leaf == '.zattrs':
          metadata = {'attributes': metadata}
        owner = key.removeprefix(prefix).removesuffix(leaf)
        attributes += [owner + n for n in metadata.get('attributes') or ()]
        _check(path, metadata)
        if 'shape' in metadata:
          arrays[path] = metadata, _METADATA[leaf]
      support.check_limit('arrays', len(arrays), support.MAX_COLUMNS)
    elif not leaf.startswith('.'):
      support.check_names([path])
      while path:
        stored[path].append(key)
        path = path.rpartition('/')[0]

  table: columns.Table = {}
  missing = declared = 0
  for path, (metadata, version) in arrays.items():
    name = path.removeprefix(prefix)
    if is_old and version > 2:
      raise errors.InputError(
        'It has version 3 of the zarr format, which needs zarr 3. Read it on '
        'Python 3.12 or later, or save it with zarr_format=2.'
      )
    with support.reading(name):
      which = {} if is_old else {'zarr_format': version}
      opened = zarr.open_array(store=store, path=path, mode='r', **which)
      if not table and not source.is_folder:
        source.stack.callback(store.close)
      grid = metadata.get('chunk_grid', {}).get('configuration', {})
      chunk = grid.get('chunk_shape', opened.chunks)
      # A filter may store wider numbers than the array has, and add a header.
      most = math.prod(chunk) * max(opened.dtype.itemsize, 16) + 1024
      most = limit if opened.dtype.kind in 'OT' else min(most, limit)
      guard = zarr_chunks.Guard(
        path, stored[path], opener, metadata, chunk, most
      )
      table[name] = _column(name, opened, guard, len(stored[path]), limit)
      per_file = math.prod(chunk) // math.prod(opened.chunks)  # In a shard.
      lacking = _count(opened.shape, chunk) - len(stored[path])
      missing += max(lacking, 0) * per_file
      support.check_limit(
        'chunks that it declares but lacks', missing, _MAX_MISSING_CHUNKS
      )
      declared += math.prod(opened.shape) * opened.dtype.itemsize
      support.check_limit('bytes in its arrays', declared, limit)
  if array not in table:
    raise support.DamageError(array, 'it is no array')
  return table, attributes


def _count(shape: tuple[int, ...], chunk: list[int]) -> int:
  return math.prod(-(-n // m) for n, m in zip(shape, chunk, strict=True))


def _column(
  name: str, array: Any, guard: zarr_chunks.Guard, stored: int, limit: int
) -> columns.Column:
  shape, dtype, chunk = array.shape, array.dtype, guard.shape
  is_text = dtype.kind in 'OT'
  if not shape or not (is_text or dtype.kind in 'biufcSU'):
    return columns.Column.of(np.array(None))
  support.check_row(name, shape[1:], dtype.itemsize)
  for what, size in (('', shape), ('a chunk of ', chunk)):
    found = math.prod(size) * dtype.itemsize
    support.check_limit(f'bytes in {what}{name}', found, limit)
  count = _count(shape, chunk)
  if stored < count:
    errors.warn(
      f'{name} lacks {count - stored:,} of its {count:,} chunks, which read as '
      f'{array.fill_value}. Unless that is what they held, copy it again.'
    )
  dtype = np.dtype(object) if is_text else dtype.newbyteorder('=')
  held, held_from = np.empty((0, *shape[1:]), dtype), 0

  def fetch(start: int, stop: int) -> np.ndarray:
    """Reads on to the end of a chunk, so that each is decoded once."""
    nonlocal held, held_from
    have = held_from + len(held)
    if stop > have:
      with support.reading(f'row {have:,} of {name}'):
        guard.check(have, stop)
        more = array[have : stop + -stop % chunk[0]].astype(dtype, copy=False)
      held, held_from = np.concatenate([held[start - held_from :], more]), start
    return held[start - held_from : stop - held_from]

  return columns.Column(shape, dtype, fetch)
