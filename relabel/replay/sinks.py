"""Sinks: one way to write episodes, whatever the kind of buffer.

A sink first accepts frames, in Python, and then writes them. The two steps are
apart because a graph must not write to a TensorFlow buffer from inside
`tf.numpy_function`, which can deadlock. There, Python only hands over arrays,
and the ops of `write_op` store them.
"""

import abc
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, fragments, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.replay import internals, queues, specs

# Like `tf.numpy_function`, with the caller's lock held around the function.
Callback = Callable[[Callable[..., Any], list[Any], list[Any]], list[Any]]


class Sink(abc.ABC):
  """Takes whole episodes for one buffer.

  Attributes:
    spec: What the buffer stores, if it says.
    capacity: How many `unit`s it holds, if that is known.
    in_graph: Whether a graph must write with `write_op`, not `write`.
    queues: The frames that are accepted but not yet written.
    last_step: Closes the rows that another writer left open, if it is set.
    cursor: Where the last write ended, in a buffer that has a cursor.
  """

  unit = 'frames'
  in_graph = False

  def __init__(
    self, spec: specs.Spec | None, capacity: int | None, rows: int = 1
  ) -> None:
    self.spec = spec
    self.capacity = capacity
    self.queues = queues.RowQueues(rows)
    self.last_step: Any = None
    self.cursor = -1

  def add(self, chunks: Iterable[Episodes], *, write: bool = True) -> int:
    """Accepts one batch of episodes, and returns its size in `unit`s.

    Nothing is accepted until all of the batch has been made and checked. Only a
    batch larger than the buffer goes in parts, which bounds the memory used.

    Args:
      chunks: The batch.
      write: Whether such parts may be written. The caller writes the rest.
    """
    limit = self.capacity or float('inf')
    held: list[tuple[Frames, np.ndarray]] = []
    total = released = 0

    def release() -> None:
      for frames, lengths in held:
        self.queues.push(frames, lengths)
      held.clear()

    for chunk in filter(len, chunks):
      filler = chunk.boundaries[chunk.facts['filler']]
      frames = fragments.mark_filler(chunk.frames, filler)
      frames = self.spec.conform(frames) if self.spec else frames
      held.append((frames, chunk.lengths))
      total += self._size(chunk)
      if write and total - released > limit:
        release()
        self.write(flush=False)
        released = total
    errors.check_fit(total, limit, self.unit)
    release()
    return total

  def ready(self) -> bool:
    """Says whether every row has something to write."""
    return min(self.queues.sizes) > 0

  def write(self, flush: bool) -> None:
    """Writes what every row has in its queue; with `flush`, everything."""
    while self.ready() or (flush and any(self.queues.sizes)):
      self._write(flush)

  def write_op(self, callback: Callback, like: Frames) -> Any:
    """Returns ops that do `write`; `like` is frames, for want of a spec."""
    raise NotImplementedError

  def restore(self, rows: int, waiting: dict[int, Any], cursor: int) -> None:
    """Takes over the queues and the cursor of a sink with that many rows."""
    if waiting and rows != len(self.queues.sizes):
      raise errors.InputError(
        f'The checkpoint holds frames for a buffer with {rows} rows, but this '
        f'one has {len(self.queues.sizes)}. Restore with the same batch_size.'
      )
    self.queues = queues.RowQueues(len(self.queues.sizes))
    for row, stored in waiting.items():
      frames = Frames(*stored)
      self.queues.append(
        row, self.spec.conform(frames) if self.spec else frames
      )
    self.cursor = cursor

  def close(self) -> None:  # noqa: B027
    """Releases what the sink holds. It may still be used afterwards."""

  def _size(self, episodes: Episodes) -> int:
    return episodes.num_frames

  def _pop(self, flush: bool, like: Frames | None = None) -> Frames:
    """Returns a block [rows, n, ...]; failing that, 0 frames like `like`."""
    block = self.queues.pop(flush)
    if block is None:  # Another thread has flushed it since `ready`.
      rows = len(self.queues.sizes)
      return nest.map(lambda x: x[None, :0].repeat(rows, axis=0), like)
    return block

  @abc.abstractmethod
  def _write(self, flush: bool) -> None:
    """Writes, given that there is something to write."""


class RingSink(Sink):
  """Writes into a uniform buffer in bulk."""

  spec: specs.Spec

  def __init__(self, ring: internals.TFRing | internals.PyRing) -> None:
    super().__init__(ring.spec, ring.rows * ring.length, ring.rows)
    self._ring = ring
    self._warned = False
    self.in_graph = isinstance(ring, internals.TFRing)

  def _write(self, flush: bool) -> None:
    ring, rewind = self._ring, 0
    if ring.cursor() != self.cursor:
      rewind = self._follow(ring.newest(2))
    block = self.queues.pop(flush, piecewise=True)
    assert block is not None
    ring.write(block, rewind)
    self.cursor = ring.cursor()

  def write_op(self, callback: Callback, like: Frames) -> Any:
    ring = self._ring
    assert isinstance(ring, internals.TFRing)

    def plan(cursor: np.ndarray, *tail: np.ndarray) -> list[Any]:
      rewind = 0
      if cursor != self.cursor:
        newest = self.spec.pack([leaf.copy() for leaf in tail])
        rewind = self._follow(newest)
      block = self._pop(False, self.spec.empty)
      advance = block.step_type.shape[1] - rewind
      self.cursor = int(cursor) + advance
      leaves = [leaf[:, -ring.length :] for leaf in nest.flatten(block)]
      return [np.int64(advance), *leaves]

    cursor, tail = ring.newest_op(2)
    dtypes = [tf.int64, *[leaf.dtype for leaf in tail]]
    advance, *leaves = callback(plan, [cursor, *tail], dtypes)
    for leaf, model in zip(leaves, tail, strict=True):
      leaf.set_shape([ring.rows, None, *model.shape[2:]])
    return ring.write_op(leaves, tf.reshape(advance, []))

  def _follow(self, newest: Frames) -> int:
    """Prepares to write after another writer; returns how far to rewind."""
    again = self.cursor >= 0 and not self._warned and newest.step_type.size
    if again and self.queues.repeats(newest):
      self._warned = True
      errors.warn(
        'Another writer has just stored the same episode. An observer takes '
        "the place of add_batch: remove that from the driver's observers."
      )
    return self.queues.close_rows(newest, self.last_step)


class AddBatchSink(Sink):
  """Writes into any object by its `add_batch`, one frame a row at a time."""

  def __init__(self, buffer: Any) -> None:
    self._buffer = buffer
    self._ring = ring = internals.ring(buffer)
    if ring:
      super().__init__(ring.spec, ring.rows * ring.length, ring.rows)
      self.in_graph = isinstance(ring, internals.TFRing)
      return
    data_spec = getattr(buffer, 'data_spec', None)
    rows = int(getattr(buffer, 'batch_size', None) or 1)
    super().__init__(data_spec and specs.Spec(data_spec), None, rows)
    parts = [buffer, *getattr(buffer, '__dict__', {}).values()]
    self.in_graph = any(_holds_tensors(part) for part in parts)

  def _write(self, flush: bool) -> None:
    if self._ring and self.cursor < 0:
      self._warn_if_open(self._ring.newest(1))
    block = self._pop(flush)
    for time in range(block.step_type.shape[1]):
      frames = nest.map(operator.itemgetter(np.s_[:, time]), block)
      self._buffer.add_batch(frames_lib.as_trajectory(frames))

  def write_op(self, callback: Callback, like: Frames) -> Any:
    like = self.spec.empty if self.spec else like
    models = nest.flatten(like)
    leaves = callback(
      lambda: nest.flatten(self._pop(False, like)),
      [],
      [tf.as_dtype(model.dtype) for model in models],
    )
    for leaf, model in zip(leaves, models, strict=True):
      leaf.set_shape([len(self.queues.sizes), None, *model.shape[1:]])

    def add(time: Any) -> list[Any]:
      frames = nest.pack(like, [leaf[:, time] for leaf in leaves])
      self._buffer.add_batch(frames_lib.as_trajectory(frames))
      return [time + 1]

    count = tf.shape(leaves[0])[1]
    return tf.while_loop(lambda t: t < count, add, [0], parallel_iterations=1)[
      0
    ]

  def _pop(self, flush: bool, like: Frames | None = None) -> Frames:
    self.cursor = 0  # From now on, a row may be open because we left it so.
    return super()._pop(flush, like)

  def _warn_if_open(self, newest: Frames) -> None:
    if (newest.step_type != frames_lib.LAST).any():
      errors.warn(
        'A row of the target buffer ends in the middle of an episode, which '
        "can't be closed through add_batch. Sample it with relabel.as_dataset, "
        'which never joins two episodes.'
      )


class EpisodicSink(Sink):
  """Writes each episode into a slot of an `EpisodicReplayBuffer`."""

  unit = 'episodes'
  in_graph = True
  spec: specs.Spec

  def __init__(self, slots: internals.EpisodeSlots) -> None:
    super().__init__(slots.spec, slots.capacity)
    self._specs = [
      tf.TensorSpec([None, *model.shape[1:]], model.dtype)
      for model in nest.flatten(slots.spec.empty)
    ]
    self._add = tf.function(
      slots.write_op,
      input_signature=[self._specs, tf.TensorSpec([None], tf.int64)],
      autograph=False,
    )

  def _size(self, episodes: Episodes) -> int:
    return len(episodes)

  def _write(self, flush: bool) -> None:
    lengths, *leaves = self._take()
    self._add(leaves, lengths)

  def write_op(self, callback: Callback, like: Frames) -> Any:
    dtypes = [tf.int64, *[spec.dtype for spec in self._specs]]
    lengths, *leaves = callback(self._take, [], dtypes)
    for leaf, spec in zip(leaves, self._specs, strict=True):
      leaf.set_shape(spec.shape)
    return self._add(leaves, tf.reshape(lengths, [-1]))

  def _take(self) -> list[np.ndarray]:
    """Empties the queue. Returns the episodes' lengths, and then the leaves."""
    frames = nest.map(lambda x: x[0], self._pop(True, self.spec.empty))
    return [frames_lib.lengths_of(frames), *nest.flatten(frames)]


class DirectSink(Sink):
  """Hands episodes, with their facts and extras, to a buffer of relabel's."""

  def __init__(
    self, add: Callable[[Iterable[Episodes]], Any], spec: specs.Spec | None
  ) -> None:
    super().__init__(spec, None)
    self._add = add

  def add(self, chunks: Iterable[Episodes], *, write: bool = True) -> int:
    batch = list(chunks)
    self._add(batch)
    return sum(map(self._size, batch))

  def _write(self, flush: bool) -> None:
    """Nothing ever waits in the queues."""


def _holds_tensors(part: Any) -> bool:
  if isinstance(internals.ring(part), internals.PyRing):
    return False
  return isinstance(part, tf.Module | tf.Variable)
