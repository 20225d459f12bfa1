"""Runs the audit over sound data, of which it should have nothing to say.

The data is random play in every goal task of Gymnasium-Robotics and
highway-env, and what can be loaded of the files under $RELABEL_DATA. Arguments,
if any, are parts of the names to run. The exit status is 1 after a warning.
"""

import os
import pathlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import gymnasium_robotics
import highway_env
import numpy as np
from tf_agents.drivers import py_driver
from tf_agents.policies import random_py_policy

import relabel
from relabel import envs
from relabel.episodes import nest
from relabel.testing import data

_EPISODES = 5
_STEPS = 20
_DICT = relabel.DictLayout()
_NOT_DATA = ('', '.md', '.csv', '.spec', '.txt')


def _hindsight(layout: Any, reward: Any, **options: bool) -> relabel.Hindsight:
  return relabel.Hindsight(layout, reward, relabel.Final(), **options)


def _tasks() -> list[str]:
  suites = (gymnasium_robotics.__name__, highway_env.__name__)
  return [
    name
    for name, spec in gymnasium.registry.items()
    if str(spec.entry_point).startswith(suites)
  ]


def _played(name: str) -> list[str] | None:
  """Returns the warnings for an environment; None if it is no goal task."""
  env = envs.GymnasiumEnv(name, seed=0, max_episode_steps=_STEPS)
  spec = env.observation_spec()
  if not isinstance(spec, dict) or 'desired_goal' not in spec:
    return None
  frames: list[Any] = []
  policy = random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec(), seed=0
  )
  driver = py_driver.PyDriver(
    env, policy, [frames.append], max_episodes=_EPISODES
  )
  driver.run(env.reset())
  env.close()
  # Parking stops at its goal, and has a penalty for collisions.
  parking = name.startswith('parking')
  return _audited(
    relabel.Episodes.from_trajectory(frames),
    _DICT,
    relabel.GoalEnvReward(env),
    terminate=parking,
    keep_other_rewards=parking,
  )


def _files(folder: pathlib.Path) -> Iterator[pathlib.Path]:
  for path in sorted(folder.glob('*/*')):
    if path.parent.name == 'minari':
      yield from path.glob('*')
    elif path.is_dir() or path.suffix not in _NOT_DATA:
      yield path


def _loaded(path: pathlib.Path) -> list[str]:
  episodes = relabel.load(path)
  if path.parent.name == 'earl':
    reward = relabel.SparseReward(0.2, dims=range(4))
    return _audited(episodes, relabel.ConcatLayout(6), reward)
  stages: list[Any] = []
  if path.parent.name != 'fetch':  # The others hold no goal.
    key = None
    if not isinstance(episodes.observation, np.ndarray):
      arrays = nest.named(episodes.observation).items()
      key = next(name for name, x in arrays if x.dtype.kind == 'f')
    stages.append(relabel.AddGoal(key))
  reward = relabel.SparseReward(0.05)
  stages.append(relabel.Rescore(reward, layout=_DICT))
  with data.caught() as warned:
    episodes = relabel.apply(relabel.Chain(*stages), episodes[:64])
  # Episodes that terminate have all reached the goal that was added.
  stops = (episodes.discount[episodes.boundaries - 1] == 0).any()
  first = np.add.reduceat(episodes.reward, episodes.starts).max() <= 1
  return warned + _audited(episodes, _DICT, reward, terminate=stops and first)


def _audited(
  episodes: relabel.Episodes, *task: Any, **options: bool
) -> list[str]:
  """Returns the warnings for all episodes at once, and for one at a time."""
  with data.caught() as warned:
    relabel.apply(_hindsight(*task, **options), episodes)
    relabel.apply(_hindsight(*task, **options), list(episodes))
  return warned


def main(parts: Sequence[str]) -> int:
  warnings.simplefilter('ignore')
  jobs: list[tuple[Any, Any]] = [(_played, name) for name in _tasks()]
  if folder := os.environ.get('RELABEL_DATA'):
    jobs[:0] = [(_loaded, path) for path in _files(pathlib.Path(folder))]
  silent = loud = 0
  for run, source in jobs:
    if parts and not any(part in str(source) for part in parts):
      continue
    try:
      warned = run(source)
    except Exception as error:  # Old tasks need mujoco-py, for one.
      print(f'{source}: not run: {error!r:.120}', flush=True)
      continue
    if warned is not None:
      print(f'{source}: {warned[0] if warned else "silent"}', flush=True)
      silent, loud = silent + (not warned), loud + bool(warned)
  print(f'{silent} sources were silent, and {loud} were not.')
  return int(loud > 0)


if __name__ == '__main__':
  sys.exit(main(sys.argv[1:]))
