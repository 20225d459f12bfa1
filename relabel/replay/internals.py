"""Every use of the private members of TF-Agents' replay buffers.

The public way in, `add_batch`, moves one frame a row in each call, and is
thousands of times slower. The tests hold these writes equal to it.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import tf_uniform_replay_buffer

from relabel.episodes import nest
from relabel.episodes.frames import Frames
from relabel.replay import specs

_TFUniform = tf_uniform_replay_buffer.TFUniformReplayBuffer


class TFRing:
  """A `TFUniformReplayBuffer`: rows that are rings, with one cursor.

  The methods that end in `_op` also run in a graph.

  Attributes:
    spec: What it stores.
    rows: Its `batch_size`.
    length: Its `max_length`.
    plain: False for a subclass that adds frames in a way of its own.
  """

  def __init__(self, buffer: Any) -> None:
    self._buffer = buffer
    self.spec = specs.Spec(buffer.data_spec)
    self.rows = int(buffer._batch_size)
    self.length = int(buffer._max_length)
    self.plain = _inherits(buffer, _TFUniform, 'add_batch', '_add_batch')

  def cursor(self) -> int:
    """Returns how many frames each row has been given."""
    return int(self._buffer._last_id.numpy()) + 1

  def newest(self, count: int) -> Frames:
    """Returns the newest frames [rows, n <= count, ...], oldest first."""
    _, leaves = self.newest_op(count)
    return self.spec.pack([leaf.numpy() for leaf in leaves])

  def newest_op(self, count: int) -> tuple[Any, list[Any]]:
    """Returns the cursor and the leaves of `newest`."""

    def read() -> tuple[Any, list[Any]]:
      end = self._buffer._last_id + 1
      ids = tf.range(tf.maximum(end - min(count, self.length), 0), end)
      frames = self._buffer._data_table.read(self._positions(ids))
      return end, tf.nest.flatten(frames)

    return self._locked(read)

  def write(self, block: Frames, rewind: int) -> None:
    """Moves the cursor back by `rewind`, and appends a block [rows, n, ...]."""
    newest = [leaf[:, -self.length :] for leaf in nest.flatten(block)]
    self.write_op(newest, np.int64(block.step_type.shape[1] - rewind))

  def write_op(self, leaves: list[Any], advance: Any) -> Any:
    """Advances the cursor, and puts leaves [rows, n <= length] before it."""
    buffer = self._buffer

    def write() -> Any:
      values = [tf.convert_to_tensor(leaf) for leaf in leaves]
      end = buffer._last_id.assign_add(advance) + 1
      ids = tf.range(end - tf.shape(values[0], tf.int64)[1], end)
      positions = self._positions(ids)
      frames = tf.nest.pack_sequence_as(buffer.data_spec, values)
      buffer._data_table.write(positions, frames)
      buffer._id_table.write(positions, tf.tile(ids[None], [self.rows, 1]))
      return end

    return self._locked(write)

  def _positions(self, ids: Any) -> Any:
    return self._buffer._batch_offsets[:, None] + ids % self.length

  def _locked(self, fn: Any) -> Any:
    # Samplers read the cursor under this lock, so none starts during a write.
    with tf.device(self._buffer.device):
      return self._buffer._last_id_cs.execute(fn)


def ring(buffer: Any) -> TFRing | None:
  """Returns the fast way into a uniform buffer, or None for any other."""
  return TFRing(buffer) if isinstance(buffer, _TFUniform) else None


def _inherits(buffer: Any, base: type, *methods: str) -> bool:
  return all(
    getattr(getattr(buffer, name), '__func__', None) is getattr(base, name)
    for name in methods
  )
