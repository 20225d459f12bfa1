"""Tests of which goals the random strategies draw, and how often."""

import collections

import numpy as np
from absl.testing import absltest, parameterized
from scipy import stats

import relabel
from relabel.testing import data

LAYOUT = relabel.ConcatLayout(1)


def drawn(strategy, episodes, seed=0, **options):
  """Returns (first state, last state, goal) for each copy of each episode."""
  hindsight = relabel.Hindsight(
    LAYOUT,
    data.MATCH,
    strategy,
    terminate=False,
    keep_original=False,
    **options,
  )
  with data.caught():
    result = relabel.apply(hindsight, episodes, seed=seed)
  found = collections.defaultdict(list)
  for source, first, last in zip(
    result.facts['source_id'],
    result.observation[result.starts],
    result.observation[result.boundaries],
    strict=True,
  ):
    found[source].append((first[0], last[0], first[-1]))
  return list(found.values())


def many(episode, count=2000):
  return episode[np.zeros(count, int)].renumbered()


def with_unsafe(states, unsafe):
  episode = data.line(states)
  labels = np.isin(states, unsafe)
  return episode.replace(
    observation=np.insert(episode.observation, 1, labels, axis=1)
  )


class StrategiesTest(parameterized.TestCase):
  def assert_uniform(self, values, support):
    counts = collections.Counter(values)
    self.assertCountEqual(counts, support)
    self.assertGreater(stats.chisquare(list(counts.values())).pvalue, 1e-3)

  @parameterized.parameters(([],), ([2, 5],))
  def test_future(self, unsafe):
    episodes = many(with_unsafe(range(6), unsafe), 500)
    copies = np.concatenate(drawn(relabel.Future(4), episodes, unsafe_key=1))
    np.testing.assert_array_equal(copies[:, 1], copies[:, 0] + 1)
    for t in range(5):
      goals = copies[copies[:, 0] == t, 2]
      later = [s for s in range(t + 1, 6) if s not in unsafe]
      self.assertLen(goals, 2000 if later else 0)
      self.assertCountEqual(set(goals), later)
      if len(later) > 1:
        self.assert_uniform(goals, later)

  def test_visited(self):
    episodes = many(with_unsafe(range(6), [3]))
    copies = drawn(relabel.Visited(2), episodes, unsafe_key=1)
    self.assert_uniform(
      [(a[2], b[2]) for a, b in copies],
      [(1, 2), (1, 4), (1, 5), (2, 4), (2, 5), (4, 5)],
    )
    self.assertEqual(
      drawn(relabel.Visited(9), data.line(range(3))), [[(0, 1, 1), (0, 2, 2)]]
    )

  def test_same_episode(self):
    copies = drawn(relabel.SameEpisode(2), many(data.line(range(4))))
    self.assertEqual({c[:2] for pair in copies for c in pair}, {(0, 3)})
    self.assert_uniform(
      [(a[2], b[2]) for a, b in copies],
      [(a, b) for a in (1, 2, 3) for b in (1, 2, 3) if a != b],
    )

  def test_preset_skips_repeats_and_the_own_goal(self):
    # As a float64, 0.1 differs from the stored goal.
    strategy = relabel.Preset([7, 0.1, 0.0, -0.0, 7, 8], num_goals=2)
    copies = drawn(strategy, many(data.line([1, 2], goal=0.1)))
    self.assert_uniform(
      [(a[2], b[2]) for a, b in copies],
      [(a, b) for a in (0, 7, 8) for b in (0, 7, 8) if a != b],
    )

  def test_any_episode_draws_from_all_seen_so_far(self):
    episodes = data.lines(*[[-1, 2 * i, 2 * i + 1] for i in range(6)])
    last = []
    for seed in range(400):
      copies = drawn(relabel.AnyEpisode(1, capacity=3), episodes, seed)
      for i, [(_, _, goal)] in enumerate(copies):
        self.assertBetween(goal, 0, 2 * i + 1)
      last.append(goal)
    self.assert_uniform(last, range(12))

  def test_a_batch_that_is_undone_leaves_no_goal_behind(self):
    strategy = relabel.AnyEpisode(20, capacity=2)
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, strategy)
    run = relabel.Run(0)
    with data.caught():
      list(hindsight(data.line(range(3)), run))
      before = run.snapshot()
      list(hindsight(data.line(range(100, 150)), run))
      run.restore(before)
      (copies,) = hindsight(data.line(range(2)), run)
    self.assertContainsSubset(copies[1:].observation[:, 1], {1, 2})

  def test_an_undone_batch_mixes_no_parts_of_goals(self):
    def line(states):
      goal = {'small': np.float32(states)[:, None]}
      goal['large'] = goal['small'].repeat(200_000, axis=1)
      observation = {'achieved_goal': goal, 'desired_goal': goal}
      return data.line(states).replace(observation=observation)

    strategy = relabel.AnyEpisode(9, capacity=2)
    reward = relabel.SparseReward(0)
    hindsight = relabel.Hindsight(
      relabel.DictLayout(), reward, strategy, audit='warn'
    )
    run = relabel.Run(0)
    with data.caught():
      list(hindsight(line(range(3)), run))
      before = run.snapshot()
      list(hindsight(line(range(100, 110)), run))
      run.restore(before)
      for copies in hindsight(line(range(2)), run):
        goal = copies.observation['desired_goal']
        np.testing.assert_array_equal(goal['large'][:, :1], goal['small'])

  def test_draws_follow_the_seed_and_the_id(self):
    episodes = many(data.line(range(30)), 5)
    copies = drawn(relabel.Visited(), episodes)
    self.assertEqual(drawn(relabel.Visited(), episodes[::-1]), copies[::-1])
    self.assertNotEqual(drawn(relabel.Visited(), episodes, seed=1), copies)
    self.assertNotEqual(
      drawn(relabel.Visited(), episodes, seed=None),
      drawn(relabel.Visited(), episodes, seed=None),
    )

  def test_huge_numbers_of_goals(self):
    line = data.line(range(3))
    self.assertLen(drawn(relabel.Visited(10**30), line)[0], 2)
    for kind in (relabel.Future, relabel.AnyEpisode):
      for count in (10**12, 10**30):
        with self.assertRaisesRegex(relabel.InputError, 'num_goals.*limit'):
          drawn(kind(count), line)

  def test_bad_arguments(self):
    for call in (
      lambda: relabel.Future(0),
      lambda: relabel.Movement(None),
      lambda: relabel.SplitOnGoalChange(None),
      lambda: relabel.Visited(1.5),
      lambda: relabel.Preset([]),
      lambda: relabel.Preset([[1], [1, 2]]),
      lambda: relabel.Preset([[np.nan]]),
    ):
      self.assertRaises(relabel.InputError, call)


if __name__ == '__main__':
  absltest.main()
