"""Makes an instance of an environment that is safe to experiment on."""

import contextlib
import copy
import dataclasses
import importlib
import importlib.util
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest

# Packages of goal environments, which register their ids when imported.
_SUITES = ('gymnasium_robotics', 'highway_env', 'panda_gym')
# Wrappers that change no step, but show, write or reset by themselves.
_SKIPPED = {
  'Autoreset',
  'HumanRendering',
  'Monitor',
  'PassiveEnvChecker',
  'RecordEpisodeStatistics',
  'RecordVideo',
  'RenderCollection',
}
# Arguments that open a window, and the values that don't.
_WINDOWS = {
  'render_mode': ('human', 'rgb_array'),
  'renderer': ('OpenGL', 'Tiny'),
}


def make(name: Any, /, **options: Any) -> Any:
  """Calls `gymnasium.make`, and imports the package of a known suite's id.

  Args:
    name: An id or an `EnvSpec`.
    **options: Go to `gymnasium.make`.
  """
  gymnasium = import_gymnasium()
  for suite in _SUITES:
    known = (
      not isinstance(name, str) or ':' in name or name in gymnasium.registry
    )
    if not known and importlib.util.find_spec(suite):
      importlib.import_module(suite)
  try:
    return gymnasium.make(name, **options)
  except (gymnasium.error.Error, ImportError) as error:
    name = getattr(name, 'id', name)
    raise errors.InputError(
      f"Gymnasium can't make {name!r}: {str(error).rstrip('. ')}. If a package "
      'registers it, install that and write `package:Name-v0`.'
    ) from None


@contextlib.contextmanager
def spare(env: Any) -> Iterator[tuple[Any, Any]]:
  """Yields a spare instance, and the one whose functions score steps.

  The second is the caller's own wherever that runs in this process, so that a
  reward sees later changes to it. On exit the spare instance is closed, and
  the global random states are as they were.

  Args:
    env: Anything that `Hindsight.from_env` takes.
  """
  with contextlib.ExitStack() as stack:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    yield _spare(env, stack)


def layers(env: Any) -> list[Any]:
  """Returns a single environment and all that it wraps, outermost first."""
  inner = vars(env).get('env')
  return [env] + (layers(inner) if hasattr(inner, 'step') else [])


def import_gymnasium() -> Any:
  """Returns the Gymnasium module, or says how to install it."""
  try:
    return importlib.import_module('gymnasium')
  except ImportError:
    raise errors.InputError(
      'Gymnasium is not installed. In a clone, run: pip install ".[gymnasium]"'
    ) from None


def _spare(env: Any, stack: contextlib.ExitStack) -> tuple[Any, Any]:
  if isinstance(env, str):
    made = make(env)
    stack.callback(made.close)
    return made, made
  kind, own = type(env), getattr(env, '__dict__', {})
  if hasattr(kind, 'wait_start'):  # It is a worker of ParallelPyEnvironment.
    raise _no_copy('it runs in another process')
  if hasattr(kind, 'pyenv'):
    return _spare(env.pyenv, stack)
  if hasattr(kind, 'time_step_spec') and '_envs' in own:
    return _spare(own['_envs'][0], stack)
  if hasattr(kind, 'time_step_spec'):
    return _spare_py_environment(env, stack)
  if hasattr(env, 'single_observation_space'):
    return _spare_member(env, stack)
  if not (hasattr(env, 'unwrapped') and hasattr(env, 'action_space')):
    raise errors.InputError(
      f'{env!r:.80} is no Gymnasium environment. Pass one, its id, a vector '
      'environment or an envs.GymnasiumEnv.'
    )
  *wrappers, base = layers(env)
  with _copying():
    made = _fresh(base, stack)
    memo = {id(base): made}
    for wrapper in reversed(wrappers):
      if type(wrapper).__name__ not in _SKIPPED:
        made = copy.deepcopy(wrapper, memo)
      memo[id(wrapper)] = made
  return made, env


def _spare_member(env: Any, stack: contextlib.ExitStack) -> tuple[Any, Any]:
  """Returns one member of a vector environment, in the vector's wrappers."""
  own, wrappers = vars(env), import_gymnasium().wrappers
  if 'envs' in own:
    return _spare(env.envs[0], stack)
  if 'env_fns' in own:  # The members run in other processes.
    made = env.env_fns[0]()
    # The function may return an instance that its caller still uses.
    if not any(made is x.cell_contents for x in _cells(env.env_fns[0])):
      stack.callback(made.close)
    return _spare(made, stack)
  if 'env' not in own:
    raise _no_copy('it is a vector environment with no separate members')
  made, live = _spare_member(env.env, stack)
  single = own.get('wrapper')
  if hasattr(env, 'observations') and hasattr(single, 'func'):
    space = env.single_observation_space
    made = wrappers.TransformObservation(made, single.func, space)
  elif hasattr(env, 'rewards') and hasattr(single, 'func'):
    made = wrappers.TransformReward(made, single.func)
  elif any(hasattr(env, x) for x in ('observations', 'rewards', 'return_rms')):
    raise errors.InputError(
      f'The vector wrapper {type(env).__name__} changes observations or '
      "rewards, and can't be tried on one environment. Remove it, or wrap "
      'each member instead.'
    )
  return made, live


def _cells(function: Any) -> tuple[Any, ...]:
  return getattr(function, '__closure__', None) or ()


def _spare_py_environment(
  env: Any, stack: contextlib.ExitStack
) -> tuple[Any, Any]:
  """Copies a `GymnasiumEnv` and the TF-Agents wrappers around it."""
  chain = [env]
  while '_env' in vars(chain[-1]):
    chain.append(vars(chain[-1])['_env'])
  adapter = chain[-1]
  if 'gym' not in vars(adapter):
    raise errors.InputError(
      f'{type(adapter).__name__} is no Gymnasium environment, so it has no '
      'compute_reward to ask. State the set-up yourself: Hindsight(layout, '
      'reward, strategy).'
    )
  made, live = _spare(adapter.gym, stack)
  # These wrappers forward every attribute, which `deepcopy` can't cope with.
  memo = {id(layer): object.__new__(type(layer)) for layer in chain}
  memo[id(adapter.gym)] = made
  with _copying():
    for layer in chain:
      vars(memo[id(layer)]).update(copy.deepcopy(vars(layer), memo))
  return _AsGymnasium(memo[id(env)], made), live


class _AsGymnasium:
  """Steps a TF-Agents environment as a Gymnasium one."""

  def __init__(self, outer: Any, inner: Any) -> None:
    self.outer, self.env = outer, inner
    self.action_space = _space(outer.action_spec())
    self.history_length = getattr(outer, '_history_length', 1)

  def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
    self.outer.seed(seed)
    return self.outer.reset().observation, {}

  def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    step = self.outer.step(nest.to_numpy(action))
    last = bool(step.is_last())
    ended = last and not step.discount
    return step.observation, step.reward, ended, last, self.outer.info


def _space(spec: Any) -> Any:
  spaces = import_gymnasium().spaces
  if isinstance(spec, dict):
    return spaces.Dict({key: _space(part) for key, part in spec.items()})
  if isinstance(spec, tuple):
    return spaces.Tuple(map(_space, spec))
  low, high = (
    np.broadcast_to(getattr(spec, name, default), spec.shape).astype(spec.dtype)
    for name, default in (('minimum', 0), ('maximum', 1))
  )
  return spaces.Box(low, high, spec.shape, spec.dtype)


def _no_copy(reason: str) -> errors.InputError:
  return errors.InputError(
    f"The environment can't be copied for experiments: {reason}. Pass its id, "
    'or one that gymnasium.make made; or state the set-up yourself: '
    'Hindsight(layout, GoalEnvReward(env), strategy, terminate=...).'
  )


@contextlib.contextmanager
def _copying() -> Iterator[None]:
  try:
    with warnings.catch_warnings():  # The first instance gave them already.
      warnings.simplefilter('ignore')
      yield
  except errors.InputError:
    raise
  except Exception as error:
    raise _no_copy(f'{type(error).__name__}: {error}') from error


def _fresh(base: Any, stack: contextlib.ExitStack) -> Any:
  """Returns a second instance of an unwrapped environment."""
  # A deep copy would share a simulator that is known only by a number.
  if getattr(base, 'spec', None) or hasattr(base, '_ezpickle_args'):
    made = _constructed(base, stack)
    changes = list(_changes(base, made, 2))
    if any(isinstance(value, int | str) for _, _, value in changes):
      # A handle or a temporary path differs between any two instances.
      twin = _constructed(base, stack)
      unique = {(id(x), name) for x, name, _ in _changes(twin, made, 2)}
      changes = [
        (x, name, value)
        for x, name, value in changes
        if (id(x), name) not in unique or not isinstance(value, int | str)
      ]
    for owner, name, value in changes:
      owner[name] = copy.deepcopy(value)
    return made
  module = vars(sys.modules.get(type(base).__module__, sys))
  for value in (*module.values(), *map(type, vars(base).values())):
    names = (getattr(value, x, '') for x in ('__name__', '__module__'))
    if any('pybullet' in str(name) for name in names):
      raise _no_copy('a copy would share its PyBullet simulation')
  windows = (vars(base).get(x) for x in ('viewer', 'window', 'screen', 'clock'))
  memo = {id(x): None for x in windows if hasattr(x, 'close') or _is_pygame(x)}
  made = copy.deepcopy(base, memo)
  if vars(made).get('render_mode') == 'human':
    made.render_mode = None
  # It isn't closed: it opened nothing, and `close` may end what the two share.
  return made


def _is_pygame(value: Any) -> bool:
  return type(value).__module__.startswith('pygame')


def _constructed(base: Any, stack: contextlib.ExitStack) -> Any:
  """Makes the environment again from its arguments, but with no window."""
  spec = getattr(base, 'spec', None)
  options = dict(spec.kwargs if spec else base._ezpickle_kwargs)
  if spec and getattr(base, 'render_mode', None) == 'human':
    options['render_mode'] = 'human'
  for name, (shown, hidden) in _WINDOWS.items():
    if options.get(name) == shown:
      options[name] = hidden
  if spec:
    spec = dataclasses.replace(spec, kwargs=options, additional_wrappers=())
    made = import_gymnasium().make(spec, disable_env_checker=True).unwrapped
  else:
    arguments = [
      'rgb_array' if isinstance(x, str) and x == 'human' else x
      for x in base._ezpickle_args
    ]
    made = type(base)(*arguments, **options)
  if made is base:
    raise _no_copy('its entry point always returns the same instance')
  stack.callback(made.close)
  return made


def _changes(
  live: Any, made: Any, depth: int
) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
  """Yields the plain settings that differ: a dictionary, a key and a value."""
  source, target = (x if isinstance(x, dict) else vars(x) for x in (live, made))
  for name, value in source.items():
    other = target.get(name)
    if name in (*_WINDOWS, 'spec', 'metadata') or str(name).startswith('_'):
      continue
    if isinstance(value, int | float | str | np.generic):
      if type(value) is not type(other) or value != other:
        yield target, name, value
    elif isinstance(value, np.ndarray):  # A view belongs to the simulator.
      if value.flags.owndata and not np.array_equal(value, other):
        yield target, name, value
    elif (
      depth
      and value is not other
      and type(value) is type(other)
      and (isinstance(value, dict) or hasattr(value, '__dict__'))
    ):
      yield from _changes(value, other, depth - 1)
