"""OGBench's `.npz`: `terminals` marks the row of each final observation."""

from collections.abc import Iterator

from relabel.episodes import errors
from relabel.formats import base, columns, names
from relabel.formats.arrays import autoreset, ends, rows

_NEEDED = ('observations', 'actions', 'terminals')
_SIGNS = {'valids', 'qpos', 'qvel', 'button_states'}  # D4RL has none of these.


def _detect(source: base.Input) -> bool:
  held = columns.roots(source.table)
  if not held.issuperset(_NEEDED) or 'terminals' in source.mapping:
    return False
  others = names.spellings('timeouts', 'done', 'terminals')
  if held.intersection(others) != {'terminals'}:
    return False
  if 'valids' in held:
    return True
  if not held.isdisjoint((*names.spellings('rewards'), *names.MARKS)):
    return False
  # Its loader adds next observations, and makes terminals float32.
  return held.isdisjoint(names.spellings('next_observations')) or (
    held <= {*_NEEDED, *_SIGNS, 'next_observations'}
    and getattr(source.table.get('terminals'), 'dtype', None) == 'float32'
  )


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  table = names.usual(rows.table_of(source), names.STEPS)
  found = rows.fields(table, options)
  if _SIGNS.isdisjoint(source.table):
    errors.warn(
      'With no rewards, it is read as OGBench data: terminals marks last rows, '
      f'and no episode terminates. With {errors.option("columns=")}, map '
      'terminals to timeouts to confirm that, or to terminals if it marks '
      'terminations.'
    )
  found['timeouts'] = found.pop('terminals')  # Its episodes never terminate.
  if 'next_observations' in found:
    return rows.read(found, options, resets=autoreset.Resets())
  if 'valids' in found:  # The compact form, which marks the last step too.
    valids = ends.flags('valids', found.pop('valids').read_all())
    found['timeouts'] = columns.Column.of(~valids)
  return rows.read(found, options, has_boundaries=True)


FORMAT = base.Format(
  'ogbench',
  'an OGBench .npz',
  _detect,
  _read,
  names=(*names.WITH_MARKS, *sorted(_SIGNS)),
)
