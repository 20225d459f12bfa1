"""What recording into a `GoalBuffer` adds to a step of an environment."""

import functools
from typing import Any

import gymnasium
import numpy as np
from absl import app

import relabel
from benchmarks import measure

_EPISODE = 50
_STEPS = 20 * _EPISODE
_SIZES = {'observation': 25, 'achieved_goal': 3, 'desired_goal': 3}  # Fetch's.
_OBSERVATIONS = gymnasium.spaces.Dict(
  {
    name: gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
    for name, size in _SIZES.items()
  }
)
_ACTIONS = gymnasium.spaces.Box(-1, 1, (4,))


def _observations(*outer: int) -> list[dict[str, np.ndarray]]:
  """Returns random states, whose goal is too far away to reach."""
  rng = np.random.default_rng(0)
  return [
    {
      **{name: rng.random((*outer, size)) for name, size in _SIZES.items()},
      'desired_goal': np.full((*outer, 3), 9.0),
    }
    for _ in range(_EPISODE + 1)
  ]


class _Single(gymnasium.Env[Any, Any]):
  """Costs next to nothing, so that its noise doesn't hide the difference."""

  observation_space, action_space = _OBSERVATIONS, _ACTIONS

  def __init__(self) -> None:
    self._states, self._time = _observations(), 0

  def reset(self, *, seed: Any = None, options: Any = None) -> Any:
    self._time = 0
    return self._states[0], {}

  def step(self, action: Any) -> Any:
    self._time += 1
    return self._states[self._time], -1.0, False, self._time == _EPISODE, {}


class _Vector(gymnasium.vector.VectorEnv[Any, Any, Any]):
  """The same for 64 environments, whose episodes end together or in turn."""

  num_envs = 64
  single_observation_space, single_action_space = _OBSERVATIONS, _ACTIONS

  def __init__(self, mode: str, together: bool) -> None:
    self.metadata = {'autoreset_mode': mode}
    rows = np.arange(self.num_envs)
    period = _EPISODE + (mode == 'NextStep')
    finals = _observations()
    self._results = []
    for time, state in enumerate(_observations(len(rows))[:period]):
      done = (time + rows * (not together)) % period == _EPISODE - 1
      info = {}
      if mode == 'SameStep' and done.any():
        info['final_obs'] = [finals[time] if x else None for x in done]
      reward = np.full(len(rows), -1.0)
      self._results.append((state, reward, np.zeros_like(done), done, info))
    self._time = -1

  def reset(self, *, seed: Any = None, options: Any = None) -> Any:
    return self._results[-1][0], {}

  def step(self, actions: Any) -> Any:
    self._time += 1
    return self._results[self._time % len(self._results)]


def _run(env: Any, action: np.ndarray) -> None:
  single = action.ndim == 1
  for _ in range(_STEPS):
    truncated = env.step(action)[3]
    if single and truncated:
      env.reset()


def main(_: Any) -> None:
  """Prints the microseconds that recording adds, storing included."""
  hindsight = relabel.Hindsight(
    relabel.DictLayout(),
    relabel.SparseReward(0.05, success_reward=0, failure_reward=-1),
    relabel.Future(),
    terminate=False,
  )
  cases: dict[str, Any] = {'1 environment': _Single}
  for mode in ('NextStep', 'SameStep'):
    for ends, together in [('together', True), ('in turn', False)]:
      name = f'64, {mode}, ending {ends}'
      cases[name] = functools.partial(_Vector, mode, together)
  for name, make in cases.items():
    buffer = relabel.GoalBuffer(100_000, hindsight)
    envs = {'bare': make(), 'recorded': buffer.record(make())}
    rows = getattr(envs['bare'], 'num_envs', 1)
    action = np.zeros((rows, 4) if rows > 1 else 4, np.float32)
    for env in envs.values():
      env.reset()
    seconds = measure.interleaved(
      {key: functools.partial(_run, env, action) for key, env in envs.items()}
    )
    added = (seconds['recorded'] - seconds['bare']) / _STEPS / rows * 1e6
    target = 10 if rows == 1 else 2
    print(f'{name}: {added:.2f} µs for each environment (target {target})')


if __name__ == '__main__':
  app.run(main)
