"""Runs the agents' examples for a short while."""

import warnings
from unittest import mock

import numpy as np
from absl.testing import absltest

import relabel
from examples import dqn_bit_flipping, sac_fetch_reach


class AgentsTest(absltest.TestCase):
  def watch(self, name):
    """Records the SAC example's calls into a real module."""
    module = getattr(sac_fetch_reach, name)
    return self.enter_context(
      mock.patch.object(sac_fetch_reach, name, wraps=module)
    )

  def test_dqn_learns_three_bits(self):
    self.assertGreater(dqn_bit_flipping.main(num_bits=3, rounds=4), 0.9)

  def test_sac_trains_on_relabeled_steps(self):
    agents, library = self.watch('sac_agent'), self.watch('relabel')
    # An agent counts its updates in the global step, which tests share.
    updates = sac_fetch_reach.tf.compat.v1.train.get_or_create_global_step()
    before = updates.numpy()
    with warnings.catch_warnings():
      # The audit must find that the layout and the reward are Fetch's.
      warnings.simplefilter('error', relabel.RelabelWarning)
      sac_fetch_reach.main(episodes=1, eval_episodes=1)

    stored = relabel.read_episodes(library.as_dataset.call_args.args[0])
    self.assertLen(stored, 1 + 4 * 50)  # The episode, and 4 copies a step.
    self.assertEqual(updates.numpy() - before, 50)
    for name in ('actor_network', 'critic_network'):
      weights = agents.SacAgent.call_args.kwargs[name].trainable_variables
      self.assertNotEmpty(weights)
      for weight in weights:
        # Biases start at 0, so this also shows that gradients reached them.
        self.assertTrue(np.isfinite(weight).all() and np.any(weight), weight)


if __name__ == '__main__':
  absltest.main()
