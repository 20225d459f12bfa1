"""Priorities, as in Schaul et al. 2016, "Prioritized Experience Replay"."""

import math
import sys
from typing import Any

import numpy as np

from relabel.sampling import optional
from relabel.sampling import store as store_lib

# Keeps a step whose error was 0 from never being drawn again.
_FLOOR = 1e-6


class Priorities:
  """A mass for each position of a store, to be drawn from in proportion.

  In NumPy two wide levels beat a binary sum tree: a draw first picks a block by
  its total, and then a position in it. Totals are summed afresh after each
  change, so rounding errors never build up. Whatever an interrupt leaves
  undone, the next `follow` does.

  Attributes:
    mass: [at least capacity], priority ** exponent; 0 where no step begins.
    highest: The greatest mass so far, which new steps get.
  """

  def __init__(self, store: store_lib.Store, exponent: float) -> None:
    self._store, self.exponent, capacity = store, exponent, store.capacity
    self._width = max(16, 2 ** round(math.log2(capacity / 256) / 2))
    self._blocks = np.zeros((-(-capacity // self._width), self._width), 'f4')
    self._totals = np.zeros(len(self._blocks))
    self._least = np.full(len(self._blocks), np.inf, np.float32)
    self.mass = self._blocks.reshape(-1)
    self.highest = 1.0
    self._known = 0, 0  # The range of ids that the masses are right for.
    self._stale: Any = None  # The blocks whose totals may be wrong.

  def follow(self) -> None:
    """Zeroes the steps that the store has evicted, and starts its new ones."""
    store, (oldest, end) = self._store, self._known
    if self._stale is not None:
      self._summarize(self._stale)
      self._stale = None
    if oldest != store.oldest or end != store.end:
      self._fill(max(oldest, store.end - store.capacity), store.oldest, 0)
      self._fill(max(end, store.oldest), store.end, self.highest)
      self._known = store.oldest, store.end

  def trust(self, end: int) -> None:
    """Takes whatever is in `mass` for the stored ids below `end`, no others."""
    self._known, self._stale = (-sys.maxsize, end), np.arange(len(self._blocks))

  def update(self, position: np.ndarray, priority: np.ndarray) -> None:
    """Gives steps new priorities. Of repeated positions the last counts."""
    self.follow()
    is_step = self.mass[position] > 0
    position, priority = position[is_step], priority[is_step]
    if len(position):
      mass = np.maximum(priority, _FLOOR) ** self.exponent
      self.highest = max(self.highest, float(mass.max()))
      self._stale = position // self._width
      self.mass[position] = mass

  def draw(
    self, rng: np.random.Generator, count: int
  ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns positions, probabilities, and those over the least one."""
    self._store.require_steps()
    self.follow()
    position = self._pick(rng.random((2, count)))
    mass = self.mass[position]
    probabilities = (mass / self._totals.sum()).astype(np.float32)
    return position, probabilities, mass / self._least.min()

  def _fill(self, first: int, end: int, mass: float) -> None:
    """Gives the steps in a range of ids one mass, and other frames none."""
    for part in self._store.slices(first, end):
      self.mass[part] = (self._store.columns.steps_to_end[part] > 0) * mass
      width = self._width
      self._summarize(np.arange(part.start // width, -(-part.stop // width)))

  def _pick(self, uniform: np.ndarray) -> np.ndarray:
    """Returns positions [B] for uniform [2, B]: a block's, and one within."""
    if kernels := optional.kernels():
      return kernels.pick(self._blocks, self._totals, uniform)
    running = self._totals.cumsum()
    block = running.searchsorted(uniform[0] * running[-1], side='right')
    running = self._blocks.take(block, axis=0).cumsum(axis=1, dtype=np.float64)
    offset = (running > (uniform[1] * running[:, -1])[:, None]).argmax(axis=1)
    return block * self._width + offset

  def _summarize(self, block: np.ndarray) -> None:
    """Renews the total and the least positive mass of some blocks."""
    if kernels := optional.kernels():
      return kernels.summarize(self._blocks, block, self._totals, self._least)
    masses = self._blocks.take(block, axis=0).T.copy()  # Quicker to reduce.
    self._totals[block] = masses.sum(axis=0, dtype=np.float64)
    masses[masses == 0] = np.inf
    self._least[block] = masses.min(axis=0)
