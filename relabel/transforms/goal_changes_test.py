"""Tests `SplitOnGoalChange` against a plain loop."""

import copy

import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies as st

import relabel
from relabel.testing import data, reference


def _pieces(task, episode, late):
  pieces, goal = [], None
  for t, frame in enumerate(copy.deepcopy(episode[:-1])):
    before, goal = goal, task.desired(episode[t + late]['observation'])
    if not np.array_equal(before, goal):
      pieces.append([])
    frame['observation'] = task.with_goal(frame['observation'], goal)
    after = task.with_goal(copy.deepcopy(episode[t + 1]['observation']), goal)
    pieces[-1][-1:] = [frame, reference.boundary_after(frame, after)]
  pieces[-1][-1] = {**episode[-1], 'observation': after}
  for piece in pieces:
    piece[0]['step_type'] = reference.FIRST
    piece[-2]['next_step_type'] = reference.LAST
  return pieces


class SplitOnGoalChangeTest(absltest.TestCase):
  def test_a_new_goal_mid_episode(self):
    episode = data.line([0, 1, 2, 3, 4]).replace(
      observation=np.float32([[0, 2], [1, 2], [2, 4], [3, 4], [4, 4]]),
      reward=np.float32([0, 1, 0, 1, 0]),
      extras={'note': np.arange(5)},
    )
    pieces = relabel.apply(relabel.SplitOnGoalChange(data.LINE), episode)
    self.assertEqual(
      pieces.observation.T.tolist(), [[0, 1, 2, 2, 3, 4], [2, 2, 2, 4, 4, 4]]
    )
    self.assertEqual(pieces.reward.tolist(), [0, 1, 0, 0, 1, 0])
    self.assertEqual(pieces.discount.tolist(), [1] * 6)
    self.assertEqual(pieces.extras['note'].tolist(), [0, 1, 2, 2, 3, 4])
    self.assertEqual(pieces.facts['headless'].tolist(), [False, True])
    self.assertLen(set(pieces.facts['id']), 2)
    np.testing.assert_equal(pieces.facts['id'], pieces.facts['source_id'])

  @data.examples(60)
  @hypothesis.given(
    st.integers(0, 999),
    st.sampled_from(data.World.KINDS),
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.booleans(),
  )
  def test_equals_a_loop(self, seed, kind, lengths, late):
    world = data.World(seed, kind)
    episodes = world.episodes(lengths)
    split = relabel.SplitOnGoalChange(world.layout, late=late)
    expected = [
      piece
      for episode in reference.unpack(episodes)
      for piece in _pieces(world.task, episode, late)
    ]
    result = relabel.apply(split, episodes)
    reference.assert_same(reference.unpack(result), expected)


if __name__ == '__main__':
  absltest.main()
