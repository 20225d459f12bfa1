"""Tests of `matcher`, against `nest.flatten`."""

import collections

import numpy as np
from absl.testing import absltest

from relabel.episodes import matching, nest


def example(leaf=None, key='a"\n', tail=()):
  leaf = np.zeros((1, 3), np.float32) if leaf is None else leaf
  inner = collections.OrderedDict(z=np.ones(2), y=[np.array(1)])
  return np.arange(2), {'b': inner, key: leaf}, tail


class MatcherTest(absltest.TestCase):
  def test_gives_the_leaves_of_a_like_nest(self):
    other = example()
    leaves = matching.matcher(example())(other)
    self.assertEqual([*map(id, leaves)], [*map(id, nest.flatten(other))])

  def test_any_difference_gives_none(self):
    match = matching.matcher(example())
    for other in (
      example(np.zeros((3, 1), np.float32)),
      example(np.zeros((1, 3), np.int32)),
      example(1.0),
      example(key='c'),
      example(tail=(np.zeros(1),)),
      example()[:2],
      None,
    ):
      self.assertIsNone(match(other))

  def test_a_model_with_other_leaves_matches_nothing(self):
    self.assertIsNone(matching.matcher(example(1.0))(example(1.0)))


if __name__ == '__main__':
  absltest.main()
