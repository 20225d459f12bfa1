"""Finds actions that lie one frame after the moves that they caused.

An action is fitted to the two observations of its own step, and to the two of
the step before. Both pairs hold the observation that a policy would have seen,
so a policy that reacts to it favours neither fit.
"""

import numpy as np

from relabel.episodes import ranges
from relabel.episodes.episodes import Episodes
from relabel.inspection import findings, jumps

_STEPS = 8192  # How many are fitted.
_ROWS_PER_INPUT = 5
_BETTER = 4  # The step before must leave so many times less squared error.
_EXPLAINED = 1e-3  # A fit that leaves this share of the variance is exact.


class Shifts:
  """Judges the first steps of chunks that have the same fields."""

  def __init__(self) -> None:
    # Blocks of the observations at t - 1, t and t + 1, and the actions at t.
    self._blocks: list[list[np.ndarray]] = []
    self._room = _STEPS

  def add(self, episodes: Episodes) -> None:
    states = jumps.coordinates(episodes.observation, np.uint8)
    actions = jumps.coordinates(episodes.action)
    if not (self._room and states and actions):
      return
    steps = episodes.lengths - 1 - episodes.facts['filler']
    rows = ranges.spans(episodes.starts + 1, np.maximum(steps - 1, 0))
    rows = rows[: self._room]
    self._room -= len(rows)
    seen = [_gather(states, rows + k) for k in (-1, 0, 1)]
    self._blocks.append([*seen, _gather(actions, rows)])

  def result(self) -> findings.Finding:
    return findings.Finding(
      'shifted_actions',
      'The actions explain the moves much better when shifted by one: each '
      'seems to lead into the observation beside it. For a file of plain '
      'arrays, pass --previous_actions. For any other format, correct the '
      'program that wrote it.',
      'action',
      None if self._is_shifted() else 0,
    )

  def _is_shifted(self) -> bool:
    if not self._blocks:
      return False
    arrays = [np.concatenate(x) for x in zip(*self._blocks, strict=True)]
    sound = (np.abs(np.hstack(arrays)) < 1e30).all(axis=1)
    if sound.sum() < _ROWS_PER_INPUT * (2 * arrays[0].shape[1] + 4):
      return False
    before, now, after, action = (x[sound] for x in arrays)
    own = _unexplained(np.hstack([now, after - now]), action)
    earlier = _unexplained(np.hstack([now, now - before]), action)
    better = (own > _EXPLAINED) & (own > _BETTER * earlier)
    return bool(2 * better.sum() > len(better))


def _gather(columns: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
  parts = [jumps.thinned(column[rows]).astype(float) for column in columns]
  return jumps.thinned(np.hstack(parts))


def _unexplained(x: np.ndarray, y: np.ndarray) -> np.ndarray:
  """Returns the share of variance that a fit leaves of each varying column."""
  x, y = (a[:, a.std(axis=0) > 0] for a in (x, y))
  x, y = ((a - a.mean(axis=0)) / a.std(axis=0) for a in (x, y))
  ridge = 1e-6 * len(x) * np.eye(x.shape[1])
  error: np.ndarray = y - x @ np.linalg.solve(x.T @ x + ridge, x.T @ y)
  return (error * error).mean(axis=0)
