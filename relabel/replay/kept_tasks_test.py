"""Tests that hindsight buffers keep the tasks of their episodes."""

import pathlib

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import relabel
from relabel.goals import labels
from relabel.testing import buffers, data

TESTDATA = pathlib.Path(__file__).parents[2] / 'testdata'
FINAL = relabel.Hindsight(data.LINE, data.MATCH, relabel.Final())


def replay(size=20):
  spec = buffers.spec_of(data.line([0, 1]).frames)
  return relabel.HindsightReplayBuffer(spec, 1, size, hindsight=FINAL, seed=0)


def goal(size=20):
  return relabel.GoalBuffer(size, FINAL, seed=0)


def checkpointed(buffer):
  """Fills it as for hindsight_buffer_v3.npz and goal_buffer_v2.zip."""
  buffer.add_episodes(data.line([0, 1, 2, 3], goal=1))  # The task goes on.
  crash = data.line([10, 11, 12], discount=0)
  marks = {labels.CRASH: np.arange(3) == 2}
  buffer.add_episodes(crash.replace(extras=marks, facts={'task': [1000]}))
  return buffer


def tasks(buffer):
  return relabel.read_episodes(buffer).facts['task'].tolist()


class KeptTasksTest(parameterized.TestCase):
  @parameterized.parameters(replay, goal)
  def test_tasks_follow_their_episodes_round_the_ring(self, make):
    buffer, given = make(10), [-1, 0, 127, -1, 128, 2**40, -1, 3, -1, -1, -1]
    for count, task in enumerate(given, 1):
      buffer.add_episodes(data.line([0, 1, 2]).replace(facts={'task': [task]}))
      self.assertEqual(tasks(buffer), given[:count][-3:])

  def test_no_tasks_take_no_memory(self):
    buffer = goal()
    buffer.add_episodes(data.line([0, 1]))
    self.assertIsNone(buffer._core.store.tasks)

  @parameterized.parameters(8, 20)
  def test_tasks_crashes_and_going_on_are_restored(self, size):
    folder = self.create_tempdir().full_path
    restored = [replay(size), replay(size)]
    path = tf.train.Checkpoint(b=checkpointed(replay())).write(f'{folder}/c')
    tf.train.Checkpoint(b=restored[0]).read(path)
    stored = (TESTDATA / 'hindsight_buffer_v3.npz').read_bytes()
    restored[1]._state.deserialize(stored)
    checkpointed(goal()).save(f'{folder}/goal.zip')
    for file in (f'{folder}/goal.zip', TESTDATA / 'goal_buffer_v2.zip'):
      restored.append(relabel.GoalBuffer.load(file, FINAL, capacity=size))
    for buffer in restored:
      self.assertEqual(tasks(buffer), [-1, 1000])
      crashes = relabel.read_episodes(buffer).extras[labels.CRASH]
      np.testing.assert_array_equal(crashes, np.arange(7) == 6)
      frames, _ = next(iter(relabel.as_dataset(buffer, 99, None)))
      self.assertEqual(set(frames.discount[frames.reward == 0].numpy()), {1})

  def test_a_checkpoint_without_tasks_removes_them(self):
    plain, buffer = replay(), checkpointed(replay())
    plain.add_episodes(data.lines([0, 1, 2, 3], [4, 5]))
    buffer._state.deserialize(plain._state.serialize())
    self.assertEqual(tasks(buffer), [-1, -1])


if __name__ == '__main__':
  absltest.main()
