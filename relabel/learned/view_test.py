"""Tests of layouts as saved models hold them."""

import json

from absl.testing import absltest, parameterized

import relabel
from relabel.learned import view


class SavedLayoutTest(parameterized.TestCase):
  @parameterized.parameters(
    (relabel.ConcatLayout(2, 1), ['concat', 2, 1]),
    (relabel.ConcatLayout(2, 2, desired_start=0), ['concat', 2, 2, 0]),
    (relabel.DictLayout('a', ['b', 'c']), ['dict', 'a', ['b', 'c']]),
    (
      relabel.DictLayout(['a', 'b'], ['c', 'd']),
      ['parts', ['a', 'b'], ['c', 'd']],
    ),
    (
      relabel.StackedLayout(relabel.ConcatLayout(2)),
      ['stacked', ['concat', 2, 0]],
    ),
  )
  def test_round_trip(self, layout, want):
    layout.name = 'mine'
    saved = json.loads(json.dumps(view.saved_layout(layout)))
    self.assertEqual(saved, want)
    self.assertEqual(view.saved_layout(view.restore_layout(saved)), want)


if __name__ == '__main__':
  absltest.main()
