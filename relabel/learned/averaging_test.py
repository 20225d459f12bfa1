"""Tests of the average of weights, against a plain loop."""

import numpy as np
from absl.testing import absltest

from relabel.learned import averaging

# isort: split
import tensorflow as tf


class AverageTest(absltest.TestCase):
  def test_training_sees_its_own_weights_and_all_else_the_average(self):
    random = np.random.default_rng(0)
    weight, counter = tf.Variable(np.ones(3)), tf.Variable(0)
    average = averaging.Average([weight, counter])
    trained, mean, count = np.ones(3), np.ones(3), 0
    for updates in (1, 7, 0, 2100, 3):
      with average.training():
        np.testing.assert_allclose(weight, trained)
        for change in random.normal(size=(updates, 3)):
          trained, count = trained + change, count + 1
          mean += max(1 / 500, 4 / (count + 3)) * (trained - mean)
          weight.assign_add(change)
          average.add()
        counter.assign_add(updates)
      np.testing.assert_allclose(weight, mean)
      self.assertEqual(int(counter), count)

  def test_an_error_leaves_the_average_and_assigned_weights_are_kept(self):
    weight = tf.Variable(0.0)
    average = averaging.Average([weight])
    with self.assertRaises(KeyboardInterrupt), average.training():
      for value in (5, 10):
        weight.assign(value)
        average.add()
      raise KeyboardInterrupt
    self.assertEqual(float(weight), 9)
    weight.assign(100)
    with average.training():
      self.assertEqual(float(weight), 101)
    self.assertEqual(float(weight), 100)


if __name__ == '__main__':
  absltest.main()
