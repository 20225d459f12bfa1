"""Queues that turn episodes into blocks for rows that share one cursor."""

import heapq
from typing import Any

import numpy as np

from relabel.episodes import errors, fragments, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import FIRST, LAST, Frames


class RowQueues:
  """One queue of frames for each row of a buffer.

      row 0   F M L F M | M M L       `pop` takes what lies left of the bar;
      row 1   F M M M L |             with `flush` it takes all, and pads
      row 2   F L F M M | L           short rows with boundary frames.

  Attributes:
    sizes: The number of frames in each queue.
    padding: How many frames of padding have been handed out.
  """

  def __init__(self, rows: int) -> None:
    self._queues: list[list[Frames]] = [[] for _ in range(rows)]
    self.sizes = [0] * rows
    self.padding = 0

  def push(self, chunks: list[tuple[Frames, np.ndarray]]) -> None:
    """Appends each episode of (frames, lengths) to the shortest queue."""
    for frames, lengths in chunks:
      if len(self.sizes) == 1:
        self.append(0, frames)
        continue
      heap = sorted((size, row) for row, size in enumerate(self.sizes))
      chosen = [
        heapq.heapreplace(heap, (heap[0][0] + length, heap[0][1]))[1]
        for length in lengths.tolist()
      ]
      rows, starts = np.array(chosen), ranges.starts(lengths)
      for row in set(chosen):
        index = ranges.spans(starts[rows == row], lengths[rows == row])
        self.append(row, nest.take(frames, index))

  def append(self, row: int, frames: Frames) -> None:
    self._queues[row].append(frames)
    self.sizes[row] += len(frames.step_type)

  def waiting(self) -> dict[int, Frames]:
    """Returns the frames of each queue that has any."""
    return {
      row: _join(queue) for row, queue in enumerate(self._queues) if queue
    }

  def repeats(self, tail: Frames) -> bool:
    """Says whether a row of `tail` [rows, k] ends as a waiting episode does."""
    for frames in self.waiting().values():
      ends = (frames.step_type == LAST).nonzero()[0]
      same = np.ones((len(ends), len(tail.step_type)), bool)
      for ours, theirs in zip(
        nest.flatten(frames), nest.flatten(tail), strict=True
      ):
        equal = ours[ends, None] == theirs[:, -1]
        same &= equal.reshape(*same.shape, -1).all(axis=2)
      if same.any():
        return True
    return False

  def close_rows(self, tail: Frames, last_step: Any = None) -> int:
    """Ends the episodes that another writer left open.

    Args:
      tail: [rows, k, ...], the buffer's newest frames; k is 2 if it has them.
      last_step: The `TimeStep` [rows, ...] that follows them, if it is known.

    Returns:
      How far to move the cursor back: the next block begins with that many
      frames of `tail`, mended.
    """
    is_open = (tail.step_type[:, -1:] != LAST).any(axis=1)
    if not is_open.any():
      return 0
    errors.warn(
      f'{is_open.sum()} of the {len(is_open)} rows of the target buffer ended '
      'in the middle of an episode, which was closed as a fragment. Give a '
      'buffer with several rows one writer, and let a driver finish its '
      'episodes before another writer begins.'
    )
    for row, queue in enumerate(self._queues):
      frames = _index(tail, row)
      if is_open[row]:
        batched = np.ndim(getattr(last_step, 'step_type', 0))
        step = _index(nest.to_numpy(last_step), row) if batched else last_step
        frames = _close(frames, step)
      queue.insert(0, frames)
      self.sizes[row] += len(frames.step_type)
    return tail.step_type.shape[1]

  def pop(
    self, flush: bool, like: Any = None, piecewise: bool = False
  ) -> Frames:
    """Removes a block [rows, n, ...] from the queues.

    Args:
      flush: Whether to pad, so that nothing is left.
      like: Frames, for an empty block if another thread has taken all.
      piecewise: Lets a single row give only its oldest piece, with no copy.
    """
    if piecewise and len(self.sizes) == 1 and self.sizes[0]:
      frames = self._queues[0].pop(0)
      self.sizes[0] -= len(frames.step_type)
      return _index(frames, None)
    count = max(self.sizes) if flush else min(self.sizes)
    if not count:
      return nest.map(lambda x: x[None, :0].repeat(len(self.sizes), 0), like)
    # A queue ends with a boundary frame, which serves as a model for padding.
    model = self._queues[self.sizes.index(max(self.sizes))][-1]
    rows = []
    for row, queue in enumerate(self._queues):
      missing = count - self.sizes[row]
      if missing > 0:
        padding = nest.take(model, np.full(missing, -1))
        frames_lib.mark_boundaries(padding, slice(None))
        queue.append(padding)
        self.padding += missing
      frames = _join(queue)
      rows.append(_index(frames, np.s_[None, :count]))
      queue[:] = [_index(frames, np.s_[count:])] if missing < 0 else []
      self.sizes[row] = max(-missing, 0)
    return _join(rows)


def _index(frames: nest.Nest, key: Any) -> nest.Nest:
  return nest.map(lambda column: column[key], frames)


def _join(parts: list[Frames]) -> Frames:
  return parts[0] if len(parts) == 1 else nest.concatenate(parts)


def _close(tail: Frames, last_step: Any) -> Frames:
  """Applies the rules for fragments to the last one or two frames of a row."""
  before, last = _index(tail, np.s_[:-1]), _index(tail, np.s_[-1:])
  if frames_lib.continues(before, last.step_type).any():
    before, last = _index(tail, np.s_[:0]), tail
  size = np.array([len(last.step_type)])
  split = fragments.split(last, size, last_step=last_step)
  if len(split.lengths):
    filler = split.lengths[split.facts['filler']] - 1
    closed = fragments.mark_filler(split.frames, filler)
    closed.step_type[0] = last.step_type[0]
  else:  # One frame with no successor: make sure that it starts no step.
    closed = nest.map(np.copy, last)
    closed.next_step_type[0] = FIRST
    # As a boundary it would pass for the end of an earlier fragment.
    if not frames_lib.continues(before, np.array(LAST)).any():
      frames_lib.mark_boundaries(closed, 0)
  return _join([before, closed])
