"""What a goal classifier sees of a step."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, offsets, source
from relabel.goals import values as values_lib
from relabel.learned import models


class View:
  """Turns observations [N, ...] into inputs. See `GoalClassifier`."""

  def __init__(
    self,
    layout: layouts.Layout | None,
    keys: Iterable[str] | None,
    columns: Iterable[int] | None,
    use_action: bool,
    goal_index: str | int | None,
    num_goals: int | None,
  ) -> None:
    layouts.check(layout)
    self.layout = layout
    self.keys = _listed('keys', keys, str)
    self.columns = _listed('columns', columns, int)
    self.use_action = bool(use_action)
    self.goal_index = goal_index
    if (goal_index is None) != (num_goals is None):
      raise errors.InputError('Pass goal_index and num_goals together.')
    if goal_index is not None:
      kind = str if isinstance(goal_index, str) else int
      self.goal_index = _listed('goal_index', [goal_index], kind)[0]
    self.num_goals = errors.whole_number(
      'num_goals', 1 if num_goals is None else num_goals
    )
    if layout is not None and keys is not None:
      raise errors.InputError(
        'With a layout the classifier sees only the goals, so keys has no use. '
        'Pick entries of a goal with columns.'
      )

  def inputs(
    self, before: nest.Nest, action: nest.Nest, after: nest.Nest
  ) -> models.Inputs:
    """Returns the inputs of steps. The goal is read `before` the move."""
    if self.layout is None:
      return self._with_action(self._state(after), action)
    achieved, desired = self.layout.achieved(after), self.layout.desired(before)
    return self.pair(achieved, desired, action)

  def pair(
    self, achieved: Any, desired: Any, action: nest.Nest
  ) -> models.Inputs:
    """Returns the inputs for two goals, joined along their last axis.

    A goal of one array gives the input `goals`, and a goal of several gives
    `goals/PART` for each part.
    """
    achieved, desired = map(values_lib.convert, (achieved, desired))
    shapes = values_lib.shapes(achieved), values_lib.shapes(desired)
    if shapes[0] != shapes[1]:
      raise errors.InputError(
        f'The achieved goal has shape {shapes[0]}, but the desired goal has '
        f'{shapes[1]}. Give both goals the same parts and shapes.'
      )
    first, second = (nest.named({'goals': x}) for x in (achieved, desired))
    if self.columns is not None and len(first) > 1:
      raise errors.InputError(
        f'{errors.option("columns", "--entries")} picks from a goal of one '
        f'array, but this goal has the parts {list(shapes[0])}. Leave it out, '
        'and name only the parts that count in the layout.'
      )
    inputs = {
      name: np.concatenate(
        [self._cut(_wide(goal[name])) for goal in (first, second)], axis=-1
      )
      for name in first
    }
    return self._with_action(inputs, action)

  def index(self, observation: nest.Nest) -> np.ndarray:
    """Returns each observation's goal index, int64 [N]."""
    key = self.goal_index
    if key is None:
      return np.zeros(values_lib.count(observation), np.int64)
    if isinstance(key, str):
      values = _wide(nest.field(observation, key))
    else:
      values = _columns(_single(observation, 'goal_index'), [key], 'goal_index')
    if values.shape[1:] != (1,) or values.dtype.kind not in 'biuf':
      raise errors.InputError(
        f'The goal_index {key!r} is {values.dtype}{list(values.shape[1:])}. '
        'Name a field with one number for each frame.'
      )
    if (bad := ~np.isin(values, np.arange(self.num_goals))).any():
      raise errors.InputError(
        f'The goal_index {key!r} holds {values[bad][0]}, but must be a whole '
        f'number below num_goals, {self.num_goals}.'
      )
    return values[:, 0].astype(np.int64)

  def settings(self) -> dict[str, Any]:
    """Returns the arguments as JSON can hold them; see `restore_layout`."""
    return {
      'layout': saved_layout(self.layout),
      'keys': self.keys,
      'columns': self.columns,
      'use_action': self.use_action,
      'goal_index': self.goal_index,
      'num_goals': None if self.goal_index is None else self.num_goals,
    }

  def _state(self, observation: nest.Nest) -> dict[str, np.ndarray]:
    if self.keys is None:
      named = nest.named({'observation': observation})
      named.pop(f'observation/{self.goal_index}', None)
    else:
      named = {
        f'observation/{k}': nest.field(observation, k) for k in self.keys
      }
    if self.columns is not None and len(named) != 1:
      raise errors.InputError(
        f'columns picks from one array, but there are {list(named)}. Name one '
        'with keys.'
      )
    if self.columns is None and isinstance(self.goal_index, int):
      rows = _single(observation, 'goal_index')
      _columns(rows[:0], [self.goal_index], 'goal_index')
      return {'observation': np.delete(rows, self.goal_index, axis=-1)}
    return {name: self._cut(_wide(rows)) for name, rows in named.items()}

  def _cut(self, rows: np.ndarray) -> np.ndarray:
    if self.columns is None:
      return rows
    return _columns(rows, self.columns, 'columns')

  def _with_action(
    self, inputs: dict[str, np.ndarray], action: nest.Nest
  ) -> models.Inputs:
    if self.use_action:
      inputs.update(nest.named({'action': nest.map(_wide, action)}))
    return inputs


def saved_layout(layout: layouts.Layout | None) -> Any:
  """Returns a layout as JSON can hold it, or 'own' for the user's."""
  # A subclass may hold code of its own, which no file can.
  if type(layout) is layouts.StackedLayout:
    inner = saved_layout(layout.layout)
    return inner if inner == 'own' else ['stacked', inner]
  if type(layout) is offsets.OffsetLayout:
    inner, scale = saved_layout(layout.layout), np.array(layout.scale).tolist()
    saved = ['offset', inner, layout.start, layout.key, scale]
    return inner if inner == 'own' else saved
  if type(layout) is layouts.ConcatLayout:
    start = [] if layout.desired_start is None else [layout.desired_start]
    return ['concat', layout.goal_size, layout.achieved_start, *start]
  if type(layout) is layouts.DictLayout:
    # A reader that knows only one achieved key must not take several.
    kind = 'dict' if isinstance(layout.achieved_key, str) else 'parts'
    keys = layout.achieved_key, layout.desired_key
    return [kind, *[key if isinstance(key, str) else list(key) for key in keys]]
  return None if layout is None else 'own'


def restore_layout(saved: Any) -> layouts.Layout | None:
  if saved == 'own':
    raise errors.InputError(
      'The file does not hold the layout, as when a model is saved with a '
      'layout of your own. In Python, pass the same layout again: '
      'learned.load(..., layout=...).'
    )
  match saved:
    case None:
      return None
    case ['stacked', inner]:
      return layouts.StackedLayout(source.required(restore_layout(inner)))
    case ['offset', inner, start, key, scale]:
      layout = source.required(restore_layout(inner))
      return offsets.OffsetLayout(layout, start, key=key, scale=scale)
    case ['concat', size, achieved, desired]:
      return layouts.ConcatLayout(size, achieved, desired_start=desired)
    case ['parts', achieved, desired]:
      return layouts.DictLayout(achieved, desired)
  kinds = {'concat': layouts.ConcatLayout, 'dict': layouts.DictLayout}
  return kinds[saved[0]](*saved[1:])


def _wide(rows: np.ndarray) -> np.ndarray:
  return rows[:, None] if rows.ndim == 1 else rows


def _single(observation: nest.Nest, name: str) -> np.ndarray:
  if not isinstance(observation, np.ndarray):
    raise errors.InputError(
      f'{name} is a column, but the observation has the fields '
      f'{list(nest.named(observation))}. Name one of them.'
    )
  return _wide(observation)


def _columns(rows: np.ndarray, columns: list[int], name: str) -> np.ndarray:
  width = rows.shape[-1]
  if not all(-width <= column < width for column in columns):
    raise errors.InputError(
      f'{name} is {columns}, but the last axis has only {width} entries.'
    )
  return rows[..., columns]


def _listed(name: str, values: Any, kind: type) -> Any:
  """Returns a list of plain `kind`, or None for None."""
  if values is None:
    return None
  many = isinstance(values, Iterable) and not isinstance(values, str)
  result = [
    value.item() if isinstance(value, np.generic) else value
    for value in (values if many else [values])
  ]
  if not result or not all(type(value) is kind for value in result):
    what = 'keys of the observation' if kind is str else 'positions on an axis'
    raise errors.InputError(f'{name} must give {what}; got {values!r:.80}.')
  return result
