"""Where a layout's goals lie in a flat observation.

Layouts work on NumPy arrays, in place. To use one in a graph, it is shown an
observation whose entries are their own positions.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts
from relabel.planning import vectors


class GoalColumns(NamedTuple):
  """Positions in a flat observation of D numbers, for goals of G numbers.

  Attributes:
    shape: That of one goal.
    achieved: [G].
    desired: [G], or None if the observation holds no goal.
    copies: [D], the entry of the desired goal that each column holds, or -1.
  """

  shape: tuple[int, ...]
  achieved: np.ndarray
  desired: np.ndarray | None
  copies: np.ndarray


def find(layout: layouts.Layout | None, like: nest.Nest) -> GoalColumns:
  """With no layout, the whole observation is the achieved goal."""
  layouts.check(layout)
  count = vectors.size(like)
  if layout is None:
    shape = like.shape[1:] if isinstance(like, np.ndarray) else (count,)
    return GoalColumns(shape, np.arange(count), None, np.full(count, -1))
  # Row 0 finds the positions, and row 1 shows whether that is all there is.
  flat = np.stack([np.arange(count), np.random.default_rng(0).random(count)])
  observation = vectors.unflatten(flat, like, float)
  if isinstance(parts := layout.desired(observation), Mapping | tuple):
    raise errors.InputError(
      'Planning takes a goal of one array, but this one has the parts '
      f'{list(nest.named(parts))}. Name one of them as '
      f'{errors.option("achieved_key")} and {errors.option("desired_key")}.'
    )
  achieved = np.array(layout.achieved(observation))
  desired = np.array(layout.desired(observation))
  shape = desired.shape[1:]
  if achieved.shape != desired.shape:
    raise errors.InputError(
      f'The layout gives achieved goals {achieved.shape[1:]} and desired goals '
      f'{shape}. They must have the same shape.'
    )
  goal = -1 - flat[:, : desired[0].size]
  changed = layouts.set_goal(layout, observation, goal.reshape(2, *shape))
  # Positions from the end of this are those of the goal.
  both = np.concatenate([flat, goal[:, ::-1]], axis=1)
  found = [_positions(x, both) for x in (achieved, desired, changed)]
  return GoalColumns(shape, found[0], found[1], np.maximum(-1 - found[2], -1))


def _positions(result: nest.Nest, source: np.ndarray) -> np.ndarray:
  first, second = vectors.flatten(result)
  if np.isin(first, source[0]).all():
    positions = first.astype(np.int64)
    if np.array_equal(source[1, positions], second):
      return positions
  raise errors.InputError(
    'This layout computes with goals, but planning needs one that only picks '
    'entries of the observation. Pass no layout, and a reward of your own that '
    'reads steps.observation().'
  )
