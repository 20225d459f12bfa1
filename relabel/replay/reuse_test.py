"""Tests of environments that hand out the same array again."""

import copy

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import (
  batched_py_environment,
  tf_py_environment,
  wrappers,
)
from tf_agents.policies import random_py_policy, random_tf_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.trajectories import time_step
from tf_agents.utils import common

import relabel
from relabel.testing import drivers


class Counter(drivers.Walk):
  """Counts to `length`. `arrays` maps a key to the arrays that it rotates."""

  def __init__(self, length, arrays, goals=(-1, -2)):
    super().__init__(0)
    self._length, self._goals, self._calls = length, list(goals), 0
    self._arrays = {k: np.zeros(n, np.float32) for k, n in arrays.items()}

  def _observe(self):
    observation = super()._observe()
    self._calls += 1
    for key, memory in self._arrays.items():
      array = memory[self._calls % len(memory), ...]
      array[...] = observation[key]
      observation[key] = array
    return observation

  def _reset(self):
    self._goals.reverse()
    self._state, self._goal = 0, self._goals[0]
    return time_step.restart(self._observe())

  def _step(self, action):
    self._state += 1
    goes_on = self._state < self._length
    make = time_step.transition if goes_on else time_step.truncation
    return make(self._observe(), -1.0)


class Copies(wrappers.PyEnvironmentBaseWrapper):
  def _reset(self):
    return copy.deepcopy(self._env.reset())

  def _step(self, action):
    return copy.deepcopy(self._env.step(action))


def driver_of(env, observer, steps):
  policy = random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec()
  )
  return py_driver.PyDriver(env, policy, [observer], max_steps=steps)


def states(buffer):
  episodes = relabel.read_episodes(buffer)
  return [e.observation['achieved_goal'].tolist() for e in episodes]


class ReuseTest(parameterized.TestCase):
  def setUp(self):
    self.buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
      drivers.SPEC, 1
    )
    self.observer = relabel.RelabelObserver(self.buffer)

  @parameterized.product(
    key=['achieved_goal', 'desired_goal'], batched=[False, True]
  )
  def test_raises_writes_nothing_and_copies_mend_it(self, key, batched):
    hindsight = relabel.HindsightReplayBuffer(
      drivers.SPEC, 1, 1000, hindsight=None
    )
    for buffer, observer in (
      (self.buffer, self.observer),
      (hindsight, hindsight.add_batch),
    ):
      env = Counter(100, {key: 1})
      if batched:
        env = batched_py_environment.BatchedPyEnvironment([env])
      with self.assertRaisesRegex(relabel.InputError, f'{key} in place'):
        driver_of(env, observer, 101).run(env.reset())
      self.assertEmpty(states(buffer))
      env = Copies(env)
      driver_of(env, observer, 101).run(env.reset())
      self.assertEqual(states(buffer), [list(range(101))])

  def test_in_a_graph(self):
    def collect(env):
      env = tf_py_environment.TFPyEnvironment(env)
      policy = random_tf_policy.RandomTFPolicy(
        env.time_step_spec(), env.action_spec()
      )
      driver = dynamic_step_driver.DynamicStepDriver(
        env, policy, [self.observer], num_steps=4
      )
      common.function(driver.run)(env.reset())

    # TensorFlow shares only aligned memory. Other arrays it copies in time.
    env, memory = Counter(3, {}), np.zeros(32, np.float32)
    env._arrays['achieved_goal'] = memory[-memory.ctypes.data % 64 // 4 :][:1]
    with self.assertRaisesRegex(tf.errors.OpError, 'achieved_goal in place'):
      collect(env)
    self.assertEmpty(states(self.buffer))
    collect(Copies(env))
    self.assertEqual(states(self.buffer), [[0, 1, 2, 3]])

  def test_going_on_after_the_error_writes_nothing(self):
    env = Counter(3, {'achieved_goal': 1})
    driver, raised = driver_of(env, self.observer, 1), 0
    env.reset()
    for _ in range(12):
      try:
        driver.run(env.current_time_step())
      except relabel.InputError:
        raised += 1
    self.observer.close(env.current_time_step())
    self.assertEqual(raised, 11)
    self.assertEmpty(states(self.buffer))

  @parameterized.parameters(
    ({'achieved_goal': 2, 'desired_goal': 2}, (-1, -2)),  # Two arrays in turn.
    ({'desired_goal': 1, 'task_agn_rew': 1}, (-1, -1)),  # They never change.
    ({'desired_goal': 1}, (np.nan, np.nan)),
  )
  def test_sound_environments_pass(self, arrays, goals):
    env = Counter(3, arrays, goals)
    driver_of(env, self.observer, 7).run(env.reset())
    self.assertEqual(states(self.buffer), [[0, 1, 2, 3]] * 2)


if __name__ == '__main__':
  absltest.main()
