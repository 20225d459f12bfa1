"""d3rlpy's HDF5: flat before version 2, then with arrays for each episode."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.formats import base, columns, conventions, names, support
from relabel.formats.arrays import ends, rows
from relabel.formats.containers import hdf5


def _detect(source: base.Input) -> bool:
  if source.head.startswith(hdf5.SIGNATURE):
    with contextlib.suppress(support.DamageError):  # D4RL's reader reports it.
      file = hdf5.open_file(source)
      return hdf5.holds(file, 'discrete_action') or (
        hdf5.holds(file, 'num_episodes') and hdf5.holds(file, 'columns')
      )
  return False


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  file = hdf5.open_file(source)
  if hdf5.holds(file, 'num_episodes'):
    return _by_episode(source, file, options)
  table = names.usual(rows.table_of(source), names.STEPS)
  if 'version' not in table:
    errors.warn(
      'It has no version, so it may be from before d3rlpy 1.0. It is read as '
      "1.0: check that a row's reward is that of the row's action."
    )
  for name in ('version', 'discrete_action', 'create_mask', 'mask_size'):
    table.pop(name, None)
  found = rows.fields(table, options)
  if 'done' in found and 'terminals' in found:  # Only the former ends episodes.
    marks = [ends.flags(k, found[k].read_all()) for k in ('done', 'terminals')]
    columns.rewind(found)
    found['terminals'] = columns.Column.of(marks[0] & marks[1])
    found.setdefault('timeouts', columns.Column.of(marks[0] & ~marks[1]))
  return rows.read(
    found, options, convention=conventions.LEAVES, keeps_actions=True
  )


def _by_episode(
  source: base.Input, file: Any, options: base.Options
) -> Iterator[base.Chunk]:
  """Reads `observations_0`, or `observations_0_0` and so on, and the like."""
  if options.autoreset or options.episode_rows:
    errors.warn(names.ends_are_given())
  hdf5.limit_cache(file)
  limit = support.expansion_limit(os.path.getsize(source.path))

  def field(name: str) -> nest.Nest:
    if hdf5.holds(file, name) or not hdf5.holds(file, f'{name}_0'):
      return hdf5.read_whole(file, name, limit)
    parts = (f'{name}_{i}' for i in range(support.MAX_COLUMNS + 1))
    held = list(itertools.takewhile(lambda n: hdf5.holds(file, n), parts))
    support.check_names(held)
    return tuple(hdf5.read_whole(file, part, limit) for part in held)

  stated = hdf5.read_whole(file, 'num_episodes', limit).tolist()
  total = errors.whole_number('num_episodes', stated)
  keys = ('observations', 'actions', 'rewards')
  held: list[rows.Fields] = []
  terminated: list[bool] = []
  assembler = conventions.Assembler(conventions.LEAVES)
  count = size = 0
  types = damage = None
  for i in range(total):
    try:
      episode = {key: field(f'{key}_{i}') for key in keys}
      terminated.append(bool(np.any(field(f'terminated_{i}'))))
    except support.DamageError as error:
      damage = error
    else:
      steps = np.atleast_1d(columns.first(episode['actions'])).shape[:1]
      columns.check_rows(episode, steps, f'actions_{i}')
      types = types or nest.row_types(episode)
      if problem := nest.differences(nest.row_types(episode), types):
        raise errors.InputError(
          f'In episode {i}, {problem} in episode 0. Save all alike.'
        )
      held.append(episode)
      size += sum(leaf.nbytes for leaf in nest.flatten(episode))
    if held and (damage or size >= options.chunk_bytes or i + 1 == total):
      block = nest.concatenate(held)
      sizes = np.array([len(columns.first(one['actions'])) for one in held])
      episodes = assembler.episodes(
        sizes,
        observation=block['observations'],
        action=block['actions'],
        reward=block['rewards'],
        terminated=np.array(terminated),
        truncated=~np.array(terminated),
        first_id=count,
        keeps_actions=True,
      )
      yield base.Chunk(episodes, (i + 1) / total)
      held, terminated, size, count = [], [], 0, count + len(episodes)
    if damage:
      raise damage


FORMAT = base.Format(
  'd3rlpy',
  'a d3rlpy HDF5 file',
  _detect,
  _read,
  names=names.WITH_MARKS,
  finds_ends=True,
)
