"""Fits a tolerance or a scale to what an environment paid."""

import math
from collections.abc import Sequence

import numpy as np


def unequal(reward: np.ndarray, stored: np.ndarray) -> np.ndarray:
  """Says which rewards differ by more than rounding."""
  return ~np.isclose(reward, stored, rtol=1e-4, atol=1e-4)


def tolerance(
  distances: np.ndarray, successes: np.ndarray
) -> tuple[float, float, float] | None:
  """Finds a distance that separates the successes from the failures.

  Args:
    distances: [N], how far each step ends from its goal.
    successes: [N], whether each step is a success.

  Returns:
    The roundest such tolerance, and the distances of the farthest success and
    of the nearest failure. None if no tolerance fits, or if the steps are all
    successes or all failures.
  """
  if successes.all() or not successes.any():
    return None
  low = float(distances[successes].max())
  high = float(distances[~successes].min())
  return (_roundest(low, high), low, high) if low < high else None


def _roundest(low: float, high: float) -> float:
  """Returns the number in [low, high) that a person would have chosen."""
  if low == 0:
    return 0.0
  for exponent in range(math.floor(math.log10(high)), -20, -1):
    for unit in (5 * 10.0**exponent, 10.0**exponent):
      value = float(f'{math.ceil(low / unit) * unit:.15g}')
      if low <= value < high:
        return value
  return low


def line(
  reward: np.ndarray, stored: np.ndarray
) -> tuple[float, float, bool] | None:
  """Returns a and b if stored = a * reward + b, and whether that is exact."""
  order = reward.argsort(kind='stable')
  low, high = order[: len(order) // 2], order[::-1][: len(order) // 2]
  apart = unequal(reward[low], reward[high])
  low, high = low[apart], high[apart]
  if len(low):  # Medians, which a few penalties don't move.
    slopes = (stored[high] - stored[low]) / (reward[high] - reward[low])
    scale = np.median(slopes)
  else:  # One value can't tell a scale from a shift. Scaling is more common.
    scale = stored[0] / reward[0] if stored[0] * reward[0] > 0 else 1.0
  scale = float(f'{scale:.7g}')
  shift = float(f'{np.median(stored - scale * reward):.7g}')
  if abs(shift) < 1e-4 * np.abs(stored).max():
    shift = 0.0
  if not scale > 0:
    return None
  if not unequal(scale * reward + shift, stored).any():
    return scale, shift, True
  # Other terms must be small beside what the scale explains. They hide a shift,
  # and may well grow with a dense reward.
  rest = np.median(np.abs(scale * reward + shift - stored))
  share = 0.05 if len(np.unique(reward)) == 2 else 1e-4
  if (
    len(low) >= 3
    and not 2 / 3 < scale < 3 / 2
    and rest < share * abs(scale - 1) * np.ptp(reward)
  ):
    return float(f'{scale:.2g}'), 0.0, False
  return None


def explains(paid: np.ndarray, features: Sequence[np.ndarray]) -> bool:
  """Says whether every payment [N] is one weighted sum of the features."""
  if len(paid) <= 2 * np.linalg.matrix_rank(_design(paid, features)):
    return False
  return bool(_misfit(paid, features, 1) <= 1e-4 * (1 + np.abs(paid).mean()))


def needs(
  paid: np.ndarray, terms: Sequence[np.ndarray], others: Sequence[np.ndarray]
) -> bool:
  """Says whether payments are a sum of features only with the help of `terms`.

  Args:
    paid: [N]. A tenth may hold anything else, such as a collision penalty.
    terms: Features [N] that are under suspicion.
    others: Features [N] that may explain the payments as well.
  """
  if len(paid) < 2 * (len(terms) + len(others) + 1):
    return False
  without = _misfit(paid, others)
  return without > 1e-4 and _misfit(paid, [*terms, *others]) < 1e-3 * without


def _design(paid: np.ndarray, features: Sequence[np.ndarray]) -> np.ndarray:
  return np.column_stack([np.ones(len(paid)), *features])


def _misfit(
  paid: np.ndarray, features: Sequence[np.ndarray], share: float = 0.9
) -> float:
  """Returns the largest error of a linear fit to the best `share` of steps."""
  design = _design(paid, features)
  if not (np.isfinite(design).all() and np.isfinite(paid).all()):
    return math.inf
  rows = np.arange(len(paid))
  for _ in range(3):
    weights = np.linalg.lstsq(design[rows], paid[rows], rcond=None)[0]
    error = np.abs(design @ weights - paid)
    rows = error.argsort()[: math.ceil(share * len(paid))]
  return float(error[rows].max())
