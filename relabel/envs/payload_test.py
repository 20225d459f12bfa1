"""Holds `Payload` to the physics of a pendulum, and to its stated reward."""

import numpy as np
from absl.testing import absltest, parameterized
from tf_agents.environments import utils

import relabel
from relabel import envs


class PayloadTest(parameterized.TestCase):
  def test_meets_its_specs(self):
    env = envs.Payload(max_steps=5, seed=0)
    utils.validate_py_environment(env, episodes=2)
    env.reset()
    with self.assertRaisesRegex(relabel.InputError, 'two finite'):
      env.step([np.nan, 0])

  @parameterized.parameters(0.3, 1.2)
  def test_swings_with_the_period_of_its_length(self, length):
    env = envs.Payload(length=length, noise=0)
    env.reset()
    env.step([0.2, 0])
    rows = np.array([env.step([0, 0]).observation for _ in range(99)])
    rates = np.fft.rfftfreq(4096, 0.2)
    rate = rates[np.abs(np.fft.rfft(rows[:, 4], 4096)).argmax()]
    self.assertAlmostEqual(2 * np.pi * rate, (9.81 / length) ** 0.5, delta=0.1)
    np.testing.assert_allclose(rows[-1, :6], [0.04, 0, 0, 0, 0, 0], atol=2e-3)

  def test_rewards_are_minus_the_distance_until_a_truncation(self):
    env = envs.Payload(max_steps=3, seed=0)
    env.reset()
    for _ in range(3):
      step = env.step([1, -1])
      gap = np.linalg.norm(step.observation[:2] - step.observation[-2:])
      self.assertAlmostEqual(float(step.reward), -gap, places=6)
    self.assertTrue(step.is_last() and step.discount == 1)


if __name__ == '__main__':
  absltest.main()
