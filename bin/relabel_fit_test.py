"""Tests relabel-fit, and relabel-rescore on what it saves."""

import contextlib
import io
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_fit, relabel_rescore
from relabel import learned

_ROOT = pathlib.Path(__file__).parent.parent
_INPUT = _ROOT / 'testdata' / 'tabletop.npz'
_CLASSIFIER = '--model=goal_classifier'


class FitTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.addCleanup(os.chdir, os.getcwd())
    os.chdir(self.folder)
    self.episodes = episodes = relabel.load(_INPUT)
    self.wins = episodes[episodes.reward[episodes.boundaries - 1] == 1]
    self.examples = self.wins.observation[self.wins.boundaries]
    np.save('examples.npy', self.examples)
    relabel.save(self.wins, 'wins.npz')

  def call(self, binary, *flags, data=_INPUT):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
      status = binary.run([f'--input={data}', '--model_dir=model', *flags])
    return status, out.getvalue()

  def assert_scores_like(self, model, *flags, data=_INPUT):
    status, out = self.call(
      relabel_fit, '--seed=3', '--steps=10', *flags, data=data
    )
    self.assertEqual(status, 0, out)
    self.assertRegex(out, r'(?s)50% done, loss .*Held out: loss .* auc ')
    printed = out
    status, out = self.call(relabel_rescore, '--output=out.npz', data=data)
    self.assertEqual(status, 0, out)
    got, source = relabel.load('out.npz'), relabel.load(data)
    want = relabel.apply(relabel.Rescore(model), source)
    np.testing.assert_allclose(got.reward, want.reward, atol=1e-6)
    np.testing.assert_array_equal(got.extras['true_reward'], source.reward)
    return printed

  @parameterized.parameters('examples.npy', 'wins.npz')
  def test_classifier_of_examples(self, examples):
    model = learned.GoalClassifier(seed=3, columns=[0, 1], output='probability')
    model.fit(self.episodes, self.examples, steps=10)
    self.assert_scores_like(
      model,
      _CLASSIFIER,
      f'--examples={examples}',
      '--entries=0,1',
      '--reward=probability',
    )

  def test_goal_conditioned_classifier(self):
    model = learned.GoalClassifier(seed=3, layout=relabel.ConcatLayout(2))
    model.fit(self.episodes, steps=10)
    out = self.assert_scores_like(model, _CLASSIFIER, '--goal_size=2')
    self.assertIn('exact (goal, goal) pairs', out)

  def test_goals_of_several_arrays(self):
    rows = self.episodes.observation
    parts = {'x': rows[:, 0], 'y': rows[:, 1], 'u': rows[:, 4], 'v': rows[:, 5]}
    episodes = self.episodes.replace(observation=parts)
    relabel.save(episodes, 'in.npz')
    layout = relabel.DictLayout(['x', 'y'], ['u', 'v'])
    model = learned.GoalClassifier(seed=3, layout=layout)
    model.fit(episodes, steps=10)
    flags = ['--achieved_key=x,y', '--desired_key=u,v']
    self.assert_scores_like(model, _CLASSIFIER, *flags, data='in.npz')
    self.assertFalse(learned.load('model').terminates)

  def test_precision_out_of_reach_keeps_the_model_and_names_the_best(self):
    # With only two distinct observations, no threshold can be precise.
    frames = np.arange(self.episodes.num_frames)
    rows = self.episodes.observation[frames % 2]
    relabel.save(self.episodes.replace(observation=rows), 'in.npz')
    flags = [_CLASSIFIER, '--goal_size=2', '--steps=2']
    status, out = self.call(relabel_fit, *flags, '--precision=1', data='in.npz')
    self.assertEqual(status, 1)
    self.assertFalse(learned.load('model').terminates)
    advice = re.findall(r'--\w+(?:=[\d.]*\d)?', out.splitlines()[-1])
    status, out = self.call(relabel_fit, *flags, *advice, data='in.npz')
    self.assertEqual(status, 0, out)
    self.assertRegex(out, 'Calibrated .* threshold .* precision .* recall')
    self.assertTrue(learned.load('model').terminates)

  def test_unknown_outcomes_are_refused_before_the_fit(self):
    dense = self.episodes.replace(reward=self.episodes.observation[:, 0])
    relabel.save(dense, 'in.npz')
    flags = [_CLASSIFIER, '--goal_size=2', '--precision=0.9']
    status, out = self.call(relabel_fit, *flags, data='in.npz')
    self.assertEqual(status, 1)
    self.assertIn('remove --precision', out)
    self.assertNotIn('done', out)

  def test_examples_from_the_ends_of_episodes(self):
    def keyed(episodes, path):
      rows = episodes.observation
      result = episodes.replace(observation={'a': rows[:, :2], 'b': rows})
      relabel.save(result, path)
      return result

    episodes, wins = keyed(self.episodes, 'in.npz'), keyed(self.wins, 'w.npz')
    model = learned.GoalClassifier(seed=3, keys=['a'], use_action=True)
    pool = {'a': self.examples[:, :2]}, wins.action[wins.boundaries - 1]
    model.fit(episodes, pool, steps=10)
    flags = ['--examples=w.npz', '--keys=a', '--use_action']
    self.assert_scores_like(model, _CLASSIFIER, *flags, data='in.npz')

  def test_discriminator(self):
    model = learned.Discriminator(seed=3, use_time=True, batch_size=9)
    relabel.save(self.wins[:2], 'a.npz')
    relabel.save(self.wins[2:], 'b.npz')
    model.fit(self.episodes, relabel.load(['a.npz', 'b.npz']), steps=10)
    flags = ['--expert=a.npz,b.npz', '--use_time', '--batch_size=9']
    self.assert_scores_like(model, '--model=discriminator', *flags)

  @parameterized.parameters(
    ('Pass --model=', []),
    ('Pass --examples', [_CLASSIFIER]),
    ('Pass --expert', ['--model=discriminator']),
    ('--expert has no use', [_CLASSIFIER, '--expert=wins.npz']),
    ('Read as episodes', [_CLASSIFIER, '--examples=two.npz']),
    ('none.npy', [_CLASSIFIER, '--examples=none.npy']),
    ('shape [3, 5]', [_CLASSIFIER, '--examples=narrow.npy']),
    ('neither actions', [_CLASSIFIER, '--examples=narrow.npy', '--use_action']),
    ('whole numbers', [_CLASSIFIER, '--goal_size=2', '--entries=x']),
    ('--threshold has no', [_CLASSIFIER, '--threshold=.5', '--precision=.9']),
    ('too few', [_CLASSIFIER, '--goal_size=4']),
    ('no folder', [_CLASSIFIER, '--goal_size=2', '--model_dir=a/b']),
  )
  def test_bad_input(self, text, flags):
    np.save('narrow.npy', np.zeros((3, 5)))
    np.savez('two.npz', a=self.examples, b=self.examples)
    status, out = self.call(relabel_fit, *flags)
    self.assertEqual(status, 1)
    self.assertIn(text, out)
    self.assertLen(out.splitlines(), 1)
    self.assertFalse((self.folder / 'model').exists())

  def test_refuses_a_saved_model_before_it_fits(self):
    (self.folder / 'model').mkdir()
    (self.folder / 'model' / 'model.npz').write_text('mine')
    status, out = self.call(relabel_fit, _CLASSIFIER, '--goal_size=2')
    self.assertEqual(status, 1)
    self.assertIn('--overwrite', out)
    self.assertNotIn('done', out)

  def test_rescore_without_a_model_writes_nothing(self):
    status, out = self.call(relabel_rescore, '--output=out.npz')
    self.assertEqual(status, 1)
    self.assertIn('There is no', out)
    self.assertFalse((self.folder / 'out.npz').exists())

  def test_help_loads_no_tensorflow(self):
    code = (
      'import sys; from bin import relabel_fit as a, relabel_rescore as b; '
      'sys.exit(a.run(["-h"]) or b.run(["-h"]) or "tensorflow" in sys.modules)'
    )
    done = subprocess.run(
      [sys.executable, '-c', code], cwd=_ROOT, capture_output=True, text=True
    )
    self.assertEqual(done.returncode, 0, done.stderr)
    self.assertIn('--model_dir', done.stdout)


if __name__ == '__main__':
  absltest.main()
