"""The compiled steps of a `GoalSampler`. Importing this loads Numba."""

import numpy as np

from relabel.episodes.compiled import address, copy, inline, loop, prefetch

# Memory is requested for the row that is so many ahead.
_AHEAD = 32


@loop
def take(
  parts: np.ndarray, size: int, index: np.ndarray, out: np.ndarray
) -> None:
  """Copies rows of a column, which may lie in several arrays.

  Args:
    parts: [P, 3], the first position, the address and the stride of each array.
    size: The bytes in a row.
    index: [N], the positions to copy. They are not checked.
    out: uint8 [N * size] gets the rows.
  """
  count, head = len(index), min(size, 256)
  for i in range(-_AHEAD, count):
    if i + _AHEAD < count:
      at = _find(parts, index[i + _AHEAD])
      for line in range(0, head, 64):
        prefetch(at + line)
      prefetch(at + head - 1)
    if i >= 0:
      copy(address(out) + i * size, _find(parts, index[i]), size)


@inline
def _find(parts: np.ndarray, position: int) -> int:
  part, span = 0, len(parts)
  while span > 1:
    part += span // 2 * (parts[part + span // 2, 0] <= position)
    span -= span // 2
  return parts[part, 1] + (position - parts[part, 0]) * parts[part, 2]


@loop
def locate(
  step: np.ndarray,
  goal: np.ndarray,
  to_end: np.ndarray,
  filler: np.ndarray,
  subgoal_steps: int,
  out: np.ndarray,
) -> int:
  """Works out where goals lie, seen from their steps.

  Args:
    step: [B], the positions of the steps.
    goal: [B], those of their goals, or -1. A goal from anywhere is marked by a
      position that lies one whole store further on.
    to_end: As in `store.Rows`.
    filler: The same.
    subgoal_steps: How far ahead a subgoal lies, at most.
    out: int64 [3, B] gets each goal's frame, its offset, and its subgoal's
      frame.

  Returns:
    How many of the goals are -1.
  """
  missing, capacity = 0, len(to_end)
  for i in range(len(step)):
    at, offset = step[i], goal[i] - step[i]
    left = to_end[at] - filler[at]
    ahead = (offset >= 0) & (offset <= left)
    out[0, i] = goal[i] - capacity * (goal[i] >= capacity)
    out[1, i] = offset if ahead else -1
    out[2, i] = at + min(offset if ahead else left, subgoal_steps)
    missing += goal[i] < 0
  return missing
