"""Strategies: which goals an episode is relabeled with, and over which steps.

`Final`, `Future`, `SameEpisode` and `AnyEpisode` are the final, future, episode
and random strategies of Andrychowicz et al. 2017, "Hindsight Experience
Replay". Each says where its goals are, and gathers none.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.goals import plans, reservoir, values
from relabel.goals import pool as pool_lib
from relabel.goals.pool import Copies, GoalPool, Placing
from relabel.goals.source import Places

# Merely listing more copies at once would take tens of gigabytes.
_MOST_COPIES = 200_000_000


class Strategy(Protocol):
  """Chooses the copies to make.

  To serve at sample time, a strategy also has `draw(pool, step) -> Copies`. The
  pool then holds the episode of each window, and `step` [E] the window's first
  step. It returns at most one goal for each, with no `start` or `stop`.
  """

  def propose(self, pool: GoalPool, /) -> Copies:
    """Returns copies of the pool's episodes, using only its randomness."""


class Final(Placing):
  """One copy, for the goal that the episode reached in the end."""

  def _propose(self, pool: GoalPool) -> Copies:
    counts = pool.count(pool.episodes)
    episode = counts.nonzero()[0]
    frame = pool.frame(episode, counts[episode] - 1)
    return Copies(episode, pool.at(episode, frame))

  def _draw(self, pool: GoalPool, step: np.ndarray) -> Copies:
    return pool_lib.ask(self.propose, pool, single=True)

  def _plan(self) -> plans.Plan | None:
    return plans.of(plans.FINAL) if pool_lib.is_built_in(self.propose) else None


class Current(Placing):
  """For each step, a copy of it alone, whose goal is the state it starts in."""

  def _propose(self, pool: GoalPool) -> Copies:
    episode = ranges.owners(pool.num_steps)
    step = ranges.spans(0, pool.num_steps)
    safe = pool.is_safe(episode, step)
    episode, step = episode[safe], step[safe]
    return Copies(episode, pool.at(episode, step), step, step + 1)

  def _plan(self) -> plans.Plan:
    return plans.of(plans.CURRENT)


class EveryState(Placing):
  """One copy for each frame, which ends there: about T * T / 2 frames."""

  def _propose(self, pool: GoalPool) -> Copies:
    counts = pool.count(pool.episodes)
    return _up_to(pool, ranges.owners(counts), ranges.spans(0, counts))

  def _plan(self) -> plans.Plan:
    return plans.of(plans.FUTURE)


class _Random(Placing):
  """A strategy that draws a number of goals."""

  def __init__(self, num_goals: int = 4) -> None:
    self.num_goals = errors.whole_number('num_goals', num_goals)

  def _check_copies(self, count: int) -> None:
    if count * self.num_goals > _MOST_COPIES:
      raise errors.InputError(
        f'{errors.option("num_goals")} {self.num_goals:,} makes '
        f'{count * self.num_goals:,} copies of one chunk of episodes; the '
        f'limit is {_MOST_COPIES:,}. Ask for fewer, or relabel at sample time.'
      )


class Visited(_Random):
  """Like `EveryState`, for `num_goals` distinct random frames."""

  def _propose(self, pool: GoalPool) -> Copies:
    episode, k = pool.distinct(pool.count(pool.episodes), self.num_goals)
    return _up_to(pool, episode, k[np.lexsort((k, episode))])

  def _plan(self) -> plans.Plan:
    return plans.of(plans.FUTURE)


class SameEpisode(_Random):
  """Whole copies, for the goals of `num_goals` distinct random frames."""

  def _propose(self, pool: GoalPool) -> Copies:
    episode, k = pool.distinct(pool.count(pool.episodes), self.num_goals)
    return Copies(episode, pool.at(episode, pool.frame(episode, k)))

  def _plan(self) -> plans.Plan:
    return plans.of(plans.SAME_EPISODE)


class Future(_Random):
  """For each step, `num_goals` copies of it alone, with goals reached later.

  Args:
    num_goals: How many copies each step gets.
    gamma: If given, a goal lies k frames ahead with a chance in proportion to
      gamma ** k, or at the episode's end if that comes first. Otherwise all
      later frames are equally likely.
    max_distance: If given, the episode counts as ending so many frames ahead.
  """

  max_distance: int | None = None

  def __init__(
    self,
    num_goals: int = 4,
    *,
    gamma: float | None = None,
    max_distance: int | None = None,
  ) -> None:
    super().__init__(num_goals)
    if gamma == 1:
      raise errors.InputError(
        'gamma must be below 1. For goals drawn uniformly, leave it out.'
      )
    if gamma is not None:
      gamma = errors.number('gamma', gamma, 1e-9, 1 - 1e-9)
    self.gamma = gamma
    if max_distance is not None:
      self.max_distance = min(
        errors.whole_number('max_distance', max_distance), 1 << 40
      )

  def _propose(self, pool: GoalPool) -> Copies:
    self._check_copies(max(int(pool.num_steps.sum()), 1))
    draws = pool.num_steps * self.num_goals
    draw = ranges.spans(0, draws)
    episode, goal, step = _later(
      pool, ranges.owners(draws), draw // self.num_goals, draw, self
    )
    return Copies(episode, goal, step, step + 1)

  def _plan(self) -> plans.Plan:
    return plans.of(plans.FUTURE, self.gamma, self.max_distance)


class AnyEpisode(_Random):
  """Whole copies, for goals reached in this episode or any before it.

  Args:
    num_goals: How many copies each episode gets.
    capacity: The size of the uniform sample of goals that is remembered.
  """

  _desired = False

  def __init__(self, num_goals: int = 4, *, capacity: int = 10_000) -> None:
    super().__init__(num_goals)
    self.capacity = errors.whole_number('capacity', capacity)

  def _propose(self, pool: GoalPool) -> Copies:
    self._check_copies(max(len(pool.episodes), 1))
    return reservoir.add_and_draw(
      pool, self.capacity, self.num_goals, self._desired
    )

  def _plan(self) -> plans.Plan:
    return plans.of(plans.ANY_DESIRED if self._desired else plans.ANYWHERE)


class AnyDesired(AnyEpisode):
  """As `AnyEpisode`, for the own goal of any episode, each equally likely."""

  _desired = True


class Preset(_Random):
  """Whole copies, for given goals in random order; never for the episode's own.

  Args:
    goals: [G, ...], one goal a row; for goals of several arrays, a dictionary
      of such arrays or a list of dictionaries. Equal rows count as one.
    num_goals: How many of them each episode gets, at most.
  """

  def __init__(self, goals: Any, num_goals: int = 5) -> None:
    super().__init__(num_goals)
    self.goals = goals

  @property
  def goals(self) -> Any:
    """The goals, as arrays that can't be edited. Assign to replace them."""
    return self._goals

  @goals.setter
  def goals(self, goals: Any) -> None:
    try:
      rows = list(goals) if isinstance(goals, tuple) else goals
      goals = nest.map(np.copy, values.convert(rows))
    except ValueError as error:
      raise errors.InputError(
        'The preset goals differ in length. Give rows of the same size.'
      ) from error
    parts = values.parts(goals)
    if (
      not all(x.ndim and x.size and x.dtype.kind in 'biuf' for x in parts)
      or len({len(part) for part in parts}) != 1
      or values.first_not_finite(goals) is not None
    ):
      raise errors.InputError(
        'The preset goals must be an array of finite numbers, with one goal '
        f'a row and at least one row, or a list of dictionaries; got '
        f'{goals!r:.200}.'
      )
    for part in parts:
      part.flags.writeable = False
    self._goals = goals
    self._tables: dict[Any, tuple[values.Goals, np.ndarray]] = {}

  def _propose(self, pool: GoalPool) -> Copies:
    goals, own, sizes = self._others(pool.own_goal)
    episode, k = pool.distinct(sizes, self.num_goals)
    return Copies(episode, Places(k + (k >= own[episode]), goals))

  def _draw(self, pool: GoalPool, step: np.ndarray) -> Copies:
    goals, own, sizes = self._others(pool.own_goal)
    episode = sizes.nonzero()[0]
    k = pool.integers(episode, 0, sizes[episode])
    return Copies(episode, Places(k + (k >= own[episode]), goals))

  def _others(self, own: values.Goals) -> tuple[Any, np.ndarray, np.ndarray]:
    """Returns the G distinct goals, each own one's row or G, and the others."""
    kind = tuple(nest.row_types(own).items())
    if kind not in self._tables:
      goals = as_table(self.goals, own)
      keys, first = np.unique(values.keys(goals), return_index=True)
      self._tables[kind] = (nest.take(goals, first), keys)
    goals, keys = self._tables[kind]
    own_keys = values.keys(own)
    row = np.minimum(keys.searchsorted(own_keys), len(keys) - 1)
    found = keys[row] == own_keys
    return goals, np.where(found, row, len(keys)), len(keys) - found


def as_table(goals: values.Goals, like: values.Goals) -> values.Goals:
  """Casts a user's goals. A single axis is one goal, or else one column."""
  wanted = nest.named(like)
  parts = []
  for name, part in nest.named(goals).items():
    if part.ndim == 1 and np.ndim(wanted.get(name, 0)) == 2:
      part = part[:, None] if wanted[name].shape[1] == 1 else part[None]
    parts.append(part)
  return values.cast(nest.pack(goals, parts), like)


class Mixture(Placing):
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

  @property
  def _depth(self) -> int:
    inner = [x._depth for x in self.weights if isinstance(x, Mixture)]
    return 1 + max(inner, default=0)

  def _propose(self, pool: GoalPool) -> Copies:
    choice, parts = self._choose(pool), []
    # Each is asked about every episode, which it may want to remember.
    for index, strategy in enumerate(self.weights):
      prefix = f'{index}:'
      state = {
        name.removeprefix(prefix): value
        for name, value in pool.state.items()
        if name.startswith(prefix)
      }
      part = dataclasses.replace(pool, state=state)
      copies = pool_lib.propose(strategy, part)
      pool.state.update({prefix + name: x for name, x in part.state.items()})
      rows = (choice[copies[0]] == index).nonzero()[0]
      parts.append([column[rows] for column in copies])
    return pool_lib.join(pool, parts)

  def _draw(self, pool: GoalPool, step: np.ndarray) -> Copies:
    choice, none = self._choose(pool), np.arange(0)
    parts = [(none, Places(none))]
    strategy: Any
    for index, strategy in enumerate(self.weights):
      if len(rows := (choice == index).nonzero()[0]):
        part = pool_lib.subset(pool, rows)
        copies = pool_lib.ask(strategy.draw, part, step[rows], single=True)
        parts.append((rows[copies.episode], copies.goal))
    return pool_lib.join(pool, parts)

  def _choose(self, pool: GoalPool) -> np.ndarray:
    # Strategies number their draws from 0, and nested mixtures differ in depth.
    uniform = pool.uniform(pool.episodes, -self._depth)
    edges = np.cumsum(list(self.weights.values()), dtype=float)
    return (edges / edges[-1]).searchsorted(uniform, side='right')

  def _plan(self) -> plans.Plan | None:
    parts = tuple(map(plan_of, self.weights))
    if None in parts:
      return None
    return plans.mixed(parts, tuple(self.weights.values()))


def plan_of(strategy: Any) -> plans.Plan | None:
  """Returns a strategy as data, unless its `draw` has to be called."""
  method = strategy.draw
  return method.__self__._plan() if pool_lib.is_built_in(method) else None


def check_draws(strategy: Strategy) -> None:
  """Raises unless a strategy can choose goals at sample time."""
  if not hasattr(strategy, 'draw'):
    raise errors.InputError(
      f'{type(strategy).__name__} only proposes stored copies. To use it at '
      'sample time, give it the method draw(pool, step).'
    )
  for part in strategy.weights if isinstance(strategy, Mixture) else ():
    check_draws(part)


def _later(
  pool: GoalPool,
  episode: np.ndarray,
  step: np.ndarray,
  draw: np.ndarray | int,
  future: Future,
) -> tuple[np.ndarray, Places, np.ndarray]:
  """Draws a later candidate for each step that has one, between those two."""
  counts, uniform = pool.count(episode, step), pool.uniform(episode, draw)
  gamma = future.gamma
  if future.max_distance:
    limit = np.minimum(step + future.max_distance, pool.num_steps[episode])
    counts = counts - pool.count(episode, limit)
  if np.count_nonzero(counts) < len(counts):
    each = episode, step, counts, uniform
    episode, step, counts, uniform = nest.take(each, counts.nonzero()[0])
  if gamma is None:
    k = uniform * counts
  else:
    k = np.minimum(np.log1p(-uniform) / np.log(gamma), counts - 1)
  frame = pool.frame(episode, k.astype(np.int64), step)
  return episode, pool.at(episode, frame), step


def _up_to(pool: GoalPool, episode: np.ndarray, k: np.ndarray) -> Copies:
  """Returns copies that end at their episode's k-th candidate, their goal."""
  frame = pool.frame(episode, k)
  return Copies(episode, pool.at(episode, frame), stop=frame)
