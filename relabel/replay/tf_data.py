"""Brings NumPy samplers into TensorFlow graphs and datasets."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import Frames
from relabel.sampling import windows


def sample_op(
  sample: Callable[[], tuple[Frames, windows.SampleInfo]],
  like: Frames,
  count: int,
  num_steps: int,
) -> tuple[Any, windows.SampleInfo]:
  """Returns what `sample` does, as tensors. `like` is any frames [N, ...]."""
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

  def leaves() -> list[Any]:
    return [nest.contiguous(leaf) for leaf in nest.flatten(sample())]

  if tf.executing_eagerly():
    values = [tf.constant(leaf) for leaf in leaves()]
  else:
    values = tf.numpy_function(leaves, [], [spec.dtype for spec in specs])
    for value, spec in zip(values, specs, strict=True):
      value.set_shape(spec.shape)
  trajectory = frames_lib.as_trajectory(nest.pack(like, values[:fields]))
  return trajectory, windows.SampleInfo(*values[fields:])


def endless(op: Callable[[], Any]) -> tf.data.Dataset:
  """Returns a dataset that runs `op` whenever an element is asked for."""
  call = tf.autograph.experimental.do_not_convert(lambda _: op())
  options = tf.data.Options()
  # Reading ahead is the user's choice: it makes a seeded run differ.
  options.experimental_optimization.inject_prefetch = False
  options.experimental_optimization.map_parallelization = False
  dataset = tf.data.Dataset.from_tensors(0).repeat().map(call)
  return dataset.with_options(options)


def require_eager(name: str) -> None:
  if not tf.executing_eagerly():
    raise errors.InputError(
      f'{name} works in Python, and a graph would run it only once, when it is '
      'traced. Call it outside tf.function and common.function.'
    )
