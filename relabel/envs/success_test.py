"""Tests of reading success from environments in other processes."""

import functools

import numpy as np
from absl.testing import absltest
from tf_agents.environments import parallel_py_environment
from tf_agents.policies import random_py_policy
from tf_agents.system import system_multiprocessing
from tf_agents.trajectories import trajectory

from relabel import envs


class SuccessRateTest(absltest.TestCase):
  def test_reads_a_parallel_environment(self):
    if not system_multiprocessing.multiprocessing_core.initialized():
      system_multiprocessing.enable_interactive_mode()
    env = parallel_py_environment.ParallelPyEnvironment(
      [functools.partial(envs.BitFlipping, 3, seed=seed) for seed in (0, 1)],
      start_serially=False,
    )
    self.addCleanup(env.close)
    policy = random_py_policy.RandomPyPolicy(
      env.time_step_spec(), env.action_spec(), seed=0
    )
    metric, now, wins = envs.SuccessRate(env), env.reset(), []
    for _ in range(60):
      step = policy.action(now)
      before, now = now, env.step(step.action)
      metric(trajectory.from_transition(before, step, now))
      wins.extend(now.reward[now.is_last()] == 0)
    self.assertBetween(np.mean(wins), 0.01, 0.99)
    self.assertAlmostEqual(metric.result(), np.mean(wins), places=5)


if __name__ == '__main__':
  absltest.main()
