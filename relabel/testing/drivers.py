"""A small real environment under each of TF-Agents' drivers."""

import numpy as np
import tensorflow as tf
from tf_agents.drivers import (
  dynamic_episode_driver,
  dynamic_step_driver,
  py_driver,
  tf_driver,
)
from tf_agents.environments import (
  batched_py_environment,
  py_environment,
  tf_py_environment,
)
from tf_agents.policies import random_py_policy, random_tf_policy
from tf_agents.specs import array_spec, tensor_spec
from tf_agents.train import actor
from tf_agents.trajectories import time_step
from tf_agents.utils import common

import relabel
from relabel.testing import data, reference

NAMES = (
  'py',
  'py_batched',
  'actor',
  'tf',
  'tf_graph',
  'step',
  'step_graph',
  'episode',
  'episode_graph',
)
LAYOUT = relabel.DictLayout()
TASK = reference.Task(
  lambda observation: observation['achieved_goal'],
  lambda observation: observation['desired_goal'],
  lambda observation, goal: {**observation, 'desired_goal': goal},
  lambda a, b: (float(a == b) - 1, a == b),
  lambda observation: observation['task_agn_rew'] == 1,
)


class Walk(py_environment.PyEnvironment):
  """Steps along a line until it reaches its goal, crashes or times out."""

  def __init__(self, seed):
    super().__init__(handle_auto_reset=True)
    self._rng = np.random.default_rng(seed)

  def observation_spec(self):
    names = ('achieved_goal', 'desired_goal', 'task_agn_rew')
    return {name: array_spec.ArraySpec((), np.float32, name) for name in names}

  def action_spec(self):
    return array_spec.BoundedArraySpec((), np.int32, 0, 2, 'action')

  def _observe(self, crashed=False):
    values = np.float32([self._state, self._goal, crashed])
    return dict(zip(self.observation_spec(), values, strict=True))

  def _reset(self):
    self._state = self._rng.integers(10_000)
    self._goal, self._left = self._state + 3, self._rng.integers(1, 6)
    return time_step.restart(self._observe())

  def _step(self, action):
    self._state, self._left = self._state + action, self._left - 1
    if self._state == self._goal:
      return time_step.termination(self._observe(), 0.0)
    if self._rng.random() < 0.1:
      return time_step.termination(self._observe(crashed=True), -1.0)
    make = time_step.transition if self._left else time_step.truncation
    return make(self._observe(), -1.0)


def _py_policy(env):
  return random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec(), seed=0
  )


ARRAY_SPEC = _py_policy(Walk(0)).trajectory_spec
SPEC = tensor_spec.from_spec(ARRAY_SPEC)


def run(name, observer, runs=4):
  """Runs a driver several times. Returns the frames of each environment."""
  seen = []

  def record(frame):
    def keep(*leaves):
      seen.append([np.array(leaf, ndmin=1) for leaf in leaves])

    if tf.executing_eagerly():
      keep(*tf.nest.flatten(frame))
    else:
      tf.numpy_function(keep, tf.nest.flatten(frame), [])
    return ()

  observers = [record, observer]
  env = Walk(0)
  if name not in ('py', 'actor'):
    env = batched_py_environment.BatchedPyEnvironment(
      [Walk(seed) for seed in range(3)], multithreading=False
    )
  if name == 'actor':
    step = common.create_variable('step')
    driver = actor.Actor(env, _py_policy(env), step, 7, observers=observers)
    for _ in range(runs):
      driver.run()
  elif name.startswith('py'):
    driver = py_driver.PyDriver(env, _py_policy(env), observers, max_steps=7)
    last = env.reset()
    for _ in range(runs):
      last, _ = driver.run(last)
  else:
    _run_tf(name, tf_py_environment.TFPyEnvironment(env), observers, runs)
  columns = [np.stack(column, axis=1) for column in zip(*seen, strict=True)]
  block = tf.nest.pack_sequence_as(SPEC, columns)
  return [
    reference.rows(data.cut(block, row)) for row in range(len(columns[0]))
  ]


def _run_tf(name, env, observers, runs):
  tf.random.set_seed(0)
  policy = random_tf_policy.RandomTFPolicy(
    env.time_step_spec(), env.action_spec()
  )
  graph = name.endswith('graph')
  if name.startswith('tf'):
    call = tf_driver.TFDriver(
      env, policy, observers, max_steps=7, disable_tf_function=not graph
    ).run
  else:
    if name.startswith('step'):
      driver = dynamic_step_driver.DynamicStepDriver(
        env, policy, observers, num_steps=7
      )
    else:
      driver = dynamic_episode_driver.DynamicEpisodeDriver(
        env, policy, observers, num_episodes=2
      )
    call = common.function(driver.run) if graph else driver.run
  last = env.reset()
  for _ in range(runs):
    # Given no time step, the episode driver resets every row.
    last, _ = call() if name.startswith('episode') else call(last)
