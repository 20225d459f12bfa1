"""Tests of what becomes of a driver's episodes when the audit refuses them."""

import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.agents.ppo import ppo_clip_agent
from tf_agents.drivers import dynamic_step_driver
from tf_agents.environments import batched_py_environment, tf_py_environment
from tf_agents.networks import actor_distribution_network, value_network
from tf_agents.policies import random_tf_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.trajectories import time_step
from tf_agents.utils import common

import relabel
from relabel.testing import data, drivers

KINDS = ('observer', 'hindsight_buffer')


class March(drivers.Walk):
  """Takes three steps from 0. It pays 5 at its goal, and -1 elsewhere."""

  def __init__(self, goal):
    super().__init__(0)
    self._goal = goal

  def _reset(self):
    self._state = 0
    return time_step.restart(self._observe())

  def _step(self, action):
    self._state += 1
    if self._state == self._goal:
      return time_step.termination(self._observe(), 5.0)
    make = time_step.transition if self._state < 3 else time_step.truncation
    return make(self._observe(), -1.0)


def connect(kind, policy, rows, hindsight):
  """Returns a buffer, a driver's observer, and what keeps refused episodes."""
  spec = policy.trajectory_spec
  if kind == 'observer':
    buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, 1)
    observer = relabel.RelabelObserver(buffer, hindsight)
    return buffer, observer, observer
  buffer = relabel.HindsightReplayBuffer(spec, rows, 100, hindsight=hindsight)
  return buffer, buffer.add_batch, buffer


def collect(env, policy, observer, steps, graph):
  driver = dynamic_step_driver.DynamicStepDriver(
    env, policy, [observer], num_steps=steps
  )
  (common.function(driver.run) if graph else driver.run)(env.reset())


def paying(success_reward):
  reward = relabel.SparseReward(
    0.5, success_reward=success_reward, failure_reward=-1
  )
  return relabel.Hindsight(drivers.LAYOUT, reward, relabel.Final())


class RefusalTest(parameterized.TestCase):
  @parameterized.product(kind=KINDS, graph=[False, True])
  def test_no_episode_of_the_batch_is_written_or_lost(self, kind, graph):
    # Only the episode that reaches its goal shows that the reward is wrong.
    env = tf_py_environment.TFPyEnvironment(
      batched_py_environment.BatchedPyEnvironment(
        [March(9), March(3), March(8)], multithreading=False
      )
    )
    policy = random_tf_policy.RandomTFPolicy(
      env.time_step_spec(), env.action_spec()
    )
    buffer, observer, keeper = connect(kind, policy, 3, paying(0))
    error = tf.errors.OpError if graph else relabel.InputError
    with self.assertRaisesRegex(error, "success_reward=5.*audit='warn'"):
      collect(env, policy, observer, 10, graph)
    if kind == 'observer':
      observer.close()  # It tries the refused episodes again.
    self.assertEqual(buffer.num_frames(), 0)
    kept = keeper.take_unwritten()
    goals = [e.observation['desired_goal'].tolist() for e in kept]
    self.assertEqual(goals, [[9] * 4, [3] * 4, [8] * 4])

    buffer, observer, _ = connect(kind, policy, 3, paying(5))
    observer.add(kept) if kind == 'observer' else buffer.add_episodes(kept)
    self.assertGreaterEqual(buffer.num_frames(), 12)

  @parameterized.parameters(*KINDS)
  def test_ppo(self, kind):
    env = tf_py_environment.TFPyEnvironment(relabel.envs.BitFlipping(6, seed=0))
    spec, actions = env.time_step_spec(), env.action_spec()
    policy = ppo_clip_agent.PPOClipAgent(
      spec,
      actions,
      tf.keras.optimizers.Adam(),
      actor_distribution_network.ActorDistributionNetwork(
        spec.observation, actions, fc_layer_params=[4]
      ),
      value_network.ValueNetwork(spec.observation, fc_layer_params=[4]),
      normalize_observations=False,
    ).collect_policy
    reward = relabel.SparseReward(0, success_reward=0, failure_reward=-1)
    parts = relabel.ConcatLayout(6), reward, relabel.Future(4)
    buffer, observer, keeper = connect(
      kind, policy, 1, relabel.Hindsight(*parts)
    )
    with self.assertRaisesRegex(relabel.InputError, 'dist_params.*off-policy'):
      collect(env, policy, observer, 7, graph=False)
    self.assertEqual(buffer.num_frames(), 0)
    (kept,) = keeper.take_unwritten()
    relabel.apply(relabel.Hindsight(*parts), kept.replace(policy_info=()))

    buffer, observer, _ = connect(
      kind, policy, 1, relabel.Hindsight(*parts, audit='warn')
    )
    with data.caught() as warned:
      collect(env, policy, observer, 7, graph=False)
    self.assertIn('dist_params', warned[0])
    self.assertGreater(buffer.num_frames(), 0)


if __name__ == '__main__':
  absltest.main()
