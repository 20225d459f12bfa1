"""Asks an environment's functions about made-up goals, to learn their kind."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import goal_functions, stand_ins, values
from relabel.goals.goal_functions import Batch, GoalFunction

# Moves that take a goal out of reach. There are several, since a goal may be
# an angle or a lower bound.
_FAR = (100_223, -100_223, 1151, -1151, 37, -37)
# Moves from well within any tolerance to well beyond it.
_LADDER = np.geomspace(1e-4, 1e2, 49)
# A sparse reward may pay in stages, or for each of a few objects.
_MOST_SPARSE_VALUES = 4
_PROBED_ROWS = 8


def is_sparse(reward: GoalFunction, batch: Batch) -> bool:
  """Says whether `compute_reward` pays few values as its goal moves away.

  Args:
    reward: The environment's `compute_reward`.
    batch: Real steps, at least one.

  Raises:
    InputError: If it pays the same whatever goal it is given, or pays for
      the old goal's success.
  """
  count = values.count(batch[1])
  rows = np.unique(np.linspace(0, count - 1, _PROBED_ROWS).astype(int))
  steps = [nest.take(batch, np.r_[row]) for row in rows]
  real = [step[side] for side in (0, 1) for step in steps]
  infos = [step[2] for step in steps] * 2
  cases = list(zip(real, infos, strict=True))
  cases += [(real[0], info) for info in _other_infos(infos[0])]
  for key in goal_functions.STALE.intersection(infos[0]):
    flags = _other_infos({key: infos[0][key]})
    if len({reward.once((real[0], real[0], infos[0] | x)) for x in flags}) > 1:
      raise goal_functions.stale_info('compute_reward', key)
  judged = False
  for achieved, info in cases:
    moved = [_moved(achieved, move) for move in (0, *_LADDER, *_FAR)]
    paid = list(_answers(reward, achieved, moved, info))
    refused = len(paid) < len(moved)
    if refused or len(np.unique(paid)) < 2:
      paid += _answers(reward, achieved, real, info)
    if (kinds := len(np.unique(paid))) > 1:
      return kinds <= _MOST_SPARSE_VALUES
    judged = judged or not refused
  if judged:
    raise errors.InputError(
      "The environment's compute_reward pays the same whatever desired_goal "
      'it is given, so copies would be paid for the old goal. '
      + goal_functions.USE_THE_ARGUMENTS
    )
  return True


def whatever_the_goal(
  fn: GoalFunction, batch: Batch, answers: np.ndarray, rows: np.ndarray
) -> np.ndarray:
  """Returns the `rows` whose answer stays however far away the goal is."""
  judged = False
  for move in _FAR:
    if not len(rows):
      break
    achieved, desired, infos = nest.take(batch, rows)
    with contextlib.suppress(errors.InputError):  # There is no such goal.
      far = fn((achieved, _moved(desired, move), infos), len(rows))
      rows, judged = rows[far == answers[rows]], True
  return rows if judged else rows[:0]


def marks_goals(ends: GoalFunction, batch: Batch) -> bool:
  """Says whether `compute_terminated` is ever true for reaching the goal."""
  *goals, infos = nest.take(batch, np.arange(1))
  for info in (infos, *_other_infos(infos)):
    for goal in reversed(goals):
      step = goal, goal, info
      answer = np.array([ends.once(step)])
      if answer[0] and not len(whatever_the_goal(ends, step, answer, np.r_[0])):
        return True
  return False


def ends_at_goal(
  compute_terminated: Callable[..., Any], space: Any
) -> bool | None:
  """Says whether reaching a goal of a Gymnasium space ends the episode."""
  space = copy.deepcopy(space)
  space.seed(0)
  goals = [space.sample() for _ in range(_PROBED_ROWS)]
  shapes = {np.shape(leaf) for leaf in nest.flatten(goals[0])}
  made: stand_ins.Made = {}
  info = goal_functions.Info()
  info.asked = set()

  def ends(goal: Any, move: int) -> bool:
    fn = stand_ins.of(compute_terminated, made)
    return bool(fn(_moved(goal, 0), _moved(goal, move), info))

  found = set()
  for goal in goals:
    with contextlib.suppress(Exception):  # It may need a running episode.
      if not ends(goal, 0):
        found.add(False)
      elif not all(ends(goal, move) for move in _FAR):  # It is no crash.
        found.add(True)
  # A function that looks at the info, or at an array that may be the
  # environment's own goal, may say no only because this goal is made up.
  arrays = [x for x in made.values() if isinstance(x, np.ndarray)]
  if info.asked or any(array.shape in shapes for array in arrays):
    found.discard(False)
  return found.pop() if len(found) == 1 else None


def _other_infos(infos: dict[str, Any]) -> list[dict[str, Any]]:
  """Makes up infos, since a step's own may fix its outcome, as a crash does."""
  return [nest.map(x, infos) for x in (np.zeros_like, np.ones_like) if infos]


def _answers(
  fn: GoalFunction, achieved: nest.Nest, goals: list[nest.Nest], info: Any
) -> Iterator[float]:
  """Yields the answer for each goal that the function accepts."""
  for goal in goals:
    with contextlib.suppress(errors.InputError), np.errstate(all='ignore'):
      yield fn.once((achieved, goal, info))


def _moved(goal: nest.Nest, move: float) -> Any:
  return nest.map(functools.partial(_add, move), goal)


def _add(move: float, part: Any) -> np.ndarray:
  part = np.asarray(part)
  if part.dtype == bool:
    return part ^ bool(move)
  whole = part.dtype.kind in 'iu'
  with np.errstate(over='ignore'):
    return part + np.array(int(move) if whole else move).astype(part.dtype)
