"""Tests of what `GoalEnvReward` finds by trying an environment's functions."""

import importlib.util
import types
import warnings

import gymnasium
import gymnasium_robotics
import highway_env
import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import frames as frames_lib
from relabel.episodes import nest

for _package in (gymnasium_robotics, highway_env):
  gymnasium.register_envs(_package)

_SPACE = gymnasium.spaces.Dict(desired_goal=gymnasium.spaces.Box(-9, 9, (1,)))


def _gap(a, d):
  return np.abs(a - d).sum(axis=-1)


def _env(pay, **more):
  return types.SimpleNamespace(
    compute_reward=pay, observation_space=_SPACE, **more
  )


def _steps(achieved, dtype=np.float32, **infos):
  achieved = np.array(achieved, dtype)[:, None]
  return types.SimpleNamespace(
    achieved_goal=achieved,
    desired_goal=np.ones_like(achieved),
    extras=lambda: {'infos': {k: np.array(v) for k, v in infos.items()}},
  )


def _episode(seen, actions, rewards, terminated):
  count = len(actions)
  frames = frames_lib.Frames(
    step_type=np.int32([0, *[1] * (count - 1), 2]),
    observation=nest.concatenate(
      [nest.map(lambda x: np.array(x)[None], row) for row in seen]
    ),
    action=np.array([*actions, actions[-1]]),
    policy_info=(),
    next_step_type=np.int32([*[1] * (count - 1), 2, 0]),
    reward=np.float32([*rewards, 0]),
    discount=np.float32([*[1] * (count - 1), not terminated, 1]),
  )
  return relabel.Episodes(frames, [count + 1])


def _play(env, steps, seed=0):
  seen, actions, rewards = [env.reset(seed=seed)[0]], [], []
  env.action_space.seed(seed)
  terminated = False
  while len(actions) < steps and not terminated:
    actions.append(env.action_space.sample())
    observation, reward, terminated, _, _ = env.step(actions[-1])
    seen.append(nest.map(np.copy, observation))
    rewards.append(reward)
  return seen, actions, rewards, terminated


def _copies(episodes, reward, strategy=None, **options):
  hindsight = relabel.Hindsight(
    relabel.DictLayout(),
    reward,
    strategy or relabel.Future(),
    keep_original=False,
    **options,
  )
  return relabel.apply(hindsight, episodes, seed=0)


class _OwnGoal:
  observation_space = _SPACE

  def __init__(self):
    self.goal = np.ones(1)

  def compute_reward(self, a, d, info):
    return -_gap(a, self.goal)

  def compute_terminated(self, a, d, info):
    return _gap(a, self.goal) == 0


class EnvProbesTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(warnings.catch_warnings())
    warnings.simplefilter('error', relabel.RelabelWarning)

  @parameterized.product(
    [{'hit': 1, 'miss': 0}, {'hit': 0, 'miss': -1}, {'hit': -1, 'miss': -5}],
    more=[{}, {'compute_terminated': lambda a, d, i: False}],
    dtype=[np.float32, np.uint8],
  )
  def test_a_success_is_paid_in_full(self, hit, miss, more, dtype):
    env = _env(lambda a, d, i: np.where(_gap(a, d) < 0.5, hit, miss), **more)
    _, success = relabel.GoalEnvReward(env)(_steps([3, 1.25, 1, 0], dtype))
    self.assertEqual(list(success), [0, 1, 1, 0])

  def test_costs_and_crashes_do_not_hide_a_success(self):
    env = _env(
      lambda a, d, i: np.where(i['fell'], -9, (_gap(a, d) < 0.5) - i['cost']),
      compute_terminated=lambda a, d, i: i['fell'],
    )
    reward = relabel.GoalEnvReward(env, infos=['fell', 'cost'])
    self.assertEqual(list(reward(_steps([1], fell=[1], cost=[0.0]))[1]), [0])
    steps = _steps([1, 1, 3, 3], fell=[0, 1, 0, 1], cost=[0.3, 0, 0, 0])
    self.assertEqual(list(reward(steps)[1]), [1, 0, 0, 0])

  @parameterized.parameters(
    {'terminate': True},
    {'terminate': False, 'only_failed': True},
    {'terminate': False, 'skip_trivial': True},
  )
  def test_a_dense_reward_needs_a_tolerance(self, **options):
    env = _env(lambda a, d, i: -_gap(a, d))
    seen = [{'achieved_goal': [x], 'desired_goal': [9.0]} for x in (0.0, 2, 4)]
    seen = [{k: np.float32(x) for k, x in row.items()} for row in seen]
    episode = _episode(seen, [2, 2], [-7, -5], False)
    with warnings.catch_warnings():
      warnings.simplefilter('ignore')
      with self.assertRaisesRegex(relabel.InputError, 'dense.*tolerance='):
        _copies(episode, relabel.GoalEnvReward(env), **options)
      got = _copies(episode, relabel.GoalEnvReward(env), terminate=False)
    self.assertEqual(set(got.reward), {0, -2})
    reward = relabel.GoalEnvReward(env, tolerance=0.5)
    got = _copies(episode, reward, relabel.Final(), **options)
    self.assertEqual(list(got.discount[:2]), [1, not options['terminate']])
    self.assertEqual(repr(reward), 'relabel.GoalEnvReward(env, tolerance=0.5)')

  @parameterized.parameters(
    (_OwnGoal(), []),
    (_env(lambda a, d, i: i['is_success']), []),
    (_env(lambda a, d, i: i.get('is_success', 0)), []),
    (_env(lambda a, d, i: i['is_success']), ['is_success']),
    (_env(lambda a, d, i: i['is_success'] - _gap(a, d)), ['is_success']),
    (_env(lambda a, d, i: i['won']), ['won']),
  )
  def test_a_reward_for_the_old_goal_is_refused(self, env, infos):
    warnings.simplefilter('ignore')
    reward = relabel.GoalEnvReward(env, tolerance=0, infos=infos)
    for _ in range(2):
      with self.assertRaisesRegex(relabel.InputError, 'compute_reward.*old go'):
        reward(_steps([1, 2], is_success=[1, 0], won=[1, 0]))

  @parameterized.parameters(
    (lambda a, d, i: _gap(a, d) < 0.5, True),
    (lambda a, d, i: _gap(a, d) < 0.5 or a[0] < 0, True),
    (lambda a, d, i: False, False),
    (lambda a, d, i: a[0] < 0, False),
    (lambda a, d, i: i.get('is_success', False), None),
    (lambda a, d, i: i['is_success'], None),
    (_OwnGoal().compute_terminated, None),
    (None, None),
  )
  def test_terminates(self, ends, want):
    env = _env(lambda a, d, i: -_gap(a, d), compute_terminated=ends)
    self.assertIs(relabel.GoalEnvReward(env).terminates, want)

  @parameterized.parameters(
    ("'FetchSlide-v4'", False, False),
    ("'HandReach-v3'", False, False),
    ("'PointMaze_UMaze-v3'", False, False),
    ("'PointMaze_UMaze-v3', continuing_task=False", True, True),
    ("'parking-v0'", None, True),
    ("'PandaReach-v3'", None, True),
    ("'PandaReachDense-v3'", None, True),
    ("'PandaPush-v3', reward_type='dense'", None, True),
  )
  def test_real_tasks(self, arguments, terminates, cuts):
    if 'Panda' in arguments:
      if not importlib.util.find_spec('panda_gym'):
        self.skipTest('panda-gym is not installed.')
      importlib.import_module('panda_gym')
    code = f'relabel.GoalEnvReward(gymnasium.make({arguments}))'
    env = eval(f'gymnasium.make({arguments})')
    self.addCleanup(env.close)
    reward = relabel.GoalEnvReward(env)
    self.assertEqual(repr(reward), code)
    self.assertIs(reward.terminates, terminates)
    got = _copies(_episode(*_play(env, 8)), reward)
    self.assertEqual((got.discount == 0).any(), cuts)
    if 'Panda' in arguments:
      a = got.observation['achieved_goal'][got.starts + 1]
      d = got.observation['desired_goal'][got.starts]
      want = env.unwrapped.task.is_success(a, d)
      np.testing.assert_array_equal(got.discount[got.starts] == 0, want)

  def test_no_copy_terminates_where_the_task_goes_on(self):
    env = gymnasium.make('FetchSlide-v4')
    episodes = [_episode(*_play(env, 50, seed)) for seed in range(10)]
    got = _copies(episodes, relabel.GoalEnvReward(env))
    self.assertLen(got, 2000)
    self.assertGreater((got.reward[got.starts] == 0).sum(), 1000)
    self.assertEqual(got.discount.min(), 1)

  def test_a_wrapper_with_its_own_reward_is_not_printed_away(self):
    class Doubled(gymnasium.Wrapper):
      def compute_reward(self, a, d, info):
        return 2 * self.unwrapped.compute_reward(a, d, info)

    reward = relabel.GoalEnvReward(Doubled(gymnasium.make('PointMaze_Open-v3')))
    self.assertEqual(repr(reward), 'relabel.GoalEnvReward(env)')

  def test_clipping_may_be_harmless(self):
    env = gymnasium.wrappers.ClipReward(gymnasium.make('PointMaze_Open-v3'), 0)
    with self.assertWarnsRegex(relabel.RelabelWarning, 'ClipReward changes'):
      relabel.GoalEnvReward(env)

  def test_tasks_done_one_after_another_are_no_crash(self):
    env = gymnasium.make(
      'FrankaKitchen-v1',
      tasks_to_complete=['microwave', 'slide cabinet'],
      remove_task_when_completed=False,
    )
    seen, actions, rewards = [nest.map(np.copy, env.reset(seed=0)[0])], [], []
    live = env.unwrapped
    for door, cabinet in ((0, 0), (-0.75, 0), (0, 0.37)):
      live.data.qpos[[22, 19]] = door, cabinet
      actions.append(np.zeros(9))
      observation, paid, terminated, _, _ = env.step(actions[-1])
      seen.append(nest.map(np.copy, observation))
      rewards.append(paid)
    self.assertEqual((rewards, terminated), ([0, 1, 1], True))
    far = relabel.Preset({'microwave': [[5.0]], 'slide cabinet': [[5.0]]})
    reward = relabel.GoalEnvReward(env)
    self.assertTrue(reward.terminates)
    got = _copies(_episode(seen, actions, rewards, True), reward, far)
    self.assertEqual(list(got.discount), [1, 1, 1, 1])


if __name__ == '__main__':
  absltest.main()
