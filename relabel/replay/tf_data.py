"""Brings NumPy samplers into TensorFlow graphs and datasets."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, map_op

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import Frames
from relabel.sampling import windows

# TensorFlow's constructor of tensors reads a Python property. If Ctrl-C comes
# just then, the constructor raises a TypeError with these words in its place.
_LOST_INTERRUPT = 'to have a `_handle` attribute but it did not'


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
    return pack(typed(callback, leaves, [], specs))

  return op


class Endless(dataset_ops.UnaryUnchangedStructureDataset):
  """A dataset that runs `op` whenever an element is asked for."""

  def __init__(self, op: Callable[[], Any]) -> None:
    call = tf.autograph.experimental.do_not_convert(lambda _: op())
    options = tf.data.Options()
    # Reading ahead is the user's choice: it makes a seeded run differ.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    mapped = tf.data.Dataset.from_tensors(0).repeat().map(call)
    self._op, self._mapped = op, mapped  # The map's graph holds callbacks.
    dataset = mapped.with_options(options)
    super().__init__(dataset, dataset._variant_tensor)

  def __iter__(self) -> Any:
    iterator = super().__iter__()
    if tf.executing_eagerly() and hasattr(iterator, '_next_internal'):
      # The way through the runtime and back into Python costs several times as
      # much as a batch, and `op` does the same without it.
      iterator._next_internal = functools.partial(_interruptible, self._op)
    return iterator


def _interruptible(op: Callable[[], Any]) -> Any:
  """Calls `op`, and raises a Ctrl-C in it as a `KeyboardInterrupt`."""
  try:
    return op()
  except (SystemError, TypeError) as error:
    # Python raises a SystemError from an error that compiled code ignored.
    cause: BaseException | None = error
    while isinstance(cause, SystemError):
      cause = cause.__cause__
    if isinstance(cause, KeyboardInterrupt) or _LOST_INTERRUPT in str(cause):
      raise KeyboardInterrupt from None
    raise


def traced(op: Callable[[], Any]) -> Callable[[], Any]:
  """Traces `op`, and returns a quick way to run its graph eagerly."""
  function = tf.function(lambda: op(), autograph=False).get_concrete_function()
  pack = nest.packer(function.structured_outputs)
  # A call of `function` itself spends longer on nests than the graph runs.
  flat, inputs = function._inference_function, function.captured_inputs
  return lambda: pack(list(flat.call_flat(*inputs)))


def quick_callback(
  fn: Callable[..., Any], inputs: Any, dtypes: Sequence[Any]
) -> list[Any]:
  """Is `tf.numpy_function`, but frees `fn` with the graphs that call it.

  TensorFlow keeps a callback for as long as the process lives, and with it the
  whole buffer that the callback reads.

  Args:
    fn: Maps arrays to arrays. It must never wait: see `callback`.
    inputs: The tensors that it gets.
    dtypes: The types of its results.
  """
  graph = tf.compat.v1.get_default_graph()
  while graph.building_function:
    graph.relabel_callbacks = (*getattr(graph, 'relabel_callbacks', ()), fn)
    graph = graph.outer_graph
  kept = fn  # A `Session` may run it at any time.
  if tf.compat.v1.executing_eagerly_outside_functions():
    weak: Any = weakref.ref(fn)
    kept = lambda *arrays: weak()(*arrays)  # noqa: E731
  return tf.nest.flatten(tf.numpy_function(kept, inputs, dtypes))


def callback(
  fn: Callable[..., Any], inputs: Any, dtypes: Sequence[Any]
) -> list[Any]:
  """Is `quick_callback` for a function that may wait, or run a user's code.

  All graphs share a few threads. A callback that holds one of them and calls a
  `tf.function`, as a reward may, can wait for ever for another. So this one
  runs in a dataset, which gives it a thread of its own.
  """
  if tf.executing_eagerly():
    return quick_callback(fn, inputs, dtypes)

  @tf.autograph.experimental.do_not_convert
  def call(zero: Any) -> tuple[Any, ...]:
    results = quick_callback(fn, inputs, dtypes)
    with tf.control_dependencies(results):
      return tf.identity(zero), *results[: len(dtypes)]

  once = tf.data.Dataset.from_tensors(0)
  once = map_op._MapDataset(once, call, use_inter_op_parallelism=False)
  return list(once.get_single_element()[1:])


def types(like: Frames, *outer: int | None) -> list[tf.TensorSpec]:
  """Returns specs for the leaves of frames [N, ...], with other first axes."""
  leaves = nest.flatten(like)
  return [tf.TensorSpec((*outer, *x.shape[1:]), x.dtype) for x in leaves]


def typed(caller: Any, fn: Any, inputs: list[Any], specs: Any) -> list[Any]:
  """Calls the like of `tf.numpy_function`, and gives its results shapes."""
  values = caller(fn, inputs, [spec.dtype for spec in specs])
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
