"""Columns that rise or fall with a measure of the gap to the goal."""

from collections.abc import Iterator

import numpy as np

from relabel.setups import evidence, relations

# A column must vary under so many different goals, all in one batch.
_GOALS = 8
# These limits bound the work on one batch.
_ENTRIES, _PARTS, _SCREEN = 16, 4, 24


def find(
  batch: relations.Batch, tally: evidence.Tally, known: list[int]
) -> Iterator[tuple[int, str, bool]]:
  """Yields the stale columns that are a monotone function of one measure.

  Args:
    batch: The frames. A batch with few different goals is passed over.
    tally: Remembers which columns have held in every batch that was examined.
    known: Columns to leave out.

  Yields:
    A column, what it holds in words, and whether that is certain.
  """
  table = batch.old
  goals, goal = np.unique(table.goal, axis=0, return_inverse=True)
  if len(goals) < _GOALS:
    return
  batches = tally.add('batches', 1)
  free = np.isfinite(table.columns).all(axis=0) & ~batch.achieved_columns
  free &= (table.columns == batch.new.columns).all(axis=0)
  free[known] = False
  held: dict[int, str] = {}
  for kind, measure in _measures(batch, table.goal):
    columns = np.flatnonzero(free)
    for rows in (slice(None, None, len(measure) // _SCREEN + 1), slice(None)):
      columns = columns[_follows(table.columns[rows, columns], measure[rows])]
    held.update(dict.fromkeys(columns.tolist(), kind))
    free[columns] = False
  within = np.diff(batch.episode) == 0
  for column, kind in held.items():
    if not tally.within(column).survives(batches):
      continue
    stored = table.columns[:, [column]]
    change = np.diff(stored[:, 0]) * within
    rises, falls = (set(goal.ravel()[1:][x]) for x in (change > 0, change < 0))
    if len(rises | falls) >= _GOALS and not _needs_no_goal(batch, stored):
      # What changes only one way may be progress, like a gripper that opens.
      yield column, f'a function of {kind}', min(len(rises), len(falls)) > 1


def _measures(
  batch: relations.Batch, goal: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
  """Yields measures [N] of the gap from the achieved goals to `goal`."""
  gaps = goal - batch.old.achieved
  for gap in gaps.T[:_ENTRIES]:
    yield relations.OFFSET, gap
  for part in dict.fromkeys([range(gaps.shape[1]), *batch.parts[:_PARTS]]):
    for order in (2, 1, np.inf):
      yield relations.DISTANCE, np.linalg.norm(gaps[:, part], order, axis=1)
    if len(part) in (2, 3):
      x, y = gaps[:, part[:2]].T
      for pair in ((y, x), (x, y), (0 - y, 0 - x), (0 - x, 0 - y)):
        yield relations.DIRECTION, np.arctan2(*pair)


def _follows(columns: np.ndarray, measure: np.ndarray) -> np.ndarray:
  """Says which of `columns` [N, W] are a monotone function of `measure`."""
  order = measure.argsort()
  ordered, tied = columns[order], np.diff(measure[order]) == 0
  slack = 1e-4 * np.ptp(ordered, axis=0)
  rises = np.maximum.accumulate(ordered) - ordered <= slack
  falls = ordered - np.minimum.accumulate(ordered) <= slack
  single = np.abs(np.diff(ordered, axis=0)[tied]) <= slack
  return (rises.all(axis=0) | falls.all(axis=0)) & single.all(axis=0)


def _needs_no_goal(batch: relations.Batch, column: np.ndarray) -> bool:
  """Says whether time, or the gap to one fixed point, explains a column."""
  goals = batch.old.goal[np.unique(batch.first)]
  points = [goals.mean(axis=0), 0 * goals[0], *goals]
  return bool(_follows(column, batch.time)[0]) or any(
    _follows(column, measure)[0]
    for point in points
    for _, measure in _measures(batch, point)
  )
