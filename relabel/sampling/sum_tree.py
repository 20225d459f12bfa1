"""The compiled tree of sums from which `Priorities` draws.

Each node has 16 children, which fill a cache line or two. The leaves are the
float32 array `mass`. The levels above lie end to end in `sums` and `least`, and
`levels` holds where each begins, the root's last. A node is always summed
afresh from its children, so rounding errors never build up.
"""

import numpy as np

from relabel.episodes.compiled import address, inline, loop, prefetch, uniform

WIDTH = 16


@loop
def draw(
  key: int,
  mass: np.ndarray,
  sums: np.ndarray,
  least: np.ndarray,
  levels: np.ndarray,
  exponent: float,
  position: np.ndarray,
  chances: np.ndarray,
) -> None:
  """Fills `position` [B], and `chances` [2, B]: probabilities and weights."""
  count, root = len(position), levels[-1]
  for i in range(count):
    position[i] = 0
  for level in range(len(levels) - 1, -1, -1):
    for i in range(count):
      node = position[i]
      target = uniform(key, level * count + i) * sums[levels[level] + node]
      first = node * WIDTH
      if level:
        node = first + _child(sums, levels[level - 1] + first, target)
        below = address(sums[levels[level - 2] :]) + 8 * WIDTH * node
        prefetch(below if level > 1 else address(mass) + 4 * WIDTH * node)
      else:
        node = first + _child(mass, first, target)
      position[i] = node
  for i in range(count):
    found = mass[position[i]]
    chances[0, i] = found / sums[root]
    chances[1, i] = (least[root] / found) ** np.float32(exponent)


@inline
def _child(masses: np.ndarray, first: int, target: float) -> int:
  total, child = 0.0, 0
  for k in range(WIDTH):
    total += masses[np.uint64(first + k)]
    child += total <= target
  return child


@loop
def update(
  mass: np.ndarray,
  sums: np.ndarray,
  least: np.ndarray,
  levels: np.ndarray,
  oldest: int,
  end: int,
  capacity: int,
  exponent: float,
  floor: float,
  ids: np.ndarray,
  priorities: np.ndarray,
) -> float:
  """Sets the masses of the steps that are stored, and returns the greatest.

  It uses `ids` as its own memory.
  """
  count, highest, offset = 0, 0.0, oldest % capacity
  for i in range(len(ids)):
    at = ids[i] - oldest + offset
    at -= capacity * (at >= capacity)
    if oldest <= ids[i] < end and mass[at] > 0:
      mass[at] = np.float32(max(priorities[i], floor)) ** np.float32(exponent)
      highest = max(highest, mass[at])
      ids[count] = at // WIDTH
      count += 1
  renew(mass, sums, least, levels, ids[:count])
  return highest


@loop
def renew(
  mass: np.ndarray,
  sums: np.ndarray,
  least: np.ndarray,
  levels: np.ndarray,
  nodes: np.ndarray,
) -> None:
  """Sums some nodes of the lowest level afresh, and all that lie above them."""
  for node in nodes:
    total, low = 0.0, np.float32(np.inf)
    for k in range(WIDTH):
      found = mass[np.uint64(node * WIDTH + k)]
      total += found
      low = min(low, found if found > 0 else np.float32(np.inf))
    sums[node], least[node] = total, low
  for level in range(1, len(levels)):
    size = (levels[level] - levels[level - 1]) // WIDTH
    for i in range(min(size, len(nodes))):
      node = i if size <= len(nodes) else nodes[i] >> (4 * level)
      first = levels[level - 1] + node * WIDTH
      total, low = 0.0, np.float32(np.inf)
      for k in range(WIDTH):
        total += sums[np.uint64(first + k)]
        low = min(low, least[np.uint64(first + k)])
      sums[levels[level] + node], least[levels[level] + node] = total, low
