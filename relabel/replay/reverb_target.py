"""Writes episodes into a Reverb table."""

from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.replay import queues, sinks, specs
from relabel.sampling import windows


class ReverbTarget:
  """A Reverb table as a target, with options. A bare buffer works too.

  Each step of an episode starts one item of the buffer's `sequence_length`,
  padded as `as_dataset` pads. With `sequence_length=None`, each episode is one
  item.

  Args:
    replay_buffer: A `ReverbReplayBuffer`, which names the server and the table.
    gamma: The agent's discount factor. Required if `sequence_length` is over 2.
    priority: The priority of new items.
  """

  def __init__(
    self,
    replay_buffer: Any,
    *,
    gamma: float | None = None,
    priority: float = 1.0,
  ) -> None:
    if not is_reverb_buffer(replay_buffer):
      raise errors.InputError(
        f'Expected a ReverbReplayBuffer, not a {type(replay_buffer).__name__}. '
        "Make one with the server's address and the table's name."
      )
    self.replay_buffer = replay_buffer
    self.gamma = windows.check_gamma(gamma)
    self.priority = errors.number('priority', priority, 0, np.inf)


def is_reverb_buffer(buffer: Any) -> bool:
  return hasattr(buffer, 'py_client') and hasattr(buffer, 'get_table_info')


def _check_signature(signature: Any, like: Frames, length: int | None) -> None:
  """Refuses a table that could not give back items of `length` such frames."""
  ours = {
    name: tf.TensorSpec((length, *leaf.shape[1:]), leaf.dtype)
    for name, leaf in nest.named(like).items()
  }
  theirs = nest.named(signature)
  if not hasattr(signature, 'next_step_type') and len(theirs) == len(ours):
    # Reverb goes by position, so a signature need not be a Trajectory.
    theirs = dict(zip(ours, theirs.values(), strict=True))
  for name, spec in ours.items():
    if name in theirs and spec.is_compatible_with(theirs[name]):
      theirs[name] = spec
  if problem := nest.differences(_type_names(ours), _type_names(theirs)):
    raise errors.InputError(
      f"The buffer's items don't match its table's signature: {problem} in the "
      'signature. Make the table with '
      "signature=tensor_spec.add_outer_dim(data_spec), for the buffer's "
      'data_spec.'
    )


def _type_names(leaves: dict[str, tf.TensorSpec]) -> dict[str, str]:
  return {name: f'{x.dtype.name} {x.shape}' for name, x in leaves.items()}


def _rows(column: np.ndarray) -> Any:
  """Keeps each string in an array: Reverb drops a bare one's trailing NULs."""
  if column.dtype != object:
    return column
  return [column[i, ...] for i in range(len(column))]


class ReverbSink(sinks.Sink):
  """Sends each batch, and waits until the server has it."""

  unit = 'items'
  spec: specs.Spec

  def __init__(self, target: ReverbTarget) -> None:
    buffer = target.replay_buffer
    super().__init__(specs.Spec(buffer.data_spec), int(buffer.capacity))
    self._client = buffer.py_client
    self._table, self._length = buffer._table_name, buffer._sequence_length
    if (signature := buffer.get_table_info().signature) is not None:
      _check_signature(signature, self.spec.empty, self._length)
    self._priority = target.priority
    self._writer: Any = None
    if self._length is not None:
      if self._length > 2 and target.gamma is None:
        raise errors.InputError(
          f"Items of {self._length} frames need the agent's gamma for their "
          'padding. Pass relabel.ReverbTarget(buffer, gamma=...).'
        )
      self._discount = windows.boundary_discount(self._length, target.gamma)

  def close(self) -> None:
    self._writer = None

  def _size(self, episodes: Episodes) -> int:
    steps = episodes.num_frames - len(episodes)
    return len(episodes) if self._length is None else steps

  def _write(self, flush: bool) -> None:
    # The frames stay queued until all are sent: twice is better than never.
    if (frames := self.queues.waiting().get(0)) is not None:
      lengths = frames_lib.lengths_of(frames)
      if self._length is None:
        self._send_episodes(frames, lengths)
      else:
        self._send_windows(frames, lengths, self._length)
    self.queues = queues.RowQueues(1)

  def _send_episodes(self, frames: Frames, lengths: np.ndarray) -> None:
    for start, length in zip(ranges.starts(lengths), lengths, strict=True):
      # An episode goes as a single step, whose shape a writer can't change.
      with self._client.trajectory_writer(num_keep_alive_refs=1) as writer:
        leaves = [x[start : start + length] for x in nest.flatten(frames)]
        writer.append(leaves)
        item = [column[-1] for column in writer.history]
        writer.create_item(self._table, self._priority, item)

  def _send_windows(
    self, frames: Frames, lengths: np.ndarray, size: int
  ) -> None:
    # An episode's last window holds all the padding that the others need.
    last = lengths.cumsum() - 1
    index = np.minimum(ranges.runs(last - 1, size), last.repeat(size))
    tails = nest.take(frames, index)
    without_actions = tails._replace(action=(), policy_info=())  # As stored.
    windows.pad(without_actions, np.ones_like(last), self._discount)
    first = [ranges.starts(lengths), last[-1] + 1 + size * np.arange(len(last))]
    sizes = [lengths - 2, np.full_like(last, size)]
    order = ranges.spans(np.ravel(first, 'F'), np.ravel(sizes, 'F'))
    frames = nest.take(nest.concatenate([frames, tails]), order)
    # One more column tells the writer that a window ends at this frame.
    ends = ranges.spans(0, lengths + size - 2) >= size - 1
    columns = [*nest.flatten(frames), ends.astype(np.int32)]
    # A writer that was stopped halfway has a history, and must not come back.
    writer, self._writer = self._writer, None
    writer = writer or self._window_writer(len(columns), size)
    for row in zip(*map(_rows, columns), strict=True):
      writer.append(row)
    writer.end_episode()
    self._writer = writer

  def _window_writer(self, columns: int, size: int) -> Any:
    from reverb import structured_writer

    structure = (None,) * columns
    step = structured_writer.create_reference_step(structure)
    config = structured_writer.create_config(
      pattern=[column[-size:] for column in step[:-1]],
      table=self._table,
      conditions=[structured_writer.Condition.data(structure)[-1] == 1],
      priority=structured_writer.constant_priority_fn(self._priority),
    )
    return self._client.structured_writer([config])
