"""Columns `obs` and `acs`, in episodes that `done` or `episode_sizes` give."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import assembly, errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.formats import base, columns, conventions, names
from relabel.formats.arrays import autoreset, ends, rows

# What is renamed where episodes are given apart. Other marks stay extras.
APART = (*names.FIELDS, 'terminals')
NAMES = (*names.WITH_MARKS, 'dones', 'latent', 'info', 'infos')


def read(table: columns.Table, options: base.Options) -> Iterator[base.Chunk]:
  """Yields the chunks of a table that has `obs`."""
  rows.require(dict.fromkeys(columns.roots(table)), ['obs'])
  table = names.usual(table, APART)
  found = columns.nested(table)
  rows.require(found, ('observations', 'actions'))
  steps = columns.first(found['actions']).rows
  seen = columns.first(found['observations']).rows
  if 'episode_sizes' in table:
    if options.autoreset or options.episode_rows:
      errors.warn(names.ends_are_given())
    stated = table.pop('episode_sizes').read_all()
    sizes = ends.from_lengths('episode_sizes', stated, steps)
    return iter([base.Chunk(_sized(table, sizes, options), 1.0)])
  table = names.usual(table, names.ALIASES)
  if seen > steps and table.keys().isdisjoint(rows.FLAGS):
    marks = ends.find(table, steps, options.columns)
    is_last = np.any([np.zeros(steps), *marks.values()], axis=0)
    sizes = ends.from_ends('done', is_last) if steps else np.array([0])
    if seen == steps + len(sizes):
      rest = {k: v for k, v in table.items() if k not in marks}
      return iter([base.Chunk(_sized(rest, sizes, options), 1.0)])
  return rows.read(rows.fields(table, options), options)


def _sized(
  table: columns.Table, sizes: np.ndarray, options: base.Options
) -> Episodes:
  """Reads a whole table. Other columns with a row an episode become facts."""
  total, count = int(sizes.sum()), len(sizes)
  rest = {k: v for k, v in table.items() if k.split('/')[0] not in APART}
  facts = {
    name: rest.pop(name).read_all()
    for name in sorted(rest)
    if rest[name].shape[:1] == (count,)
  }
  kept = {k: v for k, v in table.items() if k.split('/')[0] in APART}
  kept.update(columns.spare(rest, set(), (total,)))
  return assemble(
    sizes,
    nest.map(columns.Column.read_all, columns.nested(kept)),
    {
      name: column[:, 0] if column.shape[1:] == (1,) else column
      for name, column in facts.items()
    },
    rows.convention_of(options),
    options.dataset,
  )


def assemble(
  sizes: np.ndarray,
  found: rows.Fields,
  facts: dict[str, np.ndarray],
  convention: conventions.Convention = conventions.LEAVES,
  dataset: base.Dataset | None = None,
) -> Episodes:
  """Builds episodes whose sizes are given, and checks all marks against them.

  Args:
    sizes: [E], the steps of each.
    found: Nests of arrays with the episodes end to end, by the names in
      `APART`. The others become extras.
    facts: Arrays [E, ...].
    convention: What a row means.
    dataset: `Options.dataset`.

  Returns:
    The episodes.
  """
  found = dict(found)
  terminated = None
  if 'terminals' in found:
    terminated = _last_marks('terminals', found.pop('terminals'), sizes)
  truncated = np.zeros(len(sizes), bool)
  for name in names.ENDS:
    if name in found:
      marks = _last_marks(name, found[name], sizes)
      truncated |= marks & (name in names.spellings('timeouts'))
  if 'next_observations' in found:
    rows.refuse_leading_in(convention)
  names.warn_of_marks(name for name in found if name not in names.ENDS)
  observation, steps = found['observations'], int(sizes.sum())
  if convention.leads_in:
    columns.check_rows({'observations': observation}, (steps,), 'actions')
  if 'next_observations' in found and len(columns.first(observation)) == steps:
    observation = _closed(found, sizes)
    del found['next_observations']
  del found['observations']
  return conventions.Assembler(convention, dataset=dataset).episodes(
    sizes,
    observation=observation,
    action=found.pop('actions'),
    reward=found.pop('rewards', None),
    terminated=terminated,
    truncated=truncated,
    extras=names.as_extras(found),
    facts=facts,
  )


def _last_marks(name: str, column: nest.Nest, sizes: np.ndarray) -> np.ndarray:
  """Returns [E], the mark of each last row, and refuses a mark before that."""
  marks = assembly.numbers(name, column) != 0
  for lengths in (sizes, sizes + 1, np.ones_like(sizes)):
    if len(marks) == lengths.sum():
      break
  else:
    raise errors.InputError(
      f'{name} needs a row for each step, or for each episode. Correct it.'
    )
  _refuse_inner_ends(f'{name} marks an end', marks, lengths)
  result = np.zeros(len(sizes), bool)
  result[lengths > 0] = marks[lengths.cumsum()[lengths > 0] - 1]
  return result


def _refuse_inner_ends(what: str, marks: np.ndarray, sizes: np.ndarray) -> None:
  stops = sizes.cumsum()
  inner = np.setdiff1d(marks.nonzero()[0], stops - 1)
  if len(inner):
    episode = stops.searchsorted(inner[0], 'right')
    raise errors.InputError(
      f'{what} at row {inner[0] - ranges.starts(sizes)[episode]} of episode '
      f'{episode}, which has {sizes[episode]:,} rows. Save whole episodes with '
      'no padding, or map that column to extras/NAME with '
      f'{errors.option("columns=")}. {rows.vector_advice()}'
    )


def _closed(found: rows.Fields, sizes: np.ndarray) -> nest.Nest:
  """Returns the observations, with the last next one after each episode."""
  steps = int(sizes.sum())
  pair = {name: found[name] for name in ('observations', 'next_observations')}
  block = {**pair, 'actions': found['actions']}
  columns.check_rows(block, (steps,), 'observations')
  rows.check_types(pair)
  jumps = autoreset.jumps(block)
  _refuse_inner_ends('next_obs is not the following obs', jumps, sizes)
  stops = sizes.cumsum()
  last = nest.take(found['next_observations'], np.maximum(stops - 1, 0))
  order = np.insert(np.arange(steps), stops, steps + np.arange(len(sizes)))
  return nest.take(nest.concatenate([found['observations'], last]), order)


FORMAT = base.Format(
  'episodic',
  'an .npz with obs, acs and done',
  lambda source: 'obs' in columns.roots(source.table),
  lambda source, options: read(rows.table_of(source), options),
  names=NAMES,
  finds_ends=True,
  convention_is_open=True,
  file_per_episode=True,
)
