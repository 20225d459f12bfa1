"""Recognizes observations that hold the last few frames."""

import numpy as np

from relabel.episodes import nest
from relabel.goals import values

# So many steps are enough to tell.
_STEPS = 256


def history(observation: nest.Nest, frame: np.ndarray) -> int:
  """Returns how many frames every array stacks on its first axis, or else 0.

  Args:
    observation: The observations of all frames.
    frame: Where some real steps begin.
  """
  now, then = (nest.take(observation, frame[:_STEPS] + t) for t in (0, 1))
  pairs = list(zip(values.parts(now), values.parts(then), strict=True))
  if len(frame) < 2 or not all(_moves_up(*pair, 0) for pair in pairs):
    return 0
  return pairs[0][0].shape[1] if any(_moves_up(*x) for x in pairs) else 0


def side_by_side(observation: np.ndarray, frame: np.ndarray, size: int) -> int:
  """Returns how many frames of at least `size` entries share the last axis."""
  now, then = (observation[frame[:_STEPS] + t] for t in (0, 1))
  width = observation.shape[-1]
  for count in range(width // size, 1, -1):
    if width % count == 0:
      a, b = (
        np.moveaxis(x.reshape(*x.shape[:-1], count, -1), -2, 1)
        for x in (now, then)
      )
      if _moves_up(a, b):
        return count
  return 0


def _moves_up(now: np.ndarray, then: np.ndarray, least: int = 2) -> bool:
  """Says whether axis 1 moves up, visibly at `least` times: one is chance."""
  return (
    now.ndim > 1
    and now.shape[1] > 1
    and np.array_equal(now[:, 1:], then[:, :-1])
    and values.differ(now[:, :-1], then[:, :-1]).sum() >= least
  )
