"""A block of windows: gathered, then judged by the caller, then finished.

A window with a new goal is the beginning of a copy from its first step. A block
holds none of the rule: it hands out the steps to judge, and writes the verdict.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.frames import LAST
from relabel.goals import purity, values
from relabel.goals.source import Places
from relabel.goals.steps import Steps
from relabel.sampling import optional, windows
from relabel.sampling.store_source import StoreSource

# A goal of more bytes is gathered only if the reward asks for it.
_WIDE = 1024
_GOALS = ('achieved_goal', 'desired_goal')


class Block:
  """B windows of `size` frames. Making one calls no code of the user's.

  Args:
    source: The stored frames.
    size: The frames in a window.
    padding: The discount of padding.
    start: [B], the position of each one's first step.
    goal: Where their new goals are; a row of -1 keeps the stored goal.

  Attributes:
    frames: [B * size, ...], end to end. Padding holds anything until `finish`.
    left: [B], the steps to each one's end. A copy ends a step before filler.
    shows_goals: Whether `frames` hold the new goals already.
    steps: The M steps of the windows that have a new goal, in order.
    discount: [M], their stored discounts.
  """

  shows_goals = False
  frames: Any

  def __init__(
    self,
    source: StoreSource,
    size: int,
    padding: float,
    start: np.ndarray,
    goal: Places,
  ) -> None:
    self._size, self._padding, chosen = size, padding, goal.row >= 0
    to_end, filler = source.store.columns[3:]
    self.left: Any = to_end.take(start) - (filler.take(start) & chosen)
    # What lies beyond a window's end is overwritten by its padding.
    index = np.minimum(ranges.runs(start, size), source.store.capacity - 1)
    self.frames = source.store.take(index)
    self._scored = scored = np.minimum(self.left, size) * chosen
    self._at = at = windows.real_frames(scored, size)
    self.discount = self.frames.discount[at]
    self.steps = Steps(source, index.take(at), goal[at // size])

  def finish(self, *verdict: np.ndarray) -> np.ndarray:
    """Writes rewards, discounts and ends [M], pads, and returns the mask."""
    frames, at, size, left = self.frames, self._at, self._size, self.left
    frames.reward[at], frames.discount[at], ends = verdict
    frames.next_step_type[at[ends]] = LAST
    frames.next_step_type[size - 1 :: size][left == size] = LAST
    cut = self._scored - ranges.until_first(ends, self._scored)
    steps = np.minimum(left, size) - cut
    windows.pad(frames, steps, self._padding)
    return windows.mask(steps, size)

  def leaves(self, outer: tuple[int, ...]) -> list[np.ndarray]:
    """Returns those of `frames`, with the first axis in the shape `outer`."""
    return [x.reshape(outer + x.shape[1:]) for x in nest.flatten(self.frames)]


class Runs:
  """Where things lie in a packed row, as (start, size) in bytes.

  Attributes:
    fields: The step type, the next one, the reward and the discount; then the
      arrays of the action and of the policy info.
    boundary: A row of padding.
    parts: Those of the achieved goal, if it is worth fetching with the rows.
    types: Their shapes, dtypes and bytes before them; `pack` makes goals.
    slots: For each place in a window that shows the goal, its start and the run
      of the achieved goal that it takes; none unless bytes will do.
  """

  def __init__(self, source: StoreSource, size: int, padding: float) -> None:
    self.source, self.size, store = source, size, source.store
    frames, find = source.frames, store.bytes_of
    fields = nest.flatten((_marks(source), frames.action, frames.policy_info))
    self.fields = np.array(list(map(find, fields)))
    rows = np.zeros((2, store.row_bytes), np.uint8)
    windows.pad(store.unpack(rows), np.ones(1, int), padding)
    self.boundary, self.goal_bytes = rows[1], 0
    self.parts, self.slots = np.zeros((0, 2), int), np.zeros((0, 3), int)
    layout = source.layout
    pure = layout is not None and purity.settings(layout.achieved) is not None
    if not pure or (goals := source.achieved_column) is None:
      return
    parts = values.parts(goals)
    found: Any = list(map(find, parts))
    if not (source.same_types and all(found)):
      return
    sizes = np.array(found)[:, 1]
    if sizes.sum() <= _WIDE:
      self.parts, self.goal_bytes = np.array(found), int(sizes.sum())
      before = zip(parts, ranges.starts(sizes).tolist(), strict=True)
      self.types = [(x.shape[1:], x.dtype, at) for x, at in before]
      self.pack = nest.packer(goals)
    slots: Any = source.slots or []
    if slots and all(find(x) and x.dtype == parts[i].dtype for x, i in slots):
      each = sorted((find(x)[0], *found[i]) for x, i in slots)  # type: ignore[index]
      shifts = np.outer(range(size), [store.row_bytes, 0, 0])
      self.slots = (shifts[:, None] + each).reshape(-1, 3)


class CompiledBlock(Block):
  """Does the same by moving runs of the packed rows' bytes."""

  def __init__(self, runs: Runs, start: np.ndarray, goal: Places) -> None:
    source, size, slots, parts = runs.source, runs.size, runs.slots, runs.parts
    if goal.table is not None:
      slots, parts = slots[:0], parts[:0]
    self._store = store = source.store
    self.shows_goals = len(slots) > 0
    total, length = len(start) * size, None if size == 2 else size
    self._rows = rows = np.empty((total, store.row_bytes), np.uint8)
    self._mask = np.empty((len(start), size - 1), np.float32)
    self.left = left = np.empty(len(start), np.int64)
    self._given = left, goal.row, runs.fields, runs.boundary, length
    # For each step: its frame and its goal's; those two goals; its discount.
    room = total + -total % 16  # So that each part of the goals is aligned.
    places = np.empty((2, room), np.int64)
    goals = np.empty((2, room * runs.goal_bytes), np.uint8)
    discount = np.empty(room, np.float32)
    stored = store.packed, source.frames.discount, *store.columns[3:]
    count = optional.kernels().gather(
      *(*stored, start, goal.row, slots, parts, length),
      *(rows, left, places, goals, discount),
    )
    self.discount = discount[:count]
    goal = Places(places[1, :count], goal.table)
    self.steps = steps = Steps(source, places[0, :count], goal)
    for i, name in enumerate(_GOALS if len(parts) else ()):
      each: list[np.ndarray] = [
        np.ndarray((count, *shape), dtype, goals[i], room * at)
        for shape, dtype, at in runs.types
      ]
      setattr(steps, name, runs.pack(each))

  @functools.cached_property
  def frames(self) -> Any:  # type: ignore[override]
    return self._store.unpack(self._rows)

  def finish(self, *verdict: np.ndarray) -> np.ndarray:
    optional.kernels().finish(self._rows, self._mask, *self._given, *verdict)
    return self._mask

  def leaves(self, outer: tuple[int, ...]) -> list[np.ndarray]:
    return self._store.leaves(self._rows, outer)


def maker(
  source: StoreSource, size: int, padding: float
) -> Callable[[np.ndarray, Places], Block]:
  """Returns the quickest way from `start` and `goal` to a block."""
  usual = [x.dtype for x in _marks(source)] == ['i4', 'i4', 'f4', 'f4']
  if usual and source.store.is_packed and optional.kernels():
    return functools.partial(CompiledBlock, Runs(source, size, padding))
  return functools.partial(Block, source, size, padding)


def _marks(source: StoreSource) -> list[np.ndarray]:
  frames = source.frames
  return [frames.step_type, *frames[-3:]]
