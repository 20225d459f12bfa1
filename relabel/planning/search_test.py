"""Tests the searches on costs that record what they are asked."""

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.planning import search

# isort: split
import tensorflow as tf


def _run(method, cost):
  """Returns the result, and the draws [iterations, 3, P, 2, 1] and costs."""
  draws, costs = [], []

  def record(sequences):
    draws.append(sequences.numpy())
    costs.append(np.float32(cost(draws[-1], len(costs))))
    return tf.constant(costs[-1])

  result = method(record, tf.zeros((3, 2, 1)), tf.constant([1, 2], tf.int64))
  return [x.numpy() for x in result], np.array(draws), np.array(costs)


def _bowl(sequences, _):
  return np.square(sequences - 0.6).sum(axis=(2, 3))


class SearchTest(parameterized.TestCase):
  @parameterized.parameters(
    (search.Shooting(40),),
    (search.CrossEntropy(20, 5, 4, 0.1),),
    (search.CrossEntropy(1, 1, 4, 0.1),),
  )
  def test_returns_the_best_of_all_that_it_drew(self, method):
    # Later iterations mostly fare worse, so the last is not the best.
    (best, least), draws, costs = _run(method, lambda x, i: _bowl(x, i) + i / 4)
    self.assertBetween(np.abs(draws).max(), 0.1, 1)
    for row in range(3):
      at = np.unravel_index(costs[:, row].argmin(), costs[:, row].shape)
      np.testing.assert_array_equal(best[row], draws[:, row][at])
      self.assertEqual(least[row], costs[:, row].min())

  def test_refits_to_the_elites(self):
    _, draws, costs = _run(search.CrossEntropy(4000, 200, 2, 1e-3), _bowl)
    for row in range(3):
      elites = draws[0, row, costs[0, row].argsort()[:200]]
      weights = [np.log(200.5) - np.log(rank) for rank in range(1, 201)]
      mean = np.average(elites, 0, weights)
      variance = np.average((elites - mean) ** 2, 0, weights)
      np.testing.assert_allclose(draws[1, row, 0], mean, atol=1e-5)
      np.testing.assert_allclose(draws[1, row].var(0), variance, rtol=0.1)

  def test_one_elite_goes_on_at_the_floor(self):
    (best, _), draws, _ = _run(search.CrossEntropy(200, 1, 5, 0.05), _bowl)
    np.testing.assert_allclose(draws[1:].std(axis=2), 0.05, rtol=0.25)
    np.testing.assert_allclose(best, 0.6, atol=0.01)

  @parameterized.parameters(
    (search.Shooting(40),), (search.CrossEntropy(20, 5, 3, 0.1),)
  )
  def test_nan_never_wins(self, method):
    (best, least), _, _ = _run(
      method, lambda x, i: np.where(x[:, :, 0, 0] > 0, np.nan, _bowl(x, i))
    )
    self.assertTrue((best[:, 0] <= 0).all() and np.isfinite(least).all())

  def test_more_elites_than_draws(self):
    with self.assertRaisesRegex(relabel.InputError, 'fewer elites'):
      search.CrossEntropy(5, 10, 3, 0.1)


if __name__ == '__main__':
  absltest.main()
