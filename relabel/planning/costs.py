"""Scores planned steps with a reward, in a graph."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.goals import rewards
from relabel.planning import goal_columns, vectors


class PlannedSteps:
  """The twin of `Steps` for S sequences of H steps: tensors [S * H, ...].

  All but `time` are float32.
  """

  def __init__(
    self,
    observations: tf.Tensor,
    actions: tf.Tensor,
    goals: tf.Tensor,
    time: tf.Tensor,
    cost: 'Cost',
  ) -> None:
    """Takes [S, H + 1, D], [S, H, A], [S, H, G], and the first t [S]."""
    self._observations, self._actions = observations, actions
    self._goals, self._time = _rows(goals), time
    self._cost, self._horizon = cost, actions.shape[1]

  @functools.cached_property
  def achieved_goal(self) -> tf.Tensor:
    """The goal that the step is predicted to reach."""
    after = _rows(self._observations[:, 1:])
    return self._shaped(tf.gather(after, self._cost.columns.achieved, axis=1))

  @functools.cached_property
  def desired_goal(self) -> tf.Tensor:
    """The goal of that step of the horizon."""
    self._cost.reads_goal = True
    return self._shaped(self._goals)

  @functools.cached_property
  def action(self) -> Any:
    return vectors.unflatten_tensors(_rows(self._actions), self._cost.action)

  @functools.cached_property
  def time(self) -> tf.Tensor:
    """t, counted from the start of the episode, as int32."""
    return tf.reshape(self._time[:, None] + tf.range(self._horizon), [-1])

  def observation(self, offset: int = 1) -> Any:
    """Returns frame t + `offset`, clipped to the plan, under the goal."""
    frames = np.clip(np.arange(self._horizon) + offset, 0, self._horizon)
    flat = _rows(tf.gather(self._observations, frames, axis=1))
    copies = self._cost.columns.copies
    goals = tf.gather(self._goals, np.maximum(copies, 0), axis=1)
    flat = tf.where(copies >= 0, goals, flat)
    return vectors.unflatten_tensors(flat, self._cost.observation)

  def extras(self, offset: int = 0) -> NoReturn:
    raise errors.InputError(
      'A model predicts no extras. Put what the reward reads into the '
      'observation.'
    )

  def _shaped(self, goals: tf.Tensor) -> tf.Tensor:
    return tf.reshape(goals, [tf.shape(goals)[0], *self._cost.columns.shape])


class Cost:
  """Minus the sum of a reward over the horizon.

  Attributes:
    reads_goal: Whether the reward has asked for the desired goal.
  """

  def __init__(
    self,
    reward: Any,
    columns: goal_columns.GoalColumns,
    observation: nest.Nest,
    action: nest.Nest,
  ) -> None:
    errors.instance('reward', reward, '__call__')
    self.columns, self.observation, self.action = columns, observation, action
    self.reads_goal = False
    self._reward: Callable[[PlannedSteps], Any] = reward
    if isinstance(reward, rewards.ObservationReward) and reward.vectorized:
      self._reward = lambda steps: reward.fn(obs=steps.observation())
    elif rewards.is_learned(reward) or isinstance(
      reward, rewards.SparseReward | rewards.ObservationReward
    ):
      raise _no_tensors(f'this {type(reward).__name__} does not')

  def __call__(self, *tensors: tf.Tensor) -> tf.Tensor:
    """Returns [S], for the tensors that `PlannedSteps` takes."""
    observations, actions, goals, time = tensors
    steps = PlannedSteps(observations, actions, goals, time, self)
    try:
      result = self._reward(steps)
    except (NotImplementedError, TypeError, AttributeError) as error:
      cause = f'yours raised {type(error).__name__}: {error!s:.200}'
      raise _no_tensors(cause.rstrip('.')) from error
    values = result[0] if isinstance(result, tuple) else result
    if not tf.is_tensor(values) or (
      values.shape.rank != 1 and list(values.shape[1:]) != [1]
    ):
      raise errors.InputError(
        'The reward must return a tensor with one number for each step, not '
        f'{getattr(values, "shape", type(values).__name__)}. Reduce over the '
        'last axis only (axis=-1).'
      )
    values = tf.reshape(tf.cast(values, tf.float32), tf.shape(actions)[:2])
    return -tf.reduce_sum(values, axis=1)


def _rows(sequences: tf.Tensor) -> tf.Tensor:
  return tf.reshape(sequences, [-1, sequences.shape[-1]])


def _no_tensors(cause: str) -> errors.InputError:
  return errors.InputError(
    f'A planner needs a dense reward that works on tensors, but {cause}. Pass '
    'DistanceReward, or a function of `steps` that uses only TensorFlow ops.'
  )
