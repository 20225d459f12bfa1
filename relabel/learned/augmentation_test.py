"""Tests of the random cameras."""

import numpy as np
from absl.testing import absltest, parameterized

from relabel.learned import augmentation

# isort: split
import tensorflow as tf


def _seen(seed, **pictures):
  tensors = {name: tf.constant(x, tf.float32) for name, x in pictures.items()}
  result = augmentation.recaptured(tensors, tf.constant([seed, 0], tf.int64))
  return {name: rows.numpy() for name, rows in result.items()}


class RecapturedTest(parameterized.TestCase):
  @parameterized.parameters((8, 8, 3), (6, 11, 1), (9, 5, 6))
  def test_a_row_has_one_camera_of_its_own(self, *shape):
    rows = np.random.default_rng(0).normal(size=shape)[None].repeat(4, axis=0)
    seen = _seen(0, first=rows, second=rows)
    self.assertEqual(seen['first'].shape, rows.shape)
    np.testing.assert_array_equal(seen['first'], seen['second'])
    self.assertLen(np.unique(seen['first'], axis=0), 4)
    np.testing.assert_array_equal(_seen(0, x=rows)['x'], seen['first'])
    self.assertFalse(np.allclose(_seen(1, x=rows)['x'], seen['first']))

  def test_colours_keep_their_contrast_but_not_their_hue(self):
    blank = np.zeros((2000, 2, 2, 3))
    seen = _seen(0, blank=blank, red=blank + np.array([1, 0, 0]))
    contrast = (seen['red'] - seen['blank'])[:, 0, 0]
    np.testing.assert_allclose(np.linalg.norm(contrast, axis=1), 1, atol=1e-4)
    np.testing.assert_allclose(contrast.mean(axis=0), 0, atol=0.05)
    np.testing.assert_allclose(np.cov(contrast.T), np.eye(3) / 3, atol=0.03)

  def test_the_centre_stays_near_the_centre(self):
    blank = np.zeros((200, 17, 33, 1))
    spot = blank.copy()
    spot[:, 7:10, 15:18] = 1
    seen = _seen(0, spot=spot, blank=blank)
    mass = np.abs(seen['spot'] - seen['blank'])[..., 0]
    mass /= mass.sum(axis=(1, 2), keepdims=True)
    y = mass.sum(axis=2) @ np.arange(17) - 8
    x = mass.sum(axis=1) @ np.arange(33) - 16
    self.assertBetween(np.hypot(x, y).max(), 3, 1.25 * np.hypot(17, 33) / 8)
    np.testing.assert_allclose([x.mean(), y.mean()], 0, atol=0.5)


if __name__ == '__main__':
  absltest.main()
