"""Compiled forms of priorities and, for common settings, of relabeled windows.

They need Numba, the extra `fast`. The NumPy code is the definition: these give
the same bytes for the same random numbers, and a test holds them to that. The
gain is one pass over each window, with the rows of later windows already on
their way from memory.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending

from relabel.episodes.frames import FIRST, LAST

# How many windows ahead rows are requested.
_AHEAD = 12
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
def _close_bytes(
  octets: np.ndarray, a: int, b: int, size: int, tolerance: float
) -> bool:
  """Says whether two runs of uint8 are close, and stops once they can't be."""
  total: Any = 0
  for done in range(0, size, 512):
    count = min(512, size - done)
    left, right = octets[a + done :][:count], octets[b + done :][:count]
    for i in range(count):
      gap = np.int32(left[i]) - np.int32(right[i])
      total += gap * gap
    if np.sqrt(total) > tolerance:
      return False
  return True


@_compiled
def windows(
  rows: np.ndarray,
  out: np.ndarray,
  steps: np.ndarray,
  start: np.ndarray,
  chances: np.ndarray,
  places: np.ndarray,
  dims: np.ndarray,
  actions: np.ndarray,
  numbers: np.ndarray,
  probability: float,
  terminate: bool,
) -> None:
  """Fills `out` with relabeled and padded windows, and `steps` [B] as well.

  Args:
    rows: int32 [capacity, width], the store.
    out: int32 [B, size, width].
    steps: int64 [B], the real steps in each window.
    start: [B], positions in `rows`.
    chances: [2, B], which decide on relabeling and on the goal.
    places: Where in a row its fields lie; see `compiled.Kernel`.
    dims: The entries of a float32 goal that count; none for a uint8 goal, of
      which all do.
    actions: The words of a row that hold the action and the policy info.
    numbers: The tolerance, the rewards of failure and of success, and
      the discount of padding.
    probability: That of relabeling.
    terminate: Whether a success ends a window.
  """
  count, size, width = out.shape
  kind, after, reward, discount, time, rest, filler = places[:7]
  achieved, desired, goal_size = places[7:]
  tolerance, failure_reward, success_reward, padding = numbers
  words, result = rows.reshape(-1), out.reshape(-1)
  floats, result_floats = words.view(np.float32), result.view(np.float32)
  octets, result_octets = words.view(np.uint8), result.view(np.uint8)
  # Per window, the first byte of its goal; -1 where it keeps its own.
  goals = np.empty(count, np.int64)

  def reached(frame: int, goal: int) -> bool:
    state = 4 * frame + achieved
    if not len(dims):
      return _close_bytes(octets, state, goal, goal_size, tolerance)
    total = np.float32(0)
    for dim in dims:
      gap = floats[(state >> 2) + dim] - floats[(goal >> 2) + dim]
      total += gap * gap
    return np.sqrt(total) <= np.float32(tolerance)

  # Three stages run a fixed distance apart: fetch, choose a goal, write.
  for turn in range(count + 2 * _AHEAD):
    if turn < count:
      first = start[turn] * width
      # A prefetch never faults, so it may point past the end.
      for word in range(0, min(size * width, 16 * _LINE) + _LINE - 1, _LINE):
        _prefetch(words, first + word)
      _prefetch(octets, 4 * (first + size * width) + achieved)

    i = turn - _AHEAD
    if 0 <= i < count:
      first = start[i] * width
      left = words[first + rest] - octets[4 * first + filler]
      goals[i] = -1
      if chances[0, i] < probability and left > 0:
        ahead = 1 + int(chances[1, i] * left)
        goals[i] = 4 * (first + ahead * width) + achieved
        _prefetch(octets, goals[i])

    i = turn - 2 * _AHEAD
    if i < 0:
      continue
    first, to, goal = start[i] * width, i * size * width, goals[i]
    real = min(words[first + rest], size)
    _copy(result, to, words, first, min(real + 1, size) * width)
    if goal >= 0:
      left = words[first + rest] - octets[4 * first + filler]
      real = min(left, size)
      for t in range(real):
        frame, step = first + t * width, to + t * width
        success = reached(frame + width, goal)
        result_floats[step + reward] = (
          success_reward if success else failure_reward
        )
        if success and terminate:
          result_floats[step + discount] = 0
          result[step + after] = LAST
          real = t + 1
          break
        if t + 1 == left:
          result[step + after] = LAST
        if (
          t + 1 == real
          and floats[frame + discount] == 0
          and words[frame + after] == LAST
          and reached(frame + width, 4 * frame + desired)
        ):
          result_floats[step + discount] = (
            floats[frame - width + discount] if words[frame + time] else 1
          )
      for t in range(min(real + 1, size)):
        place = 4 * (to + t * width) + desired
        _copy(result_octets, place, octets, goal, goal_size)
    steps[i] = real
    for t in range(real, size):
      step = to + t * width
      if t > real:
        _copy(result, step, result, step - width, width)
        continue
      for word in actions:
        result[step + word] = result[step - width + word]
      result[step + kind], result[step + after] = LAST, FIRST
      result_floats[step + reward] = 0
      result_floats[step + discount] = padding


@_compiled
def pick(
  blocks: np.ndarray, totals: np.ndarray, chances: np.ndarray
) -> np.ndarray:
  """The compiled `priorities.pick`."""
  running = totals.cumsum()
  width, count = blocks.shape[1], chances.shape[1]
  mass = blocks.reshape(-1)
  position = np.empty(count, np.int64)
  for i in range(count):
    target, block, span = chances[0, i] * running[-1], 0, len(running)
    while span > 1:  # A binary search with no branch to mispredict.
      half = span // 2
      block += half * (running[block + half - 1] <= target)
      span -= half
    position[i] = block * width
    for word in range(0, width, _LINE):
      _prefetch(mass, position[i] + word)
  for i in range(count):
    first = position[i]
    target, total = chances[1, i] * totals[first // width], 0.0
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
