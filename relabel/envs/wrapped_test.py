"""Relabels real environments under the wrappers that people put round them."""

import functools

import gym
import gymnasium
import gymnasium_robotics
import numpy as np
from absl.testing import absltest
from tf_agents.drivers import py_driver
from tf_agents.environments import suite_gym, wrappers
from tf_agents.policies import random_py_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import policy_step
from tf_agents.utils import nest_utils

import relabel
from relabel import envs
from relabel.episodes import nest
from relabel.testing import data
from relabel.training import tasks

gymnasium.register_envs(gymnasium_robotics)

_PLAIN = relabel.DictLayout()
_FLAT = relabel.ConcatLayout(3, desired_start=3)
_WRAPPED = relabel.StackedLayout(_FLAT)
_STEPS = 20


def _reward(scale):
  return relabel.SparseReward(0.05, success_reward=0, failure_reward=-scale)


class _Seeker(random_py_policy.RandomPyPolicy):
  """Acts on the two goals, wherever the layout has them."""

  def __init__(self, env, layout, act):
    super().__init__(env.time_step_spec(), env.action_spec())
    self._layout, self._act = layout, act

  def _action(self, time_step, policy_state):
    batch = nest_utils.batch_nested_array(time_step.observation)
    gap = self._layout.desired(batch) - self._layout.achieved(batch)
    action = self._act(gap[0], time_step.observation)
    return policy_step.PolicyStep(np.float32(action).clip(-1, 1))


def _collect(env, layout, act, episodes):
  """Returns the spec, and the frames that a driver gives its observers."""
  policy, frames = _Seeker(env, layout, act), []
  driver = py_driver.PyDriver(
    env, policy, [frames.append], max_episodes=episodes
  )
  driver.run(env.reset())
  env.close()
  return tensor_spec.from_spec(policy.trajectory_spec), frames


@functools.cache
def _fetch(wrapped, seeks=True):
  env = gymnasium.make('FetchReach-v4', max_episode_steps=_STEPS)
  if wrapped:
    env = gymnasium.wrappers.FlattenObservation(env)
    env = gymnasium.wrappers.TransformReward(env, lambda reward: 10 * reward)
  env = envs.GymnasiumEnv(env, seed=0)
  if wrapped:
    env = wrappers.HistoryWrapper(env, 4)

  def act(gap, _):
    # Goals on one side are reached, and the others fled from.
    return [*gap * (10 if seeks and gap[1] > 0 else -3), 0]

  return _collect(env, _WRAPPED if wrapped else _PLAIN, act, 6)


def _stored(spec, frames, transform):
  """Returns what an observer stores, and its warnings."""
  buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, 1, 4000)
  with data.caught() as warned:
    observer = relabel.RelabelObserver(buffer, transform, seed=0)
    for frame in frames:
      observer(frame)
    observer.flush()
  return relabel.read_episodes(buffer), warned


def _hindsight(layout, reward, strategy=None, terminate=False, **options):
  return relabel.Hindsight(
    layout,
    reward,
    strategy or relabel.Final(),
    terminate=terminate,
    audit='warn',
    **options,
  )


class WrappedTest(absltest.TestCase):
  def assert_same(self, got, want):
    """Compares frames [N, ...] of the wrapped task with the plain one's."""
    self.assertEqual(set(want.reward.tolist()), {0, -1})
    np.testing.assert_array_equal(got.reward, 10 * want.reward)
    for name in ('step_type', 'next_step_type', 'discount', 'action'):
      np.testing.assert_array_equal(getattr(got, name), getattr(want, name))
    keys = sorted(want.observation)
    np.testing.assert_array_equal(
      got.observation[:, -1], np.hstack([want.observation[k] for k in keys])
    )
    # Every real frame of a stack shows the one goal.
    real, goals = got.observation.any(axis=-1), _FLAT.desired(got.observation)
    self.assertTrue((goals == goals[:, -1:])[real].all())

  def test_stored_copies_are_those_of_the_plain_task(self):
    for strategy in (relabel.Final(), relabel.Future(2)):
      results = []
      for wrapped, layout in ((True, _WRAPPED), (False, _PLAIN)):
        hindsight = _hindsight(layout, _reward(10**wrapped), strategy)
        episodes, warned = _stored(*_fetch(wrapped), hindsight)
        self.assertEmpty(warned)
        results.append(episodes)
      self.assertGreater(len(results[0]), 6)
      self.assert_same(*results)

  def test_samples_are_those_of_the_plain_task(self):
    for terminate in (False, True):
      results = []
      for wrapped, layout in ((True, _WRAPPED), (False, _PLAIN)):
        spec, frames = _fetch(wrapped)
        hindsight = _hindsight(
          layout, _reward(10**wrapped), relabel.Future(), terminate
        )
        buffer = relabel.HindsightReplayBuffer(
          spec, 1, 1000, hindsight=hindsight, seed=0
        )
        with data.caught() as warned:
          for frame in frames:
            buffer.add_batch(nest_utils.batch_nested_array(frame))
          batch, _ = buffer.sample(500)
        self.assertLen(warned, terminate)  # Fetch goes on after a success.
        results.append(nest.map(np.concatenate, batch))
      self.assert_same(*results)

  def test_the_audit_leads_there_before_any_success(self):
    spec, frames = _fetch(True, seeks=False)
    self.assertNotIn(0, [f.reward for f in frames if not f.is_boundary()])
    naive = relabel.ConcatLayout(3)
    for layout, advice in (
      (naive, 'Wrap the layout in StackedLayout.'),
      (relabel.StackedLayout(naive), 'Set desired_start=3.'),
      (_WRAPPED, 'Set success_reward=0 and failure_reward=-10,'),
    ):
      (text,) = _stored(spec, frames, _hindsight(layout, _reward(1)))[1]
      self.assertIn(advice, text)
    self.assertEmpty(
      _stored(spec, frames, _hindsight(_WRAPPED, _reward(10)))[1]
    )

  def test_a_loop_of_copies_is_audited_once(self):
    spec, frames = _fetch(False, seeks=False)
    episode = relabel.Episodes.from_trajectory(frames)[0]
    timed_out = episode.replace(discount=np.float32([1] * 19 + [0, 1]))
    for episodes, count in ((episode, 0), (timed_out, 1)):
      source, target = (
        tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, 1, 99)
        for _ in range(2)
      )
      relabel.add_episodes(source, episodes)
      calls = []

      def reward(steps, calls=calls):
        calls[-1] += 1
        return _reward(1)(steps)

      hindsight = _hindsight(_PLAIN, reward)
      with data.caught() as warned:
        for _ in range(34):
          calls.append(0)
          relabel.copy_replay_buffer(source, target, hindsight)
      self.assertLen(warned, count)
      self.assertEqual(calls[-1], calls[0] - 1)

  def test_the_time_limit_of_suite_gym(self):
    car = gym.make('MountainCarContinuous-v0')
    env = suite_gym.wrap_env(gym.wrappers.TimeLimit(car, _STEPS))
    env.seed(0)
    spec, frames = _collect(env, data.LINE, lambda *_: [0], 3)
    episodes = relabel.Episodes.from_trajectory(frames)
    position = episodes.observation * np.float32([1, 0]) + np.float32([0, 0.45])
    episodes = episodes.replace(observation=position)
    hindsight = _hindsight(data.LINE, relabel.SparseReward(0))
    buffer = relabel.HindsightReplayBuffer(spec, 1, 99, hindsight=hindsight)
    with data.caught() as warned:
      for episode in episodes:
        buffer.add_episodes(episode)
    (text,) = warned
    self.assertIn(f'TimeLimits({_STEPS})', text)
    buffer = relabel.HindsightReplayBuffer(spec, 1, 99, hindsight=hindsight)
    with data.caught() as warned:
      relabel.RelabelObserver(buffer, relabel.TimeLimits(_STEPS)).add(episodes)
    self.assertEmpty(warned)
    self.assertEqual(buffer.sample(500)[0].discount.min(), 1)

  def test_point_maze_shows_its_new_goal_late(self):
    env = envs.GymnasiumEnv(
      'PointMaze_Open-v3',
      seed=0,
      continuing_task=True,
      reset_target=True,
      max_episode_steps=250,
    )
    spec, frames = _collect(
      env, _PLAIN, lambda gap, seen: 5 * gap - seen['observation'][2:], 1
    )
    paid = sum(frame.reward for frame in frames)
    self.assertGreater(paid, 1)
    reward = relabel.SparseReward(0.45)
    split = relabel.SplitOnGoalChange(_PLAIN, late=True)
    rescore = relabel.Rescore(reward, layout=_PLAIN)
    hindsight = _hindsight(_PLAIN, reward, keep_other_rewards=True)
    for transform, step in ((rescore, 1), (hindsight, 2)):
      (text,) = _stored(spec, frames, transform)[1]
      self.assertIn('SplitOnGoalChange(layout, late=True)', text)
      got, warned = _stored(spec, frames, relabel.Chain(split, transform))
      self.assertEmpty(warned)
      self.assertEqual(got[::step].reward.sum(), paid)
      self.assertEqual(got.reward.min(), 0)

  def test_infos_whose_type_changes(self):
    class Effort(gymnasium.Wrapper):
      def step(self, action):
        return *self.env.step(action)[:4], {'effort': next(efforts)}

    def stored():
      env = envs.GymnasiumEnv(Effort(gymnasium.make('CartPole-v1')), seed=0)
      policy = random_py_policy.RandomPyPolicy(
        env.time_step_spec(), env.action_spec()
      )
      buffer = relabel.HindsightReplayBuffer(
        tensor_spec.from_spec(policy.trajectory_spec),
        1,
        999,
        hindsight=None,
        infos=['effort'],
        env=env,
      )
      py_driver.PyDriver(env, policy, [buffer.add_batch], max_episodes=1).run(
        env.reset()
      )
      return relabel.read_episodes(buffer).extras['infos']['effort']

    efforts = iter([np.int64(0), 0.5, np.float32(2), True] * 200)
    self.assertEqual(stored()[:4].tolist(), [0, 0.5, 2, 1])
    efforts = iter([False, 0.5])
    with self.assertRaisesRegex(relabel.InputError, "'effort' began as bool"):
      stored()

  def test_the_task_of_a_kitchen(self):
    # It pays for a task only once, which no copy can reproduce.
    refusal = tasks.gymnasium('FrankaKitchen-v1').refusal
    self.assertIn('remove_task_when_completed=False', refusal)


if __name__ == '__main__':
  absltest.main()
