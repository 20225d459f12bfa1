"""OGBench's `.npz`: `terminals` marks the row of each final observation."""

from collections.abc import Iterator

from relabel.formats import base, columns, rows

_NEEDED = ('observations', 'actions', 'terminals')


def _detect(source: base.Source) -> bool:
  names = columns.roots(source.table)
  others = {'rewards', 'timeouts', 'next_observations'}
  return names.issuperset(_NEEDED) and not names & others


def _read(source: base.Source, options: base.Options) -> Iterator[base.Chunk]:
  found = rows.fields(source.table, _NEEDED, ['valids'])
  found['timeouts'] = found.pop('terminals')  # Its episodes never terminate.
  if 'valids' in found:  # The compact form, which marks the last step too.
    return rows.read(
      found, options, lambda b: ~rows.flags(b, 'valids'), has_boundaries=True
    )
  return rows.read(found, options, has_boundaries=True)


FORMAT = base.Format('ogbench', 'an OGBench .npz', _detect, _read)
