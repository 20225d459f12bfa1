"""Diffusion Policy's zarr: `data/NAME` end to end, and `meta/episode_ends`."""

from collections.abc import Iterator

import numpy as np

from relabel.formats import base, columns, conventions, names, support
from relabel.formats.arrays import ends
from relabel.formats.containers import zarr_arrays
from relabel.formats.datasets import rlds_minari
from relabel.formats.robots import steps

_ENDS = 'meta/episode_ends'
_FIELDS = {name: key for key in steps.NAMES for name in names.spellings(key)}


def _naming(source: base.Input, data: columns.Table) -> dict[str, str]:
  """Without an array called `obs`, all with no other role are observations."""
  has_obs = 'observations' in map(_FIELDS.get, columns.roots(data))

  def usual(key: str) -> str | None:
    root, slash, rest = key.partition('/')
    if root in _FIELDS:
      return _FIELDS[root] + slash + rest
    return None if has_obs or names.is_mark(key) else f'observations/{key}'

  return steps.naming(source, data, usual)


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  table, attributes = zarr_arrays.open_table(source, _ENDS)
  if options.converting:
    rlds_minari.warn_of_metadata(dict.fromkeys(attributes), ())
  stops = table.pop(_ENDS).read_all()
  data = {k[5:]: v for k, v in table.items() if k.startswith('data/')}
  named = _naming(source, data)
  steps.warn_of_marks(source, named)
  fields = {name: data[key] for name, key in named.items()}
  rows = columns.first(columns.nested(fields)['actions']).rows
  columns.check_rows(fields, (rows,), 'the action')
  sizes = ends.from_stops(_ENDS, stops, rows)
  paid_only_last = True
  if 'rewards' in fields:  # One number a row, so all of them fit in memory.
    try:
      rewards = fields['rewards'].read_all()
    except support.DamageError:
      fields['rewards'].position = 0  # The rows before it can be salvaged.
    else:
      fields['rewards'] = columns.Column.of(rewards)
      paid_only_last = conventions.paid_only_last(rewards, sizes)
  others = {k: v for k, v in table.items() if not k.startswith('data/')}
  fit = columns.spare(others, set(), sizes.shape)
  facts = {name: column.read_all() for name, column in fit.items()}
  row_bytes = max(sum(column.row_bytes for column in fields.values()), 1)
  longest = int(sizes.max(initial=0)) * row_bytes
  support.check_limit('bytes in an episode', longest, support.MAX_WHOLE_BYTES)
  edges = np.append(0, sizes.cumsum())
  assembler = conventions.Assembler(survey=lambda: paid_only_last)
  start = count = 0
  while True:
    reach = edges[start] + options.chunk_bytes // row_bytes
    stop = max(int(edges.searchsorted(reach, 'right')) - 1, start + 1)
    part = sizes[start:stop]
    episodes = steps.build(
      {name: column.read(int(part.sum())) for name, column in fields.items()},
      part,
      {name: column[start:stop] for name, column in facts.items()},
      count,
      assembler,
    )
    start, count = stop, count + len(episodes)
    yield base.Chunk(episodes, start / max(len(sizes), 1))
    if start >= len(sizes):
      return


FORMAT = base.Format(
  'diffusion_policy',
  "Diffusion Policy's zarr",
  lambda source: zarr_arrays.find(source, _ENDS) is not None,
  _read,
  names=steps.NAMES,
)
