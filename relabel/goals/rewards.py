"""Rewards: what a step earns under a goal and, apart, whether it succeeded."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import steps as steps_lib

_LARGEST = sys.float_info.max
# Up to so many squares are added from left to right, as `np.linalg.norm` does.
SUMMED_IN_ORDER = 7
_PROBES = 64


class Reward(Protocol):
  """Scores a batch of steps."""

  def __call__(self, steps: steps_lib.Steps, /) -> tuple[Any, Any]:
    """Returns rewards [N], and booleans [N] that mark the successes."""


class SparseReward:
  """One reward within `tolerance` of the goal, and another elsewhere.

  Args:
    tolerance: The greatest Euclidean distance that is a success.
    dims: The entries of the goal's last axis that count; by default all.
    success_reward: The reward of a success.
    failure_reward: The reward of any other step.
  """

  def __init__(
    self,
    tolerance: float,
    dims: Iterable[int] | None = None,
    success_reward: float = 1.0,
    failure_reward: float = 0.0,
  ) -> None:
    self.tolerance = errors.number('tolerance', tolerance, 0, _LARGEST)
    self.dims = _check_dims(dims)
    self.success_reward = errors.number(
      'success_reward', success_reward, -_LARGEST, _LARGEST
    )
    self.failure_reward = errors.number(
      'failure_reward', failure_reward, -_LARGEST, _LARGEST
    )

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    success = _within(steps, self.dims, self.tolerance)
    rewards = np.array([self.failure_reward, self.success_reward])
    return rewards.take(np.asarray(success).view(np.uint8)), success


class DistanceReward:
  """Minus the Euclidean distance to the goal.

  It reads only `achieved_goal` and `desired_goal` of its argument, which may be
  NumPy arrays or tensors [N, ...].

  Args:
    dims: The entries of the goal's last axis that count; by default all.
    tolerance: The greatest distance that is a success. With None, nothing is.
  """

  def __init__(
    self, dims: Iterable[int] | None = None, tolerance: float | None = None
  ) -> None:
    self.dims = _check_dims(dims)
    self.tolerance = (
      None
      if tolerance is None
      else errors.number('tolerance', tolerance, 0, _LARGEST)
    )

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    distance = _distance(steps.achieved_goal, steps.desired_goal, self.dims)
    limit = -1.0 if self.tolerance is None else self.tolerance
    return 0.0 - distance, distance <= limit


class ObservationReward:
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
        '`success` (--success_fn).'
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
        'Return one number; or pass vectorized=True if it takes a batch.'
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
  if not len(steps):
    return np.zeros(0, dtype), np.zeros(0, bool)
  result = reward(steps)
  if not isinstance(result, tuple) or len(result) != 2:
    raise errors.InputError(
      'A reward must return the pair (reward, success), not a '
      f'{type(result).__name__}. For a function of the observation alone, use '
      'ObservationReward.'
    )
  values = one_for_each(result[0], len(steps), 'reward')
  success = one_for_each(result[1], len(steps), 'success')
  if not np.isfinite(values).all():
    step = np.isfinite(values).argmin()
    raise errors.InputError(
      f'The reward function returned {values[step]} for step '
      f'{steps.time[step]} of an episode. It must be finite for every goal: '
      'check it, and the observations, for NaN and division by zero.'
    )
  if success.dtype != bool and not ((success == 0) | (success == 1)).all():
    raise errors.InputError(
      'Success must be true or false for each step, but it has values such as '
      f'{success[(success != 0) & (success != 1)][0]}. Compare it with a '
      'threshold.'
    )
  cast = values.astype(dtype)
  if dtype.kind != 'f' and (cast != values).any():
    raise errors.InputError(
      f"The stored rewards are {dtype}, which can't hold the new reward "
      f'{values[cast != values][0]}. Store rewards as float32.'
    )
  return cast, success.astype(bool)


def one_for_each(values: Any, count: int, what: str) -> np.ndarray:
  """Returns `values` as numbers [count], and never by broadcasting."""
  array = np.asarray(values)
  if array.dtype.kind not in 'biuf':
    raise errors.InputError(
      f'The {what} function returned {array.ravel()[:1].tolist()}, which are '
      'not numbers. Does it lack a return statement?'
    )
  if array.shape not in ((count,), (count, 1)):
    raise errors.InputError(
      f'The {what} function returned shape {array.shape} for {count} steps; '
      f'expected ({count},). Reduce over the last axis only (axis=-1), or use '
      'ObservationReward with vectorized=False.'
    )
  return array.reshape(count)


def _check_dims(dims: Iterable[int] | None) -> tuple[int, ...] | None:
  if dims is None:
    return None
  array = np.array(list(dims) if isinstance(dims, Iterable) else dims)
  if array.ndim != 1 or not array.size or array.dtype.kind not in 'iu':
    raise errors.InputError(
      f'dims must list positions in the goal, as in [0, 1, 2]; got {dims!r}.'
    )
  return tuple(array.tolist())


def columns_of(dims: tuple[int, ...] | None, shape: Sequence[int]) -> list[int]:
  """Returns the entries of the last axis that count, in goals [N, ...]."""
  width = shape[-1] if len(shape) > 1 else 0
  if dims is None:
    return list(range(width))
  columns = [dim % width for dim in dims if -width <= dim < width]
  if len(set(columns)) != len(dims):
    raise errors.InputError(
      f'dims {list(dims)} must be distinct positions in a goal, which has '
      f'{width} entries. Count them from the start of the goal, or correct '
      'goal_size.'
    )
  return columns


def _within(
  steps: steps_lib.Steps, dims: tuple[int, ...] | None, tolerance: float
) -> Any:
  """Says which achieved goals are within `tolerance` of the desired ones."""
  a, b = steps.achieved_goal, steps.desired_goal
  size = math.prod(a.shape[1:])
  if dims is not None or size < 16 * _PROBES or np.asarray(a).dtype != np.uint8:
    return _distance(a, b, dims) <= tolerance
  # Between most images, a sample of the pixels is already too far apart.
  a, b = np.reshape(a, (len(a), size)), np.reshape(b, (len(a), size))
  probes = np.s_[:, :: size // _PROBES | 1]
  near = _distance(a[probes], b[probes], None) <= tolerance
  unequal = near.copy()
  unequal[near] = (a[near] != b[near]).any(axis=1)
  near[unequal] = _distance(a[unequal], b[unequal], None) <= tolerance
  return near


def _distance(achieved: Any, desired: Any, dims: tuple[int, ...] | None) -> Any:
  """Returns Euclidean distances [N] between the achieved and desired goals."""
  columns = None if dims is None else columns_of(dims, achieved.shape)
  if not (isinstance(achieved, np.ndarray) and isinstance(desired, np.ndarray)):
    return _tensor_distance(achieved, desired, columns)
  gap = _difference(achieved, desired)
  if columns is not None:
    gap = gap[..., columns]
  gap = gap.reshape(len(gap), math.prod(gap.shape[1:]))
  if gap.shape[1] > SUMMED_IN_ORDER:
    return np.sqrt(np.einsum('ij,ij->i', gap, gap))
  gap *= gap
  total = gap[:, 0].copy()
  for column in gap.T[1:]:
    total += column
  return np.sqrt(total, out=total)


def _difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
  """Subtracts, up to sign, in floats: integers never wrap round."""
  dtype = np.result_type(a, b)
  if dtype.kind == 'f':
    return np.subtract(a, b, dtype=np.promote_types(dtype, np.float32))
  if dtype.kind not in 'biu':
    raise errors.InputError(
      f'Goals of type {dtype} have no distance. Write a reward that compares '
      'them.'
    )
  if dtype.itemsize == 8:  # Too wide for a float64 to tell neighbours apart.
    return (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64).astype(float)
  return np.subtract(a, b, dtype=float)


def _tensor_distance(a: Any, b: Any, columns: list[int] | None) -> Any:
  import tensorflow as tf

  a = tf.convert_to_tensor(a)
  dtype = a.dtype if a.dtype.is_floating else tf.float32
  gap = tf.cast(a, dtype) - tf.cast(b, dtype)
  if columns is not None:
    gap = tf.gather(gap, columns, axis=-1)
  return tf.sqrt(tf.reduce_sum(gap * gap, axis=list(range(1, gap.shape.rank))))
