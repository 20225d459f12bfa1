"""Keeps the ids that a buffer hands out unique, even across a restore."""

import numpy as np


class Ids:
  """Translates between a store's ids and those that users see.

  A restore takes the store back to lower ids. So that a late update can't reach
  a newer step, users see the ids from `mark` on shifted past all that they have
  seen before.
  """

  def __init__(self) -> None:
    self._mark = self.shift = 0
    self._saved: set[tuple[int, ...]] = set()  # The counts of our snapshots.

  def saved(self, counts: np.ndarray) -> None:
    """Notes a snapshot of the store, by its counts."""
    self._saved.add(tuple(counts.tolist()))

  def restored(self, counts: np.ndarray, end: int) -> None:
    """Notes that a store, whose next id was `end`, takes a snapshot's ids."""
    ours = tuple(counts.tolist()) in self._saved
    mark, issued = int(counts[1] if ours else counts[0]), end + self.shift
    if self.shift:
      mark = min(mark, self._mark)
    self._mark, self.shift = mark, max(issued - mark, 0)
    self._saved = {
      each for each in self._saved if ours and each[1] <= counts[1]
    }

  def show(self, ids: np.ndarray) -> None:
    """Turns the store's ids into the user's, in place."""
    ids += self.shift * (ids >= self._mark)

  def read(self, ids: np.ndarray) -> np.ndarray:
    """Returns the store's ids for the user's; -1 for those that are gone."""
    if not self.shift:
      return ids
    ids = ids.astype(np.int64)
    later = np.where(ids >= self._mark + self.shift, ids - self.shift, -1)
    return np.where(ids < self._mark, ids, later)
