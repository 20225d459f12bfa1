"""The bit-flipping task of Andrychowicz et al. (2017)."""

from typing import Any

import numpy as np
from tf_agents.environments import py_environment
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step

from relabel.envs import seeds, success
from relabel.episodes import errors


class BitFlipping(py_environment.PyEnvironment):
  """Turn one random string of bits into another, a bit at each step.

  An observation is float32 [bits | goal], and an action the number of the bit
  to flip. The step that makes both equal has reward 0 and terminates the
  episode; all others have reward -1. That is `ConcatLayout(num_bits)` with
  `SparseReward(0, success_reward=0, failure_reward=-1)`. An episode is
  truncated after `num_bits` steps.

  Args:
    num_bits: The length of the strings.
    seed: Fixes the start and the goal of each episode, which always differ.
  """

  def __init__(self, num_bits: int = 15, *, seed: int | None = None) -> None:
    super().__init__(handle_auto_reset=True)
    self.num_bits = errors.whole_number('num_bits', num_bits, 2)
    self._random = seeds.generator(seed)
    self._strings = np.zeros((2, num_bits), np.float32)
    self._steps = 0

  def observation_spec(self) -> array_spec.BoundedArraySpec:
    shape = (2 * self.num_bits,)
    return array_spec.BoundedArraySpec(shape, np.float32, 0, 1, 'observation')

  def action_spec(self) -> array_spec.BoundedArraySpec:
    last = self.num_bits - 1
    return array_spec.BoundedArraySpec((), np.int32, 0, last, 'action')

  def get_info(self) -> dict[str, np.float32]:
    return success.info(self._reached())

  def _reset(self) -> time_step.TimeStep:
    self._steps = 0
    while True:
      self._strings[:] = self._random.integers(2, size=self._strings.shape)
      if not self._reached():
        return self._time_step(time_step.StepType.FIRST, 0, 1)

  def _step(self, action: Any) -> time_step.TimeStep:
    bit = np.asarray(action)
    if bit.shape or bit.dtype.kind not in 'iu' or not 0 <= bit < self.num_bits:
      raise errors.InputError(
        f'An action must be a whole number from 0 to {self.num_bits - 1}; got '
        f'{action!r}.'
      )
    self._strings[0, bit] = 1 - self._strings[0, bit]
    self._steps += 1
    if self._reached():
      return self._time_step(time_step.StepType.LAST, 0, 0)
    if self._steps == self.num_bits:
      return self._time_step(time_step.StepType.LAST, -1, 1)
    return self._time_step(time_step.StepType.MID, -1, 1)

  def _reached(self) -> bool:
    return bool((self._strings[0] == self._strings[1]).all())

  def _time_step(
    self, step_type: np.ndarray, reward: float, discount: float
  ) -> time_step.TimeStep:
    # `time_step.transition` and its kin take longer than the rest of a step.
    return time_step.TimeStep(
      step_type,
      np.asarray(reward, np.float32),
      np.asarray(discount, np.float32),
      self._strings.flatten(),
    )
