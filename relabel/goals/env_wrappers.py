"""Looks through the wrappers around a goal environment."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import stand_ins

_GOALS = ('achieved_goal', 'desired_goal')


def find_method(env: Any, name: str) -> Callable[..., Any] | None:
  """Returns the method of the outermost wrapper that has it, or None."""
  methods = (getattr(layer, name, None) for layer in _layers(env))
  return next(filter(callable, methods), None)


def check(env: Any, success: str | None) -> None:
  """Warns of wrappers whose work the environment's functions know nothing of.

  Args:
    env: An environment with a `compute_reward`.
    success: The name of its method that decides success, if one does.
  """
  around = _around(env, 'compute_reward')
  if names := [type(w).__name__ for w in around if _changes_rewards(w)]:
    errors.warn(
      f'The wrapper {", ".join(names)} changes the rewards, but compute_reward '
      'lies inside it, so relabeled steps are paid on another scale than '
      'collected ones. Remove the wrapper (agents have reward_scale_factor), '
      'or give it a method compute_reward(achieved_goal, desired_goal, info) '
      'that pays as it does.'
    )
  if success:
    around = max(around, _around(env, success), key=len)
  if name := _goal_changer(around):
    errors.warn(
      f"The wrapper {name} changes the goals, but the environment's functions "
      'lie inside it, so they judge goals in the wrong units. Remove the '
      'wrapper (envs.GoalInputs scales inside the networks), or give it the '
      'methods compute_reward(achieved_goal, desired_goal, info) and '
      '_is_success(achieved_goal, desired_goal), in its own units.'
    )


def _layers(env: Any) -> Iterator[Any]:
  """Yields the environment and all that it wraps, outermost first."""
  seen: list[Any] = []
  while env is not None and not any(env is other for other in seen):
    # Asking such a proxy for an attribute that it lacks kills its worker.
    if all(hasattr(type(env), name) for name in ('access', 'wait_start')):
      raise errors.InputError(
        'The environment runs in another process, where its functions are out '
        'of reach. Give GoalEnvReward a separate instance, made in this '
        'process by the same constructor. It is never stepped.'
      )
    yield env
    seen.append(env)
    keys = ('pyenv', 'envs', 'gym', 'env', 'unwrapped')
    inner = (getattr(env, key, None) for key in keys)
    env = next((wrapped for wrapped in inner if wrapped is not None), None)
    if isinstance(env, list | tuple):  # A batch, whose members are alike.
      env = env[0]


def _around(env: Any, name: str) -> list[Any]:
  """Returns the layers outside the one that defines a method."""
  return list(
    itertools.takewhile(
      lambda layer: inspect.getattr_static(layer, name, None) is None,
      _layers(env),
    )
  )


def _changes_rewards(wrapper: Any) -> bool:
  if 'return_rms' in getattr(wrapper, '__dict__', ()):  # NormalizeReward
    return True
  if not callable(getattr(type(wrapper), 'reward', None)):
    return False
  try:
    change = stand_ins.of(wrapper, {}).reward
    return any(change(value) != value for value in (-1.0, -0.25, 0.0, 1.0))
  except Exception:  # It is there to change them.
    return True


def _goal_changer(wrappers: list[Any]) -> str | None:
  """Names the wrapper whose `observation` loses the values of a sample goal."""
  observation: Any = None
  goals: dict[str, np.ndarray] = {}
  for wrapper in reversed(wrappers):
    if not callable(getattr(type(wrapper), 'observation', None)):
      continue
    with contextlib.suppress(Exception):  # It may need a running episode.
      if not goals:
        space = copy.deepcopy(wrapper.env.observation_space)
        space.seed(0)
        observation = space.sample()
        goals = {key: _numbers(observation[key]) for key in _GOALS}
      stand_in = stand_ins.of(wrapper, {})
      stand_in.render = None
      observation = stand_in.observation(observation)
      for key, values in goals.items():
        has_key = isinstance(observation, dict) and key in observation
        kept = _numbers(observation[key] if has_key else observation)
        if not np.isin(values, kept).all():
          return type(wrapper).__name__
  return None


def _numbers(value: nest.Nest) -> np.ndarray:
  leaves = [np.ravel(leaf) for leaf in nest.flatten(value)]
  return np.concatenate(leaves).astype(np.float32)
