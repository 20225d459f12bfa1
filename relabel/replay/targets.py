"""Chooses the sink for a buffer."""

from typing import Any

from relabel.episodes import errors
from relabel.multitask import hierarchy, task_buffer
from relabel.replay import hindsight_buffer, internals, reverb_target, sinks


def open_sink(buffer: Any) -> sinks.Sink:
  if state := hindsight_buffer.state_of(buffer):
    return sinks.DirectSink(state.add, state.spec)
  if isinstance(buffer, task_buffer.TaskBuffer | hierarchy.HierarchyBuffer):
    return sinks.DirectSink(buffer.add, None)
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
