"""Tests that a goal in other columns, or in a stack, is relabeled the same."""

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_goals
from relabel.episodes import nest
from relabel.testing import data, reference


def _stack(episodes):
  frame = np.arange(episodes.num_frames)
  first = episodes.starts.repeat(episodes.lengths)
  index = np.maximum(frame[:, None] + np.arange(-2, 1), first[:, None])
  return episodes.replace(observation=nest.take(episodes.observation, index))


def _newest(frames):
  observation = nest.map(lambda x: x[:, -1], frames.observation)
  return frames._replace(observation=observation)


class LayoutsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(data.caught())  # The audit: these goals change.

  def relabeled(self, world, layout, episodes):
    hindsight = relabel.Hindsight(
      layout, world.reward, relabel.Visited(), keep_original=False, audit='warn'
    )
    return relabel.apply(hindsight, episodes, seed=0)

  @parameterized.parameters(*data.World.KINDS)
  def test_stacked(self, kind):
    world = data.World(0, kind)
    episodes = world.episodes([5, 1, 9])
    plain = self.relabeled(world, world.layout, episodes)
    layout = relabel.StackedLayout(world.layout)
    stacked = self.relabeled(world, layout, _stack(episodes))
    reference.assert_same(
      reference.rows(_newest(stacked.frames)), reference.rows(plain)
    )
    oldest = nest.map(lambda x: x[:, 0], stacked.observation)
    np.testing.assert_equal(
      world.layout.desired(oldest), world.layout.desired(plain.observation)
    )

  def test_padding_stays_zeros(self):
    layout = relabel.StackedLayout(data.LINE)
    stacks = np.float32(
      [
        [[0, 0], [0, 0], [1, 5]],
        [[0, 0], [0, 5], [1, 5]],
        [[0, 0], [0, 0], [1, 0]],  # Under a goal of 0, these may be real.
      ]
    )
    got = layout.set_goal(stacks, np.full((3, 1), 7, np.float32))
    self.assertEqual(got[..., 1].tolist(), [[0, 0, 7], [0, 7, 7], [7, 7, 7]])

  def test_a_repr_builds_the_layout(self):
    for code in (
      'relabel.ConcatLayout(goal_size=2, achieved_start=3, desired_start=0)',
      "relabel.DictLayout(desired_key=['goal', 'again'])",
      'relabel.StackedLayout(layout=relabel.DictLayout())',
    ):
      self.assertEqual(repr(eval(code)), code)

  def test_desired_start(self):
    world = data.World(0)
    episodes, order = world.episodes([5, 1, 9]), [3, 4, 1, 2, 0]
    plain = self.relabeled(world, world.layout, episodes)
    moved = self.relabeled(
      world,
      relabel.ConcatLayout(2, 2, desired_start=0),
      episodes.replace(observation=episodes.observation[:, order]),
    )
    reference.assert_same(
      reference.rows(moved),
      reference.rows(plain.replace(observation=plain.observation[:, order])),
    )

  def test_flags(self):
    episode = data.line([0, 1, 2, 3, 4]).replace(
      observation=np.float32(
        [[0, 2, 7], [1, 2, 7], [2, 2, 7], [3, 4, 7], [4, 4, 7]]
      ),
      reward=np.float32([0, 1, 0, 1, 0]),
    )
    folder = self.create_tempdir().full_path
    relabel.save(_stack(episode), f'{folder}/in.npz')
    flags = (
      f'--input={folder}/in.npz --output={folder}/out.npz --goal_size=1 '
      '--desired_start=1 --stacked --split_on_goal_change --late_goal '
      '--tolerance=0 --nokeep_original'
    )
    self.assertEqual(relabel_goals.run(flags.split()), 0)
    result = relabel.load(f'{folder}/out.npz')
    self.assertEqual(
      result.observation[:, -1].T.tolist(),
      [[0, 1, 2, 2, 3, 4], [2, 2, 2, 4, 4, 4], [7] * 6],
    )

  def test_errors(self):
    with self.assertRaisesRegex(relabel.InputError, 'overlap'):
      relabel.ConcatLayout(3, desired_start=2)
    with self.assertRaisesRegex(relabel.InputError, 'desired_start 4'):
      relabel.ConcatLayout(3, desired_start=4).desired(np.zeros((1, 6)))
    with self.assertRaisesRegex(relabel.InputError, 'history axis'):
      relabel.StackedLayout(data.LINE).desired(np.zeros((1, 6)))


if __name__ == '__main__':
  absltest.main()
