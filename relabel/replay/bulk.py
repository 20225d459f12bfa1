"""Writes and copies whole replay buffers."""

from collections.abc import Iterable, Iterator
from typing import Any

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.multitask import hierarchy, task_buffer
from relabel.replay import (
  hindsight_buffer,
  internals,
  readers,
  reverb_target,
  sinks,
  tf_data,
)
from relabel.transforms import run as run_lib
from relabel.transforms import runner as runner_lib
from relabel.transforms import summary as summary_lib


def add_episodes(
  replay_buffer: Any, episodes: Episodes | Iterable[Episodes]
) -> None:
  """Writes episodes, or the chunks of `stream`, into a buffer.

  A buffer with several rows is padded to an even length with boundary frames.
  A buffer of TF-Agents has no place for extras and facts, and leaves them out.
  """
  tf_data.require_eager('add_episodes')
  _write_once(open_sink(replay_buffer), episodes_lib.chunks_of(episodes))


def copy_replay_buffer(
  source: Any,
  target: Any,
  transform: run_lib.Transform | None = None,
  *,
  last_step: Any = None,
  boundary_terminates: bool = False,
  seed: int | None = None,
) -> summary_lib.Summary:
  """Writes the episodes of one buffer into another, through a transform.

  Args:
    source: As for `read_episodes`. It is read once, before any write.
    target: As for `add_episodes`. It may be `source`.
    transform: `Hindsight` or any other; None makes a plain copy.
    last_step: As for `read_episodes`.
    boundary_terminates: The same.
    seed: Fixes the random draws. Each call numbers its episodes from 0, so in a
      loop pass a new seed each time, or None.

  Returns:
    The counts of what was read and written.
  """
  tf_data.require_eager('copy_replay_buffer')
  runner = runner_lib.Runner(transform, seed)
  sink = open_sink(target)
  chunks = runner.feed(
    readers.read_episodes(
      source, last_step=last_step, boundary_terminates=boundary_terminates
    )
  )
  if source is target:
    sink.last_step = last_step
    chunks = _warn_of_originals(chunks)
  _write_once(sink, chunks)
  return runner.summary()


def open_sink(buffer: Any) -> sinks.Sink:
  """Chooses the sink for a buffer."""
  if state := hindsight_buffer.state_of(buffer):
    return sinks.DirectSink(state.add, state.spec)
  if isinstance(buffer, task_buffer.TaskBuffer | hierarchy.HierarchyBuffer):
    return sinks.DirectSink(buffer.add, None)
  if reverb_target.is_reverb_buffer(buffer):
    buffer = reverb_target.ReverbTarget(buffer)
  if isinstance(buffer, reverb_target.ReverbTarget):
    return reverb_target.ReverbSink(buffer)
  if isinstance(buffer, sinks.EPISODIC):
    return sinks.EpisodicSink(buffer)
  ring = internals.ring(buffer)
  if ring and ring.plain:
    return sinks.RingSink(ring)
  if not callable(getattr(buffer, 'add_batch', None)):
    raise errors.InputError(
      f"Can't write into a {type(buffer).__name__}. Pass the replay buffer "
      'itself, or another object with add_batch.'
    )
  return sinks.AddBatchSink(buffer)


def _write_once(sink: sinks.Sink, chunks: Iterable[Episodes]) -> None:
  total = sink.add(chunks)
  sink.write(flush=True)
  sink.close()
  padding = sink.queues.state.padding
  if 10 * padding > total + padding:
    errors.warn(
      f'{padding:,} of the {total + padding:,} frames written are padding, '
      "which evens out the buffer's rows. Write more episodes at a time, or "
      "use one RelabelObserver's add() for repeated writes."
    )


def _warn_of_originals(chunks: Iterator[Episodes]) -> Iterator[Episodes]:
  warned = False
  for chunk in chunks:
    if not warned and (chunk.facts['id'] == chunk.facts['source_id']).any():
      warned = True
      errors.warn(
        'Source and target are the same buffer, so its episodes are stored '
        'twice. To add only copies, pass keep_original=False to Hindsight.'
      )
    yield chunk
