"""A bounded, uniform sample of the goals that have been seen."""

import numpy as np

from relabel.episodes import nest, ranges
from relabel.goals import pool as pool_lib
from relabel.goals import values

# A larger reservoir changes in place, so it keeps the goals of a failed batch.
_COPIED_BYTES = 1 << 20


def add_and_draw(
  pool: pool_lib.GoalPool, capacity: int, num_goals: int, desired: bool = False
) -> pool_lib.Copies:
  """Lets each episode in turn add its goals to a reservoir, then draw from it.

  This is Algorithm R (Vitter 1985, "Random sampling with a reservoir") for all
  episodes at once. Each draw finds what its slot held just after its own
  episode was added, so the result is the same however episodes are batched.

  Args:
    pool: The episodes, whose `state` keeps the reservoir.
    capacity: The most goals that are kept.
    num_goals: How many each episode draws, with replacement.
    desired: Whether an episode adds its own goal, not those that it achieved.

  Returns:
    Copies of whole episodes.
  """
  counts = np.ones_like(pool.episodes) if desired else pool.count(pool.episodes)
  owner, k = ranges.owners(counts), ranges.spans(0, counts)
  arrivals = (
    pool.own_goal if desired else pool.achieved(owner, pool.frame(owner, k))
  )
  seen = int(pool.state.get('seen', 0))
  kept = pool.state.get('goals', nest.take(arrivals, owner[:0]))

  number = seen + np.arange(len(owner))
  lottery = pool.integers(owner, num_goals + k, number + 1)
  slot = np.where(number < capacity, number, lottery)
  # Writes to the reservoir, as keys that sort by slot and then by time.
  period = len(owner) + 1
  writes = (slot * period + np.arange(len(owner)))[slot < capacity]
  writes = np.sort(np.append(writes, -1))

  arrived = counts.cumsum()
  episode = pool.episodes[seen + arrived > 0].repeat(num_goals)
  draw = np.arange(len(episode)) % num_goals
  size = np.minimum(seen + arrived[episode], capacity)
  wanted = pool.integers(episode, draw, size)
  latest = writes[writes.searchsorted(wanted * period + arrived[episode]) - 1]
  new = latest // period == wanted
  slot, arrival = np.divmod(writes[1:], period)
  final = np.diff(slot, append=capacity) != 0
  needed = min(seen + len(owner), capacity)
  small = sum(old.nbytes for old in values.parts(kept)) <= _COPIED_BYTES
  goals, parts = [], []
  for old, part in zip(values.parts(kept), values.parts(arrivals), strict=True):
    goal = np.empty((len(episode), *old.shape[1:]), old.dtype)
    goal[new], goal[~new] = part[latest[new] % period], old[wanted[~new]]
    if len(old) < needed:
      room = min(2 * needed, capacity) - len(old)
      old = np.concatenate([old, np.zeros((room, *old.shape[1:]), old.dtype)])
    elif small:
      old = old.copy()
    old[slot[final]] = part[arrival[final]]
    goals.append(goal)
    parts.append(old)
  kept = nest.pack(arrivals, parts)
  pool.state.update(seen=np.array(seen + len(owner)), goals=kept)
  return pool_lib.Copies(episode, pool._source.table(nest.pack(kept, goals)))
