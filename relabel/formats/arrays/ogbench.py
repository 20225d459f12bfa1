"""OGBench's `.npz`, where `terminals` ends trajectories and terminates none.

In the published files it marks the row of each final observation. OGBench's
loader can add next observations or `valids`, and for a single task `rewards`
and `masks`. A mask is a discount: 0 at the goal, where the trajectory goes on.
"""

from collections.abc import Iterator

from relabel.episodes import errors
from relabel.formats import base, columns, conventions, names
from relabel.formats.arrays import autoreset, ends, rows

_NEEDED = ('observations', 'actions', 'terminals')
# D4RL has none of these.
_SIGNS = {'valids', 'qpos', 'qvel', 'button_states', 'oracle_reps'}


def _has_masks(table: columns.Table) -> bool:
  """Says whether `masks` and `rewards` both hold one number for each row."""
  if not table.keys() >= {'masks', 'rewards'}:
    return False
  count = table['rewards'].shape[:1]
  return table['masks'].shape in (count, (*count, 1))


def _detect(source: base.Input) -> bool:
  held = columns.roots(source.table)
  if not held.issuperset(_NEEDED) or 'terminals' in source.mapping:
    return False
  others = names.spellings('timeouts', 'done', 'terminals')
  if held.intersection(others) != {'terminals'}:
    return False
  if 'valids' in held or (
    'next_observations' in held and _has_masks(source.table)
  ):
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
  masks = table.pop('masks') if _has_masks(table) else None
  found = rows.fields(table, options)
  if masks is not None:
    columns.check_rows({'masks': masks}, (found['rewards'].rows,), 'rewards')
    found['extras']['masks'] = masks
  elif _SIGNS.isdisjoint(source.table):
    errors.warn(
      'With no rewards, it is read as OGBench data: terminals marks last rows, '
      f'and no episode terminates. With {errors.option("columns=")}, map '
      'terminals to timeouts to confirm that, or to terminals if it marks '
      'terminations.'
    )
  chunks = _read_rows(found, options)
  return chunks if masks is None else map(_apply_masks, chunks)


def _apply_masks(chunk: base.Chunk) -> base.Chunk:
  episodes = chunk.episodes
  episodes.discount[:] = ends.flags('masks', episodes.extras['masks'])
  episodes.discount[episodes.boundaries] = 1
  return chunk


def _read_rows(
  found: rows.Fields, options: base.Options
) -> Iterator[base.Chunk]:
  found['timeouts'] = found.pop('terminals')
  if options.previous_actions:  # Plain arrays with no rewards look the same.
    return rows.read(found, options, convention=conventions.LEADS_IN)
  if 'next_observations' in found:
    return rows.read(
      found, options, convention=conventions.LEAVES, resets=autoreset.Resets()
    )
  if 'valids' in found:  # The compact form, which marks the last step too.
    valids = ends.flags('valids', found.pop('valids').read_all())
    found['timeouts'] = columns.Column.of(~valids)
  return rows.read(found, options, convention=conventions.BOUNDARY_LAST)


FORMAT = base.Format(
  'ogbench',
  'an OGBench .npz',
  _detect,
  _read,
  names=(*names.WITH_MARKS, *sorted(_SIGNS), 'masks'),
  convention_is_open=True,
)
