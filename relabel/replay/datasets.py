"""`as_dataset`: windows that are safe to learn from, as a `tf.data.Dataset`."""

import threading
from typing import Any

import tensorflow as tf

from relabel.episodes import errors
from relabel.episodes.frames import Frames
from relabel.replay import hindsight_buffer, internals, reverb_target, tf_data
from relabel.sampling import uniform, windows
from relabel.transforms import runner


def as_dataset(
  replay_buffer: Any,
  sample_batch_size: int,
  num_steps: int | None = 2,
  *,
  gamma: float | None = None,
  seed: int | None = None,
) -> tf.data.Dataset:
  """Samples windows that start at a step and stay within its episode.

  A buffer's own `as_dataset` also starts windows at boundary frames, which most
  agents learn from as if the reset were a move.

  Args:
    replay_buffer: A uniform buffer, TF or Py, or a `HindsightReplayBuffer`.
      Each batch is drawn from what it holds at that time.
    sample_batch_size: The windows in a batch.
    num_steps: The frames in a window: n + 1 for n-step targets. None gives
      single steps with no time axis, and 1 the same with one.
    gamma: The agent's discount factor. Required if `num_steps` is over 2.
    seed: Fixes the draws.

  Returns:
    Endless pairs of a `Trajectory` [sample_batch_size, num_steps, ...] and its
    `SampleInfo`.
  """
  count = errors.whole_number('sample_batch_size', sample_batch_size)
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
  ring = internals.ring(replay_buffer)
  if ring is None:
    raise errors.InputError(
      f"Can't sample a {type(replay_buffer).__name__}. Pass a "
      'TFUniformReplayBuffer or a PyUniformReplayBuffer. An episodic '
      "buffer's own as_dataset is right for num_steps=2 only: it leaves out "
      'episodes shorter than a window, as most copies are.'
    )
  size = windows.size_of(num_steps)
  seed = None if seed is None else runner.resolve_seed(seed)
  sampler = uniform.RingSampler(ring, size, windows.check_gamma(gamma), seed)
  lock = threading.Lock()

  def sample() -> tuple[Frames, windows.SampleInfo]:
    with lock:
      frames, info = sampler.sample(count)
    return windows.shorten(frames, num_steps), info

  op = tf_data.SampleOp(sample, ring.spec.empty, count, num_steps)
  return tf_data.Endless(op)
