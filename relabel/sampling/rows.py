"""Frames as rows of bytes, and the runs of bytes that make up a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relabel.episodes import frames as frames_lib
from relabel.episodes import nest
from relabel.episodes.frames import LAST, Frames
from relabel.goals import distances, layouts, values

# A run is a row of integers: what it is for, its first byte in the result, its
# size, and from FROM on, for each part of the store, an address and a stride.
KIND, TO, SIZE, FROM = range(4)
# The kinds of run, in the order in which `kernels.gather` must get them.
(
  FIELDS,  # Is copied from each frame of a window.
  POSITIONS,  # Gets each frame's position, for a field that isn't plain bytes.
  PADDING,  # If it is zero in any window, the slots are left to the layout.
  SLOT,  # Gets the new goal, or else the bytes of the run that follows it.
  OWN,  # Those bytes: the stored goal.
  ACHIEVED,  # A part of a goal, which is collected for the reward.
  DISCOUNT,  # Shows which steps terminate.
) = range(7)
# A goal of more bytes is copied only once, and not for the reward's sake.
_WIDE = 1024


def record(leaves: Sequence[np.ndarray]) -> np.dtype:
  """Returns the type of a row that holds one entry of each column, aligned."""
  order = sorted(range(len(leaves)), key=lambda i: -leaves[i].dtype.alignment)
  fields = [(str(i), leaves[i].dtype, leaves[i].shape[1:]) for i in order]
  return np.dtype(fields, align=True)


def is_bytes(column: Any) -> bool:
  """Says whether each entry of a column is one run of bytes in memory."""
  return (
    isinstance(column, np.ndarray)
    and column.dtype.kind not in 'OSU'
    and column[:1].flags.c_contiguous
  )


class Reader:
  """How windows of one store are copied into rows, and read back as arrays.

  Args:
    like: Any frames, in the nests that a batch should have.
    frames: The columns of the whole store.
    parts: The same, as the arrays in which they lie end to end.
    layout: Where the goals are, if windows get new ones.
    padding: The discount of padding.

  Attributes:
    width: The bytes in a row.
    plain: The runs for goals that are no stored frames' achieved ones.
    runs: The runs that also move goals, as far as the layout only copies them.
    starts: Where each part begins; None if there is only one.
    fields: For `kernels.finish`.
    marks: The same.
    goal_bytes: The size of a goal that is gathered for the reward, or 0.
    few_floats: Whether those goals, and the rewards, suit a compiled reward.
  """

  def __init__(
    self,
    like: Frames,
    frames: Frames,
    parts: Sequence[Frames],
    layout: layouts.Layout | None,
    padding: float,
  ) -> None:
    self.layout, self._parts = layout, parts  # The runs point into the parts.
    columns = list(zip(*map(nest.flatten, parts), strict=True))
    leaves = nest.flatten(frames)
    # Text, and what a file reads on demand, is fetched by position afterwards.
    self._later = {
      i: leaves[i]
      for i, each in enumerate(columns)
      if not all(is_bytes(x) and x.dtype == leaves[i].dtype for x in each)
    }
    self._row = record(
      [
        np.zeros(0, np.int64) if i in self._later else each[0]
        for i, each in enumerate(columns)
      ]
    )
    self._names = [str(i) for i in range(len(leaves))]
    self.width = self._row.itemsize
    self._pack = nest.packer(like)
    sizes = [len(part.step_type) for part in parts]
    self.starts = np.cumsum([0, *sizes[:-1]]) if parts[1:] else None

    self.marks = np.zeros((2, self.width), np.uint8)
    records: Any = np.ndarray(2, self._row, self.marks)
    model = self._pack([records[name] for name in self._names])
    model.next_step_type[0] = LAST
    frames_lib.mark_boundaries(model, np.array([1]), padding)
    kinds = model.step_type, model.next_step_type, model.reward, model.discount
    repeated = nest.flatten((model.action, model.policy_info))
    self.fields = np.array([self._place(x) for x in (*kinds, *repeated)])

    views = nest.flatten(model)
    copies = [
      self._run(POSITIONS if i in self._later else FIELDS, views[i], each)
      for i, each in enumerate(columns)
    ]
    ends = [self._run(DISCOUNT, model.discount, ())]
    self.plain = self.runs = np.array(_merged(copies) + ends)
    self.goal_bytes, self.few_floats = 0, False
    if moves := self._goal_runs(model):
      if not self.goal_bytes and moves[0][KIND] != PADDING:
        for slot in moves[::2]:
          copies = [x for run in copies for x in _without(run, slot)]
      self.runs = np.array(_merged(copies) + moves + ends)

  def frames(self, rows: np.ndarray) -> Frames:
    """Returns the fields [B, size, ...] of rows [B, size, width], as views."""
    records: Any = np.ndarray(rows.shape[:2], self._row, rows)
    leaves = list(map(records.__getitem__, self._names))
    if self._later:
      for i, column in self._later.items():
        leaves[i] = nest.take_rows(column, leaves[i])
    return self._pack(leaves)

  def discount(self, rows: np.ndarray) -> np.ndarray:
    """Returns a view of that one field."""
    return np.ndarray(rows.shape[:2], self._row, rows)[self._names[-1]]

  def goals(self, memory: np.ndarray, room: int, count: int) -> list[Any]:
    """Returns the achieved and the desired goals that `gather` collected."""
    if self._pack_goal is None:
      ((shape, dtype, _),) = self._goal_parts
      both: Any = np.ndarray((2, room, *shape), dtype, memory)
      return [both[0, :count], both[1, :count]]
    return [
      self._pack_goal(
        [
          np.ndarray((count, *shape), dtype, half, room * before)
          for shape, dtype, before in self._goal_parts
        ]
      )
      for half in memory
    ]

  def _goal_runs(self, model: Frames) -> list[list[int]]:
    """Returns the runs that move goals; none unless bytes will do."""
    stored = [part.observation for part in self._parts]
    if self.layout is None or not all(
      isinstance(x, np.ndarray) for x in nest.flatten(stored)
    ):
      return []
    found: Any = [layouts.views(self.layout, x) for x in stored]
    if found[0] is None:
      return []
    # A field that is fetched later needs its shape here, but takes no bytes.
    real = nest.flatten(nest.take(self._parts[0], np.zeros(2, int)))
    shown = self._pack(
      [
        real[i] if i in self._later else x
        for i, x in enumerate(nest.flatten(model))
      ]
    )
    ours: Any = layouts.views(self.layout, shown.observation)
    achieved = list(
      zip(*[values.parts(x.achieved) for x in found], strict=True)
    )
    like = values.parts(ours.achieved)
    if not values.same_types(ours.achieved, ours.desired) or not all(
      self._place(x) and is_bytes(x) and x.dtype == like[part].dtype
      for x, part in [*ours.slots, *zip(like, range(len(like)), strict=True)]
    ):
      return []
    runs = [self._run(PADDING, x, ()) for x in ours.padding]
    for k, (slot, part) in enumerate(ours.slots):
      own = [x.slots[k][0] for x in found]
      runs += [self._run(SLOT, slot, achieved[part]), self._run(OWN, slot, own)]
    sizes = [x[:1].nbytes for x in like]
    if sum(sizes) <= _WIDE:
      self.goal_bytes = sum(sizes)
      before = np.cumsum([0, *sizes]).tolist()
      self._goal_parts = [
        (x.shape[1:], x.dtype, at) for x, at in zip(like, before, strict=False)
      ]
      single = isinstance(ours.achieved, np.ndarray)
      self.few_floats = distances.are_few_floats(*ours[:2]) and (
        model.reward.dtype in (np.float32, np.float64)
      )
      self._pack_goal = None if single else nest.packer(ours.desired)
      for x, each, at in zip(like, achieved, before, strict=False):
        runs.append(self._run(ACHIEVED, x, each))
        runs[-1][TO] = at
    return runs

  def _place(self, view: np.ndarray) -> Any:
    """Returns the first byte and the size of a view of `marks`, else None."""
    first = view.ctypes.data - self.marks.ctypes.data
    inside = 0 <= first <= self.width or not view.size
    return (first * bool(view.size), view[:1].nbytes) if inside else None

  def _run(
    self, kind: int, view: np.ndarray, sources: Sequence[Any]
  ) -> list[int]:
    run = [kind, *self._place(view)] + [0, 0] * len(self._parts)
    if kind != POSITIONS:
      for part, source in enumerate(sources):
        at = FROM + 2 * part
        run[at : at + 2] = source.ctypes.data, source.strides[0]
    return run


def _merged(runs: list[list[int]]) -> list[list[int]]:
  """Joins the runs that lie side by side, in the store as in the result."""
  merged: list[list[int]] = []
  for run in sorted((x for x in runs if x[SIZE]), key=lambda x: x[:SIZE]):
    if (
      merged
      and run[KIND] == FIELDS
      and _shifted(merged[-1], merged[-1][SIZE], run[SIZE]) == run
    ):
      merged[-1] = _shifted(merged[-1], 0, merged[-1][SIZE] + run[SIZE])
    else:
      merged.append(run)
  return merged


def _without(run: list[int], hole: list[int]) -> list[list[int]]:
  """Returns what is left of a run beside the bytes of another."""
  before = hole[TO] - run[TO]
  after = before + hole[SIZE]
  if before < 0 or after > run[SIZE]:
    return [run]
  return [_shifted(run, 0, before), _shifted(run, after, run[SIZE] - after)]


def _shifted(run: list[int], skip: int, size: int) -> list[int]:
  """Returns a run of `size` bytes that begins `skip` bytes after another."""
  result = [run[KIND], run[TO] + skip, size, *run[FROM:]]
  result[FROM::2] = [at + skip for at in run[FROM::2]]
  return result
