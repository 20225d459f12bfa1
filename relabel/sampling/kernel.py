"""Compiled loops that move bytes and sum priorities. They need Numba.

The NumPy code in `moves` and `priorities` is the definition, and a test holds
these to the same bytes. The gain is that later rows are already on their way
from memory while one is copied.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending

# How many rows ahead of its copy a row is requested.
_AHEAD = 24
# The 4-byte words in a cache line.
_LINE = 16
_compiled = numba.njit(nogil=True, cache=True, error_model='numpy')
# Callers leave out an intrinsic's first argument, which no type can express.
_intrinsic: Any = extending.intrinsic


@_intrinsic
def _prefetch(context: Any, array: Any, index: Any) -> Any:
  def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    pointer = ir.IntType(8).as_pointer()
    address = builder.bitcast(builder.gep(data, [args[1]]), pointer)
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    fetch = builder.module.declare_intrinsic('llvm.prefetch', [pointer], kind)
    builder.call(fetch, [address, word(0), word(3), word(1)])

  return numba.void(array, index), generate


@_intrinsic
def _copy(
  context: Any, target: Any, to: Any, source: Any, at: Any, n: Any
) -> Any:
  """Copies `n` items, without the checks that slices would cost."""

  def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
    target, source = [
      builder.gep(
        context.make_array(signature.args[i])(context, builder, args[i]).data,
        [args[i + 1]],
      )
      for i in (0, 2)
    ]
    size = signature.args[0].dtype.bitwidth // 8
    numba.core.cgutils.raw_memcpy(builder, target, source, args[4], size)

  return numba.void(target, to, source, at, n), generate


@_compiled
def move(
  target: np.ndarray,
  begin: int,
  source: np.ndarray,
  rows: np.ndarray,
  start: int,
  size: int,
) -> None:
  """The compiled `moves.move`."""
  count, width = len(rows), source.shape[1]
  if count != len(target) or (count and rows.max() >= len(source)):
    raise IndexError('A row is outside of its array.')
  for i in range(count):
    # A prefetch never faults, wherever it points.
    ahead = rows[min(i + _AHEAD, count - 1)] * width + start
    for offset in range(0, min(size, 256), 64):
      _prefetch(source, ahead + offset)
    if rows[i] >= 0:
      at = i * target.shape[1] + begin
      _copy(target, at, source, rows[i] * width + start, size)


@_compiled
def pick(
  blocks: np.ndarray, totals: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
  """The compiled `priorities.pick`."""
  running = totals.cumsum()
  width, count = blocks.shape[1], uniform.shape[1]
  mass = blocks.reshape(-1)
  position = np.empty(count, np.int64)
  for i in range(count):
    target, block, span = uniform[0, i] * running[-1], 0, len(running)
    while span > 1:  # A binary search with no branch to mispredict.
      half = span // 2
      block += half * (running[block + half - 1] <= target)
      span -= half
    position[i] = block * width
    for word in range(0, width, _LINE):
      _prefetch(mass, position[i] + word)
  for i in range(count):
    first = position[i]
    target, total = uniform[1, i] * totals[first // width], 0.0
    for offset in range(width):
      total += mass[first + offset]
      position[i] += total <= target
  return position


@_compiled
def summarize(
  blocks: np.ndarray, block: np.ndarray, totals: np.ndarray, least: np.ndarray
) -> None:
  """The compiled `priorities.summarize`."""
  for b in block:
    total, low = 0.0, np.float32(np.inf)
    for offset in range(blocks.shape[1]):
      mass = blocks[b, offset]
      total += mass
      low = min(low, mass if mass > 0 else np.float32(np.inf))
    totals[b], least[b] = total, low
