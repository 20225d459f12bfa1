"""Queues that turn episodes into blocks for rows that share one cursor."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, fragments, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import FIRST, LAST, Frames
from relabel.replay import specs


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

  def __init__(self, rows: int, waiting: Any = None) -> None:
    self.state = _State([0] * rows)
    if waiting:
      self._prepend(waiting)

  @property
  def sizes(self) -> list[int]:
    """The number of frames in each queue."""
    return self.state.sizes

  def push(self, chunks: list[tuple[Frames, np.ndarray]]) -> None:
    """Appends each episode of (frames, lengths) to the shortest queue."""
    parts = [frames for frames, _ in chunks]
    if not parts:
      return
    if len(self.sizes) == 1:
      self.state = _single([*self.state.pieces[self.state.used :], *parts])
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

  def _prepend(self, heads: Mapping[int, Frames]) -> None:
    """Puts frames at the front of some queues."""
    state, parts = self.state, list(heads.values())
    if len(self.sizes) == 1:
      self.state = _single([*parts, *state.pieces[state.used :]])
    else:
      rows, shift = np.array(list(heads)), np.zeros(len(self.sizes), int)
      shift[rows] = [len(frames.step_type) for frames in parts]
      runs = state.runs.copy()
      runs[1] += shift[runs[0]]
      state = state._replace(runs=runs)
      self.state = _pooled(state, parts, rows, 0 * rows, shift[rows])

  def waiting(self, state: _State | None = None) -> dict[int, Frames]:
    """Returns the frames of each queue that has any, now or in that state."""
    state = state or self.state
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
    heads = {}
    for row in range(len(self.sizes)):
      frames = _index(tail, row)
      if is_open[row]:
        batched = np.ndim(getattr(last_step, 'step_type', 0))
        step = _index(nest.to_numpy(last_step), row) if batched else last_step
        frames = _close(frames, step)
      heads[row] = frames
    self._prepend(heads)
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
    rest = _index(self.waiting(state), np.s_[written:])
    rest = {
      row: frames for row, frames in rest.items() if len(frames.step_type)
    }
    self.state = RowQueues(len(state.sizes), rest).state


def _single(pieces: list[Frames]) -> _State:
  return _State([sum(len(x.step_type) for x in pieces)], pieces=tuple(pieces))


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
  if fits and specs.signature(new := _join(parts)) == specs.signature(pool):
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
