"""Goals as values: nests of arrays [N, ...], most often a single array."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest

Goals = nest.Nest


def convert(goals: Any) -> Goals:
  """Returns a user's goals as arrays. A list holds rows, not parts."""
  if type(goals) is np.ndarray:
    return goals
  if isinstance(goals, Mapping):
    return {key: convert(part) for key, part in goals.items()}
  if isinstance(goals, tuple) and all(hasattr(x, 'shape') for x in goals):
    return nest.to_numpy(goals)
  if isinstance(goals, list) and goals and isinstance(goals[0], Mapping):
    rows = [nest.map(lambda x: x[None], convert(row)) for row in goals]
    return nest.concatenate(rows)
  return np.asarray(goals)


def parts(goals: Goals) -> list[np.ndarray]:
  return [goals] if isinstance(goals, np.ndarray) else nest.flatten(goals)


def count(goals: Goals) -> int:
  return len(parts(goals)[0])


def shapes(goals: Goals) -> Any:
  """Returns the shape of one goal, or of each of its parts by name."""
  if isinstance(goals, np.ndarray):
    return goals.shape[1:]
  return {name: part.shape[1:] for name, part in nest.named(goals).items()}


def cast(goals: Goals, like: Goals) -> Goals:
  """Returns goals in the nest and the dtypes of the stored goals `like`."""
  single = isinstance(like, np.ndarray)
  if single and isinstance(goals, tuple):
    goals = np.asarray(goals)
  if shapes(goals) != shapes(like):
    raise errors.InputError(
      f'Each new goal has shape {shapes(goals)}, but the goals in the '
      f'observation have {shapes(like)}. Give one goal a row, or correct the '
      f'layout ({errors.option("goal_size")}).'
    )
  if not single:
    given = nest.named(goals)
    pairs = nest.named(like).items()
    return nest.pack(like, [cast(given[name], part) for name, part in pairs])
  if goals.dtype == like.dtype:
    return goals
  with np.errstate(invalid='ignore', over='ignore'):
    result = goals.astype(like.dtype)
  if like.dtype.kind == 'f':
    lost = np.isinf(result) & np.isfinite(goals)
  else:
    lost = result != goals
  if lost.any():
    raise errors.InputError(
      f"The observation's desired goal is {like.dtype}, which can't hold the "
      f'goal value {goals[lost][0]}. Give goals of that type.'
    )
  return result


def first_not_finite(goals: Goals) -> int | None:
  """Returns a row that holds NaN or an infinity, if there is one."""
  for part in parts(goals):
    if part.dtype.kind == 'f' and 0 in np.isfinite(part).tobytes():
      return int(np.argwhere(~np.isfinite(part))[0, 0])
  return None


def flat(part: np.ndarray) -> np.ndarray:
  """Returns one array [N, ...] as [N, size]."""
  return part.reshape(len(part), math.prod(part.shape[1:]))


def keys(goals: Goals) -> np.ndarray:
  """Returns one sortable item for each goal, equal where the goals are."""
  # Adding zero turns minus zero into zero.
  each = [
    x + x.dtype.type(0) if x.dtype.kind == 'f' else x for x in parts(goals)
  ]
  rows = np.hstack([np.ascontiguousarray(flat(x)).view(np.uint8) for x in each])
  return rows.view((np.void, rows.shape[1]))[:, 0]


def differ(a: Goals, b: Goals) -> np.ndarray:
  """Says which goals differ by more than a layout's rounding."""
  result = np.zeros(count(a), bool)
  for x, y in zip(parts(a), parts(b), strict=True):
    same = np.isclose(x, y, 1e-6, 1e-6) if x.dtype.kind == 'f' else x == y
    result |= ~flat(same).all(axis=1)
  return result


def same_types(a: Goals, b: Goals) -> bool:
  """Says whether a goal of one kind is a goal of the other, byte for byte."""
  first, second = [(type(x), *nest.row_types(x).items()) for x in (a, b)]
  return first == second
