import numpy as np
from absl.testing import absltest

import relabel
from examples import safety_critic
from examples.safety_critic import KEY


class SafetyCriticTest(absltest.TestCase):
  def test_the_buffers_differ_only_in_their_labels(self):
    buffers = safety_critic.fill_buffers(20, seed=0)
    raw = relabel.read_episodes(buffers['raw'])
    discounted = relabel.read_episodes(buffers['discounted'])
    source = safety_critic.held_out(20, seed=0)
    np.testing.assert_equal(raw.observation, source.observation)
    labels = relabel.UnsafeLabels(horizon=10, mode='exp', decay=0.9)
    np.testing.assert_equal(
      discounted.observation, relabel.apply(labels, source).observation
    )
    self.assertGreater(
      discounted.observation[KEY].sum(), 2 * raw.observation[KEY].sum()
    )

  def test_an_oracle_foresees_every_crash_and_a_constant_none(self):
    episodes = safety_critic.held_out(20, seed=0)
    oracle = relabel.apply(relabel.UnsafeLabels(horizon=6), episodes)
    self.assertEqual(
      safety_critic.warned(oracle.observation[KEY], episodes), [1, 1, 0]
    )
    self.assertEqual(
      safety_critic.warned(np.ones(episodes.num_frames), episodes), [0, 0, 0]
    )

  def test_both_labels_teach_and_discounted_ones_warn_earlier(self):
    critics = [('raw', 0.9), ('discounted', 0.9)]
    shares = safety_critic.compare(0, [600], 150, 150, critics)
    raw, discounted = [shares[critic][0] for critic in critics]
    five, ten = map(safety_critic.LEADS.index, (5, 10))
    # An alarm that knows nothing foresees a share of FALSE_ALARMS.
    self.assertGreater(raw[five], 4 * safety_critic.FALSE_ALARMS)
    self.assertGreater(discounted[five], raw[five])
    self.assertGreater(discounted[ten], raw[ten])


if __name__ == '__main__':
  absltest.main()
