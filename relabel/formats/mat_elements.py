"""Checks the framing of a MAT-file (level 5), which SciPy's reader trusts."""

import struct
import zlib

from relabel.formats import support

_HEADER_BYTES = 128
_MATRIX, _COMPRESSED = 14, 15
_PLAIN = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}  # Numbers and text.


def check(data: bytes) -> None:
  """Raises unless each element has a known type, and lies within its parent."""
  order = {b'IM': '<', b'MI': '>'}.get(data[126:_HEADER_BYTES])
  if order is None:
    raise support.DamageError('byte 126', 'the header has no byte order')
  at, budget = _HEADER_BYTES, support.MAX_WHOLE_BYTES
  while at < len(data):
    try:
      kind, size = struct.unpack_from(f'{order}II', data, at)
      element = memoryview(data)[at : at + 8 + size]
      if kind == _COMPRESSED:
        stream = zlib.decompressobj()
        element = memoryview(stream.decompress(element[8:], budget + 1))
        budget -= len(element)
        used = support.MAX_WHOLE_BYTES - budget
        support.check_limit('bytes in it', used, support.MAX_WHOLE_BYTES)
        if not stream.eof:
          raise EOFError
      _walk(element, order, 0)
    except (EOFError, struct.error, zlib.error) as error:
      raise support.DamageError(f'the variable at byte {at:,}') from error
    at += 8 + size


def _walk(data: memoryview, order: str, depth: int) -> None:
  support.check_limit('levels of nesting', depth, support.MAX_DEPTH)
  at = 0
  while at < len(data):
    kind, size = struct.unpack_from(f'{order}II', data, at)
    if kind >> 16:  # Up to four bytes, packed into the tag.
      kind, size = kind & 0xFFFF if kind >> 16 <= 4 else 0, 0
    at += 8
    if at + size > len(data) or (kind != _MATRIX and kind not in _PLAIN):
      raise EOFError
    if kind == _MATRIX:
      _walk(data[at : at + size], order, depth + 1)
    at += size + -size % 8
