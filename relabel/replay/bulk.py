"""Reads, writes and copies whole replay buffers."""

from collections.abc import Iterable, Iterator
from typing import Any

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.replay import internals, sinks
from relabel.transforms import run as run_lib
from relabel.transforms import runner as runner_lib
from relabel.transforms import summary as summary_lib


def read_episodes(
  replay_buffer: Any,
  *,
  last_step: Any = None,
  boundary_terminates: bool = False,
) -> Episodes:
  """Returns the episodes in a buffer, row by row and oldest first.

  Args:
    replay_buffer: A buffer of `Trajectory` frames. It is not changed.
    last_step: The `TimeStep` that the driver returned. It holds the observation
      after each row's last frame, which the buffer may still lack.
    boundary_terminates: As in `Episodes.from_trajectory`.
  """
  ring = internals.ring(replay_buffer)
  if ring is None:
    raise errors.InputError(
      f"Can't read episodes from a {type(replay_buffer).__name__}. Pass its "
      'frames to `Episodes.from_trajectory`.'
    )
  return Episodes.from_trajectory(
    ring.newest(ring.length),
    last_step=last_step,
    boundary_terminates=boundary_terminates,
  )


def add_episodes(
  replay_buffer: Any, episodes: Episodes | Iterable[Episodes]
) -> None:
  """Writes episodes, or the chunks of `stream`, into a buffer.

  A buffer with several rows is padded to an even length with boundary frames.
  Extras and facts are left out: a buffer has no place for them.
  """
  _write_once(sinks.open_sink(replay_buffer), episodes_lib.chunks_of(episodes))


def copy_replay_buffer(
  source: Any,
  target: Any,
  transform: run_lib.Transform | None = None,
  *,
  last_step: Any = None,
  seed: int | None = None,
) -> summary_lib.Summary:
  """Writes the episodes of one buffer into another, through a transform.

  Args:
    source: As for `read_episodes`. It is read once, before any write.
    target: As for `add_episodes`. It may be `source`.
    transform: `Hindsight` or any other; None makes a plain copy.
    last_step: As for `read_episodes`.
    seed: Fixes the random draws. Each call numbers its episodes from 0, so in a
      loop pass a new seed each time, or None.

  Returns:
    The counts of what was read and written.
  """
  runner = runner_lib.Runner(transform, seed)
  sink = sinks.open_sink(target)
  chunks = runner.feed(read_episodes(source, last_step=last_step))
  if source is target:
    sink.last_step = last_step
    chunks = _warn_of_originals(chunks)
  _write_once(sink, chunks)
  return runner.summary()


def write(sink: sinks.RowSink, chunks: Iterable[Episodes]) -> int:
  """Hands one batch to a sink, and returns its number of frames.

  Nothing is handed over until all of the batch has been made and checked. Only
  a batch larger than the buffer goes in parts, which bounds the memory used.
  """
  limit = sink.capacity or float('inf')
  held: list[tuple[Any, Any]] = []
  total = written = 0

  def release() -> None:
    for frames, lengths in held:
      sink.queues.push(frames, lengths)
      sink.write(flush=False)
    held.clear()

  for chunk in filter(len, chunks):
    held.append((sink.prepare(chunk), chunk.lengths))
    total += chunk.num_frames
    if total - written > limit:
      release()
      written = total
  release()
  if total > limit:
    errors.warn(
      f'{total:,} frames were written into a buffer that holds {limit:,}, so '
      'the first of them are gone. Use a larger buffer, or make fewer copies.'
    )
  return total


def _write_once(sink: sinks.RowSink, chunks: Iterable[Episodes]) -> None:
  total = write(sink, chunks)
  sink.write(flush=True)
  padding = sink.queues.padding
  if 10 * padding > total + padding:
    errors.warn(
      f'{padding:,} of the {total + padding:,} frames written are padding, '
      "which evens out the buffer's rows. Write more episodes at a time, or "
      'use a buffer with batch_size=1.'
    )


def _warn_of_originals(chunks: Iterator[Episodes]) -> Iterator[Episodes]:
  for chunk in chunks:
    if (chunk.facts['id'] == chunk.facts['source_id']).any():
      errors.warn(
        'Source and target are the same buffer, so its episodes are stored '
        'twice. To add only copies, pass keep_original=False to Hindsight.'
      )
      yield chunk
      break
    yield chunk
  yield from chunks
