"""Checkpoints, against TF-Agents' own buffer and `Checkpointer`."""

import json
import pathlib

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.utils import common

import relabel
from relabel.episodes import nest
from relabel.formats import base, files
from relabel.testing import buffers, damage, data, reference

_Buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer


def _filled(rows, length, steps, kind='flat'):
  streams = [
    data.stack(data.World(row, kind).stream([3, 1, 4, 2, 5], 0.3)[:steps])
    for row in range(rows)
  ]
  return buffers.fill(buffers.uniform(streams[0], rows, length), *streams)


def _held(buffer):
  return relabel.Episodes.from_trajectory(buffer.gather_all())


class CheckpointTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.path = pathlib.Path(self.create_tempdir().full_path, 'saved')

  def save(self, step=1, **objects):
    common.Checkpointer(str(self.path), **objects).save(step)

  def restore(self, buffer):
    saved = common.Checkpointer(str(self.path), replay_buffer=buffer)
    saved.initialize_or_restore().assert_consumed()
    return buffer

  def assert_refused(self, text):
    with self.assertRaisesRegex(relabel.InputError, text):
      relabel.load(self.path)

  @parameterized.parameters(
    (1, 20, 9, 'dict'),
    (3, 5, 12, 'dict'),
    (2, 6, 6, 'image'),
    (4, 9, 2, 'flat'),
  )
  def test_reads_any_rows(self, rows, length, steps, kind):
    buffer = _filled(rows, length, steps, kind)
    agent = tf.train.Checkpoint(weights=tf.Variable([1.0]), memory=buffer)
    self.save(agent=agent, step_count=tf.Variable(3))
    want = _held(buffer)
    for size in (1, 1 << 20):
      chunks = files.read(str(self.path), base.Options(chunk_bytes=size))
      got = relabel.Episodes.concatenate(chunk.episodes for chunk in chunks)
      damage.assert_same(got, want)
      self.assertEqual(got.fragments, want.fragments)

  def test_nests_and_dtypes(self):
    x = np.arange(2)
    episodes = data.line([0, 1]).replace(
      observation={
        'a/b': (x > 0, (), x.astype(np.uint32)),
        'text': np.array([b'a\0', b''], object),
        '7': x.astype(tf.bfloat16.as_numpy_dtype),
      }
    )
    self.save(
      rb=buffers.fill(buffers.uniform(episodes.frames), episodes.frames)
    )
    loaded = relabel.load(self.path)
    damage.assert_same(loaded, episodes)
    tf.nest.assert_same_structure(loaded.frames, episodes.frames)
    self.path = self.path.with_name('ours')
    relabel.save(episodes, self.path, format='checkpoint')
    buffer = self.restore(buffers.uniform(episodes.frames, 1, 2))
    damage.assert_same(_held(buffer), episodes)

  def test_cleared_buffer(self):
    buffer = _filled(2, 5, 12)
    buffer.clear()
    # One for both: a new `Checkpointer` would first restore the buffer.
    checkpointer = common.Checkpointer(str(self.path), rb=buffer)
    checkpointer.save(1)
    self.assertEmpty(relabel.load(self.path))
    rows = [data.stack(data.World(i).episode(2)) for i in range(2)]
    buffers.fill(buffer, *rows)
    checkpointer.save(2)
    self.assertLen(relabel.load(self.path), 2)
    damage.assert_same(relabel.load(self.path), _held(buffer))
    self.assertEmpty(relabel.load(self.path / 'ckpt-1.index'))

  def test_a_moved_folder_is_read_in_place(self):
    buffer = _filled(1, 9, 6)
    self.save(rb=buffer)
    (self.path / 'checkpoint').write_text('model_checkpoint_path: "/x/ckpt-1"')
    damage.assert_same(relabel.load(self.path), _held(buffer))

  def test_ambiguous_checkpoints(self):
    self.save(1, a=_filled(1, 4, 2), b=_filled(1, 4, 2))
    self.assert_refused('2 buffers: a, b')
    self.save(2, agent=tf.Variable(1))
    self.assert_refused('holds agent.*no TFUniformReplayBuffer')
    self.save(3, c=_filled(2, 4, 1))
    self.assert_refused("number of rows can't be told")
    self.save(4, d=_Buffer({'x': tf.TensorSpec([])}, 1, 4))
    self.assert_refused('holds x, not a Trajectory')

  def test_restored_with_other_rows_and_then_written(self):
    self.save(replay_buffer=_filled(2, 6, 9))
    buffer = self.restore(_filled(3, 4, 1))
    row = data.stack(data.World(0).episode(1))
    self.path = self.path.with_name('again')
    self.save(replay_buffer=buffers.fill(buffer, row, row, row))
    self.assert_refused('fit no number of rows')

  def test_a_users_buffer_restores_ours(self):
    episodes = data.World(0, 'dict').episodes([3, 1, 5])
    with data.caught() as warned:
      relabel.save([episodes[:1], episodes[1:]], self.path, format='checkpoint')
    self.assertEmpty(warned)
    note = json.loads((self.path / 'buffer.json').read_text())
    self.assertEqual(note['data_spec'], nest.row_types(episodes.frames))
    spec = buffers.spec_of(episodes.frames)
    # Names in a spec change the names of the buffer's variables.
    spec = spec._replace(step_type=tf.TensorSpec([], tf.int32, 'step_type'))
    buffer = self.restore(_Buffer(spec, note['batch_size'], note['max_length']))
    damage.assert_same(_held(buffer), episodes)
    damage.assert_same(relabel.load(self.path), episodes)
    # With other rows, no frame is hidden; with another capacity, it fails.
    rows = buffers.rows_of(self.restore(_Buffer(spec, 2, 6)))
    reference.assert_same(rows[0] + rows[1], reference.rows(episodes))
    with self.assertRaisesRegex(ValueError, 'shape'):
      self.restore(_Buffer(spec, 1, 100))

  def test_filler_survives_and_losses_are_named(self):
    frames = data.cut(data.line([7, 8, 9], discount=0).frames, slice(2))
    episodes = relabel.Episodes.from_trajectory(frames)
    more = episodes.replace(extras={'info': np.zeros(3)}, facts={'task': [1]})
    with self.assertWarnsRegex(relabel.RelabelWarning, 'info, facts/task'):
      relabel.save(more, self.path, format='checkpoint')
    damage.assert_same(relabel.load(self.path), episodes)
    self.assertTrue(episodes.facts['filler'].all())

  def test_replaces_only_its_own(self):
    episodes = data.line([0, 1])
    for part in (episodes, episodes[:0]):
      relabel.save(part, self.path, format='checkpoint')
      damage.assert_same(relabel.load(self.path), part)
    self.save(0, agent=tf.Variable(1))
    with self.assertRaisesRegex(relabel.InputError, 'never replaced'):
      relabel.save(episodes, self.path, format='checkpoint')

  def test_cut_and_altered_copies(self):
    episodes = data.World(0).episodes([30, 10, 40])
    relabel.save(episodes, self.path, format='checkpoint')
    self.assertGreater(damage.check(self.path, count=120)['error'], 200)

  def test_place_of_damage(self):
    relabel.save(data.line([0, 77]), self.path, format='checkpoint')
    (file,) = self.path.glob('*.data-*')
    old, new = np.float32(77).tobytes(), np.float32(78).tobytes()
    file.write_bytes(file.read_bytes().replace(old, new))
    self.assert_refused('damaged at observation in relabel-0.data')


if __name__ == '__main__':
  absltest.main()
