"""The compiled loop behind `SparseReward`, for goals of a few floats."""

import numpy as np

from relabel.episodes import compiled


@compiled.loop
def pay(
  achieved: np.ndarray,
  desired: np.ndarray,
  tolerance: float,
  success_reward: float,
  failure_reward: float,
  reward: np.ndarray,
  success: np.ndarray,
) -> None:
  """Fills `reward` and `success` [N], rounding as `distances.measure` does."""
  number = achieved.dtype.type
  for i in range(len(achieved)):
    total = number(0)
    for k in range(achieved.shape[1]):
      gap = achieved[i, k] - desired[i, k]
      total += gap * gap
    success[i] = np.sqrt(total) <= number(tolerance)
    reward[i] = success_reward if success[i] else failure_reward
