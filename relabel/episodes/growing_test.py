"""Tests that a `Column` is a concatenation, in little more memory."""

import tracemalloc

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import growing


def _joined(parts):
  column = growing.Column()
  for part in parts:
    column.append(part)
  return column.finish()


class ColumnTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ('numbers', np.arange(600.0).reshape(200, 3)),
    ('fortran', np.asfortranarray(np.arange(600).reshape(200, 3))),
    ('no_width', np.zeros((200, 0))),
    ('objects', np.array([b'\0' * n for n in range(200)], object)),
  )
  def test_equals_concatenate(self, whole):
    for cuts in ([], [0], [200], [1, 1, 130], range(200)):
      parts = [part.copy('K') for part in np.split(whole, cuts)]
      np.testing.assert_array_equal(_joined(parts), whole, strict=True)
      np.testing.assert_array_equal(np.concatenate(parts), whole)

  def test_longer_text_is_kept(self):
    words = ['a', 'longer', 'ab']
    self.assertEqual(_joined(np.array([x]) for x in words).tolist(), words)

  def test_one_part_is_not_copied(self):
    part = np.arange(3)
    self.assertIs(_joined([part]), part)

  def test_takes_little_more_than_its_size(self):
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    whole = _joined(np.full((10, 1000), i) for i in range(100))
    self.assertLess(tracemalloc.get_traced_memory()[1], 1.1 * whole.nbytes)


if __name__ == '__main__':
  absltest.main()
