"""A bounded, uniform sample of the goals that have been seen."""

import numpy as np

from relabel.episodes import ranges
from relabel.goals import pool as pool_lib


def add_and_draw(
  pool: pool_lib.GoalPool, capacity: int, num_goals: int
) -> pool_lib.Copies:
  """Lets each episode in turn add its goals to a reservoir, then draw from it.

  This is Algorithm R (Vitter 1985, "Random sampling with a reservoir") for all
  episodes at once. Each draw finds what its slot held just after its own
  episode was added, so the result is the same however episodes are batched.

  Args:
    pool: The episodes, whose `state` keeps the reservoir.
    capacity: The most goals that are kept.
    num_goals: How many each episode draws, with replacement.

  Returns:
    Copies of whole episodes.
  """
  counts = pool.count(pool.episodes)
  owner, k = ranges.owners(counts), ranges.spans(0, counts)
  arrivals = pool.achieved(owner, pool.frame(owner, k))
  seen = int(pool.state.get('seen', 0))
  kept = pool.state.get('goals', arrivals[:0])

  number = seen + np.arange(len(arrivals))
  lottery = pool.integers(owner, num_goals + k, number + 1)
  slot = np.where(number < capacity, number, lottery)
  # Writes to the reservoir, as keys that sort by slot and then by time.
  period = len(arrivals) + 1
  writes = (slot * period + np.arange(len(arrivals)))[slot < capacity]
  writes = np.sort(np.append(writes, -1))

  arrived = counts.cumsum()
  episode = pool.episodes[seen + arrived > 0].repeat(num_goals)
  draw = np.arange(len(episode)) % num_goals
  size = np.minimum(seen + arrived[episode], capacity)
  wanted = pool.integers(episode, draw, size)
  latest = writes[writes.searchsorted(wanted * period + arrived[episode]) - 1]
  new = latest // period == wanted
  goal = np.empty((len(episode), *kept.shape[1:]), kept.dtype)
  goal[new] = arrivals[latest[new] % period]
  goal[~new] = kept[wanted[~new]]

  needed = min(seen + len(arrivals), capacity)
  if len(kept) < needed:
    room = min(2 * needed, capacity) - len(kept)
    kept = np.concatenate([kept, np.zeros((room, *kept.shape[1:]), kept.dtype)])
  slot, arrival = np.divmod(writes[1:], period)
  final = np.diff(slot, append=capacity) != 0
  kept[slot[final]] = arrivals[arrival[final]]
  pool.state.update(seen=np.array(seen + len(arrivals)), goals=kept)
  return pool_lib.Copies(episode, goal)
