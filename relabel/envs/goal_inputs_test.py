"""Tests of `GoalInputs` with the stock networks."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest
from tf_agents.agents.ddpg import actor_network, critic_network
from tf_agents.networks import sequential
from tf_agents.specs import tensor_spec

import relabel
from relabel import envs

_SPEC = {
  'achieved_goal': tf.TensorSpec([1]),
  'desired_goal': tf.TensorSpec([1]),
  'flag': tf.TensorSpec([], tf.int32),
}
_SAMPLE = {
  'achieved_goal': np.float32([[10], [14]]),
  'desired_goal': np.float32([[14], [10]]),
  'flag': np.int32([3, 3]),
}
_ACTION = tensor_spec.BoundedTensorSpec([2], tf.float32, -1, 1)


def _identity(inputs):
  layer = tf.keras.layers.Activation('linear')
  return inputs.wrap(sequential.Sequential([layer], inputs.spec))


class GoalInputsTest(absltest.TestCase):
  def test_scales_and_caps(self):
    network = _identity(envs.GoalInputs(_SPEC, _SAMPLE))
    seen, _ = network({**_SAMPLE, 'flag': np.int32([3, 4])})
    np.testing.assert_array_equal(seen, [[-1, 1, 0], [1, -1, 5]])

  def test_a_fixed_goal_is_scaled_for_hindsight_goals(self):
    sample = {**_SAMPLE, 'desired_goal': np.float32([[12], [12]])}
    inputs = envs.GoalInputs(_SPEC, sample, layout=relabel.DictLayout())
    seen, _ = _identity(inputs)(_SAMPLE)
    np.testing.assert_allclose(seen[:, 1], [2**0.5, -(2**0.5)], rtol=1e-6)

  def test_a_checkpoint_holds_the_scaling(self):
    saved = _identity(envs.GoalInputs(_SPEC, _SAMPLE))
    other = _identity(
      envs.GoalInputs(_SPEC, {k: 2 * v for k, v in _SAMPLE.items()})
    )
    path = self.create_tempdir().full_path + '/checkpoint'
    tf.train.Checkpoint(other).read(tf.train.Checkpoint(saved).write(path))
    np.testing.assert_array_equal(other(_SAMPLE)[0], saved(_SAMPLE)[0])

  def test_stock_networks_and_their_copies(self):
    inputs = envs.GoalInputs(_SPEC, _SAMPLE)
    actor = inputs.wrap(actor_network.ActorNetwork(inputs.spec, _ACTION))
    critic = inputs.wrap(critic_network.CriticNetwork((inputs.spec, _ACTION)))
    target = critic.copy(name='target')
    action, _ = actor(_SAMPLE)
    for network in (critic, target):
      self.assertEqual(network((_SAMPLE, action))[0].shape, [2])
    self.assertLen(target.variables, len(critic.variables))
    self.assertNoCommonElements(
      map(id, critic.variables), map(id, target.variables)
    )

  def test_excluded_field_is_not_seen(self):
    inputs = envs.GoalInputs(_SPEC, _SAMPLE, exclude=['flag'])
    seen, _ = _identity(inputs).copy()({**_SAMPLE, 'flag': np.int32([3, 4])})
    np.testing.assert_array_equal(seen, [[-1, 1], [1, -1]])

  def test_running_scaling_is_shared_and_checkpointed(self):
    inputs, fresh = (envs.GoalInputs(_SPEC, running=True) for _ in range(2))
    network, restored = _identity(inputs), _identity(fresh)
    target = network.copy()
    np.testing.assert_array_equal(network(_SAMPLE)[0][0], [5, 5, 3])
    tf.function(inputs.update)({k: v[None, :1] for k, v in _SAMPLE.items()})
    path = self.create_tempdir().full_path + '/checkpoint'
    tf.train.Checkpoint(restored).read(tf.train.Checkpoint(network).write(path))
    for each in (inputs, fresh):
      each.update({**_SAMPLE, 'desired_goal': np.float32([[np.nan], [10]])})
    for each in (network, target, restored):
      np.testing.assert_array_equal(each(_SAMPLE)[0], [[-1, 1, 0], [1, -1, 0]])

  def test_difference(self):
    stacked = relabel.StackedLayout(relabel.ConcatLayout(2, desired_start=2))
    frames = np.arange(10, dtype='f4').reshape(1, 2, 5) ** 2
    for spec, layout, observation, gap in (
      (_SPEC, relabel.DictLayout(), _SAMPLE, [[4], [-4]]),
      (tf.TensorSpec([2, 5]), stacked, frames, [[49 - 25, 64 - 36]]),
    ):
      inputs = envs.GoalInputs(spec, layout=layout, difference=True)
      seen, _ = _identity(inputs)(observation)
      np.testing.assert_array_equal(seen[:, -len(gap[0]) :], gap)

  def test_errors(self):
    with self.assertRaisesRegex(relabel.InputError, 'running=True'):
      envs.GoalInputs(_SPEC).update(_SAMPLE)
    for wrong in (np.zeros((3, 3)), {**_SAMPLE, 'desired_goal': np.eye(2, 4)}):
      with self.assertRaisesRegex(relabel.InputError, 'fit observation_spec'):
        envs.GoalInputs(_SPEC, running=True).update(wrong)
    with self.assertRaisesRegex(relabel.InputError, 'or excluded'):
      envs.GoalInputs(
        _SPEC,
        layout=relabel.DictLayout(),
        exclude='achieved_goal',
        difference=True,
      )
    with self.assertRaisesRegex(relabel.InputError, 'fits observation_spec'):
      envs.GoalInputs(_SPEC, np.zeros((4, 3)))
    actor = actor_network.ActorNetwork(tf.TensorSpec([9]), _ACTION)
    with self.assertRaisesRegex(relabel.InputError, 'Build it on'):
      envs.GoalInputs(_SPEC).wrap(actor)


if __name__ == '__main__':
  absltest.main()
