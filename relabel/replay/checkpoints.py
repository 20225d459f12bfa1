"""Puts a large state into a TensorFlow checkpoint, a piece at a time.

TensorFlow holds all of a `PythonState` in memory, several times over. A saver
that is registered with it instead writes files of its own, which become shards
of the checkpoint.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import registration

# Where a `PythonState` keeps its bytes. The first piece takes their place.
_FIRST = '/.ATTRIBUTES/py_state'


class Piecewise(tf.__internal__.tracking.Trackable):
  """Stands for `state` in checkpoints, also in those of a `PythonState`.

  It calls `state.write_pieces(write)` and `state.read_pieces(pieces)`.
  """

  def __init__(self, state: Any) -> None:
    self.state = state


def _keys(name: str) -> Iterator[str]:
  name = name.removesuffix(_FIRST)
  yield name + _FIRST
  yield from (f'{name}{_FIRST}_{i}' for i in itertools.count(1))


def _save(trackables: dict[str, Piecewise], file_prefix: Any) -> list[Any]:
  def save(prefix: str) -> str:
    folder = f'{prefix}_temp'
    shards: list[str] = []

    def write(piece: bytes) -> None:
      shards.append(f'{folder}/{len(shards)}')
      tf.raw_ops.SaveV2(
        prefix=shards[-1],
        tensor_names=[next(keys)],
        shape_and_slices=[''],
        tensors=[tf.constant(piece)],
      )

    try:
      for name, each in trackables.items():
        keys = _keys(name)
        each.state.write_pieces(write)
      tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=shards,
        destination_prefix=f'{folder}/all',
        delete_old_dirs=False,
      )
    except BaseException:
      with contextlib.suppress(tf.errors.OpError):
        tf.io.gfile.rmtree(folder)
      raise
    return f'{folder}/all'

  return [_eagerly(save, file_prefix)]


def _restore(trackables: dict[str, Piecewise], merged_prefix: Any) -> None:
  def restore(prefix: str) -> str:
    reader = tf.train.load_checkpoint(prefix)
    for name, each in trackables.items():
      each.state.read_pieces(map(reader.get_tensor, _keys(name)))
    return prefix

  _eagerly(restore, merged_prefix)


def _eagerly(fn: Callable[[str], str], prefix: Any) -> Any:
  """Calls `fn` now, or in a graph whenever that runs."""

  def call(tensor: Any) -> Any:
    with tf.device('CPU:0'):
      return tf.constant(fn(tf.convert_to_tensor(tensor).numpy().decode()))

  if tf.executing_eagerly():
    return call(prefix)
  return tf.py_function(call, [prefix], tf.string)


registration.register_checkpoint_saver(
  package='relabel',
  name='Piecewise',  # Checkpoints name it so.
  predicate=lambda each: isinstance(each, Piecewise),
  save_fn=_save,
  restore_fn=_restore,
)
