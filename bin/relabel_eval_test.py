"""Tests of relabel-eval, on runs too short to learn."""

import contextlib
import io
import json
import os
import pathlib
import shutil
import subprocess
import sys

import av
import numpy as np
from absl.testing import absltest, parameterized
from PIL import Image
from scipy import stats

import relabel
from bin import relabel_eval
from relabel.training import folder, policies, settings, tasks

_ROOT = pathlib.Path(__file__).parents[1]
_TESTDATA = _ROOT / 'testdata'
_ENV = """
import pathlib
import gymnasium
import numpy as np

pathlib.Path('imported').touch()

class Dot(gymnasium.Env):
  metadata = {'render_modes': ['rgb_array'], 'render_fps': 10}

  def __init__(self, render_mode=None):
    self.render_mode = render_mode
    box = self.action_space = gymnasium.spaces.Box(-1, 1, (1,))
    self.observation_space = gymnasium.spaces.Dict(
      observation=box, achieved_goal=box, desired_goal=box)

  def compute_reward(self, achieved, desired, info):
    return (np.abs(achieved - desired).sum(-1) < 0.5) - 1.0

  def see(self):
    return dict(observation=self.x, achieved_goal=self.x, desired_goal=self.g)

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.x, self.g = self.np_random.uniform(-1, 1, (2, 1)).astype('f4')
    self.t = 0
    return self.see(), {}

  def step(self, action):
    self.x, self.t = np.clip(self.x + action / 4, -1, 1), self.t + 1
    reward = self.compute_reward(self.x, self.g, {})
    return self.see(), reward, False, self.t == 3, {'is_success': reward == 0}

  def render(self):
    return np.full((15, 21, 3), 60 * self.t, np.uint8)
"""


class EvalTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.addCleanup(os.chdir, os.getcwd())
    os.chdir(self.create_tempdir().full_path)

  def call(self, *argv, status=0):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
      self.assertEqual(relabel_eval.run(argv), status, out.getvalue())
    return out.getvalue()

  @parameterized.parameters(
    ('train_run_v1', 143),
    ('train_push_v1', 50),
    ('train_push_v2', 200),
    ('train_run_v3', 100),
  )
  def test_runs_of_every_version_act_with_their_stored_weights(self, name, at):
    # Another seed gives other first weights, which must not show.
    shutil.copytree(_TESTDATA / name, 'other')
    record = json.loads(pathlib.Path('other/run.json').read_text())
    record['settings']['seed'] += 1
    pathlib.Path('other/run.json').write_text(json.dumps(record))
    actions = []
    for index, run in enumerate((_TESTDATA / name, 'other')):
      out = self.call(f'--run={run}', '--episodes=2', f'--output={index}.npz')
      self.assertIn(f'after {at} steps', out)
      actions.append(relabel.load(f'{index}.npz').frames.action)
    np.testing.assert_array_equal(*actions)

  def test_an_environment_in_a_file_runs_only_when_it_is_named(self):
    pathlib.Path('dot.py').write_text(_ENV)
    how = settings.Settings(steps=50, hidden=(4,), capacity=999)
    folder.train(tasks.gymnasium('dot.py:Dot'), how, 'run', say=len)
    os.mkdir('new')
    os.chdir('new')
    shutil.copy('../dot.py', '.')
    self.assertIn('--task=dot.py:Dot', self.call('--run=../run', status=1))
    self.assertIn('not a:B', self.call('--run=../run', '--task=a:B', status=1))
    self.assertFalse(os.path.exists('imported'))

    argv = ('--run=../run', '--task=dot.py:Dot', '--episodes=10')
    out = self.call(*argv, '--output=a.npz', '--video=a.gif')
    self.assertTrue(os.path.exists('imported'))
    saved = relabel.load('a.npz')
    self.assertLen(set(saved.facts['id']), 10)
    last_rewards = saved.frames.reward.reshape(10, 4)[:, 2]
    self.assertIn(f'Success: {np.mean(last_rewards == 0):.1%} of 10', out)
    with Image.open('a.gif') as film:
      self.assertEqual((film.n_frames, film.size), (16, (21, 15)))
    self.assertIn('exists', self.call(*argv, '--video=a.gif', status=1))
    self.call(*argv, '--video=a.mp4', '--video_episodes=1')
    with av.open('a.mp4') as film:
      greys = [x.to_ndarray(format='rgb24').mean() for x in film.decode()]
    np.testing.assert_allclose(greys, [0, 60, 120, 180], atol=5)

  def test_takes_any_path_to_the_file_and_a_task_for_each_run(self):
    how = settings.Settings(steps=1, hidden=(4,), capacity=999, eval_episodes=1)
    for name in 'ab':
      os.mkdir(name)
      pathlib.Path(name, 'dot.py').write_text(_ENV)
    task = tasks.gymnasium('dot.py:Dot', folder='a')
    folder.train(task, how, 'a/run', say=len)
    shutil.copytree('a/run', 'b/run')
    record = json.loads(pathlib.Path('b/run/run.json').read_text())
    record['source']['folder'] = os.path.abspath('b')
    pathlib.Path('b/run/run.json').write_text(json.dumps(record))
    bits = f'--run={_TESTDATA / "train_run_v3"}'
    argv = ('--run=a/run,b/run', bits, '--episodes=1', '--task=./a/dot.py:Dot')
    self.assertIn('The run in b/run', self.call(*argv, status=1))
    out = self.call(*argv, f'--task={os.getcwd()}/b/dot.py:Dot')
    self.assertEqual(out.count('dot.py:Dot'), 2)
    self.assertIn('No run was', self.call(bits, '--task=a:B', status=1))

  def test_compares_runs_and_folders_of_seeds(self):
    old, new = _TESTDATA / 'train_run_v1', _TESTDATA / 'train_run_v3'
    shutil.copytree(old, 'seeds/seed_0')
    shutil.copytree(new, 'seeds/seed_1')
    lines = self.call(f'--run=seeds,{new}', '--episodes=20').splitlines()
    shares = [float(x.split('%')[0].split()[-1]) for x in lines[1:5]]
    self.assertIn('mean of 2 seeds', lines[3])
    self.assertAlmostEqual(shares[2], np.mean(shares[:2]))
    self.assertEqual(shares[1], shares[3])
    with Image.open('curves.png') as plot:
      self.assertEqual(plot.format, 'PNG')
    self.assertIn(
      'several', self.call('--run=seeds', '--video=a.gif', status=1)
    )

  @parameterized.parameters(
    ('--video=a.gif', 'draws no pictures'),
    ('--video=a.avi', '.gif or .mp4'),
    ('--episodes=0', 'episodes'),
    ('--run=nowhere', 'holds no run'),
  )
  def test_bad_input(self, flag, message):
    run = f'--run={_TESTDATA / "train_run_v3"}'
    self.assertIn(message, self.call(run, flag, status=1))
    self.assertEmpty(os.listdir())

  def test_says_what_to_install_where_mujoco_cannot_render(self):
    env = {**os.environ, 'MUJOCO_GL': 'glfw', 'PYTHONPATH': str(_ROOT)}
    env.pop('DISPLAY', None)
    env.pop('WAYLAND_DISPLAY', None)
    if sys.platform != 'linux':
      self.skipTest('There is always a display.')
    argv = [f'--run={_TESTDATA}/train_push_v1', '--episodes=1', '--video=a.gif']
    command = [sys.executable, '-m', 'bin.relabel_eval', *argv]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    self.assertEqual(done.returncode, 1, done.stderr)
    self.assertIn('apt-get install libegl1', done.stderr)
    self.assertIn('Success: ', done.stdout)

  @parameterized.parameters((0, 10), (7, 20), (100, 100))
  def test_interval_is_scipys(self, successes, count):
    wanted = stats.binomtest(successes, count).proportion_ci(method='wilson')
    found = policies.interval(successes / count, count)
    np.testing.assert_allclose(found, wanted, atol=1e-12)


if __name__ == '__main__':
  absltest.main()
