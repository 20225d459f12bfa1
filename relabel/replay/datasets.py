"""Windows of a live buffer that are safe to learn from, as a dataset."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import LAST, Frames
from relabel.replay import hindsight_buffer, internals, reverb_target, tf_data
from relabel.sampling import ahead, forks
from relabel.sampling import windows as windows_lib

# Up to this many frames, all steps are found for each batch. Beyond it, steps
# are found by trial, and their number is estimated.
_SCAN_FRAMES = 1 << 14
# How often a batch is drawn again because a writer got in its way.
_ATTEMPTS = 100
_KINDS = ('step_type', 'next_step_type', 'discount')
_OTHERS = ('observation', 'action', 'policy_info', 'reward')


def of_buffer(
  replay_buffer: Any,
  count: int,
  num_steps: int | None,
  gamma: float | None,
  seed: int | None,
) -> tf.data.Dataset:
  """Does `relabel.as_dataset` for a live buffer."""
  if state := hindsight_buffer.state_of(replay_buffer):
    if seed is not None or gamma not in (None, state.core.gamma):
      raise errors.InputError(
        'A HindsightReplayBuffer samples with its own gamma and seed. Pass '
        'them when you make it.'
      )
    return replay_buffer.as_dataset(count, num_steps)
  if reverb_target.is_reverb_buffer(replay_buffer):
    raise errors.InputError(
      "Keep a Reverb buffer's own as_dataset: the items that relabel writes "
      'are already whole windows.'
    )
  return tf_data.Endless(ring_op(replay_buffer, count, num_steps, gamma, seed))


def ring_op(
  replay_buffer: Any,
  count: int,
  num_steps: int | None,
  gamma: float | None,
  seed: int | None,
) -> Callable[[], Any]:
  """Returns an op for the windows of a uniform buffer, and their info."""
  ring = internals.ring(replay_buffer)
  if ring is None:
    raise errors.InputError(
      f"Can't sample a {type(replay_buffer).__name__}. Pass a "
      'TFUniformReplayBuffer, a PyUniformReplayBuffer or a path. An episodic '
      "buffer's own as_dataset is right for num_steps=2 only: it leaves out "
      'episodes shorter than a window, as most copies are.'
    )
  sampler = RingSampler(ring, count, num_steps, gamma, seed)
  return tf_data.sample_op(sampler.sample, ring.spec.empty, count, num_steps)


class RingSampler:
  """Gives every stored step the same chance to start a window.

  Several batches are read at once while the ring is known not to change.
  Nothing else is kept, so it stays right when the ring is cleared or restored.
  Taking the buffer's lock could deadlock a graph, so a read that a writer may
  have torn is noticed afterwards, and made again.
  """

  def __init__(
    self,
    ring: internals.Ring,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> None:
    self._ring, self._count, self._num_steps = ring, count, num_steps
    self._size = windows_lib.size_of(num_steps)
    self._discount = windows_lib.boundary_discount(self._size, gamma)
    self._rng = forks.generator(seed, self)
    self._share = 0.5  # Of the frames that begin a step, as last seen.
    leaves = nest.flatten(ring.spec.empty)
    size = sum(x.itemsize * math.prod(x.shape[1:]) for x in leaves)
    text = any(x.dtype.kind in 'OSU' for x in leaves)  # Of any size.
    self._most = 1 if text else ahead.most(count, self._size * size)
    self._ahead, self._lock = ahead.Ahead(), threading.Lock()
    self._pack = nest.packer(
      (ring.spec.empty, windows_lib.SampleInfo(0, 0, 0, 0))
    )

  def sample(self) -> tuple[Frames, windows_lib.SampleInfo]:
    """Returns windows [count, num_steps, ...]."""
    with self._lock:
      # Until the check is over, an interrupt must find nothing stale to leave.
      batches, self._ahead.batches = self._ahead.batches, []
      if self._ring.changed():
        self._ahead.discard()
        batches = []
      if not batches:
        drawn = self._draw(self._ahead.wanted(self._most) * self._count)
        batches = ahead.split(self._pack, nest.flatten(drawn), self._count)
      self._ahead.batches = batches
      frames, info = self._ahead.pop()
    return windows_lib.shorten(frames, self._num_steps), info

  def _draw(self, count: int) -> tuple[Frames, windows_lib.SampleInfo]:
    """Returns `count` windows; only one batch if a writer gets in the way."""
    ring, lost = self._ring, 0
    for _ in range(_ATTEMPTS):
      end = ring.cursor()
      oldest = max(end - ring.length, 0)
      if lost:  # Keep ahead of the writer that overtook the last attempt.
        oldest = max(oldest, min(oldest + lost, end - ring.length // 2))
      size = (end - oldest) * ring.rows
      trials = int((count + 4 * count**0.5 + 8) / self._share)
      total = 0.0
      if size > max(_SCAN_FRAMES, trials):
        numbers = self._rng.integers(
          oldest * ring.rows, end * ring.rows, trials
        )
      else:
        every = self._all_steps(oldest, end)
        numbers, total = self._rng.choice(every, count), len(every)
        self._share = total / size
      positions, ids, stored = self._locate(numbers, self._size, end)
      settled = ring.settled(positions, ids)
      kinds = ring.gather(positions, _KINDS)
      steps, filler = _real_steps(kinds, stored)
      found = steps.nonzero()[0]
      if not total:
        self._share = max(len(found), 1) / trials
      found = found[:count]
      windows = ring.gather(positions.take(found, 0), _OTHERS)
      now = ring.cursor()
      numbers = numbers[found]
      whole = settled and len(found) == count and now >= end
      if whole and numbers.min() // ring.rows >= now - ring.length:
        break
      lost, count = 2 * max(now - end, 0), self._count
    else:
      raise errors.InputError(
        'The buffer is overwritten faster than a batch can be read from it. '
        'Use a larger buffer.'
      )
    windows = windows._replace(
      **{name: getattr(kinds, name).take(found, 0) for name in _KINDS}
    )
    steps, ended = steps[found], filler[found].nonzero()[0]
    for column in nest.flatten(windows.observation) if len(ended) else ():
      column[ended, steps[ended]] = column[ended, steps[ended] - 1]
    frames = count * self._size
    flat = nest.map(lambda x: x.reshape(frames, *x.shape[2:]), windows)
    windows_lib.pad(flat, steps, self._discount)
    return windows, windows_lib.SampleInfo(
      ids=numbers,
      probabilities=np.full(count, 1 / (total or size * self._share), 'f4'),
      weights=np.ones(count, np.float32),
      mask=windows_lib.mask(steps, self._size),
    )

  def _all_steps(self, oldest: int, end: int) -> np.ndarray:
    """Returns the number, id * rows + row, of each frame that begins a step."""
    numbers = np.arange(oldest * self._ring.rows, end * self._ring.rows)
    positions, _, stored = self._locate(numbers, 2, end)
    steps, _ = _real_steps(self._ring.gather(positions, _KINDS), stored)
    if not steps.any():
      raise errors.InputError(
        'The buffer holds no step to sample. Collect a whole episode first. If '
        'an observer writes into several rows, call its flush().'
      )
    return numbers[steps > 0]

  def _locate(
    self, numbers: np.ndarray, size: int, end: int
  ) -> tuple[Any, ...]:
    """Returns windows' positions and ids [B, size], and which are stored."""
    rows, length = self._ring.rows, self._ring.length
    ids = ranges.runs(numbers // rows, size).reshape(-1, size)
    stored = ids < end
    ids = np.minimum(ids, end - 1)
    positions = ids - ids // length * length  # Quicker than %.
    if rows > 1:
      positions += (numbers % rows * length)[:, None]
    return positions, ids, stored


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
  # Time goes first: NumPy is slow along a short last axis.
  kind, after = windows.step_type.T.copy(), windows.next_step_type.T.copy()
  before = windows._replace(step_type=kind[:-1], next_step_type=after[:-1])
  goes_on = frames_lib.continues(before, kind[1:]) & stored.T[1:]
  unbroken = np.ones_like(goes_on[0])
  steps = np.zeros(len(unbroken), int)
  for row in goes_on:
    unbroken &= row
    steps += unbroken
  last = np.arange(0, kind.size, len(kind)) + steps
  begins_step = windows.step_type.take(last) != LAST
  terminal = begins_step & (windows.next_step_type.take(last) == LAST)
  terminal &= windows.discount.take(last) == 0
  return steps + (terminal | (begins_step & unbroken)), terminal & ~unbroken
