"""From an environment in a file of its own to a policy that solves it."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import gymnasium
import tensorflow as tf
from absl.testing import absltest

from examples import point_env


class OwnEnvironmentTest(absltest.TestCase):
  def test_the_saved_policy_solves_it(self):
    folder = pathlib.Path(self.create_tempdir().full_path)
    shutil.copyfile(point_env.__file__, folder / 'my_env.py')
    root = str(pathlib.Path(__file__).absolute().parents[1])
    done = subprocess.run(
      [
        *(sys.executable, '-m', 'bin.relabel_train', '--output=run'),
        *('--task=my_env.py:Point', '--max_episode_steps=15'),
        '--env_kwargs={"tolerance": 0.2}',
      ],
      cwd=folder,
      env={**os.environ, 'PYTHONPATH': os.pathsep.join([root, *sys.path])},
      capture_output=True,
      text=True,
    )
    self.assertEqual(done.returncode, 0, done.stderr)
    self.assertIn('Chose the recipe for direct control', done.stderr)
    record = json.loads((folder / 'run/run.json').read_text())
    self.assertEqual(record['ended'], 'solved')

    policy = tf.saved_model.load(str(folder / 'run/policy'))
    env, wins = gymnasium.wrappers.TimeLimit(point_env.Point(0.2), 15), 0
    for seed in range(50):
      observation, over = env.reset(seed=seed)[0], False
      while not over:
        action = policy.act({key: x[None] for key, x in observation.items()})
        observation, reward, _, over, _ = env.step(action.numpy()[0])
      wins += reward == 0
    self.assertGreaterEqual(wins, 45)


if __name__ == '__main__':
  absltest.main()
