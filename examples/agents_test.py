"""Runs the agents' examples for a short while."""

from absl.testing import absltest

from examples import dqn_bit_flipping, sac_fetch_reach


class AgentsTest(absltest.TestCase):
  def test_dqn_learns_three_bits(self):
    self.assertGreater(dqn_bit_flipping.main(num_bits=3, rounds=4), 0.9)

  def test_sac_runs(self):
    self.assertIn(sac_fetch_reach.main(episodes=1, eval_episodes=1), (0, 1))


if __name__ == '__main__':
  absltest.main()
