"""Dictionaries of transitions, a row a step, in an `.npz` or a pickle."""

from collections.abc import Iterator

from relabel.formats import base, columns, names
from relabel.formats.arrays import rows


def read(table: columns.Table, options: base.Options) -> Iterator[base.Chunk]:
  """Yields the chunks of a table, which must mark ends in some way."""
  table = names.usual(table, names.STEPS)
  found = rows.fields(table, options)
  rows.require_ends(table, found, options)
  return rows.read(found, options)


FORMAT = base.Format(
  'transitions',
  'a dictionary of transitions',
  lambda source: (
    {'observations', 'next_observations'} <= columns.roots(source.table)
  ),
  lambda source, options: read(rows.table_of(source), options),
  names=(*names.WITH_MARKS, 'valids', 'infos'),
  finds_ends=True,
  convention_is_open=True,
)
