"""Runs the offline example on a little play."""

from absl.testing import absltest

from examples import offline_maze


class OfflineMazeTest(absltest.TestCase):
  def test_cloning_reaches_new_goals(self):
    share = offline_maze.run(10, episodes=40, updates=150, tests=10)
    self.assertGreaterEqual(share, 0.5)


if __name__ == '__main__':
  absltest.main()
