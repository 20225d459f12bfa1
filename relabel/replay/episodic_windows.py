"""Draws windows from an `EpisodicReplayBuffer`, and reads only their slots."""

from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.replay import specs
from relabel.sampling import around, forks, sampler
from relabel.sampling import windows as windows_lib


class EpisodicSampler:
  """Draws steps uniformly. It uses the buffer's private members.

  It draws a slot by its number of frames, and then a number below that. Where
  the slot has that many steps the number names one; elsewhere it draws again.
  """

  def __init__(
    self,
    buffer: Any,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> None:
    self.spec = specs.Spec(buffer.data_spec)
    self._buffer = getattr(buffer, '_replay_buffer', buffer)
    self._count, self._num_steps = count, num_steps
    self._size = windows_lib.size_of(num_steps)
    self._discount = windows_lib.boundary_discount(self._size, gamma)
    self._rng = forks.generator(seed, self)

  def sample(self) -> sampler.Batch:
    """Returns NumPy windows [count, num_steps, ...]."""
    ids = self._buffer._episodes_loc_to_id_map.numpy()
    sizes = self._buffer._episode_lengths.numpy() * (ids >= 0)
    read: dict[int, Episodes] = {}
    parts, missing = [], self._count
    while missing:
      if not sizes.any():
        raise errors.InputError(
          'There is nothing to sample: the buffer holds no step with its next '
          'observation. Collect more first.'
        )
      counts = self._rng.multinomial(missing, sizes / sizes.sum())
      for slot in counts.nonzero()[0].tolist():
        if slot not in read:
          read[slot] = self._read(slot)
        episodes = read[slot]
        steps = episodes.num_frames - len(episodes)
        number = self._rng.integers(sizes[slot], size=counts[slot])
        if len(number := number[number < steps]):
          step_ids = (int(ids[slot]) << 32) + number
          parts.append((*self._windows(episodes, number), step_ids))
          missing -= len(number)
        elif not steps:
          sizes[slot] = 0
    order = self._rng.permutation(self._count)
    frames, mask, step_ids = nest.take(nest.concatenate(parts), order)
    # A slot that wasn't read is taken to hold one episode and its boundary.
    steps_in = np.maximum(sizes - 1, 0)
    for slot, episodes in read.items():
      steps_in[slot] = episodes.num_frames - len(episodes)
    ones = np.ones(self._count, np.float32)
    chances = ones / np.float32(steps_in.sum())
    info = windows_lib.SampleInfo(step_ids, chances, ones, mask)
    return windows_lib.shorten(frames, self._num_steps), info

  def _read(self, slot: int) -> Episodes:
    values = self._buffer._data_table.get_episode_values(np.int64(slot))
    frames = self.spec.pack(nest.to_numpy(tf.nest.flatten(values)))
    lengths = np.array([len(frames.step_type)])
    return episodes_lib.from_split(fragments.split(frames, lengths))

  def _windows(
    self, episodes: Episodes, number: np.ndarray
  ) -> tuple[Frames, np.ndarray]:
    """Returns the windows that begin at these steps, and their mask."""
    size, steps = self._size, episodes.lengths - 1
    start = ranges.spans(episodes.starts, steps)[number]
    left = episodes.boundaries.repeat(steps)[number] - start
    position, real = around.ahead(start, left, range(size))
    frames = nest.take(episodes.frames, position.ravel())
    windows_lib.pad(frames, np.minimum(left, size), self._discount)
    frames = nest.map(lambda x: x.reshape(position.shape + x.shape[1:]), frames)
    return frames, real[:, 1:].astype(np.float32)
