"""Reads, writes and copies whole replay buffers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, nest
from relabel.episodes.episodes import Episodes
from relabel.replay import hindsight_buffer, internals, sinks, targets, tf_data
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
    replay_buffer: A uniform, episodic or hindsight buffer. It is not changed.
    last_step: The `TimeStep` that the driver returned. It holds the observation
      after each row's last frame, which the buffer may still lack.
    boundary_terminates: As in `Episodes.from_trajectory`.
  """
  tf_data.require_eager('read_episodes')
  if state := hindsight_buffer.state_of(replay_buffer):
    return state.core.episodes()
  if slots := internals.episode_slots(replay_buffer):
    return _read_slots(slots, last_step, boundary_terminates)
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
  tf_data.require_eager('add_episodes')
  _write_once(
    targets.open_sink(replay_buffer), episodes_lib.chunks_of(episodes)
  )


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
  sink = targets.open_sink(target)
  chunks = runner.feed(
    read_episodes(
      source, last_step=last_step, boundary_terminates=boundary_terminates
    )
  )
  if source is target:
    sink.last_step = last_step
    chunks = _warn_of_originals(chunks)
  _write_once(sink, chunks)
  return runner.summary()


def _read_slots(
  slots: internals.EpisodeSlots, last_step: Any, boundary_terminates: bool
) -> Episodes:
  stored = slots.read()
  open_ids = [] if last_step is None else slots.open_ids()
  if open_ids is None:
    if np.size(last_step.step_type) != 1:
      raise errors.InputError(
        "An EpisodicReplayBuffer doesn't know which episode belongs to which "
        'row of last_step. Pass its StatefulEpisodicReplayBuffer.'
      )
    open_ids = [max(stored, default=-1)]
  empty = slots.spec.empty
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
  return Episodes.concatenate(map(episodes_lib.from_split, parts)).renumbered()


def _write_once(sink: sinks.Sink, chunks: Iterable[Episodes]) -> None:
  total = sink.add(chunks)
  sink.write(flush=True)
  sink.close()
  padding = sink.queues.padding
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
