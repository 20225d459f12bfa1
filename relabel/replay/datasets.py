"""`as_dataset`: windows that are safe to learn from, as a `tf.data.Dataset`."""

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import Frames
from relabel.replay import internals
from relabel.sampling import uniform, windows
from relabel.transforms import runner


def as_dataset(
  replay_buffer: Any,
  sample_batch_size: int,
  num_steps: int = 2,
  *,
  gamma: float | None = None,
  seed: int | None = None,
) -> tf.data.Dataset:
  """Samples windows that start at a step and stay within its episode.

  A buffer's own `as_dataset` also starts windows at boundary frames, which most
  agents learn from as if the reset were a move.

  Args:
    replay_buffer: A `TFUniformReplayBuffer` or a `PyUniformReplayBuffer`. Each
      batch is drawn from what it holds at that time.
    sample_batch_size: The windows in a batch.
    num_steps: The frames in a window: n + 1 for n-step targets.
    gamma: The agent's discount factor. Required if `num_steps` is over 2.
    seed: Fixes the draws.

  Returns:
    Endless pairs of a `Trajectory` [sample_batch_size, num_steps, ...] and its
    `SampleInfo`.
  """
  count = errors.whole_number('sample_batch_size', sample_batch_size)
  ring = internals.ring(replay_buffer)
  if ring is None:
    raise errors.InputError(
      f"Can't sample a {type(replay_buffer).__name__}. Pass a "
      'TFUniformReplayBuffer or a PyUniformReplayBuffer, or call its own '
      'as_dataset.'
    )
  sampler = uniform.Sampler(
    ring, num_steps, windows.check_gamma(gamma), runner.resolve_seed(seed)
  )
  sample = sample_op(
    lambda: sampler.sample(count), ring.spec.empty, count, num_steps
  )
  return endless(sample)


def sample_op(
  sample: Callable[[], tuple[Frames, windows.SampleInfo]],
  like: Frames,
  count: int,
  num_steps: int,
) -> Callable[[], tuple[Any, windows.SampleInfo]]:
  """Wraps a NumPy sampler of frames such as `like` in a TensorFlow op."""
  specs = [
    tf.TensorSpec((count, num_steps, *column.shape[1:]), column.dtype)
    for column in nest.flatten(like)
  ]
  fields = len(specs)
  specs += windows.SampleInfo(
    tf.TensorSpec([count], tf.int64),
    tf.TensorSpec([count]),
    tf.TensorSpec([count]),
    tf.TensorSpec([count, num_steps - 1]),
  )
  lock = threading.Lock()

  def leaves() -> list[Any]:
    with lock:
      return nest.flatten(sample())

  def op() -> tuple[Any, windows.SampleInfo]:
    values = tf.numpy_function(leaves, [], [spec.dtype for spec in specs])
    for value, spec in zip(values, specs, strict=True):
      value.set_shape(spec.shape)
    trajectory = frames_lib.as_trajectory(nest.pack(like, values[:fields]))
    return trajectory, windows.SampleInfo(*values[fields:])

  return op


def endless(op: Callable[[], Any]) -> tf.data.Dataset:
  """Returns a dataset that runs `op` whenever an element is asked for."""
  call = tf.autograph.experimental.do_not_convert(lambda _: op())
  options = tf.data.Options()
  # Reading ahead is the user's choice: it makes a seeded run differ.
  options.experimental_optimization.inject_prefetch = False
  options.experimental_optimization.map_parallelization = False
  return (
    tf.data.Dataset.from_tensors(0).repeat().map(call).with_options(options)
  )
