"""`Scored`: goals that the user's function picks from candidates."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import plans, reservoir, rewards, values
from relabel.goals import pool as pool_lib
from relabel.goals.pool import Copies, GoalPool


class Scored(pool_lib.Placing):
  """Draws candidates as `AnyEpisode` does, and takes one by its score.

  A stored copy's goal is chosen for the episode's first observation, and a
  window's for its own. `HindsightReplayBuffer.choose_goals` takes it, too.

  Args:
    score: Maps observations [N, ...], as stored, and as many goals to numbers
      [N]. Minus infinity rules a goal out, unless all are.
    num_candidates: How many goals are scored for each that is chosen.
    temperature: With 0 the best is taken, and otherwise one by the softmax of
      score / temperature.
    capacity: As for `AnyEpisode`.
  """

  def __init__(
    self,
    score: Callable[[Any, Any], Any],
    num_candidates: int = 32,
    *,
    temperature: float = 0.0,
    capacity: int = 10_000,
  ) -> None:
    errors.instance('score', score, '__call__')
    self.score = score
    self.num_candidates = errors.whole_number('num_candidates', num_candidates)
    self.temperature = errors.number('temperature', temperature, 0, 1e30)
    self.capacity = errors.whole_number('capacity', capacity)

  def _propose(self, pool: GoalPool) -> Copies:
    size = self.num_candidates
    episode, goals, *_ = reservoir.add_and_draw(pool, self.capacity, size)
    return self._pick(pool, episode[::size], 0, goals)

  def _draw(self, pool: GoalPool, step: np.ndarray) -> Copies:
    size, plan = self.num_candidates, plans.of(plans.ANYWHERE)
    episode, goals, *_ = pool_lib.draw(pool, plan, step, size)
    some = episode[::size]
    return self._pick(pool, some, step[some], goals)

  def _pick(
    self, pool: GoalPool, episode: np.ndarray, step: Any, goals: Any
  ) -> Copies:
    if not len(episode):
      return Copies(episode, goals)
    source = pool._source
    frame = pool.at(episode, step).row
    observation = nest.take(source.frames.observation, frame)
    # The reservoir and mixtures number their draws from 0, up and down.
    uniform = pool.uniform(episode, 1 << 40)
    return Copies(
      episode, goals[self.best(observation, source.goals(goals), uniform)]
    )

  def best(
    self, observation: nest.Nest, goals: values.Goals, uniform: np.ndarray
  ) -> np.ndarray:
    """Returns a row of `goals` for each observation; its own lie together."""
    count, size = len(uniform), self.num_candidates
    observation = nest.take(observation, np.arange(count).repeat(size))
    found = self.score(observation, goals)
    scores = rewards.one_for_each(found, count * size, 'score').astype(float)
    if not (scores < np.inf).all():
      raise errors.InputError(
        'The score function returned NaN or infinity. Return finite numbers, '
        'or minus infinity to rule a goal out.'
      )
    scores = np.maximum(scores, -1e300).reshape(count, size)
    chosen = scores.argmax(axis=1)
    if self.temperature:
      with np.errstate(over='ignore'):
        gaps = (scores - scores.max(axis=1, keepdims=True)) / self.temperature
      edges = np.exp(gaps).cumsum(axis=1)
      chosen = (edges > uniform[:, None] * edges[:, -1:]).argmax(axis=1)
    return np.arange(count) * size + chosen
