"""Tests of bulk reads and writes, against `add_batch` and a plain loop."""

import hypothesis
import numpy as np
import tensorflow as tf
from absl.testing import absltest
from hypothesis import strategies as st
from tf_agents.replay_buffers import table, tf_uniform_replay_buffer
from tf_agents.trajectories import time_step
from tf_agents.utils import common

import relabel
from relabel.testing import buffers, data, reference

LIKE = data.line([0, 1]).frames


def final(reward=data.MATCH, **options):
  return relabel.Hindsight(data.LINE, reward, relabel.Final(), **options)


def states(buffer):
  return [e.observation[:, 0].tolist() for e in relabel.read_episodes(buffer)]


class BulkTest(absltest.TestCase):
  @data.examples(30)
  @hypothesis.given(
    st.integers(0, 999),
    st.sampled_from(data.World.KINDS),
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from([5, 50]),
  )
  def test_copy_agrees_with_loop(self, seed, kind, rows, target_rows, length):
    world = data.World(seed, kind)
    streams = [
      world.stream(world.rng.integers(1, 5, 12), damage=0.2)[:12]
      for _ in range(rows)
    ]
    columns = [data.stack(stream) for stream in streams]
    source = buffers.fill(buffers.uniform(columns[0], rows, length), *columns)
    target = buffers.uniform(columns[0], target_rows, 1000)
    hindsight = relabel.Hindsight(
      world.layout, world.reward, relabel.EveryState(), audit='off'
    )
    with data.caught():
      relabel.copy_replay_buffer(source, target, hindsight)

    expected = [[] for _ in range(target_rows)]
    for stream in streams:
      episodes, filler = reference.split(stream[-length:])
      for episode in reference.hindsight(
        world.task, episodes, filler, reference.every_state(world.task)
      ):
        min(expected, key=len).extend(episode)
    for row, frames in zip(buffers.rows_of(target), expected, strict=True):
      reference.assert_same(row[: len(frames)], frames)
      self.assertLen(row, max(map(len, expected)))
      for padding in row[len(frames) :]:
        self.assertEqual(padding['step_type'], reference.LAST)

  def test_state_equals_that_after_add_batch(self):
    world = data.World(0, 'dict')
    first, second = world.episodes([3, 2, 4]), world.episodes([5, 9, 7])
    ours, theirs = [buffers.uniform(first.frames, 1, 16) for _ in range(2)]
    for episodes in (first, first, second):
      with data.caught() as warned:
        relabel.add_episodes(ours, episodes)
      buffers.fill(theirs, episodes.frames)
      for a, b in zip(ours.variables(), theirs.variables(), strict=True):
        np.testing.assert_array_equal(a, b)
    self.assertRegex(warned[0], '24 frames.*holds 16')

    folder = self.create_tempdir().full_path
    common.Checkpointer(folder, buffer=ours).save(0)
    restored = buffers.uniform(first.frames, 1, 16)
    common.Checkpointer(folder, buffer=restored).initialize_or_restore()
    for buffer in (restored, theirs):
      buffers.fill(buffer, first.frames)
    reference.assert_same(buffers.rows_of(restored), buffers.rows_of(theirs))

  def test_strings_and_empty_buffers(self):
    episodes = data.line([0, 1])
    episodes = episodes.replace(policy_info=np.array([b'a', b'b\0'], object))
    source, target = [buffers.uniform(episodes.frames) for _ in range(2)]
    self.assertEqual(relabel.copy_replay_buffer(source, target).frames_in, 0)
    relabel.add_episodes(source, episodes)
    relabel.copy_replay_buffer(source, target)
    info = relabel.read_episodes(target).policy_info
    self.assertEqual(info.tolist(), [b'a', b'b\0'])

  def test_parallel_rows_and_last_step(self):
    rows = data.line([0, 1]).frames, data.line([10, 11, 12]).frames
    source = buffers.uniform(LIKE, 2)
    buffers.fill(source, *[data.cut(row, slice(2)) for row in rows])
    last_step = time_step.TimeStep(
      tf.constant([0, 2]), (), (), tf.constant([[50.0, 99], [12, 99]])
    )
    target = buffers.uniform(LIKE)
    relabel.copy_replay_buffer(
      source, target, final(keep_original=False), last_step=last_step
    )
    goals = relabel.read_episodes(target).observation[:, 1]
    self.assertEqual(goals.tolist(), [1, 1, 12, 12, 12])

  def test_future_after_the_ring_wraps(self):
    source, target = buffers.uniform(LIKE, 1, 4), buffers.uniform(LIKE)
    buffers.fill(source, data.lines([0, 1, 2], [10, 11, 12]).frames)
    hindsight = relabel.Hindsight(
      data.LINE, data.MATCH, relabel.Future(20), keep_original=False
    )
    relabel.copy_replay_buffer(source, target, hindsight, seed=0)
    goals = relabel.read_episodes(target).observation[:, 1]
    self.assertEqual(set(goals), {11, 12})

  def test_open_rows_are_closed_first(self):
    running = data.cut(data.line([0, 1, 2, 3]).frames, slice(3))
    ended = data.cut(data.line([4, 5, 6, 7], discount=0).frames, slice(3))
    begun = data.cut(data.lines([8, 9], [10, 11]).frames, slice(3))
    target = buffers.fill(buffers.uniform(LIKE, 3), running, ended, begun)
    with data.caught() as warned:
      relabel.add_episodes(target, data.lines([20, 21], [30, 31], [40, 41]))
    self.assertRegex(warned[0], '3 of the 3 rows')
    result = relabel.read_episodes(target)
    self.assertEqual(
      states(target),
      [[0, 1, 2], [20, 21], [4, 5, 6, 6], [30, 31], [8, 9], [40, 41]],
    )
    self.assertEqual(list(result.fragments), ['lone_boundary'])
    self.assertEqual(result.facts['filler'].tolist(), [0, 0, 1, 0, 0, 0])

  def test_source_is_target(self):
    buffer = buffers.uniform(LIKE)
    buffers.fill(buffer, data.cut(data.line([0, 1, 2]).frames, slice(2)))
    last_step = time_step.truncation(np.float32([2, 99]), 0.0)
    with data.caught() as warned:
      relabel.copy_replay_buffer(
        buffer, buffer, final(keep_original=False), last_step=last_step
      )
    self.assertEqual(states(buffer), [[0, 1, 2], [0, 1, 2]])
    self.assertNotIn('twice', ''.join(warned))
    with data.caught() as warned:
      relabel.copy_replay_buffer(buffer, buffer, final())
    self.assertLen(states(buffer), 6)
    self.assertRegex(warned[0], 'stored twice')

  def test_padding_warns(self):
    with data.caught() as warned:
      relabel.add_episodes(buffers.uniform(LIKE, 4), data.line([0, 1]))
    self.assertRegex(warned[0], '6 of the 8 frames')

  def test_nothing_is_written_after_an_error(self):
    target = buffers.uniform(LIKE)
    good = data.line([0, 1])
    wide = good.replace(observation=good.observation.astype(np.float64))
    with self.assertRaisesRegex(relabel.InputError, 'observation is float64'):
      relabel.add_episodes(target, [good, wide])
    reward = relabel.ObservationReward(lambda obs: np.nan if obs[0] > 5 else 0)
    with self.assertRaisesRegex(relabel.InputError, 'nan'), data.caught():
      chunks = relabel.stream(
        final(reward, audit='off'), [good, data.line([7, 8])]
      )
      relabel.add_episodes(target, chunks)
    self.assertEqual(target.num_frames(), 0)

  def test_subclass_gets_its_own_add_batch(self):
    class Doubling(tf_uniform_replay_buffer.TFUniformReplayBuffer):
      def _add_batch(self, items):
        return super()._add_batch(items.replace(reward=2 * items.reward))

    target = Doubling(buffers.spec_of(LIKE), 2)
    relabel.add_episodes(target, data.lines([0, 1], [2, 3]))
    rewards = relabel.read_episodes(target).reward
    self.assertEqual(rewards.tolist(), [-2, 0, -2, 0])


class OwnTableTest(absltest.TestCase):
  def test_a_table_fn_is_written_read_and_sampled_by_its_methods(self):
    calls = set()

    class Logged(table.Table):
      def read(self, rows, slots=None):
        calls.add('read')
        return super().read(rows, slots)

      def write(self, rows, values, slots=None):
        calls.add('write')
        return super().write(rows, values, slots)

    episodes = data.lines([0, 1], [10, 11, 12])
    buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
      buffers.spec_of(episodes.frames), 1, 8, table_fn=Logged
    )
    for _ in range(2):
      relabel.add_episodes(buffer, episodes)
    states = relabel.read_episodes(buffer).observation[:, 0]
    self.assertEqual(states.tolist(), [10, 11, 12, 0, 1, 10, 11, 12])
    windows, _ = next(iter(relabel.as_dataset(buffer, 50, seed=0)))
    self.assertEqual(set(windows.observation[:, 0, 0].numpy()), {0, 10, 11})
    self.assertEqual(calls, {'read', 'write'})


if __name__ == '__main__':
  absltest.main()
