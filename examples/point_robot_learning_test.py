import numpy as np
from absl.testing import absltest

from examples import point_robot
from relabel.testing import data


class PointRobotTest(absltest.TestCase):
  def test_contexts_reveal_unseen_goals(self):
    with data.caught() as warnings:
      error = point_robot.run(0, sizes=(4, 64), tasks=40, episodes=30)
    self.assertEmpty(warnings)
    self.assertLess(error[64], error[0] / 3)
    self.assertLess(error[64], error[4])

  def test_a_context_shows_the_goal_only_through_sparse_rewards(self):
    contexts = []
    for goal in ([1, 0], [0, 1]):
      goals = np.array([goal] * 30, np.float32)
      buffer = point_robot.new_buffer(30, seed=0)
      buffer.add(point_robot.explore(np.random.default_rng(0), goals), task=0)
      contexts.append(buffer.sample_context(0, 256)[0])
    differs = (contexts[0] != contexts[1]).any(axis=0)
    self.assertEqual(differs.nonzero()[0].tolist(), [4])
    self.assertEqual(set(contexts[0][:, 4]), {0, 1})


if __name__ == '__main__':
  absltest.main()
