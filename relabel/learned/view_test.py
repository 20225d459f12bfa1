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
    (
      relabel.OffsetLayout(relabel.ConcatLayout(2), 2, scale=-1),
      ['offset', ['concat', 2, 0], 2, None, -1.0],
    ),
    (
      relabel.StackedLayout(
        relabel.OffsetLayout(
          relabel.DictLayout('a', 'b'), 1, key='c', scale=[[1, 2]]
        )
      ),
      ['stacked', ['offset', ['dict', 'a', 'b'], 1, 'c', [[1.0, 2.0]]]],
    ),
  )
  def test_round_trip(self, layout, want):
    layout.name = 'mine'
    saved = json.loads(json.dumps(view.saved_layout(layout)))
    self.assertEqual(saved, want)
    self.assertEqual(view.saved_layout(view.restore_layout(saved)), want)


if __name__ == '__main__':
  absltest.main()
