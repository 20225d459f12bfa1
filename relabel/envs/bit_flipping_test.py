"""Tests of `BitFlipping`, and of `SuccessRate` on it."""

import numpy as np
from absl.testing import absltest
from tf_agents.environments import batched_py_environment, utils
from tf_agents.trajectories import policy_step, trajectory

import relabel
from relabel import envs


def _wrong_bit(observation):
  return np.not_equal(*np.split(observation, 2)).argmax()


class BitFlippingTest(absltest.TestCase):
  def test_a_solution_terminates(self):
    env = envs.BitFlipping(8, seed=0)
    utils.validate_py_environment(env)
    now, rewards = env.reset(), []
    wrong = np.not_equal(*np.split(now.observation, 2)).sum()
    while not now.is_last():
      now = env.step(_wrong_bit(now.observation))
      rewards.append(now.reward)
    self.assertEqual(rewards, [-1] * (wrong - 1) + [0])
    self.assertEqual((now.discount, env.get_info()['is_success']), (0, 1))

  def test_the_time_limit_truncates(self):
    env = envs.BitFlipping(20, seed=0)
    env.reset()
    steps = [env.step(0) for _ in range(20)]
    self.assertEqual([s.is_last() for s in steps], [False] * 19 + [True])
    self.assertEqual(steps[-1].discount, 1)

  def test_bad_actions(self):
    env = envs.BitFlipping(3)
    env.reset()
    for action in (-1, 3, 0.5, [0]):
      with self.assertRaisesRegex(relabel.InputError, 'from 0 to 2'):
        env.step(action)

  def test_success_rate_counts_each_row_at_its_own_end(self):
    env = batched_py_environment.BatchedPyEnvironment(
      [envs.BitFlipping(20, seed=seed) for seed in (0, 1)], multithreading=False
    )
    metric, now, wins = envs.SuccessRate(env), env.reset(), 0
    for _ in range(20):
      action = np.array([_wrong_bit(now.observation[0]), 0])
      before, now = now, env.step(action)
      step = policy_step.PolicyStep(action)
      metric(trajectory.from_transition(before, step, now))
      wins += now.is_last()[0]
    self.assertGreater(wins, 0)
    self.assertAlmostEqual(metric.result(), wins / (wins + 1), places=6)


if __name__ == '__main__':
  absltest.main()
