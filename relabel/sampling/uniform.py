"""Draws clean windows from a ring of frames that anyone may have written."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import LAST, Frames
from relabel.sampling import windows as windows_lib

# Up to this many frames, all steps are found for each batch. Beyond it, steps
# are found by trial, and their number is estimated.
_SCAN_FRAMES = 1 << 14
# How often a batch is drawn again because a writer got in its way.
_ATTEMPTS = 100
_KINDS = ('step_type', 'next_step_type', 'discount')


class Ring(Protocol):
  """Rows of frames. The frame with id i lies at i % `length` in each."""

  rows: int
  length: int

  def cursor(self) -> int:
    """Returns how many frames each row has been given."""

  def gather(
    self, row: np.ndarray, ids: np.ndarray, fields: Sequence[str] = ...
  ) -> Frames:
    """Returns new arrays for those fields, by default all; () for others."""

  def settled(self, row: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Says which of the frames below the cursor are completely written."""


class Sampler:
  """Gives every stored step the same chance to start a window.

  It keeps no index, so it stays right when the ring is cleared or restored. It
  takes no lock either, which could deadlock a graph: a batch that a writer may
  have torn is noticed afterwards, and drawn again.
  """

  def __init__(
    self, ring: Ring, num_steps: int, gamma: float | None, seed: int
  ) -> None:
    self._ring = ring
    self._discount = windows_lib.boundary_discount(num_steps, gamma)
    self._num_steps = num_steps
    self._rng = np.random.default_rng(seed)
    self._share = 0.5  # Of the frames that begin a step, as last seen.

  def sample(self, count: int) -> tuple[Frames, windows_lib.SampleInfo]:
    """Returns windows [count, num_steps, ...]."""
    ring, lost = self._ring, 0
    for _ in range(_ATTEMPTS):
      end = ring.cursor()
      oldest = max(end - ring.length, 0)
      if lost:  # Keep ahead of the writer that overtook the last attempt.
        oldest = max(oldest, min(oldest + lost, end - ring.length // 2))
      row, first, total = self._starts(count, oldest, end)
      ids = first[:, None] + np.arange(self._num_steps)
      stored = np.minimum(ids, end - 1)
      settled = ring.settled(row[:, None], stored).all()
      windows = ring.gather(row[:, None], stored)
      now = ring.cursor()
      steps, filler = _real_steps(windows, ids < end)
      intact = settled and now >= end and first.min() >= now - ring.length
      if intact and steps.all():
        break
      lost = 2 * max(now - end, 0)
    else:
      raise errors.InputError(
        'The buffer is overwritten faster than a batch can be read from it. '
        'Use a larger buffer.'
      )
    ended = filler.nonzero()[0]
    for column in nest.flatten(windows.observation) if len(ended) else ():
      column[ended, steps[ended]] = column[ended, steps[ended] - 1]
    flat = nest.map(lambda x: x.reshape(ids.size, *x.shape[2:]), windows)
    windows_lib.pad(flat, steps, self._discount)
    return windows, windows_lib.SampleInfo(
      ids=first * ring.rows + row,
      probabilities=np.full(count, 1 / total, np.float32),
      weights=np.ones(count, np.float32),
      mask=windows_lib.mask(steps, self._num_steps),
    )

  def _starts(
    self, count: int, oldest: int, end: int
  ) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns rows [count] and ids [count] of steps, and how many there are."""
    size = (end - oldest) * self._ring.rows
    trials = int(1.5 * count / self._share) + 64
    while size > max(_SCAN_FRAMES, trials):
      row, ids = self._steps_among(
        self._rng.integers(size, size=trials), oldest, end
      )
      self._share = max(len(ids), 1) / trials
      if len(ids) >= count:
        return row[:count], ids[:count], size * self._share
      trials *= 4
    row, ids = self._steps_among(np.arange(size), oldest, end)
    if not len(ids):
      raise errors.InputError(
        'The buffer holds no step to sample. Collect a whole episode first. If '
        'an observer writes into several rows, call its flush().'
      )
    self._share = len(ids) / size
    chosen = self._rng.integers(len(ids), size=count)
    return row[chosen], ids[chosen], len(ids)

  def _steps_among(
    self, numbers: np.ndarray, oldest: int, end: int
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and ids of those numbered frames that begin a step."""
    first, row = np.divmod(numbers, self._ring.rows)
    ids = (first + oldest)[:, None] + np.arange(2)
    pairs = self._ring.gather(row[:, None], ids, _KINDS)
    is_step = _real_steps(pairs, ids < end)[0] > 0
    return row[is_step], ids[is_step, 0]


def _real_steps(
  windows: Frames, stored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """Applies the rules for fragments to windows [B, n] as they lie in a row.

  Args:
    windows: Only their step types and discounts are read.
    stored: [B, n], False for frames past the cursor.

  Returns:
    The `steps` [B] for `windows.pad`, and whether [B] the last of them is a
    termination whose final observation is missing.
  """
  kind, after = windows.step_type, windows.next_step_type
  before = windows._replace(
    step_type=kind[:, :-1], next_step_type=after[:, :-1]
  )
  goes_on = frames_lib.continues(before, kind[:, 1:]) & stored[:, 1:]
  steps = np.logical_and.accumulate(goes_on, axis=1).sum(axis=1)
  last = np.arange(len(steps)), steps
  begins_step = kind[last] != LAST
  inside = steps < kind.shape[1] - 1
  terminal = begins_step & (after[last] == LAST) & (windows.discount[last] == 0)
  return steps + (terminal | (begins_step & ~inside)), terminal & inside
