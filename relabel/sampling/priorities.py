"""Priorities, as in Schaul et al. 2016, "Prioritized Experience Replay"."""

import sys

import numpy as np

from relabel.sampling import store as store_lib

# Keeps a step whose error was 0 from never being drawn again.
_FLOOR = 1e-6


class Priorities:
  """A mass for each position of a store, to be drawn from in proportion.

  The caller holds the store's lock. Whatever an interrupt leaves undone, the
  next `follow` does.

  Attributes:
    mass: [at least capacity], priority ** exponent; 0 where no step begins.
    highest: The greatest mass so far, which new steps get.
  """

  def __init__(self, store: store_lib.Store, exponent: float) -> None:
    from relabel.sampling import sum_tree  # Loads Numba.

    self._loops, width = sum_tree, sum_tree.WIDTH
    self._store, self.exponent = store, exponent
    sizes = [store.capacity]
    while sizes[-1] > 1:
      sizes[-1] += -sizes[-1] % width
      sizes.append(sizes[-1] // width)
    self.mass = np.zeros(sizes[0], np.float32)
    sums = np.zeros(sum(sizes[1:]))
    least = np.full(len(sums), np.inf, np.float32)
    self._tree = self.mass, sums, least, np.cumsum([0, *sizes[1:-1]])
    self.highest = 1.0
    self._known = 0, 0  # The range of ids that the masses are right for.
    self._stale = False  # Whether all sums may be wrong.

  def follow(self) -> None:
    """Zeroes the steps that the store has evicted, and starts its new ones."""
    store, (oldest, end) = self._store, self._known
    if self._stale:
      self._renew(slice(0, len(self.mass)))
      self._stale = False
    if oldest != store.oldest or end != store.end:
      self._fill(max(oldest, store.end - store.capacity), store.oldest, 0)
      self._fill(max(end, store.oldest), store.end, self.highest)
      self._known = store.oldest, store.end

  def trust(self, end: int) -> None:
    """Takes whatever is in `mass` for the stored ids below `end`, no others."""
    self._known, self._stale = (-sys.maxsize, end), True

  def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
    """Sets the priorities of the stored steps among `ids`. The last counts."""
    self.follow()
    store = self._store
    highest = self._loops.update(
      *self._tree,
      *(store.oldest, store.end, store.capacity, self.exponent, _FLOOR),
      ids.astype(np.int64),
      priorities,
    )
    self.highest = max(self.highest, highest)

  def draw(
    self, key: int, exponent: float, windows: np.ndarray, chances: np.ndarray
  ) -> None:
    """Fills in the windows' first steps, their probabilities and weights."""
    self._store.require_steps()
    self.follow()
    self._loops.draw(key, *self._tree, exponent, windows[0], chances)

  def _fill(self, first: int, end: int, mass: float) -> None:
    """Gives the steps in a range of ids one mass, and other frames none."""
    for part in self._store.slices(first, end):
      self.mass[part] = (self._store.columns.steps_to_end[part] > 0) * mass
      self._renew(part)

  def _renew(self, part: slice) -> None:
    width = self._loops.WIDTH
    nodes = np.arange(part.start // width, -(-part.stop // width))
    self._loops.renew(*self._tree, nodes)
