"""Scores plans with any reward, in the graph where that is possible."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.goals import distances, rewards
from relabel.learned import reward as learned_lib
from relabel.planning import lifting, planned_steps, vectors
from relabel.planning.planned_steps import ArraySteps, Plans, TensorSteps

_OUTPUTS = {
  'logit': tf.identity,
  'probability': tf.sigmoid,
  'softplus': tf.nn.softplus,
}

# The attributes of built-in rewards that become constants of the graph.
_SETTINGS = ('dims', 'tolerance', 'success_reward', 'failure_reward')


class Cost:
  """Minus the sum of a reward over the horizon, with ties broken by distance.

  Attributes:
    reads_goal: Whether the reward has asked for the desired goal in the graph.
    variables: Those of a learned reward.
    ignores_goal: Whether the reward is a model that can't be shown a goal.
  """

  def __init__(
    self, reward: Any, space: planned_steps.Space, horizon: int
  ) -> None:
    errors.instance('reward', reward, '__call__')
    self._reward, self._space = reward, space
    self.reads_goal = self.ignores_goal = False
    self._settings: dict[str, str] = {}
    self.variables: list[tf.Variable] = []
    self._dims, self._tolerances = None, None
    likes = space.observation, space.action, space.goal
    self._sizes = [vectors.size(like) for like in likes]
    # A subclass with a `__call__` of its own is like any user's function.
    method = type(reward).__call__
    self._is_distance = method is rewards.DistanceReward.__call__
    self._score: Callable[[TensorSteps], Any]
    if self._is_distance or method is rewards.SparseReward.__call__:
      self._dims, self._tolerances = reward.dims, reward.tolerance
      limit = reward.tolerance or 0.0
      distances.measure(space.goal, space.goal, reward.dims, limit)  # Checks.
      self._score = self._by_distance
      self._settings = {x: repr(getattr(reward, x, None)) for x in _SETTINGS}
    elif method is learned_lib.LearnedReward.__call__:
      self._score = self._learned()
      self.ignores_goal = space.layout is None
    else:
      if method is rewards.ObservationReward.__call__:
        self._reward = functools.partial(_of_observation, reward)
      self._score = self._reward
      # A graph would freeze whatever Python values the reward reads.
      if not self._takes_tensors(horizon) or self._gives_arrays(horizon):
        self._score = self._call_back

  def check_unchanged(self) -> None:
    """Raises if a built-in reward is no longer the one in the graph."""
    for name, old in self._settings.items():
      if (new := repr(getattr(self._reward, name, None))) != old:
        raise errors.InputError(
          f"The reward's {name} has changed from {old} to {new} since the "
          'planner was made. Make a new planner, or pass '
          '`lambda steps: reward(steps)`, which follows changes.'
        )

  def __call__(self, plans: Plans) -> tf.Tensor:
    """Returns float64 [S], which as float32 is the cost with no tie-break."""
    steps = TensorSteps(self._space, plans)
    values = _rewards(self._score(steps))
    self.reads_goal |= steps.reads_goal
    if values.shape.rank != 1 and list(values.shape[1:]) != [1]:
      raise errors.InputError(
        f'The reward must return one number for each step, not {values.shape}. '
        'Reduce over the last axis only (axis=-1).'
      )

    def total(values: tf.Tensor) -> tf.Tensor:
      values = tf.cast(values, tf.float64)
      return tf.reduce_sum(tf.reshape(values, tf.shape(plans.actions)[:2]), 1)

    cost = tf.cast(tf.cast(-total(values), tf.float32), tf.float64)
    if self._is_distance:
      return cost
    gaps = [gap for gap, limit in self._gaps(steps) if limit < np.inf]
    if not gaps:
      return cost
    # The tie-break is from 0 to 1, times less than a float32 can show.
    tie = tf.math.log1p(total(_length(gaps))) / 100
    tie = tf.where(tf.math.is_finite(tie), tie, tf.ones_like(tie))
    return cost + tie * (tf.abs(cost) * 2.0**-26 + 2.0**-160)

  def _gaps(self, steps: TensorSteps) -> list[tuple[tf.Tensor, float]]:
    """Returns the distances [N] in each part of the goal, and its tolerance."""
    achieved, desired = map(
      nest.named, (steps.achieved_goal, steps.desired_goal)
    )
    limits = nest.named(self._tolerances or 0.0)
    return [
      (
        distances.measure(achieved[name], desired[name], self._dims, 0.0)[0],
        limit,
      )
      for name in achieved
      for key, limit in limits.items()
      if not key or f'{name}/'.startswith(f'{key}/')
    ]

  def _by_distance(self, steps: TensorSteps) -> tf.Tensor:
    gaps, reward = self._gaps(steps), self._reward
    if self._is_distance:
      return -_length([gap for gap, _ in gaps])
    success = tf.reduce_all([gap <= limit for gap, limit in gaps], axis=0)
    paid = tf.where(
      success, float(reward.success_reward), float(reward.failure_reward)
    )
    # A prediction or a goal that is NaN is no ordinary failure.
    return paid + 0 * sum(gap for gap, _ in gaps)

  def _learned(self) -> Callable[[TensorSteps], tf.Tensor]:
    """Returns the model as a graph that follows its later updates."""
    model, space = self._reward, self._space
    model._check_fitted()

    def inputs(before: Any, after: Any, action: Any, goal: Any, t: Any) -> Any:
      typed = copy.copy(space)  # `Lifted` chooses the dtypes.
      typed.observation, typed.action, typed.goal = before, action, goal
      plans = Plans(
        np.stack([vectors.flatten(before), vectors.flatten(after)], axis=1),
        vectors.flatten(action)[:, None],
        vectors.flatten(goal)[:, None],
        t,
      )
      return model._inputs(ArraySteps(typed, plans))

    likes = space.observation, space.observation, space.action, space.goal
    lifted = lifting.Lifted(
      inputs, space.callbacks, *likes, np.zeros(0, np.float32)
    )
    model._tensors(lifted.like)  # Raises unless it was fitted to such inputs.
    self.variables = list(model.network.weights)

    def score(steps: TensorSteps) -> tf.Tensor:
      flat = lifted(
        steps.frames(0),
        steps.frames(1),
        *map(planned_steps.rows, steps.plans[1:3]),
        tf.cast(steps.time, tf.float32)[:, None],
      )
      named = vectors.unflatten_tensors(flat, lifted.like)
      logits = model._outputs(model._scaled(named))
      if logits.shape.rank == 2:  # A classifier with a logit for each goal.
        key, now = model._view.goal_index, steps.observation(0)
        index = nest.named(now)[key] if isinstance(key, str) else now[..., key]
        index = tf.cast(tf.round(tf.reshape(index, [-1])), tf.int32)
        logits = tf.gather(logits, index, batch_dims=1)
      return _OUTPUTS[model._output](logits)

    return score

  def _takes_tensors(self, horizon: int) -> bool:
    """Tries the reward in a graph that is thrown away."""
    lengths = horizon + 1, horizon, horizon
    shapes = zip(lengths, self._sizes, strict=True)
    specs = [tf.TensorSpec((None, *shape)) for shape in shapes]
    found = []

    def trial(*tensors: tf.Tensor) -> None:
      steps = TensorSteps(self._space, Plans(*tensors))
      found.append(tf.is_tensor(_rewards(self._reward(steps))))

    try:
      tf.function(trial, autograph=False).get_concrete_function(
        *specs, tf.TensorSpec((None,), tf.int32)
      )
    except planned_steps.NoExtrasError:
      raise
    except Exception:  # A true fault is raised again when it is called back.
      return False
    return found[-1]

  def _gives_arrays(self, horizon: int) -> bool:
    """Says whether the reward scores a made-up plan without TensorFlow."""
    shapes = zip((horizon + 1, horizon, horizon), self._sizes, strict=True)
    arrays = [np.ones((1, *shape), np.float32) for shape in shapes]
    plans = Plans._make([*arrays, np.zeros(1, np.int32)])
    try:
      with np.errstate(all='ignore'):
        paid = _rewards(self._reward(ArraySteps(self._space, plans)))
    except Exception:  # It needs tensors.
      return False
    # The graph reports a wrong shape at once, and a callback only when it runs.
    right = (horizon,), (horizon, 1)
    return not tf.is_tensor(paid) and np.shape(paid) in right

  def _call_back(self, steps: TensorSteps) -> tf.Tensor:
    def score(*arrays: np.ndarray) -> np.ndarray:
      plans = Plans(*arrays)
      # A reward is shown no NaN: a plan that the model lost costs NaN.
      sound = np.isfinite(plans.observations).all(axis=(1, 2))
      result = np.full(plans.actions.shape[:2], np.nan)
      if sound.any():
        some = ArraySteps(self._space, Plans(*(x[sound] for x in plans)))
        paid = _rewards(self._reward(some))
        paid = rewards.one_for_each(paid, len(some), 'reward')
        result[sound] = paid.reshape(sound.sum(), -1)
      return result.ravel()

    return self._space.callbacks.call('reward', score, [*steps.plans], [None])


def layout_of(reward: Any) -> Any:
  """Returns the layout of a goal classifier, or None."""
  return getattr(getattr(reward, '_view', None), 'layout', None)


def _of_observation(reward: rewards.ObservationReward, steps: Any) -> Any:
  """Leaves out the test of success, which a plan doesn't need."""
  if reward.vectorized:
    return reward.fn(obs=steps.observation())
  if isinstance(steps, TensorSteps):
    return None  # It takes one observation at a time, so it is called back.
  return reward._evaluate(reward.fn, steps, 'reward')


def _rewards(result: Any) -> Any:
  return result[0] if isinstance(result, tuple) else result


def _length(gaps: list[tf.Tensor]) -> tf.Tensor:
  return gaps[0] if len(gaps) == 1 else tf.norm(tf.stack(gaps), axis=0)
