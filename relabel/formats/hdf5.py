"""Opens the datasets of an HDF5 file as columns."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, support

SIGNATURE = b'\x89HDF\r\n\x1a\n'
# What h5py turns the library's errors into.
_DAMAGE = (KeyError, OSError, RuntimeError, TypeError, ValueError)


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
  try:
    yield
  except errors.InputError:
    raise
  except _DAMAGE as error:
    raise support.DamageError(place, str(error).strip('\'".')[:160]) from error


def open_table(source: base.Source) -> columns.Table:
  """Returns the renamed datasets, each to be read from its first row."""
  h5py = support.require('h5py', 'hdf5')
  limit = support.expansion_limit(os.path.getsize(source.path))
  table: columns.Table = {}
  with _reading('its index'):
    groups = [('', source.stack.enter_context(h5py.File(source.path, 'r')))]
    for prefix, group in groups:  # The list grows.
      for key in group:
        name = f'{prefix}{key}'
        support.check_names([name])
        support.check_limit(
          'arrays', len(groups) + len(table), support.MAX_COLUMNS
        )
        if isinstance(group.get(key, getlink=True), h5py.ExternalLink):
          raise _elsewhere(name)
        item = group[key]
        if isinstance(item, h5py.Group):
          groups.append((f'{name}/', item))
        elif isinstance(item, h5py.Dataset):
          table[name] = _column(name, item, limit)
  return source.renamed(table)


def _elsewhere(name: str) -> errors.InputError:
  return errors.InputError(
    f'{name} lies in another file, which is not opened. Copy it into this one.'
  )


def _column(name: str, dataset: Any, limit: int) -> columns.Column:
  if dataset.is_virtual or dataset.external:
    raise _elsewhere(name)
  shape, dtype = dataset.shape, dataset.dtype
  is_text = (dtype.metadata or {}).get('vlen') in (bytes, str)
  if not shape or not (is_text or dtype.kind in 'biufcS'):
    return columns.Column.of(np.array(None))
  support.check_row(name, shape[1:], dtype.itemsize)
  size = math.prod(shape) * dtype.itemsize
  support.check_limit(f'bytes in {name}', size, limit)
  dtype = np.dtype(dtype.newbyteorder('=').str)

  def fetch(start: int, stop: int) -> np.ndarray:
    with _reading(f'row {start:,} of {name}'):
      return dataset[start:stop].astype(dtype, copy=False)

  return columns.Column(shape, dtype, fetch)
