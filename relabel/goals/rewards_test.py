"""Tests of the rewards, and of what a user's reward is given."""

import types

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import relabel
from relabel.testing import data


def goals(achieved, desired):
  return types.SimpleNamespace(achieved_goal=achieved, desired_goal=desired)


def under(goal, reward, episodes=None, **options):
  hindsight = relabel.Hindsight(
    data.LINE,
    reward,
    relabel.Preset([goal]),
    keep_original=False,
    audit='warn',
    **options,
  )
  with data.caught():
    return relabel.apply(hindsight, episodes or data.line([0, 1, 2]))


class DistanceTest(absltest.TestCase):
  def test_tolerance_is_inclusive_and_per_row(self):
    achieved = np.float32([[0.2, 9], [0.01, 9], [5, 0]])
    reward = relabel.SparseReward(0.2, [0], 5, -1)
    values, success = reward(goals(achieved, np.zeros((3, 2), np.float32)))
    self.assertEqual(values.tolist(), [5, 5, -1])
    self.assertEqual(success.tolist(), [True, True, False])

  def test_integers_do_not_wrap_or_round(self):
    for dtype, a, b in [
      (np.uint8, 1, 255),
      (np.int8, -128, 127),
      (np.int64, 2**60, 2**60 + 1),
      (bool, 0, 1),
    ]:
      pair = goals(np.full((1, 2, 2), a, dtype), np.full((1, 2, 2), b, dtype))
      self.assertEqual(relabel.DistanceReward()(pair)[0], -2 * (b - a))

  def test_images_agree_with_the_full_distance(self):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    flips = rng.random(image.shape) < np.geomspace(1e-5, 1, 40).reshape(
      -1, 1, 1, 1
    )
    pair = goals(image, image ^ flips)
    distance = -relabel.DistanceReward()(pair)[0]
    for tolerance in (0, 2, 20):
      success = relabel.SparseReward(tolerance)(pair)[1]
      self.assertEqual(success.tolist(), (distance <= tolerance).tolist())

  def test_tensors_in_a_graph(self):
    reward = relabel.DistanceReward(dims=[0, -1], tolerance=5)
    achieved = np.float32([[3, 100, 4], [6, 100, 8]])
    values, success = tf.function(lambda a: reward(goals(a, a * 0)))(achieved)
    self.assertEqual(values.numpy().tolist(), [-5, -10])
    self.assertEqual(success.numpy().tolist(), [True, False])

  def test_dense_reward_never_succeeds_without_tolerance(self):
    result = under(1, relabel.DistanceReward())
    self.assertEqual(result.reward.tolist(), [0, -1, 0])

  def test_dims_outside_the_goal(self):
    with self.assertRaisesRegex(relabel.InputError, 'has 1 entries'):
      under(1, relabel.SparseReward(0, dims=[1]))


class UsersRewardTest(absltest.TestCase):
  def test_observation_reward(self):
    for reward in (
      relabel.ObservationReward(lambda obs: float(obs[0] == obs[1])),
      relabel.ObservationReward(
        lambda obs: tf.cast(tf.norm(obs[:1] - obs[1:]) < 0.5, tf.float32)
      ),
      relabel.ObservationReward(
        lambda obs: obs[:, 0] == obs[:, 1], vectorized=True
      ),
    ):
      result = under(2, reward, data.line([0, 1, 2, 3]))
      self.assertEqual(result.reward.tolist(), [0, 1, 0])
      self.assertEqual(result.discount.tolist(), [1, 0, 1])

  def test_success_is_separate_from_the_sign(self):
    reward = relabel.ObservationReward(
      lambda obs: -3 - abs(obs[0] - obs[1]), lambda obs: obs[0] == obs[1]
    )
    self.assertEqual(under(1, reward).reward.tolist(), [-3, 0])

  def test_arguments_are_not_swapped(self):
    def reward(steps):
      gap = (steps.achieved_goal - steps.desired_goal)[:, 0]
      return gap, gap == 0

    self.assertEqual(under(3, reward, data.line([0, 1])).reward[0], -2)

  def test_steps_offer_more_than_goals(self):
    seen = {}

    def reward(steps):
      if steps.desired_goal[0] == 7:
        seen.update(
          action=steps.action,
          time=steps.time,
          extras=steps.extras(1)['x'],
          goal=steps.observation(-1)[:, 1],
          **{str(k): steps.observation(k)[:, 0] for k in (-2, 0, 1, 2)},
        )
      return np.zeros(len(steps)), np.zeros(len(steps), bool)

    episodes = data.lines([0, 1, 2, 3], [10, 11])
    under(7, reward, episodes.replace(extras={'x': np.arange(6)}))
    np.testing.assert_equal(
      seen,
      {
        'action': [0, 1, 2, 0],
        'time': [0, 1, 2, 0],
        'extras': [1, 2, 3, 5],
        'goal': [7, 7, 7, 7],
        '-2': [0, 0, 0, 10],
        '0': [0, 1, 2, 10],
        '1': [1, 2, 3, 11],
        '2': [2, 3, 3, 11],
      },
    )

  def test_a_function_of_two_goals_is_told_its_form(self):
    def reached(achieved, desired):
      return (achieved == desired).all(axis=-1)

    def mended(steps):
      return (reached(steps.achieved_goal, steps.desired_goal),) * 2

    with self.assertRaisesRegex(relabel.InputError, 'steps.achieved_goal'):
      under([2], reached)
    self.assertEqual(under([2], mended).reward.tolist(), [0, 1, 0])
    with self.assertRaisesRegex(TypeError, 'desired'):
      under([2], lambda steps: reached(steps))

  def test_bad_answers(self):
    zeros = np.zeros(2)
    for pattern, reward in {
      r'expected \(2,\).*axis=-1': relabel.ObservationReward(
        lambda obs: 0.0, vectorized=True
      ),
      'success function returned shape': lambda steps: (zeros, False),
      'returned -1.*success': relabel.ObservationReward(lambda obs: -1),
      'returned nan': relabel.ObservationReward(lambda obs: np.nan),
      'vectorized=True': relabel.ObservationReward(lambda obs: obs),
      'return statement': relabel.ObservationReward(lambda obs: None),
      'pair': lambda steps: zeros,
      'true or false': lambda steps: (zeros, zeros + 0.5),
    }.items():
      with self.assertRaisesRegex(relabel.InputError, pattern):
        under(1, reward)


class RangeTest(absltest.TestCase):
  def test_no_reward_becomes_infinite(self):
    with self.assertRaisesRegex(relabel.InputError, 'success_reward'):
      relabel.SparseReward(0, success_reward=1e39)
    huge = relabel.ObservationReward(lambda obs: 1e39, lambda obs: False)
    with self.assertRaisesRegex(relabel.InputError, "float32, which can't"):
      relabel.apply(relabel.Rescore(huge), data.line([0, 1]))


if __name__ == '__main__':
  absltest.main()
