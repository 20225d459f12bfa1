"""Finds moves so abrupt that the environment was probably reset.

A coordinate leaps at a step if it goes much farther there than in any step
nearby. A step is a jump if several coordinates leap, each much farther than in
its usual move in all of the data. That is the mean of its moves weighted by
their size, so that long spells of near rest don't make every start a jump. A
coordinate that only ever leaps, like a flag or a goal, has no usual move.

A step is also a jump if it is unlikely, as `dynamics` judges.
"""

import numpy as np

from relabel.episodes import nest, ranges
from relabel.inspection import dynamics, findings

_REACH = 3  # The steps on each side that are nearby.
_OVER_NEARBY = 5
_OVER_USUAL = 10
_SHARE = 0.05  # Of the coordinates in motion, at least so many must leap.
_BLOCK = 1 << 18  # How many numbers are worked on at once.
_MAX_PENDING = 1 << 22  # How many numbers wait for the usual move to be known.
_WINDOW = 4096  # How many frames share a model of their moves.
_MODELLED = 48  # The most coordinates of a state, or of an action, in a model.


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
    # Each suspect's key, leaps [D], and how many of those must hold up.
    self._pending: list[tuple[np.ndarray, np.ndarray, int]] = []
    # A frame's key is its number in all data, its file, episode and frame.
    self._files: dict[str, int] = {}
    self._frames = 0
    # Blocks of keys, states, actions and inner steps that wait for a model.
    self._waiting: list[tuple[np.ndarray, ...]] = []
    self._rows = self._judged = 0  # In those blocks.
    self._unlikely: list[np.ndarray] = []  # Keys.
    self._trials = self._noticed = 0

  def add(self, part: findings.Part) -> None:
    columns = coordinates(part.episodes.observation, np.bool_, np.uint8)
    if not columns:
      return
    width = sum(column.shape[1] for column in columns)
    time = ranges.spans(0, part.episodes.lengths)
    steps = part.episodes.lengths - 1 - part.episodes.facts['filler']
    left = steps.repeat(part.episodes.lengths) - time
    episode = part.before + np.arange(len(steps)).repeat(part.episodes.lengths)
    file = self._files.setdefault(part.file, len(self._files))
    actions = coordinates(part.episodes.action)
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
      keys = np.column_stack(
        np.broadcast_arrays(
          self._frames + rows, file, episode[rows], time[rows]
        )
      )
      self._pending += zip(
        keys[suspect],
        np.where(leaps[suspect], move[suspect], 0),
        needed[suspect],
        strict=True,
      )
      state = thinned(values[_REACH : _REACH + len(rows)])
      action = np.hstack(
        [state[:, :0], *(a[rows].astype(float) for a in actions)]
      )
      inner = (time[rows] > 0) & (left[rows] > 1)
      self._waiting.append((keys, state, thinned(action), inner))
      self._rows += len(rows)
      while self._rows >= 2 * _WINDOW:
        self._model(_WINDOW)
      held = len(self._pending) * (width + 64) + len(self._unlikely) * 64
      if held > _MAX_PENDING:
        self._settle()
    self._frames += len(time)

  def result(self) -> findings.Finding:
    self._settle()
    return self._finding

  def sensitivity(self) -> float:
    """Returns the share of trial resets that were noticed."""
    self._settle()
    return self._noticed / max(self._trials, 1)

  def _model(self, size: int) -> None:
    """Judges the first `size` waiting frames, less the last one's context."""
    waiting = [np.concatenate(x) for x in zip(*self._waiting, strict=True)]
    keys, state, action, inner = (x[:size] for x in waiting)
    with np.errstate(all='ignore'):
      found, tried, noticed = dynamics.judge(state, action, inner)
    margin = dynamics.MARGIN if size < self._rows else 0
    new = slice(self._judged, size - margin)
    self._unlikely += list(keys[new][found[new]])
    self._trials += int(tried[new].sum())
    self._noticed += int(noticed[new].sum())
    self._waiting = [tuple(x[size - 2 * margin :] for x in waiting)]
    self._rows, self._judged = self._rows - size + 2 * margin, margin

  def _settle(self) -> None:
    """Judges the suspects by the usual moves so far."""
    if self._rows:
      self._model(self._rows)
    with np.errstate(all='ignore'):  # No leap is greater than NaN.
      limit = _OVER_USUAL * np.divide(self._squares, self._distance)
    keys = self._unlikely + [
      key
      for key, leaps, needed in self._pending
      if np.count_nonzero(leaps > limit) >= needed
    ]
    files = list(self._files)
    places = [
      findings.Place(files[file], episode, frame)
      for _, file, episode, frame in sorted({tuple(k.tolist()) for k in keys})
    ]
    found = self._finding
    found.count = (found.count or 0) + len(places)
    found.places = (found.places + places)[: findings.MAX_PLACES]
    self._pending, self._unlikely = [], []


def thinned(values: np.ndarray) -> np.ndarray:
  """Returns at most `_MODELLED` columns, evenly spread, as a new array."""
  width = values.shape[1]
  count = min(width, _MODELLED)
  return values[:, np.arange(count) * width // max(count, 1)]


def coordinates(field: nest.Nest, *skipped: type) -> list[np.ndarray]:
  """Returns the vectors [N, D] of a field. Pixels may always leap."""
  return [
    column.reshape(len(column), -1)
    for column in nest.flatten(field)
    if column.size
    and column.ndim <= 2
    and findings.is_real(column)
    and column.dtype not in skipped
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

  row, column = leaps.nonzero()
  start, end = values[row + _REACH, column], values[row + _REACH + 1, column]
  leaps[row, column] = ~dynamics.explained(start, end, 2 * nearby[row, column])
  return move, leaps, moving.sum(axis=1)
