"""Goals of several arrays, from a real environment to a network's inputs."""

import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized
from gymnasium_robotics.envs.franka_kitchen import kitchen_env
from tf_agents.drivers import py_driver
from tf_agents.networks import sequential
from tf_agents.policies import random_py_policy
from tf_agents.replay_buffers import py_uniform_replay_buffer
from tf_agents.specs import tensor_spec

import relabel
from relabel import envs
from relabel.testing import buffers, data, nested

_TASKS = ['microwave', 'kettle']


class NestedGoalsTest(parameterized.TestCase):
  def test_kitchen_under_a_driver(self):
    env = envs.GymnasiumEnv(
      'FrankaKitchen-v1',
      seed=0,
      tasks_to_complete=_TASKS,
      remove_task_when_completed=False,
      max_episode_steps=5,
    )
    policy = random_py_policy.RandomPyPolicy(
      env.time_step_spec(), env.action_spec(), seed=0
    )
    spec, own = policy.trajectory_spec, env.reset().observation['desired_goal']
    hindsight = relabel.Hindsight(
      relabel.DictLayout(), relabel.GoalEnvReward(env), relabel.Future(2)
    )
    stored = py_uniform_replay_buffer.PyUniformReplayBuffer(spec, 99)
    buffer = relabel.HindsightReplayBuffer(
      tensor_spec.from_spec(spec), 1, 99, hindsight=hindsight, seed=0
    )
    observers = [
      relabel.RelabelObserver(stored, hindsight, seed=0),
      lambda frame: buffer.add_batch(data.cut(frame, None)),
    ]
    with data.caught() as warnings:
      py_driver.PyDriver(env, policy, observers, max_episodes=2).run(
        env.reset()
      )
    self.assertEmpty(warnings)
    self.assertEqual(stored.size, 2 * (6 + 5 * 2 * 2))

    frames = data.cut(stored.gather_all(), np.s_[0, : stored.size])
    reached = frames.observation['achieved_goal']['kettle'].tolist()
    at = np.flatnonzero(~frames.is_boundary())
    copies = data.cut(frames, np.column_stack([at, at + 1]))
    for windows in (copies, buffer.sample(64, 2)[0]):
      goal = data.cut(windows.observation['desired_goal'], np.s_[:, 0])
      after = data.cut(windows.observation['achieved_goal'], np.s_[:, 1])
      near = [
        np.linalg.norm(after[k] - goal[k], axis=1) < kitchen_env.BONUS_THRESH
        for k in _TASKS
      ]
      np.testing.assert_array_equal(windows.reward[:, 0], np.sum(near, 0))
      new = (goal['kettle'] != own['kettle']).any(axis=1)
      self.assertBetween(new.mean(), 0.5, 0.99)
      np.testing.assert_array_equal(windows.discount[:, 0] == 0, new)
      for row in goal['kettle'][new].tolist():
        self.assertIn(row, reached)

  @parameterized.parameters(*nested.FORMS[:2])
  def test_goal_inputs(self, form):
    flat, results = nested.sound(), []
    for episodes, layout in (
      (flat, nested.FLAT),
      (form.episodes(flat), form.layout),
    ):
      observation = episodes.observation
      spec = buffers.spec_of(episodes.frames).observation
      inputs = envs.GoalInputs(spec, observation, layout=layout)
      same = sequential.Sequential([tf.keras.layers.Lambda(tf.identity)])
      vectors, _ = inputs.wrap(same)(
        tree.map_structure(tf.constant, observation)
      )
      results.append(np.sort(vectors, axis=1))
    np.testing.assert_allclose(*results, atol=1e-6)

  def test_exclude_takes_a_dictionary(self):
    spec = buffers.spec_of(nested.FORMS[0].episodes(nested.sound()).frames)
    for exclude, size in ('achieved_goal', 3), ('achieved_goal/arm', 4):
      inputs = envs.GoalInputs(spec.observation, exclude=[exclude])
      self.assertEqual(inputs.spec.shape, [size])
    with self.assertRaisesRegex(relabel.InputError, 'exclude'):
      envs.GoalInputs(spec.observation, exclude=['achieved'])


if __name__ == '__main__':
  absltest.main()
