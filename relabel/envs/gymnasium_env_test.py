"""Tests of the adapter, and of relabeling real Gymnasium tasks through it."""

import warnings

import gymnasium
import numpy as np
from absl.testing import absltest
from gymnasium import spaces
from tf_agents.environments import utils
from tf_agents.trajectories import policy_step, trajectory

import relabel
from relabel import envs
from relabel.envs import success


def _episode(env, act):
  """Returns one episode, and the environment's own flags of success."""
  now, frames, flags = env.reset(), [], []
  while not (frames and frames[-1].is_boundary()):
    step = policy_step.PolicyStep(np.float32(act(now.observation)))
    before, now = now, env.step(step.action)
    frames.append(trajectory.from_transition(before, step, now))
    flags.append(env.get_info()['is_success'])
  return relabel.Episodes.from_trajectory(frames), flags[:-1]


def _copies(env, episodes, strategy, **options):
  reward = relabel.GoalEnvReward(env)
  hindsight = relabel.Hindsight(
    relabel.DictLayout(), reward, strategy, keep_original=False, **options
  )
  with warnings.catch_warnings():
    warnings.simplefilter('error', relabel.RelabelWarning)
    return relabel.apply(hindsight, episodes, seed=0)


class _Nested(gymnasium.Env):
  observation_space = spaces.Dict(
    box=spaces.Box(-np.inf, np.inf, (2,), np.float64),
    image=spaces.Box(0, 255, (2, 2, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
  )
  action_space = spaces.Dict(
    a=spaces.MultiDiscrete([2, 3]), b=spaces.Tuple([spaces.Discrete(2)])
  )

  def reset(self, *, seed=None, options=None):
    return self.observation_space.sample(), {}

  def step(self, action):
    ok = self.action_space.contains(action)
    return self.observation_space.sample(), ok, True, True, {}


class GymnasiumEnvTest(absltest.TestCase):
  def test_nested_spaces(self):
    env = envs.GymnasiumEnv(_Nested())
    utils.validate_py_environment(env, episodes=2)
    env.reset()
    last = env.step({'a': [1, 2], 'b': (1,)})
    self.assertEqual((last.reward, last.discount), (1, 0))
    self.assertEqual(last.observation['box'].dtype, np.float32)
    self.assertEqual(last.observation['image'].dtype, np.uint8)
    with self.assertRaisesRegex(relabel.InputError, 'report success'):
      success.read(env)

  def test_a_seed_fixes_episodes_that_differ(self):
    a, b = (envs.GymnasiumEnv('CartPole-v1', seed=3) for _ in range(2))
    starts = [[e.reset().observation.tolist() for _ in 'ab'] for e in (a, b)]
    self.assertEqual(*starts)
    self.assertNotEqual(*starts[0])

  def test_errors(self):
    with self.assertRaisesRegex(relabel.InputError, "can't make 'Nope-v0'"):
      envs.GymnasiumEnv('Nope-v0')
    with self.assertRaisesRegex(relabel.InputError, 'only be given with an id'):
      envs.GymnasiumEnv(_Nested(), max_episode_steps=3)
    with self.assertRaisesRegex(relabel.InputError, 'no single'):
      envs.GymnasiumEnv(envs.Tabletop())

  def test_vector_rewards(self):
    pay = gymnasium.wrappers.TransformReward
    vector = pay(gymnasium.make('CartPole-v1'), lambda r: np.array([r, 2]))
    env, summed = (envs.GymnasiumEnv(e) for e in (vector, pay(vector, np.sum)))
    env.reset()
    with self.assertRaisesRegex(relabel.InputError, 'one number.*numpy.sum'):
      env.step(0)
    summed.reset()
    self.assertEqual(summed.step(0).reward, 3)

  def test_fetch_reach(self):
    env = envs.GymnasiumEnv('FetchReach-v4', seed=0)
    reached, flags = _episode(
      env, lambda o: [*10 * (o['desired_goal'] - o['achieved_goal']), 0]
    )
    missed, _ = _episode(env, lambda o: [0, 0, 1, 0])
    self.assertEqual((flags[0], flags[-1]), (0, 1))
    self.assertEqual(reached.discount.tolist(), [1] * 51)
    options = {'terminate': False, 'only_failed': True}
    self.assertEmpty(_copies(env, reached, relabel.Final(), **options))
    copy = _copies(env, missed, relabel.Final(), **options)
    achieved = missed.observation['achieved_goal']
    far = np.linalg.norm(achieved[1:] - achieved[-1], axis=-1) > 0.05
    np.testing.assert_array_equal(copy.reward[:-1], -1.0 * far)
    self.assertEqual(copy.discount.tolist(), [1] * 51)

  def test_parking_keeps_its_collision_penalty(self):
    env = envs.GymnasiumEnv('parking-v0', seed=0)
    crash, flags = _episode(env, lambda o: [1, 0])
    self.assertEqual((flags[-1], crash.discount[-2]), (0, 0))
    goal = np.float32([0.3, -0.3, 0, 0, 0, 1])
    copy = _copies(env, crash, relabel.Preset([goal]), keep_other_rewards=True)
    expected = [
      env.gym.unwrapped.compute_reward(achieved, goal, {})
      for achieved in crash.observation['achieved_goal'][1:]
    ]
    expected[-1] -= 5
    np.testing.assert_allclose(copy.reward[:-1], expected, atol=1e-5)
    self.assertEqual(copy.discount[-2], 0)
    final = _copies(env, crash, relabel.Final(), keep_other_rewards=True)
    self.assertAlmostEqual(final.reward[-2], -5, places=4)


if __name__ == '__main__':
  absltest.main()
