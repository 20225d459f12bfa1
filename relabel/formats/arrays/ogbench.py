"""OGBench's `.npz`: `terminals` marks the row of each final observation."""

from collections.abc import Iterator

from relabel.episodes import errors
from relabel.formats import base, columns, names
from relabel.formats.arrays import rows

_NEEDED = ('observations', 'actions', 'terminals')
_SIGNS = {'valids', 'qpos', 'qvel', 'button_states'}  # D4RL has none of these.


def _detect(source: base.Input) -> bool:
  held = columns.roots(source.table)
  others = names.spellings('rewards', 'timeouts', 'next_observations')
  return (
    held.issuperset(_NEEDED)
    and held.isdisjoint((*others, *names.ALIASES['terminals']))
    and 'terminals' not in source.mapping
  )


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  found = rows.fields(source.table, _NEEDED, ['valids'])
  if _SIGNS.isdisjoint(source.table):
    errors.warn(
      'With no rewards, it is read as OGBench data: terminals marks final '
      'observations, and no episode terminates. With \0[columns=], map '
      'terminals to timeouts to confirm that, or to terminals if it marks '
      'terminations.'
    )
  found['timeouts'] = found.pop('terminals')  # Its episodes never terminate.
  if 'valids' in found:  # The compact form, which marks the last step too.
    return rows.read(
      found, options, lambda b: ~rows.flags(b, 'valids'), has_boundaries=True
    )
  return rows.read(found, options, has_boundaries=True)


FORMAT = base.Format(
  'ogbench',
  'an OGBench .npz',
  _detect,
  _read,
  names=(*_NEEDED, *sorted(_SIGNS)),
)
