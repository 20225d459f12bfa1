"""Dictionaries of transitions, a row a step, in an `.npz` or a pickle."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, MID, Frames
from relabel.formats import base, columns, names
from relabel.formats.arrays import rows


def episode_ends(block: dict[str, Any]) -> np.ndarray:
  """[steps - 1], whether an episode ends there, by a mark or by a jump."""
  result = rows.marked(block)[:-1]
  for now, after in zip(
    nest.flatten(block['observations']),
    nest.flatten(block['next_observations']),
    strict=True,
  ):
    differs = now[1:] != after[:-1]
    if now.dtype.kind in 'fc':
      differs &= ~(np.isnan(now[1:]) & np.isnan(after[:-1]))
    result |= differs.any(axis=tuple(range(1, differs.ndim)))
  return result


def _episodes(block: dict[str, Any], first_id: int, is_last: bool) -> Episodes:
  """Adds a boundary frame, with its next observation, after each last step."""
  steps = len(columns.first(block['actions']))
  last = np.append(episode_ends(block), True)[:steps].nonzero()[0]
  lengths = np.diff(last, prepend=-1) + 1
  boundaries = lengths.cumsum() - 1
  index = ranges.spans(last - lengths + 2, lengths)
  index[boundaries] = last
  kinds = np.full(steps, MID, np.int32)
  frames = frames_lib.gather_episodes(
    Frames(
      step_type=kinds,
      observation=block['observations'],
      action=block['actions'],
      policy_info=(),
      next_step_type=kinds,
      reward=assembly.numbers('rewards', block.get('rewards', np.zeros(steps))),
      discount=(~rows.flags(block, 'terminals')).astype(np.float32),
    ),
    index,
    boundaries,
  )
  frames.step_type[ranges.starts(lengths)] = FIRST
  for column, after in zip(
    nest.flatten(frames.observation),
    nest.flatten(block['next_observations']),
    strict=True,
  ):
    if after.dtype.itemsize > column.dtype.itemsize:
      raise errors.InputError(
        'next_observations holds wider text than observations. Save both with '
        'the same dtype.'
      )
    column[boundaries] = after[last]
  jumps = ~rows.marked(block)[last[:-1] if is_last else last]
  facts: dict[str, Any] = {'id': np.arange(first_id, first_id + len(lengths))}
  if 'rewards' not in block:
    facts[assembly.UNSCORED] = np.ones(len(lengths), bool)
  return Episodes(
    frames,
    lengths,
    extras=nest.take(block['extras'], index),
    facts=facts,
    fragments=+collections.Counter(jump=int(jumps.sum())),
  )


def check_types(fields: rows.Fields) -> None:
  """Checks that next observations are of the same kind as observations."""
  if problem := nest.differences(
    nest.row_types({'next_observations': fields['next_observations']}),
    nest.row_types({'next_observations': fields['observations']}),
  ):
    raise errors.InputError(
      f'{problem} in observations. Save both with the same shapes and dtypes.'
    )


def read(
  table: columns.Table, options: base.Options, *, with_done: bool = False
) -> Iterator[base.Chunk]:
  """Yields the chunks of a table. It needs `terminals` unless `with_done`."""
  required = ['observations', 'actions', 'next_observations']
  optional = ['rewards', 'terminals', 'timeouts']
  if with_done:
    optional.append('done')
  else:
    required.append('terminals')
  fields = rows.fields(names.usual(table, names.STEPS), required, optional)
  check_types(fields)
  steps = columns.first(fields['actions'])
  count = 0
  for block, _ in columns.blocks(fields, options.chunk_bytes, episode_ends):
    episodes = _episodes(block, count, steps.position == steps.rows)
    yield base.Chunk(episodes, steps.position / max(steps.rows, 1))
    count += len(episodes)


FORMAT = base.Format(
  'transitions',
  'a dictionary of transitions',
  lambda source: (
    {'observations', 'next_observations'} <= columns.roots(source.table)
  ),
  lambda source, options: read(source.table, options),
  names=(*names.WITHOUT_DONE, 'infos'),
)
