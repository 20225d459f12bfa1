"""Tests of a `HindsightReplayBuffer` in TensorFlow's checkpoints."""

import os
import pathlib
import tracemalloc

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.trajectories import trajectory

import relabel
from relabel.episodes import archive
from relabel.testing import buffers, data, interrupts

TESTDATA = pathlib.Path(__file__).parents[2] / 'testdata'
FUTURE = relabel.Hindsight(data.LINE, data.MATCH, relabel.Future())


def make(length, like=None, **options):
  spec = buffers.spec_of((like or data.line([0, 1])).frames)
  options = {'hindsight': FUTURE, 'priority_exponent': 1, **options}
  return relabel.HindsightReplayBuffer(spec, 1, length, **options)


def feed(buffer, states, which):
  for t in which:
    frame = data.cut(data.line(states).frames, [t])
    buffer.add_batch(trajectory.Trajectory(*frame))


def checkpointed():
  """Returns the buffer that testdata/hindsight_buffer_v2 was saved from."""
  buffer = make(8, relabel_probability=0.25, seed=0)
  buffer.add_episodes(data.lines([0, 1, 2], [10, 11, 12]))
  buffer.add_episodes(data.line([20, 21, 22]))
  feed(buffer, [30, 31, 32], [0, 1])
  buffer.update_priorities([3, 4, 8, 9], [1, 2, 3, 4])
  return buffer


def priorities(buffer):
  """Returns each state's, in units of the least."""
  windows, info = buffer.sample(500)
  ratios = np.round(info.probabilities / info.probabilities.min(), 3)
  return dict(zip(windows.observation[:, 0, 0], ratios, strict=True))


def wide(count):
  """Returns episodes of 3 frames of 64 KiB, each with a number of its own."""
  episodes = data.lines(*np.arange(3 * count).reshape(-1, 3).tolist())
  number = np.arange(3 * count, dtype=np.int32)
  return episodes.replace(
    policy_info=number[:, None].repeat(1 << 14, axis=1),
    extras={'infos': {'effort': number}},
  )


class _Version1(tf.train.experimental.PythonState):
  def serialize(self):
    return (TESTDATA / 'hindsight_buffer_v1.npz').read_bytes()

  def deserialize(self, string_value):
    raise NotImplementedError


class CheckpointsTest(parameterized.TestCase):
  def save(self, buffer):
    prefix = os.path.join(self.create_tempdir().full_path, 'ckpt')
    return tf.train.Checkpoint(buffer=buffer).write(prefix)

  def restore(self, buffer, path):
    tf.train.Checkpoint(buffer=buffer).read(str(path)).assert_consumed()
    return buffer

  @parameterized.product(version=[1, 2], length=[6, 8, 9, 50])
  def test_each_version_restores_at_any_size(self, version, length):
    path = TESTDATA / 'hindsight_buffer_v2/ckpt'
    if version == 1:
      path = self.save(tf.train.Checkpoint(_state=_Version1()))
    with data.caught() as warned:
      buffer = self.restore(make(length), path)
    self.assertEmpty(warned)
    self.assertEqual(buffer.relabel_probability, {1: 0.8, 2: 0.25}[version])
    self.assertEqual(priorities(buffer), {10: 1, 11: 2, 20: 3, 21: 4})
    # An id from before names the same step, or none.
    buffer.update_priorities([4], [5])
    self.assertEqual(priorities(buffer)[11], 5 if length == 8 else 2)
    windows, info = buffer.sample(99)
    buffer.update_priorities(info.ids, windows.observation[:, 0, 0] // 10)
    self.assertEqual(priorities(buffer), {10: 1, 11: 1, 20: 2, 21: 2})
    feed(buffer, [30, 31, 32], [2])
    self.assertContainsSubset([20, 21, 30, 31], priorities(buffer))

  def test_a_smaller_buffer_keeps_the_newest(self):
    episodes = wide(40)
    saved = make(100, episodes, infos=['effort'])
    for one in episodes:
      saved.add_episodes(one)
    path = self.save(saved)
    for length, kept, warning in (50, 16, '51 frames.*least 99'), (99, 33, ''):
      with data.caught() as warned:
        buffer = self.restore(make(length, episodes, infos=['effort']), path)
      self.assertRegex(''.join(warned), warning or '^$')
      found, newest = relabel.read_episodes(buffer), episodes[-kept:]
      np.testing.assert_equal(tuple(found.frames), tuple(newest.frames))
      np.testing.assert_equal(found.extras, newest.extras)

  def test_more_environments_drop_only_open_episodes(self):
    spec = checkpointed().data_spec
    buffer = relabel.HindsightReplayBuffer(spec, 2, 8, hindsight=FUTURE)
    with data.caught() as warned:
      self.restore(buffer, TESTDATA / 'hindsight_buffer_v2/ckpt')
    self.assertRegex(warned[0], 'batch_size=1')
    self.assertEqual(priorities(buffer), {10: 1, 11: 1, 20: 1, 21: 1})

  def test_python_holds_little_at_once(self):
    episodes = wide(128)
    saved, buffer = make(384, episodes), make(384, episodes)
    saved.add_episodes(episodes)
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    self.restore(buffer, self.save(saved))
    peak = tracemalloc.get_traced_memory()[1]
    self.assertLess(peak, 0.5 * episodes.policy_info.nbytes)
    self.assertEqual(buffer.num_frames(), 384)

  def test_bfloat16_and_text(self):
    half = np.array([1.5, -2], tf.bfloat16.as_numpy_dtype)
    info = {'half': half, 'text': np.array([b'a\0', b''], object)}
    episodes = data.line([0, 1]).replace(policy_info=info)
    saved = make(4, episodes)
    saved.add_episodes(episodes)
    buffer = self.restore(make(4, episodes), self.save(saved))
    found = relabel.read_episodes(buffer).policy_info
    for name, column in info.items():
      self.assertEqual(found[name].dtype, column.dtype)
      self.assertEqual(found[name].tolist(), column.tolist())

  def test_str_is_saved_as_tensorflow_would(self):
    like = data.line([0, 1]).replace(policy_info=np.array([b'', b''], object))
    saved = make(4, like)
    frames = like.frames._replace(policy_info=np.array(['é', 'a']))
    for t in range(2):
      saved.add_batch(trajectory.Trajectory(*data.cut(frames, [t])))
    buffer = self.restore(make(4, like), self.save(saved))
    found = relabel.read_episodes(buffer).policy_info
    self.assertEqual(found.tolist(), ['é'.encode(), b'a'])

  def test_warns_when_it_overrules_an_argument(self):
    path = TESTDATA / 'hindsight_buffer_v2/ckpt'
    with data.caught() as warned:
      self.restore(make(8, relabel_probability=0.25), path)
      buffer = self.restore(make(8, relabel_probability=0), path)
    self.assertLen(warned, 1)
    self.assertRegex(warned[0], 'relabel_probability from 0.0 to 0.25')
    buffer.relabel_probability = 0
    stored = relabel.read_episodes(buffer).observation[:, 1]
    self.assertContainsSubset(buffer.sample(99)[0].observation[:, 0, 1], stored)

  def test_two_buffers_and_a_variable_under_a_manager(self):
    folder = self.create_tempdir().full_path
    saved = tf.train.Checkpoint(a=checkpointed(), b=make(4), v=tf.Variable(1))
    manager = tf.train.CheckpointManager(saved, folder, max_to_keep=1)
    manager.save()
    path = manager.save()
    names = {name.split('.')[0] for name in os.listdir(folder)}
    self.assertEqual(names, {'checkpoint', 'ckpt-2'})
    restored = tf.train.Checkpoint(b=checkpointed(), v=tf.Variable(0))
    status = restored.restore(path)
    restored.a = make(8)  # Restored late.
    status.assert_consumed()
    self.assertEqual([restored.a.num_frames(), restored.b.num_frames()], [6, 0])

  def test_written_in_a_graph(self):
    buffer, path = make(8), self.create_tempdir().full_path + '/ckpt'
    checkpoint = tf.train.Checkpoint(buffer=buffer)
    write = tf.function(lambda: checkpoint.write(path))
    write()
    buffer.add_episodes(data.line([0, 1]))
    write()
    self.assertEqual(self.restore(make(8), path).num_frames(), 2)

  def test_an_interrupted_save_leaves_the_former_files(self):
    buffer = checkpointed()
    path = self.save(buffer)
    names = set(os.listdir(os.path.dirname(path)))
    write = tf.train.Checkpoint(buffer=buffer).write
    for place, _ in interrupts.at_each_line(
      lambda: path, write, ('relabel/episodes/archive.py',)
    ):
      if set(os.listdir(os.path.dirname(path))) != names:
        self.fail(place)
      self.assertEqual(self.restore(make(8), path).num_frames(), 6)

  def test_a_damaged_piece_leaves_a_working_buffer(self):
    path = self.save(checkpointed())
    piece = sorted(pathlib.Path(path).parent.glob('*.data-*'))[2]
    piece.write_bytes(piece.read_bytes()[:99])
    buffer = checkpointed()
    with self.assertRaises(Exception):  # noqa: B017
      self.restore(buffer, path)
    buffer.add_episodes(data.line([5, 6, 7]))
    self.assertEqual(priorities(buffer), {5: 1, 6: 1})

  def test_a_refusal_changes_nothing(self):
    buffer = checkpointed()
    with self.assertRaisesRegex(relabel.InputError, 'policy_info'):
      self.restore(buffer, self.save(make(8, wide(1))))
    with self.assertRaisesRegex(relabel.InputError, 'Upgrade'):
      buffer._state.deserialize(archive.dumps({}, 4))
    self.assertEqual(priorities(buffer), {10: 1, 11: 2, 20: 3, 21: 4})


if __name__ == '__main__':
  absltest.main()
