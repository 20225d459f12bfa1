"""Batches that are drawn before they are asked for, to spread NumPy's cost."""

from collections.abc import Callable
from typing import Any

import numpy as np

# The most that is drawn at once. More would fall out of the caches.
_WINDOWS = 16384
_BYTES = 4 << 20


def most(count: int, window_bytes: int) -> int:
  """Returns how many batches of `count` windows fit; 0 if not even one does."""
  return min(_WINDOWS, _BYTES // window_bytes) // count


def split(
  pack: Callable[[Any], Any], leaves: list[np.ndarray], count: int
) -> list[Any]:
  """Packs each `count` rows of the leaves as a batch, without copying them."""
  if (batches := len(leaves[0]) // count) == 1:
    return [pack(leaves)]
  leaves = [x.reshape(batches, count, *x.shape[1:]) for x in leaves]
  return list(map(pack, zip(*leaves, strict=True)))


class Ahead:
  """Holds batches until the next change, and learns how many are worth drawing.

  Attributes:
    batches: Those to come, last first.
  """

  def __init__(self) -> None:
    self.batches: list[Any] = []
    # How many were served since the last change, and before it.
    self._served = self._served_before = 0

  def wanted(self, limit: int) -> int:
    """As many as were used between the last two changes, or ever more."""
    return min(abs(self._served_before - self._served), limit) or 1

  def pop(self) -> Any:
    self._served += 1
    return self.batches.pop()

  def discard(self) -> None:
    self.batches = []
    if self._served:
      self._served_before, self._served = self._served, 0
