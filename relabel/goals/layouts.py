"""Layouts: where an observation keeps its achieved and its desired goal."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from relabel.episodes import errors, nest

# A layout's `achieved` or `desired`.
Finder = Callable[[nest.Nest], np.ndarray]


class Layout(Protocol):
  """Finds goals in observations [N, ...]. A goal is one array [N, ...]."""

  def achieved(self, observation: nest.Nest) -> np.ndarray:
    """Returns the goal that each observation has reached."""

  def desired(self, observation: nest.Nest) -> np.ndarray:
    """Returns the goal that each observation is asked to reach."""

  def set_goal(self, observation: nest.Nest, goal: np.ndarray) -> nest.Nest:
    """Sets the desired goal and all that depends on it; returns the result.

    Args:
      observation: A copy, which may be changed in place.
      goal: The new desired goal of each observation.
    """


class ConcatLayout:
  """Goals are columns of one array, by default `[achieved ... | desired]`.

  Args:
    goal_size: A goal is this many entries of the last axis, which may be the
      channels of stacked images.
    achieved_start: Where, on that axis, the achieved goal begins.
    desired_start: Where the desired goal begins; by default it ends the axis.
  """

  def __init__(
    self,
    goal_size: int,
    achieved_start: int = 0,
    *,
    desired_start: int | None = None,
  ) -> None:
    self.goal_size = errors.whole_number('goal_size', goal_size)
    self.achieved_start = errors.whole_number(
      'achieved_start', achieved_start, 0
    )
    self.desired_start = desired_start
    if desired_start is not None:
      self.desired_start = errors.whole_number(
        'desired_start', desired_start, 0
      )
      if abs(desired_start - achieved_start) < goal_size:
        raise errors.InputError(
          f'With goal_size {goal_size}, the goals at achieved_start '
          f'{achieved_start} and desired_start {desired_start} overlap. Give '
          'the column at which each begins.'
        )

  def achieved(self, observation: nest.Nest) -> np.ndarray:
    start = self.achieved_start
    return self._checked(observation)[..., start : start + self.goal_size]

  def desired(self, observation: nest.Nest) -> np.ndarray:
    start = self.desired_start
    if start is None:
      return self._checked(observation)[..., -self.goal_size :]
    return self._checked(observation)[..., start : start + self.goal_size]

  def set_goal(self, observation: nest.Nest, goal: np.ndarray) -> nest.Nest:
    nest.assign(self.desired(observation), goal)
    return observation

  def _checked(self, observation: nest.Nest) -> np.ndarray:
    if not isinstance(observation, np.ndarray):
      raise errors.InputError(
        'goal_size is for an observation that is one array, but this one has '
        f'the fields {list(nest.named(observation))}. Name the goals with '
        'achieved_key and desired_key (DictLayout).'
      )
    width = observation.shape[-1] if observation.ndim > 1 else 1
    start = self.desired_start
    if start is None:
      start = self.achieved_start + self.goal_size
    if max(self.achieved_start, start) + self.goal_size > width:
      also = self.desired_start and f' and desired_start {start}'
      raise errors.InputError(
        f'The observation has {width} columns: too few for an achieved and a '
        f'desired goal of goal_size {self.goal_size} with achieved_start '
        f'{self.achieved_start}{also or ""}. Set goal_size to the length of '
        'one goal.'
      )
    return observation


class DictLayout:
  """Goals are entries of a dictionary, as in Gymnasium's goal environments.

  Args:
    achieved_key: A key, or a path like `goals/achieved`.
    desired_key: The same, or several if the goal is stored more than once. The
      first is read, and all are written.
  """

  def __init__(
    self,
    achieved_key: str = 'achieved_goal',
    desired_key: str | Sequence[str] = 'desired_goal',
  ) -> None:
    self.achieved_key = achieved_key
    self.desired_key = desired_key
    self._desired_keys = (
      [desired_key] if isinstance(desired_key, str) else list(desired_key)
    )
    if not self._desired_keys or achieved_key in self._desired_keys:
      raise errors.InputError(
        'achieved_key and desired_key must name different fields; got '
        f'{achieved_key!r} and {desired_key!r}.'
      )

  def achieved(self, observation: nest.Nest) -> np.ndarray:
    return nest.field(observation, self.achieved_key)

  def desired(self, observation: nest.Nest) -> np.ndarray:
    return nest.field(observation, self._desired_keys[0])

  def set_goal(self, observation: nest.Nest, goal: np.ndarray) -> nest.Nest:
    for column in self._goal_columns(observation, goal):
      nest.assign(column, goal)
    return observation

  def _goal_columns(
    self, observation: nest.Nest, goal: np.ndarray
  ) -> Iterator[np.ndarray]:
    for key in self._desired_keys:
      column = nest.field(observation, key)
      if column.shape[1:] != goal.shape[1:]:
        raise errors.InputError(
          f'The desired_key {key!r} has shape {column.shape[1:]}, but goals '
          f'have {goal.shape[1:]}. List only fields that hold the goal.'
        )
      yield column


class StackedLayout:
  """Observations are stacks of frames [N, history, ...], the newest last.

  That is what `HistoryWrapper` and `FrameStackObservation` give. Goals are read
  from the newest frame, and written to every frame.

  Args:
    layout: That of one frame.
  """

  def __init__(self, layout: Layout) -> None:
    errors.instance('layout', layout, 'achieved', 'desired', 'set_goal')
    self.layout = layout

  def achieved(self, observation: nest.Nest) -> np.ndarray:
    return self.layout.achieved(self._newest(observation))

  def desired(self, observation: nest.Nest) -> np.ndarray:
    return self.layout.desired(self._newest(observation))

  def set_goal(self, observation: nest.Nest, goal: np.ndarray) -> nest.Nest:
    count, history = self._outer(observation)
    frames = nest.map(
      lambda x: x.reshape(count * history, *x.shape[2:]), observation
    )
    frames = set_goal(self.layout, frames, goal.repeat(history, axis=0))
    return nest.map(lambda x: x.reshape(count, history, *x.shape[1:]), frames)

  def _newest(self, observation: nest.Nest) -> nest.Nest:
    self._outer(observation)
    return nest.map(lambda x: x[:, -1], observation)

  def _outer(self, observation: nest.Nest) -> tuple[int, int]:
    shapes = {x.shape[:2] for x in nest.flatten(observation)}
    flat = isinstance(observation, np.ndarray) and observation.ndim < 3
    if flat or len(shapes) > 1 or len(outer := shapes.pop()) < 2:
      raise errors.InputError(
        'A stack has one history axis at the front of every field, but this is '
        f'{nest.row_types({"observation": observation})}. Stack the frames '
        'last, after any wrapper that flattens or adds to them.'
      )
    return outer


def check(layout: Layout | None) -> None:
  if layout is not None:
    errors.instance('layout', layout, 'achieved', 'desired', 'set_goal')


def set_goal(
  layout: Layout, observation: nest.Nest, goal: np.ndarray
) -> nest.Nest:
  """Calls `layout.set_goal`, and checks that no field changes its type."""
  if type(layout) in (ConcatLayout, DictLayout):
    return layout.set_goal(observation, goal)
  before = nest.row_types({'observation': observation})
  result = layout.set_goal(observation, goal.copy())
  name = f'{type(layout).__name__}.set_goal'
  if result is None:
    raise errors.InputError(f'{name} must return the observation, not None.')
  result = nest.to_numpy(result)
  after = nest.row_types({'observation': result})
  if problem := nest.differences(after, before):
    raise errors.InputError(
      f"{name} changed the observation's type: {problem}. Keep every field, "
      'shape and dtype.'
    )
  return result


def put_goals(
  layout: Layout, observation: nest.Nest, rows: np.ndarray, goal: np.ndarray
) -> None:
  """Gives `rows` [M] of the observations the goals [M, ...], in place."""
  if type(layout) is ConcatLayout:
    nest.put_rows(layout.desired(observation), rows, goal)
  elif type(layout) is DictLayout:
    for column in layout._goal_columns(observation, goal):
      nest.put_rows(column, rows, goal)
  elif len(rows):
    new = nest.named(set_goal(layout, nest.take(observation, rows), goal))
    for name, column in nest.named(observation).items():
      nest.put_rows(column, rows, new[name])
