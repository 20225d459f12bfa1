"""Tests of `collect` and `imitate`."""

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import envs, learned

# isort: split
import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.agents.reinforce import reinforce_agent
from tf_agents.drivers import py_driver
from tf_agents.networks import actor_distribution_network, q_network
from tf_agents.specs import tensor_spec


def _envs():
  return [envs.Homing(max_steps=steps, seed=steps) for steps in (1, 5, 3)]


def _agent(on_policy):
  env = envs.Homing()
  steps, actions = tensor_spec.from_spec(
    (env.time_step_spec(), env.action_spec())
  )
  make, network = dqn_agent.DqnAgent, q_network.QNetwork
  if on_policy:
    make = reinforce_agent.ReinforceAgent
    network = actor_distribution_network.ActorDistributionNetwork
  optimizer = tf.keras.optimizers.legacy.Adam()
  return make(steps, actions, network(steps.observation, actions), optimizer)


class LoopTest(parameterized.TestCase):
  def test_collects_what_a_driver_does(self):
    policy = envs.HomingDemonstrator()
    episodes = learned.collect(
      policy,
      _envs(),
      5,
      extras=lambda env: {'copy': env.current_time_step().observation},
    )
    self.assertEqual(episodes.lengths.tolist(), [2, 6, 4, 2, 6])
    np.testing.assert_array_equal(episodes.extras['copy'], episodes.observation)
    for index, env in enumerate(_envs()):
      frames = []
      driver = py_driver.PyDriver(env, policy, [frames.append], max_episodes=1)
      driver.run(env.reset())
      expected = relabel.Episodes.from_trajectory(frames)
      for name in ('step_type', 'observation', 'reward', 'discount'):
        np.testing.assert_array_equal(
          getattr(episodes[index], name), getattr(expected, name)
        )
      np.testing.assert_array_equal(
        episodes[index].action[:-1], expected.action[:-1]
      )

  @parameterized.parameters((False, False), (True, False), (True, True))
  def test_the_agent_gets_the_latest_fit(self, on_policy, standardize):
    agent, fits, given = _agent(on_policy), [], []
    train = agent.train

    def recording(batch):
      fields = [batch.observation, batch.reward, batch.step_type]
      tf.numpy_function(
        lambda *x: given.append([y.copy() for y in x]), fields, []
      )
      return train(batch)

    def reward(steps):
      x = steps.observation()[:, 0]
      return x + 10 * len(fits), np.zeros(len(x), bool)

    agent.train = recording
    rounds = learned.imitate(
      agent,
      _envs(),
      reward,
      fits.append,
      rounds=3,
      episodes=3,
      updates=1,
      keep=7,
      standardize=standardize,
    )
    for count, result in enumerate(rounds, 1):
      observation, rewards, kinds = given[-1]
      is_step = kinds[:, :-1] != 2
      expected = observation[:, 1:, 0][is_step] + 10.0 * count
      if standardize:
        expected = (expected - expected.mean()) / expected.std()
      np.testing.assert_allclose(rewards[:, :-1][is_step], expected, atol=1e-3)
      new = fits[-1][-3:]
      reached = np.delete(new.observation[:, 0], new.starts)
      self.assertEqual(result.steps, 9 * count)
      self.assertAlmostEqual(result.true_return, new.reward.sum() / 3)
      self.assertAlmostEqual(
        result.learned_return, (reached + 10 * count).sum() / 3, places=3
      )
    self.assertEqual([len(kept) for kept in fits], [3, 6, 7])
    self.assertEqual(fits[-1].facts['id'].tolist(), list(range(2, 9)))

  def test_bad_input(self):
    policy = envs.HomingDemonstrator()
    for wrong in ([], [envs.Homing()] * 2):
      with self.assertRaisesRegex(relabel.InputError, 'distinct'):
        learned.collect(policy, wrong, 1)
    with self.assertRaisesRegex(relabel.InputError, 'keep'):
      learned.imitate(_agent(False), _envs(), print, print, rounds=1, keep=1)


if __name__ == '__main__':
  absltest.main()
