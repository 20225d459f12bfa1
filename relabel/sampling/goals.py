"""Draws the goals of steps that were themselves drawn at random."""

import dataclasses
from typing import Any

import numpy as np

from relabel.goals import pool as pool_lib
from relabel.goals.source import Places
from relabel.sampling.store_source import StoreSource


@dataclasses.dataclass
class GoalDraws:
  """Asks strategies where the goals of some steps of `source` are.

  Attributes:
    state: What a strategy keeps from one draw to the next.
  """

  source: StoreSource
  rng: np.random.Generator
  state: dict[str, Any]

  def __call__(
    self, strategy: Any, *steps: np.ndarray
  ) -> tuple[np.ndarray, Places]:
    """Returns which steps get a goal, and where it is.

    Args:
      strategy: Any that can `draw`.
      *steps: Each [E]: the first frame of a step's episode, the usable steps of
        that episode, and the step's number in it.
    """
    first, num_steps, time = steps
    if not len(first):
      return first, Places(first)
    draws = self._uniform, self.state, self.anywhere
    pool = pool_lib.GoalPool(
      self.source, first, num_steps, self.source.safe, *draws
    )
    return pool_lib.ask(strategy.draw, pool, time, single=True)[:2]

  def _uniform(self, episode: np.ndarray, draw: np.ndarray | int) -> np.ndarray:
    return self.rng.random(np.broadcast(episode, draw).shape)

  def anywhere(self, count: int, last_steps: bool = False) -> np.ndarray:
    """Returns uniform candidates, if any; or uniform episodes' last steps."""
    if last_steps:
      first = self.rng.choice(self.source.store.first_frames(), count)
      return first + np.maximum(self.source.usable_steps(first) - 1, 0)
    found = np.arange(0)
    for attempt in range(4):
      trials = self.source.store.draw_frames(
        self.rng, ((count + count // 8) << attempt) + 16
      )
      found = np.append(found, self._candidates(trials))
      if len(found) >= count:
        return found[:count]
    found = self._candidates(self.source.store.positions())
    return self.rng.choice(found, count) if len(found) else found

  def _candidates(self, frame: np.ndarray) -> np.ndarray:
    source = self.source
    frame = frame[(source.time(frame) > 0) & (source.usable_steps(frame) >= 0)]
    return frame if source.unsafe is None else frame[~source.unsafe[frame]]
