"""Tests `relabel.gin` in a process of its own, since it changes classes."""

import os
import pathlib
import subprocess
import sys

from absl.testing import absltest

_SCRIPT = """
import importlib
import pickle
import sys

import relabel

assert 'gin' not in sys.modules

import gin
from tf_agents.drivers import py_driver
from tf_agents.environments import suite_gym
from tf_agents.policies import random_py_policy
from tf_agents.replay_buffers import py_uniform_replay_buffer

from relabel import RelabelObserver


@gin.configurable
def train_eval(env):
  policy = random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec(), seed=0
  )
  buffer = py_uniform_replay_buffer.PyUniformReplayBuffer(
    policy.trajectory_spec, 1000
  )
  observer = RelabelObserver(buffer)
  py_driver.PyDriver(env, policy, [observer], max_episodes=2).run(env.reset())
  return observer.summary(), next(iter(relabel.as_dataset(buffer)))[0]


gin.parse_config('''
import relabel.gin

train_eval.env = @Tabletop()
Tabletop.max_steps = 5
relabel.envs.Tabletop.seed = 0
RelabelObserver.transform = @Hindsight()
Hindsight.layout = @ConcatLayout()
Hindsight.reward = @relabel.SparseReward()
Hindsight.strategy = @many/Future()
ConcatLayout.goal_size = 2
SparseReward.tolerance = 0.1
many/Future.num_goals = 3
relabel.as_dataset.sample_batch_size = 7
suite_gym.load.max_episode_steps = 9
''')
summary, windows = train_eval()
assert (summary.episodes_in, summary.copies) == (2, 2 * 5 * 3), summary
assert windows.observation.shape == (7, 2, 6)
assert 'many/Future.num_goals = 3' in gin.operative_config_str()

for name in ('', '.envs', '.learned', '.multitask', '.planning'):
  package = importlib.import_module('relabel' + name)
  for member in package.__all__:
    assert callable(gin.get_configurable(f'{package.__name__}.{member}'))
    if member not in ('as_dataset', 'load'):  # TF-Agents has these too.
      assert callable(gin.get_configurable(member))

future = gin.get_configurable('Future')(2)
assert isinstance(pickle.loads(pickle.dumps(future)), relabel.Future)
assert pickle.loads(pickle.dumps(relabel.apply)) is relabel.apply
try:
  relabel.Future(-1)
except relabel.InputError:
  print('refused')
"""


class GinTest(absltest.TestCase):
  def test_bindings_reach_a_script(self):
    root = pathlib.Path(__file__).absolute().parents[1]
    result = subprocess.run(
      [sys.executable, '-c', _SCRIPT],
      cwd=root,
      env={**os.environ, 'PYTHONPATH': str(root)},
      capture_output=True,
      text=True,
    )
    self.assertEqual(result.returncode, 0, result.stderr)
    self.assertEndsWith(result.stdout, 'refused\n')


if __name__ == '__main__':
  absltest.main()
