"""Tests relabel-plan, and relabel-fit on flight data."""

import contextlib
import io
import os
import pathlib
import subprocess
import sys

import numpy as np
import scipy.io
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_fit, relabel_goals, relabel_plan, relabel_rescore
from relabel import learned, planning
from relabel.testing import linear

_ROOT = pathlib.Path(__file__).absolute().parent.parent
_MODEL = _ROOT / 'testdata' / 'dynamics_v1'


def _call(binary, *flags):
  out = io.StringIO()
  with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
    status = binary.run(flags)
  return status, out.getvalue()


class PlanTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.addCleanup(os.chdir, os.getcwd())
    os.chdir(self.create_tempdir().full_path)
    self.episodes = linear.episodes(count=2, seed=1)
    relabel.save(self.episodes, 'in.npz')

  def succeed(self, binary, *flags):
    status, out = _call(binary, *flags)
    self.assertEqual(status, 0, out)
    return out

  def plan(self, mode, *flags, output='out.npz', data='in.npz', model=_MODEL):
    return self.succeed(
      relabel_plan,
      *(f'--mode={mode}', f'--input={data}', f'--model_dir={model}'),
      *(f'--output={output}', '--seed=0', '--overwrite', *flags),
    )

  def test_predict(self):
    printed = self.plan('predict', '--horizon=3')
    self.plan('predict', '--horizon=3', '--plot=own.png', output='out.mat')
    windows = planning.Windows(self.episodes, 3)
    predicted = learned.load(_MODEL).predict(windows).observations
    error = np.linalg.norm(predicted - windows.next_observations, axis=2).mean(
      0
    )
    for arrays in (np.load('out.npz'), scipy.io.loadmat('out.mat')):
      np.testing.assert_array_equal(arrays['start'], windows.observation)
      np.testing.assert_array_equal(arrays['actual'], windows.next_observations)
      np.testing.assert_array_equal(arrays['predicted'], predicted)
      np.testing.assert_allclose(arrays['error'].ravel(), error, rtol=1e-5)
    self.assertIn(f'{error[2]:.4g}', printed)
    for name in ('out.npz.png', 'own.png'):
      self.assertEqual(pathlib.Path(name).read_bytes()[1:4], b'PNG')

  @parameterized.parameters('predict', 'plan')
  def test_results_hold_all_that_version_1_did(self, mode):
    self.plan(mode, '--count=3', '--horizon=2')
    old, new = (
      np.load(_ROOT / 'testdata' / f'{mode}_v1.npz'),
      np.load('out.npz'),
    )
    for name in old:
      self.assertEqual(
        (new[name].shape, new[name].dtype), (old[name].shape, old[name].dtype)
      )

  @parameterized.parameters(('own', 'cem'), ('random', 'random_shooting'))
  def test_plan(self, goals, planner):
    self.plan(
      'plan',
      *(f'--goals={goals}', f'--planner={planner}', '--goal_dims=0'),
      *('--count=40', '--action_min=-0.5', '--action_max=0.5,0'),
    )
    out = np.load('out.npz')
    self.assertEqual(out['actions'].shape, (40, 5, 2))
    self.assertTrue(
      ((out['actions'] >= -0.5) & (out['actions'] <= [0.5, 0])).all()
    )
    gaps = np.abs(out['predicted'][..., 0] - out['goals'][:, :1])
    np.testing.assert_allclose(out['costs'], gaps.sum(axis=1), atol=1e-4)
    self.assertLess(
      gaps[:, -1].mean(), np.abs(out['start'][:, 0] - out['goals'][:, 0]).mean()
    )
    pool = (
      out['start'][:, 2:]
      if goals == 'own'
      else self.episodes.observation[:, :2]
    )
    self.assertTrue(np.isin(out['goals'], pool).all())

  def test_task_replaces_the_inputs(self):
    self.assertIn('for 0 it is inferred', self.plan('plan', '--count=1'))
    latent = np.full(self.episodes.num_frames, 4)
    relabel.save(self.episodes.replace(extras={'latent': latent}), 'in.npz')
    for task in (-1, 9):
      self.plan('predict', f'--task={task}', '--horizon=1')
      windows = planning.Windows(
        self.episodes.replace(facts={'task': [task] * 6})
      )
      predicted = learned.load(_MODEL).predict(windows).observations
      np.testing.assert_array_equal(np.load('out.npz')['predicted'], predicted)

  def test_imagine_then_relabel(self):
    self.plan('imagine', '--count=30', '--horizon=2', output='dream.mat')
    out = self.succeed(
      relabel_goals,
      *('--input=dream.mat', '--output=both.npz', '--goal_size=2'),
      *('--tolerance=0.2', '--noterminate'),
    )
    self.assertNotIn('warning', out)
    both = relabel.load('both.npz')
    self.assertEqual((both.num_frames, both.facts['imagined'].sum()), (180, 60))
    self.assertTrue((both.discount == 1).all())
    self.plan(
      'imagine', '--count=30', '--planner=cem', '--tolerance=0.2', '--terminate'
    )
    planned = relabel.load('out.npz')
    self.assertGreater(planned.reward.sum(), 5)
    np.testing.assert_array_equal(planned.discount, 1 - planned.reward)

  @parameterized.parameters('flights.mat', 'flights.npz')
  def test_fit_flight_data(self, name):
    episodes = self.episodes
    columns = {
      'obs': episodes.observation[:, :2].astype(float),
      'acs': episodes.action.astype(float),
      'latent': episodes.facts['task'].repeat(episodes.lengths)[:, None],
    }
    if name.endswith('.mat'):
      scipy.io.savemat(name, {**columns, 'episode_sizes': episodes.lengths})
    else:
      np.savez(name, **columns, done=episodes.step_type == 2)
    out = self.succeed(
      relabel_fit,
      *('--model=dynamics', f'--input={name}', '--model_dir=model'),
      *('--seed=3', '--steps=10', '--history=2'),
    )
    self.assertRegex(out, r'(?s)Held out: error .*Task 4: .*Task 7: .*Task 9: ')
    model = planning.Dynamics(history=2, seed=3)
    model.fit(episodes.replace(observation=columns['obs']), steps=10)
    np.testing.assert_allclose(
      list(learned.load('model').latents.values()),
      list(model.latents.values()),
      atol=1e-6,
    )
    self.plan('plan', '--count=4', data=name, model='model')
    out = np.load('out.npz')
    frames = episodes.starts[out['episode']] + out['time']
    np.testing.assert_array_equal(
      out['goals'], columns['obs'][frames[:, None] + np.arange(1, 6)]
    )

  def test_bad_input(self):
    pathlib.Path('taken.npz').write_text('mine')
    other = _ROOT / 'testdata' / 'classifier_v1'
    for message, *flags in (
      ('Pass --mode',),
      ('--goals has no use', '--mode=predict', '--goals=own'),
      (
        '--elites has no use',
        '--mode=plan',
        '--planner=random_shooting',
        '--elites=2',
      ),
      ('--population has no use', '--mode=imagine', '--population=2'),
      ('.npz or .mat', '--mode=plan', '--output=out.csv'),
      ('--overwrite', '--mode=predict', '--output=taken.npz'),
      ('predicts nothing', '--mode=plan', f'--model_dir={other}'),
      ('shorter horizon', '--mode=predict', '--horizon=99'),
      ('--action_min has 3', '--mode=plan', '--action_min=0,0,0'),
      ('knows the tasks', '--mode=plan', '--task=5'),
      ('lies above', '--mode=plan', '--action_min=2'),
      ('takes numbers', '--mode=plan', '--action_min=x'),
      ('--tolerance', '--mode=imagine', '--terminate'),
    ):
      status, out = _call(
        relabel_plan,
        '--input=in.npz',
        f'--model_dir={_MODEL}',
        '--output=out.npz',
        *flags,
      )
      self.assertEqual(status, 1)
      self.assertIn(message, out)
    self.assertCountEqual(os.listdir(), ['in.npz', 'taken.npz'])
    _, out = _call(
      relabel_rescore,
      '--input=in.npz',
      f'--model_dir={_MODEL}',
      '--output=o.npz',
    )
    self.assertIn('gives no rewards', out)
    _, out = _call(
      relabel_fit, '--model=dynamics', '--model_dir=m', '--use_action'
    )
    self.assertIn('--use_action has no use', out)

  def test_help_needs_no_tensorflow_and_load_finds_dynamics(self):
    code = (
      'import sys; from bin import relabel_plan; relabel_plan.run(["--help"]); '
      'print("tensorflow" in sys.modules); from relabel import learned; '
      'print(learned.load(sys.argv[1]).kind)'
    )
    result = subprocess.run(
      [sys.executable, '-c', code, _MODEL],
      cwd=_ROOT,
      capture_output=True,
      text=True,
    )
    self.assertEqual(
      result.stdout.split()[-2:], ['False', 'dynamics'], result.stderr
    )


if __name__ == '__main__':
  absltest.main()
