"""Puts frame numbers in place of the images of an episode in an HDF5 file."""

import os

import numpy as np

from relabel.formats import cameras, columns, images
from relabel.formats.arrays import autoreset
from relabel.formats.containers import hdf5_images

_NOW, _NEXT = 'observations', 'next_observations'


def numbered(
  fields: columns.Table, path: str, catalog: cameras.Catalog
) -> columns.Table:
  """Returns an episode's fields, with frame numbers for each camera.

  Args:
    fields: The columns, by the names from `steps.naming`.
    path: The file that holds them.
    catalog: Where the cameras are entered.
  """

  def number(field: str, column: columns.Column) -> np.ndarray:
    reel = hdf5_images.Reel(
      os.path.abspath(path), column.place, column.is_decoded
    )
    rows = np.arange(column.rows)
    return catalog.add(field, reel, rows, column.shape[1:], column.dtype)

  found: dict[str, np.ndarray] = {}
  pairs = []
  for field, column in fields.items():
    root = field.split('/')[0]
    after = fields.get(f'next_{field}', column)
    if (
      root in (_NOW, 'extras')
      and column.place
      and after.place
      and (after.shape, after.dtype) == (column.shape, column.dtype)
      and images.height_axis(field, column.shape[1:], column.dtype) is not None
    ):
      found[field] = number(field, column)
      if after is not column:
        found[f'next_{field}'] = number(field, after)
        pairs.append(field)
  if pairs:
    follows = _follows(fields, pairs)
    for field in pairs:
      found[f'next_{field}'][:-1][follows] = found[field][1:][follows]
  return fields | {name: columns.Column.of(x) for name, x in found.items()}


def _follows(fields: columns.Table, pairs: list[str]) -> np.ndarray:
  """[rows - 1], whether a row's next images are the images of the next row.

  They are if the rest of the observation moves, and goes on exactly from where
  it arrived. Pixels are compared only where the rest stands still or is absent.

  Args:
    fields: The columns of an episode.
    pairs: The cameras that have next observations too.
  """
  rows = fields[pairs[0]].rows
  moves, jumps = np.zeros((2, max(rows - 1, 0)), bool)
  for field, column in fields.items():
    after = fields.get(f'next_{field}')
    if field in pairs or after is None or after.shape != column.shape:
      continue
    if after.dtype == column.dtype:
      now, then = _rows(column, 0, rows), _rows(after, 0, rows)
      jumps |= autoreset.jumps({_NOW: now, _NEXT: then})
      moves |= autoreset.jumps({_NOW: now, _NEXT: now})
  for row in np.flatnonzero(~moves & ~jumps).tolist():
    block = {
      _NOW: {name: _rows(fields[name], row, 2) for name in pairs},
      _NEXT: {name: _rows(fields[f'next_{name}'], row, 2) for name in pairs},
    }
    jumps[row] = autoreset.jumps(block)[0]
  return ~jumps


def _rows(column: columns.Column, start: int, count: int) -> np.ndarray:
  column.position = start
  try:
    return column.read(count)
  finally:
    column.position = 0
