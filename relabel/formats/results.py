"""Files of named arrays that are no episodes, such as predictions and plans."""

import os
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from relabel.episodes import errors
from relabel.formats import atomic, support

_VERSION = 1


def check(path: str, overwrite: bool) -> None:
  """Raises unless `write` may write there."""
  if _ending(path) not in ('.npz', '.mat'):
    raise errors.InputError(f'End the name {path} in .npz or .mat.')
  if _ending(path) == '.mat':
    support.require('scipy.io', 'mat')
  atomic.check(path, overwrite)


def write(path: str, arrays: Mapping[str, np.ndarray], overwrite: bool) -> None:
  """Writes them with `result_version`, whole or not at all, and no pickle."""
  check(path, overwrite)
  contents: dict[str, Any] = {'result_version': _VERSION, **arrays}
  with atomic.replacing(path, overwrite) as draft, open(draft, 'wb') as file:
    if _ending(path) == '.npz':
      savez(file, contents)
    else:
      scipy_io = support.require('scipy.io', 'mat')
      scipy_io.savemat(file, contents, oned_as='column')


def savez(file: BinaryIO, contents: Mapping[str, Any]) -> None:
  """As `np.savez`, whose archive in NumPy 1 stays open after a failed write."""
  with zipfile.ZipFile(file, 'w') as archive:
    for name, value in contents.items():
      with archive.open(f'{name}.npy', 'w', force_zip64=True) as member:
        np.save(member, value, allow_pickle=False)


def _ending(path: str) -> str:
  return os.path.splitext(path)[1].lower()
