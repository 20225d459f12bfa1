"""Layouts: where an observation keeps its achieved and its desired goal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import reprs, values

# Views of an observation, each with the number of the goal's part in it.
Slots = list[tuple[np.ndarray, int]]


class Layout(Protocol):
  """Finds goals in observations [N, ...]: an array [N, ...], or a nest."""

  def achieved(self, observation: nest.Nest) -> Any:
    """Returns the goal that each observation has reached."""

  def desired(self, observation: nest.Nest) -> Any:
    """Returns the goal that each observation is asked to reach."""

  def set_goal(self, observation: nest.Nest, goal: Any) -> nest.Nest:
    """Sets the desired goal and all that depends on it; returns the result.

    Args:
      observation: A copy, which may be changed in place.
      goal: The new desired goal of each observation.
    """


class Views(NamedTuple):
  """Views of an observation, for a layout that does nothing but copy bytes.

  Attributes:
    achieved: The achieved goal.
    desired: The desired goal.
    slots: Every place that `set_goal` writes to.
    padding: If one of these is zero in a frame, only `set_goal` itself knows
      which slots get the goal.
  """

  achieved: values.Goals
  desired: values.Goals
  slots: Slots
  padding: Sequence[np.ndarray] = ()


class Editable(reprs.AsCode):
  """A built-in layout. Samplers find its `Views` again after any edit."""

  edits = 0

  def __setattr__(self, name: str, value: Any) -> None:
    Editable.edits += name in vars(self)
    super().__setattr__(name, value)


class _Slotted(Editable):
  """A layout that only copies the goal into some slots."""

  def _slots(self, observation: nest.Nest, goal: Any = None) -> Slots:
    raise NotImplementedError

  def _views(self: Any, observation: nest.Nest) -> Views | None:
    goals = self.achieved(observation), self.desired(observation)
    return Views(*goals, self._slots(observation))

  def set_goal(self, observation: nest.Nest, goal: Any) -> nest.Nest:
    parts = values.parts(goal)
    for slot, part in self._slots(observation, goal):
      nest.assign(slot, parts[part])
    return observation


class ConcatLayout(_Slotted):
  """Goals are columns of one array, by default `[achieved ... | desired]`.

  Args:
    goal_size: A goal is this many entries of the last axis, which may be the
      channels of stacked images.
    achieved_start: Where, on that axis, the achieved goal begins.
    desired_start: Where the desired goal begins; by default it ends the axis.
  """

  desired_start: int | None = None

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
          f'With {errors.option("goal_size")} {goal_size}, the goals at '
          f'{errors.option("achieved_start")} {achieved_start} and '
          f'{errors.option("desired_start")} {desired_start} overlap. Give the '
          'column at which each begins.'
        )

  def achieved(self, observation: nest.Nest) -> np.ndarray:
    return self._columns(observation, self.achieved_start)

  def desired(self, observation: nest.Nest) -> np.ndarray:
    return self._columns(observation, self.desired_start)

  def _slots(self, observation: nest.Nest, goal: Any = None) -> Slots:
    return [(self.desired(observation), 0)]

  def _columns(self, observation: nest.Nest, first: int | None) -> np.ndarray:
    if not isinstance(observation, np.ndarray):
      raise errors.InputError(
        f'{errors.option("goal_size")} is for an observation that is one '
        f'array, but this one has the fields {list(nest.named(observation))}. '
        f'Name the goals with {errors.option("achieved_key")} and '
        f'{errors.option("desired_key")} (DictLayout).'
      )
    width = observation.shape[-1] if observation.ndim > 1 else 1
    start = self.desired_start
    if start is None:
      start = self.achieved_start + self.goal_size
    if max(self.achieved_start, start) + self.goal_size > width:
      given = self.desired_start is not None
      also = f' and {errors.option("desired_start")} {start}' if given else ''
      raise errors.InputError(
        f'The observation has {width} columns: too few for an achieved and a '
        f'desired goal of {errors.option("goal_size")} {self.goal_size} with '
        f'{errors.option("achieved_start")} {self.achieved_start}{also}. Set '
        f'{errors.option("goal_size")} to the length of one goal.'
      )
    first = width - self.goal_size if first is None else first
    return observation[..., first : first + self.goal_size]


class DictLayout(_Slotted):
  """Goals are entries of a dictionary, as in Gymnasium's goal environments.

  Args:
    achieved_key: A key, or a path like `goals/achieved`, of an array or of a
      dictionary of them. A list makes the goal a dictionary with those keys.
    desired_key: The same, and for a list one for each achieved key. Beside a
      single achieved key, a list means that the goal is stored more than once:
      the first is read, and all are written.
  """

  def __init__(
    self,
    achieved_key: str | Sequence[str] = 'achieved_goal',
    desired_key: str | Sequence[str] = 'desired_goal',
  ) -> None:
    self.achieved_key = achieved_key
    self.desired_key = desired_key
    achieved, desired = _listed(achieved_key), _listed(desired_key)
    every = achieved + list(set(desired))
    if not (achieved and desired) or len(set(every)) < len(every):
      raise errors.InputError(
        f'{errors.option("achieved_key")} and {errors.option("desired_key")} '
        f'must name different fields; got {achieved_key!r} and {desired_key!r}.'
      )
    if len(achieved) > 1 and len(set(desired)) != len(achieved):
      raise errors.InputError(
        f'The goal has the parts {achieved}, so give a '
        f'{errors.option("desired_key")} for each, in that order; got '
        f'{desired_key!r}.'
      )

  @property
  def _keys(self) -> tuple[Any, list[Any]]:
    """The achieved goal and each desired one, as nests of keys."""
    achieved, desired = _listed(self.achieved_key), _listed(self.desired_key)
    if not isinstance(self.achieved_key, list | tuple):
      return achieved[0], desired
    each = [desired] if len(achieved) > 1 else [[key] for key in desired]
    named = [dict(zip(achieved, keys, strict=True)) for keys in each]
    return {key: key for key in achieved}, named

  def achieved(self, observation: nest.Nest) -> Any:
    return _find(observation, self._keys[0])

  def desired(self, observation: nest.Nest) -> Any:
    return _find(observation, self._keys[1][0])

  def _slots(self, observation: nest.Nest, goal: Any = None) -> Slots:
    found: Slots = []
    for key in self._keys[1]:
      stored = _find(observation, key)
      goal = stored if goal is None else goal
      if stored is not goal and values.shapes(stored) != values.shapes(goal):
        raise errors.InputError(
          f'The {errors.option("desired_key")} {key!r} has shape '
          f'{values.shapes(stored)}, but goals have {values.shapes(goal)}. '
          'List only fields that hold one.'
        )
      found += [(slot, i) for i, slot in enumerate(values.parts(stored))]
    return found


def _listed(keys: str | Sequence[str]) -> list[str]:
  many = not isinstance(keys, str) and isinstance(keys, Iterable)
  return list(keys) if many else [keys]  # type: ignore[list-item]


def _find(observation: nest.Nest, key: str | dict[str, str]) -> values.Goals:
  """Returns the array, or the dictionary of arrays, that a path names."""
  if isinstance(key, dict):
    return {name: _find(observation, path) for name, path in key.items()}
  if type(observation) is dict and type(observation.get(key)) is np.ndarray:
    return observation[key]
  found = observation
  try:
    for name in (
      [key] if key in getattr(found, 'keys', tuple)() else key.split('/')
    ):
      found = (
        found[name] if isinstance(found, Mapping) else found._asdict()[name]
      )
  except (AttributeError, LookupError, TypeError):
    return nest.field(observation, key)
  return found


class StackedLayout(Editable):
  """Observations are stacks of frames [N, history, ...], the newest last.

  That is what `HistoryWrapper` and `FrameStackObservation` give. Goals are read
  from the newest frame, and written to every frame but the padding: leading
  frames of zeros stay zeros, as they would in the environment. If the stored
  goal is itself all zeros, such frames may be real, and they get the new goal.

  Args:
    layout: That of one frame.
  """

  def __init__(self, layout: Layout) -> None:
    check(layout, required=True)
    self.layout = layout

  def achieved(self, observation: nest.Nest) -> Any:
    return self.layout.achieved(self.newest(observation))

  def desired(self, observation: nest.Nest) -> Any:
    return self.layout.desired(self.newest(observation))

  def set_goal(self, observation: nest.Nest, goal: Any) -> nest.Nest:
    frames = _frames(observation)
    padded = _zero_rows(frames[0], np.arange(values.count(observation)))
    if len(padded):
      stored = values.convert(self.layout.desired(frames[-1]))
      padded = np.setdiff1d(padded, _zero_rows(stored, padded), True)
    for frame in frames:
      if len(padded := _zero_rows(frame, padded)):
        real = np.delete(np.arange(values.count(frame)), padded)
        put_goals(self.layout, frame, real, nest.take(goal, real))
      else:
        columns = nest.named(frame)
        new = nest.named(set_goal(self.layout, frame, goal))
        for name, column in columns.items():
          if new[name] is not column:
            column[...] = new[name]
    return observation

  def _views(self, observation: nest.Nest) -> Views | None:
    each: Any = [views(self.layout, frame) for frame in _frames(observation)]
    if each[0] is None:
      return None
    slots = [slot for frame in each for slot in frame.slots]
    return Views(each[-1].achieved, each[-1].desired, slots, [slots[0][0]])

  def newest(self, observation: nest.Nest) -> nest.Nest:
    """Returns a view of the newest frame of each stack."""
    return _frames(observation, [-1])[0]


def _zero_rows(arrays: nest.Nest, rows: np.ndarray) -> np.ndarray:
  """Returns those of `rows` in which every number is zero."""
  for array in values.parts(arrays) if len(rows) else ():
    if array.dtype.kind in 'biuf' and array.size:
      # One entry rules out most rows, without a pass over whole images.
      rows = rows[array[(rows, *[-1] * (array.ndim - 1))] == 0]
      rows = rows[~values.flat(array[rows]).any(axis=1)]
  return rows


def _frames(stack: nest.Nest, times: Sequence[int] = ()) -> list[nest.Nest]:
  """Returns views of some frames of stacks; by default of all."""
  lengths = {x.shape[1:2] for x in values.parts(stack)}
  flat = isinstance(stack, np.ndarray) and stack.ndim < 3
  if flat or len(lengths) > 1 or () in lengths:
    raise errors.InputError(
      'A stack has one history axis at the front of every field, but this is '
      f'{nest.row_types({"observation": stack})}. Stack the frames last, after '
      'any wrapper that flattens or adds to them.'
    )
  times = times or range(*lengths.pop())
  return [nest.map(lambda x, t=t: x[:, t], stack) for t in times]  # type: ignore[misc]


def check(layout: Layout | None, *, required: bool = False) -> None:
  if required or layout is not None:
    errors.instance('layout', layout, 'achieved', 'desired', 'set_goal')


def views(layout: Any, observation: nest.Nest) -> Views | None:
  """Returns a layout's views; None if its methods may do anything else."""
  methods = layout.achieved, layout.desired, layout.set_goal
  if hasattr(layout, '_views') and all(map(_is_ours, methods)):
    return layout._views(observation)
  return None


def _is_ours(method: Any) -> bool:
  """Says whether a layout's method is one of this module's, not an override."""
  return getattr(method, '__module__', None) == __name__


def set_goal(
  layout: Layout, observation: nest.Nest, goal: values.Goals
) -> nest.Nest:
  """Calls `layout.set_goal`, and checks that no field changes its type."""
  if _is_ours(layout.set_goal):
    return layout.set_goal(observation, goal)
  before = nest.named({'observation': observation})
  types = [(name, x.dtype, x.shape) for name, x in before.items()]
  result = layout.set_goal(observation, nest.map(np.copy, goal))
  name = f'{type(layout).__name__}.set_goal'
  if result is None:
    raise errors.InputError(f'{name} must return the observation, not None.')
  result = nest.to_numpy(result)
  after = nest.named({'observation': result})
  if types != [(name, x.dtype, x.shape) for name, x in after.items()] and (
    problem := nest.differences(nest.row_types(after), nest.row_types(before))
  ):
    raise errors.InputError(
      f"{name} changed the observation's type: {problem}. Keep every field, "
      'shape and dtype.'
    )
  return result


def put_goals(
  layout: Layout, observation: nest.Nest, rows: np.ndarray, goal: values.Goals
) -> None:
  """Gives `rows` [M] of the observations the goals [M, ...], in place."""
  if (found := views(layout, observation)) and not found.padding:
    parts = values.parts(goal)
    for slot, part in found.slots:
      nest.put_rows(slot, rows, parts[part])
  elif len(rows):
    new = nest.named(set_goal(layout, nest.take(observation, rows), goal))
    for name, column in nest.named(observation).items():
      nest.put_rows(column, rows, new[name])
