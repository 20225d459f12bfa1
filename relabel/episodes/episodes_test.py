"""Tests of `Episodes`, and of the rules for fragments."""

import types

import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies as st

import relabel
from relabel.episodes import fragments
from relabel.testing import data, reference
from relabel.testing.reference import FIRST, LAST, MID


def step(kind, observation):
  return types.SimpleNamespace(
    step_type=np.int32(kind), observation=np.float32(observation)
  )


class EpisodesTest(absltest.TestCase):
  def test_indexing(self):
    episodes = data.lines([0, 1], [10, 11, 12], [20, 21])
    self.assertEqual((len(episodes), episodes.num_frames), (3, 7))
    for key, states in [
      (1, [10, 11, 12]),
      (-1, [20, 21]),
      (slice(1, None), [10, 11, 12, 20, 21]),
      (slice(None, None, -2), [20, 21, 0, 1]),
      (slice(5, 9), []),
      ([2, 0], [20, 21, 0, 1]),
      ([], []),
      (np.array([True, False, False]), [0, 1]),
    ]:
      self.assertEqual(episodes[key].observation[:, 0].tolist(), states)
    self.assertEqual([e.facts['id'].item() for e in episodes], [0, 1, 2])
    with self.assertRaises(IndexError):
      episodes[3]

  def test_wrong_columns_are_named(self):
    episodes = data.line([0, 1, 2])
    for pattern, changes in [
      ('action has shape', {'action': np.zeros(2)}),
      ('extras/info has shape', {'extras': {'info': np.zeros(5)}}),
      ("fact 'task'", {'facts': {'task': ['door']}}),
      ('from_trajectory', {'step_type': np.array([0, 0, 2])}),
    ]:
      with self.assertRaisesRegex(relabel.InputError, pattern):
        episodes.replace(**changes)

  def test_joining_never_casts(self):
    one = data.line([0, 1])
    other = one.replace(observation=one.observation.astype(np.float64))
    with self.assertRaisesRegex(relabel.InputError, 'float32.*float64'):
      relabel.Episodes.concatenate([one, other])

  def test_list_of_batched_frames(self):
    rows = [data.line([0, 1, 2]).frames, data.line([10, 11, 12]).frames]
    block = data.stack(
      [{name: getattr(r, name) for name in reference.FIELDS} for r in rows]
    )
    frames = [data.cut(block, np.s_[:, t]) for t in range(3)]
    states = relabel.Episodes.from_trajectory(frames).observation[:, 0]
    self.assertEqual(states.tolist(), [0, 1, 2, 10, 11, 12])


class FragmentsTest(absltest.TestCase):
  @data.examples(150)
  @hypothesis.given(
    st.integers(0, 999),
    st.sampled_from(data.World.KINDS),
    st.lists(st.integers(1, 4), min_size=1, max_size=6),
    st.sampled_from([None, FIRST, MID, LAST]),
  )
  def test_agrees_with_loop(self, seed, kind, lengths, next_kind):
    world = data.World(seed, kind)
    frames = world.stream(lengths, damage=0.6)
    last = last_step = None
    if next_kind is not None:
      last = (next_kind, world.observation(world.goal()))
      last_step = types.SimpleNamespace(step_type=last[0], observation=last[1])
    columns = data.stack(frames)
    with data.caught():
      episodes = relabel.Episodes.from_trajectory(columns, last_step=last_step)
    expected, filler = reference.split(frames, last)
    reference.assert_same(reference.unpack(episodes), expected)
    self.assertEqual(episodes.facts['filler'].tolist(), filler)
    reference.assert_same(reference.rows(columns), frames)

  def test_each_kind_is_counted(self):
    running = data.line([0, 1, 2, 3]).frames
    ended = data.line([0, 1, 2, 3], discount=0).frames
    for frames, key, last_step, states, counts in [
      (running, [3, 0, 1, 2, 3], None, [0, 1, 2, 3], {'lone_boundary': 1}),
      (running, [2, 3], None, [2, 3], {'no_head': 1}),
      (running, [0], step(MID, [1, 99]), [0, 1], {'closed_by_last_step': 1}),
      (running, [0, 1, 2], None, [0, 1, 2], {'cut_short': 1}),
      (running, [0], None, [], {'lone_step': 1}),
      (ended, [0, 1, 2], None, [0, 1, 2, 2], {'filler': 1}),
      (
        running,
        [0, 1, 0, 1, 2, 3],
        None,
        [0, 1, 0, 1, 2, 3],
        {'reset': 1, 'cut_short': 1},
      ),
    ]:
      episodes = relabel.Episodes.from_trajectory(
        data.cut(frames, key), last_step=last_step
      )
      self.assertEqual(episodes.observation[:, 0].tolist(), states)
      self.assertEqual(episodes.fragments, counts)

  def test_discount_on_the_boundary(self):
    frames = data.line([0, 1, 2]).frames
    frames = frames._replace(discount=np.float32([1, 1, 0]))
    for option, discount in [(False, [1, 1, 0]), (True, [1, 0, 1])]:
      episodes = relabel.Episodes.from_trajectory(
        frames, boundary_terminates=option
      )
      self.assertEqual(episodes.discount.tolist(), discount)
      self.assertEqual(episodes.fragments, {'boundary_discount': 1})

  def test_reset_state_never_closes_an_episode(self):
    frames = data.cut(data.line([0, 1, 2]).frames, [0, 1])
    with data.caught() as warned:
      episodes = relabel.Episodes.from_trajectory(
        frames, last_step=step(FIRST, [10, 99])
      )
    self.assertEqual(episodes.observation[:, 0].tolist(), [0, 1])
    self.assertRegex(warned[0], "last_step doesn't follow")

  def test_older_last_step_warns(self):
    frames = data.cut(data.line([0, 1, 2]).frames, [0])
    older = step(MID, [5, 99])
    older.reward = np.float32(7)
    with data.caught() as warned:
      relabel.Episodes.from_trajectory(frames, last_step=older)
    self.assertRegex(warned[0], 'reward of last_step')

  def test_replacing_facts_keeps_filler(self):
    frames = data.cut(data.line([0, 1], discount=0).frames, [0])
    episodes = relabel.Episodes.from_trajectory(frames).replace(
      facts={'x': [1]}
    )
    self.assertTrue(episodes.facts['filler'].all())

  def test_filler_is_found_again_by_its_mark_alone(self):
    frames = data.line([0, 1, 1], discount=0).frames
    marked = fragments.mark_filler(frames, np.array([2]))
    reference.assert_same(reference.rows(marked), reference.rows(frames))
    for columns, is_filler in [(frames, False), (marked, True)]:
      episodes = relabel.Episodes.from_trajectory(columns)
      self.assertEqual(episodes.facts['filler'].tolist(), [is_filler])
      self.assertEqual(episodes.reward.tobytes(), frames.reward.tobytes())

  def test_no_frames(self):
    frames = data.cut(data.line([0, 1]).frames, slice(0))
    self.assertEmpty(relabel.Episodes.from_trajectory(frames))


if __name__ == '__main__':
  absltest.main()
