"""A Gymnasium environment as a TF-Agents one. Imports Gymnasium on use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tf_agents.environments import py_environment
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step

from relabel.envs import seeds, success
from relabel.episodes import errors
from relabel.setups import env_instances


class GymnasiumEnv(py_environment.PyEnvironment):
  """Adapts a Gymnasium environment to TF-Agents.

  A termination has discount 0, and a truncation discount 1. Floats become
  float32. Observations are copies, so the environment may reuse its arrays.

  Args:
    env: An environment, or an id for `gymnasium.make`.
    seed: Seeds the first reset, and through it all later ones.
    **options: Go to `gymnasium.make`, such as `max_episode_steps`.

  Attributes:
    gym: The Gymnasium environment.
    info: Its latest info. `get_info()` holds only `is_success`.
  """

  def __init__(
    self, env: Any, *, seed: int | None = None, **options: Any
  ) -> None:
    super().__init__(handle_auto_reset=True)
    self._seed = seeds.check(seed)
    if isinstance(env, str):
      env = env_instances.make(env, **options)
    elif options:
      raise errors.InputError(
        f'{", ".join(options)} can only be given with an id, since the '
        'environment is made already.'
      )
    if not isinstance(env, env_instances.import_gymnasium().Env):
      raise errors.InputError(
        f'{env!r:.80} is no single Gymnasium environment. Pass one, or its id. '
        'For several, put a GymnasiumEnv of each in a BatchedPyEnvironment.'
      )
    self.gym = env
    self.info: dict[str, Any] = {}
    self._observation_spec = _spec(env.observation_space, 'observation')
    self._action_spec = _spec(env.action_space, 'action')

  def observation_spec(self) -> Any:
    return self._observation_spec

  def action_spec(self) -> Any:
    return self._action_spec

  def get_info(self) -> dict[str, np.float32]:
    return success.info(self.info.get('is_success', self.info.get('success')))

  def seed(self, seed: int | None) -> None:
    """Seeds the next reset."""
    self._seed = seeds.check(seed)

  def render(self, mode: str = 'rgb_array') -> Any:
    """Renders in the `render_mode` that the environment was made with."""
    return self.gym.render()

  def close(self) -> None:
    self.gym.close()

  def _reset(self) -> time_step.TimeStep:
    observation, self.info = self.gym.reset(seed=self._seed)
    self._seed = None
    return self._time_step(time_step.StepType.FIRST, 0, 1, observation)

  def _step(self, action: Any) -> time_step.TimeStep:
    observation, reward, terminated, truncated, self.info = self.gym.step(
      _to_space(self.gym.action_space, action)
    )
    kinds = time_step.StepType
    kind = kinds.LAST if terminated or truncated else kinds.MID
    return self._time_step(kind, reward, not terminated, observation)

  def _time_step(
    self, step_type: np.ndarray, reward: Any, discount: Any, observation: Any
  ) -> time_step.TimeStep:
    return time_step.TimeStep(
      step_type,
      _to_reward(reward),
      np.asarray(discount, np.float32),
      _to_spec(self._observation_spec, observation),
    )


def _spec(space: Any, name: str) -> Any:
  """Returns the nest of specs that stands for a space."""
  spaces = env_instances.import_gymnasium().spaces
  bounded = array_spec.BoundedArraySpec
  if isinstance(space, spaces.Dict):
    return {key: _spec(part, f'{name}/{key}') for key, part in space.items()}
  if isinstance(space, spaces.Tuple):
    return tuple(_spec(part, f'{name}/{i}') for i, part in enumerate(space))
  if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    last = space.start + count - 1
    return bounded(space.shape, space.dtype, space.start, last, name)
  if isinstance(space, spaces.MultiBinary):
    return bounded(space.shape, np.int32, 0, 1, name)
  if isinstance(space, spaces.Box):
    dtype, low, high = space.dtype, space.low, space.high
    if dtype.kind == 'b':
      return array_spec.ArraySpec(space.shape, dtype, name)
    if dtype.kind == 'f':
      dtype, largest = np.float32, np.finfo(np.float32).max
      low, high = (x.astype(float).clip(-largest, largest) for x in (low, high))
    # Some of TF-Agents' policies take only bounds that are one number.
    low, high = (
      x.flat[0] if len(np.unique(x)) == 1 else x for x in (low, high)
    )
    return bounded(space.shape, dtype, low, high, name)
  raise errors.InputError(
    f'The {name} is a {type(space).__name__} space, which TF-Agents has no '
    'spec for. Turn it into a Box with a wrapper.'
  )


def _to_spec(spec: Any, value: Any) -> Any:
  if isinstance(spec, dict):
    return {key: _to_spec(part, value[key]) for key, part in spec.items()}
  if isinstance(spec, tuple):
    return tuple(map(_to_spec, spec, value))
  array = np.array(value, spec.dtype)
  if array.shape != spec.shape:
    raise errors.InputError(
      f"The {spec.name} has shape {array.shape}, but the environment's "
      f'observation_space says {spec.shape}. Correct the space.'
    )
  return array


def _to_reward(reward: Any) -> np.ndarray:
  try:
    if reward is not None:
      return np.asarray(reward, np.float32).reshape(())
  except (TypeError, ValueError):
    pass
  raise errors.InputError(
    f"The environment's reward is {reward!r:.80}, but relabeling needs one "
    'number for each step. Combine its parts with a wrapper, such as '
    'gymnasium.wrappers.TransformReward(env, numpy.sum).'
  )


def _to_space(space: Any, value: Any) -> Any:
  if isinstance(space, Mapping):
    return {key: _to_space(part, value[key]) for key, part in space.items()}
  if space.shape is None:
    return tuple(map(_to_space, space, value))
  array = np.array(value, space.dtype).reshape(space.shape)
  discrete = env_instances.import_gymnasium().spaces.Discrete
  return array[()] if isinstance(space, discrete) else array
