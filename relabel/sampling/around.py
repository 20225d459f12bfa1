"""The frames around frame t, within its episode.

An episode's frames lie side by side, so its frame t + k is k positions after
its frame t. Where the episode has no such frame, the nearest one stands in.

    before(position, time, range(-2, 1))   frames t - 2, t - 1 and t
    ahead(position, left, range(1, 3))     frames t + 1 and t + 2
"""

import functools

import numpy as np


def before(
  position: np.ndarray, time: np.ndarray, offsets: range
) -> tuple[np.ndarray, np.ndarray]:
  """Finds earlier frames, clipped to the first of the episode.

  Args:
    position: [N], the positions of the frames t.
    time: [N], how many frames of its episode lie before each.
    offsets: The k values to add to t, none of them above 0.

  Returns:
    The positions [N, k], and a mask [N, k] that is False where one was clipped.
  """
  wanted = _tiled(offsets, len(position))
  return _shift(position, np.maximum(wanted, -time[:, None]), wanted)


def ahead(
  position: np.ndarray, left: np.ndarray, offsets: range
) -> tuple[np.ndarray, np.ndarray]:
  """Finds later frames, clipped to the last of the episode.

  Args:
    position: [N], the positions of the frames t.
    left: [N], how many frames may be read after each. That is the number of
      steps left for observations, and one fewer for actions.
    offsets: The k values to add to t, none of them below 0.

  Returns:
    The positions [N, k], and a mask [N, k] that is False where one was clipped.
  """
  wanted = _tiled(offsets, len(position))
  return _shift(position, np.minimum(wanted, left[:, None]), wanted)


def _shift(
  position: np.ndarray, clipped: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  mask = clipped == wanted
  clipped += position[:, None]
  return clipped, mask


@functools.lru_cache(64)
def _tiled(offsets: range, count: int) -> np.ndarray:
  """Returns the offsets as a read-only view [count, k]."""
  row = np.arange(offsets.start, offsets.stop, offsets.step, np.int64)
  return np.broadcast_to(row, (count, len(row)))
