"""Brings NumPy samplers into TensorFlow graphs and datasets."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import Frames
from relabel.sampling import windows


def sample_op(
  sample: Callable[[], tuple[Frames, windows.SampleInfo]],
  like: Frames,
  count: int,
  num_steps: int | None,
) -> Callable[[], Any]:
  """Gives the batches of a NumPy sampler as tensors, eagerly or in a graph.

  Args:
    sample: Returns windows [count, num_steps, ...] and their info.
    like: Any frames [N, ...] with their nests and types.
    count: The windows in a batch.
    num_steps: The frames in a window; None for no time axis.
  """
  outer = (count,) if num_steps is None else (count, num_steps)
  info = windows.SampleInfo(
    tf.TensorSpec([count], tf.int64),
    tf.TensorSpec([count]),
    tf.TensorSpec([count]),
    tf.TensorSpec([count, windows.size_of(num_steps) - 1]),
  )
  specs = [*types(like, *outer), *info]
  pack = nest.packer((frames_lib.as_trajectory(like), info))

  def leaves() -> list[Any]:
    return list(map(nest.contiguous, nest.flatten(sample())))

  def op() -> tuple[Any, windows.SampleInfo]:
    if tf.executing_eagerly():
      return pack(list(map(_constructor(), leaves())))
    return pack(typed(tf.numpy_function, leaves, [], specs))

  return op


class Endless(dataset_ops.UnaryUnchangedStructureDataset):
  """A dataset that runs `op` whenever an element is asked for."""

  def __init__(self, op: Callable[[], Any]) -> None:
    call = tf.autograph.experimental.do_not_convert(lambda _: op())
    options = tf.data.Options()
    # Reading ahead is the user's choice: it makes a seeded run differ.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    dataset = tf.data.Dataset.from_tensors(0).repeat().map(call)
    dataset = dataset.with_options(options)
    self._op = op
    super().__init__(dataset, dataset._variant_tensor)

  def __iter__(self) -> Any:
    iterator = super().__iter__()
    if tf.executing_eagerly() and hasattr(iterator, '_next_internal'):
      # The way through the runtime and back into Python costs several times as
      # much as a batch, and `op` does the same without it.
      iterator._next_internal = self._op
    return iterator


def types(like: Frames, *outer: int | None) -> list[tf.TensorSpec]:
  """Returns specs for the leaves of frames [N, ...], with other first axes."""
  leaves = nest.flatten(like)
  return [tf.TensorSpec((*outer, *x.shape[1:]), x.dtype) for x in leaves]


def typed(callback: Any, fn: Any, inputs: list[Any], specs: Any) -> list[Any]:
  """Calls the like of `tf.numpy_function`, and gives its results shapes."""
  values = callback(fn, inputs, [spec.dtype for spec in specs])
  for value, spec in zip(values, specs, strict=True):
    value.set_shape(spec.shape)
  return values


def cut(tensors: Any, key: Any) -> Any:
  return tf.nest.map_structure(lambda tensor: tensor[key], tensors)


def unstack_time(tensors: Any, num_steps: int, batched: bool) -> Any:
  """Returns a tuple with a nest for each time, as `time_stacked=False` asks."""
  batch = (slice(None),) * batched
  return tuple(cut(tensors, (*batch, t)) for t in range(num_steps))


def to_tensor(array: Any) -> Any:
  return _constructor()(array)


@functools.cache
def _constructor() -> Callable[[Any], Any]:
  """Returns `tf.constant` or, if it works, the quick constructor behind it."""
  sample = tf.constant([1.5])
  with contextlib.suppress(Exception):
    kind, device = type(sample), sample.device
    if kind(sample.numpy(), device).numpy().tolist() == [1.5]:
      return lambda array: kind(array, device)
  return tf.constant


def require_eager(name: str) -> None:
  if not tf.executing_eagerly():
    raise errors.InputError(
      f'{name} works in Python, and a graph would run it only once, when it is '
      'traced. Call it outside tf.function and common.function.'
    )
