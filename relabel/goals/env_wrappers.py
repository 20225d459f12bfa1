"""Looks through the wrappers around a goal environment."""

import ast
import contextlib
import copy
import inspect
import itertools
import sys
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


def find_goal_space(env: Any, name: str) -> Any:
  """Returns the space of the goals that a method takes, or None."""
  for layer in list(_layers(env))[len(_around(env, name)) :]:
    with contextlib.suppress(AttributeError, KeyError, TypeError):
      return layer.observation_space['desired_goal']
  return None


def as_code(env: Any, methods: list[str]) -> str:
  """Returns code that makes an environment with these methods, or 'env'."""
  *wrappers, inner = _layers(env)
  spec: Any = getattr(inner, 'spec', None)
  if not type(spec).__module__.startswith('gymnasium.') or any(
    len(_around(env, name)) < len(wrappers) for name in methods
  ):
    return 'env'
  if (registered := sys.modules['gymnasium'].registry.get(spec.id)) is None:
    return 'env'
  arguments = [repr(spec.id)]
  for key, value in spec.kwargs.items():
    if repr(value) != repr(registered.kwargs.get(key)):
      arguments.append(f'{key}={value!r}')
      try:
        ast.literal_eval(repr(value))
      except (SyntaxError, ValueError):
        return 'env'
  return f'gymnasium.make({", ".join(arguments)})'


def check(env: Any, success: str | None) -> None:
  """Refuses wrappers whose work the environment's functions know nothing of.

  A wrapper that changes only some values, as clipping does, may never meet
  them. It gets a warning.

  Args:
    env: An environment with a `compute_reward`.
    success: The name of its method that decides success, if one does.
  """
  around = _around(env, 'compute_reward')
  for wrapper in around:
    _report(
      _changed_rewards(wrapper),
      f'The wrapper {type(wrapper).__name__} changes the rewards, but '
      'compute_reward lies inside it, so relabeled steps would be paid on '
      'another scale than collected ones. Remove the wrapper (scale in the '
      'agent instead), or give it a method compute_reward(achieved_goal, '
      'desired_goal, info) that pays as it does.',
    )
  if success:
    around = max(around, _around(env, success), key=len)
  if changer := _goal_changer(around):
    name, changed = changer
    _report(
      changed,
      f"The wrapper {name} changes the goals, but the environment's functions "
      'lie inside it, so they judge goals in the wrong units. Remove the '
      'wrapper (envs.GoalInputs scales inside the networks), or give it the '
      'methods compute_reward(achieved_goal, desired_goal, info) and '
      '_is_success(achieved_goal, desired_goal), in its own units.',
    )


def _report(changed: list[bool], message: str) -> None:
  """Raises if a wrapper changed every value tried, and warns if only some."""
  if all(changed):
    raise errors.InputError(message)
  if any(changed):
    errors.warn(message)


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


def _changed_rewards(wrapper: Any) -> list[bool]:
  """Says for each of some rewards whether the wrapper changes it."""
  if 'return_rms' in getattr(wrapper, '__dict__', ()):  # NormalizeReward
    return [True]
  if not callable(getattr(type(wrapper), 'reward', None)):
    return [False]
  try:
    change = stand_ins.of(wrapper, {}).reward
    changed = [change(value) != value for value in (-1.0, -0.25, 0.25, 1.0)]
    return changed if any(changed) else [False, change(0.0) != 0]
  except Exception:  # It is there to change them, but nothing shows how.
    return [True, False]


def _goal_changer(wrappers: list[Any]) -> tuple[str, list[bool]] | None:
  """Finds the wrapper whose `observation` loses the values of a sample goal.

  Args:
    wrappers: The layers to try, outermost first.

  Returns:
    Its name, and for each value whether it is lost; or None.
  """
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
          # A value that was merely rounded is not lost for certain.
          lost = ~np.isin(values.astype(np.float16), kept.astype(np.float16))
          return type(wrapper).__name__, [True, *lost[values != 0]]
  return None


def _numbers(value: nest.Nest) -> np.ndarray:
  leaves = [np.ravel(leaf) for leaf in nest.flatten(value)]
  return np.concatenate(leaves).astype(np.float32)
