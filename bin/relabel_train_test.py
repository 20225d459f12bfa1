"""Tests of relabel-train, on runs too short to learn."""

import contextlib
import dataclasses
import io
import json
import pathlib
import shutil
import subprocess
import sys

import gymnasium
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorboard.backend.event_processing import event_accumulator
from tf_agents.utils import common

import relabel
from bin import relabel_train
from examples import fetch_demonstrations
from relabel.training import settings as settings_lib
from relabel.training import tasks, trainer

_TESTDATA = pathlib.Path(__file__).parents[1] / 'testdata'
_SHORT = (
  '--eval_episodes=4',
  '--capacity=5000',
  '--hidden=8',
  '--batch_size=8',
)
_BITS = ('--task=bits', '--num_bits=4', '--eval_every=100', '--n_step=2')
_PUSH = ('--task=FetchPush-v4', '--max_episode_steps=5', '--eval_episodes=1')


class _Line(gymnasium.Env):
  """A point on a line, whose reward has one quirk."""

  observation_space = gymnasium.spaces.Dict(
    {
      key: gymnasium.spaces.Box(-9, 9, (1,))
      for key in ('observation', 'achieved_goal', 'desired_goal')
    }
  )
  action_space = gymnasium.spaces.Box(-1, 1, (1,))

  def __init__(self, quirk):
    self.quirk = quirk

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.x, self.goal = np.float32(self.np_random.uniform(-1, 1, (2, 1)))
    return self._observe(), {}

  def step(self, action):
    before = abs(self.x - self.goal)[0]
    self.x = self.x + np.float32(0.5 * action)
    paid = float(self.compute_reward(self.x, self.goal, {}))
    won = paid == 1
    if self.quirk == 'Shaped':
      paid += before - abs(self.x - self.goal)[0]
    elif self.quirk == 'Costly':
      paid -= 0.1 * abs(action[0])
    return self._observe(), paid, won, False, {'is_success': won}

  def _observe(self):
    x, goal = self.x.copy(), self.goal.copy()
    return {'observation': x, 'achieved_goal': x, 'desired_goal': goal}

  def compute_reward(self, achieved_goal, desired_goal, info):
    goal = self.goal if self.quirk == 'OwnGoal' else desired_goal
    return np.float32(abs(achieved_goal - goal)[..., 0] < 0.2)


for _quirk in ('Plain', 'Costly', 'Shaped', 'OwnGoal'):
  gymnasium.register(
    f'{_quirk}Line-v0', _Line, max_episode_steps=10, kwargs={'quirk': _quirk}
  )


class RelabelTrainTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)

  def _run(self, *args, status=0):
    text = io.StringIO()
    with contextlib.redirect_stderr(text), contextlib.redirect_stdout(text):
      got = relabel_train.run([f'--output={self.folder}', *_SHORT, *args])
    self.assertEqual(got, status, text.getvalue())
    return text.getvalue()

  def _record(self):
    return json.loads((self.folder / 'run.json').read_text())

  def _stored(self, part):
    reader = tf.train.load_checkpoint(str(self.folder / 'checkpoint'))
    (name,) = [k for k in reader.get_variable_to_shape_map() if part in k]
    return reader.get_tensor(name)

  def _frames(self):
    """Returns a number that grows with all that was ever stored."""
    if self._record()['settings']['relabel'] == 'samples':
      return self._stored('steps/')
    return self._stored('_last_id')

  def test_writes_a_run_and_resumes_it(self):
    self._run(*_BITS, '--steps=200')
    first, frames = self._record(), self._stored('_last_id')
    self.assertStartsWith((self.folder / 'curve.png').read_bytes()[1:], b'PNG')
    logs = event_accumulator.EventAccumulator(str(self.folder / 'tensorboard'))
    self.assertContainsSubset(
      ['eval/success', 'Relabel/copies'], logs.Reload().Tags()['tensors']
    )
    self.assertIn('pass --resume', self._run(*_BITS, status=1))
    self.assertIn('seed 0', self._run(*_BITS, '--resume', '--seed=1', status=1))

    text = self._run(*_BITS, '--steps=300', '--resume')
    self.assertIn(f'from step {first["curve"][-1]["steps"]} ', text)
    self.assertEqual(self._record()['curve'][:-1], first['curve'])
    self.assertGreater(self._stored('_last_id'), frames)

    record = json.dumps({**first, 'format_version': 99})
    (self.folder / 'run.json').write_text(record)
    self.assertIn('version 99', self._run(*_BITS, '--resume', status=1))

  @parameterized.parameters(
    ('train_run_v1', (*_BITS, '--steps=250'), 'DQN'),
    ('train_push_v1', (*_PUSH, '--steps=100'), 'SAC'),
    ('train_push_v2', (*_PUSH, '--steps=300'), 'DDPG'),
  )
  def test_resumes_a_run_of_each_version(self, name, args, agent):
    stored = _TESTDATA / name
    shutil.copytree(
      stored, self.folder, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    (first,) = self._record()['curve'][-1:]
    frames = self._frames()
    text = self._run(*args, '--capacity=300', '--resume')
    self.assertRegex(text, f'{agent} on .*from step {first["steps"]} ')
    self.assertIn(first, self._record()['curve'])
    self.assertGreater(self._frames(), frames)

  def test_ddpg_learns_from_demonstrations(self):
    path = self.create_tempdir().full_path + '/demos.npz'
    shown = fetch_demonstrations.record(2, seed=0)
    self.assertEqual(shown.reward[shown.boundaries - 1].tolist(), [0, 0])
    # As in Baselines' files: float64, and no rewards.
    wide = tf.nest.map_structure(np.float64, shown.observation)
    facts, zeros = {'unscored': np.ones(2, bool)}, 0 * shown.reward
    relabel.save(
      shown.replace(observation=wide, reward=zeros, facts=facts), path
    )
    task = tasks.gymnasium('FetchPickAndPlace-v4', max_episode_steps=10)
    settings = dataclasses.replace(
      task.settings,
      steps=60,
      collect_steps=60,
      initial_steps=0,
      updates=3,
      hidden=(8,),
      capacity=100,
      eval_episodes=1,
      demonstrations=path,
    )
    run = trainer.Trainer(task, settings)
    list(run.run())
    self.assertEqual(run.agent.train_step_counter, 3)
    windows, info = run.state()['buffer'].sample(400)
    self.assertEqual((info.ids < 0).sum(), 100)
    self.assertEqual(set(windows.reward[info.ids < 0, 0]), {-1, 0})

  def test_resumes_without_its_file_of_demonstrations(self):
    path = pathlib.Path(self.create_tempdir('elsewhere').full_path, 'a.npz')
    shown = relabel.load(_TESTDATA / 'tabletop.npz')
    args = '--task=tabletop', '--agent=ddpg', f'--demonstrations={path}'
    for action, message in (
      (shown.action * np.nan, 'a.npz has NaN or infinity in action'),
      (shown.action[:, :1], "a.npz doesn't fit: action is float32[1]"),
    ):
      relabel.save(shown.replace(action=action), path)
      self.assertIn(message, self._run(*args, status=1))
    relabel.save(shown, path)
    self._run(*args, '--steps=1')
    path.unlink()
    self._run(*args, '--steps=400', '--resume')
    record = self._record()
    self.assertEqual(record['settings']['demonstrations'], str(path))
    self.assertLen(record['curve'], 2)
    settings = settings_lib.Settings(
      **record['settings'] | {'demonstrations': ''}
    )
    state = trainer.Trainer(tasks.tabletop(), settings).state()
    common.Checkpointer(str(self.folder / 'checkpoint'), **state)
    self.assertEqual((state['buffer'].sample(8)[1].ids < 0).sum(), 2)

  def test_resumes_with_its_hindsight_buffer(self):
    def episodes():
      record = self._record()['settings']
      settings = dataclasses.replace(task.settings, **record)
      state = trainer.Trainer(task, settings).state()
      common.Checkpointer(str(self.folder / 'checkpoint'), **state)
      self.assertIsInstance(state['buffer'], relabel.HindsightReplayBuffer)
      stored = relabel.read_episodes(state['buffer'])
      self.assertLessEqual(stored.num_frames - len(stored), state['steps'])
      return [episode.observation.tolist() for episode in stored]

    task = tasks.bit_flipping(4)
    self._run(*_BITS, '--relabel=samples', '--steps=200')
    first = episodes()
    self.assertNotEmpty(first)
    text = self._run(*_BITS, '--relabel=copies', '--resume', status=1)
    self.assertIn("'samples'", text)
    self._run(*_BITS, '--steps=400', '--resume')
    second = episodes()
    self.assertGreater(len(second), len(first))
    self.assertEqual(second[: len(first)], first)

  @parameterized.parameters('copies', 'samples')
  def test_trains_sac_on_a_gymnasium_id(self, mode):
    text = self._run(
      '--task=FetchReach-v4',
      f'--relabel={mode}',
      '--steps=300',
      '--max_episode_steps=5',
    )
    self.assertIn('SAC on FetchReach-v4', text)
    self.assertEqual(self._stored('_train_step_counter'), 100)

  def test_trains_each_seed(self):
    args = '--seeds=3,1', '--steps=1', '--num_envs=2', '--strategy=final'
    self.assertIn('Success with seed 1', self._run(*_BITS, *args))
    for seed in (3, 1):
      record = json.loads((self.folder / f'seed_{seed}/run.json').read_text())
      self.assertEqual(record['settings']['seed'], seed)
      self.assertEqual(record['settings']['num_envs'], 2)
      strategy = tasks.from_record(record).transform.strategy
      self.assertIsInstance(strategy, relabel.Final)

  def test_finds_out_whether_a_success_ends_an_episode(self):
    self.assertFalse(tasks.gymnasium('FetchReach-v4').transform.terminate)
    self.assertTrue(tasks.gymnasium('parking-v0').transform.terminate)

  def test_keeps_other_rewards_only_where_there_are_some(self):
    for quirk, keeps in (('Plain', False), ('Costly', True)):
      transform = tasks.gymnasium(f'{quirk}Line-v0').transform
      self.assertEqual(transform.keep_other_rewards, keeps)
      self.assertTrue(transform.terminate)
    task = tasks.gymnasium('PlainLine-v0', terminate=False)
    self.assertFalse(task.transform.terminate)

  def test_a_task_that_cannot_be_relabeled_trains_without(self):
    self._run('--task=ShapedLine-v0', '--relabel=none', '--steps=1')
    self.assertLen(self._record()['curve'], 1)

  @parameterized.parameters(
    ([], 'Pass --task'),
    (['--task=tabletop', '--num_bits=3'], '--num_bits has no use'),
    (['--task=tabletop', '--n_step=3'], '--n_step must be 1'),
    (['--task=bits', '--steps=0'], 'steps must be'),
    (['--task=bits', '--hidden=a'], 'hidden must be'),
    (['--task=bits', '--agent=ddpg'], '--agent has no use'),
    (['--task=tabletop', '--demonstrations=none.npz'], 'none.npz'),
    (
      ['--task=tabletop', '--demonstrations=a', '--relabel=copies'],
      '--demonstrations needs --relabel=samples',
    ),
    (['--task=bits', '--seeds=0,0'], 'different whole numbers'),
    (['--task=bits', '--seeds=0,1', '--seed=2'], '--seed has no use'),
    (['--task=bits', '--env_kwargs={}'], '--env_kwargs has no use'),
    (['--task=bits', '--relabel=none', '--strategy=final'], 'has no use'),
    (['--task=PlainLine-v0', '--env_kwargs={a: 1}'], 'a JSON object'),
    (['--task=PlainLine-v0', '--env_kwargs={"a": 1}'], "argument 'a'"),
    (['--task=CartPole-v1'], 'no goal environment'),
    (['--task=OwnGoalLine-v0'], 'compute_reward'),
    (['--task=ShapedLine-v0'], 'on the goal'),
    (['--task=ShapedLine-v0', '--relabel=samples'], 'on the goal'),
  )
  def test_bad_input(self, args, message):
    self.assertIn(message, self._run(*args, status=1))
    self.assertEmpty(list(self.folder.iterdir()))

  def test_help_loads_no_tensorflow(self):
    code = (
      'import sys; from bin import relabel_train; '
      'relabel_train.run(["--help"]); sys.exit("tensorflow" in sys.modules)'
    )
    done = subprocess.run([sys.executable, '-c', code], capture_output=True)
    self.assertEqual(done.returncode, 0, done.stderr)
    self.assertIn(b'--[no]resume', done.stdout)


if __name__ == '__main__':
  absltest.main()
