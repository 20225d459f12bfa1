"""Reads pickles of plain containers and NumPy arrays, and runs no other code.

A pickle never gets hold of NumPy's own constructors, which trust their
arguments. It calls the stand-ins below, which check sizes against the bytes
that are really there. They are the same whichever NumPy wrote the file.
"""

import collections
import io
import math
import pickle
import re
import struct
from typing import Any, ClassVar

import numpy as np

from relabel.episodes import errors
from relabel.formats import support

_REMEDY = 'Save a dictionary of plain NumPy arrays instead.'
# Stands for a class that is only ever an argument, and so can't be called.
_CLASS = object()


def looks_pickled(head: bytes) -> bool:
  """Says whether a file that begins with `head` may be a pickled container."""
  return bool(re.match(rb'\x80[\x02-\x05]|\([dl]p|[}\]]q|c[\w.]+\n\w+\n', head))


def loads(data: bytes) -> Any:
  """Returns the one object that `data` holds."""
  file = _Exact(data)
  try:
    result = _Unpickler(file, encoding='latin1').load()
  except (errors.InputError, MemoryError):
    raise
  except Exception as error:  # Damage can raise nearly anything.
    raise errors.InputError(
      f'The pickle is cut short or damaged near byte {file.tell():,}. Copy or '
      'write it again.'
    ) from error
  if data[file.tell() :].strip():
    raise errors.InputError(
      f'More data follows the first pickle, at byte {file.tell():,}. Save all '
      'the transitions with a single `pickle.dump`.'
    )
  support.check_limit(
    'bytes in the pickle with its shared parts written out',
    _measure(result, 0, {})[0],
    support.expansion_limit(len(data)),
  )
  return result


def _measure(
  value: Any, depth: int, seen: dict[int, tuple[int, int]]
) -> tuple[int, int]:
  """Returns bytes and levels, in a time that sharing doesn't multiply."""
  if isinstance(value, np.ndarray) and not value.dtype.hasobject:
    return value.nbytes + 8, 0
  if not isinstance(value, dict | list | tuple | np.ndarray):
    return 8, 0
  levels = seen.get(id(value), (0, 1))[1]
  support.check_limit('levels of nesting', depth + levels, support.MAX_DEPTH)
  if id(value) not in seen:
    items: Any = value.values() if isinstance(value, dict) else value
    size = 8
    for item in value.flat if isinstance(value, np.ndarray) else items:
      more, below = _measure(item, depth + 1, seen)
      size, levels = size + more, max(levels, below + 1)
    seen[id(value)] = size, levels
  return seen[id(value)]


class _Exact(io.BytesIO):
  """Refuses to return less than was asked for."""

  def read(self, size: int | None = -1, /) -> bytes:
    data = super().read(size)
    if len(data) != size:
      raise EOFError
    return data


class _Dtype:
  """A dtype whose byte order is yet to be read."""

  def __init__(self, code: str, *unused_flags: Any) -> None:
    if not re.fullmatch(r'[biufcSUO]\d+', code):
      raise errors.InputError(
        f'The pickle holds an array of dtype {code!r}, which is neither '
        f'numbers nor text. {_REMEDY}'
      )
    self.value = np.dtype('O' if code[0] == 'O' else code)


def _raw(data: Any) -> bytes:
  """Undoes the decoding that Python 2's byte strings went through."""
  return data.encode('latin1') if isinstance(data, str) else data


def _fill(array: np.ndarray, state: tuple[Any, ...]) -> None:
  shape, dtype, fortran, data = state[-4:]
  count = math.prod(shape)
  if not dtype.value.hasobject:
    data, count = _raw(data), count * dtype.value.itemsize
  if array.size or len(data) != count:
    raise ValueError('The data does not fit the shape.')
  array.__setstate__((1, shape, dtype.value, fortran, data))


def _from_buffer(
  data: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None
) -> np.ndarray:
  flat = np.frombuffer(data, dtype.value).copy()
  if axes is not None:
    return flat.reshape(shape).transpose(axes)
  return flat.reshape(shape, order=order)


def _scalar(dtype: _Dtype, data: Any = b'') -> Any:
  if not dtype.value.itemsize:
    return dtype.value.type()
  return np.frombuffer(_raw(data), dtype.value)[0]


def _bytes(data: Any = b'', unused_encoding: str = 'latin1') -> bytes:
  return bytes(memoryview(_raw(data)))


_ADMITTED = {
  '_codecs.encode': _bytes,
  'builtins.bytearray': _bytes,
  'builtins.bytes': _bytes,
  'builtins.complex': complex,
  'builtins.dict': _CLASS,
  'builtins.frozenset': frozenset,
  'builtins.list': _CLASS,
  'builtins.set': set,
  'collections.OrderedDict': collections.OrderedDict,
  'collections.defaultdict': lambda *unused_factory: {},
  'collections.deque': lambda items=(), unused_limit=None: list(items),
  'numpy._core.multiarray._reconstruct': lambda *unused: np.empty(0),
  'numpy._core.multiarray.scalar': _scalar,
  'numpy._core.numeric._frombuffer': _from_buffer,
  'numpy.dtype': _Dtype,
  'numpy.ndarray': _CLASS,
}


class _Unpickler(pickle._Unpickler):
  """The unpickler written in Python: the one in C allocates before it reads."""

  dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
  stack: list[Any]
  read: Any

  def find_class(self, module: str, name: str) -> Any:
    home = module.replace('numpy.core.', 'numpy._core.')
    key = f'{home.replace("__builtin__", "builtins")}.{name}'
    if key not in _ADMITTED:
      raise errors.InputError(
        f'The pickle needs {f"{module}.{name}"[:80]!r}, but only plain '
        'containers and NumPy arrays are read, since anything else can run '
        f'code. {_REMEDY}'
      )
    return _ADMITTED[key]

  def _build(self) -> None:
    state = self.stack.pop()
    target = self.stack[-1]
    if isinstance(target, _Dtype):
      target.value = target.value.newbyteorder(state[1])
    elif isinstance(target, np.ndarray):
      _fill(target, state)
    else:
      raise ValueError('Only arrays and dtypes have a state.')

  def _bytearray(self) -> None:
    (size,) = struct.unpack('<Q', self.read(8))
    self.stack.append(self.read(size))

  dispatch[pickle.BUILD[0]] = _build
  dispatch[pickle.BYTEARRAY8[0]] = _bytearray
  # Registered extensions come from a cache that bypasses `find_class`.
  del dispatch[pickle.EXT1[0]], dispatch[pickle.EXT2[0]]
  del dispatch[pickle.EXT4[0]]
