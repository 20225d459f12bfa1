import os
import tempfile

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

  @parameterized.parameters(
    (relabel.SparseReward(1), [0, 1, 0]),
    (relabel.SparseReward(9), [1, 1, 0]),
    (relabel.DistanceReward(tolerance=1), [-5, -1, -9]),
  )
  def test_a_fall_is_not_paid_and_stays_a_termination(self, reward, paid):
    fall = data.line([0, 4, 8, 9], discount=0)
    fall = fall.replace(reward=np.float32([1, 1, 1, 0]))
    layout, goals = relabel.DictLayout(), relabel.Preset([[8.0], [50.0]], 2)
    chain = relabel.Chain(
      add_goal.AddGoal(dims=[0]),
      relabel.Rescore(reward, layout=layout),
      relabel.Hindsight(layout, reward, goals, terminate=False),
    )
    got = relabel.apply(chain, fall)
    self.assertEqual(got[0].reward[:-1].tolist(), paid)
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [0, 0, 0])
    self.assertEqual(got.reward[got.boundaries - 1].max(), paid[-1])
    self.assertTrue(got.facts[add_goal.INVENTED].all())

  @parameterized.parameters(
    {'extras': {'infos': {'is_success': np.float32([0, 1, 0])}}},
    {'facts': {'success': [True]}},
  )
  def test_a_marked_success_is_paid(self, **marks):
    layout, reward = relabel.DictLayout(), relabel.SparseReward(0)
    chain = relabel.Chain(
      add_goal.AddGoal(dims=[0]),
      relabel.Rescore(reward, layout=layout),
      relabel.Hindsight(layout, reward, relabel.Preset([[50.0]])),
    )
    won = data.line([0, 1, 2], discount=0).replace(**marks)
    got = relabel.apply(chain, won)
    self.assertEqual(got.reward.tolist(), [0, 1, 0, 0, 0, 0])
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [0, 1])

  @parameterized.parameters('npz', 'mat', 'minari', 'rlds')
  def test_the_marks_survive_saving(self, kind):
    source = data.lines([0, 1, 2], [5, 6], discount=0)
    source = relabel.apply(add_goal.AddGoal(dims=[0]), source)
    with tempfile.TemporaryDirectory() as folder:
      path = os.path.join(folder, f'falls.{kind}')
      relabel.save(source, path, format=kind)
      got = relabel.load(path)
    self.assertEqual(got.extras['crash_frame'].tolist(), [0, 0, 1, 0, 1])
    self.assertEqual(got.facts[add_goal.INVENTED].tolist(), [1, 1])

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
