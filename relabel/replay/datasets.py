"""Readers of TF-Agents' buffers, and any live buffer as a dataset."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.replay import (
  episodic_windows,
  internals,
  readers,
  reverb_target,
  ring_windows,
  sinks,
  tf_data,
)
from relabel.sampling import forks, reading
from relabel.sampling import windows as windows_lib


def of_buffer(
  replay_buffer: Any,
  count: int,
  num_steps: int | None,
  gamma: float | None,
  seed: int | None,
) -> tf.data.Dataset:
  """Does `relabel.as_dataset` for a live buffer."""
  return tf_data.Endless(ring_op(replay_buffer, count, num_steps, gamma, seed))


def ring_op(
  replay_buffer: Any,
  count: int,
  num_steps: int | None,
  gamma: float | None,
  seed: int | None,
) -> Callable[[], Any]:
  """Returns an op for the windows of a live buffer, and their info."""
  reader = readers.require(replay_buffer, 'sample', 'Or pass a path.')
  sample, like, op = reader.windows(count, num_steps, gamma, seed)
  return op or tf_data.sample_op(sample, like, count, num_steps)


def reader_of(buffer: Any) -> reading.Reader | None:
  """Returns a reader for a buffer of TF-Agents, which offers none itself."""
  if reverb_target.is_reverb_buffer(buffer):
    raise errors.InputError(
      "relabel can't read a Reverb buffer, since reading a table counts as "
      "sampling it and may remove its items. Keep a Reverb buffer's own "
      'as_dataset: the items that relabel writes are already whole windows. '
      'For anything else, move the episodes of a queue into a '
      'HindsightReplayBuffer with its `drain`.'
    )
  if isinstance(buffer, sinks.EPISODIC):
    return _EpisodicReader(buffer)
  ring = internals.ring(buffer)
  return _RingReader(ring) if ring else None


class _PlainReader(reading.Reader):
  """Reads a buffer that never relabels, so that its windows give the pairs."""

  def pairs(self, rng: np.random.Generator, count: int, gap: int) -> Frames:
    windows = self.windows(count, gap + 1, 1.0, int(rng.integers(2**63)))
    return nest.map(lambda column: column[:, ::gap], windows.sample()[0])


class _RingReader(_PlainReader):
  def __init__(self, ring: internals.TFRing | internals.PyRing) -> None:
    self._ring = ring

  def episodes(self, last_step: Any, boundary_terminates: bool) -> Episodes:
    tf_data.require_eager('read_episodes')
    return Episodes.from_trajectory(
      self._ring.newest(self._ring.length),
      last_step=last_step,
      boundary_terminates=boundary_terminates,
    )

  def windows(
    self,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> reading.Windows:
    sampler = RingSampler(self._ring, count, num_steps, gamma, seed)
    op = sampler.tensors if isinstance(self._ring, internals.TFRing) else None
    return reading.Windows(sampler.sample, self._ring.spec.empty, op)


class _EpisodicReader(_PlainReader):
  def __init__(self, buffer: Any) -> None:
    self._buffer = buffer

  def episodes(self, last_step: Any, boundary_terminates: bool) -> Episodes:
    tf_data.require_eager('read_episodes')
    return sinks.EpisodicSink(self._buffer).read(last_step, boundary_terminates)

  def windows(
    self,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> reading.Windows:
    sampler = episodic_windows.EpisodicSampler(
      self._buffer, count, num_steps, gamma, seed
    )
    return reading.Windows(sampler.sample, sampler.spec.empty)


class RingSampler:
  """Draws each batch from what a uniform buffer holds at that moment."""

  def __init__(
    self,
    ring: internals.TFRing | internals.PyRing,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> None:
    self._ring, self._count, self._num_steps = ring, count, num_steps
    self._size = windows_lib.size_of(num_steps)
    self._discount = windows_lib.boundary_discount(self._size, gamma)
    rng = forks.generator(seed, self)
    self._integers: Callable[..., Any] = rng.integers
    self._run: Callable[[], Any] | None = None
    if isinstance(ring, internals.TFRing):
      ring.seal_other_writes()
      self._integers = _integers_op(rng)

  def sample(self) -> tuple[Frames, windows_lib.SampleInfo]:
    """Returns NumPy windows [count, num_steps, ...]."""
    if not isinstance(self._ring, internals.TFRing):
      return self._draw()
    # Tracing a graph would take longer than the few batches drawn this way.
    frames, info = nest.map(lambda x: x.numpy(), _eagerly(self._draw))
    return Frames(*frames), info

  def tensors(self) -> tuple[Any, windows_lib.SampleInfo]:
    """Samples a `TFUniformReplayBuffer`, eagerly or in a graph."""
    if not tf.executing_eagerly():
      frames, info = self._draw()
      return frames_lib.as_trajectory(frames), info
    self._run = self._run or tf_data.traced(self.tensors)
    return _eagerly(self._run)

  def _draw(self) -> tuple[Frames, windows_lib.SampleInfo]:
    frames, info = self._ring.view(
      lambda view: ring_windows.draw(
        view, self._integers, self._count, self._size, self._discount
      )
    )
    return windows_lib.shorten(frames, self._num_steps), info


def _eagerly(draw: Callable[[], Any]) -> Any:
  """Calls `draw`, and raises an `InputError` if the buffer has no step."""
  try:
    return draw()
  except tf.errors.InvalidArgumentError as error:
    if ring_windows.EMPTY in error.message:
      raise errors.InputError(ring_windows.EMPTY) from None
    raise


def _integers_op(rng: np.random.Generator) -> Callable[..., Any]:
  """Returns the like of `rng.integers`, with one state for all graphs."""
  words = rng.integers(1 << 62, size=3)
  if not tf.compat.v1.executing_eagerly_outside_functions():
    # Nothing would initialize a variable in a `Session`.
    return lambda low, high, n: tf.random.uniform(
      [n], low, high, tf.int64, int(words[0])
    )
  with tf.init_scope(), tf.device('CPU:0'):
    state = tf.compat.v1.Variable(words, trainable=False, use_resource=True)
  return lambda low, high, n: tf.raw_ops.StatefulUniformInt(
    resource=state.handle,
    algorithm=tf.random.Algorithm.PHILOX.value,
    shape=[n],
    minval=low,
    maxval=high,
  )
