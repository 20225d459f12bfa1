"""The steps of S plans of H steps each, as a reward reads them."""

import functools
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes.frames import Frames
from relabel.goals import layouts, values
from relabel.goals import source as source_lib
from relabel.goals import steps as steps_lib
from relabel.planning import lifting, vectors

NO_GOAL = (
  'The planner has no goal. Pass a goal, or a layout that finds one in the '
  'observation.'
)


class Plans(NamedTuple):
  """Flat plans, as tensors or as arrays.

  Attributes:
    observations: [S, H + 1, D].
    actions: [S, H, A].
    goals: [S, H, G]; NaN if the planner has no goal.
    time: int32 [S], that of each plan's first step in its episode.
  """

  observations: Any
  actions: Any
  goals: Any
  time: Any


class Space:
  """What a planner's flat vectors stand for, and its layout in the graph.

  Attributes:
    layout: With None, the whole observation is the achieved goal.
    observation: A `like` of `vectors`, for observations.
    action: The same for actions.
    goal: The same for goals.
    callbacks: What the planner's graph calls in Python.
    achieved: From flat observations to flat achieved goals.
    desired: The same for desired goals; None if there is no layout.
  """

  def __init__(
    self,
    layout: layouts.Layout | None,
    observation: nest.Nest,
    action: nest.Nest,
  ) -> None:
    layouts.check(layout)
    self.layout, self.observation, self.action = layout, observation, action
    self.callbacks = lifting.Callbacks()
    self.achieved = lifting.Lifted(
      functools.partial(achieved, layout), self.callbacks, observation
    )
    self.desired, self.goal = None, self.achieved.like
    if layout is None:
      return
    self.desired = lifting.Lifted(
      lambda rows: values.convert(layout.desired(rows)),
      self.callbacks,
      observation,
    )
    self.goal = self.desired.like
    if values.shapes(self.achieved.like) != values.shapes(self.goal):
      raise errors.InputError(
        f'The layout gives achieved goals {values.shapes(self.achieved.like)} '
        f'and desired goals {values.shapes(self.goal)}. They must have the '
        'same shape.'
      )

  @functools.cached_property
  def set_goal(self) -> Any:
    """From flat observations and goals to observations with those goals."""
    if self.layout is None:
      return lambda observation, _: observation
    fn = functools.partial(layouts.set_goal, self.layout)
    return lifting.Lifted(fn, self.callbacks, self.observation, self.goal)


def achieved(layout: layouts.Layout | None, observation: nest.Nest) -> Any:
  """With no layout, returns the whole observation as one array."""
  if layout is not None:
    return values.convert(layout.achieved(observation))
  if isinstance(observation, np.ndarray):
    return observation
  return vectors.flatten(observation)


class NoExtrasError(errors.InputError):
  """A reward has asked a plan for extras."""


def _no_extras(offset: int = 0) -> NoReturn:
  raise NoExtrasError(
    'A model predicts no extras. Put what the reward reads into the '
    'observation.'
  )


class TensorSteps:
  """The twin of `Steps` in a graph: tensors [S * H, ...], all but `time` float.

  Attributes:
    reads_goal: Whether the reward has asked for the desired goal.
  """

  extras = staticmethod(_no_extras)

  def __init__(self, space: Space, plans: Plans) -> None:
    self.space, self.plans, self.reads_goal = space, plans, False
    self._horizon = plans.actions.shape[1]

  @functools.cached_property
  def achieved_goal(self) -> Any:
    """The goal that the step is predicted to reach."""
    flat = self.space.achieved(self.frames(1))
    return vectors.unflatten_tensors(flat, self.space.goal)

  @property
  def desired_goal(self) -> Any:
    """The goal of that step of the horizon."""
    self.reads_goal = True
    return vectors.unflatten_tensors(rows(self.plans.goals), self.space.goal)

  @functools.cached_property
  def action(self) -> Any:
    flat = rows(self.plans.actions)
    return vectors.unflatten_tensors(flat, self.space.action)

  @functools.cached_property
  def time(self) -> tf.Tensor:
    """t, counted from the start of the episode, as int32."""
    return tf.reshape(self.plans.time[:, None] + tf.range(self._horizon), [-1])

  def observation(self, offset: int = 1) -> Any:
    """Returns frame t + `offset`, clipped to the plan, under the goal."""
    flat = self.space.set_goal(self.frames(offset), rows(self.plans.goals))
    return vectors.unflatten_tensors(flat, self.space.observation)

  def frames(self, offset: int) -> tf.Tensor:
    """Returns frame t + `offset` as the model predicted it, [S * H, D]."""
    frames = np.clip(np.arange(self._horizon) + offset, 0, self._horizon)
    return rows(tf.gather(self.plans.observations, frames, axis=1))


class ArraySteps(steps_lib.Steps):
  """The same steps as real `Steps`, in the dtypes of the specs."""

  extras: Any = staticmethod(_no_extras)

  def __init__(self, space: Space, plans: Plans) -> None:
    count, length, _ = plans.observations.shape
    frame = np.arange(count * length).reshape(count, length)[:, :-1]
    super().__init__(_Source(space, plans), frame.ravel())

  def _at(self, offset: int) -> np.ndarray:
    """Clips to the plan, which may begin in the middle of an episode."""
    horizon = self._source.usable_steps(np.zeros(1, int))
    left = self._source.usable_steps(self._frame)
    return self._frame + np.clip(offset, left - horizon, left)


class _Source(source_lib.Source):
  """Each plan as an episode of H + 1 frames."""

  def __init__(self, space: Space, plans: Plans) -> None:
    self._length, self._time = plans.observations.shape[1], plans.time
    observations, actions, self._goals = (
      x.take(np.arange(self._length), 1, mode='clip').reshape(-1, x.shape[-1])
      for x in plans[:3]
    )
    fields: Any = dict.fromkeys(Frames._fields, ())
    self.frames = Frames(**fields)._replace(
      observation=vectors.unflatten(observations, space.observation),
      action=vectors.unflatten(actions, space.action),
    )
    self.layout, self.extras, self.unsafe = space.layout, {}, None
    self._goal = space.goal

  def achieved(self, frame: np.ndarray) -> values.Goals:
    return achieved(self.layout, nest.take(self.frames.observation, frame))

  def desired(self, frame: np.ndarray) -> values.Goals:
    if self.layout is None and np.isnan(self._goals).all():
      raise errors.InputError(NO_GOAL)
    return vectors.unflatten(self._goals[frame], self._goal)

  def time(self, frame: np.ndarray) -> np.ndarray:
    return self._time[frame // self._length] + frame % self._length

  def usable_steps(self, frame: np.ndarray) -> np.ndarray:
    return self._length - 1 - frame % self._length


def rows(sequences: tf.Tensor) -> tf.Tensor:
  return tf.reshape(sequences, [-1, sequences.shape[-1]])
