import numpy as np
from absl.testing import absltest, parameterized
from tf_agents.drivers import py_driver
from tf_agents.environments import batched_py_environment, utils

import relabel
from relabel import envs


def collect(count, *, noise, seed=0, max_steps=30):
  env = envs.Tabletop(max_steps=max_steps, seed=seed)
  policy = envs.TabletopDemonstrator(noise=noise, seed=seed)
  frames = []
  py_driver.PyDriver(env, policy, [frames.append], max_episodes=count).run(
    env.reset()
  )
  return relabel.Episodes.from_trajectory(frames)


class TabletopTest(parameterized.TestCase):
  def test_keeps_to_its_specs(self):
    utils.validate_py_environment(envs.Tabletop(seed=0), episodes=10)

  def test_begins_where_it_is_told(self):
    env, start = envs.Tabletop(max_steps=2), [0.5, 0.5, 0.5, 0.5, -0.5, 0]
    for _ in range(2):
      self.assertTrue(env.reset_to(start).is_first())
      now = env.step(np.float32([1, 0]))
      self.assertFalse(now.is_last())
      np.testing.assert_allclose(now.observation[::2], [0.65, 0.65, -0.5])
    for bad in (start[:4], [2] * 6, [np.nan] * 6):
      with self.assertRaisesRegex(relabel.InputError, 'six numbers'):
        env.reset_to(bad)

  def test_success_terminates_with_reward_one(self):
    episodes = collect(50, noise=0)
    self.assertLen(episodes, 50)
    last = episodes.boundaries - 1
    np.testing.assert_array_equal(np.flatnonzero(episodes.reward == 1), last)
    np.testing.assert_array_equal(np.flatnonzero(episodes.discount == 0), last)

  def test_time_limit_truncates(self):
    episodes = collect(5, noise=0, max_steps=2)
    np.testing.assert_array_equal(episodes.lengths, [3] * 5)
    np.testing.assert_array_equal(episodes.discount, 1)
    np.testing.assert_array_equal(episodes.reward, 0)

  def test_success_on_the_last_step_terminates(self):
    steps = collect(1, noise=0).num_frames - 1
    episode = collect(1, noise=0, max_steps=steps)
    self.assertEqual((episode.reward[-2], episode.discount[-2]), (1, 0))

  def test_the_documented_layout_and_reward_give_its_rewards(self):
    episodes = collect(40, noise=2)
    self.assertBetween(episodes.reward.sum(), 1, 39)
    rescore = relabel.Rescore(
      relabel.SparseReward(envs.Tabletop.tolerance),
      layout=relabel.ConcatLayout(envs.Tabletop.goal_size),
    )
    blank = episodes.replace(reward=np.zeros_like(episodes.reward))
    np.testing.assert_array_equal(
      relabel.apply(rescore, blank).reward, episodes.reward
    )

  def test_a_mug_out_of_reach_stays(self):
    env = envs.Tabletop(seed=0)
    before = env.reset().observation
    after = env.step([5, 0]).observation
    np.testing.assert_allclose(after - before, [0, 0, 0.15, 0, 0, 0], atol=1e-6)

  def test_a_seed_fixes_the_episodes(self):
    first, again, other = (collect(3, noise=1, seed=s) for s in (1, 1, 2))
    np.testing.assert_array_equal(first.observation, again.observation)
    self.assertFalse(np.array_equal(first.observation[0], other.observation[0]))

  def test_the_demonstrator_takes_a_batch(self):
    env = batched_py_environment.BatchedPyEnvironment(
      [envs.Tabletop(seed=seed) for seed in range(3)], multithreading=False
    )
    policy = envs.TabletopDemonstrator()
    alone = [
      policy.action(envs.Tabletop(seed=seed).reset()).action
      for seed in range(3)
    ]
    together = policy.action(env.reset()).action
    self.assertEqual(together.dtype, np.float32)
    np.testing.assert_array_equal(together, alone)

  @parameterized.parameters(([0, np.nan],), ([1, 2, 3],), (1,))
  def test_refuses_a_bad_action(self, action):
    env = envs.Tabletop()
    env.reset()
    with self.assertRaisesRegex(relabel.InputError, 'two finite numbers'):
      env.step(action)

  @parameterized.parameters(
    (envs.Tabletop, 'max_steps', 0),
    (envs.Tabletop, 'seed', -1),
    (envs.TabletopDemonstrator, 'noise', -1),
  )
  def test_refuses_a_bad_argument(self, make, name, value):
    with self.assertRaisesRegex(relabel.InputError, name):
      make(**{name: value})


if __name__ == '__main__':
  absltest.main()
