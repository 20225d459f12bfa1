"""Rewards: what a step earns under a goal and, apart, whether it succeeded."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import distances, reprs
from relabel.goals import steps as steps_lib

_LARGEST = sys.float_info.max
# TF-Agents keeps rewards as float32.
_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Reward(Protocol):
  """Scores N `Steps`: `reward(steps)` gives rewards [N] and successes [N].

  A reward may also describe its task, with these attributes:

  * `terminates`: whether a success ends the episode; None if unknown.
  * `ends_only_at_goal`: true if the task has no crashes. Every termination is
    then due to the goal, even one whose last step is no success by itself.
  * `unknown_success`: a message, if the reward can't tell a success. It is
    raised as an error where successes decide what is written.
  """

  def __call__(self, steps: steps_lib.Steps, /) -> tuple[Any, Any]:
    """Returns rewards [N], and booleans [N] that mark the successes."""


@functools.cache
def _compiled() -> Any:
  from relabel.goals import near  # Loads Numba.

  return near


class SparseReward(reprs.AsCode):
  """One reward within `tolerance` of the goal, and another elsewhere.

  Args:
    tolerance: The greatest Euclidean distance that is a success. For a goal
      of several arrays it holds for each, or is a dictionary with one for each.
    dims: The entries of the goal's last axis that count; by default all.
    success_reward: The reward of a success.
    failure_reward: The reward of any other step.
  """

  def __init__(
    self,
    tolerance: float | Mapping[str, Any],
    dims: Iterable[int] | None = None,
    success_reward: float = 1.0,
    failure_reward: float = 0.0,
  ) -> None:
    self.tolerance = check_tolerance(tolerance)
    self.dims = distances.check_dims(dims)
    self.success_reward = errors.number(
      'success_reward', success_reward, -_LARGEST_REWARD, _LARGEST_REWARD
    )
    self.failure_reward = errors.number(
      'failure_reward', failure_reward, -_LARGEST_REWARD, _LARGEST_REWARD
    )

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    plain = self.dims is None and not isinstance(self.tolerance, dict)
    if plain and (images := steps_lib.images(steps)):
      success = distances.near_images(*images, self.tolerance)  # type: ignore[call-arg]
    else:
      goals = steps.achieved_goal, steps.desired_goal
      if distances.are_few_floats(*goals) and (paid := self._pay(*goals)):
        return paid
      _, success = distances.measure(*goals, self.dims, self.tolerance)
    rewards = np.array([self.failure_reward, self.success_reward])
    index = np.asarray(success).view(np.uint8)
    return rewards.take(index, mode='clip'), success

  def _pay(
    self, achieved: np.ndarray, desired: np.ndarray, dtype: Any = float
  ) -> tuple[np.ndarray, np.ndarray] | None:
    """Scores goals that `are_few_floats`; None if only some entries count."""
    tolerance, count = self.tolerance, len(achieved)
    if self.dims is not None or type(tolerance) is not float:
      return None
    reward, success = np.empty(count, dtype), np.empty(count, bool)
    high, low = float(self.success_reward), float(self.failure_reward)
    _compiled().pay(achieved, desired, tolerance, high, low, reward, success)
    return reward, success


class DistanceReward(reprs.AsCode):
  """Minus the Euclidean distance to the goal.

  It reads only `achieved_goal` and `desired_goal` of its argument, which may be
  NumPy arrays or tensors [N, ...].

  Args:
    dims: The entries of the goal's last axis that count; by default all.
    tolerance: As for `SparseReward`. With None, nothing is a success.
  """

  def __init__(
    self,
    dims: Iterable[int] | None = None,
    tolerance: float | Mapping[str, Any] | None = None,
  ) -> None:
    self.dims = distances.check_dims(dims)
    self.tolerance = None if tolerance is None else check_tolerance(tolerance)

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    limit = -1.0 if self.tolerance is None else self.tolerance
    goals = steps.achieved_goal, steps.desired_goal
    distance, success = distances.measure(*goals, self.dims, limit)
    return 0.0 - distance, success


class ObservationReward(reprs.AsCode):
  """A reward from a function of the next observation, `fn(obs=...)`.

  Args:
    fn: Gets the observation of frame t + 1 under the new goal, as NumPy arrays.
      It may use NumPy or TensorFlow.
    success: Is called like `fn`, and says whether the step succeeded. Without
      it, a reward of 1 is a success, 0 is not, and any other is an error.
    vectorized: Whether both take a batch [N, ...] and return [N]. If not, they
      are called once for each step, which is far slower.
  """

  def __init__(
    self,
    fn: Callable[..., Any],
    success: Callable[..., Any] | None = None,
    vectorized: bool = False,
  ) -> None:
    if not callable(fn) or not (success is None or callable(success)):
      raise errors.InputError(
        'fn and success must be functions that take `obs`; got '
        f'{fn!r} and {success!r}.'
      )
    self.fn = fn
    self.success = success
    self.vectorized = vectorized

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    reward = self._evaluate(self.fn, steps, 'reward')
    if self.success is not None:
      return reward, self._evaluate(self.success, steps, 'success')
    other = reward[(reward != 0) & (reward != 1) & np.isfinite(reward)]
    if len(other):
      raise errors.InputError(
        f"The reward function returned {other[0]}, and a reward's size doesn't "
        'say whether the goal was reached. Pass a function that does, as '
        f'{errors.option("`success`", "--success_fn")}.'
      )
    return reward, reward == 1

  def _evaluate(
    self, fn: Callable[..., Any], steps: steps_lib.Steps, what: str
  ) -> np.ndarray:
    observation = steps.observation(1)
    if self.vectorized:
      return one_for_each(fn(obs=observation), len(steps), what)
    values = [np.asarray(fn(obs=row)) for row in nest.rows(observation)]
    if wrong := [value.shape for value in values if value.size != 1]:
      raise errors.InputError(
        f'The {what} function returned shape {wrong[0]} for one observation. '
        'Return one number'
        + errors.option('; or pass vectorized=True if it takes a batch.', '.')
      )
    return one_for_each([value.item() for value in values], len(steps), what)


def is_learned(reward: Reward) -> bool:
  """Says whether a reward is a model, by its attribute `learned`."""
  return bool(getattr(reward, 'learned', False))


def score(
  reward: Reward, steps: steps_lib.Steps, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
  """Calls a reward and checks its answer.

  Args:
    reward: Any reward. It is never called on an empty batch.
    steps: N steps.
    dtype: That of the stored rewards.

  Returns:
    New arrays: rewards [N] of `dtype`, and booleans [N].
  """
  if not (count := len(steps)):
    return np.zeros(0, dtype), np.zeros(0, bool)
  try:
    result = reward(steps)
  except TypeError as error:
    if error.__traceback__ and error.__traceback__.tb_next:
      raise  # It came from inside the function.
    raise errors.InputError(
      f'{error}. A reward takes one argument, `steps`, and returns (reward, '
      'success). Its goals are steps.achieved_goal and steps.desired_goal.'
    ) from None
  if not isinstance(result, tuple) or len(result) != 2:
    raise errors.InputError(
      'A reward must return the pair (reward, success), not a '
      f'{type(result).__name__}. For a function of the observation alone, use '
      'ObservationReward.'
    )
  values = one_for_each(result[0], count, 'reward')
  success = one_for_each(result[1], count, 'success')
  if 0 in np.isfinite(values).tobytes():  # Quicker than `all`.
    step = np.isfinite(values).argmin()
    raise errors.InputError(
      f'The reward function returned {values[step]} for step '
      f'{steps.time[step]} of an episode. It must be finite for every goal: '
      'check it, and the observations, for NaN and division by zero.'
    )
  if success.dtype.kind != 'b' and not ((success == 0) | (success == 1)).all():
    raise errors.InputError(
      'Success must be true or false for each step, but it has values such as '
      f'{success[(success != 0) & (success != 1)][0]}. Compare it with a '
      'threshold.'
    )
  if values.dtype == dtype:
    return values.copy(), success.astype(bool)
  with np.errstate(over='ignore', invalid='ignore'):
    cast = values.astype(dtype)
  lost = np.isinf(cast) if dtype.kind == 'f' else cast != values
  if 1 in lost.tobytes():
    raise errors.InputError(
      f"The stored rewards are {dtype}, which can't hold the new reward "
      f'{values[lost][0]}. Store rewards as float32, and keep within its range.'
    )
  return cast, success.astype(bool)


def one_for_each(values: Any, count: int, what: str) -> np.ndarray:
  """Returns `values` as numbers [count], and never by broadcasting."""
  array = np.asarray(values)
  if array.shape == (count,) and array.dtype.kind in 'biuf':
    return array
  if array.dtype.kind not in 'biuf':
    raise errors.InputError(
      f'The {what} function returned {array.ravel()[:1].tolist()}, which are '
      'not numbers. Does it lack a return statement?'
    )
  if array.shape not in ((count,), (count, 1)):
    raise errors.InputError(
      f'The {what} function returned shape {array.shape} for {count} steps; '
      f'expected ({count},). Reduce over the last axis only (axis=-1)'
      + ', or use ObservationReward with vectorized=False' * (what != 'score')
      + '.'
    )
  return array.reshape(count)


def check_tolerance(tolerance: Any, high: float = _LARGEST) -> Any:
  if isinstance(tolerance, Mapping):
    return {k: check_tolerance(x, np.inf) for k, x in tolerance.items()}
  return errors.number('tolerance', tolerance, 0, high)
