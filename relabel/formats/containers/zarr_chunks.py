"""Refuses a zarr chunk that would expand past the size that its array states.

Zarr's codecs allocate whatever a chunk asks for, and compare sizes afterwards.
"""

import bz2
import collections
import gzip
import io
import lzma
import math
import re
import zlib
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from relabel.formats import support

Codec = tuple[str, dict[str, Any]]  # Its name and its settings.

_COMPRESSORS = ('blosc', 'bz2', 'gzip', 'lz4', 'lzma', 'zlib', 'zstd')
_CHECKSUMS = ('adler32', 'crc32', 'crc32c', 'fletcher32')
_SHARDS = 'sharding_indexed'


def _chain(metadata: dict[str, Any]) -> list[Codec]:
  """Returns an array's codecs in the order in which they decode."""
  old = (*(metadata.get('filters') or ()), metadata.get('compressor'))
  result = [(codec['id'], codec) for codec in old if codec is not None]
  for codec in metadata.get('codecs', ()):
    codec = {'name': codec} if isinstance(codec, str) else codec
    name = codec['name'].removeprefix('numcodecs.')
    result.append((name, codec.get('configuration', {})))
  return result[::-1]


class Guard:
  """Checks the chunks of one array before zarr decodes them."""

  def __init__(
    self,
    path: str,
    keys: list[str],
    opener: Callable[[str], IO[bytes]],
    metadata: dict[str, Any],
    shape: list[int],
    limit: int,
  ) -> None:
    """Starts on an array.

    Args:
      path: Its folder.
      keys: The files in that folder.
      opener: Opens one of them.
      metadata: What the array states.
      shape: The shape of a chunk.
      limit: The most bytes that a step in decoding a chunk may give.
    """
    self.shape, self._opener, self._limit = shape, opener, limit
    self._codecs = _chain(metadata)
    watched = (*_COMPRESSORS, _SHARDS, 'vlen-bytes', 'vlen-utf8')
    while self._codecs and self._codecs[-1][0] not in watched:
      self._codecs.pop()
    self._keys: dict[int, list[str]] = collections.defaultdict(list)
    for key in keys if self._codecs else ():
      if first := re.search(r'\d+', key[len(path) :]):
        self._keys[int(first[0])].append(key)

  def check(self, start: int, stop: int) -> None:
    """Raises if a chunk with any of those rows expands past the limit."""
    for index in range(start // self.shape[0], -(-stop // self.shape[0])):
      for key in self._keys.pop(index, ()):
        if not self._is_small(key):
          raise support.DamageError(
            f'row {index * self.shape[0]:,}, in {key}',
            f'it expands to more than a chunk of shape {list(self.shape)}',
          )

  def _is_small(self, key: str) -> bool:
    header_tells = [name for name, _ in self._codecs] in (['blosc'], ['lz4'])
    with self._opener(key) as file:
      data = file.read(16 if header_tells else -1)
    return _fits(data, self._codecs, self.shape, self._limit)


def _fits(
  data: bytes, codecs: list[Codec], shape: list[int], limit: int
) -> bool:
  numcodecs = support.require('numcodecs', 'zarr')
  for position, (name, settings) in enumerate(codecs, 1):
    if name == _SHARDS:
      inner = settings['chunk_shape']
      return all(
        _fits(part, _chain(settings), inner, limit)
        for part in _parts(data, settings, math.prod(shape) // math.prod(inner))
      )
    if name.startswith('vlen-'):
      return int.from_bytes(data[:4], 'little') <= math.prod(shape)
    if name in _COMPRESSORS and _size(name, settings, data, limit) > limit:
      return False
    if name in _CHECKSUMS:
      usual = 'start' if name in ('adler32', 'crc32') else 'end'
      is_first = (settings.get('location') or usual) == 'start'
      data = data[4:] if is_first else data[:-4]
    elif position < len(codecs) and name not in ('bytes', 'transpose'):
      is_plain = name in ('blosc', 'zstd')  # Their headers have the settings.
      config = {**({} if is_plain else settings), 'id': name}
      data = bytes(numcodecs.get_codec(config).decode(data))
  return True


def _parts(shard: bytes, settings: dict[str, Any], count: int) -> list[bytes]:
  """Returns the chunks that a shard's index lists."""
  size = 16 * count + 4 * (len(settings['index_codecs']) - 1)  # A checksum.
  is_first = settings.get('index_location') == 'start'
  index = np.frombuffer(shard if is_first else shard[-size:], '<u8', 2 * count)
  spans = {(at, n) for at, n in index.reshape(-1, 2).tolist() if n < len(shard)}
  total = sum(n for _, n in spans)
  support.check_limit('bytes in the chunks of a shard', total, len(shard))
  return [shard[at : at + n] for at, n in spans]


def _size(name: str, settings: dict[str, Any], data: bytes, limit: int) -> int:
  """Returns the size of `data` once decompressed, or any size over `limit`."""
  if name in ('blosc', 'lz4'):
    return int.from_bytes(data[4:8] if name == 'blosc' else data[:4], 'little')
  if name == 'zlib':
    return len(zlib.decompressobj().decompress(data, limit + 1))
  file: Any = io.BytesIO(data)
  if name == 'zstd':
    library = support.require('zstandard', 'zarr')
    if (stated := library.frame_content_size(data)) > limit:
      return stated
    file = library.ZstdDecompressor().stream_reader(
      file, read_across_frames=True
    )
  elif name == 'lzma':
    kind = settings.get('format', lzma.FORMAT_XZ)
    filters = settings.get('filters') if kind == lzma.FORMAT_RAW else None
    file = lzma.LZMAFile(file, format=kind, filters=filters)  # noqa: SIM115
  else:
    file = gzip.GzipFile(fileobj=file) if name == 'gzip' else bz2.BZ2File(file)
  size = 0
  while size <= limit and (block := file.read(1 << 20)):
    size += len(block)
  return size
