"""Built-in strategies as data, from which compiled code draws goals.

A plan has a row for each strategy of a mixture. A draw gives the position of
the frame that achieved the goal, or -1 for no goal, or -2 - p for the desired
goal of the frame at position p.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

# The kinds of strategy.
FUTURE, SAME_EPISODE, FINAL, CURRENT, ANYWHERE, ANY_DESIRED = range(6)
# The columns of a plan: the share of the draws that go to this row or to an
# earlier one; its kind; the logarithm of `Future`'s gamma, or 0; and `Future`'s
# max_distance. For a goal from anywhere, DISTANCE is added to its position.
SHARE, KIND, DECAY, DISTANCE = range(4)


class Plan:
  """A table [strategies, 4]. Equal settings give the same object."""

  def __init__(self, table: np.ndarray) -> None:
    self.table = table
    self.has_desired = bool((table[:, KIND] == ANY_DESIRED).any())


@functools.lru_cache(64)
def of(kind: int, gamma: float | None = None, limit: int | None = None) -> Plan:
  """Returns the plan of one strategy, with `Future`'s settings if any."""
  distance = (limit or 1 << 40) if kind == FUTURE else 0
  return Plan(np.array([[1.0, kind, math.log(gamma or 1), distance]]))


@functools.lru_cache(64)
def mixed(parts: Sequence[Plan], weights: Sequence[float]) -> Plan:
  """Returns the plan that chooses one of several, by weight."""
  table = np.concatenate([part.table for part in parts])
  shares = np.concatenate(
    [
      weight * np.diff(part.table[:, SHARE], prepend=0)
      for part, weight in zip(parts, weights, strict=True)
    ]
  ).cumsum()
  table[:, SHARE] = shares / shares[-1]
  return Plan(table)


@functools.lru_cache(64)
def marking(plan: Plan, elsewhere: int) -> Plan:
  """Returns a plan that adds `elsewhere` to positions from anywhere."""
  table = plan.table.copy()
  table[table[:, KIND] == ANYWHERE, DISTANCE] = elsewhere
  return Plan(table)
