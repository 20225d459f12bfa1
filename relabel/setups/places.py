"""Lists the places in an observation where its goals may be."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, values

# A search of columns tries goals of up to this many entries.
_LARGEST_GOAL = 64
# It refuses to try more than so many pairs of an achieved and a desired goal.
_MOST_PAIRS = 4_000_000


def steady(now: np.ndarray, then: np.ndarray) -> np.ndarray:
  """Says which entries of the last axis seldom change, as a goal does."""
  changed = (now != then).reshape(len(now), -1, now.shape[-1]).any(axis=1)
  return changed.sum(axis=0) <= len(now) // 20


def likely_goals(
  now: np.ndarray, then: np.ndarray, achieved: int, size: int
) -> list[int]:
  """Returns where a desired goal may begin, the likeliest place first.

  Args:
    now: The flat observations at which some steps begin.
    then: The observations at which they end.
    achieved: Where the achieved goal begins.
    size: How many entries a goal has.
  """
  free = steady(now, then)
  free[achieved : achieved + size] = False
  reached, ranked = now[..., achieved : achieved + size], []
  for start in range(len(free) - size + 1):
    goal = now[..., start : start + size]
    if (
      free[start : start + size].all()
      and not np.allclose(goal, 0, atol=1e-6)
      and not np.array_equal(goal, reached)
    ):
      # Goals differ between episodes, and tend to lie beside the achieved one.
      fixed = np.isclose(goal, goal[0]).reshape(-1, size).all(axis=0).sum()
      distance = abs(start - achieved)
      ranked.append((fixed == size, distance > size, fixed, distance, start))
  return [start for *_, start in sorted(ranked)]


def by_keys(now: nest.Nest, then: nest.Nest) -> list[layouts.Layout]:
  """Pairs each array of a dictionary that stays with each one that moves."""
  if {'achieved_goal', 'desired_goal'} <= set(getattr(now, 'keys', set)()):
    return [layouts.DictLayout()]
  before, after = nest.named(now), nest.named(then)
  stays = {
    key: values.differ(column, after[key]).sum() <= len(column) // 20
    for key, column in before.items()
    if column.dtype.kind in 'biuf'
  }
  return [
    layouts.DictLayout(achieved, desired)
    for achieved, desired in itertools.permutations(stays, 2)
    if stays[desired]
    and before[achieved].shape == before[desired].shape
    and (before[achieved] != after[achieved]).any()
  ]


def by_steadiness(now: np.ndarray, then: np.ndarray) -> list[layouts.Layout]:
  """Takes each run of steady columns for a goal, with no reward to go by."""
  found: list[layouts.Layout] = []
  width = now.shape[-1]
  for start, stop in _runs(steady(now, then)):
    size = stop - start
    achieved = 0 if size <= start else stop
    if achieved + size <= width and now[..., start:stop].any():
      found.append(_concat(size, achieved, start, width))
  return found


def by_distance(
  now: np.ndarray,
  then: np.ndarray,
  rows: np.ndarray,
  fits: Callable[[np.ndarray], np.ndarray],
) -> Iterator[layouts.Layout]:
  """Yields each pair of runs of columns whose distances may explain some steps.

  Args:
    now: [N, width], the observations at which steps begin.
    then: [N, width], the observations at which they end.
    rows: The few steps whose distances are tried.
    fits: Maps distances [len(rows), C] to whether each of the C is possible.
  """
  width, runs = now.shape[1], _runs(steady(now, then))
  sizes = [stop - start for start, stop in runs]
  if width * sum(n * min(n, _LARGEST_GOAL) for n in sizes) > _MOST_PAIRS:
    raise errors.InputError(
      f'The observation has {width:,} columns, and {sum(sizes):,} of them '
      'could be the goal: too many to search. Pass '
      + errors.option('a ConcatLayout as `layout`.', '--goal_size.')
    )
  moving = np.r_[0, (now != then).any(axis=0).cumsum()]
  goal, reached = now[rows].astype(float), then[rows].astype(float)
  for (start, stop), shift in itertools.product(runs, range(-width, width)):
    desired = np.arange(max(start, -shift), min(stop, width - shift))
    squares = (reached[:, desired + shift] - goal[:, desired]) ** 2
    total = squares
    for size in range(1, min(len(desired), abs(shift), _LARGEST_GOAL) + 1):
      if size > 1:
        total = total[:, :-1] + squares[:, size - 1 :]
      for first in desired[np.flatnonzero(fits(np.sqrt(total)))].tolist():
        if moving[first + shift + size] > moving[first + shift]:
          yield _concat(size, first + shift, first, width)


def _concat(
  size: int, achieved: int, desired: int, width: int
) -> layouts.ConcatLayout:
  last = desired + size == width and achieved < desired
  return layouts.ConcatLayout(
    size, achieved, desired_start=None if last else desired
  )


def _runs(mask: np.ndarray) -> list[tuple[int, int]]:
  """Returns where each run of true values begins and ends."""
  edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
  return list(zip(edges[::2], edges[1::2], strict=True))
