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

# A goal of more bytes is worth not copying twice.
WIDE = 1024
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
  for number in uniform:
    position = offset + int(number * size)
    position -= len(to_end) * (position >= len(to_end))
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
) -> np.ndarray:
  """The compiled `Store.episodes_of`."""
  found, count = np.empty((4, len(start)), np.int64), 0
  for i, frame in enumerate(start):
    _prefetch(time, start[min(i + 32, len(start) - 1)])
    _prefetch(filler, start[min(i + 32, len(start) - 1)])
    step, usable = time[frame], to_end[frame] - filler[frame]
    found[0, count], found[1, count] = i, frame - step
    found[2, count], found[3, count] = step + usable, step
    count += wanted[i] & (usable > 0)
  return found[:, :count]


@_uncounted
def gather(
  rows: np.ndarray,
  packed: np.ndarray,
  to_end: np.ndarray,
  filler: np.ndarray,
  start: np.ndarray,
  goal: np.ndarray,
  splice: np.ndarray,
  parts: np.ndarray,
  fields: np.ndarray,
  numbers: np.ndarray,
  data: np.ndarray,
  length: int | None,
) -> int:
  """The compiled `Block._gather`. For the arguments, see `CompiledBlock`."""
  count, (capacity, width) = len(start), packed.shape
  size = 2 if length is None else length  # Pairs get code of their own.
  after, discount = fields[1, 0], fields[3, 0]
  frames, goals, offsets, num_steps = (
    numbers[0],
    numbers[1],
    numbers[2],
    numbers[3],
  )
  discounts, achieved, desired = data[0], data[1], data[2]
  fetched, goal_bytes = parts[0, 0] if len(parts) else 0, 0
  for k in range(len(parts)):
    goal_bytes += parts[k, 1]
  wide = len(splice) > 0 and splice[0, 2] > WIDE
  m = offsets[0] = 0
  # Each pass over a few windows finds their rows in the nearest cache.
  for low in range(0, count, 32):
    high, first = min(low + 32, count), m
    for i in range(low, high):
      # A prefetch never faults, wherever it points.
      ahead = min(i + _AHEAD, count - 1)
      at = start[ahead] * width
      for line in range(6):
        _prefetch(packed, at + min(64 * line, size * width))
      _prefetch(packed, at + size * width + fetched)
      _prefetch(packed, goal[ahead] * width + fetched)
      _prefetch(to_end, start[ahead])

      frame, new, to = start[i], goal[i], i * size * width
      if frame + size <= capacity and not (wide and new >= 0):
        _copy(rows, to, packed, frame * width, size * width)
      else:
        for t in range(size):
          at, byte = min(frame + t, capacity - 1) * width, 0
          for k in range(len(splice) if new >= 0 else 0):
            gap = max(splice[k, 0] - byte, 0)
            _copy(rows, to + t * width + byte, packed, at + byte, gap)
            byte = splice[k, 0] + splice[k, 2]
          _copy(rows, to + t * width + byte, packed, at + byte, width - byte)
          for k in range(len(splice) if new >= 0 else 0):
            at = new * width + splice[k, 1]
            _copy(rows, to + t * width + splice[k, 0], packed, at, splice[k, 2])
      usable = to_end[frame]
      if usable <= size + 1 and new >= 0 and filler[frame]:
        usable -= 1
        if usable == size:
          _store(rows, to + (size - 1) * width + after, np.int32(LAST))
      for t in range(size):  # Those past the end are overwritten.
        frames[m + t], goals[m + t] = frame + t, new
      num_steps[i] = real = min(usable, size)
      offsets[i + 1] = m = m + real * (new >= 0)

    for k in range(0 if wide else len(splice)):
      slot, given, run = splice[k, 0], splice[k, 1], splice[k, 2]
      for i in range(low, high):
        at = goal[i] * width + given
        if at >= 0:
          for t in range(size):
            _copy(rows, (i * size + t) * width + slot, packed, at, run)
    for j in range(first, m):
      _copy(discounts, 4 * j, packed, frames[j] * width + discount, 4)
    done = 0
    for k in range(len(parts)):
      given, run = parts[k, 0], parts[k, 1]
      for j in range(first, m):
        to, at = j * goal_bytes + done, (frames[j] + 1) * width + given
        new = goals[j] * width + given
        _copy(achieved, to, packed, at, run)
        _copy(desired, to, packed, new, run)
      done += run
  return m


@_uncounted
def finish(
  rows: np.ndarray,
  mask: np.ndarray,
  numbers: np.ndarray,
  fields: np.ndarray,
  boundary: np.ndarray,
  length: int | None,
  first: int,
  stop: int,
  rewards: np.ndarray,
  discounts: np.ndarray,
  ends: np.ndarray,
) -> None:
  """The compiled `Block.finish`. It takes its padding from `boundary`."""
  size = 2 if length is None else length
  width, offsets = rows.shape[1], numbers[2]
  after, reward, discount = fields[1, 0], fields[2, 0], fields[3, 0]
  base, num_steps = offsets[first], numbers[3]
  for i in range(first, stop):
    to, real, ended = i * size * width, num_steps[i], False
    for t in range(size):
      _prefetch(rows, to + (3 * _AHEAD * size + t) * width + reward)
    m = offsets[i] - base
    for t in range(min(offsets[i + 1] - offsets[i], size)):
      _store(rows, to + t * width + reward, rewards[m + t])
      _store(rows, to + t * width + discount, discounts[m + t])
      if ends[m + t]:
        real, ended = t + 1, True
        break
    for t in range(size - 1):
      mask[i, t] = t < real
    at = to + real * width
    if ended or real < size:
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
