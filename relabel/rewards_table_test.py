"""Runs every kind of reward against everything that takes a reward.

Each consumer returns the steps that it paid, and what it paid for them. The
test compares that with the same reward, called on those steps by themselves.
"""

import functools

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import learned, multitask, planning
from relabel.episodes import assembly
from relabel.goals import source
from relabel.testing import linear

# isort: split
import tensorflow as tf
from tf_agents.specs import array_spec, tensor_spec
from tf_agents.trajectories import time_step, trajectory

_LAYOUT, _NEAR, _STEPS = linear.LAYOUT, 0.3, 6
_OBSERVATION = array_spec.ArraySpec((4,), np.float32)
_ACTION = array_spec.BoundedArraySpec((2,), np.float32, -1, 1)


def _walks():
  """Returns random walks, each of which passes its goal halfway."""
  episodes = linear.episodes({0: 0.3}, count=8, steps=_STEPS)
  rows = episodes.observation.copy()
  rows[:, 2:] = rows[episodes.starts + 3, :2].repeat(_STEPS + 1, axis=0)
  return episodes.replace(observation=rows)


_WALKS = _walks()


def _near(achieved, desired):
  return np.linalg.norm(achieved - desired, axis=-1) <= _NEAR


class _Point(gymnasium.Env):
  def compute_reward(self, achieved_goal, desired_goal, info):
    return _near(achieved_goal, desired_goal) - 1.0


def _function(steps):
  success = _near(steps.achieved_goal, steps.desired_goal)
  return success - 0.1 * np.abs(steps.action).sum(axis=1), success


def _fitted(model, *data):
  model.fit(*data, steps=2, held_out=0)
  return model


_REWARDS = {
  'SparseReward': lambda: relabel.SparseReward(_NEAR),
  'DistanceReward': lambda: relabel.DistanceReward(tolerance=_NEAR),
  'ObservationReward': lambda: relabel.ObservationReward(
    lambda obs: float(_near(obs[:2], obs[2:]))
  ),
  'GoalEnvReward': lambda: relabel.GoalEnvReward(_Point()),
  'function': lambda: _function,
  'GoalClassifier': lambda: _fitted(
    learned.GoalClassifier(layout=_LAYOUT, seed=0), _WALKS
  ),
  'Discriminator': lambda: _fitted(
    learned.Discriminator(seed=0), _WALKS[:4], _WALKS[4:]
  ),
}


def _score(reward, before, action, after):
  """Returns the rewards and successes of steps, each as an episode."""
  episodes = assembly.from_steps(
    np.ones(len(before), int),
    observation=np.stack([before, after], axis=1).reshape(-1, 4),
    action=action,
    reward=np.zeros(len(before), np.float32),
  )
  steps = relabel.Steps(
    source.EpisodeSource(episodes, _LAYOUT), episodes.starts
  )
  return reward(steps)


def _steps_of(episodes):
  frame = (episodes.step_type != 2).nonzero()[0]
  rows, action = episodes.observation, episodes.action[frame]
  return rows[frame], action, rows[frame + 1], episodes.reward[frame]


@functools.cache
def _task(name):
  """Returns a reward, and walks whose stored rewards are its own."""
  reward, stored = _REWARDS[name](), np.zeros_like(_WALKS.reward)
  stored[_WALKS.step_type != 2], _ = _score(reward, *_steps_of(_WALKS)[:3])
  return reward, _WALKS.replace(reward=stored)


def _rules(reward):
  return relabel.Hindsight(_LAYOUT, reward, relabel.Future(), terminate=False)


def _move(now, action):
  return now + tf.pad(0.3 * action, [[0, 0], [0, 2]])


def _hindsight(reward, episodes):
  result = relabel.apply(_rules(reward), episodes, seed=0)
  return _steps_of(result[result.facts['id'] != result.facts['source_id']])


def _rescore(reward, _):
  rescore = relabel.Rescore(reward, layout=_LAYOUT)
  return _steps_of(relabel.apply(rescore, _WALKS))


def _replay_buffer(reward, episodes):
  now = time_step.time_step_spec(_OBSERVATION)
  spec = trajectory.Trajectory(
    now.step_type, _OBSERVATION, _ACTION, (), *now[:3]
  )
  buffer = relabel.HindsightReplayBuffer(
    tensor_spec.from_spec(spec), 1, 99, hindsight=_rules(reward), seed=0
  )
  buffer.add_episodes(episodes)
  batch, _ = buffer.sample(32)
  rows = batch.observation
  return rows[:, 0], batch.action[:, 0], rows[:, 1], batch.reward[:, 0]


def _transitions(batch):
  return batch.observation, batch.action, batch.next_observation, batch.reward


def _goal_buffer(reward, episodes):
  buffer = relabel.GoalBuffer(99, _rules(reward), seed=0)
  buffer.add_episodes(episodes)
  return _transitions(buffer.sample(32))


def _goal_sampler(reward, episodes):
  batch = relabel.GoalSampler(
    episodes,
    {'goal': relabel.Future()},
    reward=reward,
    layout=_LAYOUT,
    terminate=False,
    seed=0,
  ).sample(32)
  goal = batch.goals['goal']
  before, after = (
    np.hstack([rows[:, :2], goal.observation[:, :2]])
    for rows in (batch.observation, batch.next_observation)
  )
  return before, batch.action, after, goal.reward


def _task_buffer(reward, _):
  buffer = multitask.TaskBuffer(
    99, context_reward=reward, layout=_LAYOUT, next_observation=True, seed=0
  )
  buffer.add(_WALKS)
  before, action, paid, after = np.hsplit(
    buffer.sample_context(0, 32)[0], [4, 6, 7]
  )
  return before, action, after, paid[:, 0]


def _hierarchy_buffer(reward, episodes):
  buffer = multitask.HierarchyBuffer(
    99,
    _LAYOUT,
    reward,
    period=2,
    subgoal=lambda x: -x.observation[:, 2:],
    seed=0,
  )
  buffer.add(episodes)
  return _transitions(buffer.sample_low(32, relabel_probability=0.5))


def _planner(make, reward, episodes):
  specs = time_step.time_step_spec(_OBSERVATION), _ACTION
  policy = make(_move, *specs, reward=reward, layout=_LAYOUT, horizon=1, seed=0)
  before = episodes.observation[::4].copy()
  before[::2, 2:] += 1  # These goals are out of reach.
  plan = policy.plan(before)
  return before, plan.actions[:, 0], plan.observations[:, 0], -plan.cost


def _imagine(reward, episodes):
  return _steps_of(
    planning.imagine(
      _move, episodes, 16, horizon=2, reward=reward, layout=_LAYOUT, seed=0
    )
  )


_CONSUMERS = {
  'Hindsight': _hindsight,
  'Rescore': _rescore,
  'HindsightReplayBuffer': _replay_buffer,
  'GoalBuffer': _goal_buffer,
  'GoalSampler': _goal_sampler,
  'TaskBuffer': _task_buffer,
  'HierarchyBuffer': _hierarchy_buffer,
  'RandomShooting': functools.partial(_planner, planning.RandomShooting),
  'CrossEntropy': functools.partial(_planner, planning.CrossEntropyMethod),
  'imagine': _imagine,
}


class RewardsTableTest(parameterized.TestCase):
  @parameterized.product(kind=[*_REWARDS], consumer=[*_CONSUMERS])
  def test_steps_are_paid_by_the_reward(self, kind, consumer):
    reward, episodes = _task(kind)
    *steps, paid = _CONSUMERS[consumer](reward, episodes)
    self.assertGreater(np.ptp(paid), 0)
    np.testing.assert_allclose(paid, _score(reward, *steps)[0], atol=1e-5)

  @parameterized.parameters(*_REWARDS)
  def test_time_limits_keep_only_successes_as_terminations(self, kind):
    reward, _ = _task(kind)
    rows, last = _WALKS.observation.copy(), _WALKS.boundaries - 1
    rows[last[::2] + 1, :2] = rows[last[::2], 2:]  # These end at their goal.
    discount = _WALKS.discount.copy()
    discount[last] = 0
    result = relabel.apply(
      relabel.TimeLimits(_STEPS, reward, layout=_LAYOUT),
      _WALKS.replace(observation=rows, discount=discount),
    )
    _, success = _score(reward, rows[last], _WALKS.action[last], rows[last + 1])
    np.testing.assert_array_equal(result.discount[last] == 0, success)


if __name__ == '__main__':
  absltest.main()
