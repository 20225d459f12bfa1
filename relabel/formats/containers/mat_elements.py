"""Checks the framing of a MAT-file (level 5), which SciPy's reader trusts."""

import math
import struct
import zlib

from relabel.formats import support

_HEADER_BYTES = 128
_MATRIX, _COMPRESSED = 14, 15
_PLAIN = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}  # Numbers and text.
_CELL, _STRUCT, _OBJECT, _SPARSE = 1, 2, 3, 5
_FUNCTION, _OPAQUE = 16, 17
# How many plain elements a matrix of each class has; numbers have 4.
_PARTS = {_CELL: 3, _STRUCT: 5, _OBJECT: 6, _SPARSE: 6, _FUNCTION: 3}
_COMPLEX = 0x800


def check(data: bytes) -> None:
  """Raises unless each matrix has the parts that its class and flags need."""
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
      _elements(element, order, 0)
    except (EOFError, struct.error, zlib.error) as error:
      raise support.DamageError(f'the variable at byte {at:,}') from error
    at += 8 + size


def _elements(
  data: memoryview, order: str, depth: int
) -> list[memoryview | None]:
  """Returns the content of each plain element, and None for each matrix."""
  support.check_limit('levels of nesting', depth, support.MAX_DEPTH)
  result: list[memoryview | None] = []
  at = 0
  while at < len(data):
    kind, size = struct.unpack_from(f'{order}II', data, at)
    start, at = at + 8, at + 8 + size + -size % 8
    if 0 < kind >> 16 <= 4:  # So few bytes are packed into the tag.
      kind, size, start, at = kind & 0xFFFF, kind >> 16, start - 4, start
    content = data[start : start + size]
    if len(content) < size or (kind != _MATRIX and kind not in _PLAIN):
      raise EOFError
    if kind == _MATRIX and size:
      _check_matrix(content, order, depth + 1)
    result.append(None if kind == _MATRIX else content)
  return result


def _check_matrix(data: memoryview, order: str, depth: int) -> None:
  elements = _elements(data, order, depth)
  plain = [element for element in elements if element is not None]
  if len(plain) < 3 or any(e is None for e in elements[: len(plain)]):
    raise EOFError
  flags, _ = struct.unpack(f'{order}II', plain[0])
  kind, matrices = flags & 0xFF, len(elements) - len(plain)
  if kind == _OPAQUE:  # It has names in place of a shape.
    fits = (len(plain), matrices) == (4, 1)
  else:
    shape = struct.unpack(f'{order}{len(plain[1]) // 4}i', plain[1])
    count = math.prod(shape)
    want = {_CELL: count, _FUNCTION: 1}.get(kind, 0)
    if kind in (_STRUCT, _OBJECT):
      (width,) = struct.unpack(f'{order}i', plain[-2])
      want = count * (len(plain[-1]) // max(width, 1))
    fits = (
      len(plain) == _PARTS.get(kind, 4) + bool(flags & _COMPLEX)
      and matrices == want
      and len(shape) > 1
      and min(shape) >= 0
      and (kind == _SPARSE or count <= len(data))
    )
  if not fits:
    raise EOFError
