"""A drone carries a payload on a tether, whose length nobody is told."""

import math
from typing import Any

import numpy as np
from tf_agents.environments import py_environment
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step

from relabel.envs import seeds, success
from relabel.episodes import errors

__all__ = ['Payload']

_GRAVITY = 9.81
# The seconds of a step, and how many pieces it is integrated in.
_PERIOD, _PIECES = 0.2, 10
# The drone's velocity follows the action with this lag, in seconds.
_LAG = 0.1
# The share of its swing's speed that the air takes in a second.
_DRAG = 0.5
# The deviation of what a gust adds to the payload's velocity in a step, and of
# the errors in the measured positions and velocity, at `noise=1`.
_GUST, _POSITION_ERROR, _VELOCITY_ERROR = 0.02, 0.005, 0.02

_OBSERVATION_SPEC = array_spec.ArraySpec((8,), np.float32, 'observation')
_ACTION_SPEC = array_spec.BoundedArraySpec((2,), np.float32, -1, 1, 'action')


class Payload(py_environment.PyEnvironment):
  """A payload hangs from a drone that flies level, and is to reach a goal.

  An observation is float32 [payload x, y; its velocity x, y; drone less payload
  x, y | goal x, y], in metres and seconds. An action is the drone's commanded
  velocity, float32 [2] from -1 to 1. Along each axis the payload swings as a
  damped pendulum. The drone follows the action with a lag of 0.1 s. Gusts add
  0.02 m/s of noise a step, and measurements are off by 5 mm and 0.02 m/s. Each
  episode starts at rest at the origin.

  The reward is minus the observed distance to the goal, which is
  `ConcatLayout(goal_size=2)` with `DistanceReward(tolerance=0.1)`. Only the
  time limit ends an episode, as a truncation.
  """

  goal_size = 2
  tolerance = 0.1

  def __init__(
    self,
    *,
    length: float = 0.5,
    noise: float = 1.0,
    max_steps: int = 100,
    seed: int | None = None,
  ) -> None:
    """Makes the task.

    Args:
      length: That of the tether, in metres.
      noise: A factor on the gusts and the errors of measurement.
      max_steps: The time limit. A step takes 0.2 seconds.
      seed: Fixes the noise, and the goals, which lie within 1 on each axis.
    """
    super().__init__(handle_auto_reset=True)
    self._length = errors.number('length', length, 0.1, 10)
    self._noise = errors.number('noise', noise, 0, 100)
    self._max_steps = errors.whole_number('max_steps', max_steps)
    self._random = seeds.generator(seed)
    # The drone's position and velocity, the tether's angle and its rate.
    self._state = np.zeros((4, 2))
    self._observation = np.zeros(8, np.float32)
    self._steps = 0

  def observation_spec(self) -> array_spec.ArraySpec:
    return _OBSERVATION_SPEC

  def action_spec(self) -> array_spec.BoundedArraySpec:
    return _ACTION_SPEC

  def get_info(self) -> dict[str, np.float32]:
    return success.info(self._distance() <= self.tolerance)

  def _reset(self) -> time_step.TimeStep:
    self._state[:], self._steps = 0, 0
    self._observation[6:] = self._random.uniform(-1, 1, 2)
    return time_step.restart(self._measure())

  def _step(self, action: Any) -> time_step.TimeStep:
    command = np.asarray(action, float)
    if command.shape != _ACTION_SPEC.shape or not np.isfinite(command).all():
      raise errors.InputError(
        f'An action must be two finite numbers; got {action!r}.'
      )
    command, piece = command.clip(-1, 1), _PERIOD / _PIECES
    position, velocity, angle, rate = self._state
    rate += self._random.normal(0, self._noise * _GUST, 2) / self._length
    for _ in range(_PIECES):
      push = (command - velocity) / _LAG
      pull = _GRAVITY * np.sin(angle) + push * np.cos(angle)
      rate -= piece * (pull / self._length + _DRAG * rate)
      velocity += piece * push
      angle += piece * rate
      position += piece * velocity
    self._steps += 1
    last = self._steps == self._max_steps
    make = time_step.truncation if last else time_step.transition
    return make(self._measure(), reward=-self._distance())

  def _measure(self) -> np.ndarray:
    position, velocity, angle, rate = self._state
    offset = self._length * np.sin(angle)
    swing = self._length * np.cos(angle) * rate
    true = np.concatenate([position + offset, velocity + swing, -offset])
    error = np.repeat([_POSITION_ERROR, _VELOCITY_ERROR, _POSITION_ERROR], 2)
    self._observation[:6] = self._random.normal(true, self._noise * error)
    return self._observation.copy()

  def _distance(self) -> float:
    return math.dist(self._observation[:2], self._observation[6:])
