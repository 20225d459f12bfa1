"""The compiled `SparseReward` agrees with NumPy's distances, to the bit."""

import types

import numpy as np
from absl.testing import absltest, parameterized

import relabel


class NearTest(parameterized.TestCase):
  @parameterized.product(dtype=[np.float32, np.float64], size=[1, 3, 7])
  def test_at_the_very_tolerance(self, dtype, size):
    a, b = np.random.default_rng(size).random((2, 200, size)).astype(dtype)
    steps = types.SimpleNamespace(achieved_goal=a, desired_goal=b)
    distances = np.linalg.norm(a - b, axis=1)
    for tolerance in distances.tolist():
      reward, success = relabel.SparseReward(tolerance, None, 0.1, -3)(steps)
      np.testing.assert_array_equal(success, distances <= tolerance)
      np.testing.assert_array_equal(reward, np.where(success, 0.1, -3))


if __name__ == '__main__':
  absltest.main()
