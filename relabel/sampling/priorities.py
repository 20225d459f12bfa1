"""Priorities, as in Schaul et al. 2016, "Prioritized Experience Replay"."""

import math

import numpy as np

from relabel.sampling import optional

# Keeps a step whose error was 0 from never being drawn again.
_FLOOR = 1e-6


class Priorities:
  """A mass for each position, to be drawn from in proportion.

  In NumPy two wide levels beat a binary sum tree: a draw first picks a block by
  its total, and then a position in it. Totals are summed afresh after each
  change, so rounding errors never build up.

  Attributes:
    mass: [at least capacity], priority ** exponent; 0 where no step begins.
    highest: The greatest mass so far, which new steps get.
  """

  def __init__(self, capacity: int, exponent: float) -> None:
    self.exponent = exponent
    self._width = max(16, 2 ** round(math.log2(capacity / 256) / 2))
    self._blocks = np.zeros((-(-capacity // self._width), self._width), 'f4')
    self._totals = np.zeros(len(self._blocks))
    self._least = np.full(len(self._blocks), np.inf, np.float32)
    self.mass = self._blocks.reshape(-1)
    self.highest = 1.0
    kernels = optional.kernels()
    self._pick = kernels.pick if kernels else pick
    self._summarize = kernels.summarize if kernels else summarize

  def fill(self, start: int, mass: np.ndarray) -> None:
    """Sets the masses of consecutive positions."""
    self.mass[start : start + len(mass)] = mass
    stop = -(-(start + len(mass)) // self._width)
    self._refresh(np.arange(start // self._width, stop))

  def update(self, position: np.ndarray, priority: np.ndarray) -> None:
    """Gives steps new priorities. Of repeated positions the last counts."""
    is_step = self.mass[position] > 0
    position, priority = position[is_step], priority[is_step]
    if len(position):
      mass = np.maximum(priority, _FLOOR) ** self.exponent
      self.highest = max(self.highest, float(mass.max()))
      self.mass[position] = mass
      self._refresh(position // self._width)

  def draw(
    self, rng: np.random.Generator, count: int
  ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns positions, probabilities, and those over the least one."""
    position = self._pick(self._blocks, self._totals, rng.random((2, count)))
    mass = self.mass[position]
    probabilities = (mass / self._totals.sum()).astype(np.float32)
    return position, probabilities, mass / self._least.min()

  def refresh(self) -> None:
    """Takes note of whatever was written into `mass`."""
    self._refresh(np.arange(len(self._blocks)))

  def _refresh(self, block: np.ndarray) -> None:
    self._summarize(self._blocks, block, self._totals, self._least)


def pick(
  blocks: np.ndarray, totals: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
  """Returns positions [B] for uniform numbers [2, B]: a block's, and within."""
  running = totals.cumsum()
  block = running.searchsorted(uniform[0] * running[-1], side='right')
  running = blocks.take(block, axis=0).cumsum(axis=1, dtype=np.float64)
  offset = (running > (uniform[1] * running[:, -1])[:, None]).argmax(axis=1)
  return block * blocks.shape[1] + offset


def summarize(
  blocks: np.ndarray, block: np.ndarray, totals: np.ndarray, least: np.ndarray
) -> None:
  """Renews the total and the least positive mass of some blocks."""
  masses = blocks.take(block, axis=0).T.copy()  # Quicker to reduce.
  totals[block] = masses.sum(axis=0, dtype=np.float64)
  masses[masses == 0] = np.inf
  least[block] = masses.min(axis=0)
