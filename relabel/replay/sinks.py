"""Sinks: one way to write episodes, whatever the kind of buffer.

A sink first accepts frames, in Python, and then writes them. The two steps are
apart because a graph must not write to a TensorFlow buffer from inside
`tf.numpy_function`, which can deadlock. There, Python only hands over arrays,
and the ops of `write_op` store them.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import episodic_replay_buffer as episodic

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.replay import internals, queues, specs, tf_data

EPISODIC = episodic.EpisodicReplayBuffer, episodic.StatefulEpisodicReplayBuffer
# Like `tf.numpy_function`, with the caller's lock held around the function.
Callback = Callable[[Callable[..., Any], list[Any], list[Any]], list[Any]]


class Sink:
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
    self._conform = spec.conform if spec else lambda frames: frames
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
    for chunk in filter(len, chunks):
      filler = chunk.boundaries[chunk.facts['filler']]
      frames = fragments.mark_filler(chunk.frames, filler)
      held.append((self._conform(frames), chunk.lengths))
      total += self._size(chunk)
      if write and total - released > limit:
        self.queues.push(held)
        self.write(flush=False)
        held, released = [], total
    errors.check_fit(total, limit, self.unit)
    self.queues.push(held)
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
    waiting = {row: self._conform(Frames(*x)) for row, x in waiting.items()}
    self.queues = queues.RowQueues(len(self.queues.sizes), waiting)
    self.cursor = cursor

  def close(self) -> None:
    """Releases what the sink holds. It may still be used afterwards."""

  def _size(self, episodes: Episodes) -> int:
    return episodes.num_frames

  def _write(self, flush: bool) -> None:
    """Writes, given that there is something to write."""
    raise NotImplementedError

  def _or_undo(
    self, fn: Callable[[], Any], written: Callable[[], bool] = bool
  ) -> Any:
    """Calls `fn`. If it stops with nothing `written`, all still waits."""
    before = self.queues.state, self.cursor
    try:
      return fn()
    except BaseException:
      if not written():
        self.queues.state, self.cursor = before
      raise


class RingSink(Sink):
  """Writes into a uniform buffer in bulk."""

  spec: specs.Spec

  def __init__(self, ring: internals.TFRing | internals.PyRing) -> None:
    super().__init__(ring.spec, ring.rows * ring.length, ring.rows)
    self._ring = ring
    self._warned = False
    self.in_graph = isinstance(ring, internals.TFRing)

  def _write(self, flush: bool) -> None:
    ring, cursor = self._ring, self._ring.cursor()
    if self.cursor < 0 and not ring.is_open(cursor):
      self.cursor = cursor  # There is nothing to mend.
    self.cursor = self._or_undo(
      lambda: ring.write(
        *self._plan(cursor, lambda: ring.newest(2), flush, True)
      ),
      lambda: ring.cursor() != cursor,
    )

  def write_op(self, callback: Callback, like: Frames) -> Any:
    def plan(cursor: np.ndarray, *tail: np.ndarray) -> list[Any]:
      def newest() -> Frames:
        return self.spec.pack([x.copy() for x in tail])

      leaves, advance = self._or_undo(
        lambda: self._plan(int(cursor), newest, False)
      )
      return [*leaves, np.int64(advance)]

    assert isinstance(self._ring, internals.TFRing)
    cursor, tail = self._ring.newest_op(2)
    types = [
      *tf_data.types(self.spec.empty, self._ring.rows, None),
      tf.TensorSpec([], tf.int64),
    ]
    *leaves, advance = tf_data.typed(callback, plan, [cursor, *tail], types)
    return self._ring.write_op(leaves, advance)

  def _plan(
    self,
    cursor: int,
    newest: Callable[[], Frames],
    flush: bool,
    one: bool = False,
  ) -> tuple[list[np.ndarray], int]:
    """Returns the next leaves to write, and how far they move the cursor."""
    rewind = 0 if cursor == self.cursor else self._follow(newest())
    block = self.queues.pop(flush, self.spec.empty, piecewise=one)
    advance = block.step_type.shape[1] - rewind
    self.cursor = cursor + advance
    return [x[:, -self._ring.length :] for x in nest.flatten(block)], advance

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
    ring = self._ring
    if ring and self.cursor < 0 and ring.is_open(ring.cursor()):
      errors.warn(
        'A row of the target buffer ends in the middle of an episode, which '
        "can't be closed through add_batch. Sample it with relabel.as_dataset, "
        'which never joins two episodes.'
      )
    before, done = self.queues.state, 0
    try:
      block = self._pop(flush)
      with _between_calls() as pressed:
        # Copies, since a `PyHashedReplayBuffer` keeps the arrays it is given.
        frames = (
          nest.map(lambda x, time=time: x[:, time].copy(), block)  # type: ignore[misc]
          for time in range(block.step_type.shape[1])
          if not pressed
        )
        calls = map(
          self._buffer.add_batch, map(frames_lib.as_trajectory, frames)
        )
        for done, _ in enumerate(calls, 1):  # noqa: B007
          pass
    except (KeyboardInterrupt, SystemExit):
      self.queues.rewind(before, done)
      raise
    if pressed:  # The program's own handler let it pass.
      self.queues.rewind(before, done)

  def write_op(self, callback: Callback, like: Frames) -> Any:
    like = self.spec.empty if self.spec else like
    types = tf_data.types(like, len(self.queues.sizes), None)
    leaves = tf_data.typed(
      callback, lambda: nest.flatten(self._pop(False, like)), [], types
    )

    def add(time: Any) -> list[Any]:
      frames = nest.pack(like, [leaf[:, time] for leaf in leaves])
      self._buffer.add_batch(frames_lib.as_trajectory(frames))
      return [time + 1]

    count = tf.shape(leaves[0])[1]
    loop = tf.while_loop(lambda t: t < count, add, [0], parallel_iterations=1)
    return loop[0]

  def _pop(self, flush: bool, like: Frames | None = None) -> Frames:
    self.cursor = 0  # From now on, a row may be open because we left it so.
    return self.queues.pop(flush, like)


class EpisodicSink(Sink):
  """Gives each episode a slot of an `EpisodicReplayBuffer`, and reads those.

  The buffer may be in its stateful wrapper. This uses their private members.
  """

  unit = 'episodes'
  in_graph = True
  spec: specs.Spec

  def __init__(self, buffer: Any) -> None:
    super().__init__(specs.Spec(buffer.data_spec), int(buffer.capacity))
    self._buffer = getattr(buffer, '_replay_buffer', buffer)
    # The id that each environment writes to, which only the wrapper knows.
    self._open_ids = getattr(buffer, '_episode_ids_var', None)
    lengths = tf.TensorSpec([None], tf.int64)
    self._types = [lengths, *tf_data.types(self.spec.empty, None)]
    self._add = tf.function(self._add_op, [self._types], autograph=False)

  def read(self, last_step: Any, boundary_terminates: bool) -> Episodes:
    """Does `read_episodes`."""
    buffer, empty = self._buffer, self.spec.empty
    ids, sizes = buffer._episodes_loc_to_id_map.numpy(), buffer._episode_lengths
    values = buffer._data_table.get_episode_values
    stored = {
      i: self.spec.pack(nest.to_numpy(tf.nest.flatten(values(i % len(ids)))))
      for i in sorted(ids[(ids >= 0) & (sizes.numpy() > 0)].tolist())
    }
    if last_step is None:
      open_ids = []
    elif self._open_ids is not None:
      open_ids = np.ravel(self._open_ids.numpy()).tolist()
    elif np.size(last_step.step_type) == 1:
      open_ids = [max(stored, default=-1)]
    else:
      raise errors.InputError(
        "An EpisodicReplayBuffer doesn't know which episode belongs to which "
        'row of last_step. Pass its StatefulEpisodicReplayBuffer.'
      )
    newest = [stored.pop(i, empty) for i in open_ids]
    parts = [
      fragments.split(
        nest.concatenate(rows),
        np.array([len(frames.step_type) for frames in rows]),
        last_step=step,
        boundary_terminates=boundary_terminates,
      )
      for rows, step in (([empty, *stored.values()], None), (newest, last_step))
      if rows
    ]
    return Episodes.concatenate(
      map(episodes_lib.from_split, parts)
    ).renumbered()

  def write_op(self, callback: Callback, like: Frames) -> Any:
    return self._add(tf_data.typed(callback, self._take, [], self._types))

  def _size(self, episodes: Episodes) -> int:
    return len(episodes)

  def _write(self, flush: bool) -> None:
    last = self._buffer._last_episode.handle
    newest = internals.read_int(last)
    self._or_undo(
      lambda: self._add(self._take()),
      lambda: internals.read_int(last) != newest,
    )

  def _take(self) -> list[np.ndarray]:
    """Empties the queue. Returns the episodes' lengths, and then the leaves."""
    frames = nest.map(lambda x: x[0], self.queues.pop(True, self.spec.empty))
    return [frames_lib.lengths_of(frames), *nest.flatten(frames)]

  def _add_op(self, episodes: list[Any]) -> Any:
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


@contextlib.contextmanager
def _between_calls() -> Iterator[list[Any]]:
  """Holds back one Ctrl-C, which would tear a frame inside `add_batch`."""
  pressed: list[Any] = []
  former = signal.getsignal(signal.SIGINT)
  if threading.current_thread() is not threading.main_thread() or not callable(
    former
  ):
    yield pressed
    return

  def hold(*arguments: Any) -> None:
    signal.signal(signal.SIGINT, former)
    pressed.extend(arguments)

  try:
    signal.signal(signal.SIGINT, hold)
    yield pressed
  finally:
    signal.signal(signal.SIGINT, former)
    if pressed:
      former(*pressed)


def _holds_tensors(part: Any) -> bool:
  if isinstance(internals.ring(part), internals.PyRing):
    return False
  return isinstance(part, tf.Module | tf.Variable)
