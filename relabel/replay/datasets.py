"""Windows of a live buffer that are safe to learn from, as a dataset."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import Frames
from relabel.replay import (
  hindsight_buffer,
  internals,
  reverb_target,
  ring_windows,
  tf_data,
)
from relabel.sampling import forks
from relabel.sampling import windows as windows_lib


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
  if isinstance(ring, internals.TFRing):
    return sampler.tensors
  return tf_data.sample_op(sampler.sample, ring.spec.empty, count, num_steps)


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
    frames, info = nest.map(lambda x: x.numpy(), self._draw())
    return Frames(*frames), info

  def tensors(self) -> tuple[Any, windows_lib.SampleInfo]:
    """Samples a `TFUniformReplayBuffer`, eagerly or in a graph."""
    if not tf.executing_eagerly():
      frames, info = self._draw()
      return frames_lib.as_trajectory(frames), info
    self._run = self._run or tf_data.traced(self.tensors)
    try:
      return self._run()
    except tf.errors.InvalidArgumentError as error:
      if ring_windows.EMPTY in error.message:
        raise errors.InputError(ring_windows.EMPTY) from None
      raise

  def _draw(self) -> tuple[Frames, windows_lib.SampleInfo]:
    frames, info = self._ring.view(
      lambda view: ring_windows.draw(
        view, self._integers, self._count, self._size, self._discount
      )
    )
    return windows_lib.shorten(frames, self._num_steps), info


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
