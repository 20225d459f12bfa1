"""The reward of a Gymnasium goal environment, from its own functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.goals import rewards
from relabel.goals import steps as steps_lib

# How many rows of a batch are compared with single calls.
_CHECKED_ROWS = 32


class GoalEnvReward:
  """Scores steps with an environment's `compute_reward`.

  A success is decided by the first of these that exists: the argument
  `success`; the environment's `_is_success`, which Fetch and highway-env have;
  its `compute_terminated`. It is never read off a reward. None of the functions
  needs to take batches.

  Args:
    env: A Gymnasium environment, wrapped or not, or an `envs.GymnasiumEnv`.
    success: A function `(achieved_goal, desired_goal)` that says whether the
      goal is reached.
  """

  def __init__(
    self, env: Any, *, success: Callable[[Any, Any], Any] | None = None
  ) -> None:
    compute_reward = find_method(env, 'compute_reward')
    if compute_reward is None:
      raise errors.InputError(
        f'{env!r:.80} has no compute_reward, so it is no goal environment. '
        'State its reward with SparseReward or ObservationReward.'
      )
    if success is not None and not callable(success):
      raise errors.InputError(
        'success must be a function (achieved_goal, desired_goal); got '
        f'{success!r}.'
      )
    self._reward = _GoalFunction(compute_reward, 'compute_reward', True)
    self._success: _GoalFunction | None = None
    if test := success or find_method(env, '_is_success'):
      self._success = _GoalFunction(test, 'success', False)
    elif test := find_method(env, 'compute_terminated'):
      self._success = _GoalFunction(test, 'compute_terminated', True)
    self._probed = False

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    achieved, desired = steps.achieved_goal, steps.desired_goal
    reward = self._reward(achieved, desired)
    if not self._probed and len(desired):
      self._probe(desired[:1])
    if self._success is None:
      return reward, np.zeros(len(reward), bool)
    return reward, self._success(achieved, desired)

  def _probe(self, goal: np.ndarray) -> None:
    """Warns if even a step that lands on its goal is no success."""
    blind = self._success is None or not self._success(goal, goal)[0]
    self._probed = True
    if blind:
      errors.warn(
        "The environment doesn't say when a goal is reached, so no step counts "
        'as a success: no copy is cut, and every episode counts as failed. '
        'Give GoalEnvReward a function success(achieved_goal, desired_goal).'
      )


def find_method(env: Any, name: str) -> Callable[..., Any] | None:
  """Returns the method of the outermost wrapper that has it, or None."""
  seen: list[Any] = []
  while env is not None and not any(env is other for other in seen):
    if callable(method := getattr(env, name, None)):
      return method
    seen.append(env)
    keys = ('pyenv', 'envs', 'gym', 'env', 'unwrapped')
    inner = (getattr(env, key, None) for key in keys)
    env = next((wrapped for wrapped in inner if wrapped is not None), None)
    if isinstance(env, list | tuple):  # A batch, whose members are alike.
      env = env[0]
  return None


class _GoalFunction:
  """Calls a function of two goals on batches, once it has proved to take them.

  The right shape is no proof: a function for one goal may sum over the wrong
  axis, or repeat one flag for all rows. So its answers are compared with single
  calls until they have agreed on a batch where either fault would show.
  """

  def __init__(
    self, fn: Callable[..., Any], name: str, takes_info: bool
  ) -> None:
    self._fn = fn
    self._name = name
    self._takes_info = takes_info
    self._batched: bool | None = None

  def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Returns values [N] for goals [N, ...]."""
    count = len(achieved)
    if self._batched is False or (self._batched is None and count < 2):
      return self._each(achieved, desired)
    try:
      values = self._all(achieved, desired)
    except Exception:  # If single calls fail too, they say why.
      self._batched = False
      return self._each(achieved, desired)
    if self._batched:
      return values
    if values.min() == values.max() or count in achieved.shape[1:]:
      return self._each(achieved, desired)  # This batch can prove nothing.
    spread = np.arange(0, count, max(1, count // _CHECKED_ROWS))
    rows = np.append(spread, [values.argmin(), values.argmax()])
    single = self._each(achieved[rows], desired[rows])
    self._batched = np.allclose(values[rows], single, rtol=1e-5, atol=1e-6)
    return values if self._batched else self._each(achieved, desired)

  def _all(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    infos = np.full(len(achieved), {}, object)
    values = self._call(achieved, desired, infos)
    return rewards.one_for_each(values, len(achieved), self._name)

  def _each(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    values = [self._one(*pair) for pair in zip(achieved, desired, strict=True)]
    return rewards.one_for_each(values, len(achieved), self._name)

  def _one(self, achieved: np.ndarray, desired: np.ndarray) -> Any:
    try:
      value = np.asarray(self._call(achieved, desired, {}))
      if value.size == 1:
        return value.item()
      problem = f'it returned shape {value.shape}'
    except Exception as error:
      problem = repr(error)
    try:  # It may take batches only.
      return self._all(achieved[None], desired[None])[0]
    except Exception:
      raise errors.InputError(
        f'The {self._name} function gave no number for one pair of goals and '
        f'an empty info: {problem}. If it needs more than the goals, write a '
        'reward that reads relabel.Steps.'
      ) from None

  def _call(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
    # Copies, since the function may work in place.
    goals = (achieved.copy(), desired.copy())
    return self._fn(*goals, info) if self._takes_info else self._fn(*goals)
