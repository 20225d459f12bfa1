"""The compiled steps of a batch: `draw`, `gather` and `finish`.

They share an int64 array `windows` [4, B], whose rows `windows.py` names. A
position is the index of a frame in its store.
"""

from typing import Any

import numpy as np

from relabel.episodes.compiled import (
  address,
  copy,
  inline,
  loop,
  prefetch,
  uniform,
)
from relabel.goals import plans
from relabel.sampling import rows as rows_lib
from relabel.sampling.windows import GOAL, ID, LEFT, START
from relabel.transforms.cut import until_success

# Memory is requested for the window that is so many ahead.
_AHEAD = 16
# A goal from anywhere is sought so often by chance, and then by a full scan.
_TRIALS = 256


@loop
def draw(
  key: int,
  oldest: int,
  end: int,
  time: np.ndarray,
  to_end: np.ndarray,
  filler: np.ndarray,
  unsafe: Any,
  rank: Any,
  select: Any,
  firsts: Any,
  plan: np.ndarray,
  probability: float,
  num_steps: int,
  windows: np.ndarray,
  chances: np.ndarray,
) -> None:
  """Picks steps uniformly, unless they are given, and then their goals.

  Args:
    key: Fixes the random numbers.
    oldest: The id of the oldest stored frame.
    end: One past the id of the newest.
    time: As in `store.Rows`, and so are the next two.
    to_end: See `time`.
    filler: See `time`.
    unsafe: Whether each frame is unsafe. This and the next two may be None.
    rank: As in `pool.SafeFrames`.
    select: The same.
    firsts: The ids of the episodes' first frames, if `plan` needs them.
    plan: The strategy's `Plan.table`. The module `plans` also says how a goal
      from anywhere, or a desired goal, is written.
    probability: The chance that a step gets a goal.
    num_steps: How many steps are stored; 0 if the row START is given.
    windows: The result.
    chances: float32 [2, B] gets each step's probability and weight, unless the
      steps are given.
  """
  count, capacity, span = windows.shape[1], len(to_end), end - oldest
  offset, number = oldest % capacity, count
  for i in range(count if num_steps else 0):
    at = _wrap(offset + int(uniform(key, i) * span), capacity)
    windows[START, i], chances[0, i], chances[1, i] = at, 1 / num_steps, 1
    prefetch(address(to_end) + at * to_end.strides[0])
  for i in range(count):
    at = windows[START, i]
    while num_steps and not to_end[at]:  # No step begins at a boundary frame.
      number += 1
      at = _wrap(offset + int(uniform(key, number) * span), capacity)
    windows[START, i] = at
    windows[ID, i] = oldest + _wrap(at - offset + capacity, capacity)

  roams = False
  for part in range(len(plan)):
    roams |= plan[part, plans.KIND] == plans.ANYWHERE
  for i in range(count):
    at, part, number = windows[START, i], 0, number + 2
    if roams:  # Asks for the frame that `_anywhere` will try first.
      seed = int(uniform(key, number + 2 * _AHEAD) * 2.0**62)
      ahead = _wrap(offset + int(uniform(seed, 0) * span), capacity)
      prefetch(address(to_end) + ahead * to_end.strides[0])
    # One number decides whether there is a goal, and from which strategy.
    chance, u = uniform(key, number - 1), uniform(key, number)
    for other in range(len(plan) - 1):
      part += chance >= probability * plan[other, plans.SHARE]
    kind, usable, goal = plan[part, plans.KIND], to_end[at] - filler[at], -1
    first, last = at - time[at], at + usable
    if kind == plans.FUTURE:
      last = min(last, at + int(plan[part, plans.DISTANCE]))
      goal = _between(first, at, last, u, plan[part, plans.DECAY], rank, select)
    elif kind == plans.SAME_EPISODE:
      goal = _between(first, first, last, u, 0.0, rank, select)
    elif kind == plans.FINAL:
      goal = _between(first, first, last, 1.0, 0.0, rank, select)
    elif kind == plans.CURRENT:
      goal = at if _is_safe(unsafe, at) else -1
    elif kind == plans.ANY_DESIRED:
      if firsts is not None:
        other = firsts[int(u * len(firsts))] % capacity
        goal = -2 - (other + max(to_end[other] - filler[other] - 1, 0))
    elif chance < probability:
      seed = int(u * 2.0**62)
      goal = _anywhere(seed, offset, span, time, to_end, filler, unsafe)
      goal += int(plan[part, plans.DISTANCE]) * (goal >= 0)
    windows[GOAL, i] = goal if (chance < probability) & (usable > 0) else -1


@inline
def _wrap(position: int, capacity: int) -> int:
  return position - capacity * (position >= capacity)


@inline
def _is_safe(unsafe: Any, at: int) -> bool:
  if unsafe is None:
    return True
  return not unsafe[at]


@inline
def _between(
  first: int, at: int, last: int, u: float, decay: float, rank: Any, select: Any
) -> int:
  """Picks a safe frame after `at`, up to `last`; -1 if there is none."""
  count = last - at if rank is None else rank[last] - rank[at]
  if count <= 0:
    return -1
  k = int(min(np.log(1 - u) / decay if decay else u * count, count - 1))
  if rank is None:
    return at + 1 + k
  return first + select[first + rank[at] + k]


@inline
def _anywhere(
  key: int,
  offset: int,
  span: int,
  time: np.ndarray,
  to_end: np.ndarray,
  filler: np.ndarray,
  unsafe: Any,
) -> int:
  """Picks any stored frame that may be a goal; -1 if there is none."""
  found, seen = -1, 0
  for trial in range(_TRIALS + span):
    u = uniform(key, trial)
    index = int(u * span) if trial < _TRIALS else trial - _TRIALS
    at = _wrap(offset + index, len(time))
    if time[at] > 0 and to_end[at] >= filler[at] and _is_safe(unsafe, at):
      if trial < _TRIALS:
        return at
      seen += 1
      found = at if u * seen < 1 else found
  return found


@loop
def gather(
  to_end: np.ndarray,
  filler: np.ndarray,
  runs: np.ndarray,
  starts: Any,
  judged: int,
  windows: np.ndarray,
  rows: np.ndarray,
  steps: np.ndarray,
  goals: np.ndarray,
) -> tuple[int, int, bool]:
  """Copies windows with their new goals in, and lists the steps to score.

  Args:
    to_end: As in `store.Rows`.
    filler: The same.
    runs: What to copy, from `rows.Reader`.
    starts: Where each part of the store begins; None if it has one part.
    judged: So many steps of a window with a new goal are scored.
    windows: This fills in the row LEFT.
    rows: uint8 [B, size, bytes] gets the frames. Padding is left unwritten.
    steps: int64 [3, room] gets the positions of the steps to score, and of
      their goals; and the windows whose last step terminates.
    goals: uint8 [2, room * bytes] gets their achieved and desired goals.

  Returns:
    The number of steps; that of such windows; and whether the goals are in.
  """
  count, size, width = rows.shape
  out, room = address(rows), steps.shape[1]
  total, ended, blank = 0, 0, False
  start, goal, left = windows[START], windows[GOAL], windows[LEFT]
  # The runs of a kind lie side by side.
  positions = _first(runs, rows_lib.POSITIONS)
  padding = _first(runs, rows_lib.PADDING)
  slots, achieved = _first(runs, rows_lib.SLOT), _first(runs, rows_lib.ACHIEVED)
  discount = runs[len(runs) - 1]
  for i in range(count):
    here, new, row = start[i], goal[i], out + i * size * width
    ahead = min(i + _AHEAD, count - 1)
    prefetch(_find(runs[slots], starts, goal[ahead])[0])
    # A writer may have put a boundary frame here since the draw.
    left[i] = real = max(to_end[here] - (filler[here] & (new >= 0)), 0)
    frames = min(real + 1, size)
    for r in range(positions):
      to, length = runs[r, rows_lib.TO], runs[r, rows_lib.SIZE]
      at, _ = _find(runs[r], starts, start[ahead])
      for line in range(0, min(size * length + 64, 448), 64):
        prefetch(at + line)
      at, stride = _find(runs[r], starts, here)
      if stride == length == width:
        copy(row, at, frames * width)
      else:
        for t in range(frames):
          copy(row + t * width + to, at + t * stride, length)
    for r in range(positions, padding):
      for t in range(size):
        steps[0, total] = here + t  # A free place, with an address.
        to = row + t * width + runs[r, rows_lib.TO]
        copy(to, address(steps) + 8 * total, 8)
    for r in range(padding, slots):
      for t in range(frames):
        blank |= _is_zero(rows[i, t], runs[r])
    for r in range(slots, achieved, 2):
      to, length = runs[r, rows_lib.TO], runs[r, rows_lib.SIZE]
      at, stride = _find(runs[r + (new < 0)], starts, here if new < 0 else new)
      for t in range(0 if blank else frames):
        copy(row + t * width + to, at + t * stride * (new < 0), length)
    if new < 0:
      continue
    for t in range(min(real, judged)):
      steps[0, total], steps[1, total] = here + t, new
      for r in range(achieved, len(runs) - 1):
        length = runs[r, rows_lib.SIZE]
        to = address(goals) + runs[r, rows_lib.TO] * room + total * length
        copy(to, _find(runs[r], starts, here + t + 1)[0], length)
        copy(to + goals.shape[1], _find(runs[r], starts, new)[0], length)
      total += 1
    if 0 < real <= judged:
      steps[2, ended] = i
      ended += _is_zero(rows[i, real - 1], discount)
  return total, ended, slots < achieved and not blank


@inline
def _first(runs: np.ndarray, kind: int) -> int:
  """Returns where the runs of a kind begin, or would begin."""
  index = 0
  while runs[index, rows_lib.KIND] < kind:
    index += 1
  return index


@inline
def _find(run: np.ndarray, starts: Any, position: int) -> tuple[int, int]:
  """Returns the address of a run's bytes in a frame, and their stride."""
  part = 0
  if starts is not None:
    span = len(starts)
    while span > 1:
      part += span // 2 * (starts[part + span // 2] <= position)
      span -= span // 2
    position -= starts[part]
  at, stride = run[rows_lib.FROM + 2 * part], run[rows_lib.FROM + 2 * part + 1]
  return at + position * stride, stride


@inline
def _is_zero(row: np.ndarray, run: np.ndarray) -> bool:
  """Says whether a run is zeros, apart from the sign bit of minus zero."""
  at, end = run[rows_lib.TO], run[rows_lib.TO] + run[rows_lib.SIZE]
  while at < end and not row[at] & 0x7F:
    at += 1
  return at == end


@loop
def finish(
  fields: np.ndarray,
  marks: np.ndarray,
  judged: int,
  terminate: bool,
  reward: np.ndarray,
  success: np.ndarray,
  windows: np.ndarray,
  rows: np.ndarray,
  mask: np.ndarray,
) -> None:
  """Writes the new rewards, cuts at the first success, and pads.

      2 real steps   F  M  L  L      The frame after the last step holds the
                     s0 s1 s2 s2     final observation. It and all later frames
                     r0 r1 0  0      become boundary frames.

  Args:
    fields: [F, 2], the first byte and the size, in a row, of the step type, the
      next step type, the reward, the discount, and the runs of the action and
      of the policy info.
    marks: uint8 [2, bytes]: a step that terminates, and a frame of padding.
    judged: As for `gather`.
    terminate: Whether a success ends a window.
    reward: The bytes of the new rewards of the steps that `gather` listed.
    success: Which of those steps are successes.
    windows: As `gather` left it.
    rows: The same.
    mask: float32 [B, size - 1] gets 1 for each real step.
  """
  count, size, width = rows.shape
  terminal, padding, first = address(marks[0]), address(marks[1]), 0
  after, paid, discount = fields[1, 0], fields[2, 0], fields[3, 0]
  paid_size = fields[2, 1]
  for i in range(count):
    row, real = address(rows) + i * size * width, windows[LEFT, i]
    if windows[GOAL, i] >= 0:
      scored = min(real, judged)
      for t in range(scored):
        at = address(reward) + (first + t) * paid_size
        copy(row + t * width + paid, at, paid_size)
      kept = until_success(success, first, scored) if terminate else 0
      if kept and success[first + kept - 1]:
        real, at = kept, row + (kept - 1) * width
        copy(at + discount, terminal + discount, fields[3, 1])
      first += scored
    for t in range(size - 1):
      mask[i, t] = t < real
    at = row + real * width
    if 0 < real <= size:
      copy(at - width + after, terminal + after, fields[1, 1])
    if 0 < real < size:
      for k in range(len(fields)):
        given = padding if k < 4 else at - width
        copy(at + fields[k, 0], given + fields[k, 0], fields[k, 1])
      for t in range(1, size - real):
        copy(at + t * width, at, width)
