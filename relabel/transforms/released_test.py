"""Holds seeded stored copies to those of release d49eaf9, byte for byte."""

import numpy as np
from absl.testing import absltest

import relabel
from relabel.testing import seeded_copies

# Printed by seeded_copies.py under that release. Never make them anew.
_DIGESTS = {
  'final': 'b1e24ba21fbe',
  'current': 'dc92cce4d34d',
  'every_state': '2623e7dab120',
  'visited': 'a527b73753d5',
  'same_episode': 'a846879d3a01',
  'future': '0ad26d0658a0',
  'geometric': '88c3dd5db6ff',
  'any_episode': 'aa972ed63706',
  'preset': 'c9575e589b7e',
  'mixture': '7b3528dd85e8',
  'mixtures': 'd48c40d8028a',
  'own': '521a5eb8b603',
  'subclass': '873870f4565f',
  'remembering': '9cdfe0cb5f08',
  'own_mixture': 'c190e94a9c9f',
  'shifted_visited': '41de4dc9f09a',
  'shifted_any_episode': '39aae8515be0',
  'shifted_preset': 'fe9837044966',
  'shifted_mixtures': '7db7d5238e7c',
}


class ReleasedTest(absltest.TestCase):
  def test_same_bytes(self):
    self.assertEqual(seeded_copies.digests(18), _DIGESTS)

  def test_dict_layout_broadcasts_no_goal(self):
    observation = {'desired_goal': np.zeros((2, 3))}
    with self.assertRaisesRegex(relabel.InputError, 'has shape'):
      relabel.DictLayout().set_goal(observation, np.ones((2, 1)))

  def test_dict_layout_follows_a_changed_key(self):
    layout, observation = relabel.DictLayout('a'), {'a': [0], 'b': [1]}
    for key in ('a', 'b'):
      layout.achieved_key = key
      self.assertEqual(layout.achieved(observation), observation[key])


if __name__ == '__main__':
  absltest.main()
