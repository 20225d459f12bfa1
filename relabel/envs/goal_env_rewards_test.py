"""Tests of `GoalEnvReward` on real environments, wrappers and drivers."""

import pickle
import types
import warnings

import gymnasium
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces, wrappers
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import parallel_py_environment, tf_py_environment
from tf_agents.policies import random_py_policy, random_tf_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.system import system_multiprocessing

import relabel
from relabel import envs
from relabel.episodes import nest

_GOALS = ('achieved_goal', 'desired_goal')


class _Line(gymnasium.Env):
  """Five steps along a line, each of which costs its effort."""

  observation_space = spaces.Dict(
    {key: spaces.Box(-9, 9, (1,)) for key in ('observation', *_GOALS)}
  )
  action_space = spaces.Box(-1, 1, (1,))

  def reset(self, *, seed=None, options=None):
    self.x, self.time = np.zeros(1, np.float32), 0
    return self._observe(), {}

  def step(self, action):
    self.x, self.time = self.x + action, self.time + 1
    info = {'effort': abs(action[0])}
    reward = self.compute_reward(self.x, 8, info)
    return self._observe(), reward, False, self.time == 5, info

  def _observe(self):
    return {'observation': self.x, 'achieved_goal': self.x, 'desired_goal': [8]}

  def compute_reward(self, achieved, desired, info):
    return self._is_success(achieved, desired) - info['effort']

  def _is_success(self, achieved, desired):
    return np.abs(achieved - desired)[..., 0] < 0.25


class _Scaled(gymnasium.ObservationWrapper):
  def observation(self, observation):
    return {key: np.multiply(10, value) for key, value in observation.items()}


class _Mended(_Scaled, gymnasium.RewardWrapper):
  def reward(self, reward):
    return 2 * reward

  def compute_reward(self, achieved, desired, info):
    return 2 * self.unwrapped.compute_reward(achieved / 10, desired / 10, info)

  def _is_success(self, achieved, desired):
    return self.unwrapped._is_success(achieved / 10, desired / 10)


def _make_line():
  return envs.GymnasiumEnv(_Line())


def _steps(achieved, desired, **infos):
  return types.SimpleNamespace(
    achieved_goal=achieved,
    desired_goal=desired,
    extras=lambda: {'infos': infos},
  )


def _walk(env):
  """Returns the achieved and desired goals, rewards and infos of some steps."""
  env.reset()
  env.gym.action_space.seed(0)
  rows, infos = [], []
  for _ in range(6):
    now = env.step(env.gym.action_space.sample())
    row = (*(now.observation[key] for key in _GOALS), now.reward)
    rows.append(nest.map(lambda leaf: leaf[None], row))
    infos.append(env.info)
  return *nest.concatenate(rows), infos


class GoalEnvRewardsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(warnings.catch_warnings())
    warnings.simplefilter('error', relabel.RelabelWarning)

  @parameterized.parameters(
    'AntMaze_Open_Diverse_G-v3',
    'PointMaze_UMazeDense-v3',
    'HandManipulatePen-v1',
    'HandManipulatePenRotate-v1',
  )
  def test_equals_single_calls_and_changes_nothing(self, name):
    env = envs.GymnasiumEnv(name, seed=0)
    achieved, desired, paid, _ = _walk(env)
    live, reward = env.gym.unwrapped, relabel.GoalEnvReward(env)
    model = getattr(live, 'ant_env', getattr(live, 'point_env', live)).model
    state = live.goal, live.np_random, model.site_pos
    goal, before = live.goal, pickle.dumps(state)
    np.testing.assert_allclose(reward(_steps(achieved, desired))[0], paid, 1e-5)
    i, j = np.random.default_rng(0).integers(0, [[6], [12]], (2, 64))
    a, d = achieved[i], np.concatenate([achieved, desired])[j]
    values, success = reward(_steps(a, d))
    self.assertIs(live.goal, goal)
    self.assertEqual(pickle.dumps(state), before)
    want = np.array(list(map(live.compute_reward, a, d, [{}] * 64)))
    np.testing.assert_allclose(values, want, 1e-5)
    near = np.linalg.norm(a - d, axis=1) <= 0.45
    np.testing.assert_array_equal(success, near if 'Maze' in name else want + 1)
    self.assertBetween(success.sum(), 1, 63)

  def test_kitchen(self):
    tasks = ['microwave', 'kettle']
    env = envs.GymnasiumEnv('FrankaKitchen-v1', tasks_to_complete=tasks)
    achieved, desired, _, _ = _walk(env)
    live = env.gym.unwrapped
    with self.assertWarnsRegex(relabel.RelabelWarning, 'when_completed=False'):
      relabel.GoalEnvReward(env)
    live.remove_task_when_completed = False
    live.tasks_to_complete.remove('kettle')
    desired['kettle'][:4] = achieved['kettle'][:4]
    desired['microwave'][:2] = achieved['microwave'][:2]
    values, success = relabel.GoalEnvReward(env)(_steps(achieved, desired))
    self.assertEqual(list(values), [2, 2, 1, 1, 0, 0])
    self.assertEqual(list(success), [1, 1, 0, 0, 0, 0])
    self.assertEqual(live.tasks_to_complete, {'microwave'})

  @parameterized.parameters(
    ('TransformReward', lambda e: wrappers.TransformReward(e, lambda r: r + 1)),
    ('NormalizeReward', wrappers.NormalizeReward),
    ('_Scaled', _Scaled),
    (
      'NormalizeObservation',
      lambda e: wrappers.NormalizeObservation(wrappers.FlattenObservation(e)),
    ),
  )
  def test_a_wrapper_that_scales_is_named(self, name, wrap):
    env = envs.GymnasiumEnv(wrappers.TimeLimit(wrap(_Line()), 3))
    before = pickle.dumps(getattr(env.gym.env, 'obs_rms', None))
    with self.assertRaisesRegex(relabel.InputError, f'wrapper {name} chan'):
      relabel.GoalEnvReward(tf_py_environment.TFPyEnvironment(env))
    self.assertEqual(
      pickle.dumps(getattr(env.gym.env, 'obs_rms', None)), before
    )

  @parameterized.parameters(
    (wrappers.FlattenObservation, 1, 1),
    (lambda e: wrappers.FrameStackObservation(e, 2), 1, 1),
    (lambda e: wrappers.ClipReward(e, -5, 5), 1, 1),
    (_Mended, 10, 2),
  )
  def test_other_wrappers_are_right(self, wrap, unit, pay):
    reward = relabel.GoalEnvReward(wrap(_Line()), infos=['effort'])
    a = unit * np.float32([[0.2], [0.3]])
    values, success = reward(_steps(a, 0 * a, effort=np.full(2, 0.5)))
    self.assertEqual(
      (list(values), list(success)), ([pay / 2, -pay / 2], [1, 0])
    )

  def test_an_environment_in_another_process(self):
    if not system_multiprocessing.multiprocessing_core.initialized():
      system_multiprocessing.enable_interactive_mode()
    env = parallel_py_environment.ParallelPyEnvironment([_make_line])
    self.addCleanup(env.close)
    for outer in (env, tf_py_environment.TFPyEnvironment(env)):
      with self.assertRaisesRegex(relabel.InputError, 'separate instance'):
        relabel.GoalEnvReward(outer)
    self.assertTrue(env.reset().is_first().all())

  @parameterized.product(graph=[False, True], sampled=[False, True])
  def test_infos_under_a_driver(self, graph, sampled):
    env = _make_line()
    if graph:
      env = tf_py_environment.TFPyEnvironment(env)
    kind = random_tf_policy.RandomTFPolicy
    kind = kind if graph else random_py_policy.RandomPyPolicy
    policy = kind(env.time_step_spec(), env.action_spec())
    spec = tensor_spec.from_spec(policy.trajectory_spec)
    hindsight = relabel.Hindsight(
      relabel.DictLayout(),
      relabel.GoalEnvReward(env, infos=['effort']),
      relabel.Future(2),
      terminate=False,
    )
    options = {'env': env, 'infos': ['effort'], 'seed': 0}
    if sampled:
      buffer = relabel.HindsightReplayBuffer(
        spec, 1, 999, hindsight=hindsight, **options
      )
      observer = buffer.add_batch
    else:
      buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, 1, 999)
      observer = relabel.RelabelObserver(buffer, hindsight, **options)
    if graph:
      driver = dynamic_step_driver.DynamicStepDriver
      tf.function(driver(env, policy, [observer], num_steps=21).run)()
    else:
      py_driver.PyDriver(env, policy, [observer], max_steps=21).run(env.reset())
    got = nest.to_numpy(
      buffer.sample(256)[0] if sampled else buffer.gather_all()
    )
    seen = got.observation
    gap = seen['achieved_goal'][:, 1:, 0] - seen['desired_goal'][:, :-1, 0]
    hit, real = np.abs(gap) < 0.25, got.step_type[:, :-1] != 2
    want = hit - np.abs(got.action[:, :-1, 0])
    self.assertBetween(hit[real].mean(), 0.05, 0.95)
    np.testing.assert_allclose(got.reward[:, :-1][real], want[real], atol=1e-6)


if __name__ == '__main__':
  absltest.main()
