"""Chooses the sink for a buffer."""

from collections.abc import Iterable
from typing import Any

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.replay import hindsight_buffer, internals, reverb_target, sinks


class _HindsightSink(sinks.Sink):
  """Hands episodes straight over, with their facts and raw unsafe labels."""

  def __init__(self, state: hindsight_buffer.State) -> None:
    super().__init__(state.spec, None)
    self._state = state

  def add(self, chunks: Iterable[Episodes], *, write: bool = True) -> int:
    return self._state.add(chunks)

  def _write(self, flush: bool) -> None:
    """Nothing ever waits in the queues."""


def open_sink(buffer: Any) -> sinks.Sink:
  if state := hindsight_buffer.state_of(buffer):
    return _HindsightSink(state)
  if reverb_target.is_reverb_buffer(buffer):
    buffer = reverb_target.ReverbTarget(buffer)
  if isinstance(buffer, reverb_target.ReverbTarget):
    return reverb_target.ReverbSink(buffer)
  if slots := internals.episode_slots(buffer):
    return sinks.EpisodicSink(slots)
  ring = internals.ring(buffer)
  if ring and ring.plain:
    return sinks.RingSink(ring)
  if not callable(getattr(buffer, 'add_batch', None)):
    raise errors.InputError(
      f"Can't write into a {type(buffer).__name__}. Pass the replay buffer "
      'itself, or another object with add_batch.'
    )
  return sinks.AddBatchSink(buffer)
