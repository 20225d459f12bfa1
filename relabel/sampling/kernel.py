"""Compiled loops that move bytes and sum priorities. They need Numba.

The NumPy code in `Store`, `Block` and `Priorities` is the definition, and a
test holds these to the same bytes. The gain is one call in place of dozens,
with the rows of later windows on their way from memory.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils

from relabel.episodes.frames import LAST

# How many windows ahead rows are requested.
_AHEAD = 6
# The 4-byte words in a cache line.
_LINE = 16
_OPTIONS: Any = {'nogil': True, 'cache': True, 'error_model': 'numpy'}
_compiled = numba.njit(**_OPTIONS)
# For loops that allocate nothing, and so need count no references.
_uncounted = numba.njit(**_OPTIONS, _nrt=False)  # type: ignore[call-overload]
# Callers leave out an intrinsic's first argument, which no type can express.
_intrinsic: Any = extending.intrinsic


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
  return builder.gep(
    context.make_array(kind)(context, builder, array).data, [at]
  )


@_intrinsic
def _prefetch(context: Any, array: Any, index: Any) -> Any:
  def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
    pointer, word = cgutils.voidptr_t, cgutils.int32_t
    address = builder.bitcast(_address(context, builder, array, *args), pointer)
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    fetch = builder.module.declare_intrinsic('llvm.prefetch', [pointer], kind)
    builder.call(fetch, [address, word(0), word(3), word(1)])

  return numba.void(array, index), generate


@_intrinsic
def _store(context: Any, target: Any, to: Any, value: Any) -> Any:
  """Writes a number at a byte of an array."""

  def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
    at = _address(context, builder, target, *args[:2])
    builder.store(args[2], builder.bitcast(at, args[2].type.as_pointer()), 1)

  return numba.void(target, to, value), generate


@_intrinsic
def _copy(
  context: Any, target: Any, to: Any, source: Any, at: Any, n: Any
) -> Any:
  """Copies `n` bytes, without the checks that slices would cost."""

  def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
    into = _address(context, builder, target, *args[:2])
    out_of = _address(context, builder, source, *args[2:4])
    n = args[4]
    small = builder.icmp_unsigned('<=', builder.sub(n, n.type(8)), n.type(8))
    with builder.if_else(small) as (few, many):
      with few:  # Two words, which may overlap, are quicker than a call.
        for at in (n.type(0), builder.sub(n, n.type(8))):
          to, given = (builder.gep(x, [at]) for x in (into, out_of))
          cgutils.raw_memcpy(builder, to, given, n.type(8), 1)
      with many:
        cgutils.raw_memcpy(builder, into, out_of, n, 1)

  return numba.void(target, to, source, at, n), generate


@_compiled
def steps(
  uniform: np.ndarray, to_end: np.ndarray, offset: int, size: int
) -> np.ndarray:
  """The compiled middle of `Store.draw`."""
  found, count = np.empty(len(uniform), np.int64), 0
  for i, number in enumerate(uniform):
    position = offset + int(number * size)
    found[i] = position = position - len(to_end) * (position >= len(to_end))
    _prefetch(to_end, position)
  for position in found:
    found[count] = position
    count += to_end[position] > 0
  return found[:count]


@_compiled
def episodes(
  start: np.ndarray,
  wanted: np.ndarray,
  time: np.ndarray,
  to_end: np.ndarray,
  filler: np.ndarray,
) -> tuple[np.ndarray, ...]:
  """The compiled `Store.episodes_of`."""
  found, n = np.empty((4, len(start)), np.int64), 0
  for frame in start:
    _prefetch(time, frame)
    _prefetch(filler, frame)
  for i, frame in enumerate(start):
    step, usable = time[frame], to_end[frame] - filler[frame]
    found[0, n], found[1, n] = i, frame - step
    found[2, n], found[3, n] = step + usable, step
    n += wanted[i] & (usable > 0)
  return found[0, :n], found[1, :n], found[2, :n], found[3, :n]


@_uncounted
def gather(
  packed: np.ndarray,
  stored: np.ndarray,
  to_end: np.ndarray,
  filler: np.ndarray,
  start: np.ndarray,
  goal: np.ndarray,
  slots: np.ndarray,
  parts: np.ndarray,
  length: int | None,
  rows: np.ndarray,
  left: np.ndarray,
  places: np.ndarray,
  goals: np.ndarray,
  discounts: np.ndarray,
) -> int:
  """Fills the arrays from `rows` on. For all of them, see `CompiledBlock`."""
  size = 2 if length is None else length  # Pairs get code of their own.
  width, achieved, desired = rows.shape[1], goals[0], goals[1]
  fetched, m = parts[0, 0] if len(parts) else 0, 0
  for i in range(len(start)):
    # A prefetch never faults, wherever it points.
    ahead = min(i + _AHEAD, len(start) - 1)
    at = start[ahead] * width
    for line in range(6):
      _prefetch(packed, at + min(64 * line, size * width))
    _prefetch(packed, at + size * width + fetched)
    _prefetch(packed, goal[ahead] * width + fetched)
    _prefetch(to_end, start[ahead])
    _prefetch(filler, start[ahead])

    at, new, to = start[i] * width, goal[i] * width, i * size * width
    left[i] = to_end[start[i]] - (filler[start[i]] & (new >= 0))
    real, byte = min(left[i] + 1, size), 0  # The rest will be padding.
    for k in range(len(slots) if new >= 0 else 0):
      slot, run = slots[k, 0], slots[k, 2]
      if slot < real * width:
        _copy(rows, to + byte, packed, at + byte, max(slot - byte, 0))
        _copy(rows, to + slot, packed, new + slots[k, 1], run)
        byte = slot + run
    _copy(rows, to + byte, packed, at + byte, real * width - byte)
    for t in range(min(left[i], size) if new >= 0 else 0):
      places[0, m], places[1, m] = start[i] + t, goal[i]
      discounts[m] = stored[start[i] + t]
      at, to = at + width, 0
      for k in range(len(parts)):
        given, run = parts[k, 0], parts[k, 1]
        _copy(achieved, to + m * run, packed, at + given, run)
        _copy(desired, to + m * run, packed, new + given, run)
        to += len(discounts) * run
      m += 1
  return m


@_uncounted
def finish(
  rows: np.ndarray,
  mask: np.ndarray,
  left: np.ndarray,
  goal: np.ndarray,
  fields: np.ndarray,
  boundary: np.ndarray,
  length: int | None,
  rewards: np.ndarray,
  discounts: np.ndarray,
  ends: np.ndarray,
) -> None:
  """The compiled `Block.finish`. It takes its padding from `boundary`."""
  size = 2 if length is None else length
  width, m = rows.shape[1], 0
  after, reward, discount = fields[1, 0], fields[2, 0], fields[3, 0]
  for i in range(len(left)):
    to, real = i * size * width, left[i]
    scored = min(real, size) * (goal[i] >= 0)
    for t in range(scored):
      _store(rows, to + t * width + reward, rewards[m + t])
      _store(rows, to + t * width + discount, discounts[m + t])
      if ends[m + t]:
        real = t + 1
        break
    m, at = m + scored, to + real * width
    for t in range(size - 1):
      mask[i, t] = t < real
    if real <= size:
      _store(rows, at - width + after, np.int32(LAST))
    if real < size:
      for k in range(4):
        _copy(rows, at + fields[k, 0], boundary, fields[k, 0], 4)
      for k in range(4, len(fields)):
        byte = at + fields[k, 0]
        _copy(rows, byte, rows, byte - width, fields[k, 1])
      for t in range(1, size - real):
        _copy(rows, at + t * width, rows, at, width)


@_compiled
def pick(
  blocks: np.ndarray, totals: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
  """The compiled `Priorities._pick`."""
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
  """The compiled `Priorities._summarize`."""
  for b in block:
    total, low = 0.0, np.float32(np.inf)
    for offset in range(blocks.shape[1]):
      mass = blocks[b, offset]
      total += mass
      low = min(low, mass if mass > 0 else np.float32(np.inf))
    totals[b], least[b] = total, low
