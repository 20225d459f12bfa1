"""Tests of `Homing`, its pictures and its demonstrator."""

import numpy as np
from absl.testing import absltest

from relabel.envs import homing
from relabel.episodes import errors


class HomingTest(absltest.TestCase):
  def test_the_demonstrator_gets_home_and_stays(self):
    env, policy = homing.Homing(seed=0), homing.HomingDemonstrator()
    for _ in range(20):
      now, rewards = env.reset(), []
      while not now.is_last():
        now = env.step(policy.action(now).action)
        self.assertTrue(env.observation_spec().check_array(now.observation))
        rewards.append(float(now.reward))
      self.assertLen(rewards, 16)
      self.assertEqual(rewards, sorted(rewards))
      self.assertEqual((rewards[0], rewards[7], now.discount), (0, 1, 1))
      self.assertEqual(env.get_info()['is_success'], 1)

  def test_domains_differ_in_colours_and_viewpoint_alone(self):
    states, corners, pucks = [], [], []
    for domain in ('expert', 'novice'):
      env = homing.Homing(domain=domain, seed=3)
      states.append(env.reset().observation)
      image = env.render()
      self.assertEqual((image.shape, image.dtype), ((16, 16, 3), np.uint8))
      corners.append(image[0, -1].tolist())
      pucks.append(np.unravel_index(image[..., 0].argmax(), (16, 16)))
    np.testing.assert_array_equal(*states)
    self.assertNotEqual(*corners)
    self.assertNotEqual(*pucks)

  def test_bad_input(self):
    with self.assertRaisesRegex(errors.InputError, 'domain'):
      homing.Homing(domain='other')
    env = homing.Homing()
    env.reset()
    for action in (-1, 9, 0.5, [1, 2]):
      with self.assertRaisesRegex(errors.InputError, 'action'):
        env.step(action)


if __name__ == '__main__':
  absltest.main()
