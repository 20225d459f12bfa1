"""A block of windows, gathered at once and finished a part at a time.

A window with a new goal is the beginning of a copy from its first step. A block
holds none of the rule: it hands out the steps to judge, and writes the verdict.
"""

import functools
from typing import Any

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.frames import LAST
from relabel.goals import steps as steps_lib
from relabel.goals.source import Places
from relabel.sampling import optional, store_source, windows

_GOALS = ('achieved_goal', 'desired_goal')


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

  def leaves(self, outer: tuple[int, ...]) -> list[np.ndarray]:
    """Returns those of `frames`, with the first axis in the shape `outer`."""
    return [x.reshape(outer + x.shape[1:]) for x in nest.flatten(self.frames)]

  def finish(self, part: slice, *verdict: np.ndarray) -> None:
    """Writes some windows' rewards, discounts and ends; then pads them."""
    frames, size, (reward, discount, ends) = self.frames, self.size, verdict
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

  def _gather(self) -> None:
    source, goal = self._source, self.goal
    store, total = source.store, len(self.start) * self.size
    runs = source.runs if goal.table is None else source.runs.without_goals()
    self.shows_goals = len(runs.splice) > 0
    self._rows = rows = np.empty((total, store.row_bytes), np.uint8)
    # The steps' frames and goals, and the windows' offsets and real steps.
    numbers = np.empty((4, total + 8), np.int64)
    # The steps' discounts, achieved goals and desired goals.
    data = np.empty((3, 8 * total * (runs.record.itemsize // 8 + 1)), np.uint8)
    stored = store.packed, *store.columns[3:], self.start, goal.row
    size, gather = (
      None if self.size == 2 else self.size,
      optional.kernels().gather,
    )
    count = gather(rows, *stored, *runs[:3], numbers, data, size)
    boundary = source.boundary(self._padding)
    self._written = rows, self.mask, numbers, runs.fields, boundary, size
    self._finish, self.offsets = optional.kernels().finish, numbers[2]
    self.discount = np.ndarray(count, np.float32, data)
    goals = Places(numbers[1, :count], goal.table)
    self.steps = steps_lib.Steps(source, numbers[0, :count], goals)
    for i, name in enumerate(_GOALS if len(runs.goal) else (), 1):
      records: Any = np.ndarray(count, runs.record, data[i])
      parts = map(records.__getitem__, runs.record.names or ())
      setattr(self.steps, name, runs.pack(list(parts)))

  @functools.cached_property
  def frames(self) -> Any:  # type: ignore[override]
    return self._source.store.unpack(self._rows)

  def leaves(self, outer: tuple[int, ...]) -> list[np.ndarray]:
    return self._source.store.leaves(self._rows, outer)

  def finish(self, part: slice, *verdict: np.ndarray) -> None:
    self._finish(*self._written, part.start, part.stop, *verdict)
