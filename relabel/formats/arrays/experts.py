"""The `.npz` of Stable Baselines' experts, and of `imitation`'s rollouts."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import assembly, errors, nest
from relabel.formats import base, columns, names
from relabel.formats.arrays import ends, episodic, rows

_EXPERT = {'obs', 'actions', 'episode_starts', 'episode_returns'}
_ROLLOUTS = {'obs', 'acts', 'indices', 'terminal'}


def _read_expert(
  source: base.Input, options: base.Options
) -> Iterator[base.Chunk]:
  table = names.usual(rows.table_of(source), names.ALIASES)
  returns, starts = table['episode_returns'], table['episode_starts']
  count = len(ends.from_starts('episode_starts', starts.read_all()))
  starts.position = 0
  facts = {}
  # Only the starts may cut episodes, if a return is to stay with its own.
  if (
    returns.shape[:1] == (count,)
    and columns.roots(table).isdisjoint((*rows.FLAGS, 'next_observations'))
    and not options.episode_rows
  ):
    facts['episode_returns'] = table.pop('episode_returns').read_all()
  return rows.read(rows.fields(table, options), options, facts=facts)


def _read_rollouts(
  source: base.Input, options: base.Options
) -> Iterator[base.Chunk]:
  """`indices` cuts the steps, and each episode has one more observation."""
  if options.autoreset:
    errors.warn('It gives its episodes, so \0[autoreset] plays no part.')
  table = names.usual(source.table, names.FIELDS)
  cuts = table.pop('indices').read_all()
  terminal = ends.flags('terminal', table.pop('terminal').read_all())
  found = {k: v for k, v in columns.nested(table).items() if k in names.FIELDS}
  total = columns.first(found['actions']).rows
  sizes = ends.from_stops('indices', np.append(cuts, total), total)
  if len(terminal) != len(sizes):
    raise errors.InputError(
      f'terminal needs a value for each of the {len(sizes):,} episodes.'
    )
  seen = {'observations': found.pop('observations')}
  columns.check_rows(seen, (total + len(sizes),), 'acts with its ends')
  columns.check_rows(found, (total,), 'acts')
  rest = columns.nested(columns.spare(table, {*seen, *found}, (total,)))
  found['extras'] = names.as_extras(rest)
  is_limit = len(sizes) > 1 and terminal.all() and (sizes == sizes[0]).all()
  if is_limit and not options.episode_rows:
    errors.warn(
      f'Every episode is terminal after {sizes[0]:,} steps, which looks like a '
      'time limit. They are read as terminations, as stored.'
      f' To read them as truncations, pass \0[episode_rows={sizes[0]}].'
    )
  terminal &= sizes != options.episode_rows
  width = sum(column.row_bytes for column in nest.flatten([seen, found]))
  chunk = sizes.cumsum() * width // options.chunk_bytes
  first = 0
  for count in ends.from_indices('chunk', chunk):
    part = slice(first, first + count)
    steps = int(sizes[part].sum())
    block = _take(found, steps)
    episodes = assembly.from_steps(
      sizes[part],
      observation=_take(seen['observations'], steps + count),
      action=block['actions'],
      reward=block.get('rewards'),
      terminated=terminal[part],
      extras=block['extras'],
      first_id=first,
    )
    first += int(count)
    yield base.Chunk(episodes, first / len(sizes))


def _take(fields: nest.Nest, count: int) -> nest.Nest:
  return nest.map(lambda column: column.read(count), fields)


STABLE_BASELINES = base.Format(
  'stable_baselines',
  "a Stable Baselines expert's .npz",
  lambda source: (
    {'episode_starts', 'episode_returns'} <= source.table.keys()
    and columns.roots(source.table) >= _EXPERT
  ),
  _read_expert,
  names=(*episodic.NAMES, 'episode_returns'),
  finds_ends=True,
)
IMITATION = base.Format(
  'imitation',
  "imitation's rollouts",
  lambda source: (
    {'indices', 'terminal'} <= source.table.keys()
    and columns.roots(source.table) >= _ROLLOUTS
  ),
  _read_rollouts,
  names=(*names.spellings(*names.FIELDS), 'indices', 'terminal', 'infos'),
  finds_ends=True,
)
