"""Dictionaries of transitions, a row a step, in an `.npz` or a pickle."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors, nest
from relabel.episodes.episodes import Episodes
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
  final = nest.take(block['next_observations'], last)
  for now, after in zip(
    nest.flatten(block['observations']), nest.flatten(final), strict=True
  ):
    if after.dtype.itemsize > now.dtype.itemsize:
      raise errors.InputError(
        'next_observations holds wider text than observations. Save both with '
        'the same dtype.'
      )
  reward = block.get('rewards')
  episodes = assembly.from_steps(
    np.diff(last, prepend=-1),
    observation=block['observations'],
    final_observation=final,
    action=block['actions'],
    reward=None if reward is None else assembly.numbers('rewards', reward),
    discount=~rows.flags(block, 'terminals'),
    extras=block['extras'],
    first_id=first_id,
  )
  jumps = ~rows.marked(block)[last[:-1] if is_last else last]
  episodes.fragments += collections.Counter(jump=int(jumps.sum()))
  return episodes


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
