"""Columns `obs` and `acs`, in episodes that `done` or `episode_sizes` give."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import assembly, base, columns, rows, transitions

# For the names that `rows` uses, those that are taken for them.
_NAMES = {
  'observations': ('obs',),
  'actions': ('acs', 'act', 'action'),
  'next_observations': ('next_obs',),
  'rewards': ('reward', 'rews', 'rew'),
  'timeouts': ('done', 'dones'),
  'terminals': ('terminated',),
}


def with_usual_names(table: columns.Table) -> columns.Table:
  """Renames `obs` to `observations`, and so on."""
  roots = columns.roots(table)
  names = {}
  for usual, others in _NAMES.items():
    found = [name for name in (usual, *others) if name in roots]
    if len(found) > 1:
      raise errors.InputError(
        f'It has both {found[0]} and {found[1]}. Map one to another name with '
        'columns=.'
      )
    names.update(dict.fromkeys(found, usual))
  result = {}
  for name, column in table.items():
    root, slash, rest = name.partition('/')
    result[names.get(root, root) + slash + rest] = column
  return result


def read(table: columns.Table, options: base.Options) -> Iterator[base.Chunk]:
  """Yields the chunks of a table that has `obs`."""
  rows.require(dict.fromkeys(columns.roots(table)), ['obs'])
  table = with_usual_names(table)
  found = columns.nested(table)
  rows.require(found, ('observations', 'actions'))
  steps = columns.first(found['actions']).rows
  if 'episode_sizes' in table:
    sizes = _sizes(table.pop('episode_sizes').read_all(), steps)
    return iter([base.Chunk(_sized(table, sizes), 1.0)])
  if 'next_observations' in found:
    return transitions.read(table, options, ends='')
  is_marked = found.keys() & {'timeouts', 'terminals'}
  if not is_marked and columns.first(found['observations']).rows == steps + 1:
    return iter([base.Chunk(_sized(table, np.array([steps])), 1.0)])
  optional = ('rewards', 'terminals', 'timeouts')
  return rows.read(
    rows.fields(table, ('observations', 'actions'), optional), options
  )


def _sizes(sizes: np.ndarray, steps: int) -> np.ndarray:
  sizes = sizes.reshape(-1)
  if not (
    sizes.dtype.kind in 'iuf'
    and ((sizes >= 1) & (sizes <= steps)).all()
    and (sizes % 1 == 0).all()
    and sizes.astype(np.int64).sum() == steps
  ):
    raise errors.InputError(
      'episode_sizes must be whole numbers, 1 or more, that add up to the '
      f'{steps:,} rows of actions. Correct it.'
    )
  return sizes.astype(np.int64)


def _sized(table: columns.Table, sizes: np.ndarray) -> Episodes:
  """Reads a whole table. Other columns with a row an episode become facts."""
  total, count = int(sizes.sum()), len(sizes)
  known = {'observations', 'actions', 'rewards', 'terminals'}
  known.update(name for name, c in table.items() if c.shape[:1] == (count,))
  facts = {
    name: table[name].read_all()
    for name in sorted(known & table.keys() - _NAMES.keys())
  }
  found: Mapping[str, Any] = nest.map(
    columns.Column.read_all,
    columns.nested({k: v for k, v in table.items() if k not in facts}),
  )
  rest = {k: v for k, v in table.items() if k not in facts}
  extras = columns.spare(rest, known, (total,))
  arrays = nest.named(found)
  terminated = None
  if 'terminals' in found:
    terminated = assembly.numbers('terminals', found['terminals']) != 0
    if len(terminated) not in (total, count):
      raise errors.InputError(
        'terminals needs a row for each step, or for each episode. Correct it.'
      )
    if len(terminated) == total:
      terminated = terminated[sizes.cumsum() - 1]
  return assembly.from_steps(
    sizes,
    observation=found['observations'],
    action=found['actions'],
    reward=found.get('rewards'),
    terminated=terminated,
    extras=columns.nested({name: arrays[name] for name in extras}),
    facts={
      name: column[:, 0] if column.shape[1:] == (1,) else column
      for name, column in facts.items()
    },
  )


FORMAT = base.Format(
  'episodic',
  'an .npz with obs, acs and done',
  lambda source: 'obs' in columns.roots(source.table),
  lambda source, options: read(source.table, options),
)
