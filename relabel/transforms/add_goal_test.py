import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.testing import data
from relabel.transforms import add_goal


def _episodes():
  return data.lines([0, 1, 2], [5, 6]).replace(
    extras={'infos': {'goal': np.arange(5.0)}}, facts={'target': [[8], [9]]}
  )


class AddGoalTest(parameterized.TestCase):
  @parameterized.parameters(
    (None, [2, 2, 2, 6, 6]),
    ('infos/goal', [0, 1, 2, 3, 4]),
    ('target', [8, 8, 8, 9, 9]),
  )
  def test_flat(self, desired, want):
    source = _episodes()
    got = relabel.apply(add_goal.AddGoal(dims=[0], desired=desired), source)
    for key, column in (
      ('observation', source.observation),
      ('achieved_goal', source.observation[:, :1]),
      ('desired_goal', np.float32(want)[:, None]),
    ):
      np.testing.assert_array_equal(got.observation[key], column, strict=True)

  def test_images_in_a_dictionary_can_be_relabeled(self):
    image = np.arange(20, dtype=np.uint8).reshape(5, 2, 2)
    layout = relabel.DictLayout()
    chain = relabel.Chain(
      add_goal.AddGoal('image'),
      relabel.Rescore(data.MATCH, layout=layout),
      relabel.Hindsight(layout, data.MATCH, relabel.EveryState()),
    )
    with data.caught() as texts:
      got = relabel.apply(
        chain, _episodes().replace(observation={'image': image})
      )
    self.assertEmpty(texts)
    self.assertEqual(got.lengths.tolist(), [3, 2, 3, 2, 2])
    np.testing.assert_array_equal(
      got[1].observation['desired_goal'], image[[1, 1]], strict=True
    )

  def test_no_episodes(self):
    got = relabel.apply(add_goal.AddGoal(dims=[0]), _episodes()[:0])
    self.assertEqual(got.observation['desired_goal'].shape, (0, 1))

  @parameterized.parameters(
    ({'dims': [2]}, 'entries .2. of 2'),
    ({'key': 'state'}, 'one flat array'),
    ({'key': [0, 1]}, 'takes a key'),
    ({'desired': 'goal'}, 'no extra or fact'),
    ({'desired': 'target'}, r'achieved goal is float32\[2\]'),
  )
  def test_mistakes(self, arguments, message):
    with self.assertRaisesRegex(relabel.InputError, message):
      relabel.apply(add_goal.AddGoal(**arguments), _episodes())


if __name__ == '__main__':
  absltest.main()
