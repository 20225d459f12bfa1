"""Tests of tasks that never end, single steps and infos, under real drivers."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import (
  batched_py_environment,
  py_environment,
  tf_py_environment,
)
from tf_agents.policies import random_py_policy, random_tf_policy
from tf_agents.replay_buffers import py_uniform_replay_buffer
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step
from tf_agents.utils import common

import relabel
from relabel.testing import data, reference


class Chase(py_environment.PyEnvironment):
  """Counts up. Each goal that it reaches moves `gap` further on."""

  def __init__(self, gap=3, late=False, limit=None):
    super().__init__(handle_auto_reset=True)
    self._gap, self._late, self._limit = gap, late, limit

  def observation_spec(self):
    return array_spec.ArraySpec((2,), np.float32)

  def action_spec(self):
    return array_spec.BoundedArraySpec((), np.int32, 0, 2)

  def get_info(self):
    return {'effort': self._state / 2} if self._state else {}

  def _reset(self):
    self._state, self._goal = 0, self._gap
    return time_step.restart(np.float32([0, self._goal]))

  def _step(self, action):
    self._state, old = self._state + 1, self._goal
    self._goal += self._gap * (self._state == old)
    observation = np.float32([self._state, old if self._late else self._goal])
    over = self._state == self._limit
    make = time_step.truncation if over else time_step.transition
    return make(observation, float(self._state == old))


def _policy(env):
  return random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec(), seed=0
  )


def _drive(env, observers, steps):
  driver = py_driver.PyDriver(env, _policy(env), observers, max_steps=steps)
  return driver.run(env.reset())[0]


def _buffer():
  spec = _policy(Chase()).trajectory_spec
  return py_uniform_replay_buffer.PyUniformReplayBuffer(spec, 1000)


def _effort(steps):
  effort = steps.extras()['infos']['effort']
  return -effort, np.zeros(len(effort), bool)


class EndlessTest(parameterized.TestCase):
  def test_reset_keeps_the_last_step(self):
    buffer = _buffer()
    observer = relabel.RelabelObserver(buffer)
    last = _drive(Chase(), [observer], 3)
    with self.assertRaisesRegex(relabel.InputError, 'must be a TimeStep'):
      observer.reset(last_step=(last, ()))
    observer.reset(last._replace(observation=np.float64(last.observation)))
    episodes = relabel.read_episodes(buffer)
    self.assertEqual(episodes.observation[:, 0].tolist(), [0, 1, 2, 3])
    self.assertEqual(episodes.reward.tolist(), [0, 0, 1, 0])

  @parameterized.product(late=[False, True], limit=[None, 7])
  def test_online_pieces_are_those_of_a_file(self, late, limit):
    env = batched_py_environment.BatchedPyEnvironment(
      [Chase(gap, late, limit) for gap in (2, 3, 5)], multithreading=False
    )
    split = relabel.SplitOnGoalChange(data.LINE, late=late)
    buffer, frames = _buffer(), []
    observer = relabel.RelabelObserver(buffer, relabel.Chain(split))
    last = _drive(env, [observer, frames.append], 50)
    self.assertGreater(len(relabel.read_episodes(buffer)), 12)
    observer.close(last)
    whole = relabel.Episodes.from_trajectory(frames, last_step=last)
    online, offline = [
      [reference.plain(piece[:-1]) for piece in reference.unpack(episodes)]
      for episodes in (
        relabel.read_episodes(buffer),
        relabel.apply(split, whole),
      )
    ]
    self.assertCountEqual(online, offline)
    pieces = relabel.read_episodes(buffer)
    score = relabel.Rescore(relabel.SparseReward(0), layout=data.LINE)
    np.testing.assert_equal(relabel.apply(score, pieces).reward, pieces.reward)


class SingleStepsTest(parameterized.TestCase):
  @parameterized.product(num_steps=[None, 1], hindsight=[False, True])
  def test_never_a_boundary(self, num_steps, hindsight):
    episodes, buffer = data.lines([0, 1], [10, 11, 12]), _buffer()
    if hindsight:
      buffer = relabel.HindsightReplayBuffer(
        buffer.data_spec, 1, 100, hindsight=None, seed=0
      )
    relabel.add_episodes(buffer, episodes)
    dataset = relabel.as_dataset(buffer, 200, num_steps)
    batches = [next(iter(dataset)), next(iter(dataset.prefetch(1)))]
    batches += [buffer.sample(200, num_steps)] if hindsight else []
    for steps, info in batches:
      outer = (200, 1) if num_steps else (200,)
      self.assertEqual(steps.observation.shape, (*outer, 2))
      states = np.ravel(steps.observation[..., 0])
      self.assertEqual(set(states), {0, 10, 11})
      np.testing.assert_equal(np.asarray(info.mask), np.ones((200, 1)))


class InfosTest(parameterized.TestCase):
  def buffer(self, rows=1, **options):
    return relabel.HindsightReplayBuffer(
      _buffer().data_spec,
      rows,
      30,
      hindsight=None,
      rescore=relabel.Rescore(_effort),
      infos=['effort'],
      **options,
    )

  def check(self, buffer):
    windows, _ = buffer.sample(100)
    np.testing.assert_equal(
      windows.reward[:, 0], -windows.observation[:, 1, 0] / 2
    )

  def test_in_a_graph_and_through_a_checkpoint(self):
    env = tf_py_environment.TFPyEnvironment(
      batched_py_environment.BatchedPyEnvironment(
        [Chase(limit=4), Chase(limit=7)], multithreading=False
      )
    )
    buffer, restored = self.buffer(2, env=env), self.buffer(2, env=env)
    policy = random_tf_policy.RandomTFPolicy(
      env.time_step_spec(), env.action_spec()
    )
    driver = dynamic_step_driver.DynamicStepDriver(
      env, policy, [buffer.add_batch], num_steps=101
    )
    common.function(driver.run)()
    self.check(buffer)
    path = tf.train.Checkpoint(b=buffer).save(self.create_tempdir().full_path)
    tf.train.Checkpoint(b=restored).restore(path)
    self.check(restored)
    self.assertIn('effort', relabel.read_episodes(restored).extras['infos'])

  def test_through_an_observer(self):
    env, buffer = Chase(limit=4), self.buffer()
    with self.assertRaisesRegex(relabel.InputError, 'env='):
      _drive(env, [relabel.RelabelObserver(buffer)], 9)
    _drive(env, [relabel.RelabelObserver(buffer, env=env, infos=['effort'])], 9)
    self.check(buffer)

  def test_errors(self):
    env = Chase()
    with self.assertRaisesRegex(relabel.InputError, 'pass both'):
      relabel.RelabelObserver(_buffer(), infos=['effort'])
    observer = relabel.RelabelObserver(_buffer(), env=env, infos=['speed'])
    with self.assertRaisesRegex(relabel.InputError, 'that the driver runs'):
      _drive(Chase(), [observer], 2)
    with self.assertRaisesRegex(relabel.InputError, "no 'speed', only.*effort"):
      _drive(env, [observer], 2)


if __name__ == '__main__':
  absltest.main()
