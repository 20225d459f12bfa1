"""Compares a planner's costs with the same rewards on stored steps."""

import functools

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import learned, planning
from relabel.episodes import assembly, nest
from relabel.planning import planned_steps, reports
from relabel.testing import linear

# isort: split
import tensorflow as tf
from tf_agents.policies import policy_saver
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step

_ACTION = array_spec.BoundedArraySpec((2,), np.float32, -1, 1)
_PARTS = relabel.DictLayout(['x', 'y'], ['to_x', 'to_y'])
_OFFSET = relabel.OffsetLayout(relabel.ConcatLayout(2), 2)


class Polar:
  """[x, y, distance, unused, goal]; goals are compared after a tanh."""

  def achieved(self, observation):
    return np.tanh(observation[:, :2])

  def desired(self, observation):
    return observation[:, 4:]

  def set_goal(self, observation, goal):
    observation[:, 4:] = goal
    observation[:, 2] = np.linalg.norm(observation[:, :2] - goal, axis=1)
    return observation


def _move(now, action):
  return now + tf.pad(0.2 * action, [[0, 0], [0, now.shape[1] - 2]])


def _planner(like, model=_move, make=planning.RandomShooting, **options):
  spec = nest.map(lambda x: array_spec.ArraySpec(x.shape[1:], x.dtype), like)
  return make(model, time_step.time_step_spec(spec), _ACTION, seed=0, **options)


def _walks(form='plain', count=4):
  episodes = linear.episodes({-1: 0.2}, count, steps=10)
  rows = episodes.observation
  wide = np.hstack([rows[:, :2], rows[:, 2:] - rows[:, :2], rows[:, 2:]])
  parts = dict(zip(('x', 'y', 'to_x', 'to_y'), np.hsplit(rows, 4), strict=True))
  forms = {'plain': rows, 'wide': wide, 'parts': parts}
  return episodes.replace(observation=forms[form])


def _earned(reward, layout, start, plan, goal):
  """Stores the plans as episodes under the goal, and has `Rescore` pay them."""
  count, horizon, _ = plan.actions.shape
  first = nest.map(lambda x: x[:, None], start)
  both = zip(nest.flatten(first), nest.flatten(plan.observations), strict=True)
  rows = nest.pack(start, [np.vstack(np.hstack(pair)) for pair in both])
  goals = nest.map(lambda x: x.repeat(horizon + 1, 0), goal)
  episodes = assembly.from_steps(
    np.full(count, horizon),
    observation=layout.set_goal(rows, goals),
    action=np.vstack(plan.actions),
    reward=np.zeros(count * horizon, np.float32),
  )
  scored = relabel.apply(relabel.Rescore(reward, layout=layout), episodes)
  return scored.reward.reshape(count, -1)[:, :-1].sum(axis=1)


def _in_numpy(steps):
  seen = steps.observation(-1)[:, 2] + steps.observation(2)[:, 3] + steps.time
  gap = np.abs(steps.achieved_goal - steps.desired_goal).sum(axis=1)
  return seen - gap + steps.action[:, 0], gap < 0.1


def _in_tensorflow(steps):
  return tf.convert_to_tensor(steps.observation()[:, 2]), steps.time < 0


def _fitted(make, *others, **options):
  model = make(seed=0, **options)
  model.fit(_walks('wide'), *others, steps=2, held_out=0)
  return model


class CostTest(parameterized.TestCase):
  def check(self, policy, reward, layout, episodes):
    start = nest.take(episodes.observation, episodes.starts)
    goal = layout.achieved(nest.take(episodes.observation, episodes.starts + 2))
    plan = policy.plan(start, goal)
    earned = _earned(reward, layout, start, plan, goal)
    np.testing.assert_allclose(-plan.cost, earned, atol=1e-4)

  @parameterized.parameters(
    (lambda: relabel.SparseReward(0.2, [1], 3, -1), _OFFSET, set()),
    (lambda: _in_tensorflow, _OFFSET, set()),
    (lambda: _in_tensorflow, Polar(), {'layout'}),
    (lambda: _in_numpy, _OFFSET, {'reward'}),
    (lambda: _in_numpy, Polar(), {'layout', 'reward'}),
    (lambda: _fitted(learned.GoalClassifier, layout=_OFFSET), _OFFSET, set()),
    (
      lambda: _fitted(
        learned.Discriminator, _walks('wide'), use_action=True, use_time=True
      ),
      _OFFSET,
      set(),
    ),
  )
  def test_a_plan_costs_what_its_steps_earn(self, make, layout, called):
    episodes, reward = _walks('wide'), make()
    policy = _planner(
      episodes.observation, reward=reward, layout=layout, horizon=3
    )
    self.check(policy, reward, layout, episodes)
    self.assertEqual(policy._planner.callbacks.names, called)

  def test_a_classifier_with_a_network_for_each_goal(self):
    rows = _walks().observation.copy()
    rows[:, 3] = np.arange(len(rows)) // 11 % 2
    episodes = _walks().replace(observation=rows)
    reward = learned.GoalClassifier(goal_index=3, num_goals=2, seed=0)
    reward.fit(episodes, [rows[:11], rows[11:22]], steps=1, held_out=0)
    layout = relabel.ConcatLayout(1, desired_start=2)
    policy = _planner(rows, reward=reward, layout=layout, horizon=2)
    self.check(policy, reward, layout, episodes)

  def test_nested_goals(self):
    episodes = _walks('parts')
    model = planning.Dynamics(layout=_PARTS, history=0, seed=0)
    model.fit(episodes, steps=2)
    planner = functools.partial(
      _planner, episodes.observation, model, horizon=2
    )
    sparse = relabel.SparseReward({'x': 0.2, 'y': np.inf})
    for reward in (sparse, relabel.DistanceReward()):
      policy = planner(reward=reward)
      self.check(policy, reward, _PARTS, episodes)
      self.assertEmpty(policy._planner.callbacks.names)
    imagined = planning.imagine(
      model, episodes, 3, horizon=2, policy=policy, reward=sparse, seed=0
    )
    goals = imagined.observation['to_x'].reshape(3, 3)
    np.testing.assert_array_equal(goals, goals[:, [0, 0, 0]])
    windows = planning.Windows(episodes, 2)[[0, 9]]
    for find in (reports.own_goals, reports.achieved_goals):
      arrays = reports.plans(policy, windows, find(windows, _PARTS))
      self.assertEqual(arrays['goals'].shape, (2, 2))
    start = nest.take(episodes.observation, np.arange(1))
    fixed = planner(goal={'x': tf.Variable([9.0]), 'y': [[1], [2]]})
    moving = planner(goal=lambda now, _: {'x': now['x'] + 9, 'y': now['y']})
    for each in (fixed, moving):
      self.assertBetween(each.plan(start).cost[0], 15, 22)
    with self.assertRaisesRegex(relabel.InputError, 'has the parts'):
      policy.plan(start, [[0, 0]])

  def test_a_stack_stays_in_the_graph_and_a_flag_does_not(self):
    class Flagged(relabel.ConcatLayout):
      def achieved(self, observation):
        return observation[:, :2] + (observation[:, 2:3] == 1)

    for layout, shape, called in (
      (relabel.StackedLayout(_OFFSET), (3, 6), set()),
      (Flagged(2), (6,), {'layout'}),
    ):
      like = np.zeros((0, *shape), np.float32)
      space = planned_steps.Space(layout, like, like)
      rows = np.random.default_rng(0).normal(size=(5, *shape)).astype('f4')
      flat, goal = rows.reshape(5, -1), np.ones((5, 2), np.float32)
      np.testing.assert_array_equal(space.achieved(flat), layout.achieved(rows))
      got = space.set_goal(flat, goal)
      wanted = layout.set_goal(rows.copy(), goal).reshape(5, -1)
      np.testing.assert_allclose(got, wanted, atol=1e-6)
      self.assertEqual(space.callbacks.names, called)

  def test_dynamics_predict_an_offset_and_leave_the_goal(self):
    episodes = _walks('wide')
    model = planning.Dynamics(layout=_OFFSET, history=0, seed=0)
    model.fit(episodes, steps=1)
    moves = model.network.change_scale.numpy() > 0
    self.assertEqual(moves.tolist(), [True] * 4 + [False] * 2)

  def test_imagined_frames_hold_what_a_layout_computes(self):
    imagined = planning.imagine(_move, _walks('wide'), 1, layout=Polar())
    rows = imagined.observation[1:]
    gaps = np.linalg.norm(rows[:, :2] - rows[:, 4:], axis=1)
    np.testing.assert_allclose(rows[:, 2], gaps, atol=1e-6)

  def test_only_a_planner_with_no_callback_is_saved(self):
    rows, folder = _walks('wide').observation, self.create_tempdir().full_path
    planner = functools.partial(_planner, rows, layout=_OFFSET, horizon=1)
    policy = planner(reward=_in_numpy)
    with self.assertRaisesRegex(relabel.InputError, "can't be saved.*reward"):
      policy_saver.PolicySaver(policy).save(folder)
    tf.train.Checkpoint(policy=policy).save(f'{folder}/checkpoint')
    policy = planner(reward=_fitted(learned.GoalClassifier, layout=_OFFSET))
    policy_saver.PolicySaver(policy).save(folder)
    now = time_step.restart(tf.constant(rows[:2]), 2)
    ours, loaded = (
      each.action(now, each.get_initial_state(2)).action
      for each in (policy, tf.saved_model.load(folder))
    )
    np.testing.assert_array_equal(ours, loaded)

  def test_errors_of_a_callback_arrive_as_they_are(self):
    rows = _walks().observation
    for message, reward in (
      ('no goal', _in_numpy),
      ('returned shape', lambda steps: np.abs(steps.action)),
    ):
      with self.assertRaisesRegex(relabel.InputError, message):
        _planner(rows, reward=reward, horizon=1).plan(rows[:1])


class ChangeTest(parameterized.TestCase):
  start = np.float32([[0, 0, 0.9, 0.9]])

  def planner(self, reward, layout=linear.LAYOUT, **options):
    return _planner(
      self.start, reward=reward, layout=layout, horizon=1, **options
    )

  @parameterized.parameters(abs, lambda x: np.asarray(tf.abs(x)))
  def test_a_reward_follows_what_it_closes_over(self, size):
    target = [1.0]
    policy = self.planner(lambda s: -size(s.achieved_goal[:, 0] - target[0]))
    self.assertGreater(policy.plan(self.start).actions[0, 0, 0], 0.8)
    target[0] = -1.0
    self.assertLess(policy.plan(self.start).actions[0, 0, 0], -0.8)

  def test_a_changed_tolerance_is_refused_or_followed(self):
    reward = relabel.SparseReward(0.1)
    fixed, following = self.planner(reward), self.planner(lambda s: reward(s))
    self.assertEqual(following.plan(self.start).cost, 0)
    reward.tolerance = 5.0
    with self.assertRaisesRegex(relabel.InputError, 'tolerance has changed'):
      fixed.plan(self.start)
    now = time_step.restart(tf.constant(self.start), 1)
    with self.assertRaisesRegex(relabel.InputError, 'tolerance has changed'):
      fixed.action(now, fixed.get_initial_state(1))
    self.assertEqual(following.plan(self.start).cost, -1)

  def test_a_goal_reaches_a_classifier_or_is_refused(self):
    reward = learned.GoalClassifier(layout=linear.LAYOUT, seed=0)
    reward.fit(_walks(), steps=1, held_out=0)
    self.assertEqual(reward.threshold, 0.5)
    with self.assertRaises(AttributeError):
      reward.threshold = 0.9
    adopted, given = (
      self.planner(reward, layout, goal=[-1, -1]).plan(self.start).cost
      for layout in (None, linear.LAYOUT)
    )
    self.assertEqual(adopted, given)
    reward = learned.GoalClassifier(seed=0)
    reward.fit(_walks(), self.start.repeat(9, 0), steps=1, held_out=0)
    with self.assertRaisesRegex(relabel.InputError, 'Pass a layout'):
      self.planner(reward, None, goal=[0, 0, 0, 0])
    policy = self.planner(reward)
    costs = [policy.plan(self.start, [[x, x]]).cost[0] for x in (-9, 9)]
    self.assertNotAlmostEqual(*costs, places=2)


class PointTest(absltest.TestCase):
  def reached(self, reward):
    """Returns the share of 100 goals that a point comes within 0.1 of."""
    state = np.random.default_rng(1).uniform(-1, 1, (100, 4)).astype('f4')
    policy = _planner(
      state,
      make=planning.CrossEntropyMethod,
      reward=reward,
      layout=linear.LAYOUT,
      horizon=2,
    )
    reached = np.zeros(len(state), bool)
    for _ in range(20):
      state = policy.plan(state).observations[:, 0]
      reached |= np.linalg.norm(state[:, :2] - state[:, 2:], axis=1) <= 0.1
    return reached.mean()

  def test_a_sparse_reward(self):
    self.assertGreaterEqual(self.reached(relabel.SparseReward(0.1)), 0.9)

  def test_a_sparse_reward_in_numpy(self):
    def near(obs):
      return np.linalg.norm(obs[:, :2] - obs[:, 2:], axis=1) <= 0.1

    reward = relabel.ObservationReward(near, vectorized=True)
    self.assertGreaterEqual(self.reached(reward), 0.9)

  def test_a_goal_classifier(self):
    reward = learned.GoalClassifier(
      layout=linear.LAYOUT, learning_rate=3e-3, seed=0
    )
    reward.fit(_walks(count=300), steps=400, held_out=0)
    self.assertGreaterEqual(self.reached(reward), 0.7)


if __name__ == '__main__':
  absltest.main()
