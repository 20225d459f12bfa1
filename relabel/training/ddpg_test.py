"""Tests of DDPG's targets and exploration."""

import numpy as np
from absl.testing import absltest
from tf_agents.trajectories import time_step

from relabel import envs
from relabel.training import agents, ddpg, settings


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
