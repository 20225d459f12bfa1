"""With nothing set, `Hindsight` gives right data or refuses."""

import re

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import assembly
from relabel.testing import data, walks

_LAYOUT = relabel.ConcatLayout(2)
_REWARD = relabel.SparseReward(0.1, success_reward=0, failure_reward=-1)


def _hindsight(layout=_LAYOUT, reward=_REWARD, **options):
  return relabel.Hindsight(layout, reward, relabel.Final(), **options)


def _terminated(episodes):
  return int((episodes.discount == 0).sum())


class DefaultsTest(parameterized.TestCase):
  def silent(self, transform, episodes):
    with data.caught() as warned:
      result = relabel.apply(transform, episodes, seed=0)
    self.assertEmpty(warned)
    return result

  def error(self, transform, episodes):
    with self.assertRaises(relabel.InputError) as raised:
      relabel.apply(transform, episodes)
    return str(raised.exception)

  def test_unset_terminate_follows_the_episodes(self):
    going_on, stopping = walks.make(), walks.make(stops=True)
    self.assertEqual(_terminated(self.silent(_hindsight(), going_on)), 0)
    copies = self.silent(_hindsight(keep_original=False), stopping)
    self.assertEqual(_terminated(copies), len(stopping))

  def test_terminate_cannot_change_once_copies_are_cut(self):
    episodes = list(walks.make(won=[3]))
    self.assertIn('terminate=False', self.error(_hindsight(), episodes))
    result = self.silent(_hindsight(terminate=False), episodes)
    self.assertEqual(_terminated(result), 0)

  def test_a_goal_that_must_be_held(self):
    episodes = walks.make()
    reward = episodes.reward.reshape(12, 21)[:, :-1]
    twice = (reward[:, 1:] == 0) & (reward[:, :-1] == 0)
    steps = np.where(twice.any(axis=1), twice.argmax(axis=1) + 2, 20)
    episodes = assembly.truncate(episodes, steps)
    episodes.discount[episodes.boundaries[twice.any(axis=1)] - 1] = 0
    with data.caught() as warned:
      relabel.apply(_hindsight(), episodes)
    self.assertIn('hold the goal', warned[0])

    def held(steps):
      paid, near = _REWARD(steps)
      before = steps.observation(0)
      gap = np.linalg.norm(before[:, :2] - before[:, -2:], axis=1)
      return paid, near & (gap <= 0.1)

    self.silent(_hindsight(reward=held, terminate=True), episodes)

  def test_a_crash_at_the_goal_of_a_task_that_goes_on(self):
    reward = relabel.SparseReward(0.1, success_reward=0, failure_reward=-1)
    reward.terminates = False
    episodes = walks.make(last_discount=0)[:2]
    self.assertEqual(
      _terminated(self.silent(_hindsight(reward=reward), episodes)), 4
    )

  def test_a_wrong_terminate(self):
    text = self.error(_hindsight(terminate=True), walks.make())
    self.assertIn('terminate=False', text)

  def test_an_error_comes_again_and_warn_is_the_way_out(self):
    hindsight = _hindsight(reward=relabel.SparseReward(0.1))
    for _ in range(40):
      self.assertIn("audit='warn'", self.error(hindsight, walks.make()))
    for mode, count in (('warn', 1), ('off', 0)):
      hindsight = _hindsight(reward=relabel.SparseReward(0.1), audit=mode)
      with data.caught() as warned:
        self.assertLen(relabel.apply(hindsight, list(walks.make())), 24)
      self.assertLen(warned, count)
    with self.assertRaisesRegex(relabel.InputError, "'error', 'warn' or 'off'"):
      _hindsight(audit=False)

  def test_a_doubt_does_not_hide_a_later_fault(self):
    limited = walks.make(won=[], last_discount=0)
    scaled = walks.make(pay=lambda reward, **_: 9 * reward + 8)
    with data.caught() as warned:
      text = self.error(_hindsight(terminate=False), [limited, scaled])
    self.assertIn('time limit', warned[0])
    self.assertIn('9 times yours', text)

  def test_a_wrong_tolerance_gets_the_right_one(self):
    episodes = walks.make()
    reward = relabel.SparseReward(0.4, success_reward=0, failure_reward=-1)
    text = self.error(_hindsight(reward=reward), episodes)
    code = re.search(r'episodes fit (.*\))\. \(', text)[1]
    self.silent(eval(f'_hindsight({code})'), episodes)

  @parameterized.product(keep_other_rewards=[False, True], cost=[0, 0.3])
  def test_a_bonus_for_progress(self, cost, **options):
    episodes = walks.make(
      pay=lambda reward, apart, effort: reward - np.diff(apart) - cost * effort
    )
    text = self.error(_hindsight(**options), episodes)
    self.assertIn('depends on the distance to the goal', text)
    self.assertIn('Rescore(reward, layout=layout)', text)
    rescore = relabel.Rescore(_REWARD, layout=_LAYOUT)
    got = self.silent(relabel.Chain(rescore, _hindsight(**options)), episodes)
    want = self.silent(_hindsight(), walks.make())
    np.testing.assert_array_equal(got.reward, want.reward)

  def test_an_action_cost(self):
    episodes = walks.make(pay=lambda reward, effort, **_: reward - effort)
    self.assertIn('keep_other_rewards', self.error(_hindsight(), episodes))
    copies = self.silent(_hindsight(keep_other_rewards=True), episodes)[1::2]
    last = copies.boundaries - 1
    effort = np.square(copies.action[last]).sum(axis=1)
    np.testing.assert_allclose(copies.reward[last], -effort, atol=1e-6)

  @parameterized.parameters(lambda x: x, list)
  def test_an_offset_to_the_goal(self, arrive):
    episodes = walks.make(lambda a, g, s: np.hstack([a, g - a, g]))
    with data.caught():
      text = self.error(_hindsight(terminate=False), arrive(episodes))
    layout = eval(re.search(r'layout=(.*\))\. \(', text)[1])
    seen = self.silent(_hindsight(layout), episodes).observation
    np.testing.assert_allclose(seen[:, 2:4], seen[:, 4:] - seen[:, :2], 0, 1e-6)

  def test_a_distance_to_the_goal(self):
    episodes = walks.make(
      lambda a, g, s: np.hstack([a, np.linalg.norm(g - a, axis=1)[:, None], g])
    )
    self.assertRegex(
      self.error(_hindsight(), episodes), r'observation\[2\].*extending'
    )

  def test_an_offset_in_place_of_the_goal(self):
    episodes = walks.make(lambda a, g, s: np.hstack([a, g - a]), won=[])
    self.assertIn('offset to the goal', self.error(_hindsight(), episodes))


if __name__ == '__main__':
  absltest.main()
