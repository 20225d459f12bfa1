"""Finds moves so abrupt that the environment was probably reset.

A coordinate leaps at a step if it goes much farther there than in any step
nearby. A step is a jump if several coordinates leap, each much farther than in
its usual move in all of the data. That is the mean of its moves weighted by
their size, so that long spells of near rest don't make every start a jump. A
coordinate that only ever leaps, like a flag or a goal, has no usual move.
"""

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.inspection import findings

_REACH = 3  # The steps on each side that are nearby.
_OVER_NEARBY = 5
_OVER_USUAL = 10
_SHARE = 0.05  # Of the coordinates in motion, at least so many must leap.
_TURNS = (np.pi, 2 * np.pi, 360.0)
_BLOCK = 1 << 18  # How many numbers are worked on at once.
_MAX_PENDING = 1 << 22  # How many numbers wait for the usual move to be known.


class Jumps:
  """Collects the jumps in chunks that have the same fields."""

  def __init__(self) -> None:
    self._finding = findings.Finding(
      'jump',
      'The observation jumps between a frame and the next, as at a reset. If '
      'an episode ends there, mark it: else goals are drawn from the next one.',
      count=0,
    )
    self._distance: np.ndarray | int = 0
    self._squares: np.ndarray | int = 0
    # Each suspect's place, leaps [D], and how many of those must hold up.
    self._pending: list[tuple[findings.Place, np.ndarray, int]] = []

  def add(self, part: findings.Part) -> None:
    columns = _coordinates(part.episodes)
    if not columns:
      return
    width = sum(column.shape[1] for column in columns)
    time = ranges.spans(0, part.episodes.lengths)
    steps = part.episodes.lengths - 1 - part.episodes.facts['filler']
    left = steps.repeat(part.episodes.lengths) - time
    size = max(_BLOCK // width, 16)
    for start in range(0, len(time), size):
      rows = np.arange(start, min(start + size, len(time)))
      around = np.arange(start - _REACH, rows[-1] + _REACH + 2)
      around = around.clip(0, len(time) - 1)
      values = np.concatenate([c[around].astype(float) for c in columns], 1)
      move, leaps, moving = _leaps(values, time[rows], left[rows])
      needed = np.maximum(np.ceil(_SHARE * moving), np.where(moving == 1, 1, 2))
      suspect = leaps.sum(axis=1) >= needed
      usual = np.where(leaps & suspect[:, None], 0, move)
      self._distance = self._distance + usual.sum(axis=0)
      self._squares = self._squares + (usual * usual).sum(axis=0)
      self._pending += zip(
        part.places(rows[suspect]),
        np.where(leaps[suspect], move[suspect], 0),
        needed[suspect],
        strict=True,
      )
      if len(self._pending) * (width + 64) > _MAX_PENDING:
        self._settle()

  def result(self) -> findings.Finding:
    self._settle()
    return self._finding

  def _settle(self) -> None:
    """Judges the suspects by the usual moves so far."""
    with np.errstate(all='ignore'):  # No leap is greater than NaN.
      limit = _OVER_USUAL * np.divide(self._squares, self._distance)
    places = [
      place
      for place, leaps, needed in self._pending
      if np.count_nonzero(leaps > limit) >= needed
    ]
    found = self._finding
    found.count = (found.count or 0) + len(places)
    found.places = (found.places + places)[: findings.MAX_PLACES]
    self._pending = []


def _coordinates(episodes: Episodes) -> list[np.ndarray]:
  """Returns the vectors [N, D] of an observation. Pixels may always leap."""
  return [
    column.reshape(len(column), -1)
    for column in nest.flatten(episodes.observation)
    if column.size
    and column.ndim <= 2
    and findings.is_real(column)
    and column.dtype not in (np.bool_, np.uint8)
  ]


def _leaps(
  values: np.ndarray, time: np.ndarray, left: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Compares the moves out of N frames with those nearby.

  Args:
    values: [N + 2 * _REACH + 1, D], the frames and those around them.
    time: [N], the steps of its episode before each frame.
    left: [N], the steps of its episode from each frame on.

  Returns:
    The size of each move [N, D], whether it is a leap [N, D], and how many
    coordinates are in motion [N].
  """
  count = len(time)
  moves = np.abs(np.diff(values, axis=0))
  moves[~np.isfinite(moves)] = 0
  move = moves[_REACH : _REACH + count] * (left > 0)[:, None]
  nearby = np.zeros_like(move)
  active = np.zeros(move.shape, np.int8)
  neighbours = np.zeros(count, np.int8)
  for offset in (*range(-_REACH, 0), *range(1, _REACH + 1)):
    inside = (time + offset >= 0) & (offset < left)
    other = moves[_REACH + offset :][:count] * inside[:, None]
    np.maximum(nearby, other, out=nearby)
    active += other > 0
    neighbours += inside
  moving = 2 * active >= neighbours[:, None]
  leaps = (move > _OVER_NEARBY * nearby) & ((time > 0) & (left > 1))[:, None]

  # An angle may wrap round, and a quaternion or a velocity change its sign.
  row, column = leaps.nonzero()
  ends = values[row + _REACH, column] + values[row + _REACH + 1, column]
  gaps = np.abs([ends, *(move[row, column] - turn for turn in _TURNS)])
  leaps[row, column] = gaps.min(axis=0) > 2 * nearby[row, column]
  return move, leaps, moving.sum(axis=1)
