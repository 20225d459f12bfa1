"""Copies runs of bytes between packed rows, with Numba if it is there."""

import functools
import os
from typing import Any

import numpy as np


@functools.cache
def kernels() -> Any:
  """Returns the module `kernel`, or None without a Numba that works here."""
  if os.environ.get('RELABEL_NO_NUMBA'):
    return None
  try:
    from relabel.sampling import kernel
  except ImportError:
    return None
  return kernel


def move(
  target: np.ndarray,
  begin: int,
  source: np.ndarray,
  rows: np.ndarray,
  start: int,
  size: int,
) -> None:
  """Does `target[:, begin:][:, :size] = source[rows, start:][:, :size]`.

  Both arrays are contiguous uint8. Where `rows` is -1, nothing is copied.
  """
  if compiled := kernels():
    compiled.move(target, begin, source, rows, start, size)
  elif size == source.shape[1] == target.shape[1]:
    source.take(rows, axis=0, out=target, mode='clip')
  elif size:
    item, to = np.dtype((np.void, size)), (rows >= 0).nonzero()[0]
    found = source[:, start : start + size].view(item)[:, 0][rows[to]]
    target[:, begin : begin + size].view(item)[:, 0][to] = found
