"""What relabel's compiled loops are made of. Importing this loads Numba.

A loop fills arrays that its caller made, and returns at most numbers. So it
counts no references, and runs no Python that Ctrl-C could break.
"""

import inspect
import os
import pathlib
import zlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, compiler_lock

_OPTIONS: Any = {'nogil': True, 'error_model': 'numpy', '_nrt': False}
_OPTIONS['no_cfunc_wrapper'] = True
# Callers leave out an intrinsic's first argument, which no type can express.
_intrinsic: Any = extending.intrinsic
_njit: Any = numba.njit  # Its stub lacks some options.
# A function that only compiled code calls.
inline = _njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)

_compiler = compiler_lock.global_compiler_lock


def _release() -> None:
  if _compiler.is_locked():  # It isn't if the fork began before this import.
    _compiler.release()


if hasattr(os, 'register_at_fork'):
  # A child would wait for ever for a compiler that another thread was using.
  os.register_at_fork(
    before=_compiler.acquire,
    after_in_parent=_release,
    after_in_child=_release,
  )


def loop(function: Callable[..., Any]) -> Any:
  """Compiles a function at its first call, and caches the code on disk."""
  # The name is part of the cache's key.
  function.__qualname__ += f'_{_imports_checksum(function):08x}'
  try:
    return numba.njit(**_OPTIONS, cache=True)(function)
  except RuntimeError:  # Neither the package nor the user's cache is writable.
    return numba.njit(**_OPTIONS)(function)


def _imports_checksum(function: Callable[..., Any]) -> int:
  """Sums up what a loop takes from other files, which Numba doesn't watch."""
  files, checksum = {__file__}, 0
  for name, value in function.__globals__.items():
    module = inspect.getmodule(getattr(value, 'py_func', value))
    if isinstance(value, int):
      checksum = zlib.crc32(f'{name}={value}'.encode(), checksum)
    elif module and module.__name__.startswith('relabel.'):
      files.add(inspect.getfile(module))
  for path in sorted(files):
    checksum = zlib.crc32(pathlib.Path(path).read_bytes(), checksum)
  return checksum


@inline
def uniform(key: int, draw: int) -> float:
  """Returns a number in [0, 1) that depends only on the two integers.

  This is the `draw`-th output of SplitMix64 (Steele et al. 2014) from `key`.
  """
  x = np.uint64(key) + np.uint64(draw) * np.uint64(0x9E3779B97F4A7C15)
  x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
  x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
  x ^= x >> np.uint64(31)
  # With fewer bits than a float has, a product with a count stays below it.
  return np.int64(x >> np.uint64(16)) * 2.0**-48  # type: ignore[return-value]


@_intrinsic
def address(context: Any, array: Any) -> Any:
  """Returns where the first element of an array lies in memory."""

  def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(array)(context, builder, args[0]).data
    return builder.ptrtoint(data, ir.IntType(64))

  return numba.int64(array), generate


@_intrinsic
def prefetch(context: Any, at: Any) -> Any:
  """Asks for the memory at an address. It never faults, wherever it points."""

  def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
    pointer, word = cgutils.voidptr_t, cgutils.int32_t
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    fetch = builder.module.declare_intrinsic('llvm.prefetch', [pointer], kind)
    where = builder.inttoptr(args[0], pointer)
    builder.call(fetch, [where, word(0), word(3), word(1)])

  return numba.void(numba.int64), generate


@_intrinsic
def copy(context: Any, to: Any, at: Any, size: Any) -> Any:
  """Copies `size` bytes from one address to another that doesn't overlap."""

  def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
    into, out_of = (builder.inttoptr(x, cgutils.voidptr_t) for x in args[:2])
    size, done = args[2], builder.append_basic_block()
    number = size.type
    for half in (8, 4, 16, 32, 64):
      # Up to twice `half` bytes are two moves, which is quicker than a call.
      excess = builder.sub(size, number(half))
      with builder.if_then(builder.icmp_unsigned('<=', excess, number(half))):
        for skip in (number(0), excess):
          a, b = (builder.gep(x, [skip]) for x in (into, out_of))
          cgutils.raw_memcpy(builder, a, b, number(half), 1)
        builder.branch(done)
    cgutils.raw_memcpy(builder, into, out_of, size, 1)
    builder.branch(done)
    builder.position_at_end(done)

  return numba.void(numba.int64, numba.int64, numba.int64), generate
