"""A layout for observations with entries that move with the goal."""

from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, reprs, values


class OffsetLayout(reprs.AsCode):
  """Some entries are an affine function of the goal, like `goal - position`.

  `set_goal` adds `scale` times the change of the goal to these entries, and
  then lets `layout` write the goal. For several runs of entries, nest one
  `OffsetLayout` in another. For a stack, put them inside the `StackedLayout`.

  Args:
    layout: Where the goals are.
    start: Where the entries begin, on the last axis of their array.
    key: The key or path of that array; None if the observation is one array.
    scale: A number, if there is one entry for each of the goal's: 1 for
      `goal - position`, and -1 for `position - goal`. Otherwise a matrix
      [entries, goal size]. A goal of several arrays counts as their entries end
      to end, in the order of their sorted keys.
  """

  def __init__(
    self,
    layout: layouts.Layout,
    start: int,
    *,
    key: str | None = None,
    scale: Any = 1.0,
  ) -> None:
    layouts.check(layout, required=True)
    if isinstance(layout, layouts.StackedLayout):
      raise errors.InputError(
        'Each frame of a stack has its own offset. Put the OffsetLayout inside '
        'the StackedLayout, and give it the columns of one frame.'
      )
    self.layout = layout
    self.start = errors.whole_number('start', start, 0)
    self.key = key
    try:
      matrix = np.array(scale, float)
    except (TypeError, ValueError):
      matrix = np.array(np.nan)
    if matrix.ndim not in (0, 2) or not np.isfinite(matrix).all():
      raise errors.InputError(
        'scale must be a finite number, or a matrix [entries, goal size] of '
        f'them; got {scale!r}.'
      )
    self.scale: Any = matrix if matrix.ndim else float(matrix)

  def achieved(self, observation: nest.Nest) -> Any:
    return self.layout.achieved(observation)

  def desired(self, observation: nest.Nest) -> Any:
    return self.layout.desired(observation)

  def set_goal(self, observation: nest.Nest, goal: Any) -> nest.Nest:
    array = self._array(observation)
    old = values.convert(self.layout.desired(observation))
    if isinstance(old, np.ndarray) and old.ndim == array.ndim:
      change = np.subtract(goal, old, dtype=float)
    else:
      change = vectors(goal) - vectors(old)
    if not np.ndim(self.scale):
      change *= self.scale
    elif (size := values.flat(change).shape[1]) == np.shape(self.scale)[1]:
      change = values.flat(change) @ np.transpose(self.scale)
    else:
      raise errors.InputError(
        f"OffsetLayout's scale has shape {np.shape(self.scale)}, but a goal "
        f'has {size} entries. Give it a column for each.'
      )
    entries = array[..., self.start : self.start + change.shape[-1]]
    if entries.shape != change.shape:
      raise errors.InputError(
        f'OffsetLayout needs entries of shape {change.shape[1:]} from column '
        f'{self.start} on, but {self.key or "the observation"} has shape '
        f'{array.shape[1:]}. Correct its start, key or scale.'
      )
    self._add(entries, change)
    return layouts.set_goal(self.layout, observation, goal)

  def _array(self, observation: nest.Nest) -> np.ndarray:
    """Returns a view of the array, in which a scalar is one column."""
    if self.key is not None:
      observation = nest.field(observation, self.key)
    elif not isinstance(observation, np.ndarray):
      raise errors.InputError(
        f'The observation has the fields {list(nest.named(observation))}. Give '
        'OffsetLayout the key of the one that moves with the goal.'
      )
    return observation[:, None] if observation.ndim == 1 else observation

  def _add(self, entries: np.ndarray, change: np.ndarray) -> None:
    result = entries + change
    if entries.dtype.kind != 'f':
      with np.errstate(invalid='ignore'):
        whole = np.rint(result).astype(entries.dtype)
      if (lost := np.abs(whole - result) > 1e-3).any():
        raise errors.InputError(
          f"OffsetLayout's entries are {entries.dtype}, which can't hold "
          f'{result[lost][0]}, their value under a new goal. Correct its '
          'start, key or scale, or store the observation as floats.'
        )
      result = whole
    # Adding zero would turn minus zero into zero.
    np.copyto(entries, result, 'same_kind', where=change != 0)


def vectors(goals: values.Goals) -> np.ndarray:
  """Returns goals as float64 [N, size], in the order that `scale` uses."""
  parts = [values.flat(part) for part in values.parts(goals)]
  return np.concatenate(parts, axis=1, dtype=float)
