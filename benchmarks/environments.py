"""Tries `Hindsight.from_env` on every goal task of three suites.

Each task is tried plain and flattened. Two random episodes are then relabeled,
and any finding or warning is a failure. It needs:

    pip install gymnasium-robotics highway-env panda-gym==3.0.7 pybullet==3.2.7
"""

import collections
import contextlib
import importlib
import pathlib
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
from absl import app, flags

import relabel
from relabel.setups import env_rollouts

_MATCH = flags.DEFINE_string('match', '', 'Only ids that hold this pattern.')
_VERBOSE = flags.DEFINE_bool('each', False, 'Prints a line for each task.')

_SUITES = ('gymnasium_robotics', 'panda_gym', 'highway_env')
_GOAL_TASKS = r'fetch|shadow_dexterous_hand|maze|kitchen|panda_gym|parking'
_FAMILY = (
  r'Fetch|HandReach|HandManipulate|PointMaze|AntMaze|FrankaKitchen|Panda'
  r'|parking'
)
_KITCHEN = {'remove_task_when_completed': False}


def _tasks() -> Iterator[tuple[str, str, dict[str, Any]]]:
  """Yields the family, the id and the options of each goal task."""
  for suite in _SUITES:
    importlib.import_module(suite)
  for name, spec in list(gymnasium.registry.items()):
    entry = str(spec.entry_point)
    # The oldest versions need mujoco-py, which is no longer maintained.
    if 'MujocoPy' in entry or not re.search(_GOAL_TASKS, entry):
      continue
    if re.search(_MATCH.value, name):
      family = re.findall(_FAMILY, name)[0]
      yield family + (', dense' if 'Dense' in name else ''), name, {}
      if family == 'FrankaKitchen':
        yield f'{family}, paid at every step', name, _KITCHEN


@contextlib.contextmanager
def _texture() -> Iterator[None]:
  """Lends PandaFlip a texture, since panda-gym 3.0.7's wheel has none."""
  assets = importlib.import_module('panda_gym.assets')
  data = pathlib.Path(importlib.import_module('pybullet_data').getDataPath())
  with tempfile.TemporaryDirectory() as folder:
    shutil.copy(data / 'checker_blue.png', f'{folder}/colored_cube.png')
    with env_rollouts.replaced(assets, get_data_path=lambda: folder):
      yield


def _try(env: Any) -> tuple[str, float]:
  """Returns what was found or why it was refused, and the CPU seconds."""
  start = time.process_time()
  try:
    hindsight = relabel.Hindsight.from_env(env)
  except relabel.InputError as error:
    return (
      f'refused: {str(error).split(", so ")[0]}',
      time.process_time() - start,
    )
  seconds = time.process_time() - start
  lab = env_rollouts.Lab(env, hindsight.layout)
  episodes = env_rollouts.episodes([lab.run(seed, 25) for seed in (100, 103)])
  try:
    with warnings.catch_warnings():
      warnings.simplefilter('error', relabel.RelabelWarning)
      relabel.apply(hindsight, episodes, seed=0)
  except (relabel.InputError, relabel.RelabelWarning) as error:
    return f'FAILED: {error}', seconds
  tolerance = re.findall(r', tolerance=[^,)]+', repr(hindsight.reward))
  return (
    f'{type(hindsight.layout).__name__}, terminate={hindsight.terminate}'
    + (', keep_other_rewards=True' if hindsight.keep_other_rewards else '')
    + ''.join(tolerance)
  ), seconds


def main(argv: Sequence[str]) -> int:
  del argv
  warnings.filterwarnings('ignore', module='gymnasium')
  table = collections.defaultdict(list)
  for family, name, options in _tasks():
    with _texture(), gymnasium.make(name, **options) as env:
      flat: Any = gymnasium.wrappers.FlattenObservation(env)
      (plain, seconds), (flattened, _) = _try(env), _try(flat)
    table[family, plain, flattened].append(seconds)
    if _VERBOSE.value:
      print(f'{name}: {seconds:.1f} s; {plain}; {flattened}', flush=True)
  print('| family | tasks | plain | flattened | most CPU seconds |')
  print('|---|---|---|---|---|')
  for (family, plain, flattened), times in table.items():
    row = family, len(times), plain, flattened, f'{max(times):.1f}'
    print(f'| {" | ".join(map(str, row))} |')
  return int(any('FAILED' in plain + flat for _, plain, flat in table))


if __name__ == '__main__':
  app.run(main)
