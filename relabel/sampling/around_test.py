"""Compares the frames around a step with a plain loop."""

import numpy as np
from absl.testing import absltest

from relabel.sampling import around


class AroundTest(absltest.TestCase):
  def test_equals_a_plain_loop(self):
    lengths = np.random.default_rng(0).integers(1, 7, 20)
    time = np.concatenate([np.arange(n, dtype=np.int32) for n in lengths])
    left = (lengths.repeat(lengths) - 1 - time).astype(np.int32)
    position = np.arange(len(time))
    for find, limit, offsets in (
      (around.before, time, range(-4, 1)),
      (around.before, time, range(-6, 0, 2)),
      (around.before, time, range(0)),
      (around.ahead, left, range(5)),
      (around.ahead, left, range(1, 9, 3)),
    ):
      found, mask = find(position, limit, offsets)
      self.assertEqual(found.shape, (len(time), len(offsets)))
      for i in position:
        episode = range(i - time[i], i + left[i] + 1)
        nearest = [min(max(i + k, episode[0]), episode[-1]) for k in offsets]
        self.assertEqual(found[i].tolist(), nearest)
        self.assertEqual(mask[i].tolist(), [i + k in episode for k in offsets])


if __name__ == '__main__':
  absltest.main()
