import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.goals import success_flags
from relabel.testing import data

_LAYOUT = data.LINE


class SuccessFlagsTest(parameterized.TestCase):
  @parameterized.parameters(
    ({'infos': {'is_success': np.float32([0, 1, 1])}}, [False, True, False]),
    ({'next.success': [[True], [False], [True]]}, [True, False, False]),
    ({'success': [np.nan, 1, 0]}, [False, True, False]),
    ({'success': [np.nan, np.nan, 0]}, None),
    ({'success': [0.3, 1, 0]}, None),
    ({'success': np.ones((3, 2))}, None),
    ({'success_rate': [0, 1, 1], 'grasp_success': [0, 1, 1]}, None),
  )
  def test_of(self, extras, want):
    extras = {
      name: np.array(x) if isinstance(x, list) else x
      for name, x in extras.items()
    }
    got = success_flags.of(data.line([0, 1, 2]).replace(extras=extras))
    self.assertEqual(got if got is None else got.tolist(), want)

  @parameterized.product(terminate=(True, False), dtype=(bool, 'f4', 'i8'))
  def test_copies_have_flags_of_their_own(self, terminate, dtype):
    flags = np.zeros((7, 1), dtype)
    source = data.lines([0, 1, 2, 1], [5, 6, 7]).replace(
      extras={'infos': {'is_success': flags}},
      facts={'success': np.zeros(2, dtype)},
    )
    goals = relabel.Preset([[1.0], [2.0]], 2)
    hindsight = relabel.Hindsight(
      _LAYOUT, data.MATCH, goals, terminate=terminate
    )
    result = relabel.apply(hindsight, source)
    self.assertLen(result, 6)
    for one in result:
      reached = (one.observation[:, 0] == one.observation[:, 1])[1:]
      want = np.append(reached, reached[-1]).astype(dtype)
      got = one.extras['infos']['is_success']
      np.testing.assert_array_equal(got, want[:, None], strict=True)
      np.testing.assert_array_equal(
        one.facts['success'], want[-1:], strict=True
      )
    self.assertTrue(result.facts['success'].any())
    self.assertFalse(flags.any() or source.facts['success'].any())

  def test_pieces_end_with_the_flag_of_their_last_step(self):
    observation = np.float32([[0, 2], [1, 2], [2, 9], [3, 9], [4, 9]])
    source = data.line(range(5)).replace(
      observation=observation,
      extras={'success': np.int8([0, 1, 0, 0, 0])},
      facts={'success': [False]},
    )
    got = relabel.apply(relabel.SplitOnGoalChange(_LAYOUT), source)
    self.assertEqual(got.extras['success'].tolist(), [0, 1, 1, 0, 0, 0])
    self.assertEqual(got.facts['success'].tolist(), [True, False])


if __name__ == '__main__':
  absltest.main()
