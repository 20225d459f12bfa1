"""Strategies: which goals an episode is relabeled with, and over which steps.

`Final`, `Future`, `SameEpisode` and `AnyEpisode` are the final, future, episode
and random strategies of Andrychowicz et al. 2017, "Hindsight Experience
Replay".
"""

from typing import Any, Protocol

import numpy as np

from relabel.episodes import errors, ranges
from relabel.goals import pool as pool_lib
from relabel.goals import reservoir


class Strategy(Protocol):
  """Chooses the copies to make."""

  def propose(self, pool: pool_lib.GoalPool, /) -> pool_lib.Copies:
    """Returns copies of the pool's episodes, using only its randomness."""


class Final:
  """One copy, for the goal that the episode reached in the end."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    counts = pool.count(pool.episodes)
    episode = counts.nonzero()[0]
    frame = pool.frame(episode, counts[episode] - 1)
    return pool_lib.Copies(episode, pool.achieved(episode, frame))


class EveryState:
  """One copy for each frame, which ends there: about T * T / 2 frames."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    counts = pool.count(pool.episodes)
    return _up_to(pool, ranges.owners(counts), ranges.spans(0, counts))


class _Random:
  """A strategy that draws a number of goals."""

  def __init__(self, num_goals: int = 4) -> None:
    self.num_goals = errors.whole_number('num_goals', num_goals)


class Visited(_Random):
  """Like `EveryState`, for `num_goals` distinct random frames."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    episode, k = pool.distinct(pool.count(pool.episodes), self.num_goals)
    return _up_to(pool, episode, k[np.lexsort((k, episode))])


class SameEpisode(_Random):
  """Whole copies, for the goals of `num_goals` distinct random frames."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    episode, k = pool.distinct(pool.count(pool.episodes), self.num_goals)
    goal = pool.achieved(episode, pool.frame(episode, k))
    return pool_lib.Copies(episode, goal)


class Future(_Random):
  """For each step, `num_goals` copies of it alone, with goals reached later."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    episode = ranges.owners(pool.num_steps * self.num_goals)
    draw = ranges.spans(0, pool.num_steps * self.num_goals)
    step = draw // self.num_goals
    counts = pool.count(episode, step)
    if not counts.all():
      some = counts > 0
      episode, draw, step = episode[some], draw[some], step[some]
      counts = counts[some]
    frame = pool.frame(episode, pool.integers(episode, draw, counts), step)
    goal = pool.achieved(episode, frame)
    return pool_lib.Copies(episode, goal, start=step, stop=step + 1)


class AnyEpisode(_Random):
  """Whole copies, for goals reached in this episode or any before it.

  Args:
    num_goals: How many copies each episode gets.
    capacity: The size of the uniform sample of goals that is remembered.
  """

  def __init__(self, num_goals: int = 4, *, capacity: int = 10_000) -> None:
    super().__init__(num_goals)
    self.capacity = errors.whole_number('capacity', capacity)

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    return reservoir.add_and_draw(pool, self.capacity, self.num_goals)


class Preset(_Random):
  """Whole copies, for given goals in random order; never for the episode's own.

  Args:
    goals: [G, ...], one goal a row. Equal rows count as one.
    num_goals: How many of them each episode gets, at most.
  """

  def __init__(self, goals: Any, num_goals: int = 5) -> None:
    super().__init__(num_goals)
    try:
      self.goals = np.array(goals)
    except ValueError as error:
      raise errors.InputError(
        'The preset goals differ in length. Give rows of the same size.'
      ) from error
    if (
      not self.goals.ndim
      or not self.goals.size
      or self.goals.dtype.kind not in 'biuf'
      or not np.isfinite(self.goals).all()
    ):
      raise errors.InputError(
        'The preset goals must be an array of finite numbers, with one goal '
        f'a row and at least one row; got {self.goals!r:.200}.'
      )
    self._tables: dict[Any, tuple[np.ndarray, np.ndarray]] = {}

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    goals, own = self._find_own(pool.own_goal)
    sizes = len(goals) - (own < len(goals))
    episode, k = pool.distinct(sizes, self.num_goals)
    return pool_lib.Copies(episode, goals[k + (k >= own[episode])])

  def _find_own(self, own_goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the G distinct goals, and each own goal's row in them, or G."""
    kind = (own_goal.dtype, own_goal.shape[1:])
    if kind not in self._tables:
      goals = self.goals
      if goals.ndim == 1 and own_goal.ndim == 2:  # One goal, or one column.
        goals = goals[:, None] if own_goal.shape[1] == 1 else goals[None]
      goals = pool_lib.cast_goals(goals, own_goal)
      keys, first = np.unique(_keys(goals), return_index=True)
      self._tables[kind] = (goals[first], keys)
    goals, keys = self._tables[kind]
    own_keys = _keys(own_goal)
    row = np.minimum(keys.searchsorted(own_keys), len(keys) - 1)
    return goals, np.where(keys[row] == own_keys, row, len(keys))


def _keys(goals: np.ndarray) -> np.ndarray:
  """Returns one sortable item for each goal, equal where the goals are."""
  if goals.dtype.kind == 'f':
    goals = goals + goals.dtype.type(0)  # Minus zero becomes zero.
  width = int(np.prod(goals.shape[1:]))
  flat = np.ascontiguousarray(goals).reshape(len(goals), width)
  return flat.view((np.void, width * flat.itemsize))[:, 0]


def _up_to(
  pool: pool_lib.GoalPool, episode: np.ndarray, k: np.ndarray
) -> pool_lib.Copies:
  """Returns copies that end at their episode's k-th candidate, their goal."""
  frame = pool.frame(episode, k)
  return pool_lib.Copies(episode, pool.achieved(episode, frame), stop=frame)
