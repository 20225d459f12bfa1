"""Sinks: one way to write episodes, whatever the kind of buffer."""

import operator
from typing import Any

import numpy as np

from relabel.episodes import errors, fragments, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.replay import internals, queues, specs


class RowSink:
  """Writes into rows that share a cursor, in bulk or else by `add_batch`.

  Attributes:
    capacity: The frames that the buffer holds, if that is known.
    queues: The frames that are accepted but not yet written.
    last_step: Closes the rows that another writer left open, if it is set.
  """

  def __init__(self, buffer: Any) -> None:
    self._buffer = buffer
    self._ring = ring = internals.ring(buffer)
    data_spec = getattr(buffer, 'data_spec', None)
    self._spec = None if data_spec is None else specs.Spec(data_spec)
    rows = ring.rows if ring else int(getattr(buffer, 'batch_size', None) or 1)
    self.capacity = ring.rows * ring.length if ring else None
    self.queues = queues.RowQueues(rows)
    self.last_step: Any = None
    self._cursor = -1  # Where our last write ended.

  def prepare(self, episodes: Episodes) -> Frames:
    """Checks episodes, and returns the frames to `push`. Changes nothing."""
    filler = episodes.boundaries[episodes.facts['filler']]
    frames = fragments.mark_filler(episodes.frames, filler)
    return self._spec.conform(frames) if self._spec else frames

  def write(self, flush: bool) -> None:
    """Writes what every row has in its queue; with `flush`, everything."""
    if not (max if flush else min)(self.queues.sizes):
      return
    ring, rewind = self._ring, 0
    if ring and ring.plain and ring.cursor() != self._cursor:
      rewind = self.queues.close_rows(ring.newest(2), self.last_step)
    block = self.queues.pop(flush)
    assert block is not None
    if ring and ring.plain:
      ring.write(block, rewind)
      self._cursor = ring.cursor()
      return
    for time in range(block.step_type.shape[1]):
      frames = nest.map(operator.itemgetter(np.s_[:, time]), block)
      self._buffer.add_batch(frames_lib.as_trajectory(frames))


def open_sink(buffer: Any) -> RowSink:
  if not callable(getattr(buffer, 'add_batch', None)):
    raise errors.InputError(
      f"Can't write into a {type(buffer).__name__}. Pass a replay buffer."
    )
  return RowSink(buffer)
