"""Checks a `GoalBuffer`'s batches against the environments that filled it."""

import gymnasium
import gymnasium_robotics
import numpy as np
from absl.testing import absltest, parameterized

import relabel

gymnasium.register_envs(gymnasium_robotics)
MODES = ('NextStep', 'SameStep', 'Disabled')


class Reach(gymnasium.Env):
  """A point on a grid, whose episode ends at its goal or after 6 steps."""

  observation_space = gymnasium.spaces.Dict(
    {
      name: gymnasium.spaces.Box(-99, 99, (2,))
      for name in ('observation', 'achieved_goal', 'desired_goal')
    }
  )
  action_space = gymnasium.spaces.Box(-1, 1, (2,))

  def compute_reward(self, achieved_goal, desired_goal, info):
    return -np.float32(np.any(achieved_goal != desired_goal, axis=-1))

  def compute_terminated(self, achieved_goal, desired_goal, info):
    return np.all(achieved_goal == desired_goal, axis=-1)

  def observe(self):
    at, goal = self.at.copy(), self.goal.copy()
    return {'observation': at, 'achieved_goal': at, 'desired_goal': goal}

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.at = np.float32(self.np_random.integers(-50, 50, 2))
    self.goal, self.time = self.at + 1, 0
    return self.observe(), {}

  def step(self, action):
    self.at, self.time = self.at + action, self.time + 1
    reward = self.compute_reward(self.at, self.goal, {})
    terminated = bool(self.compute_terminated(self.at, self.goal, {}))
    return self.observe(), reward, terminated, self.time == 6, {}


def fill(env, mode, steps):
  rng = np.random.default_rng(0)
  env.reset(seed=0)
  for _ in range(steps):
    action = np.float32(rng.integers(-1, 2, env.action_space.shape))
    done = np.logical_or(*env.step(action)[2:4])
    if mode == 'Disabled' and done.any():
      env.reset(options={'reset_mask': done})
  env.close()


class BufferTest(parameterized.TestCase):
  @parameterized.product(
    mode=MODES,
    kind=(gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv),
  )
  def test_batch_is_what_the_environment_gives(self, mode, kind):
    buffer = relabel.GoalBuffer(10_000, seed=0)
    fill(buffer.record(kind([Reach] * 3, autoreset_mode=mode)), mode, 100)
    batch = buffer.sample(500)
    self.assertEqual(set(batch.reward), {0, -1})
    env = Reach()
    for i, action in enumerate(batch.action):
      env.at, env.time = batch.observation['observation'][i], 0
      env.goal = batch.observation['desired_goal'][i]
      after, reward, terminated, _, _ = env.step(action)
      stored = {key: x[i] for key, x in batch.next_observation.items()}
      np.testing.assert_equal(stored, after)
      self.assertEqual(batch.reward[i], reward)
      self.assertEqual(batch.discount[i], 1 - terminated)

  @parameterized.parameters(*MODES)
  def test_fetch(self, mode):
    buffer = relabel.GoalBuffer(1000, seed=0)
    env = gymnasium.make_vec(
      'FetchReach-v4',
      2,
      'sync',
      vector_kwargs={'autoreset_mode': mode},
      max_episode_steps=8,
    )
    reward = env.envs[0].unwrapped.compute_reward
    fill(buffer.record(env), mode, 26)
    batch = buffer.sample(256)
    before, after = batch.observation, batch.next_observation
    self.assertEqual(set(batch.reward), {0, -1})
    np.testing.assert_equal(
      batch.reward, reward(after['achieved_goal'], after['desired_goal'], {})
    )
    np.testing.assert_equal(before['desired_goal'], after['desired_goal'])
    np.testing.assert_equal(batch.discount, 1)

  def test_refused_episode_costs_no_other_and_none_is_stored_twice(self):
    def priority(episodes):
      if np.isin(1, episodes.facts['id']):
        raise KeyError('refused')
      return np.ones(episodes.num_frames)

    buffer = relabel.GoalBuffer(1000, priority_fn=priority)
    env = buffer.record(gymnasium.vector.SyncVectorEnv([Reach] * 3))
    env.reset(seed=0)
    with self.assertRaisesRegex(Exception, 'refused'):
      for _ in range(6):
        env.step(np.zeros((3, 2), np.float32))
    self.assertLen(buffer.episodes(), 2)
    self.assertLen(buffer.take_unwritten(), 1)


if __name__ == '__main__':
  absltest.main()
