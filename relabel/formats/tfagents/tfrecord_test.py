"""TFRecords, against TF-Agents' own writer and reader."""

import gzip
import os
import pathlib
import subprocess
import sys

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.core.protobuf import struct_pb2
from tf_agents.trajectories import trajectory
from tf_agents.utils import example_encoding_dataset as stock

import relabel
from relabel.episodes import nest
from relabel.formats import base, files
from relabel.formats.tfagents import tfrecord_examples, tfrecord_frames
from relabel.testing import buffers, damage, data, reference


def _observe(path, columns, py_mode=True, **kwargs):
  """Writes columns [N, ...] with `TFRecordObserver`, a row at a time."""
  spec = nest.map(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), columns)
  observer = stock.TFRecordObserver(str(path), spec, py_mode, **kwargs)
  for row in nest.rows(columns):
    observer(row if py_mode else nest.map(lambda x: np.array(x)[None], row))
  observer.close()
  return path


def _stock(path, **kwargs):
  records = stock.load_tfrecord_dataset(
    [str(path)], add_batch_dim=False, **kwargs
  )
  return nest.to_numpy(next(iter(records.batch(10_000))))


def _chunks(path, size):
  options = base.Options(chunk_bytes=size)
  return [chunk.episodes for chunk in files.read(str(path), options)]


def _every_dtype():
  episodes = data.lines([0, 1, 2], [5, 6], discount=0)
  rng = np.random.default_rng(0)
  observation = {
    name: np.frombuffer(rng.bytes(240), name)[:30].reshape(5, 2, 3)
    if 'int' in name
    else rng.normal(size=(5, 2)).astype(name)
    for name in sorted(tfrecord_examples.DTYPES)
  }
  return episodes.replace(
    observation=observation,
    action=[episodes.action.astype(np.int64), (episodes.reward,)],
    policy_info=data.Info(episodes.reward, ()),
  )


class TFRecordTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.path = pathlib.Path(self.create_tempdir().full_path, 'a.tfrecord')
    self.spec = self.path.with_suffix('.tfrecord.spec')

  def assert_columns(self, got, want):
    self.assertEqual(nest.row_types(got), nest.row_types(want))
    np.testing.assert_equal(nest.named(got), nest.named(want))

  @parameterized.parameters(True, False)
  def test_reads_the_observer(self, py_mode):
    episodes = _every_dtype()
    loaded = relabel.load(
      _observe(self.path, episodes.to_trajectory(), py_mode)
    )
    damage.assert_same(loaded, episodes)
    tf.nest.assert_same_structure(loaded.frames, episodes.frames)

  def test_tf_agents_reads_ours(self):
    episodes = _every_dtype()
    with data.caught() as warned:
      relabel.save([episodes[:1], episodes[:0], episodes[1:]], self.path)
    self.assertEmpty(warned)
    damage.assert_same(relabel.load(self.path), episodes)
    self.assert_columns(_stock(self.path), episodes.to_trajectory())
    episodes = episodes.replace(action=tuple(episodes.action))
    self.assertEqual(
      stock.parse_encoded_spec_from_file(str(self.spec)),
      buffers.spec_of(episodes.frames),
    )

  @parameterized.parameters(
    ([[0, 127]] * 4,),
    ([[-1, -(2**63)]] * 4,),
    ([[1, 300], [300, 1]] * 2,),
    ([[1, 2], [3, 4], [5, 2**40], [6, 7]],),
  )
  def test_integers_of_any_width(self, action):
    episodes = data.lines([0, 1], [2, 3]).replace(action=np.int64(action))
    _observe(self.path, episodes.to_trajectory())
    for size in (1, 1 << 20):
      got = relabel.Episodes.concatenate(_chunks(self.path, size))
      damage.assert_same(got, episodes)

  @parameterized.parameters(3, 300)
  def test_features_in_any_order(self, orders):
    episodes = data.lines(*[range(i, i + 4) for i in range(75)])
    relabel.save(episodes, self.path)
    records = list(tf.data.TFRecordDataset(self.path).as_numpy_iterator())
    with tf.io.TFRecordWriter(str(self.path)) as writer:
      for i, record in enumerate(records):
        features = tf.train.Example.FromString(record).features.feature
        entries = [
          tf.train.Features(feature={name: features[name]}).SerializeToString()
          for name in np.random.default_rng(i % orders).permutation(
            sorted(features)
          )
        ]
        body = b''.join(entries)
        writer.write(record[: -len(body)] + body)
    damage.assert_same(relabel.load(self.path), episodes)

  def test_long_records(self):
    images = np.random.default_rng(0).integers(256, size=(4, 64, 64, 3))
    episodes = data.lines([0, 1], [2, 3]).replace(observation=np.uint8(images))
    relabel.save(episodes, self.path)
    damage.assert_same(relabel.load(self.path), episodes)
    self.assertNotIn('right', damage.check(self.path, count=6))

  def test_no_episodes(self):
    episodes = data.line([0, 1])[:0]
    for name in ('a.tfrecord', 'a.transitions.tfrecord'):
      self.path = self.path.with_name(name)
      relabel.save(episodes, self.path)
      damage.assert_same(relabel.load(self.path), episodes)

  @parameterized.parameters(range(3))
  def test_fragments_in_any_chunks(self, seed):
    stream = data.World(seed).stream([3, 1, 9, 2, 4, 1, 5, 3], damage=0.7)
    frames = data.stack(stream)
    want = relabel.Episodes.from_trajectory(frames)
    _observe(self.path, trajectory.Trajectory(*frames))
    for size in (1, 300, 1 << 20):
      got = relabel.Episodes.concatenate(_chunks(self.path, size))
      damage.assert_same(got, want)
      self.assertEqual(got.fragments, want.fragments)

  def test_chunks_are_bounded(self):
    relabel.save(data.lines(*[range(10)] * 300), self.path)
    sizes = [chunk.num_frames for chunk in _chunks(self.path, 2800)]
    self.assertEqual(sum(sizes), 3000)
    self.assertLess(max(sizes), 130)

  def test_records_of_several_environments(self):
    rows = [data.World(i).stream([3, 1, 4, 5], 0.3)[:9] for i in range(3)]
    block = tf.nest.map_structure(
      lambda *xs: np.stack(xs), *map(data.stack, rows)
    )
    by_time = nest.map(lambda x: x.swapaxes(0, 1), block)
    _observe(self.path, trajectory.Trajectory(*by_time))
    for size in (1, 1 << 20):
      damage.assert_same(
        relabel.Episodes.concatenate(_chunks(self.path, size)),
        relabel.Episodes.from_trajectory(block),
      )

  @parameterized.parameters(1, 3)
  def test_jpeg(self, channels):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(3, 8, 6, channels), dtype=np.uint8)
    episodes = data.line([0, 1, 2]).replace(observation=images)
    _observe(self.path, episodes.to_trajectory(), compress_image=True)
    self.assert_columns(
      relabel.load(self.path).frames, _stock(self.path, compress_image=True)
    )
    relabel.save(episodes, self.path, overwrite=True)
    damage.assert_same(relabel.load(self.path), episodes)

  @parameterized.parameters('a.tfrecord', 'a.transitions.tfrecord')
  def test_ends_and_filler_survive(self, name):
    self.path = self.path.with_name(name)
    frames = data.line([7, 8, 9], discount=0).frames
    filler = relabel.Episodes.from_trajectory(data.cut(frames, slice(2)))
    episodes = relabel.Episodes.concatenate(
      [data.line([0, 1, 2]), filler, data.line([4, 5], discount=0)]
    ).renumbered()
    with data.caught() as warned:
      relabel.save(episodes, self.path)
    self.assertEmpty(warned)
    loaded = relabel.load(self.path)
    damage.assert_same(loaded, episodes)
    self.assertEqual(loaded.facts['filler'].tolist(), [False, True, False])

  def test_tf_agents_reads_our_transitions(self):
    episodes = data.lines([0, 1, 2], [5, 6], discount=0)
    self.path = self.path.with_name('a.transitions.tfrecord')
    relabel.save(episodes, self.path)
    now, act, after = _stock(self.path)
    self.assert_columns(
      nest.to_numpy(trajectory.from_transition(now, act, after)),
      episodes.frames,
    )
    self.assertEqual(after.observation[:, 0].tolist(), [1, 2, 2, 6, 6])
    self.assertEqual(now.discount.tolist(), [1, 1, 0, 1, 0])

  def test_transitions_keep_every_move(self):
    episodes = data.lines([0, 1, 2], [10, 11, 12, 13, 14], [20, 21, 22])
    record = tfrecord_frames.as_transition(episodes.frames)
    state = np.arange(11, dtype=np.int32)
    record = record._replace(action_step=record[1]._replace(state=state))
    # No boundary records; 11 to 12 is missing, and so is the very last step.
    _observe(self.path, nest.take(record, np.array([0, 1, 3, 5, 6, 8])))
    for size in (1, 1 << 20):
      got = relabel.Episodes.concatenate(_chunks(self.path, size))
      self.assertEqual(
        [e.observation[:, 0].tolist() for e in got],
        [[0, 1, 2], [10, 11], [12, 13, 14], [20, 21]],
      )
      self.assertEqual(got.fragments, {'jump': 1, 'no_head': 1})
      self.assertEqual(got[0].extras['policy_state'].tolist(), [0, 1, 1])

  def test_names_what_it_cannot_hold(self):
    episodes = data.line([0, 1]).replace(
      observation={'on': np.array([True, False]), 'say': np.array(['a', 'b'])},
      extras={'info': np.zeros(2)},
      facts={'task': [3]},
    )
    with data.caught() as warned:
      relabel.save(episodes, self.path)
    for name in ('extras/info', 'facts/task', 'n/say', 'on (bool as uint8)'):
      self.assertIn(name, ' '.join(warned))
    self.assert_columns(
      _stock(self.path).observation, {'on': np.array([1, 0], np.uint8)}
    )

  @parameterized.parameters(
    (5, None, 'ends inside its header'),
    (12, None, 'bytes are missing'),
    (40, None, 'bytes are missing'),
    (None, 3, 'checksum of its header'),
    (None, 40, 'its checksum is wrong'),
  )
  def test_place_of_damage(self, cut, flip, cause):
    episodes = data.lines([0, 1], [2, 3], [4, 5], [6, 7])
    relabel.save(episodes, self.path)
    whole = self.path.read_bytes()
    for record in (0, 4, 5):
      start, broken = len(whole) // 8 * record, bytearray(whole)
      if flip:
        broken[start + flip] ^= 1
      self.path.write_bytes(broken[: cut and start + cut])
      place = rf'record {record} \(byte {start:,}\).*{cause}'
      with self.assertRaisesRegex(relabel.InputError, place):
        relabel.load(self.path)
      if record:
        with data.caught() as warned:
          kept = relabel.load(self.path, salvage=True)
        damage.assert_same(kept, episodes[:2])
        self.assertRegex(warned[0], place)

  @parameterized.parameters('a.tfrecord', 'a.transitions.tfrecord')
  def test_cut_and_altered_copies(self, name):
    self.path = self.path.with_name(name)
    episodes = data.World(0).episodes([3, 1, 4, 2])
    relabel.save(episodes, self.path)
    outcomes = damage.check(self.path, count=30, may_shorten=True)
    self.assertGreater(outcomes['error'], 60)
    self.assertGreater(outcomes['salvaged'], 10)

  def test_records_that_do_not_fit(self):
    episodes = data.lines([0, 1], [2, 3])
    relabel.save(episodes.replace(action=np.zeros((4, 2), np.int32)), self.path)
    other = self.path.read_bytes()
    with tf.io.TFRecordWriter(str(self.path)) as writer:
      writer.write(b'\xff\xfe')
    garbage = self.path.read_bytes()
    for tail in (other, garbage):
      relabel.save(episodes, self.path)
      self.path.write_bytes(self.path.read_bytes() + tail)
      with self.assertRaisesRegex(relabel.InputError, "record 4 .*n't fit"):
        relabel.load(self.path)

  def test_features_that_the_spec_lacks(self):
    episodes = data.line([0, 1])
    relabel.save(episodes.replace(policy_info=np.zeros(2)), self.path)
    stock.encode_spec_to_file(str(self.spec), buffers.spec_of(episodes.frames))
    with self.assertWarnsRegex(relabel.RelabelWarning, 'Left out policy_info'):
      relabel.load(self.path)

  def test_unusable_specs(self):
    relabel.save(data.line([0, 1]), self.path)
    good = stock.parse_encoded_spec_from_file(str(self.spec))
    deep = good.action
    for _ in range(40):
      deep = [deep]
    for spec, text in (
      ({'x': good.action}, 'neither a Trajectory'),
      (good.action, 'neither a Trajectory'),
      (good._replace(action=deep), 'levels of nesting'),
      (good._replace(action=tf.TensorSpec([1 << 40])), 'the limit'),
      (good._replace(action=tf.TensorSpec([None])), 'writes no records'),
      (good._replace(step_type=tf.TensorSpec([3])), 'each environment'),
      (good._replace(step_type={'a': good.action}), 'one integer'),
    ):
      stock.encode_spec_to_file(str(self.spec), spec)
      with data.caught(), self.assertRaisesRegex(relabel.InputError, text):
        relabel.load(self.path)

  def test_a_spec_runs_no_code(self):
    relabel.save(data.line([0, 1]), self.path)
    named, typed = struct_pb2.StructuredValue(), struct_pb2.StructuredValue()
    named.named_tuple_value.name = 'exit(3)'
    typed.type_spec_value.type_spec_class_name = 'os.system'
    for proto in (named, typed):
      with tf.io.TFRecordWriter(str(self.spec)) as writer:
        writer.write(proto.SerializeToString())
      with self.assertRaisesRegex(relabel.InputError, "spec can't be used"):
        relabel.load(self.path)

  def test_wrong_files(self):
    relabel.save(data.line([0, 1]), self.path)
    whole = self.path.read_bytes()
    with self.assertRaisesRegex(relabel.InputError, 'without .spec'):
      relabel.load(self.spec)
    self.path.write_bytes(gzip.compress(whole))
    with self.assertRaisesRegex(relabel.InputError, 'gunzip'):
      relabel.load(self.path)
    self.path.write_bytes(whole)
    self.spec.unlink()
    with self.assertRaisesRegex(relabel.InputError, 'no a.tfrecord.spec'):
      relabel.load(self.path)

  def test_detection_loads_no_tensorflow(self):
    relabel.save(data.line([0, 1]), self.path)
    relabel.save(data.line([0, 1]), self.path.parent / 'b', format='checkpoint')
    code = (
      'import sys; from relabel.formats import base, files; '
      'print(*[files.detect(base.Input(p, None)).name for p in sys.argv[1:]], '
      '"tensorflow" in sys.modules)'
    )
    output = subprocess.check_output(
      [sys.executable, '-c', code, self.path, self.path.parent / 'b'],
      env={**os.environ, 'PYTHONPATH': os.pathsep.join(sys.path)},
    )
    self.assertEqual(output.split(), [b'tfrecord', b'checkpoint', b'False'])


@absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'RELABEL_DATA is not set')
class SamplesTest(absltest.TestCase):
  def sample(self, name):
    return pathlib.Path(os.environ['RELABEL_DATA'], 'tf_agents', name)

  def test_door(self):
    path = self.sample('door-human-v0_0.tfrecord')
    episodes = relabel.load(path)
    self.assertEqual((len(episodes), episodes.num_frames), (11, 1700))
    self.assertEqual(episodes.fragments, {'boundary_discount': 5})
    self.assertTrue(episodes.discount[episodes.boundaries - 1].all())
    reference.assert_same(
      reference.rows(episodes), reference.rows(_stock(path))
    )
    ended = relabel.load(path, boundary_terminates=True)
    self.assertEqual((ended.discount[ended.boundaries - 1] == 0).sum(), 5)

  def test_antmaze(self):
    path = self.sample('antmaze-medium-play-v0_0.tfrecord')
    episodes = relabel.load(path)
    # Of 18 records, 7 are steps, one is their boundary, and 10 stand alone.
    self.assertEqual(episodes.lengths.tolist(), [8])
    self.assertEqual(episodes.fragments['lone_boundary'], 10)
    after = _stock(path).next_time_step.observation
    np.testing.assert_array_equal(episodes.observation[1:], after[5:12])


if __name__ == '__main__':
  absltest.main()
