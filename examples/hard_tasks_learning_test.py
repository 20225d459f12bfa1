"""Short runs of the reset-free and the SQRL example."""

from absl.testing import absltest

from examples import reset_free, sqrl


class HardTasksTest(absltest.TestCase):
  def test_the_curriculum_learns_without_resets(self):
    curve = reset_free.run(10, 'curriculum', steps=1000, every=1000)
    self.assertGreaterEqual(curve[-1], 0.8)

  def test_the_filter_prevents_crashes(self):
    episodes = sqrl.run(10, count=50, rounds=10, risk_updates=2000)
    crashed = episodes.observation[sqrl.KEY][episodes.boundaries]
    self.assertGreater(len(crashed), 15)
    self.assertLess(crashed.mean(), 0.25)  # Half of random play's crash.


if __name__ == '__main__':
  absltest.main()
