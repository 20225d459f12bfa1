"""Tests of `Chain`, `Rescore`, `TimeLimits` and the summary."""

import numpy as np
from absl.testing import absltest

import relabel
from relabel.testing import data, reference
from relabel.transforms import runner


def without_boundary(episode):
  frames = data.cut(episode.frames, slice(-1))
  return relabel.Episodes.from_trajectory(frames)


class ChainTest(absltest.TestCase):
  def test_equals_one_after_the_other(self):
    episodes = data.lines(range(9), range(10, 15), discount=0)
    first = relabel.TimeLimits(8)
    second = relabel.Hindsight(data.LINE, data.MATCH, relabel.SameEpisode(2))
    chained = relabel.apply(relabel.Chain(first, second), episodes, seed=3)
    stepwise = relabel.apply(second, relabel.apply(first, episodes), seed=3)
    reference.assert_same(reference.unpack(chained), reference.unpack(stepwise))

  def test_takes_a_list(self):
    stages = [relabel.TimeLimits(8), relabel.TimeLimits(4)]
    episodes = data.lines(range(9), range(10, 15), discount=0)
    got = relabel.apply(relabel.Chain(transforms=stages), episodes)
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [1, 1])

  def test_copies_of_copies_have_own_ids_and_name_their_original(self):
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Visited(2))
    episodes = data.lines(range(9), range(10, 15))
    result = relabel.apply(relabel.Chain(hindsight, hindsight), episodes)
    self.assertLen(set(result.facts['id']), len(result))
    self.assertEqual(set(result.facts['source_id']), {0, 1})

  def test_users_transform_keeps_state(self):
    def every_other(episodes, run):
      seen = run.state.get('seen', 0)
      run.state['seen'] = np.array(seen + len(episodes))
      yield episodes[seen % 2 :: 2]

    episodes = data.lines([0, 1], [2, 3], [4, 5])
    result = relabel.apply(relabel.Chain(every_other), list(episodes))
    self.assertEqual(result.observation[:, 0].tolist(), [0, 1, 4, 5])

  def test_empty_result_keeps_its_fields(self):
    hindsight = relabel.Hindsight(
      data.LINE, data.MATCH, relabel.Preset([99]), keep_original=False
    )
    chain = relabel.Chain(
      hindsight,
      relabel.TimeLimits(1),
      relabel.Rescore(data.MATCH, layout=data.LINE),
    )
    result = relabel.apply(chain, data.line([0, 1]))
    self.assertEqual(result.observation.shape, (0, 2))
    self.assertIn('true_reward', result.extras)

  def test_summary(self):
    job = runner.Runner(
      relabel.Hindsight(
        data.LINE, data.MATCH, relabel.Final(), only_failed=True
      )
    )
    list(job.feed(data.line([0, 1], goal=1, discount=0)))
    list(job.feed(without_boundary(data.line([0, 1, 2, 3]))))
    self.assertEqual(
      str(job.summary()),
      'In:  2 episodes, 5 frames, 50.0% end in success\n'
      'Out: 3 episodes, 8 frames, 66.7% end in success (copies: 1)\n'
      'Fragments: episodes with no boundary frame, ended a frame early: 1',
    )


class RescoreTest(absltest.TestCase):
  def test_changes_rewards_alone_and_keeps_the_first(self):
    episodes = data.line([0, 1, 3], goal=3, discount=0)
    rescore = relabel.Rescore(relabel.DistanceReward(), layout=data.LINE)
    result = relabel.apply(relabel.Chain(rescore, rescore), episodes)
    self.assertEqual(result.reward.tolist(), [-2, 0, 0])
    self.assertEqual(result.extras['true_reward'].tolist(), [-1, 0, 0])
    self.assertEqual(result.discount.tolist(), [1, 0, 1])

  def test_filler_is_not_judged(self):
    episodes = without_boundary(data.line([0, 1, 3], goal=3, discount=0))
    rescore = relabel.Rescore(relabel.DistanceReward(), layout=data.LINE)
    self.assertEqual(
      relabel.apply(rescore, episodes).reward.tolist(), [-2, 0, 0]
    )

  def test_goals_need_a_layout(self):
    with self.assertRaisesRegex(relabel.InputError, 'layout='):
      relabel.apply(relabel.Rescore(data.MATCH), data.line([0, 1]))


class TimeLimitsTest(absltest.TestCase):
  def test_only_at_the_limit_and_without_success(self):
    episodes = data.lines([0, 1], [0, 1, 2], [0, 1, 9], goal=9, discount=0)
    for limits, last in [
      (relabel.TimeLimits(2), [0, 1, 1]),
      (relabel.TimeLimits(2, data.MATCH, layout=data.LINE), [0, 1, 0]),
    ]:
      result = relabel.apply(limits, episodes)
      self.assertEqual(result.discount[result.boundaries - 1].tolist(), last)

  def test_headless_episodes_are_counted(self):
    frames = data.cut(data.line([0, 1, 2, 3], discount=0).frames, slice(1, 4))
    job = runner.Runner(relabel.TimeLimits(2))
    (result,) = job.feed(relabel.Episodes.from_trajectory(frames))
    self.assertEqual(result.discount.tolist(), [1, 0, 1])
    self.assertEqual(job.summary().fragments, {'no_head': 1, 'unjudged': 1})
    self.assertIn('read as time limits: 0', str(job.summary()))

  def test_never_bootstraps_from_filler(self):
    episodes = without_boundary(data.line([0, 1, 2], discount=0))
    result = relabel.apply(relabel.TimeLimits(2), episodes)
    reference.assert_same(
      reference.unpack(result), reference.unpack(data.line([0, 1]))
    )


if __name__ == '__main__':
  absltest.main()
