"""Tests of DDPG's targets and exploration."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest
from tf_agents.trajectories import time_step

from relabel import envs
from relabel.training import acting, agents, ddpg, settings, tasks, trainer


def _agent():
  env = envs.Tabletop()
  how = settings.Settings(agent='ddpg', hidden=(4,), gamma=0.9)
  return agents.build(env, envs.GoalInputs(env.observation_spec()), how)


class DdpgTest(absltest.TestCase):
  def test_targets_keep_to_the_returns_that_can_be(self):
    agent, seen = _agent(), np.zeros((2, 6), 'f4')
    after = time_step.transition(seen, np.float32([-1, 0]))
    for later, targets in (
      (-500, [-10, -10]),
      (500, [0, 0]),
      (-5, [-5.5, -4.5]),
    ):
      agent._target_critic_network.variables[-1].assign([later])
      loss = agent.critic_loss(after, seen[:, :2], after)
      self.assertAlmostEqual(loss.numpy(), np.mean(np.square(targets)), 3)

  def test_the_numpy_actor_acts_as_the_policy_did_at_its_refresh(self):
    task = tasks.gymnasium('FetchReach-v4')
    how = settings.Settings(agent='ddpg', hidden=(8, 8), capacity=10)
    agent = trainer.Trainer(task, how).agent
    actor, env = ddpg.Actor(agent), task.make_env(seed=0)
    now = acting.stack([env.reset() for _ in range(5)])
    now.observation['desired_goal'][0] = 100  # Its scaled input is capped.
    before, random = actor.action(now).action, np.random.default_rng(0)
    for x in agent._actor_network.trainable_variables:
      x.assign(random.normal(0, 0.3, x.shape))
    np.testing.assert_array_equal(actor.action(now).action, before)
    actor.refresh()
    np.testing.assert_allclose(
      actor.action(now).action, agent.policy.action(now).action, atol=1e-5
    )

  def test_the_gradient_of_layer_normalization(self):
    x, up = tf.constant(np.random.default_rng(0).normal(size=(2, 5, 7)))
    with tf.GradientTape(persistent=True) as tape:
      tape.watch(x)
      mean, variance = tf.nn.moments(x, 1, keepdims=True)
      plain = tf.nn.relu((x - mean) / tf.sqrt(variance + 1e-5))
      ours = ddpg._normalized_relu(x)
    np.testing.assert_allclose(ours, plain)
    np.testing.assert_allclose(
      *(tape.gradient(y, x, up) for y in (ours, plain))
    )

  def test_discrete_actions_are_refused(self):
    spec = envs.BitFlipping(4).action_spec()
    with self.assertRaisesRegex(ValueError, 'DQN learns them'):
      agents.choose(spec, settings.Settings(agent='ddpg'))

  def test_random_actions_are_held(self):
    explorer = ddpg.Explorer(_agent(), 500, seed=0)
    now = time_step.restart(np.zeros((500, 6), 'f4'), 500)
    actions = np.stack([explorer.action(now).action for _ in range(40)])
    self.assertAlmostEqual(
      np.mean(actions[1:] == actions[:-1]), 0.6, delta=0.03
    )
    explorer.epsilon = 0
    *_, last = (explorer.action(now).action for _ in range(5))
    self.assertAlmostEqual(last.std(), 0.2, delta=0.02)


if __name__ == '__main__':
  absltest.main()
