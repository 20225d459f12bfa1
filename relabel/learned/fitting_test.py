import numpy as np
from absl.testing import absltest

import relabel
from relabel.learned import fitting
from relabel.testing import data


class FittingTest(absltest.TestCase):
  def test_copies_are_held_out_with_their_source(self):
    episodes = data.World(0, 'flat').episodes([2] * 30)
    episodes = episodes.replace(facts={'source_id': np.arange(30) % 10})
    train, held = fitting.split(episodes, 0.2, np.random.default_rng(0))
    self.assertEqual((len(train), len(held)), (24, 6))
    self.assertNoCommonElements(
      train.facts['source_id'], held.facts['source_id']
    )

  def test_some_is_held_out_but_never_all(self):
    random = np.random.default_rng(0)
    for count, share, want in (3, 0.01, 1), (2, 0.9, 1), (1, 0.5, 0), (5, 0, 0):
      held = fitting.held_out(np.arange(count), share, random)
      self.assertEqual(held.sum(), want)
    with self.assertRaisesRegex(relabel.InputError, 'held_out'):
      fitting.held_out(np.arange(3), 1, random)

  def test_area_is_the_plain_loop(self):
    random = np.random.default_rng(0)
    yes, no = random.integers(1, 6, 30), random.integers(0, 5, 20)
    want = np.mean([(a > b) + (a == b) / 2 for a in yes for b in no])
    self.assertAlmostEqual(fitting.area_under_roc(yes, no), want)

  def test_classes_weigh_the_same(self):
    metrics = fitting.metrics(np.zeros(1), np.zeros(9))
    self.assertEqual(metrics['accuracy'], 0.5)
    self.assertAlmostEqual(metrics['loss'], np.log(2))


if __name__ == '__main__':
  absltest.main()
