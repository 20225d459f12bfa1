"""Tests the choice of a threshold, and that a saved model keeps it."""

import copy
import pathlib
import re

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import learned
from relabel.episodes import episodes as episodes_lib
from relabel.learned import calibration, reward

_DATA = pathlib.Path(__file__).parents[2] / 'testdata'
_EPISODES = relabel.load(_DATA / 'tabletop.npz')
_LAYOUT = relabel.ConcatLayout(2)
_FRAME = np.delete(np.arange(_EPISODES.num_frames), _EPISODES.boundaries)
_TRUTH = _EPISODES.reward[_FRAME] == 1
_DENSE = _EPISODES.replace(reward=_EPISODES.observation[:, 0])


def _successes(model):
  return model(reward.steps_of(_EPISODES))[1]


class ChooseTest(absltest.TestCase):
  def test_equals_a_loop_over_all_thresholds(self):
    random, refused = np.random.default_rng(0), 0
    for _ in range(200):
      chance = random.integers(9, size=20) / 8  # With ties, zeros and ones.
      truth = random.random(20) < 0.1 + chance * random.random()
      truth[0] = True
      wanted = random.integers(1, 11) / 10
      reached = {x: truth[chance >= x].mean() for x in chance}
      good = [x for x in reached if reached[x] >= wanted]
      if not good:
        refused += 1
        with self.assertRaises(relabel.InputError) as caught:
          calibration.choose(chance, truth, wanted)
        best = float(re.search(r'precision=(.*)\.$', str(caught.exception))[1])
        got = calibration.choose(chance, truth, best)
        self.assertEqual(got.precision, max(reached.values()))
        continue
      got = calibration.choose(chance, truth, wanted)
      accepted = chance >= min(good)
      np.testing.assert_array_equal(chance >= got.threshold, accepted)
      self.assertEqual(got.precision, truth[accepted].mean())
      self.assertEqual(got.recall, accepted[truth].mean())
    self.assertBetween(refused, 20, 180)

  def test_large_logits_are_told_apart(self):
    chance = reward.probability(np.float32([-200, 110, 20, 25]))
    got = calibration.choose(chance, np.array([0, 1, 0, 1], bool), 1)
    self.assertEqual((chance >= got.threshold).tolist(), [0, 1, 0, 1])


class OutcomesTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ('rewards', _EPISODES, None),
    ('penalties', _EPISODES.replace(reward=_EPISODES.reward - 1), None),
    ('flags', _DENSE.replace(extras={'is_success': _EPISODES.reward}), None),
    ('a_reward', _DENSE, relabel.SparseReward(0.1)),
    ('step_labels', _DENSE, _TRUTH.tolist()),
    ('frame_labels', _DENSE, _EPISODES.reward == 1),
  )
  def test_every_source_agrees(self, episodes, success):
    steps, got = calibration.outcomes(episodes, success, _LAYOUT)
    np.testing.assert_array_equal(got, _TRUTH)
    np.testing.assert_array_equal(steps.action, _EPISODES.action[_FRAME])

  def test_unknown_outcomes_are_left_out(self):
    first = np.arange(_EPISODES.num_frames) < _EPISODES.lengths[0]
    labels = np.where(first, np.nan, _EPISODES.reward)
    unscored = _EPISODES.replace(
      reward=np.where(first, 0, _EPISODES.reward - 1),
      facts={**_EPISODES.facts, episodes_lib.UNSCORED: _EPISODES.starts == 0},
    )
    for arguments in [
      (_DENSE, labels),
      (_DENSE.replace(extras={'success': labels}),),
      (unscored,),
    ]:
      steps, got = calibration.outcomes(*arguments)
      np.testing.assert_array_equal(got, _TRUTH[~first[_FRAME]])
      np.testing.assert_array_equal(
        steps.action, _EPISODES.action[_FRAME[~first[_FRAME]]]
      )

  @parameterized.named_parameters(
    ('dense', 'as success=', _DENSE, None),
    ('array', 'takes Episodes', _EPISODES.observation, None),
    ('short', 'one boolean for each', _EPISODES, _TRUTH[1:]),
    ('twos', 'holds 2', _EPISODES, 2 * _TRUTH),
    ('no_success', 'both successes and', _EPISODES, 0 * _TRUTH),
    ('no_failure', 'both successes and', _EPISODES, _TRUTH | True),
    ('no_layout', 'layout=', _EPISODES, relabel.SparseReward(0.1)),
  )
  def test_bad_input(self, text, episodes, success):
    with self.assertRaisesRegex(relabel.InputError, text):
      calibration.outcomes(episodes, success)


class CalibrateTest(parameterized.TestCase):
  def test_the_model_does_what_it_reports_and_so_do_its_copies(self):
    model = learned.GoalClassifier(layout=_LAYOUT, learning_rate=0.01, seed=0)
    model.fit(_EPISODES, steps=100, held_out=0)
    with self.assertRaisesRegex(relabel.InputError, 'the best is'):
      lowest = model.logits(_EPISODES) == model.logits(_EPISODES).min()
      model.calibrate(_EPISODES, precision=0.9, success=lowest)
    self.assertFalse(model.terminates)
    sparse = relabel.SparseReward(0.1)
    got = model.calibrate(_DENSE, precision=0.6, success=sparse)
    self.assertGreaterEqual(got.precision, 0.6)
    folder = self.create_tempdir().full_path
    model.save(folder)
    for each in (model, learned.load(folder), copy.deepcopy(model)):
      accepted = _successes(each)
      self.assertEqual(_TRUTH[accepted].mean(), got.precision)
      self.assertEqual(accepted[_TRUTH].mean(), got.recall)
      self.assertTrue(each.terminates)

  @parameterized.parameters((0.5, True), ('default', False), (None, False))
  def test_saving_keeps_whether_a_threshold_was_chosen(self, threshold, chosen):
    model = learned.load(_DATA / 'classifier_v1', threshold=threshold)
    folder = self.create_tempdir().full_path
    model.save(folder)
    loaded = learned.load(folder)
    self.assertEqual(loaded.terminates, chosen)
    want = (model.logits(_EPISODES) >= 0) & (threshold is not None)
    np.testing.assert_array_equal(_successes(loaded), want)


if __name__ == '__main__':
  absltest.main()
