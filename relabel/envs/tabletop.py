"""A tabletop task: drag a mug to a goal."""

import math
from typing import Any

import numpy as np
from tf_agents.environments import py_environment
from tf_agents.policies import py_policy
from tf_agents.specs import array_spec
from tf_agents.trajectories import policy_step, time_step

from relabel.envs import seeds, success
from relabel.episodes import errors

_MUG, _HAND, _GOAL = slice(0, 2), slice(2, 4), slice(4, 6)
# The hand's longest move along an axis in one step.
_SPEED = 0.15
# The hand holds the mug from this distance.
_REACH = 0.25
# Things start this far from the centre at most, along each axis.
_SPREAD = 0.7
# The hand and a drawn goal start at a distance in these ranges from the mug.
_HAND_DISTANCE = (0.3, 0.6)
_GOAL_DISTANCE = (0.4, math.inf)

_OBSERVATION_SPEC = array_spec.BoundedArraySpec(
  (6,), np.float32, -1, 1, 'observation'
)
_ACTION_SPEC = array_spec.BoundedArraySpec((2,), np.float32, -1, 1, 'action')


class Tabletop(py_environment.PyEnvironment):
  """A hand drags a mug to a goal, on a table from -1 to 1 along both axes.

  An observation is float32 [mug x, y, hand x, y | goal x, y]. An action is the
  hand's velocity, float32 [2] from -1 to 1. A mug within the hand's reach moves
  with it.

  The step that brings the mug within 0.1 of the goal has reward 1 and
  terminates the episode; all others have reward 0. That is
  `ConcatLayout(goal_size=2)` with `SparseReward(tolerance=0.1)`. The time limit
  is a truncation: its discount is 1.
  """

  goal_size = 2
  tolerance = 0.1

  def __init__(self, *, max_steps: int = 30, seed: int | None = None) -> None:
    """Makes the task.

    Args:
      max_steps: The time limit.
      seed: Fixes where the mug, the hand and the goal are in each episode.
    """
    super().__init__(handle_auto_reset=True)
    self._max_steps = errors.whole_number('max_steps', max_steps)
    self._random = seeds.generator(seed)
    self._observation = np.zeros(6, np.float32)
    self._steps = 0

  def observation_spec(self) -> array_spec.BoundedArraySpec:
    return _OBSERVATION_SPEC

  def action_spec(self) -> array_spec.BoundedArraySpec:
    return _ACTION_SPEC

  def get_info(self) -> dict[str, np.float32]:
    return success.info(self._reached())

  def reset_to(self, observation: Any) -> time_step.TimeStep:
    """Begins an episode with the mug, the hand and the goal at these places."""
    start = np.array(observation, np.float32)
    if start.shape != (6,) or not (np.abs(start) <= 1).all():
      raise errors.InputError(
        f'An observation must be six numbers from -1 to 1; got {observation!r}.'
      )
    self._observation, self._steps = start, 0
    self._current_time_step = time_step.restart(start.copy())
    return self._current_time_step

  def _reset(self) -> time_step.TimeStep:
    mug = self._random.uniform(-_SPREAD, _SPREAD, 2)
    hand = self._place(mug, *_HAND_DISTANCE)
    goal = self._place(mug, *_GOAL_DISTANCE)
    return self.reset_to(np.concatenate([mug, hand, goal]))

  def _step(self, action: Any) -> time_step.TimeStep:
    velocity = np.asarray(action, np.float32)
    if velocity.shape != _ACTION_SPEC.shape or not np.isfinite(velocity).all():
      raise errors.InputError(
        f'An action must be two finite numbers; got {action!r}.'
      )
    now = self._observation
    move = _SPEED * velocity.clip(-1, 1)
    if _holds(now):
      now[_MUG] = (now[_MUG] + move).clip(-1, 1)
    now[_HAND] = (now[_HAND] + move).clip(-1, 1)
    self._steps += 1
    if self._reached():
      return time_step.termination(now.copy(), reward=1.0)
    if self._steps == self._max_steps:
      return time_step.truncation(now.copy(), reward=0.0)
    return time_step.transition(now.copy(), reward=0.0)

  def _reached(self) -> bool:
    now = self._observation
    return math.dist(now[_MUG], now[_GOAL]) <= self.tolerance

  def _place(self, mug: np.ndarray, low: float, high: float) -> np.ndarray:
    """Draws a point [2] at a distance from `low` to `high` from the mug."""
    while True:
      point = self._random.uniform(-_SPREAD, _SPREAD, 2)
      if low <= math.dist(point, mug) <= high:
        return point


class TabletopDemonstrator(py_policy.PyPolicy):
  """A scripted policy for `Tabletop`: goes to the mug, then to the goal."""

  def __init__(self, *, noise: float = 0.0, seed: int | None = None) -> None:
    """Makes the policy. It takes observations with or without a batch axis.

    Args:
      noise: The standard deviation of Gaussian noise on the actions. With none,
        every episode succeeds.
      seed: Fixes the noise.
    """
    super().__init__(time_step.time_step_spec(_OBSERVATION_SPEC), _ACTION_SPEC)
    self._noise = errors.number('noise', noise, 0, math.inf)
    self._random = seeds.generator(seed)

  def _action(
    self, time_step: Any, policy_state: Any, seed: Any = None
  ) -> policy_step.PolicyStep:
    now = time_step.observation
    mug, hand, goal = now[..., _MUG], now[..., _HAND], now[..., _GOAL]
    way = np.where(_holds(now)[..., None], goal - mug, mug - hand)
    velocity = (way / _SPEED).clip(-1, 1)
    velocity += self._random.normal(0, self._noise, velocity.shape)
    return policy_step.PolicyStep(velocity.clip(-1, 1), policy_state)


def _holds(observation: np.ndarray) -> np.ndarray:
  """Says whether the mug is in reach, for observations [..., 6]."""
  gap = observation[..., _MUG] - observation[..., _HAND]
  return np.linalg.norm(gap, axis=-1) <= _REACH
