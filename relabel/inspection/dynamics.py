"""Finds moves that the state, the action and the move before don't explain.

Each window of frames gets its own robust least-squares model of the moves. To
learn what it would notice, it is also shown trial resets to distant frames.
"""

import numpy as np

MARGIN = 4  # The frames at each end of a window that are only context.
_MAX_SQUARED = 12  # With at most so many inputs, their products are inputs too.
_ROWS_PER_INPUT = 5
_OVER_USUAL = 8
_OVER_NEARBY = 4
_OF_SPREAD = 0.1
_SHARE = 0.5  # Of the predictable coordinates, at least so many must miss.
_TURNS = (np.pi, 2 * np.pi, 360.0)


def explained(
  start: np.ndarray, end: np.ndarray, slack: np.ndarray
) -> np.ndarray:
  """Says where an angle wraps round, or a quaternion or velocity flips."""
  gaps = [start + end, *(np.abs(end - start) - turn for turn in _TURNS)]
  return np.abs(gaps).min(axis=0) <= slack


def judge(
  state: np.ndarray, action: np.ndarray, inner: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Judges the move out of each of N consecutive frames.

  Args:
    state: [N, D].
    action: [N, A].
    inner: [N], whether the frames on both sides are in the same episode.

  Returns:
    Three arrays [N]: whether the move is a reset, whether a trial reset counts
    there, and whether that was noticed. With no model, all count and none is.
  """
  nothing = np.zeros(len(state), bool)
  after, before = np.roll(state, -1, 0), np.roll(state, 1, 0)
  if len(state) <= MARGIN:
    return nothing, inner, nothing
  valid = inner & np.isfinite(np.hstack([before, state, after, action])).all(1)
  valid[[0, -2, -1]] = False
  (rows,) = valid.nonzero()
  # Flags, goals and objects at rest say nothing by leaping.
  moving = 4 * (after[rows] != state[rows]).sum(axis=0) > len(rows)
  before, now, after, later = (
    state[(rows + k) % len(state)][:, moving] for k in (-1, 0, 1, 2)
  )
  size = 2 * now.shape[1] + action.shape[1] + 1
  if now.shape[1] < 2 or len(rows) < _ROWS_PER_INPUT * size:
    return nothing, inner, nothing
  spread = now.std(axis=0)
  error = spread * _errors(
    _inputs(now, action[rows], now - before), (after - now) / spread
  )
  miss = np.abs(error)
  usual = np.quantile(miss, 0.8, axis=0)
  predictable = _OVER_USUAL * usual < spread
  needed = max(2, _SHARE * predictable.sum())

  # The next move is left out, since a reset spoils its prediction too.
  misses = np.zeros((len(state), len(spread)))
  misses[rows] = miss
  nearby = np.max([np.roll(misses, k, 0)[rows] for k in (1, 2, -2, -3)], axis=0)
  limit = np.maximum(_OVER_USUAL * usual, _OF_SPREAD * spread)
  limit = np.where(predictable, limit, np.inf).clip(_OVER_NEARBY * nearby)
  predicted = after - error

  def resets(end: np.ndarray) -> np.ndarray:
    far = np.abs(end - predicted) > limit
    # After a start, a stop or a push, the next move is like this one.
    far &= 2 * np.abs(end - now - (later - after)) > limit
    # A wall stops a move short of where it would have led.
    far &= (end - now) * (predicted - end) < 0
    far[far] = ~explained(predicted[far], end[far], limit[far] / 4)
    found = nothing.copy()
    found[rows] = far.sum(axis=1) >= needed
    return found

  elsewhere = np.random.default_rng(0).permutation(after)
  tried = inner.copy()
  tried[rows] = (np.abs(elsewhere - after) > spread).any(axis=1)
  return resets(after), tried, resets(elsewhere) & tried


def _inputs(
  state: np.ndarray, action: np.ndarray, last_move: np.ndarray
) -> np.ndarray:
  """Returns [N, F], what a move is a linear function of."""
  # After a reset the last move is huge, and would bend the fit to itself.
  last_move = last_move.clip(*np.quantile(last_move, [0.03, 0.97], axis=0))
  x = np.hstack([state, action, last_move])
  x = np.nan_to_num((x - x.mean(axis=0)) / x.std(axis=0), posinf=0, neginf=0)
  x = np.hstack([np.ones((len(x), 1)), x])
  size = x.shape[1] - last_move.shape[1]
  i, j = np.triu_indices(size - 1)
  if size > _MAX_SQUARED or len(x) < 10 * _ROWS_PER_INPUT * len(i):
    return x
  return np.hstack([x, x[:, i + 1] * x[:, j + 1]])


def _errors(x: np.ndarray, y: np.ndarray) -> np.ndarray:
  """Returns what a fit that discounts outliers leaves of y [N, D]."""
  y = error = np.nan_to_num(y, posinf=0, neginf=0)
  for _ in range(4):
    size = np.linalg.norm(error, axis=1)
    weight = 1 / np.maximum(size / (np.quantile(size, 0.8) + 1e-9), 1) ** 2
    weighted = x.T * np.minimum(weight, np.roll(weight, 1))
    ridge = 1e-6 * len(x) * np.eye(x.shape[1])
    error = y - x @ np.linalg.solve(weighted @ x + ridge, weighted @ y)
  return error
