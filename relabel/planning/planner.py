"""`Planner`: a model, a cost and a search, as one graph on flat tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree
from tf_agents.specs import tensor_spec

from relabel.episodes import errors, nest
from relabel.goals import layouts, values
from relabel.planning import costs, dynamics, planned_steps, rollouts, vectors
from relabel.planning import search as search_lib
from relabel.planning import simulator as simulator_lib

_NO_FINITE_COST = (
  'No action sequence has a finite cost. Check the observation, the goal and '
  'the reward for NaN and infinity.'
)


class Solution(NamedTuple):
  """The best sequences for B states.

  Attributes:
    scaled: [B, H, A], from -1 to 1.
    actions: The same, within the bounds of the spec.
    cost: [B].
  """

  scaled: Any
  actions: Any
  cost: Any


class Planner:
  """What both planning policies do, apart from keeping a state.

  Attributes:
    simulator: The model.
    observation: A `like` of `vectors`, for observations.
    action: The same for actions.
    low: [A], the least of each action.
    high: [A], the greatest.
    solve: `_solve` as one graph.
    callbacks: What its graphs call in Python.
    variables: Those of a learned reward and of the goal.
    check_reward: Raises if the settings of a built-in reward have changed.
  """

  def __init__(
    self,
    model: Any,
    observation_spec: Any,
    action_spec: Any,
    search: search_lib.Search,
    reward: Any,
    layout: layouts.Layout | None,
    goal: Any,
    horizon: int,
  ) -> None:
    self.horizon = errors.whole_number('horizon', horizon)
    self.observation = vectors.like_specs(observation_spec)
    self.action = vectors.like_specs(action_spec)
    self.low, self.high = _bounds(action_spec)
    self.simulator, layout = dynamics.resolve(
      model, layout, self.observation, self.action
    )
    if layout is None:
      layout = costs.layout_of(reward)
    if isinstance(model, dynamics.Dynamics):
      dynamics.check_precision(model)
    self._space = planned_steps.Space(layout, self.observation, self.action)
    self.callbacks = self._space.callbacks
    self.search, self._goal = search, goal
    self._cost = costs.Cost(reward, self._space, self.horizon)
    self.check_reward = self._cost.check_unchanged
    if goal is not None:
      self._check_takes_goal()
    self._goal_size = vectors.size(self._space.goal)
    self.variables = [*self._cost.variables]
    self.solve = tf.function(
      self._solve,
      [
        self.simulator.specs,
        tf.TensorSpec((None, self.horizon, self._goal_size)),
        tf.TensorSpec((None,), tf.int32),
        tf.TensorSpec((None, self.horizon, len(self.low))),
        tf.TensorSpec((2,), tf.int64),
      ],
      autograph=False,
    )
    self.solve.get_concrete_function()  # A faulty reward is reported now.
    if goal is not None and not callable(goal):
      parts = [_numbers(part) for part in self._parts(goal)]
      self._goal = nest.pack(self._space.goal, parts)
      self.variables += [x for x in parts if isinstance(x, tf.Variable)]
      self._flat_goals(self._goal, None)

  def goals(
    self, observation: tf.Tensor, time: tf.Tensor, given: Any = None
  ) -> tf.Tensor:
    """Returns [B, H, G] for flat observations [B, D] at their times [B].

    Args:
      observation: Holds the goal, unless there is another.
      time: For a goal that is a function.
      given: [B, ...] or [B, H, ...], in place of the planner's own goal.
    """
    shape = [tf.shape(observation)[0], self.horizon, self._goal_size]
    if given is None and callable(self._goal):
      nested = vectors.unflatten_tensors(observation, self.observation)
      try:
        parts = self._parts(self._goal(nested, time))
        given = nest.pack(self._space.goal, [*map(tf.convert_to_tensor, parts)])
      except (NotImplementedError, TypeError) as error:
        raise errors.InputError(
          'A goal function takes tensors (observation, time), and must use '
          f'only TensorFlow ops, such as tf.gather. It raised: {error!s:.200}'
        ) from error
    if given is not None:
      goals = self._flat_goals(given, observation)
    elif self._goal is not None:
      goals = self._flat_goals(self._goal, None)
    elif self._space.desired is not None:
      goals = self._space.desired(observation)[:, None]
    elif self._cost.reads_goal:
      raise errors.InputError(planned_steps.NO_GOAL)
    else:
      goals = tf.constant(np.nan)
    return tf.broadcast_to(goals, shape)

  def solve_arrays(
    self,
    context: rollouts.Context,
    time: np.ndarray,
    seeds: Callable[[], tf.Tensor],
    goal: Any = None,
  ) -> Solution:
    """Solves any number of states, with no first guess."""
    count, time = len(time), time.astype(np.int32)
    if not count:
      raise errors.InputError('There is no state to plan from. Pass some.')
    self.check_reward()
    if goal is not None:
      self._check_takes_goal()
      goal = nest.pack(self._space.goal, [*map(_numbers, self._parts(goal))])
    observation = tf.constant(context.observation)
    goals = self.goals(observation, tf.constant(time), goal).numpy()
    guess = np.zeros((count, self.horizon, len(self.low)), np.float32)
    self.callbacks.error = None
    try:
      return simulator_lib.in_pieces(
        lambda *arguments: self.solve(*arguments, seeds()),
        (context, goals, time, guess),
        simulator_lib.PIECE_ROWS // self.search.population,
      )
    except tf.errors.OpError as error:
      if self.callbacks.error is not None:
        raise self.callbacks.error from None
      if _NO_FINITE_COST in error.message:
        raise errors.InputError(_NO_FINITE_COST) from None
      raise

  def _solve(
    self,
    context: rollouts.Context,
    goals: tf.Tensor,
    time: tf.Tensor,
    guess: tf.Tensor,
    seed: tf.Tensor,
  ) -> Solution:
    population = self.search.population
    many = rollouts.repeat(context, population)
    goals, time = (tf.repeat(x, population, axis=0) for x in (goals, time))

    def score(scaled: tf.Tensor) -> tf.Tensor:
      actions = self._unscaled(tf.reshape(scaled, [-1, *guess.shape[1:]]))
      changes, _ = rollouts.roll(self.simulator.moments, many, actions)
      moved = tf.pad(tf.cumsum(changes, axis=1), [[0, 0], [1, 0], [0, 0]])
      frames = many.observation[:, None] + moved
      cost = self._cost(planned_steps.Plans(frames, actions, goals, time))
      return tf.reshape(cost, [-1, population])

    best, cost = self.search(score, guess, seed)
    cost = tf.cast(cost, tf.float32)
    sound = tf.reduce_all(tf.math.is_finite(cost))
    with tf.control_dependencies([tf.Assert(sound, [_NO_FINITE_COST])]):
      return Solution(tf.identity(best), self._unscaled(best), cost)

  def _check_takes_goal(self) -> None:
    if self._cost.ignores_goal:
      raise errors.InputError(
        'A learned reward finds its goal in the observation, and no layout '
        'says where to put this one. Pass a layout, or leave out the goal.'
      )

  def _unscaled(self, scaled: tf.Tensor) -> tf.Tensor:
    low, high = self.low.astype(np.float32), self.high.astype(np.float32)
    return tf.clip_by_value(low + (high - low) * (scaled + 1) / 2, low, high)

  def _parts(self, goal: Any) -> list[Any]:
    """Returns a user's goal as one value for each of the layout's arrays."""
    like = self._space.goal
    try:
      return tree.flatten_up_to(like, goal, check_types=False)
    except (KeyError, TypeError, ValueError):
      raise errors.InputError(
        f'A goal has the parts {values.shapes(like)}. Pass each of them; got '
        f'{goal!r:.80}.'
      ) from None

  def _flat_goals(self, goal: Any, states: tf.Tensor | None) -> tf.Tensor:
    """Returns [B, H, G] from a goal for each state, or else [1, H, G]."""
    flat = []
    likes = nest.flatten(self._space.goal)
    for part, like in zip(self._parts(goal), likes, strict=True):
      one, found = like.shape[1:], tuple(part.shape)
      path, count = (self.horizon, *one), 1
      fits = found in (one, path)
      if states is not None:
        count, sizes = tf.shape(states)[0], {*found[:1], states.shape[0]}
        fits = bool(found) and found[1:] in (one, path)
        fits &= len(sizes - {None}) < 2
      if not fits:
        each = '' if states is None else 'for each state, '
        raise errors.InputError(
          f'The goal has the shape {found}. Pass, {each}one goal {one}, or one '
          f'for each step of the horizon {path}.'
        )
      size = math.prod(one)
      part = tf.reshape(tf.cast(part, tf.float32), [count, -1, size])
      flat.append(tf.broadcast_to(part, [count, self.horizon, size]))
    return tf.concat(flat, axis=2)


def _numbers(part: Any) -> Any:
  if isinstance(part, tf.Variable):
    return part
  try:
    array = np.array(part, np.float32)
  except (TypeError, ValueError):
    raise errors.InputError(
      f'A goal must be an array of numbers; got {part!r:.80}.'
    ) from None
  return simulator_lib.finite('goal', array)


def _bounds(action_spec: Any) -> tuple[np.ndarray, np.ndarray]:
  """Returns the least and the greatest flat action, in float64."""
  lows, highs = [], []
  for spec in tf.nest.flatten(action_spec):
    low, high = -math.inf, math.inf
    if tensor_spec.is_bounded(spec) and spec.dtype.is_floating:
      low, high = spec.minimum, spec.maximum
    if not np.all(np.maximum(np.abs(low), np.abs(high)) < 1e30):
      raise errors.InputError(
        f'A planner needs float actions with finite bounds, not {spec}. Pass a '
        'bounded spec of floats.'
      )
    lows.append(np.broadcast_to(low, spec.shape)[None])
    highs.append(np.broadcast_to(high, spec.shape)[None])
  return vectors.flatten(lows)[0], vectors.flatten(highs)[0]


def to_actions(planner: Planner, flat: np.ndarray) -> nest.Nest:
  """Returns actions [..., A] as a nest that the spec admits."""
  return vectors.unflatten(flat.clip(planner.low, planner.high), planner.action)
