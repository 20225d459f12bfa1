"""robomimic's HDF5 files: a group for each episode, as `data/demo_0`."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, support
from relabel.formats.containers import hdf5
from relabel.formats.datasets import rlds_minari
from relabel.formats.robots import steps

_FIELDS = {
  'obs': 'observations',
  'next_obs': 'next_observations',
  'actions': 'actions',
  'rewards': 'rewards',
}


def _detect(source: base.Input) -> bool:
  if not source.head.startswith(hdf5.SIGNATURE):
    return False
  with hdf5.reading('its index'):
    data = hdf5.subgroup(hdf5.open_file(source), 'data')
    return data is not None and any(map(_number, data))


def _number(name: Any) -> re.Match[str] | None:
  return re.fullmatch(r'demo_?(\d{1,18})', str(name))


def _chosen(source: base.Input, file: Any, split: str | None) -> list[str]:
  """Returns the names of the demonstrations to read, in order."""
  data = hdf5.subgroup(file, 'data')
  numbers = {name: int(m[1]) for name in data if (m := _number(name))}
  if others := [str(n) for n in data if n not in numbers and n != 'mask']:
    errors.warn(
      f'Left out {", ".join(others[:20])} under data: episodes are named '
      'demo_0, demo_1 and so on.'
    )
  demos = sorted(numbers, key=numbers.__getitem__)
  if split is None:
    return demos
  group = hdf5.subgroup(file, 'mask') or hdf5.subgroup(data, 'mask')
  masks = hdf5.group_table(source.path, group) if group else {}
  support.check_split(split, masks)
  hdf5.check_heaps(source.path)
  listed = set(np.ravel(masks[split].read_all()).astype('S').astype(str))
  if not (demos := [name for name in demos if name in listed]):
    raise errors.InputError(
      f'It has none of the episodes of the split {split}. Choose another.'
    )
  if len(demos) < len(listed):
    errors.warn(
      f'It has only {len(demos):,} of the {len(listed):,} episodes of the '
      f'split {split}.'
    )
  return demos


def _naming(source: base.Input, table: columns.Table) -> dict[str, str]:
  fields = dict(_FIELDS)
  if 'obs' not in columns.roots(table):  # A raw file has the simulator's state.
    fields['states'] = 'observations'

  def usual(key: str) -> str | None:
    root, slash, rest = key.partition('/')
    return fields[root] + slash + rest if root in fields else None

  return steps.naming(source, table, usual)


def _demos(
  source: base.Input, data: Any, demos: list[str]
) -> Iterator[tuple[steps.Arrays, dict[str, Any]]]:
  is_checked = False
  said: set[str] = set()
  for demo in demos:
    with hdf5.reading(demo):
      if (group := hdf5.subgroup(data, demo)) is None:
        raise ValueError('it is no group')
      table = hdf5.group_table(source.path, group)
      if not is_checked and hdf5.has_text(table):
        hdf5.check_heaps(source.path)
        is_checked = True
    named = _naming(source, table)
    if demo == demos[0]:
      steps.warn_of_marks(source, named, ['dones'])
    fields = {name: table[key] for name, key in named.items()}
    rows = columns.first(columns.nested(fields)['actions']).rows
    if not rows:
      raise errors.InputError(f'{demo} has no steps. Delete it from the file.')
    odd = {
      name
      for name, column in fields.items()
      if name.startswith('extras/') and column.shape[:1] != (rows,)
    }
    columns.warn_irregular([named[name] for name in sorted(odd - said)])
    said |= odd
    fields = {k: v for k, v in fields.items() if k not in odd}
    columns.check_rows({demo: fields}, (rows,), 'actions')
    size = rows * sum(column.row_bytes for column in fields.values())
    support.check_limit(f'bytes in {demo}', size, support.MAX_WHOLE_BYTES)
    arrays = {name: column.read_all() for name, column in fields.items()}
    yield arrays, {'demo': np.array([demo], object)}


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  with hdf5.reading('its index'):
    file = hdf5.open_file(source)
    demos = _chosen(source, file, options.split)
    data = hdf5.subgroup(file, 'data')
    if options.converting:
      first = hdf5.subgroup(data, demos[0])
      about = dict.fromkeys([*data.attrs, *getattr(first, 'attrs', ())])
      rlds_minari.warn_of_metadata(about, ('total', 'num_samples'))
  return steps.chunks(_demos(source, data, demos), len(demos), options)


FORMAT = base.Format(
  'robomimic',
  'a robomimic HDF5 file',
  _detect,
  _read,
  names=steps.NAMES,
  has_splits=True,
)
