"""Reads the rows of a batch from the columns of a `FixedStore`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relabel.episodes import nest, ranges
from relabel.sampling import rows as rows_lib


@functools.cache
def kernels() -> Any:
  """Returns the module `kernels`. Numba is loaded at the first call."""
  from relabel.offline import kernels

  return kernels


class Columns:
  """One field of all frames, such as the observation.

  Args:
    whole: Its columns. Each needs only `shape`, `dtype` and `column[index]`.
    parts: The same, as the nests in which they lie end to end.
  """

  def __init__(self, whole: nest.Nest, parts: Sequence[nest.Nest]) -> None:
    self._pack = nest.packer(whole)
    each = zip(*map(nest.flatten, parts), strict=True)
    self._leaves = list(map(_Column, nest.flatten(whole), each))

  def take(self, *indices: np.ndarray) -> list[Any]:
    """Returns new arrays with the rows at each int64 array of positions."""
    found = [leaf.take(indices) for leaf in self._leaves]
    return [self._pack([x[i] for x in found]) for i in range(len(indices))]


class _Column:
  """Copies plain bytes in compiled code, and asks any other column once."""

  def __init__(self, whole: Any, parts: Sequence[Any]) -> None:
    self._whole, self._parts = whole, parts  # The table points into the parts.
    self._shape, self._dtype, self._table = whole.shape[1:], whole.dtype, None
    self._size = math.prod(self._shape) * whole.dtype.itemsize
    if all(rows_lib.is_bytes(x) and x.dtype == whole.dtype for x in parts):
      starts = ranges.starts(np.array([len(x) for x in parts]))
      places = [(x.ctypes.data, x.strides[0]) for x in parts]
      self._table = np.column_stack([starts, places]).astype(np.int64)

  def take(self, indices: Sequence[np.ndarray]) -> list[np.ndarray]:
    if self._table is None:
      rows = nest.take_rows(self._whole, np.concatenate(indices, axis=None))
      pieces = np.split(rows, np.cumsum([x.size for x in indices[:-1]], 0, int))
      return [
        piece.reshape(index.shape + self._shape)
        for piece, index in zip(pieces, indices, strict=True)
      ]
    result: list[Any] = []
    take = kernels().take
    for index in indices:
      memory = np.empty(index.size * self._size, np.uint8)
      take(self._table, self._size, index.ravel(), memory)
      result.append(np.ndarray(index.shape + self._shape, self._dtype, memory))
    return result
