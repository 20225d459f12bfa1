"""Bulk reads and writes, through the private members of uniform buffers.

The public way in, `add_batch`, moves one frame a row in each call, and is
thousands of times slower. The tests hold these writes equal to it. Saved
buffers are read elsewhere, by their variables' names: see `relabel.formats`.
"""

import abc
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import (
  py_uniform_replay_buffer,
  table,
  tf_uniform_replay_buffer,
)

from relabel.episodes import nest
from relabel.episodes.frames import LAST, Frames
from relabel.replay import ring_windows, specs, tf_data

_TFUniform = tf_uniform_replay_buffer.TFUniformReplayBuffer
_PyUniform = py_uniform_replay_buffer.PyUniformReplayBuffer
# A loop opens the same buffers again and again, and a `Spec` is slow to make.
_SPECS: Any = weakref.WeakKeyDictionary()
# For each buffer, a variable that our writes give its last id as they end.
_SEALS: Any = weakref.WeakKeyDictionary()


class Ring(abc.ABC):
  """A uniform buffer. Frame i of a row lies at row * length + i % length.

  Attributes:
    spec: What it stores.
    plain: False for a subclass that adds frames in a way of its own.
  """

  rows: int
  length: int

  def __init__(self, buffer: Any, base: type, *hooks: str) -> None:
    self._buffer, self._base = buffer, base
    if buffer not in _SPECS:
      _SPECS[buffer] = specs.Spec(buffer.data_spec)
    self.spec: specs.Spec = _SPECS[buffer]
    self.plain = self._inherits('add_batch', '_add_batch', *hooks)

  def can_replace_sampling(self) -> bool:
    """False for a subclass that samples in its own way, and in a `Session`."""
    return tf.compat.v1.executing_eagerly_outside_functions() and (
      self._inherits('get_next', '_get_next', '_as_dataset')
    )

  def _inherits(self, *names: str) -> bool:
    return all(
      getattr(_unsealed(getattr(self._buffer, name)), '__func__', None)
      is getattr(self._base, name)
      for name in names
    )

  @abc.abstractmethod
  def cursor(self) -> int:
    """Returns how many frames each row has been given."""

  @abc.abstractmethod
  def gather(self, positions: np.ndarray, fields: Sequence[str]) -> Frames:
    """Returns new arrays for the leaves of those fields, and () for others."""

  def newest(self, count: int) -> Frames:
    """Returns the newest frames [rows, n <= count, ...], oldest first."""
    return self.gather(self._up_to(self.cursor(), count)[0], Frames._fields)

  def is_open(self, cursor: int) -> bool:
    """Says whether a row ends at `cursor` in the middle of an episode."""
    if not cursor:
      return False
    first, size = (cursor - 1) % self.length, self.rows * self.length
    last = self.gather(np.arange(first, size, self.length), ['step_type'])
    return last.step_type.tolist() != [LAST] * self.rows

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
    if buffer not in _SEALS:
      with tf.init_scope(), tf.device(buffer._last_id.device):
        # In no collection, or a version 1 `Saver` would want it in checkpoints.
        _SEALS[buffer] = tf.compat.v1.Variable(
          np.int64(-1), trainable=False, collections=[], use_resource=True
        )
    self._seal = _SEALS[buffer]
    # A table from a `table_fn` of the user's is used by its methods alone.
    self._raw = buffer.table_fn is table.Table
    tables = (buffer._data_table, buffer._id_table) if self._raw else ()
    self._columns = [column for each in tables for column in each.variables()]

  def cursor(self) -> int:
    return read_int(self._last_id) + 1

  def seal_other_writes(self) -> None:
    """Makes this buffer's `add_batch`, `clear` and restores set the seal."""
    buffer = self._buffer
    if '_clear' in vars(buffer):
      return

    def seal() -> Any:
      return self._locked(lambda: self._seal.assign(buffer._last_id.value()))

    def sealing(method: Callable[..., Any]) -> Callable[..., Any]:
      @tf.autograph.experimental.do_not_convert
      def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        is_op = isinstance(result, tf.Operation)
        with tf.control_dependencies([result] if is_op else []):
          seal()
        return result

      vars(call)['unsealed'] = method
      return call

    with tf.init_scope():
      if tf.executing_eagerly():
        last_id = buffer._last_id
        last_id._restore_from_tensors = sealing(last_id._restore_from_tensors)
        buffer._add_batch = sealing(buffer._add_batch)
        buffer._clear = sealing(buffer._clear)
        seal()

  def view(self, use: Callable[[ring_windows.View], Any]) -> Any:
    """Returns the ops of `use(view)`, which run under the buffer's lock.

    The lock keeps out `clear` and bulk writes. `add_batch` holds it only to
    move the last id, so the newest frame may be half written. That frame is
    therefore left out unless the seal shows that its write has ended.
    """

    def read(positions: Any, fields: Sequence[str]) -> Frames:
      if not self._raw:
        leaves = tf.nest.flatten(self._buffer._data_table.read(positions))
        return self._frames(leaves.__getitem__, fields)
      return self._frames(
        lambda i: self._columns[i].sparse_read(positions), fields
      )

    def locked() -> Any:
      end = last = self._buffer._last_id.value()
      if tf.compat.v1.executing_eagerly_outside_functions():
        sealed = tf.equal(self._seal.value(), last)
        # After a refill, an old seal could match the last id again.
        self._seal.assign(tf.where(sealed, last, -1), read_value=False)
        end = last + tf.cast(sealed, tf.int64)
      oldest = tf.maximum(last + (1 - self.length), 0)
      end = tf.maximum(end, oldest)
      ops = ring_windows.GRAPH
      return use(
        ring_windows.View(ops, self.rows, self.length, oldest, end, read)
      )

    return self._locked(locked)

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

  def write(self, leaves: list[Any], advance: int) -> int:
    """Advances and returns the cursor, with leaves [rows, n, ...] before it."""

    def write() -> int:
      end = self.cursor() + advance
      positions, ids = self._up_to(end, leaves[0].shape[1])
      last, where, *values = map(
        tf_data.to_tensor, [np.int64(end - 1), positions, *leaves, ids]
      )

      def store() -> None:
        tf.raw_ops.AssignVariableOp(resource=self._last_id, value=last)
        if not self._raw:
          self._write_tables(where, values[:-1], values[-1])
          self._seal.assign(last)
          return
        for column, value in zip(self._columns, values, strict=True):
          tf.raw_ops.ResourceScatterUpdate(
            resource=column.handle, indices=where, updates=value
          )
        tf.raw_ops.AssignVariableOp(resource=self._seal.handle, value=last)

      _finish(store)
      return end

    return self._locked(write)

  def write_op(self, leaves: list[Any], advance: Any) -> Any:
    buffer = self._buffer

    def write() -> Any:
      last = buffer._last_id.assign_add(advance).read_value()
      end = last + 1
      positions, ids = self._up_to(end, tf.shape(leaves[0], tf.int64)[1], tf)
      with tf.control_dependencies(
        [self._write_tables(positions, leaves, ids)]
      ):
        self._seal.assign(last)
      return end

    return self._locked(write)

  def _write_tables(self, positions: Any, leaves: list[Any], ids: Any) -> Any:
    frames = tf.nest.pack_sequence_as(self._buffer.data_spec, leaves)
    # The ids go last: by them a sampler knows that a frame is complete.
    written = self._buffer._data_table.write(positions, frames)
    with tf.control_dependencies([written]):
      return self._buffer._id_table.write(positions, ids)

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
    with self._buffer._lock:
      return self._cursor()

  def gather(self, positions: np.ndarray, fields: Sequence[str]) -> Frames:
    with self._buffer._lock:
      return self._gather(positions, fields)

  def view(self, use: Callable[[ring_windows.View], Any]) -> Any:
    """Returns `use(view)`, which runs under the buffer's lock."""
    with self._buffer._lock:
      end, ops = self._cursor(), ring_windows.NUMPY
      oldest = max(end - self.length, 0)
      read = functools.partial(self._gather, end=end)
      return use(ring_windows.View(ops, 1, self.length, oldest, end, read))

  def _cursor(self) -> int:
    # `item_count` would do, but `clear` resets only the size and then the
    # position. It takes no lock, so the two are read in the opposite order.
    state = self._buffer._np_state
    position, size, added = state.cur_id, state.size, state.item_count
    if size < self.length:
      return int(size)
    return int(added - (added - position) % self.length)

  def _gather(
    self, positions: np.ndarray, fields: Sequence[str], end: int = 0
  ) -> Frames:
    buffer, storage = self._buffer, self._buffer._storage
    if self.plain:
      return self._frames(
        lambda i: storage._array(i).take(positions, 0), fields
      )
    # Only frames that were written can be decoded.
    written = np.minimum(positions, (end or buffer.size) - 1).flat
    rows = [tf.nest.flatten(buffer._decode(storage.get(p))) for p in written]
    like = nest.flatten(self.spec.empty)

    def stack(i: int) -> np.ndarray:
      column = np.array([leaves[i] for leaves in rows], like[i].dtype)
      return column.reshape(*positions.shape, *like[i].shape[1:])

    return self._frames(stack, fields)

  def write(self, leaves: list[Any], advance: int) -> int:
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
    return self.cursor()


def ring(buffer: Any) -> TFRing | PyRing | None:
  """Returns the fast way into a uniform buffer, or None for any other."""
  if isinstance(buffer, _PyUniform):
    return PyRing(buffer)
  return TFRing(buffer) if isinstance(buffer, _TFUniform) else None


def read_int(handle: Any) -> int:
  return int(_read_op(handle))


def _unsealed(method: Any) -> Any:
  return getattr(method, 'unsealed', method)


def _read_op(handle: Any) -> Any:
  return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)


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
