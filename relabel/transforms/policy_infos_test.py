"""Tests of the check for on-policy data."""

import collections

import numpy as np
from absl.testing import absltest, parameterized

from relabel.testing import data
from relabel.transforms import policy_infos

X = np.zeros(3, np.float32)


class CheckTest(parameterized.TestCase):
  @parameterized.parameters(
    ({'dist_params': {'loc': X, 'scale': X}}, 'dist_params'),
    ({'dist_params': X, 'value_prediction': X}, 'dist_params and value_pre'),
    (({'inner': {'advantage': X}},), 'advantage'),
    (collections.namedtuple('Info', 'value_prediction')(X), 'value_prediction'),
  )
  def test_names_what_is_learned_from(self, info, name):
    episodes = data.line([0, 1, 2]).replace(policy_info=info)
    self.assertIn(f'holds {name}', policy_infos.check(episodes))
    self.assertIn(f'holds {name}', policy_infos.check(episodes.frames))
    self.assertEmpty(policy_infos.check(episodes.replace(policy_info=())))

  def test_other_infos_pass(self):
    for info in (X, {'log_probability': X}, {'returned': X}):
      episodes = data.line([0, 1, 2]).replace(policy_info=info)
      self.assertEmpty(policy_infos.check(episodes))


if __name__ == '__main__':
  absltest.main()
