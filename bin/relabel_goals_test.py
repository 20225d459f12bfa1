import contextlib
import io
import os
import pathlib
import resource
import signal
import subprocess
import sys
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_goals

_ROOT = pathlib.Path(__file__).absolute().parent.parent
_SAMPLE = _ROOT / 'testdata' / 'tabletop.npz'
_GOALS = _ROOT / 'testdata' / 'tabletop_goals.csv'
_TASK = ('--goal_size=2', '--tolerance=0.1')
_LAYOUT, _REWARD = relabel.ConcatLayout(2), relabel.SparseReward(0.1)
_FUNCTIONS = """
import os, signal
import numpy as np

def near(obs):
  return np.linalg.norm(obs[:2] - obs[-2:]) <= 0.1

def cost(obs):
  return near(obs) - 1.0

def broken(obs):
  return obs[99]

def stop(obs):
  os.kill(os.getpid(), int(os.environ['STOP_SIGNAL']))
"""


class RelabelGoalsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.output = self.folder / 'out.npz'

  def run_binary(self, *flags, source=_SAMPLE):
    """Returns the exit status, the output and the errors."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
      status = relabel_goals.run(
        [f'--input={source}', f'--output={self.output}', *flags]
      )
    return status, out.getvalue(), err.getvalue()

  def run_process(self, *flags, env=(), **options):
    """Runs as `bazel run` does, away from the user's folder."""
    (self.folder / 'task.py').write_text(_FUNCTIONS)
    return subprocess.run(
      [
        sys.executable,
        '-B',
        '-m',
        'bin.relabel_goals',
        f'--input={_SAMPLE}',
        '--output=out.npz',
        *flags,
      ],
      cwd=_ROOT,
      env={
        **os.environ,
        'BUILD_WORKING_DIRECTORY': str(self.folder),
        **dict(env),
      },
      capture_output=True,
      text=True,
      **options,
    )

  def assert_output_of(self, transform, seed=0):
    want = relabel.stream(transform, relabel.load(_SAMPLE), seed=seed)
    relabel.save(want, self.folder / 'want.npz')
    self.assertEqual(
      self.output.read_bytes(), (self.folder / 'want.npz').read_bytes()
    )

  @parameterized.parameters(
    ('forward', 'final', 12, 1271, 12),
    ('reverse', 'final', 12, 1245, 12),
    ('forward', 'every_state', 1278, 69388, 1278),
    ('reverse', 'every_state', 1256, 67427, 1256),
    ('forward', 'preset', 117, 9274, 45),
    ('reverse', 'preset', 120, 11449, 27),
  )
  def test_earl(self, name, strategy, episodes, frames, rewards):
    if not os.environ.get('RELABEL_DATA'):
      self.skipTest('RELABEL_DATA is not set.')
    earl = pathlib.Path(os.environ['RELABEL_DATA'], 'earl')
    preset = [f'--goals={earl}/tabletop_goals.csv', '--num_goals=10']
    status, out, _ = self.run_binary(
      '--goal_size=6',
      '--goal_dims=0,1,2,3',
      '--tolerance=0.2',
      '--nokeep_original',
      f'--strategy={strategy}',
      *(preset if strategy == 'preset' else []),
      source=earl / f'tabletop_manipulation_{name}.pkl',
    )
    self.assertEqual(status, 0)
    got = relabel.load(self.output)
    self.assertEqual(
      (len(got), got.num_frames, got.reward.sum()), (episodes, frames, rewards)
    )
    self.assertIn(f'{episodes:,} episodes, {frames:,} frames', out)

  def sample(self, name):
    if not os.environ.get('RELABEL_DATA'):
      self.skipTest('RELABEL_DATA is not set.')
    return pathlib.Path(os.environ['RELABEL_DATA'], name)

  def test_fetch(self):
    source = self.sample('fetch/data_fetch_random_10.npz')
    cut = '--tolerance=0.05', '--terminate', '--nokeep_original'
    self.assertEqual(self.run_binary(*cut, source=source)[0], 1)
    self.run_binary(*cut, '--audit=warn', source=source)
    self.assertEqual(relabel.load(self.output).num_frames, 303)
    _, out, err = self.run_binary('--overwrite', source=source)
    self.assertIn('Set-up: --tolerance=0.05 --noterminate\n', out)
    self.assertNotIn('audited', err)
    got = relabel.load(self.output)
    self.assertEqual(got[::2].reward.sum(), 211)
    self.assertEqual((got[1::2].num_frames, got[1::2].reward.sum()), (510, 217))
    self.assertNotIn('unscored', got.facts)

  def test_antmaze_gets_a_goal(self):
    status, _, _ = self.run_binary(
      '--achieved_from=0,1',
      '--desired_from=infos/goal',
      '--tolerance=0.5',
      source=self.sample('d4rl/antmaze-umaze-v0.hdf5'),
    )
    self.assertEqual(status, 0)
    got = relabel.load(self.output)
    np.testing.assert_array_equal(
      got[0].observation['desired_goal'], got[0].extras['infos']['goal']
    )
    self.assertEqual([copy.reward.sum() for copy in got[1::2]], [1, 1])

  def test_other_names_no_goal_and_no_rewards(self):
    source = self.folder / 'walk.npz'
    np.savez(source, x=[[0, 5], [1, 5], [2, 5]], u=[1, 1, 1], done=[0, 0, 1])
    self.output = self.folder / 'out'
    status, _, err = self.run_binary(
      '--columns=obs/state=x,acs=u',
      '--achieved_from=state:0',
      '--tolerance=0',
      '--format=mat',
      source=source,
    )
    self.assertEqual((status, err), (0, ''))
    got = relabel.load(self.output)
    self.assertEqual(got.observation['desired_goal'].tolist(), [[2]] * 6)
    self.assertEqual(got.reward.tolist(), [0, 1, 0] * 2)

  @parameterized.parameters(
    ('', relabel.Final(), {}),
    ('--strategy=every_state', relabel.EveryState(), {}),
    ('--strategy=visited --num_goals 2', relabel.Visited(2), {}),
    ('--strategy=future', relabel.Future(), {}),
    ('--strategy=same_episode', relabel.SameEpisode(), {}),
    ('--strategy=any_episode', relabel.AnyEpisode(), {}),
    ('--noterminate', relabel.Final(), {'terminate': False}),
    ('--only_failed', relabel.Final(), {'only_failed': True}),
    ('--skip_trivial', relabel.Final(), {'skip_trivial': True}),
  )
  def test_flags_give_what_the_library_gives(self, flags, strategy, options):
    self.assertEqual(self.run_binary(*_TASK, '--seed=0', *flags.split())[0], 0)
    self.assert_output_of(
      relabel.Hindsight(_LAYOUT, _REWARD, strategy, **options)
    )

  def test_the_drawn_seed_repeats_the_output(self):
    _, out, _ = self.run_binary(
      *_TASK, '--strategy=preset', f'--goals={_GOALS}'
    )
    preset = relabel.Preset(np.loadtxt(_GOALS, delimiter=','))
    self.assert_output_of(
      relabel.Hindsight(_LAYOUT, _REWARD, preset), int(out.split('--seed=')[1])
    )

  def test_dictionaries_time_limits_and_unsafe_states(self):
    states = np.float32([[0], [1], [2]])
    observation = {
      'achieved_goal': states,
      'desired_goal': states * 0 + 9,
      'crash': np.float32([0, 0, 1]),
    }
    np.savez(
      self.output,
      **{f'observations/{k}': v[:-1] for k, v in observation.items()},
      **{f'next_observations/{k}': v[1:] for k, v in observation.items()},
      actions=[0, 0],
      rewards=[0, 0],
      terminals=[0, 1],
    )
    flags = '--tolerance=0 --time_limit=2 --unsafe_key=crash --overwrite'
    self.assertEqual(self.run_binary(*flags.split(), source=self.output)[0], 0)
    got = relabel.load(self.output)
    self.assertEqual(got.discount.tolist(), [1, 1, 1, 0, 1])
    self.assertEqual(got[1].observation['desired_goal'].tolist(), [[1], [1]])

  @parameterized.parameters(
    ('--achieved_from=0,1', 'pass --tolerance'),
    ('--env=A-v0 --goal_dims=0', '--goal_dims has no use'),
    ('--env=A-v0 --achieved_from=0 --tolerance=1', '--achieved_from has no'),
    ('TASK --audit=maybe', 'error|warn|off'),
    ('--tolerance=1 --goal_size=4', 'Set --goal_size'),
    ('--tolerance=nan', 'tolerance must be a number'),
    ('TASK --goal_dims=0,5', '--goal_dims [0, 5]'),
    ('TASK --goal_dims=x', '--goal_dims takes whole numbers'),
    ('TASK --stratgy=final', 'Did you mean: --strategy'),
    ('TASK --strategy=last', 'final|preset'),
    ('TASK --strategy=preset', 'Pass --goals'),
    ('TASK --goals=a.csv', '--goals has no use'),
    ('TASK --num_goals=2', '--num_goals has no use'),
    ('TASK --achieved_key=a', '--achieved_key has no use'),
    ('TASK --reward_fn=a:b', '--tolerance has no use'),
    ('TASK --success_fn=a:b', '--success_fn has no use'),
    ('TASK stray', "'stray' belongs to no flag"),
    ('--reward_fn=math', 'module:name'),
    ('--reward_fn=math:nothing', "can't be loaded"),
    (
      '--tolerance=1 --goal_size=3 --strategy=preset --goals=GOALS',
      'tabletop_goals.csv: It holds an array of shape',
    ),
  )
  def test_bad_flags(self, flags, message):
    flags = flags.replace('TASK', ' '.join(_TASK)).split()
    status, out, err = self.run_binary(
      *[flag.replace('GOALS', str(_GOALS)) for flag in flags]
    )
    self.assertEqual((status, out), (1, ''))
    self.assertRegex(err, r'\Arelabel-goals: error: .*\n\Z')
    self.assertIn(message, err)
    self.assertEmpty(os.listdir(self.folder))

  def test_a_warning_is_one_line_in_terms_of_flags(self):
    flags = ['--goal_size=2', '--tolerance=0.5', '--overwrite', '--audit=warn']
    status, _, err = self.run_binary(*flags)
    self.assertEqual(status, 0)
    self.assertRegex(
      err, rf'\Arelabel-goals: warning:.* fit {" ".join(_TASK)}\.\n\Z'
    )
    self.assertEqual(self.run_binary(*_TASK, '--overwrite')[::2], (0, ''))

  def test_functions_and_paths_are_found_in_the_users_folder(self):
    flags = ('--goal_size=2', '--reward_fn=task:cost', '--success_fn=task:near')
    # The sample pays 1 and 0, and these functions 0 and -1.
    self.assertEqual(self.run_process(*flags, '--audit=off').returncode, 0)
    reward = relabel.SparseReward(0.1, None, 0, -1)
    self.assert_output_of(
      relabel.Hindsight(_LAYOUT, reward, relabel.Final(), audit='off')
    )

  @parameterized.parameters(
    ('cost', r'as --success_fn\.$'), ('broken', r'IndexError at .*task.py:12')
  )
  def test_faulty_functions(self, name, message):
    result = self.run_process('--goal_size=2', f'--reward_fn=task:{name}')
    self.assertEqual(result.returncode, 1)
    self.assertRegex(result.stderr, rf'\Arelabel-goals: error: .*{message}')

  def assert_nothing_changed(self, result):
    self.assertNotEqual(result.returncode, 0)
    self.assertNotIn('Traceback', result.stderr)
    self.assertEqual(self.output.read_text(), 'old')
    self.assertCountEqual(os.listdir(self.folder), ['out.npz', 'task.py'])

  @parameterized.parameters(signal.SIGTERM, signal.SIGKILL)
  def test_a_kill_leaves_what_was_there(self, number):
    self.output.write_text('old')
    result = self.run_process(
      '--goal_size=2',
      '--reward_fn=task:stop',
      '--overwrite',
      env={'STOP_SIGNAL': str(int(number))},
    )
    self.assertIn(result.returncode, (130, -signal.SIGKILL))
    self.assert_nothing_changed(result)

  @parameterized.parameters('final', 'every_state')
  def test_a_full_disk_leaves_what_was_there(self, strategy):
    self.output.write_text('old')
    result = self.run_process(
      *_TASK,
      '--overwrite',
      f'--strategy={strategy}',
      preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)),
    )
    self.assertIn('out.npz was not written', result.stderr)
    self.assert_nothing_changed(result)

  def test_no_tensorflow_is_loaded(self):
    script = f"""
import sys, relabel
from bin import relabel_copy, relabel_goals
files = ['--input', sys.argv[1], '--output', sys.argv[2], '--overwrite']
for binary, flags in ((relabel_copy, []), (relabel_goals, {list(_TASK)})):
  print('status', binary.run(['--help']), binary.run(files + flags))
print([m for m in sys.modules if m.startswith(('tensorflow', 'tf_agents'))])
"""
    out = subprocess.check_output(
      [sys.executable, '-c', script, _SAMPLE, self.output], cwd=_ROOT, text=True
    )
    self.assertEqual(out.count('status 0 0'), 2)
    self.assertIn('--[no]terminate', out)
    self.assertEndsWith(out, '[]\n')


if __name__ == '__main__':
  absltest.main()
