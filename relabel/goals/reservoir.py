"""A bounded, uniform sample of the goals that have been seen."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from relabel.episodes import nest, ranges
from relabel.goals import pool as pool_lib
from relabel.goals import values


class _Seen(np.ndarray):
  """How many goals a reservoir has seen, and how to undo all later changes.

  The goals change in place, so an earlier state shares them with the current
  one. Each count points to the next, and never back: the log lasts only as long
  as someone keeps the earlier state.

  Attributes:
    later: The next count, if there is one.
    replaced: What the step to `later` overwrote, as arrays, slots and goals.
  """

  later: '_Seen | None' = None
  replaced: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]] = ()

  def rewind(self) -> None:
    """Gives the reservoir the goals that it had at this count."""
    counts = [self]
    while (later := counts[-1].later) is not None:
      counts.append(later)
    for count in reversed(counts):
      for array, slots, goals in count.replaced:
        array[slots] = goals
      count.replaced, count.later = (), None


def rewind(state: dict[str, Any]) -> None:
  """Undoes what its reservoirs took in since a shallow copy of a state."""
  for value in state.values():
    if hasattr(value, 'rewind'):
      value.rewind()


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
  rewind(pool.state)
  before: Any = pool.state.get('seen', 0)
  seen = int(before)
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
  slot, arrival = slot[final], arrival[final]
  after = np.array(seen + len(owner)).view(_Seen)
  replaced: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
  if has_log := hasattr(before, 'rewind'):
    before.replaced, before.later = replaced, after
  goals, parts = [], []
  for old, part in zip(values.parts(kept), values.parts(arrivals), strict=True):
    goal = np.empty((len(episode), *old.shape[1:]), old.dtype)
    goal[new], goal[~new] = part[latest[new] % period], old[wanted[~new]]
    if len(old) < needed:
      room = min(2 * needed, capacity) - len(old)
      old = np.concatenate([old, np.zeros((room, *old.shape[1:]), old.dtype)])
    elif has_log:
      replaced.append((old, slot, old[slot]))
    else:  # The state has just been read from a checkpoint.
      old = old.copy()
    old[slot] = part[arrival]
    goals.append(goal)
    parts.append(old)
  kept = nest.pack(arrivals, parts)
  pool.state.update(seen=after, goals=kept)
  return pool_lib.Copies(episode, pool._source.table(nest.pack(kept, goals)))
