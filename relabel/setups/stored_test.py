"""`Hindsight.from_episodes` finds the one set-up that fits, or lists them."""

import os
import pathlib
import re

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import relabel
from relabel.testing import data, walks

_TESTDATA = pathlib.Path(__file__).parents[2] / 'testdata'


def _stack(column):
  padded = np.pad(column, [(2, 0), (0, 0)], 'edge')
  return np.stack([padded[i : i + len(column)] for i in range(3)], axis=1)


def _parts(a, g, s):
  return {
    'achieved_goal': {'arm': a, 'door': s[:, :1] / 100},
    'desired_goal': {'arm': g, 'door': 0 * g[:, :1]},
  }


class StoredTest(parameterized.TestCase):
  def found(self, episodes, **options):
    """Returns the set-up, which must pass its audit and equal its own repr."""
    hindsight = relabel.Hindsight.from_episodes(episodes, **options)
    with data.caught() as warned:
      got, again = (
        relabel.apply(each, episodes, seed=0)
        for each in (hindsight, eval(repr(hindsight)))
      )
    self.assertEmpty(warned)
    np.testing.assert_equal(got.frames, again.frames)
    return hindsight

  def refusal(self, episodes, **options):
    with self.assertRaises(relabel.InputError) as raised:
      relabel.Hindsight.from_episodes(episodes, **options)
    return str(raised.exception)

  def public(self, name):
    if not os.environ.get('RELABEL_DATA'):
      self.skipTest('RELABEL_DATA is not set.')
    (path,) = pathlib.Path(os.environ['RELABEL_DATA']).glob(name)
    return relabel.load(str(path))

  @data.examples(25)
  @hypothesis.given(
    order=st.permutations(range(4)),
    pays=st.sampled_from([(0, -1), (1, 0), (10, -0.1)]),
    stops=st.booleans(),
    stacked=st.booleans(),
    seed=st.integers(0, 99),
  )
  def test_any_flat_layout(self, order, pays, stops, stacked, seed):
    def view(a, g, s):
      frames = np.hstack([(a, g, s, 0 * s + 7)[i] for i in order])
      return _stack(frames) if stacked else frames

    high, low = pays
    episodes = walks.make(
      view,
      stops=stops,
      pay=lambda reward, **_: np.where(reward == 0, high, low),
      seed=seed,
    )
    hindsight = self.found(episodes)
    plain = walks.make(walks.keyed, stops=stops, seed=seed).observation
    for kind in ('achieved', 'desired'):
      np.testing.assert_array_equal(
        getattr(hindsight.layout, kind)(episodes.observation),
        plain[f'{kind}_goal'],
      )
    reward = hindsight.reward
    self.assertEqual((reward.success_reward, reward.failure_reward), pays)
    self.assertBetween(0.1, *hindsight.tolerance_range)
    self.assertEqual((reward.tolerance, hindsight.terminate), (0.1, stops))

  @parameterized.parameters(
    (walks.keyed, 'DictLayout()'),
    (_parts, 'DictLayout()'),
    (
      lambda a, g, s: {'hand': a, 'target': g, 'speed': s},
      "DictLayout(achieved_key='hand', desired_key='target')",
    ),
    (
      lambda *parts: walks.keyed(*map(_stack, parts)),
      'StackedLayout(layout=relabel.DictLayout())',
    ),
  )
  def test_dictionaries(self, view, code):
    hindsight = self.found(walks.make(view))
    self.assertEqual(repr(hindsight.layout), f'relabel.{code}')
    self.assertEqual(hindsight.reward.tolerance, 0.1)

  def test_offsets_and_copies_follow_the_goal(self):
    episodes = walks.make(lambda a, g, s: np.hstack([a, a - g, g, s, g]))
    seen = relabel.apply(self.found(episodes), episodes).observation
    np.testing.assert_allclose(seen[:, 2:4], seen[:, :2] - seen[:, 8:], 0, 1e-6)
    np.testing.assert_allclose(seen[:, 4:6], seen[:, 8:], 0, 1e-6)

  @parameterized.parameters(False, True)
  def test_a_dense_reward(self, stops):
    episodes = walks.make(pay=lambda apart, **_: -apart[1:], stops=stops)
    reward = self.found(episodes).reward
    self.assertIsInstance(reward, relabel.DistanceReward)
    self.assertEqual(reward.tolerance, 0.1 if stops else None)

  def test_options_win(self):
    reward = relabel.SparseReward(0.1, success_reward=0, failure_reward=-1)
    hindsight = self.found(
      walks.make(), strategy=relabel.Final(), reward=reward, only_failed=True
    )
    self.assertIs(hindsight.reward, reward)
    self.assertIn('only_failed=True', repr(hindsight))
    self.assertIsNone(hindsight.tolerance_range)

  def test_no_success(self):
    episodes = walks.make(won=[])
    text = self.refusal(episodes)
    self.assertRegex(text, r'(?s)No episode has succeeded.*--goal_size=2\n')
    self.assertIn('`layout` and `reward`', text)
    reward = relabel.SparseReward(0.1, success_reward=0, failure_reward=-1)
    self.found(episodes, layout=relabel.ConcatLayout(2), reward=reward)
    keyed = walks.make(walks.keyed, won=[])
    self.assertIn('Pass `reward`', self.refusal(keyed))
    self.found(keyed, reward=reward)

  def test_several_fit(self):
    episodes = walks.make(lambda a, g, s: np.hstack([a, 0 * s, s, g, 0 * s]))
    lines = re.findall(r'  (--.*)', self.refusal(episodes))
    self.assertLen(lines, 3)
    self.assertStartsWith(lines[0], '--goal_size=2 --desired_start=6 --tol')
    self.found(episodes, layout=relabel.ConcatLayout(2, desired_start=6))

  def test_other_terms_are_never_averaged_away(self):
    plain = walks.make()
    episodes = walks.make(pay=lambda reward, effort, **_: reward - effort / 9)
    flags = (plain.reward == 0) & (plain.step_type != 2)
    episodes = episodes.replace(extras={'is_success': flags})
    text = self.refusal(episodes, keep_other_rewards=True)
    self.assertRegex(text, r'SparseReward\(0.1, .*keep_other_rewards=True')
    reward = relabel.SparseReward(0.1, success_reward=0, failure_reward=-1)
    self.found(episodes, reward=reward, keep_other_rewards=True)

  def test_no_goal(self):
    episodes = walks.make(lambda a, g, s: np.hstack([a, s]))
    self.assertIn('AddGoal', self.refusal(episodes))

  def test_rewards_that_no_distance_explains(self):
    episodes = walks.make(pay=lambda effort, **_: effort > 1)
    self.assertIn('No distance', self.refusal(episodes))

  def test_a_wide_observation_is_refused(self):
    episodes = walks.make(lambda a, g, s: np.hstack([a, np.tile(g, 400)]))
    self.assertIn('too many to search', self.refusal(episodes))
    self.assertIn('Pass the result', self.refusal('file.npz'))

  def test_the_sample_file(self):
    hindsight = self.found(relabel.load(str(_TESTDATA / 'tabletop.npz')))
    self.assertIn('ConcatLayout(goal_size=2)', repr(hindsight))
    self.assertIn('between 0.0986', repr(hindsight))
    self.assertEqual(hindsight.reward.tolerance, 0.1)

  def test_fetch_by_its_flags(self):
    hindsight = self.found(self.public('fetch/*.npz'))
    self.assertEqual(hindsight.reward.tolerance, 0.05)
    self.assertFalse(hindsight.terminate)

  def test_earl(self):
    text = self.refusal(self.public('earl/*tabletop*forward*'))
    self.assertEqual(re.findall(r'--goal_size=(\d)', text), ['4', '5', '6'])


if __name__ == '__main__':
  absltest.main()
