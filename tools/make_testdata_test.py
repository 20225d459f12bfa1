import pathlib

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from tools import make_testdata

_TESTDATA = pathlib.Path(__file__).parent.parent / 'testdata'


class MakeTestdataTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)
    make_testdata.write(self.folder)

  @parameterized.parameters('tabletop.npz', 'tabletop_transitions.pkl')
  def test_the_committed_episodes_are_the_generated_ones(self, name):
    fresh = relabel.load(self.folder / 'tabletop.npz')
    stored = relabel.load(_TESTDATA / name)
    np.testing.assert_array_equal(stored.lengths, fresh.lengths)
    for field in ('observation', 'action', 'reward', 'discount'):
      steps = fresh.step_type != 2 if field == 'action' else slice(None)
      np.testing.assert_allclose(
        getattr(stored, field)[steps], getattr(fresh, field)[steps], atol=1e-6
      )
    self.assertBetween(stored.reward.sum(), 1, len(stored) - 1)

  def test_the_committed_goals_are_the_generated_ones(self):
    self.assertEqual(
      (_TESTDATA / 'tabletop_goals.csv').read_text(),
      (self.folder / 'tabletop_goals.csv').read_text(),
    )


if __name__ == '__main__':
  absltest.main()
