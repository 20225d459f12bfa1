"""Stable-Baselines3 with HER on FetchPush, for a given wall time.

  python -m benchmarks.peers.learning tuned --minutes=5

`tuned` is TQC with RL Zoo's settings for FetchPush (hyperparams/tqc.yml), which
are meant for a GPU. `small` is SAC with networks, batches and updates the size
of relabel-train's. It runs in .venv-peers, on one thread.
"""

import os
import pathlib
import sys
import time
from collections.abc import Sequence
from typing import Any

from absl import app, flags

from benchmarks.peers import contest
from tools import run

_MINUTES = flags.DEFINE_float('minutes', 5, 'The time to train for.')
_SEED = flags.DEFINE_integer('seed', 0, 'Fixes the run.')
_TASK, _TESTS = 'FetchPush-v4', 50


def _model(name: str, env: Any) -> Any:
  import sb3_contrib
  import stable_baselines3

  common = {
    'gamma': 0.95,
    'learning_rate': 1e-3,
    'tau': 0.05,
    'replay_buffer_class': stable_baselines3.HerReplayBuffer,
    'seed': _SEED.value,
  }
  if name == 'tuned':
    nets = {'net_arch': [512] * 3, 'n_critics': 2}
    return sb3_contrib.TQC(
      'MultiInputPolicy', env, batch_size=2048, policy_kwargs=nets, **common
    )
  nets = {'net_arch': [128] * 3}
  return stable_baselines3.SAC(
    'MultiInputPolicy', env, train_freq=2, policy_kwargs=nets, **common
  )


def _compete(name: str) -> None:
  import gymnasium

  env = gymnasium.make(f'gymnasium_robotics:{_TASK}')
  model = _model(name, env)
  end = time.monotonic() + 60 * _MINUTES.value
  model.learn(10**9, callback=lambda *_: time.monotonic() < end)
  successes = 0
  for _ in range(_TESTS):
    (seen, info), truncated = env.reset(), False
    while not truncated:
      action, _ = model.predict(seen, deterministic=True)
      seen, _, _, truncated, info = env.step(action)
    successes += info['is_success']
  print(
    f'{name}, seed {_SEED.value}: {successes / _TESTS:.0%} at '
    f'{model.num_timesteps:,} steps, {_MINUTES.value:g} minutes'
  )


def main(argv: Sequence[str]) -> None:
  if argv[1:] not in (['tuned'], ['small']):
    raise app.UsageError('Pass tuned or small.')
  python = run.environment('.venv-peers', contest.pins(), pinned_python=True)
  if not python.is_relative_to(pathlib.Path(sys.prefix)):
    command = [str(python), '-m', 'benchmarks.peers.learning', *sys.argv[1:]]
    os.execve(python, command, {**os.environ, 'OMP_NUM_THREADS': '1'})
  _compete(argv[1])


if __name__ == '__main__':
  app.run(main)
