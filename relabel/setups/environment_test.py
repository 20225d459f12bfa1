import copy
import functools
import random
import threading
import warnings

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces, wrappers

import relabel
from relabel.episodes import nest
from relabel.setups import env_instances, env_rollouts, environment

_EXTRAS = {
  None: lambda position, goal: [],
  'offset': lambda position, goal: goal - position,
  'mixed': lambda position, goal: [0.5 * goal[0] - 2 * goal[1] + position[0]],
  'distance': lambda position, goal: [np.linalg.norm(goal - position)],
  'direction': lambda position, goal: np.sign(goal - position),
  'arrived': lambda position, goal: [np.linalg.norm(goal - position) <= 0.25],
}


class Plane(gymnasium.Env):
  """A point that only has `compute_reward` and `info['is_success']`."""

  def __init__(self, ends=True, dense=False, extra=None, term=None, wall=None):
    self.ends, self.dense, self.extra = ends, dense, extra
    self.term, self.wall, self.radius = term, wall, 0.25
    self.position, self.goal = np.zeros(2), np.ones(2)
    self.action_space = spaces.Box(-1, 1, (2,))
    self.observation_space = spaces.Dict(
      {k: spaces.Box(-9, 9, x.shape, float) for k, x in self.observe().items()}
    )

  def observe(self):
    extra = _EXTRAS[self.extra](self.position, self.goal)
    return {
      'observation': np.append(self.position, extra),
      'achieved_goal': self.position.copy(),
      'desired_goal': np.array(self.goal),
    }

  def compute_reward(self, achieved, desired, info):
    distance = np.linalg.norm(achieved - desired, axis=-1)
    return -distance if self.dense else (distance <= self.radius) * 1.0

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
    return self.observe(), {}

  def step(self, action):
    before = np.linalg.norm(self.position - self.goal)
    self.position = self.position + 0.2 * action
    after = np.linalg.norm(self.position - self.goal)
    success = bool(after <= self.radius)
    crash = bool(self.wall and np.abs(self.position).max() > self.wall)
    reward = self.compute_reward(self.position, self.goal, {}) - 5 * crash
    reward += {
      None: 0,
      'effort': -0.1 * np.square(action).sum(),
      'terrain': np.sin(3 * self.position[0]),
      'progress': before - after,
      'bonus': 10 * success,
    }[self.term]
    ended = crash or (self.ends and success)
    return self.observe(), reward, ended, False, {'is_success': success}


class Hidden(Plane):
  """No attribute equals its goal."""

  @property
  def goal(self):
    return self.stored / 8

  @goal.setter
  def goal(self, value):
    self.stored = 8 * np.asarray(value)


class Scalars(Plane):
  @property
  def goal(self):
    return np.array([self.target['x'], self.target['y']])

  @goal.setter
  def goal(self, value):
    self.target = {'x': float(value[0]), 'y': float(value[1])}


class Unseeded(Plane):
  def reset(self, *, seed=None, options=None):
    self.resets = getattr(self, 'resets', 0) + 1
    return super().reset(seed=self.resets)


class GlobalRandom(Plane):
  def reset(self, *, seed=None, options=None):
    return super().reset(seed=np.random.randint(99) + random.randrange(99))


class Nested(Plane):
  def __init__(self):
    self.nested = False
    super().__init__()
    space, self.nested = self.observation_space, True
    for key in ('achieved_goal', 'desired_goal'):
      space[key] = spaces.Dict(
        {x: spaces.Box(-9, 9, (1,), float) for x in 'xy'}
      )

  def observe(self):
    result = super().observe()
    for key in ('achieved_goal', 'desired_goal') if self.nested else ():
      result[key] = {'x': result[key][:1], 'y': result[key][1:]}
    return result

  def compute_reward(self, achieved, desired, info):
    if isinstance(achieved, dict):
      achieved, desired = (
        np.concatenate([x['x'], x['y']], -1) for x in (achieved, desired)
      )
    return super().compute_reward(achieved, desired, info)


class OwnGoal(Plane):
  def compute_reward(self, achieved, desired, info):
    return super().compute_reward(achieved, self.goal, info)


class OwnPosition(Plane):
  def compute_reward(self, achieved, desired, info):
    return super().compute_reward(self.position, desired, info)


class Strays(Plane):
  def step(self, action):
    observation, reward, ended, _, info = super().step(action)
    lost = np.linalg.norm(self.position - self.goal) > 1.5
    return observation, reward, ended or lost, False, info


class Redraws(Plane):
  def step(self, action):
    observation, reward, _, _, info = super().step(action)
    if info['is_success']:
      self.goal = self.np_random.uniform(2, 3, 2)
      reward *= self.ends  # Without it, the step is paid for the new goal.
    return observation, reward, False, False, info


class Deadline(Plane):
  """Pays `failed` or `won` on top at its time limit."""

  def __init__(self, failed, won, limit, **options):
    super().__init__(**options)
    self.extras, self.limit = (failed, won), limit

  def reset(self, **options):
    self._time = 0
    return super().reset(**options)

  def step(self, action):
    observation, reward, ended, _, info = super().step(action)
    self._time += 1
    late = self._time == self.limit
    reward += late * self.extras[info['is_success']]
    return observation, reward, ended, late, info


def _in_diamond(achieved, desired):
  return np.abs(achieved - desired).sum(-1) <= 0.25


class Diamond(Plane):
  """Succeeds within an L1 distance, and pays minus a distance of `order`."""

  def __init__(self, order=1, tells=True, **options):
    super().__init__(**options)
    self.order, self.tells = order, tells

  def compute_reward(self, achieved, desired, info):
    return -np.linalg.norm(achieved - desired, self.order, axis=-1)

  def step(self, action):
    observation, reward, *_ = super().step(action)
    success = bool(_in_diamond(self.position, self.goal))
    info = {'is_success': success} if self.tells else {}
    return observation, reward, self.ends and success, False, info


def _stack(env, padding='reset'):
  return wrappers.FrameStackObservation(env, 3, padding_type=padding)


_flat = wrappers.FlattenObservation
_FORMS = {
  'plain': lambda env: env,
  'flat': _flat,
  'stacked': _stack,
  'flat_then_stacked': lambda env: _stack(_flat(env)),
  'stacked_then_flat': lambda env: _flat(_stack(env)),
}
_PADDED = {
  'zero_padded': lambda env: _stack(env, 'zero'),
  'flat_then_zero_padded': lambda env: _stack(_flat(env), 'zero'),
}
gymnasium.register('TestPlane-v0', Plane, max_episode_steps=20)


class _Aim(gymnasium.Wrapper):
  """Gives each episode the goal `aim`, if there is one."""

  aim = None

  def reset(self, **options):
    observation, info = self.env.reset(**options)
    if self.aim is None:
      return observation, info
    base = self.unwrapped
    base.goal = self.aim.copy()
    return base.observe() if isinstance(base, Plane) else base._get_obs(), info


class EnvironmentIsTheJudgeTest(parameterized.TestCase):
  def check(self, base, form, seeds):
    """Repeats each copy in the environment, and compares all of it."""
    aimed = _Aim(base)
    env = (_FORMS | _PADDED)[form](aimed)
    with warnings.catch_warnings():
      warnings.simplefilter('error', relabel.RelabelWarning)
      hindsight = relabel.Hindsight.from_env(
        env, relabel.Final(), keep_original=False
      )
    lab, compared = env_rollouts.Lab(env, hindsight.layout), 0
    for seed in seeds:
      aimed.aim = None
      source = env_rollouts.episodes([lab.run(seed, 12)])
      for one in relabel.apply(hindsight, source, seed=0):
        goal = hindsight.layout.desired(one.observation)
        aimed.aim = env_rollouts.rows(goal)[0]
        seen, paid, discounts = [copy.deepcopy(env.reset(seed=seed)[0])], [], []
        for action in one.action[:-1]:
          observation, reward, ended, _, _ = env.step(action)
          seen.append(copy.deepcopy(observation))
          paid.append(reward)
          discounts.append(not ended)
        real = nest.named(env_rollouts.stack(seen))
        for key, column in nest.named(one.observation).items():
          np.testing.assert_allclose(column, real[key], atol=1e-5)
        np.testing.assert_allclose(one.reward[:-1], paid, atol=1e-5)
        np.testing.assert_array_equal(one.discount[:-1], discounts)
        compared += 1
    self.assertLen(seeds, compared)

  @parameterized.product(
    form=list(_FORMS),
    make=[
      Plane,
      functools.partial(Plane, ends=False, extra='offset', term='effort'),
      functools.partial(Plane, dense=True, extra='mixed', term='terrain'),
      functools.partial(Scalars, ends=False, wall=1.5),
    ],
  )
  def test_small_environments(self, form, make):
    self.check(make(), form, range(300, 308))

  @parameterized.parameters(
    (Nested, {}),
    (Diamond, {}),
    (Diamond, {'tells': False}),
    (Hidden, {'extra': 'offset', 'term': 'effort'}),
    (Hidden, {'ends': False}),
  )
  def test_awkward_goals(self, kind, options):
    self.check(kind(**options), 'plain', range(300, 308))

  @parameterized.parameters('zero_padded', 'flat_then_zero_padded')
  def test_zero_padding(self, form):
    self.check(Plane(), form, range(300, 308))

  @parameterized.parameters('plain', 'stacked_then_flat')
  def test_fetch(self, form):
    with env_instances.make('FetchReach-v4') as env:
      self.check(env, form, range(300, 303))


class FindTest(parameterized.TestCase):
  @parameterized.product(
    kind=[Plane, Hidden, Scalars, Unseeded, GlobalRandom],
    ends=[True, False],
    dense=[True, False],
  )
  def test_success_and_its_end(self, kind, ends, dense):
    found = environment.find(kind(ends=ends, dense=dense))
    self.assertIs(found.terminate, ends)
    self.assertFalse(found.keep_other_rewards)
    if dense:
      self.assertBetween(0.25, *found.tolerance_range)
      self.assertIn('tolerance=0.25', repr(found.reward))

  @parameterized.product(ends=[True, False], limit=[25, 100])
  def test_payment_at_the_time_limit(self, ends, limit):
    for extras in ((-5, 0), (0, 10)):
      with self.assertRaisesRegex(relabel.InputError, f'goal .step {limit} '):
        environment.find(Deadline(*extras, limit, ends=ends))
    found = environment.find(Deadline(-5, -5, limit, ends=ends))
    self.assertTrue(found.keep_other_rewards)

  def test_threshold_on_the_reward(self):
    found = environment.find(Diamond())
    code = 'relabel.GoalEnvReward(env, threshold=-0.25)'
    self.assertEqual((repr(found.reward), found.terminate), (code, True))
    self.assertEqual(repr(eval(code, globals(), {'env': Diamond()})), code)
    for bad in ({'threshold': 'x'}, {'threshold': 0, 'tolerance': 1}):
      with self.assertRaisesRegex(relabel.InputError, 'threshold'):
        relabel.GoalEnvReward(Diamond(), **bad)

  @parameterized.parameters(None, 0.01, 0.17, 0.25, 0.5)
  def test_success_that_needs_a_function(self, tolerance):
    env = Diamond(order=2, tells=False)
    reward = tolerance and relabel.GoalEnvReward(env, tolerance=tolerance)
    with self.assertRaisesRegex(relabel.InputError, 'env, success='):
      environment.find(env, reward=reward)
    reward = relabel.GoalEnvReward(env, success=_in_diamond)
    self.assertIs(environment.find(env, reward=reward).terminate, True)

  def test_task_with_no_success(self):
    found = environment.find(Diamond(order=2, tells=False, ends=False))
    self.assertIs(found.terminate, False)
    self.assertEqual(repr(found.reward), 'relabel.GoalEnvReward(env)')

  def test_fetch_slide_goes_on(self):
    self.assertIs(environment.find('FetchSlide-v4').terminate, False)

  def test_parking_ends_and_keeps_its_collision_penalty(self):
    found = environment.find('parking-v0')
    self.assertEqual((found.terminate, found.keep_other_rewards), (True, True))

  @parameterized.parameters(
    (Plane, 'distance', r'observation\[2\]'),
    (Plane, 'direction', r'observation\[2:4\]'),
    (Plane, 'arrived', r'observation\[2\]'),
    (Hidden, 'distance', r'observation\[2\]'),
  )
  def test_other_functions_of_the_goal(self, kind, extra, entries):
    with self.assertRaisesRegex(relabel.InputError, entries + '.*extending'):
      environment.find(kind(extra=extra))
    layout = relabel.DictLayout()
    found = environment.find(kind(extra=extra), layout=layout)
    self.assertIs(found.layout, layout)

  @parameterized.product(kind=[OwnGoal, OwnPosition], dense=[True, False])
  def test_reward_that_ignores_an_argument(self, kind, dense):
    with self.assertRaisesRegex(relabel.InputError, 'compute_reward.*reward='):
      environment.find(kind(dense=dense), keep_other_rewards=True)
    reward = relabel.SparseReward(0.25)
    found = environment.find(kind(dense=dense), reward=reward)
    self.assertEqual((found.reward, found.terminate), (reward, True))

  @parameterized.product(kind=[Plane, Hidden], term=['progress', 'bonus'])
  def test_shaping_in_step(self, kind, term):
    with self.assertRaisesRegex(relabel.InputError, 'depends on the goal'):
      environment.find(kind(term=term))
    found = environment.find(kind(term=term), keep_other_rewards=False)
    self.assertFalse(found.keep_other_rewards)

  @parameterized.product(
    kind=[Plane, Hidden], options=[{'term': 'effort'}, {'wall': 1.5}]
  )
  def test_terms_that_are_kept(self, kind, options):
    self.assertTrue(environment.find(kind(**options)).keep_other_rewards)

  def test_term_that_cannot_be_judged(self):
    env = Hidden(term='terrain')
    with self.assertRaisesRegex(relabel.InputError, 'keep_other_rewards=True'):
      environment.find(env)
    found = environment.find(env, keep_other_rewards=True)
    self.assertTrue(found.keep_other_rewards)

  @parameterized.parameters(Plane, Hidden)
  def test_wrapper_that_scales_rewards(self, kind):
    env = wrappers.TransformReward(kind(), lambda reward: 10 * reward)
    with self.assertRaisesRegex(relabel.InputError, 'wrapper TransformReward'):
      environment.find(env)

  def test_goals_that_a_wrapper_changes(self):
    scaled = wrappers.NormalizeObservation(_flat(Plane()))
    for env in (scaled, _flat(Nested())):
      with self.assertRaisesRegex(relabel.InputError, 'wrappers.*Observation'):
        environment.find(env)

  def test_end_that_depends_on_the_goal(self):
    with self.assertRaisesRegex(relabel.InputError, 'terminate='):
      environment.find(Strays())
    hindsight = relabel.Hindsight.from_env(Strays(), terminate=True)
    self.assertTrue(hindsight.terminate)

  def test_new_goal_after_a_success(self):
    found = environment.find(Redraws())
    self.assertEqual(
      (found.terminate, found.keep_other_rewards), (False, False)
    )
    with self.assertRaisesRegex(relabel.InputError, 'draws a new goal'):
      environment.find(Redraws(ends=False))

  def test_no_goal_environment(self):
    with self.assertRaisesRegex(relabel.InputError, 'no compute_reward'):
      environment.find('CartPole-v1')
    with self.assertRaisesRegex(relabel.InputError, 'no Gymnasium environment'):
      environment.find(3)


class InstancesTest(parameterized.TestCase):
  def test_leaves_the_environment_and_random_states_alone(self):
    env = _stack(GlobalRandom())
    env.reset()
    twin = copy.deepcopy(env)
    states = random.getstate(), np.random.get_state()
    environment.find(env)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), states)
    action = np.ones(2)
    np.testing.assert_equal(env.step(action), twin.step(action))

  def test_sees_settings_changed_after_construction(self):
    env = gymnasium.make('TestPlane-v0', dense=True)
    env.unwrapped.ends, env.unwrapped.radius = False, 0.5
    found = environment.find(env)
    self.assertIs(found.terminate, False)
    self.assertBetween(0.5, *found.tolerance_range)

  @parameterized.parameters('sync', 'async')
  def test_vector_environments(self, mode):
    env = gymnasium.make_vec('TestPlane-v0', 2, mode, ends=False)
    self.addCleanup(env.close)
    found = environment.find(wrappers.vector.FlattenObservation(env))
    self.assertEqual(repr(found.layout), repr(_FLAT))
    self.assertIs(found.terminate, False)
    with self.assertRaisesRegex(relabel.InputError, 'NormalizeReward'):
      environment.find(wrappers.vector.NormalizeReward(env))

  def test_tf_agents_wrappers(self):
    from tf_agents.environments import batched_py_environment as batched
    from tf_agents.environments import wrappers as tf_wrappers

    inner = relabel.envs.GymnasiumEnv(_flat(Plane()))
    env = tf_wrappers.HistoryWrapper(inner, 3)
    found = environment.find(batched.BatchedPyEnvironment([env], False))
    self.assertEqual(repr(found.layout), repr(relabel.StackedLayout(_FLAT)))
    self.assertTrue(found.terminate)
    self.assertIsNone(inner.gym.unwrapped._np_random)  # It was never reset.

  def test_no_copy(self):
    for env in (Plane(), gymnasium.make('TestPlane-v0')):
      env.unwrapped.lock = threading.Lock()
      if env.spec:  # As the error advises.
        self.assertTrue(environment.find(env).terminate)
      else:
        with self.assertRaisesRegex(relabel.InputError, 'gymnasium.make'):
          environment.find(env)


_FLAT = relabel.ConcatLayout(2, desired_start=2)

if __name__ == '__main__':
  absltest.main()
