"""Isaac Lab's HDF5 files, which have robomimic's groups.

Its recorder stores `obs` and `actions` before a step, `states` after it, and
one row of `initial_state` after the reset. So `initial_state` followed by
`states` is the state of each frame.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relabel.formats import base, columns
from relabel.formats.containers import hdf5
from relabel.formats.robots import demos, robomimic


def _detect(source: base.Input) -> bool:
  if (data := robomimic.data_of(source)) is None:
    return False
  with hdf5.reading('its index'):
    names = itertools.islice(demos.numbered(data, 'demo'), 8)
    groups = (x for name in names if (x := hdf5.subgroup(data, name)))
    return any(hdf5.subgroup(group, 'initial_state') for group in groups)


def _joined(first: columns.Column, rest: columns.Column) -> columns.Column:
  """Returns the one row of `first`, followed by the rows of `rest`."""

  def fetch(start: int, stop: int) -> np.ndarray:
    first.position, rest.position = min(start, 1), max(start - 1, 0)
    head = first.read(min(stop, 1) - first.position).astype(rest.dtype)
    return np.concatenate([head, rest.read(stop - start - len(head))])

  return columns.Column((rest.rows + 1, *rest.shape[1:]), rest.dtype, fetch)


def _by_frame(
  table: columns.Table, mapping: Mapping[str, str]
) -> columns.Table:
  """Joins `initial_state` and `states`, or gives `next_states`."""
  as_next = tuple(
    f'{theirs}/'
    for ours, theirs in mapping.items()
    if ours.split('/')[0] == 'next_observations'
  )
  result = dict(table)
  for key, column in table.items():
    if key.split('/')[0] != 'states' or not column.shape:
      continue
    start = 'initial_state' + key.removeprefix('states')
    if f'{key}/'.startswith(as_next):  # It is that already, as it is stored.
      result.pop(start, None)
    elif start in table and table[start].shape == (1, *column.shape[1:]):
      result[key] = _joined(result.pop(start), column)
    else:
      result[f'next_{key}'] = result.pop(key)
  return result


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  file = demos.File(source)
  data, names = robomimic.chosen(file, options)
  task = file.language(data)

  def describe(name: str, group: Any) -> demos.Demo:
    table = _by_frame(file.table(name, group), source.mapping)
    return robomimic.describe(file, name, table, file.language(group) or task)

  return demos.read_groups(file, data, names, describe, options)


FORMAT = robomimic.FORMAT._replace(
  name='isaac_lab',
  description='an Isaac Lab HDF5 file',
  detect=_detect,
  read=_read,
)
