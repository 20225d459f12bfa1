"""An array that rows are appended to, in little more than its own memory."""

from typing import Any

import numpy as np


class Column:
  """Grows in place, which moves pages and copies nothing on most systems."""

  def __init__(self) -> None:
    self._array: Any = None
    self._size = 0
    self._is_own = False

  def append(self, rows: np.ndarray) -> None:
    start, self._size = self._size, self._size + len(rows)
    if self._array is None:  # If nothing follows, it needs no copy.
      self._array = rows
      return
    dtype = self._array.dtype
    if dtype.kind in 'SU':  # The new text may be longer.
      dtype = np.promote_types(dtype, rows.dtype)
    if not self._is_own or dtype != self._array.dtype:
      self._array, self._is_own = self._array.astype(dtype, 'C'), True
    if self._size > len(self._array):
      self._resize(self._size + self._size // 64)
    self._array[start : self._size] = rows

  def finish(self) -> np.ndarray:
    if self._is_own:
      self._resize(self._size)
    return self._array

  def _resize(self, size: int) -> None:
    self._array.resize((size, *self._array.shape[1:]), refcheck=False)
