"""A block of windows, gathered at once and finished a part at a time.

A window with a new goal is the beginning of a copy from its first step. A block
holds none of the rule: it hands out the steps to judge, and writes the verdict.
"""

import functools
import itertools
from typing import Any

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.frames import LAST
from relabel.goals import steps as steps_lib
from relabel.goals import values
from relabel.goals.source import Places
from relabel.sampling import optional, store_source, windows


class Block:
  """B windows of `size` frames. Making one calls no code of the user's.

  Args:
    source: The stored frames.
    start: [B], the position of each one's first step.
    size: The frames in a window.
    goal: Where their new goals are; a row of -1 keeps the stored goal.
    padding: The discount of padding.

  Attributes:
    frames: [B * size, ...], end to end.
    shows_goals: Whether `frames` hold the new goals already.
    mask: [B, size - 1], as in `SampleInfo`, once `finish` has run.
    steps: The M steps of the windows that have a new goal, in order.
    discount: [M], their stored discounts.
    offsets: [B + 1], where each window's steps begin among those.
  """

  shows_goals = False
  frames: Any

  def __init__(
    self,
    source: store_source.StoreSource,
    start: np.ndarray,
    size: int,
    goal: Places,
    padding: float,
  ) -> None:
    self.start, self.size, self.goal = start, size, goal
    self._source, self._padding = source, padding
    self.mask = np.empty((len(start), size - 1), np.float32)
    self._gather()

  def _gather(self) -> None:
    source, start, size = self._source, self.start, self.size
    store, chosen = source.store, self.goal.row >= 0
    # What lies beyond a window's end is overwritten by its padding.
    index = np.minimum(ranges.runs(start, size), store.capacity - 1)
    self.frames = store.take(index)
    # A copy ends a step before any filler.
    to_end = store.columns.steps_to_end.take(start)
    to_end -= store.columns.filler.take(start) & chosen
    self._num_steps = np.minimum(to_end, size, dtype=np.int64)
    ended = (chosen & (to_end == size)).nonzero()[0]
    self.frames.next_step_type[ended * size + size - 1] = LAST
    scored = self._num_steps * chosen
    self._at = at = windows.real_frames(scored, size)
    self.offsets = np.append(0, scored.cumsum())
    self.discount = self.frames.discount[at]
    self.steps = steps_lib.Steps(source, index.take(at), self.goal[at // size])

  def parts(self, count: int) -> list[tuple[slice, Any, np.ndarray]]:
    """Returns each `count` windows, with their `steps` and `discount`."""
    total = len(self.start)
    if count == total:
      return [(slice(0, count), self.steps, self.discount)]
    cuts = itertools.pairwise(self.offsets[: total + 1 : count].tolist())
    rows = list(itertools.starmap(slice, cuts))
    return [
      (slice(i * count, (i + 1) * count), steps, self.discount[rows[i]])
      for i, steps in enumerate(steps_lib.select_each(self.steps, rows))
    ]

  def leaves(self, outer: tuple[int, ...]) -> list[np.ndarray]:
    """Returns those of `frames`, with the first axis in the shape `outer`."""
    return [x.reshape(outer + x.shape[1:]) for x in nest.flatten(self.frames)]

  def finish(
    self,
    part: slice,
    reward: np.ndarray,
    discount: np.ndarray,
    ends: np.ndarray,
  ) -> None:
    """Writes the verdict on the steps of a range of windows, and pads those."""
    frames, size = self.frames, self.size
    offsets = self.offsets[part.start : part.stop + 1]
    at, scored = self._at[offsets[0] : offsets[-1]], np.diff(offsets)
    frames.reward[at], frames.discount[at] = reward, discount
    frames.next_step_type[at[ends]] = LAST
    steps = self._num_steps[part] - scored + ranges.until_first(ends, scored)
    rows = np.s_[part.start * size : part.stop * size]
    windows.pad(nest.map(lambda x: x[rows], frames), steps, self._padding)
    self.mask[part] = windows.mask(steps, size)


class CompiledBlock(Block):
  """Does the same by moving runs of the packed rows' bytes."""

  def __init__(self, runs: 'Runs', *args: Any) -> None:
    self._runs = runs
    super().__init__(*args)

  def _gather(self) -> None:
    source, runs, goal = self._source, self._runs, self.goal
    store, total = source.store, len(self.start) * self.size
    splice, parts = runs.splice, runs.goal
    if goal.table is not None:
      splice, parts = splice[:0], parts[:0]
    self.shows_goals = len(splice) > 0
    self._rows = np.empty((total, store.row_bytes), np.uint8)
    # The steps' frames and goals, and the windows' offsets and real steps.
    self._numbers = np.empty((4, total + 8), np.int64)
    # The steps' discounts, achieved goals and desired goals.
    data = np.empty((3, total * 8 * (runs.goal_bytes // 8 + 1)), np.uint8)
    count = runs.kernels.gather(
      self._rows,
      store.packed,
      *store.columns[3:],
      self.start,
      goal.row,
      splice,
      parts,
      runs.fields,
      self._numbers,
      data,
    )
    self._arguments = (
      self._rows,
      self.mask,
      self._numbers,
      runs.fields,
      runs.boundary(self._padding),
    )
    self.offsets, self.discount = (
      self._numbers[2],
      np.ndarray(count, np.float32, data),
    )
    frame, row = self._numbers[:2, :count]
    self.steps = steps_lib.Steps(source, frame, Places(row, goal.table))
    if len(parts):
      found = vars(self.steps)
      found['achieved_goal'] = runs.as_goals(count, data[1])
      found['desired_goal'] = runs.as_goals(count, data[2])

  @functools.cached_property
  def frames(self) -> Any:  # type: ignore[override]
    return self._source.store.unpack(self._rows)

  def leaves(self, outer: tuple[int, ...]) -> list[np.ndarray]:
    return self._source.store.leaves(self._rows, outer)

  def finish(
    self,
    part: slice,
    reward: np.ndarray,
    discount: np.ndarray,
    ends: np.ndarray,
  ) -> None:
    self._runs.kernels.finish(
      *self._arguments, part.start, part.stop, reward, discount, ends
    )


class Runs:
  """Where things lie in a store's rows, as (start, size) in bytes.

  Attributes:
    fields: The step type, the next one, the reward and the discount; then the
      arrays of the action and of the policy info.
    splice: For each slot of the layout (its start, that of the achieved goal
      that it takes, their size), if bytes will do.
    goal: The parts of the achieved goal, if they are worth fetching ahead.
  """

  def __init__(self, source: store_source.StoreSource) -> None:
    self.kernels, self._store = optional.kernels(), source.store
    frames, find = source.frames, source.store.bytes_of
    marks = frames.step_type, frames.next_step_type, *frames[-2:]
    fields = nest.flatten((marks, frames.action, frames.policy_info))
    self.fields = np.array(list(map(find, fields)), np.int64)
    self.splice = np.zeros((0, 3), np.int64)
    self.goal, self.goal_bytes = self.fields[:0], 0
    self._boundaries: dict[float, np.ndarray] = {}
    if source.layout is None or (goals := source.achieved_column) is None:
      return
    parts = values.parts(goals)
    found: Any = list(map(find, parts))
    if not (source.same_types and all(found)):
      return
    if sum(size for _, size in found) <= self.kernels.WIDE:
      self.goal = np.array(found, np.int64)
      self._record = np.dtype([('', x.dtype, x.shape[1:]) for x in parts])
      self._pack = nest.packer(goals)
      self.goal_bytes = self._record.itemsize
    slots = source.slots() or []
    splice = [(find(x), found[i], x.dtype == parts[i].dtype) for x, i in slots]
    if splice and all(to and same for to, _, same in splice):
      self.splice = np.array(sorted((to[0], *run) for to, run, _ in splice))  # type: ignore[index]

  def as_goals(self, count: int, data: np.ndarray) -> values.Goals:
    records = np.ndarray(count, self._record, data)
    return self._pack(list(map(records.__getitem__, self._record.names or ())))

  def boundary(self, discount: float) -> np.ndarray:
    """Returns a row of padding, as `windows.pad` makes it."""
    if discount not in self._boundaries:
      rows = np.zeros((2, self._store.row_bytes), np.uint8)
      windows.pad(self._store.unpack(rows), np.ones(1, int), discount)
      self._boundaries[discount] = rows[1]
    return self._boundaries[discount]


def maker(source: store_source.StoreSource) -> Any:
  """Returns the quickest class of block for a source, with that bound."""
  frames = source.frames
  marks = (
    frames.step_type,
    frames.next_step_type,
    frames.reward,
    frames.discount,
  )
  usual = [x.dtype for x in marks] == [
    np.int32,
    np.int32,
    np.float32,
    np.float32,
  ]
  if not usual or source.store.has_text or optional.kernels() is None:
    return functools.partial(Block, source)
  return functools.partial(CompiledBlock, Runs(source), source)
