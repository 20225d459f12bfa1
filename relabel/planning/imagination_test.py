"""Tests imagined episodes against the model, the rules and a real buffer."""

import numpy as np
from absl.testing import absltest

import relabel
from relabel import planning
from relabel.testing import buffers, data, linear

# isort: split
import tensorflow as tf
from tf_agents.policies import random_tf_policy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step

_SOURCE = linear.episodes(seed=5)
_REWARD = relabel.SparseReward(0.5)
_SPECS = (
  time_step.time_step_spec(tensor_spec.TensorSpec((4,))),
  tensor_spec.BoundedTensorSpec((2,), np.float32, -1, 1),
)


def _imagine(source=_SOURCE, count=60, **options):
  return planning.imagine(
    linear.model(), source, count, **{'seed': 0, **options}
  )


def _sequences(episodes, name):
  column = getattr(episodes, name)
  return column.reshape(len(episodes), -1, *column.shape[1:])


class ImagineTest(absltest.TestCase):
  def test_they_are_the_models_rollouts_from_stored_states(self):
    source = linear.episodes({4: 0.1, -1: 0.3})
    source = source.replace(
      discount=source.discount * np.float32(0.9),
      facts={**source.facts, 'colour': np.arange(len(source)) % 5},
    )
    imagined = _imagine(source, horizon=3)
    observation = _sequences(imagined, 'observation')
    windows = planning.Windows(source)
    rows = [
      (windows.observation == x).all(1).argmax() for x in observation[:, 0]
    ]
    starts = windows[rows]
    np.testing.assert_array_equal(starts.observation, observation[:, 0])
    predicted, _ = linear.model().predict(
      starts, _sequences(imagined, 'action')[:, :3]
    )
    np.testing.assert_allclose(observation[:, 1:], predicted, atol=1e-5)
    np.testing.assert_allclose(
      _sequences(imagined, 'discount') - [0.9, 0.9, 0.9, 1], 0, atol=1e-6
    )
    facts = imagined.facts
    np.testing.assert_array_equal(facts['source_id'], facts['id'])
    self.assertTrue(facts['imagined'].all())
    self.assertLen(set(facts['id']) - set(source.facts['id']), 60)
    np.testing.assert_array_equal(facts['headless'], starts.time > 0)
    for name in ('task', 'colour'):
      np.testing.assert_array_equal(
        facts[name], source.facts[name][starts.episode]
      )

  def test_a_function_as_the_model(self):
    imagined = planning.imagine(lambda x, a: x + a[:, :1], _SOURCE, 9, seed=0)
    moves = np.diff(_sequences(imagined, 'observation'), axis=1)
    actions = _sequences(imagined, 'action')[:, :5, :1]
    np.testing.assert_allclose(moves - actions, 0, atol=1e-5)

  def test_a_stored_termination_is_not_inherited(self):
    source = linear.episodes(steps=1)
    source = source.replace(discount=np.tile(np.float32([0, 1]), len(source)))
    self.assertTrue((_imagine(source).discount == 1).all())

  def test_seeds_and_noise(self):
    plain, again, noisy = (
      _sequences(_imagine(horizon=1, noise=noise), 'observation')
      for noise in (False, False, True)
    )
    np.testing.assert_array_equal(plain, again)
    np.testing.assert_array_equal(noisy[:, 0], plain[:, 0])
    np.testing.assert_array_equal(noisy[..., 2:], plain[..., 2:])
    self.assertBetween((noisy - plain)[:, 1, :2].std(), 1e-3, 0.05)

  def test_terminate_cuts_at_the_first_success(self):
    whole = _imagine(reward=_REWARD)
    cut = _imagine(reward=_REWARD, terminate=True)
    self.assertBetween(cut.reward.sum(), 1, len(cut) - 1)
    for long, short in zip(whole, cut, strict=True):
      after = long.observation[1:]
      success = np.linalg.norm(after[:, :2] - after[:, 2:], axis=1) <= 0.5
      self.assertEqual(long.reward.tolist(), [*success, 0])
      steps = success.argmax() + 1 if success.any() else 5
      np.testing.assert_array_equal(
        short.observation, long.observation[: steps + 1]
      )
      self.assertEqual(short.reward.tolist(), [*success[:steps], 0])
      self.assertEqual(short.discount.tolist(), [*~success[:steps], 1])

  def test_hindsight_takes_them_into_a_buffer(self):
    def relabeled(episodes, **options):
      hindsight = relabel.Hindsight(
        linear.LAYOUT, _REWARD, relabel.Final(), **options
      )
      with data.caught() as warnings:
        result = relabel.apply(hindsight, episodes)
      return result, ' '.join(warnings)

    result, warnings = relabeled(_imagine(reward=_REWARD, terminate=True))
    self.assertEmpty(warnings)
    self.assertTrue(len(result) == 120 and result.facts['imagined'].all())
    buffer = buffers.uniform(_SOURCE.frames, length=999)
    relabel.add_episodes(buffer, result)
    np.testing.assert_equal(relabel.read_episodes(buffer).frames, result.frames)
    self.assertEmpty(relabeled(_imagine(), keep_original=False)[1])
    for unended in (_imagine(), _imagine(reward=_REWARD)):
      with self.assertRaisesRegex(relabel.InputError, 'imagined original'):
        relabeled(unended)
    self.assertEmpty(relabeled(_imagine(reward=_REWARD), terminate=False)[1])

  def test_policies_choose_the_actions(self):
    distance = relabel.DistanceReward()
    random = _imagine(
      policy=random_tf_policy.RandomTFPolicy(
        *_SPECS, emit_log_probability=True
      ),
      reward=distance,
    )
    np.testing.assert_allclose(
      random.policy_info.log_probability, np.log(1 / 4), 1e-5
    )
    for override in (None, lambda *_: None):
      policy = planning.CrossEntropyMethod(
        linear.model(), *_SPECS, override=override, seed=0
      )
      planned = _imagine(policy=policy, reward=distance)
      self.assertLess(-planned.reward.sum(), -0.75 * random.reward.sum())

  def test_a_planner_goes_on_from_the_time_of_each_start(self):
    def turn(_, time):
      return tf.where(time[:, None] < 10, [9.0, 9.0], [-9.0, -9.0])

    policy = planning.RandomShooting(
      lambda x, a: x + tf.pad(a, [[0, 0], [0, 2]]),
      *_SPECS,
      layout=linear.LAYOUT,
      goal=turn,
      horizon=1,
      seed=0,
    )
    imagined = _imagine(count=1100, horizon=2, policy=policy)
    windows = planning.Windows(_SOURCE)
    times = dict(zip(windows.observation[:, 0], windows.time, strict=True))
    time = [times[x] + np.arange(2) for x in imagined.observation[::3, 0]]
    forward = _sequences(imagined, 'action')[:, :2, 0] > 0
    np.testing.assert_array_equal(forward, np.less(time, 10))
    self.assertLen(set(imagined.facts['id']), 1100)

  def test_bad_input(self):
    with self.assertRaisesRegex(relabel.InputError, 'needs a reward'):
      _imagine(terminate=True)
    with self.assertRaisesRegex(relabel.InputError, 'are imagined'):
      _imagine(_imagine())
    with self.assertRaisesRegex(relabel.InputError, 'fitted Dynamics'):
      planning.imagine('model', _SOURCE, 1)


if __name__ == '__main__':
  absltest.main()
