"""Trains real agents as the manual says to change TF-Agents' scripts."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.agents.behavioral_cloning import behavioral_cloning_agent
from tf_agents.agents.ddpg import (
  actor_rnn_network,
  critic_rnn_network,
  ddpg_agent,
)
from tf_agents.agents.sac import sac_agent
from tf_agents.drivers import py_driver
from tf_agents.networks import actor_distribution_rnn_network, sequential
from tf_agents.policies import random_py_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step
from tf_agents.utils import common

import relabel
from relabel.testing import buffers, data

ENV = relabel.envs.Tabletop()
STEP_SPEC = tensor_spec.from_spec(ENV.time_step_spec())
ACTION_SPEC = tensor_spec.from_spec(ENV.action_spec())
BATCH, LENGTH, GAMMA = 16, 4, 0.9


def collect(strategy):
  """Returns a buffer of random episodes on the table, and their copies."""
  env = relabel.envs.Tabletop(max_steps=8, seed=0)
  policy = random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec(), seed=0
  )
  buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
    tensor_spec.from_spec(policy.trajectory_spec), 1, 2000
  )
  hindsight = relabel.Hindsight(
    relabel.ConcatLayout(2), relabel.SparseReward(0.1), strategy
  )
  observer = relabel.RelabelObserver(buffer, hindsight, seed=0)
  py_driver.PyDriver(env, policy, [observer], max_episodes=8).run(env.reset())
  return buffer


def recurrent_agent(name, td_errors_loss_fn):
  small = {'lstm_size': (4,), 'output_fc_layer_params': (4,)}
  specs = STEP_SPEC.observation, ACTION_SPEC
  critic = critic_rnn_network.CriticRnnNetwork(
    specs, observation_fc_layer_params=(4,), joint_fc_layer_params=(4,), **small
  )
  options = {
    'actor_optimizer': tf.keras.optimizers.SGD(),
    'critic_optimizer': tf.keras.optimizers.SGD(),
    'td_errors_loss_fn': td_errors_loss_fn,
    'gamma': GAMMA,
  }
  if name == 'sac':
    make = sac_agent.SacAgent
    network = actor_distribution_rnn_network.ActorDistributionRnnNetwork
    options['alpha_optimizer'] = tf.keras.optimizers.SGD()
  else:
    make, network = ddpg_agent.DdpgAgent, actor_rnn_network.ActorRnnNetwork
  actor = network(*specs, input_fc_layer_params=(4,), **small)
  return make(
    STEP_SPEC,
    ACTION_SPEC,
    actor_network=actor,
    critic_network=critic,
    **options,
  )


class RecurrentTest(parameterized.TestCase):
  def test_the_filter_of_boundaries_drops_every_future_copy(self):
    buffer = collect(relabel.Future(4))
    dataset = relabel.as_dataset(buffer, 200, LENGTH + 1, gamma=GAMMA, seed=0)
    dataset = dataset.take(1).unbatch()
    kept = dataset.filter(lambda x, _: tf.reduce_all(~x.is_boundary()[:-1]))
    rewards = [
      [float(window.reward[0]) for window, _ in windows]
      for windows in (dataset, kept)
    ]
    self.assertEqual([set(found) for found in rewards], [{0, 1}, {0}])

  @parameterized.parameters('sac', 'ddpg')
  def test_trains_on_masked_windows(self, name):
    mask = tf.Variable(tf.ones([BATCH, LENGTH]), trainable=False)
    agent = recurrent_agent(name, lambda a, b: mask * tf.square(a - b))
    buffer = collect(relabel.Visited(4))
    dataset = relabel.as_dataset(buffer, BATCH, LENGTH + 1, gamma=GAMMA, seed=0)
    windows, info = next(iter(dataset.prefetch(5)))
    self.assertTrue(np.any(windows.reward[:, :-1] * info.mask))
    self.assertEqual(set(np.unique(info.mask)), {0, 1})
    start = [variable.numpy() for variable in agent.variables]

    def trained(rewards):
      for variable, value in zip(agent.variables, start, strict=True):
        variable.assign(value)
      mask.assign(info.mask)
      tf.random.set_seed(0)
      agent.train(windows.replace(reward=rewards))
      return np.concatenate([np.ravel(x) for x in agent.trainable_variables])

    padding, right = windows.is_boundary(), trained(windows.reward)
    np.testing.assert_allclose(
      trained(tf.where(padding, 9.0, windows.reward)), right, atol=1e-6
    )
    changed = trained(tf.where(padding, windows.reward, 9.0))
    self.assertGreater(np.abs(changed - right).max(), 1e-3)


class CloningTest(parameterized.TestCase):
  @parameterized.parameters(None, 1)
  def test_clones_the_steps_and_no_boundary_frame(self, num_steps):
    # State 1 ends most episodes, where its stored action is meaningless.
    episodes = data.lines([0, 1], [0, 1], [0, 1], [1, 2], goal=-1)
    action = np.int32([0, 0, 0, 0, 0, 0, 1, 1])
    episodes = episodes.replace(action=action)
    buffer = buffers.uniform(episodes.frames)
    relabel.add_episodes(buffer, episodes)
    agent = behavioral_cloning_agent.BehavioralCloningAgent(
      time_step.time_step_spec(buffer.data_spec.observation),
      tensor_spec.BoundedTensorSpec((), tf.int32, 0, 1),
      sequential.Sequential(
        [tf.keras.layers.Dense(2, kernel_initializer='zeros')]
      ),
      tf.keras.optimizers.SGD(1.0),
      num_outer_dims=2 if num_steps else 1,
    )
    train = common.function(agent.train)
    for steps, _ in relabel.as_dataset(buffer, 64, num_steps, seed=0).take(100):
      train(steps)
    states = time_step.restart(episodes.frames.observation[:2], batch_size=2)
    self.assertEqual(
      agent.policy.action(states).action.numpy().tolist(), [0, 1]
    )


if __name__ == '__main__':
  absltest.main()
