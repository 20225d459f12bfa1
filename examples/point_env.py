r"""A small goal environment to copy: move a point to a goal on a plane.

relabel-train --task=examples/point_env.py:Point --max_episode_steps=20 \
  --output=runs/point
"""

from typing import Any

import gymnasium
import numpy as np


class Point(gymnasium.Env[Any, Any]):
  """Each step costs 1, unless it ends within `tolerance` of the goal."""

  def __init__(self, tolerance: float = 0.15) -> None:
    self.tolerance = tolerance
    plane = gymnasium.spaces.Box(-1, 1, (2,))
    self.action_space = gymnasium.spaces.Box(-1, 1, (2,))
    self.observation_space = gymnasium.spaces.Dict(
      observation=plane, achieved_goal=plane, desired_goal=plane
    )

  def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
    super().reset(seed=seed)
    self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
    return self._observe(), {}

  def step(self, action: Any) -> Any:
    self.position = np.clip(self.position + 0.25 * action, -1, 1)
    reward = float(self.compute_reward(self.position, self.goal, {}))
    return self._observe(), reward, False, False, {}

  def compute_reward(
    self, achieved_goal: Any, desired_goal: Any, info: Any
  ) -> Any:
    distance = np.linalg.norm(achieved_goal - desired_goal, axis=-1)
    return np.where(distance <= self.tolerance, 0.0, -1.0)

  def _observe(self) -> dict[str, np.ndarray]:
    return {
      'observation': self.position.astype(np.float32),
      'achieved_goal': self.position.astype(np.float32),
      'desired_goal': self.goal.astype(np.float32),
    }
