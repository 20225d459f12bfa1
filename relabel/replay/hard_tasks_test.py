"""Tests of first priorities, demonstrations, and desired and scored goals."""

import collections

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from scipy import stats

import relabel
from relabel.episodes import nest
from relabel.testing import data

_SPEC = nest.map(
  lambda x: tf.TensorSpec(x.shape[1:], x.dtype),
  data.line([0, 1]).to_trajectory(),
)


def _hindsight(strategy, **options):
  return relabel.Hindsight(
    data.LINE, data.MATCH, strategy, terminate=False, **options
  )


def _buffer(strategy=None, size=100, **options):
  options = {'relabel_probability': 1, 'seed': 0, **options}
  hindsight = strategy and _hindsight(strategy)
  return relabel.HindsightReplayBuffer(
    _SPEC, 1, size, hindsight=hindsight, **options
  )


def _columns(buffer, count=20_000):
  """Returns the states and the goals of a batch."""
  return buffer.sample(count)[0].observation[:, 0].T


def _near_three_ahead(observation, goal):
  return -np.abs(goal[:, 0] - observation[:, 0] - 3)


class HardTasksTest(parameterized.TestCase):
  def assert_distribution(self, values, weights):
    counts = collections.Counter(values.tolist())
    self.assertCountEqual(counts, weights)
    expected = np.array([weights[value] for value in counts], float)
    expected *= len(values) / expected.sum()
    self.assertGreater(
      stats.chisquare(list(counts.values()), expected)[1], 1e-3
    )

  def test_movement(self):
    episodes = data.lines([0, 0, 5, 5.01, 5], [7, 7], [1, 2, 1])
    self.assertEqual(
      relabel.Movement(data.LINE, floor=0)(episodes).tolist(),
      [1, 1, 0, 0, 0, 0, 0, 1, 1, 0],
    )

  def test_first_priorities_follow_the_ring(self):
    buffer = _buffer(size=8, priority_fn=lambda e: e.observation[:, 0] % 10 + 1)
    with data.caught():  # More than fits.
      buffer.add_episodes(
        data.lines([50, 51], [0, 1, 2], [13, 14, 15], [26, 27, 28])
      )
    self.assert_distribution(_columns(buffer)[0], {13: 4, 14: 5, 26: 7, 27: 8})

  @parameterized.parameters(lambda e: [1], lambda e: -e.discount)
  def test_bad_priorities_store_nothing(self, fn):
    buffer = _buffer(priority_fn=fn)
    with self.assertRaisesRegex(relabel.InputError, 'priority_fn'):
      buffer.add_episodes(data.line([0, 1]))
    self.assertEqual(buffer.num_frames(), 0)

  def test_any_desired_is_uniform_over_stored_episodes(self):
    buffer = _buffer(relabel.AnyDesired(), 14)
    for goal, size in ((50, 3), (51, 2), (52, 9)):
      buffer.add_episodes(data.line(range(size), goal))
    self.assert_distribution(_columns(buffer)[1], {50: 1, 51: 1, 52: 1})
    buffer.add_episodes(data.line(range(3), 53))
    self.assert_distribution(_columns(buffer)[1], {51: 1, 52: 1, 53: 1})

  def test_any_desired_in_stored_copies(self):
    lines = [data.line(range(size), 50 + size) for size in (2, 9, 4)]
    hindsight = _hindsight(relabel.AnyDesired(900), keep_original=False)
    episodes = relabel.Episodes.concatenate(lines).renumbered()
    copies = relabel.apply(hindsight, episodes, seed=0)
    goals = copies.observation[copies.starts, 1].reshape(3, -1)
    self.assertEqual(set(goals[0]), {52})
    self.assert_distribution(goals[2], {52: 1, 59: 1, 54: 1})

  def test_demonstrations(self):
    buffer = _buffer(relabel.Final(), 6, priority_exponent=1)
    buffer.add_demonstrations(data.line([-3, -2]))
    buffer.add_demonstrations(data.line([-9, -8]), share=0.125)
    self.assertEqual(set(_columns(buffer)[0]), {-3, -9})
    for start in range(0, 50, 10):
      buffer.add_episodes(data.line(range(start, start + 3)))
    path = tf.train.Checkpoint(b=buffer).save(
      self.create_tempdir().full_path + '/c'
    )
    restored = _buffer(relabel.Final(), 6, priority_exponent=1, seed=1)
    tf.train.Checkpoint(b=restored).restore(path)
    for _ in range(10):
      windows, info = batch = buffer.sample(64)
      np.testing.assert_equal(restored.sample(64), batch)
      shown, (state, goal) = info.ids < 0, windows.observation[:, 0].T
      self.assertEqual(shown.sum(), 8)
      np.testing.assert_equal(shown, state < 0)
      np.testing.assert_equal(goal[shown], state[shown] + 1)
      self.assertEqual(set(info.probabilities[shown]), {0.125 / 2})
    buffer.update_priorities(info.ids, np.ones(64))
    windows, _ = next(iter(buffer.as_dataset(8, 2)))
    self.assertEqual(np.sum(windows.observation[:, 0, 0] < 0), 1)

  @parameterized.parameters((0.25, 1), (0.1, 3), (0.9, 2))
  def test_small_batches_keep_the_share(self, share, size):
    buffer = _buffer()
    buffer.add_demonstrations(data.line([0, 1]), share)
    buffer.add_episodes(data.line([0, 1]))
    ids = np.concatenate([buffer.sample(size)[1].ids for _ in range(200)])
    self.assert_distribution(ids < 0, {True: share, False: 1 - share})

  def test_scored_takes_the_best(self):
    strategy = relabel.Scored(_near_three_ahead, 200)
    buffer, line = _buffer(strategy), data.line(range(8))
    buffer.add_episodes(line)
    state, goal = _columns(buffer, 100)
    np.testing.assert_equal(goal, np.minimum(state + 3, 7))
    copy = relabel.apply(_hindsight(strategy), line, seed=0)[1]
    self.assertEqual(set(copy.observation[:, 1]), {3})
    buffer.add_demonstrations(data.line([20, 21]))
    goals = buffer.choose_goals(strategy, np.float32([[2, 0], [17, 0]]))
    self.assertEqual(goals.tolist(), [[5], [21]])

  def test_scored_by_softmax(self):
    def score(observation, goal):
      return np.where(goal[:, 0] < 3, 2 * np.log(goal[:, 0]), -np.inf)

    buffer = _buffer(relabel.Scored(score, 300, temperature=2))
    buffer.add_episodes(data.line(range(4)))
    self.assert_distribution(_columns(buffer, 2000)[1], {1: 1, 2: 2})

  def test_bad_scores(self):
    buffer = _buffer(
      relabel.Scored(lambda observation, goal: goal[:, 0] * np.nan)
    )
    buffer.add_episodes(data.line(range(4)))
    with self.assertRaisesRegex(relabel.InputError, 'NaN'):
      buffer.sample(2)
    with self.assertRaisesRegex(relabel.InputError, 'Pass a batch'):
      buffer.choose_goals(relabel.Scored(_near_three_ahead), np.zeros(2))


if __name__ == '__main__':
  absltest.main()
