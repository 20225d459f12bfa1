"""Windows of a live buffer that are safe to learn from, as a dataset."""

import threading
from typing import Any

import tensorflow as tf

from relabel.episodes import errors
from relabel.episodes.frames import Frames
from relabel.replay import hindsight_buffer, internals, reverb_target, tf_data
from relabel.sampling import uniform, windows
from relabel.transforms import runner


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
  ring = internals.ring(replay_buffer)
  if ring is None:
    raise errors.InputError(
      f"Can't sample a {type(replay_buffer).__name__}. Pass a "
      'TFUniformReplayBuffer, a PyUniformReplayBuffer or a path. An episodic '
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
