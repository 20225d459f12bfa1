"""The saved policy, and how a run ends and resumes."""

import dataclasses
import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import tensorflow as tf
from absl.testing import absltest
from tf_agents.policies import greedy_policy
from tf_agents.trajectories import time_step

from relabel.episodes import errors
from relabel.training import (
  curves,
  folder,
  policies,
  runs,
  settings,
  tasks,
  trainer,
)

_TESTDATA = pathlib.Path(__file__).parents[2] / 'testdata'
_SHORT = settings.Settings(
  steps=50, hidden=(8,), capacity=999, eval_every=50, eval_episodes=2
)
_LOAD = """
import json, sys
sys.modules.update(relabel=None, tf_agents=None, tensorflow_probability=None)
import numpy as np, tensorflow as tf
def act(path, x):
  policy = tf.saved_model.load(path)
  return policy.act(np.array(x)).numpy().tolist()
print(json.dumps([act(*case) for case in json.load(sys.stdin)]))
"""


def _files(path):
  return {x: x.read_bytes() for x in path.rglob('*') if x.is_file()}


class PoliciesTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.root = pathlib.Path(self.create_tempdir().full_path)
    self.lines = []

  def train(self, how, **options):
    task, say = tasks.bit_flipping(4), self.lines.append
    return folder.train(task, how, str(self.root), say=say, **options)

  def test_each_agent_acts_the_same_where_only_tensorflow_is_installed(self):
    cases, wanted = [], []
    for task, name in (
      (tasks.bit_flipping(4), 'sac'),
      (tasks.tabletop(), 'sac'),
      (tasks.tabletop(), 'ddpg'),
    ):
      how = dataclasses.replace(_SHORT, agent=name)
      agent = trainer.Trainer(task, how).agent
      run = self.root / str(len(cases))
      run.mkdir()
      keeper = policies.Keeper(agent, str(run), 10)
      keeper.offer(curves.Point(1, 0.1, 0), 10)
      for variable in agent.policy.variables():  # The scaling is among them.
        change = tf.random.uniform(variable.shape, 0, 0.1, variable.dtype)
        variable.assign_add(change)
      keeper.offer(curves.Point(2, 0.2, 0), 10)
      env = task.make_env(seed=0)
      batch = np.array([env.reset().observation for _ in range(5)])
      now = time_step.restart(tf.constant(batch), 5)
      action = greedy_policy.GreedyPolicy(agent.policy).action(now).action
      loaded = tf.saved_model.load(str(run / 'policy'))
      np.testing.assert_allclose(loaded.action(now).action, action, atol=1e-6)
      cases.append((str(run / 'policy'), batch.tolist()))
      wanted.append(action)
    done = subprocess.run(
      [sys.executable, '-c', _LOAD],
      input=json.dumps(cases),
      capture_output=True,
      text=True,
    )
    self.assertEqual(done.returncode, 0, done.stderr)
    for found, action in zip(json.loads(done.stdout), wanted, strict=True):
      np.testing.assert_allclose(found, action, atol=1e-6)

  def test_the_best_outlasts_a_worse_one_and_a_kill_while_it_is_replaced(self):
    agent = trainer.Trainer(tasks.bit_flipping(4), _SHORT).agent
    policies.Keeper(agent, str(self.root), 10).offer(
      curves.Point(1, 0.9, 0), 10
    )
    before = _files(self.root)
    (self.root / 'policy').rename(self.root / '.policy-old')
    shutil.copytree(self.root / '.policy-old', self.root / '.policy-new')
    policies.Keeper(agent, str(self.root), 10).offer(
      curves.Point(2, 0.8, 0), 10
    )
    self.assertEqual(_files(self.root), before)

  def test_one_lucky_episode_does_not_replace_forty_successes(self):
    agent = trainer.Trainer(tasks.bit_flipping(4), _SHORT).agent
    policies.Keeper(agent, str(self.root), 40).offer(curves.Point(1, 1, -2), 40)
    keeper = policies.Keeper(agent, str(self.root), 1)
    keeper.offer(curves.Point(2, 1, 0), 1)
    self.assertEqual(policies.evaluation(str(self.root), 1), (1, 1, -2, 40))
    keeper.offer(curves.Point(3, 0.99, -3), 200)
    self.assertEqual(policies.evaluation(str(self.root), 1).steps, 3)

  def test_a_run_that_starts_again_sets_its_policy_aside(self):
    shutil.copytree(_TESTDATA / 'train_run_v3', self.root, dirs_exist_ok=True)
    shutil.rmtree(self.root / 'checkpoint')
    before = _files(self.root / 'policy')
    record = (self.root / 'run.json').read_text()
    how = folder.defaults(tasks.bit_flipping(4), str(self.root))
    how = dataclasses.replace(how, steps=100, eval_every=100, eval_episodes=1)
    (point,) = self.train(how, resume=True)
    self.assertEqual(policies.evaluation(str(self.root), 9), (*point, 1))
    earlier = self.root / 'earlier_1'
    self.assertEndsWith(self.lines[1], str(earlier))
    self.assertCountEqual(_files(earlier / 'policy').values(), before.values())
    self.assertEqual((earlier / 'run.json').read_text(), record)
    self.assertEqual(runs.Run(str(earlier)).steps, 100)

  def test_a_finished_run_keeps_its_record_and_loses_what_a_kill_left(self):
    shutil.copytree(_TESTDATA / 'train_run_v3', self.root, dirs_exist_ok=True)
    before = _files(self.root)
    (self.root / 'checkpoint/ckpt-150_temp').mkdir()
    for name in ('ckpt-150_temp/part-0', 'ckpt-150.index', 'checkpoint.tmp1f'):
      (self.root / 'checkpoint' / name).touch()
    how = folder.defaults(tasks.bit_flipping(4), str(self.root))
    how = dataclasses.replace(how, steps=100, eval_episodes=1000)
    self.train(how, resume=True)
    self.assertEqual(_files(self.root), before)
    self.assertIn('relabel-eval --run=', self.lines[-1])

    self.train(
      dataclasses.replace(how, steps=150, eval_episodes=2), resume=True
    )
    record, curve = folder.read(str(self.root))
    self.assertEqual(record['ended'], 'steps')
    self.assertGreaterEqual(curve[-1].steps, 150)

  def test_stops_after_three_high_evaluations_in_a_row(self):
    how = dataclasses.replace(
      _SHORT, steps=5000, hidden=(64,), eval_every=100, eval_episodes=10
    )
    curve = self.train(how, until_solved=True)
    marks = ''.join('+' if x.success > 0.95 else '-' for x in curve)
    self.assertEqual(marks.index('+++'), len(curve) - 3)
    self.assertEqual(folder.read(str(self.root))[0]['ended'], 'solved')
    self.assertNotIn('left', self.lines[1])  # It includes the start-up.
    self.assertRegex(self.lines[-4], r'at most \d+:\d\d:\d\d left')
    self.assertStartsWith(self.lines[-2], 'Solved')
    self.assertEqual(self.train(how, until_solved=True, resume=True), curve)

  def test_seeds_get_a_folder_each_and_one_picture(self):
    args = (tasks.bit_flipping(4), _SHORT, str(self.root))
    folder.train_seeds(*args, [10, 2], until_solved=True, say=self.lines.append)
    found = [folder.read(x)[0] for x in folder.seed_folders(str(self.root))]
    self.assertEqual([x['settings']['seed'] for x in found], [2, 10])
    self.assertIn('budget of 50 steps ended', self.lines[-2])
    self.assertTrue((self.root / 'curve.png').exists())
    with self.assertRaisesRegex(errors.InputError, 'resume=True'):
      folder.train_seeds(*args, [2])
    self.assertLen(folder.train_seeds(*args, [2], resume=True, say=len), 1)

  def test_a_curve_that_ended_keeps_its_last_success(self):
    short = [curves.Point(10, 1, 0)]
    long = [curves.Point(5, 0, 0), curves.Point(15, 0.5, 0)]
    steps, success = curves.spread([short, long])
    self.assertEqual(steps.tolist(), [5, 10, 15])
    self.assertEqual(success[0, 2], 1)
    self.assertEqual(success[1].tolist(), [0, 0.25, 0.5])

  def test_tensorboard_starts(self):
    command = [sys.executable, '-m', 'tensorboard.main', '--helpfull']
    done = subprocess.run(command, capture_output=True, text=True)
    self.assertIn('--logdir', done.stdout, done.stderr)


if __name__ == '__main__':
  absltest.main()
