"""Every use of the private members of TF-Agents' replay buffers.

The public way in, `add_batch`, moves one frame a row in each call, and is
thousands of times slower. The tests hold these writes equal to it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import (
  episodic_replay_buffer,
  py_uniform_replay_buffer,
  tf_uniform_replay_buffer,
)

from relabel.episodes import nest
from relabel.episodes.frames import Frames
from relabel.replay import specs

_TFUniform = tf_uniform_replay_buffer.TFUniformReplayBuffer
_PyUniform = py_uniform_replay_buffer.PyUniformReplayBuffer
_Episodic = episodic_replay_buffer.EpisodicReplayBuffer
_Stateful = episodic_replay_buffer.StatefulEpisodicReplayBuffer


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
    count = len(nest.flatten(self.spec.empty))
    self._numbers = self.spec.pack([np.array(i) for i in range(count)])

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
      last = self._buffer._last_id.read_value()
      positions, _ = self._up_to(last, min(count, self.length))
      return last + 1, tf.nest.flatten(self._buffer._data_table.read(positions))

    return self._locked(read)

  def gather(
    self,
    row: np.ndarray,
    ids: np.ndarray,
    fields: Sequence[str] = Frames._fields,
  ) -> Frames:
    """Reads single frames; see `uniform.Ring`."""
    positions = tf.constant(row * self.length + ids % self.length)
    table = self._buffer._data_table
    if not hasattr(table, '_storage'):  # From a `table_fn` of the user's.
      return self.spec.pack(
        [leaf.numpy() for leaf in tf.nest.flatten(table.read(positions))]
      )
    numbers = _only(self._numbers, fields)
    variables = table.variables()
    return nest.map(lambda i: _read(variables[i], positions), numbers)

  def settled(self, row: np.ndarray, ids: np.ndarray) -> np.ndarray:
    positions = tf.constant(row * self.length + ids % self.length)
    table = self._buffer._id_table
    if not hasattr(table, '_storage'):
      return table.read(positions).numpy() == ids
    return _read(table._storage, positions) == ids

  def write(self, block: Frames, rewind: int) -> None:
    """Moves the cursor back by `rewind`, and appends a block [rows, n, ...]."""
    newest = [leaf[:, -self.length :] for leaf in nest.flatten(block)]
    self.write_op(newest, np.int64(block.step_type.shape[1] - rewind))

  def write_op(self, leaves: list[Any], advance: Any) -> Any:
    """Advances the cursor, and puts leaves [rows, n <= length] before it."""
    buffer = self._buffer

    def write() -> Any:
      values = [tf.convert_to_tensor(leaf) for leaf in leaves]
      last = buffer._last_id.assign_add(advance).read_value()
      count = values[0].shape[1]
      positions, ids = self._up_to(
        last, tf.shape(values[0], tf.int64)[1] if count is None else count
      )
      frames = tf.nest.pack_sequence_as(buffer.data_spec, values)
      # The ids go last: by them a sampler knows that a frame is complete.
      with tf.control_dependencies(
        [buffer._data_table.write(positions, frames)]
      ):
        buffer._id_table.write(positions, ids)
      return last

    return self._locked(write)

  def _up_to(self, last: Any, count: Any) -> tuple[Any, Any]:
    """Returns the positions and ids [rows, n <= count] of frames to `last`."""
    # Eager ops cost more than the arithmetic itself.
    eager = tf.executing_eagerly()
    ops, last = (np, int(last)) if eager else (tf, last)
    first = ops.maximum(last + 1 - count, 0)
    ids = (np.arange if eager else tf.range)(first, last + 1)
    offsets = self.length * np.arange(self.rows)[:, None]
    positions, ids = ids % self.length + offsets, ids + 0 * offsets
    return tf.convert_to_tensor(positions), tf.convert_to_tensor(ids)

  def _locked(self, fn: Any) -> Any:
    # Samplers read the cursor under this lock, so none starts during a write.
    with tf.device(self._buffer.device):
      return self._buffer._last_id_cs.execute(fn)


class PyRing:
  """A `PyUniformReplayBuffer`, with the members of `TFRing` but for its ops."""

  rows = 1

  def __init__(self, buffer: Any) -> None:
    self._buffer = buffer
    self.spec = specs.Spec(buffer.data_spec)
    self.length = int(buffer.capacity)
    hooks = ('add_batch', '_add_batch', '_encode', '_decode', '_on_delete')
    self.plain = _inherits(buffer, _PyUniform, *hooks)

  def cursor(self) -> int:
    # `item_count` would do, but for `clear`, which resets only these two.
    with self._buffer._lock:
      state = self._buffer._np_state
      size, position, added = state.size, state.cur_id, state.item_count
    if size < self.length:
      return int(size)
    return int(added - (added - position) % self.length)

  def newest(self, count: int) -> Frames:
    end = self.cursor()
    ids = np.arange(max(end - min(count, self.length), 0), end)
    return self.gather(np.zeros(1, int), ids[None])

  def gather(
    self,
    row: np.ndarray,
    ids: np.ndarray,
    fields: Sequence[str] = Frames._fields,
  ) -> Frames:
    buffer, positions = self._buffer, ids % self.length
    with buffer._lock:
      if self.plain:
        return nest.take(_only(self._columns(), fields), positions)
      # Only frames that were written can be decoded.
      positions = np.minimum(positions, buffer.size - 1)
      items = [buffer._decode(buffer._storage.get(p)) for p in positions.flat]
    rows = [tf.nest.flatten(item) for item in items]
    return self.spec.pack(
      [
        np.array([leaves[i] for leaves in rows], like.dtype).reshape(
          *ids.shape, *like.shape[1:]
        )
        for i, like in enumerate(nest.flatten(self.spec.empty))
      ]
    )

  def settled(self, row: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return np.ones(ids.shape, bool)  # Writers hold the lock throughout.

  def write(self, block: Frames, rewind: int) -> None:
    count, state = block.step_type.shape[1], self._buffer._np_state
    with self._buffer._lock:
      end = state.cur_id + count - rewind
      positions = np.arange(end - min(count, self.length), end) % self.length
      for column, leaf in zip(
        nest.flatten(self._columns()), nest.flatten(block), strict=True
      ):
        nest.put_rows(column, positions, leaf[0, -self.length :])
      state.size = np.int64(min(state.size + count - rewind, self.length))
      state.cur_id = np.int64(end % self.length)
      state.item_count = np.int64(state.item_count + count - rewind)

  def _columns(self) -> Frames:
    storage = self._buffer._storage
    count = len(storage._flat_specs)
    return self.spec.pack([storage._array(i) for i in range(count)])


class EpisodeSlots:
  """An `EpisodicReplayBuffer`, bare or in its stateful wrapper.

  Attributes:
    spec: What it stores.
    capacity: How many episodes it holds.
  """

  def __init__(self, buffer: Any) -> None:
    self._wrapper = buffer if isinstance(buffer, _Stateful) else None
    self._buffer = buffer._replay_buffer if self._wrapper else buffer
    self.spec = specs.Spec(buffer.data_spec)
    self.capacity = int(buffer.capacity)

  def read(self) -> dict[int, Frames]:
    """Returns the frames of each episode by its id, oldest first."""
    buffer = self._buffer
    ids = np.sort(buffer._episodes_loc_to_id_map.numpy())
    ids = ids[
      (ids >= 0) & (buffer._episode_lengths.numpy()[ids % len(ids)] > 0)
    ]
    table = buffer._data_table
    return {
      i: self.spec.pack(
        [
          x.numpy()
          for x in tf.nest.flatten(table.get_episode_values(i % self.capacity))
        ]
      )
      for i in ids.tolist()
    }

  def open_ids(self) -> list[int] | None:
    """Returns the id that each environment writes to, if the buffer knows."""
    if self._wrapper is None:
      return None
    return np.ravel(self._wrapper._episode_ids_var.numpy()).tolist()

  def write_op(self, leaves: list[Any], lengths: Any) -> Any:
    """Adds whole episodes, which lie end to end in leaves [N, ...]."""
    buffer = self._buffer
    ends = tf.cumsum(lengths)

    def add(i: Any) -> list[Any]:
      # As `add_sequence`, which fails with the default `begin_episode_fn`.
      new_id = buffer._get_episode_id(tf.constant(-1, tf.int64), True, True)
      slot = buffer._get_episode_id_location(new_id)
      rows = [leaf[ends[i] - lengths[i] : ends[i]] for leaf in leaves]

      def append() -> Any:
        buffer._data_table.append(slot, rows)
        return buffer._increment_episode_length_locked(slot, lengths[i])

      buffer._add_episode_critical_section.execute(append)
      return [i + 1]

    with tf.device(buffer._device):
      return tf.while_loop(
        lambda i: i < tf.size(lengths), add, [0], parallel_iterations=1
      )[0]


def ring(buffer: Any) -> TFRing | PyRing | None:
  """Returns the fast way into a uniform buffer, or None for any other."""
  if isinstance(buffer, _PyUniform):
    return PyRing(buffer)
  return TFRing(buffer) if isinstance(buffer, _TFUniform) else None


def episode_slots(buffer: Any) -> EpisodeSlots | None:
  """Returns the way into an episodic buffer, or None for any other."""
  episodic = isinstance(buffer, _Episodic | _Stateful)
  return EpisodeSlots(buffer) if episodic else None


def reverb_table(buffer: Any) -> tuple[str, int | None]:
  """Returns a `ReverbReplayBuffer`'s table name and sequence length."""
  return buffer._table_name, buffer._sequence_length


def _read(variable: Any, positions: Any) -> np.ndarray:
  """Does `sparse_read`, without Python layers that cost more than the read."""
  return tf.raw_ops.ResourceGather(
    resource=variable.handle, indices=positions, dtype=variable.dtype
  ).numpy()


def _only(frames: Frames, fields: Sequence[str]) -> Frames:
  kept: list[Any] = [
    getattr(frames, f) if f in fields else () for f in Frames._fields
  ]
  return Frames(*kept)


def _inherits(buffer: Any, base: type, *methods: str) -> bool:
  return all(
    getattr(getattr(buffer, name), '__func__', None) is getattr(base, name)
    for name in methods
  )
