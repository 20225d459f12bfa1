"""Queues that turn episodes into blocks for rows that share one cursor."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, fragments, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import FIRST, LAST, Frames


class _State(NamedTuple):
  """What waits. A single row keeps `pieces[used:]`, and several share a pool.

  With a pool, no work is done row by row, and a frame stays where it is until
  it is written. Only the room after `used` is ever changed in place.
  """

  sizes: list[int]
  padding: int = 0
  used: int = 0
  pieces: tuple[Frames, ...] = ()
  pool: Any = None
  # [4, n]: each run's row, place in that row, place in the pool, and length.
  runs: np.ndarray = np.zeros((4, 0), int)


class RowQueues:
  """One queue of frames for each row of a buffer.

      row 0   F M L F M | M M L       `pop` takes what lies left of the bar;
      row 1   F M M M L |             with `flush` it takes all, and pads
      row 2   F L F M M | L           short rows with boundary frames.

  Attributes:
    state: Each change replaces it whole, so an earlier one undoes the change.
  """

  def __init__(self, rows: int) -> None:
    self.state = _State([0] * rows)

  @property
  def sizes(self) -> list[int]:
    """The number of frames in each queue."""
    return self.state.sizes

  @property
  def padding(self) -> int:
    """How many frames of padding have been handed out."""
    return self.state.padding

  def push(self, chunks: list[tuple[Frames, np.ndarray]]) -> None:
    """Appends each episode of (frames, lengths) to the shortest queue."""
    parts = [frames for frames, _ in chunks]
    if len(self.sizes) == 1 or not parts:
      self._add_pieces(parts, front=False)
      return
    lengths = np.concatenate([lengths for _, lengths in chunks])
    shortest = np.argsort(self.sizes, kind='stable')[: len(lengths)].tolist()
    heap = [(self.sizes[row], row) for row in shortest]
    times, rows = np.transpose(
      [
        heapq.heapreplace(heap, (heap[0][0] + length, heap[0][1]))
        for length in lengths.tolist()
      ]
    )
    self.state = _pooled(self.state, parts, rows, times, lengths)

  def append(self, row: int, frames: Frames) -> None:
    if len(self.sizes) == 1:
      self._add_pieces([frames], front=False)
      return
    run = np.array([[row], [self.sizes[row]], [len(frames.step_type)]])
    self.state = _pooled(self.state, [frames], *run)

  def waiting(self) -> dict[int, Frames]:
    """Returns the frames of each queue that has any."""
    state = self.state
    if state.pool is None:
      return {0: _join(state.pieces[state.used :])} if state.pieces else {}
    _, _, starts, lengths = state.runs[:, np.lexsort(state.runs[1::-1])]
    frames = nest.take(state.pool, ranges.spans(starts, lengths))
    ends = np.cumsum(state.sizes)
    return {
      row: _index(frames, np.s_[ends[row] - size : ends[row]])
      for row, size in enumerate(state.sizes)
      if size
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
    heads = []
    for row in range(len(self.sizes)):
      frames = _index(tail, row)
      if is_open[row]:
        batched = np.ndim(getattr(last_step, 'step_type', 0))
        step = _index(nest.to_numpy(last_step), row) if batched else last_step
        frames = _close(frames, step)
      heads.append(frames)
    if len(heads) == 1:
      self._add_pieces(heads, front=True)
    else:
      lengths = np.array([len(frames.step_type) for frames in heads])
      runs = self.state.runs.copy()
      runs[1] += lengths[runs[0]]
      rows, state = np.arange(len(heads)), self.state._replace(runs=runs)
      self.state = _pooled(state, heads, rows, 0 * rows, lengths)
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
    state, width = self.state, len(self.sizes)
    count = max(state.sizes) if flush else min(state.sizes)
    if not count:
      return nest.map(lambda x: x[None, :0].repeat(width, 0), like)
    if width == 1:
      end = state.used + 1 if piecewise else len(state.pieces)
      frames = _join(state.pieces[state.used : end])
      left = [count - len(frames.step_type)]
      self.state = (
        _State(left, 0, end, state.pieces) if left[0] else _State(left)
      )
      return _index(frames, None)
    rows, times, starts, lengths = state.runs
    taken = np.clip(count - times, 0, lengths)
    places = ranges.spans(rows * count + times, taken)
    index = np.full(width * count, -1)
    index[places] = ranges.spans(starts, taken)
    missing = (index < 0).nonzero()[0]
    if len(missing):  # A queue ends with a boundary: a model for padding.
      last = (rows == np.argmax(state.sizes)) & (times + lengths == count)
      index[missing] = (starts + lengths - 1)[last][0]
    frames = nest.take(state.pool, index)
    if len(missing):
      frames_lib.mark_boundaries(frames, missing)
    runs = np.array(
      [rows, times + taken - count, starts + taken, lengths - taken]
    )
    sizes = np.maximum(np.array(state.sizes) - count, 0).tolist()
    after = _State(sizes, state.padding + len(missing))
    if any(sizes):
      runs = runs[:, lengths > taken]
      after = after._replace(used=state.used, pool=state.pool, runs=runs)
    self.state = after
    return nest.map(lambda x: x.reshape(width, count, *x.shape[1:]), frames)

  def rewind(self, state: _State, written: int) -> None:
    """Goes back to before a `pop`, of which only some frames were written."""
    former = RowQueues(len(state.sizes))
    former.state, rest = state, RowQueues(len(state.sizes))
    for row, frames in former.waiting().items():
      if len(frames.step_type) > written:
        rest.append(row, _index(frames, np.s_[written:]))
    self.state = rest.state

  def _add_pieces(self, parts: list[Frames], front: bool) -> None:
    if parts:
      old = self.state.pieces[self.state.used :]
      size = self.sizes[0] + sum(len(part.step_type) for part in parts)
      pieces = (*parts, *old) if front else (*old, *parts)
      self.state = _State([size], pieces=pieces)


def _pooled(
  state: _State,
  parts: list[Frames],
  rows: np.ndarray,
  times: np.ndarray,
  lengths: np.ndarray,
) -> _State:
  """Returns the state with more runs, whose frames lie end to end in parts."""
  pool, used, runs = state.pool, state.used, state.runs
  total = int(lengths.sum())
  fits = pool is not None and used + total <= len(pool.step_type)
  if fits and _types(new := _join(parts)) == _types(pool):
    for column, x in zip(nest.flatten(pool), nest.flatten(new), strict=True):
      column[used : used + total] = x
  else:
    if pool is not None:  # Keeps what still waits, with as much room again.
      kept = nest.take(pool, ranges.spans(runs[2], runs[3]))
      parts = [kept, *parts, kept]
      runs = np.array([*runs[:2], ranges.starts(runs[3]), runs[3]])
    pool, used = nest.concatenate(parts), int(runs[3].sum())
  added = [rows, times, used + ranges.starts(lengths), lengths]
  sizes = np.array(state.sizes)
  np.add.at(sizes, rows, lengths)
  runs = np.concatenate([runs, added], axis=1)
  return _State(sizes.tolist(), state.padding, used + total, (), pool, runs)


def _types(frames: Frames) -> list[Any]:
  return [(key, x.dtype, x.shape[1:]) for key, x in nest.named(frames).items()]


def _index(frames: nest.Nest, key: Any) -> nest.Nest:
  return nest.map(lambda column: column[key], frames)


def _join(parts: Sequence[Frames]) -> Frames:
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
