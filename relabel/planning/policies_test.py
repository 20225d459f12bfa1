"""Tests the planners against known optima, and under real drivers."""

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import envs, learned, planning
from relabel.planning import policies
from relabel.testing import linear

# isort: split
import tensorflow as tf
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import batched_py_environment, tf_py_environment
from tf_agents.policies import policy_saver, py_tf_eager_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step

_A = np.array([[1, 0.3], [-0.2, 0.9]], np.float32)
_B = np.array([[0.5, 0], [0.2, 0.4]], np.float32)
_CEM, _SHOOTING = planning.CrossEntropyMethod, planning.RandomShooting


def _specs(size=2, low=-1, high=1):
  return (
    time_step.time_step_spec(array_spec.ArraySpec((size,), np.float32)),
    array_spec.BoundedArraySpec((2,), np.float32, low, high),
  )


def _linear(state, action):
  return state @ _A.T + action @ _B.T


def _quadratic(steps):
  gap = steps.achieved_goal - steps.desired_goal
  return -tf.reduce_sum(gap**2 + 0.1 * steps.action**2, axis=-1)


def _optimum(state, path):
  """Solves `_quadratic` on `_linear` by least squares: actions and cost."""
  count = len(path)
  power = [np.linalg.matrix_power(_A, k) for k in range(count + 1)]
  effect = np.block(
    [
      [power[max(t - k, 0)] @ _B * (k <= t) for k in range(count)]
      for t in range(count)
    ]
  )
  wanted = np.ravel([path[t] - power[t + 1] @ state for t in range(count)])
  actions, (cost,), *_ = np.linalg.lstsq(
    np.vstack([effect, 0.1**0.5 * np.eye(2 * count)]),
    np.r_[wanted, np.zeros(2 * count)],
    rcond=None,
  )
  return actions.reshape(count, 2), cost


def _hand(observation, action):
  """The hand of `Tabletop`, with its goal at the end."""
  return observation + tf.pad(0.15 * action, [[0, 0], [2, 2]])


class OptimumTest(parameterized.TestCase):
  @parameterized.parameters(
    (
      _CEM,
      3,
      {
        'population': 400,
        'elites': 30,
        'iterations': 25,
        'min_deviation': 0.002,
      },
      0.02,
    ),
    (
      _CEM,
      3,
      {'population': 200, 'elites': 1, 'iterations': 40, 'min_deviation': 0.02},
      0.06,
    ),
    (_SHOOTING, 1, {'population': 20_000}, 0.05),
  )
  def test_finds_the_least_squares_optimum(self, make, horizon, options, error):
    random = np.random.default_rng(0)
    states = random.uniform(-0.4, 0.4, (6, 2))
    paths = random.uniform(-0.4, 0.4, (6, horizon, 2))
    policy = make(
      _linear,
      *_specs(low=[-2, -3], high=[3, 2]),
      reward=_quadratic,
      horizon=horizon,
      seed=0,
      **options,
    )
    for goal, path in ((paths, paths), (paths[:, 0], paths[:, [0] * horizon])):
      plan = policy.plan(states, goal)
      actions, costs = zip(*map(_optimum, states, path), strict=True)
      np.testing.assert_allclose(plan.actions, actions, atol=error)
      np.testing.assert_allclose(plan.cost, costs, atol=error**2)
      state = states
      for t in range(horizon):
        state = _linear(state, plan.actions[:, t])
        np.testing.assert_allclose(plan.observations[:, t], state, atol=1e-5)

  def test_an_optimum_on_the_bounds(self):
    specs = _specs(low=[-1, 0.25], high=[0.5, 2])
    policy = _CEM(
      tf.add, *specs, goal=[9, -9], horizon=2, iterations=30, seed=0
    )
    plan = policy.plan(np.zeros((4, 2)))
    np.testing.assert_array_equal(plan.actions, np.tile([0.5, 0.25], (4, 2, 1)))
    best = np.hypot(8.5, 9.25) + np.hypot(8, 9.5)
    np.testing.assert_allclose(plan.cost, best, rtol=1e-6)

  def test_the_cross_entropy_method_beats_as_many_random_draws(self):
    states = np.random.default_rng(0).uniform(-1, 1, (100, 2))
    cem, shooting = (
      make(_linear, *_specs(), goal=[0, 0], population=n, seed=0)
      .plan(states)
      .cost.mean()
      for make, n in ((_CEM, 50), (_SHOOTING, 150))
    )
    self.assertLess(cem, 0.9 * shooting)

  def test_a_reward_sees_nests_under_the_given_goal(self):
    def array(*shape):
      return array_spec.BoundedArraySpec(shape, np.float64, -0.1, 0.1)

    def move(now, action):
      return {
        **now,
        'achieved_goal': now['achieved_goal']
        + action['a']
        + action['b'][:, None],
      }

    def reward(obs):
      return -tf.reduce_sum((obs['achieved_goal'] - obs['twin']) ** 2, axis=1)

    names = ('achieved_goal', 'desired_goal', 'twin')
    action_spec = {'b': array(), 'a': array(2)}
    policy = _CEM(
      move,
      time_step.time_step_spec(dict.fromkeys(names, array(2))),
      action_spec,
      reward=relabel.ObservationReward(reward, vectorized=True),
      layout=relabel.DictLayout(desired_key=names[1:]),
      horizon=1,
      iterations=8,
      seed=0,
    )
    start = {name: [[0, 0]] for name in names} | {'desired_goal': [[5, 5]]}
    for goal, end in ((None, 0.2), ([[-5, -5]], -0.2)):
      plan = policy.plan(start, goal)
      reached = plan.observations['achieved_goal']
      np.testing.assert_allclose(reached, end, atol=1e-6)
      action = {name: x[0, 0] for name, x in plan.actions.items()}
      self.assertTrue(array_spec.check_arrays_nest(action, action_spec))

  def test_a_reward_sees_times_and_other_frames(self):
    def reward(steps):
      moved = steps.observation(1) - steps.observation(0)
      wanted = tf.cast(steps.time, tf.float32)[:, None] / 10
      return -tf.norm(moved - wanted, axis=1), None

    episode = linear.episodes()[0]
    episode = episode.replace(observation=episode.observation[:, :2])
    policy = _CEM(
      tf.add,
      *_specs(),
      reward=reward,
      horizon=2,
      iterations=20,
      min_deviation=0.01,
      seed=0,
    )
    plan = policy.plan(planning.Windows(episode)[[0, 4]])
    np.testing.assert_allclose(
      plan.actions[..., 0], [[0, 0.1], [0.4, 0.5]], atol=0.05
    )

  def test_bad_input(self):
    steps, action = _specs()
    whole = array_spec.BoundedArraySpec((2,), np.int32, 0, 3)
    for message, arguments, options in (
      ('finite bounds', (tf.add, steps, whole), {}),
      ('finite bounds', (tf.add, *_specs(high=np.inf)), {}),
      ('fitted Dynamics', ('model', steps, action), {}),
      ('Fit it first', (planning.Dynamics(), steps, action), {}),
      ('second argument', (tf.add, action, steps), {}),
      ('next observations', (lambda x, _: x[:, :1], steps, action), {}),
      ('no extras', (tf.add, steps, action), {'reward': lambda s: s.extras()}),
      ('each step', (tf.add, steps, action), {'reward': lambda s: s.action}),
      ('shape', (tf.add, steps, action), {'goal': np.zeros((4, 2))}),
      ('not for 3', (tf.add, steps, action), {'task': 3}),
    ):
      with self.assertRaisesRegex(relabel.InputError, message):
        _SHOOTING(*arguments, **options)
    policy = _SHOOTING(lambda x, a: tf.sqrt(x) + a, steps, action, horizon=1)
    for message, state, goal in (
      ('Windows', linear.episodes(), None),
      ('no goal', [[0, 0]], None),
      ('for each state', [[0, 0]], [0, 0]),
      ('for each state', [[0, 0]], [[0, 0]] * 2),
      ('finite cost', [[-1, 0]], [[0, 0]]),
    ):
      with self.assertRaisesRegex(relabel.InputError, message):
        policy.plan(state, goal)
    policy = _SHOOTING(tf.add, steps, action, goal=lambda _, t: np.eye(2)[t])
    with self.assertRaisesRegex(relabel.InputError, 'tf.gather'):
      policy.action(
        time_step.restart(np.zeros(2, np.float32)),
        policy.get_initial_state(None),
      )
    with self.assertRaisesRegex(relabel.InputError, 'policy_state'):
      policy.action(time_step.restart(np.zeros(2, np.float32)))


class PolicyTest(parameterized.TestCase):
  def hand_policy(self, **options):
    env = envs.Tabletop()
    layout = relabel.ConcatLayout(2, achieved_start=2)
    specs = env.time_step_spec(), env.action_spec()
    return _CEM(_hand, *specs, layout=layout, seed=0, **options)

  def test_a_graph_driver_collects_into_an_observer(self):
    rows = [envs.Tabletop(max_steps=15, seed=seed) for seed in range(3)]
    env = tf_py_environment.TFPyEnvironment(
      batched_py_environment.BatchedPyEnvironment(rows)
    )
    policy = self.hand_policy(override=lambda *_: None)
    buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
      policy.trajectory_spec, 1, 999
    )
    observer = relabel.RelabelObserver(buffer)
    driver = dynamic_step_driver.DynamicStepDriver(
      env, policy, [observer], num_steps=96
    )
    tf.function(driver.run, autograph=False)()
    episodes = relabel.read_episodes(buffer)
    self.assertGreaterEqual(len(episodes), 6)
    ends = episodes.observation[episodes.boundaries]
    gaps = np.linalg.norm(ends[:, 2:4] - ends[:, 4:], axis=1)
    self.assertLess(gaps[episodes.lengths == 16].max(), 0.1)

  def test_a_path_restarts_with_each_episode(self):
    path = np.linspace([-0.3, 0.3], [0.9, -0.6], 30, dtype=np.float32)
    policy = self.hand_policy(
      goal=lambda _, time: tf.gather(path, time[:, None] + 1 + tf.range(5))
    )
    env, frames = envs.Tabletop(max_steps=20, seed=1), []
    py_policy = py_tf_eager_policy.PyTFEagerPolicy(policy)
    driver = py_driver.PyDriver(env, py_policy, [frames.append], max_episodes=2)
    driver.run(env.reset(), py_policy.get_initial_state(1))
    for episode in relabel.Episodes.from_trajectory(frames):
      hand = episode.observation[10:, 2:4]
      self.assertLess(np.abs(hand - path[10:21]).mean(), 0.03)

  def test_a_goal_variable_unbatched_steps_and_saving(self):
    goal = tf.Variable([9.0, 9.0])
    policy = self.hand_policy(goal=goal)
    first = envs.Tabletop(seed=0).reset()
    self.assertGreater(
      min(policy.action(first, policy.get_initial_state(None)).action), 0
    )
    goal.assign([-9, -9])
    folder = self.create_tempdir().full_path
    policy_saver.PolicySaver(policy).save(folder)
    batch = tf.nest.map_structure(lambda x: tf.constant(x[None]), first)
    for each in (policy, tf.saved_model.load(folder)):
      self.assertLess(
        np.max(each.action(batch, each.get_initial_state(1)).action), 0
      )

  def test_an_override_is_taken_and_both_actions_are_recorded(self):
    asked = []

    def joystick(observation, planned):
      asked.append((observation, planned))
      return [7, -0.5] if len(asked) % 3 == 0 else None

    env, frames = envs.Tabletop(max_steps=6, seed=0), []
    policy = py_tf_eager_policy.PyTFEagerPolicy(
      self.hand_policy(override=joystick)
    )
    driver = py_driver.PyDriver(env, policy, [frames.append], max_episodes=2)
    driver.run(env.reset(), policy.get_initial_state(1))
    episodes = relabel.Episodes.from_trajectory(frames)
    is_step = episodes.step_type != 2
    action = episodes.action[is_step]
    info = {name: x[is_step] for name, x in episodes.policy_info.items()}
    self.assertEqual(info['overridden'].tolist(), [0, 0, 1] * 4)
    seen, planned = map(np.array, zip(*asked, strict=True))
    np.testing.assert_array_equal(seen, episodes.observation[is_step])
    np.testing.assert_array_equal(info['planned_action'], planned)
    planned[2::3] = 1, -0.5
    np.testing.assert_array_equal(action, planned)

  @parameterized.parameters(([0], 'shapes'), ([np.nan, 0], 'NaN'))
  def test_a_bad_override(self, answer, message):
    policy = self.hand_policy(override=lambda *_: answer, horizon=1)
    with self.assertRaisesRegex(tf.errors.OpError, message):
      learned.collect(policy, envs.Tabletop(), 1)

  def test_its_state_equals_the_windows_of_what_happened(self):
    model, episodes = linear.model(), linear.episodes({-1: 0.3}, 2, steps=10)
    taken = iter(episodes.action[episodes.step_type != 2])
    policy = _CEM(model, *_specs(4), override=lambda *_: next(taken), seed=0)
    state, states = policy.get_initial_state(1), []
    for kind, observation in zip(
      episodes.step_type, episodes.observation, strict=True
    ):
      now = time_step.restart(observation[None], 1)
      state = policy.action(now._replace(step_type=kind[None]), state).state
      states += [state] * int(kind != 2)
    got = tf.nest.map_structure(lambda *rows: np.concatenate(rows), *states)
    windows = planning.Windows(episodes, history=2)
    past = np.concatenate(
      [windows.past_observations, windows.observation[:, None]], 1
    )
    np.testing.assert_allclose(
      got['past_changes'], np.diff(past, axis=1), atol=1e-6
    )
    np.testing.assert_array_equal(got['past_actions'], windows.past_actions)
    np.testing.assert_array_equal(got['past_mask'], windows.past_mask)
    np.testing.assert_allclose(
      got['latent'], model.infer(windows).mean, atol=1e-2
    )

    # Going on from stored frames is the same as having got there.
    now = time_step.restart(windows.observation, len(windows))
    now = now._replace(step_type=np.int32(windows.time > 0))
    policy = _CEM(model, *_specs(4), seed=0)
    resumed = policy.action(now, policies.state_at(policy, windows)).state
    for name in got.keys() - {'action', 'guess'}:
      np.testing.assert_allclose(
        resumed[name], got[name], 1e-3, 1e-2, err_msg=name
      )

  def test_refuses_coordinates_that_float32_blurs(self):
    model, episodes = planning.Dynamics(history=0), linear.episodes()
    model.fit(
      episodes.replace(observation=episodes.observation + np.full(4, 5e6)),
      steps=1,
    )
    with self.assertRaisesRegex(relabel.InputError, 'Subtract an origin'):
      _CEM(model, *_specs(4))

  def test_a_known_task_and_a_later_fit(self):
    model, episodes = planning.Dynamics(history=0, seed=0), linear.episodes()
    model.fit(episodes, steps=1)
    policy = _SHOOTING(model, *_specs(4), layout=linear.LAYOUT, task=7, seed=0)
    model.fit(episodes, steps=30)
    start = episodes.observation[:3]
    state = policy.action(
      time_step.restart(start, 3), policy.get_initial_state(3)
    ).state
    np.testing.assert_array_equal(state['latent'][0], model.latents[7].mean)
    plan = policy.plan(start)
    predicted, _ = model.predict(start, plan.actions, latent=state['latent'])
    np.testing.assert_allclose(plan.observations, predicted, atol=1e-6)
    gaps = np.linalg.norm(predicted[..., :2] - predicted[..., 2:], axis=-1)
    np.testing.assert_allclose(plan.cost, gaps.sum(axis=1), rtol=1e-5)


if __name__ == '__main__':
  absltest.main()
