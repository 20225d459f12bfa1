"""Strategies: which goals an episode is relabeled with, and over which steps.

`Final`, `Future`, `SameEpisode` and `AnyEpisode` are the final, future, episode
and random strategies of Andrychowicz et al. 2017, "Hindsight Experience
Replay".
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.goals import pool as pool_lib
from relabel.goals import reservoir


class Strategy(Protocol):
  """Chooses the copies to make.

  To serve at sample time, a strategy also has `draw(pool, step) -> Copies`. The
  pool then holds the episode of each window, and `step` [E] the window's first
  step. It returns at most one goal for each, with no `start` or `stop`.
  """

  def propose(self, pool: pool_lib.GoalPool, /) -> pool_lib.Copies:
    """Returns copies of the pool's episodes, using only its randomness."""


class Final:
  """One copy, for the goal that the episode reached in the end."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    counts = pool.count(pool.episodes)
    episode = counts.nonzero()[0]
    frame = pool.frame(episode, counts[episode] - 1)
    return pool_lib.Copies(episode, pool.achieved(episode, frame))

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    return self.propose(pool)


class Current:
  """For each step, a copy of it alone, whose goal is the state it starts in."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    episode, step = (
      ranges.owners(pool.num_steps),
      ranges.spans(0, pool.num_steps),
    )
    safe = pool.is_safe(episode, step)
    episode, step = episode[safe], step[safe]
    return pool_lib.Copies(
      episode, pool.achieved(episode, step), step, step + 1
    )

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    episode = pool.is_safe(pool.episodes, step).nonzero()[0]
    return pool_lib.Copies(episode, pool.achieved(episode, step[episode]))


class EveryState:
  """One copy for each frame, which ends there: about T * T / 2 frames."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    counts = pool.count(pool.episodes)
    return _up_to(pool, ranges.owners(counts), ranges.spans(0, counts))

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    return _draw_later(pool, step)


class _Random:
  """A strategy that draws a number of goals."""

  def __init__(self, num_goals: int = 4) -> None:
    self.num_goals = errors.whole_number('num_goals', num_goals)


class Visited(_Random):
  """Like `EveryState`, for `num_goals` distinct random frames."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    episode, k = pool.distinct(pool.count(pool.episodes), self.num_goals)
    return _up_to(pool, episode, k[np.lexsort((k, episode))])

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    return _draw_later(pool, step)


class SameEpisode(_Random):
  """Whole copies, for the goals of `num_goals` distinct random frames."""

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    episode, k = pool.distinct(pool.count(pool.episodes), self.num_goals)
    goal = pool.achieved(episode, pool.frame(episode, k))
    return pool_lib.Copies(episode, goal)

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    return _draw_later(pool, np.zeros_like(step))


class Future(_Random):
  """For each step, `num_goals` copies of it alone, with goals reached later.

  Args:
    num_goals: How many copies each step gets.
    gamma: If given, a goal lies k frames ahead with a chance in proportion to
      gamma ** k, or at the episode's end if that comes first. Otherwise all
      later frames are equally likely.
  """

  def __init__(self, num_goals: int = 4, *, gamma: float | None = None) -> None:
    super().__init__(num_goals)
    if gamma is not None:
      gamma = errors.number('gamma', gamma, 1e-9, 1 - 1e-9)
    self.gamma = gamma

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    episode = ranges.owners(pool.num_steps * self.num_goals)
    draw = ranges.spans(0, pool.num_steps * self.num_goals)
    step = draw // self.num_goals
    some, goal = _later(
      pool, episode, step, pool.uniform(episode, draw), self.gamma
    )
    return pool_lib.Copies(episode[some], goal, step[some], step[some] + 1)

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    return _draw_later(pool, step, self.gamma)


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

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    goal = pool.anywhere(len(step))
    return pool_lib.Copies(pool.episodes[: len(goal)], goal)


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

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    goals, own = self._find_own(pool.own_goal)
    sizes = len(goals) - (own < len(goals))
    episode = sizes.nonzero()[0]
    k = pool.integers(episode, 0, sizes[episode])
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


class Mixture:
  """Chooses one of several strategies for each episode, or for each window.

  Args:
    weights: The strategies, each with a weight in proportion to its chance.
  """

  def __init__(self, weights: Mapping[Strategy, float]) -> None:
    if not isinstance(weights, Mapping) or not any(weights.values()):
      raise errors.InputError(
        'Mixture takes strategies with their weights, not all 0, as in '
        '{Future(): 0.7, AnyEpisode(): 0.3}.'
      )
    for strategy, weight in weights.items():
      errors.instance('strategy', strategy, 'propose')
      errors.number('A weight', weight, 0, 1e30)
    self.weights = dict(weights)
    self._edges = np.cumsum(list(weights.values()), dtype=float)
    self._edges /= self._edges[-1]

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    def propose(index: int, strategy: Strategy) -> pool_lib.Copies:
      part, prefix = copy.copy(pool), f'{index}:'
      part.state = {
        name.removeprefix(prefix): value
        for name, value in pool.state.items()
        if name.startswith(prefix)
      }
      copies = strategy.propose(part)
      pool.state.update({prefix + name: x for name, x in part.state.items()})
      return copies

    return self._mix(pool, propose)

  def draw(self, pool: pool_lib.GoalPool, step: np.ndarray) -> pool_lib.Copies:
    return self._mix(pool, lambda _, strategy: strategy.draw(pool, step))

  def _mix(
    self, pool: pool_lib.GoalPool, ask: Callable[[int, Any], pool_lib.Copies]
  ) -> pool_lib.Copies:
    # Strategies number their draws from 0, and nested mixtures differ in depth.
    chance = pool.uniform(pool.episodes, -_depth(self))
    choice = self._edges.searchsorted(chance, side='right')
    parts = []
    for index, strategy in enumerate(self.weights):
      copies = pool_lib.checked(
        ask(index, strategy), pool, type(strategy).__name__
      )
      parts.append(
        nest.take(copies, (choice[copies.episode] == index).nonzero()[0])
      )
    return nest.concatenate(parts)


def check_draws(strategy: Strategy) -> None:
  """Raises unless a strategy can choose goals at sample time."""
  if not hasattr(strategy, 'draw'):
    raise errors.InputError(
      f'{type(strategy).__name__} only proposes stored copies. To use it at '
      'sample time, give it the method draw(pool, step).'
    )
  for part in strategy.weights if isinstance(strategy, Mixture) else ():
    check_draws(part)


def is_built_in(strategy: Strategy) -> bool:
  parts = strategy.weights if isinstance(strategy, Mixture) else ()
  return type(strategy).__module__ == __name__ and all(map(is_built_in, parts))


def _depth(strategy: Strategy) -> int:
  if not isinstance(strategy, Mixture):
    return 0
  return 1 + max(map(_depth, strategy.weights))


def _later(
  pool: pool_lib.GoalPool,
  episode: np.ndarray,
  step: np.ndarray,
  chance: np.ndarray,
  gamma: float | None,
) -> tuple[Any, np.ndarray]:
  """Returns an index of the steps that have a later candidate, and its goal."""
  counts = pool.count(episode, step)
  some: Any = slice(None) if counts.all() else counts > 0
  episode, step, counts = episode[some], step[some], counts[some]
  if gamma is None:
    k = chance[some] * counts
  else:
    k = np.minimum(np.log1p(-chance[some]) / np.log(gamma), counts - 1)
  return some, pool.achieved(episode, pool.frame(episode, k.astype(int), step))


def _draw_later(
  pool: pool_lib.GoalPool, step: np.ndarray, gamma: float | None = None
) -> pool_lib.Copies:
  episode = pool.episodes
  some, goal = _later(pool, episode, step, pool.uniform(episode, 0), gamma)
  return pool_lib.Copies(episode[some], goal)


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
