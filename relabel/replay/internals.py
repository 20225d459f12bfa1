"""Bulk reads and writes, through the private members of TF-Agents' buffers.

The public way in, `add_batch`, moves one frame a row in each call, and is
thousands of times slower. The tests hold these writes equal to it. Saved
buffers are read elsewhere, by their variables' names: see `relabel.formats`.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import (
  episodic_replay_buffer,
  py_uniform_replay_buffer,
  table,
  tf_uniform_replay_buffer,
)

from relabel.episodes import nest
from relabel.episodes.frames import LAST, Frames
from relabel.replay import specs, tf_data
from relabel.sampling import uniform

_TFUniform = tf_uniform_replay_buffer.TFUniformReplayBuffer
_PyUniform = py_uniform_replay_buffer.PyUniformReplayBuffer
_Episodic = episodic_replay_buffer.EpisodicReplayBuffer
_Stateful = episodic_replay_buffer.StatefulEpisodicReplayBuffer
# A loop opens the same buffers again and again, and a `Spec` is slow to make.
_SPECS: Any = weakref.WeakKeyDictionary()


class Ring(uniform.Ring):
  """A uniform buffer.

  Attributes:
    spec: What it stores.
    plain: False for a subclass that adds frames in a way of its own.
  """

  def __init__(self, buffer: Any, base: type, *hooks: str) -> None:
    self._buffer = buffer
    if buffer not in _SPECS:
      _SPECS[buffer] = specs.Spec(buffer.data_spec)
    self.spec: specs.Spec = _SPECS[buffer]
    self.plain = all(
      getattr(getattr(buffer, name), '__func__', None) is getattr(base, name)
      for name in ('add_batch', '_add_batch', *hooks)
    )

  def newest(self, count: int) -> Frames:
    """Returns the newest frames [rows, n <= count, ...], oldest first."""
    return self.gather(self._up_to(self.cursor(), count)[0], Frames._fields)

  def is_open(self) -> bool:
    """Says whether a row ends in the middle of an episode."""
    last = self.gather(self._up_to(self.cursor(), 1)[0], ['step_type'])
    return bool((last.step_type != LAST).any())

  def _up_to(self, end: Any, count: Any, ops: Any = np) -> tuple[Any, Any]:
    """Returns the positions and ids [rows, n <= count] of frames to `end`."""
    first = ops.maximum(end - ops.minimum(count, self.length), 0)
    ids = (np.arange if ops is np else tf.range)(first, end)
    offsets = self.length * np.arange(self.rows)[:, None]
    return ids % self.length + offsets, ids + 0 * offsets

  def _frames(self, leaf: Callable[..., Any], fields: Sequence[str]) -> Frames:
    """Returns `leaf(i)` for each leaf i in those fields, and () for others."""
    return self.spec.pack(
      [leaf(i) if f in fields else () for i, f in enumerate(self.spec.fields)]
    )


class TFRing(Ring):
  """A `TFUniformReplayBuffer`. The methods that end in `_op` are for graphs.

  The others use raw ops, whose Python wrappers cost more than the work.
  """

  def __init__(self, buffer: Any) -> None:
    super().__init__(buffer, _TFUniform)
    self.rows, self.length = int(buffer._batch_size), int(buffer._max_length)
    self._last_id = buffer._last_id.handle
    # A table from a `table_fn` of the user's is used by its methods alone.
    self._raw = buffer.table_fn is table.Table
    tables = (buffer._data_table, buffer._id_table) if self._raw else ()
    self._columns = [column for each in tables for column in each.variables()]

  def cursor(self) -> int:
    last = tf.raw_ops.ReadVariableOp(resource=self._last_id, dtype=tf.int64)
    return int(last) + 1

  def newest(self, count: int) -> Frames:
    return self._locked(lambda: Ring.newest(self, count))

  def newest_op(self, count: int) -> tuple[Any, list[Any]]:
    """Returns the cursor and the leaves of `newest`."""

    def read() -> tuple[Any, list[Any]]:
      end = self._buffer._last_id.read_value() + 1
      positions, _ = self._up_to(end, np.int64(count), tf)
      return end, tf.nest.flatten(self._buffer._data_table.read(positions))

    return self._locked(read)

  def gather(self, positions: np.ndarray, fields: Sequence[str]) -> Frames:
    where = tf_data.to_tensor(positions)
    if self._raw:
      return self._frames(lambda i: _read(self._columns[i], where), fields)
    leaves = tf.nest.flatten(self._buffer._data_table.read(where))
    return self._frames(lambda i: leaves[i].numpy(), fields)

  def settled(self, positions: np.ndarray, ids: np.ndarray) -> bool:
    where = tf_data.to_tensor(positions)
    if self._raw:
      return np.array_equal(_read(self._columns[-1], where), ids)
    return np.array_equal(self._buffer._id_table.read(where), ids)

  def write(self, leaves: list[Any], advance: int) -> None:
    """Advances the cursor, and puts leaves [rows, n <= length] before it."""

    def write() -> None:
      end = self.cursor() + advance
      positions, ids = self._up_to(end, leaves[0].shape[1])
      last, where, *values = map(
        tf_data.to_tensor, [np.int64(end - 1), positions, *leaves, ids]
      )

      def store() -> None:
        tf.raw_ops.AssignVariableOp(resource=self._last_id, value=last)
        if not self._raw:
          self._write_tables(where, values[:-1], values[-1])
          return
        for column, value in zip(self._columns, values, strict=True):
          tf.raw_ops.ResourceScatterUpdate(
            resource=column.handle, indices=where, updates=value
          )

      _finish(store)

    self._locked(write)

  def write_op(self, leaves: list[Any], advance: Any) -> Any:
    buffer = self._buffer

    def write() -> Any:
      end = buffer._last_id.assign_add(advance).read_value() + 1
      positions, ids = self._up_to(end, tf.shape(leaves[0], tf.int64)[1], tf)
      self._write_tables(positions, leaves, ids)
      return end

    return self._locked(write)

  def _write_tables(self, positions: Any, leaves: list[Any], ids: Any) -> None:
    frames = tf.nest.pack_sequence_as(self._buffer.data_spec, leaves)
    # The ids go last: by them a sampler knows that a frame is complete.
    written = self._buffer._data_table.write(positions, frames)
    with tf.control_dependencies([written]):
      self._buffer._id_table.write(positions, ids)

  def _locked(self, fn: Callable[[], Any]) -> Any:
    # Samplers read the cursor under this lock, so none starts during a write.
    section = self._buffer._last_id_cs
    if not tf.executing_eagerly():
      with tf.device(self._buffer.device):
        return section.execute(fn)
    # The mutex is held for as long as this tensor lives. It has no name, or an
    # interrupt's traceback, which a notebook keeps, could keep it alive.
    return (tf.raw_ops.MutexLock(mutex=section._handle), fn())[1]


class PyRing(Ring):
  """A `PyUniformReplayBuffer`."""

  def __init__(self, buffer: Any) -> None:
    super().__init__(buffer, _PyUniform, '_encode', '_decode', '_on_delete')
    self.rows, self.length = 1, int(buffer.capacity)

  def cursor(self) -> int:
    # `item_count` would do, but for `clear`, which resets only these two.
    with self._buffer._lock:
      state = self._buffer._np_state
      size, position, added = state.size, state.cur_id, state.item_count
    if size < self.length:
      return int(size)
    return int(added - (added - position) % self.length)

  def gather(self, positions: np.ndarray, fields: Sequence[str]) -> Frames:
    buffer, storage = self._buffer, self._buffer._storage
    with buffer._lock:
      if self.plain:
        return self._frames(
          lambda i: storage._array(i).take(positions, 0), fields
        )
      # Only frames that were written can be decoded.
      written = np.minimum(positions, buffer.size - 1).flat
      rows = [tf.nest.flatten(buffer._decode(storage.get(p))) for p in written]
    like = nest.flatten(self.spec.empty)

    def stack(i: int) -> np.ndarray:
      column = np.array([leaves[i] for leaves in rows], like[i].dtype)
      return column.reshape(*positions.shape, *like[i].shape[1:])

    return self._frames(stack, fields)

  def write(self, leaves: list[Any], advance: int) -> None:
    """As `TFRing.write`."""
    state = self._buffer._np_state
    with self._buffer._lock:
      end = state.cur_id + advance
      positions = np.arange(end - leaves[0].shape[1], end) % self.length
      size = np.int64(min(state.size + advance, self.length))
      count = np.int64(state.item_count + advance)

      def store() -> None:
        for i, leaf in enumerate(leaves):
          nest.put_rows(self._buffer._storage._array(i), positions, leaf[0])
        state.size, state.item_count = size, count
        state.cur_id = np.int64(end % self.length)

      _finish(store)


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
    size = self.capacity
    values = buffer._data_table.get_episode_values
    return {
      i: self.spec.pack(nest.to_numpy(tf.nest.flatten(values(i % size))))
      for i in ids.tolist()
    }

  def newest_id(self) -> int:
    handle = self._buffer._last_episode.handle
    return int(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64))

  def open_ids(self) -> list[int] | None:
    """Returns the id that each environment writes to, if the buffer knows."""
    if self._wrapper is None:
      return None
    return np.ravel(self._wrapper._episode_ids_var.numpy()).tolist()

  def write_op(self, episodes: list[Any]) -> Any:
    """Adds whole episodes, given as their lengths and then leaves [N, ...]."""
    buffer, (lengths, *leaves) = self._buffer, episodes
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


def _finish(store: Callable[[], None]) -> None:
  """Calls `store`, which may be repeated, to its end despite an interrupt."""
  try:
    store()
  except (KeyboardInterrupt, SystemExit):
    _finish(store)
    raise


def _read(variable: Any, positions: Any) -> np.ndarray:
  return tf.raw_ops.ResourceGather(
    resource=variable.handle, indices=positions, dtype=variable.dtype
  ).numpy()
