"""Tests last rewards, and small zarr folders that ask for gigabytes."""

import json
import pathlib
import tracemalloc

import numcodecs
import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.formats import base, files
from relabel.testing import data


class DiffusionPolicyTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.path = pathlib.Path(self.create_tempdir().full_path)
    self.write('meta/episode_ends', np.array([3, 6]))
    self.write('data/state', np.arange(6.0))
    self.write('data/action', np.arange(6.0))

  def write(self, name, values, codec=None, **changes):
    folder = self.path / name
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {
      'zarr_format': 2,
      'shape': values.shape,
      'chunks': values.shape,
      'dtype': values.dtype.str,
      'compressor': codec and codec.get_config(),
      'filters': None,
      'fill_value': 0,
      'order': 'C',
    }
    (folder / '.zarray').write_text(json.dumps({**metadata, **changes}))
    (folder / '0').write_bytes(codec.encode(values) if codec else values.data)

  def load_one_at_a_time(self):
    chunks = files.read(str(self.path), base.Options(chunk_bytes=1))
    return relabel.Episodes.concatenate(chunk.episodes for chunk in chunks)

  def test_the_only_reward_in_the_last_row_is_a_terminal_step(self):
    self.write('data/reward', np.array([0, 0, 1, 0, 0, 0.0]))
    for got in (relabel.load(self.path), self.load_one_at_a_time()):
      self.assertEqual(got.reward.tolist(), [0, 0, 1, 0, 0, 0, 0])
      self.assertEqual(got.discount.tolist(), [1, 1, 0, 1, 1, 1, 1])

  def test_a_reward_in_a_later_chunk_counts(self):
    self.write('data/reward', np.array([0, 0, 1, 1, 0, 0.0]))
    with data.caught() as warnings:
      got = self.load_one_at_a_time()
    self.assertEqual(got.discount.tolist(), [1] * 6)
    self.assertIn('last row is left out', warnings[0])

  def test_rewards_before_damage_are_salvaged(self):
    self.write('data/reward', np.array([0, 0, 1.0]), shape=[6])
    (self.path / 'data/reward/1').write_bytes(b'cut')
    options = base.Options(chunk_bytes=1, salvage=True)
    with data.caught():
      (chunk,) = files.read(str(self.path), options)
    self.assertEqual(chunk.episodes.reward.tolist(), [0, 0, 1, 0])

  @parameterized.parameters(
    'blosc', 'bz2', 'gzip', 'lz4', 'lzma', 'zlib', 'zstd'
  )
  def test_a_chunk_that_expands_is_refused_unexpanded(self, name):
    settings = {'preset': 0} if name == 'lzma' else {}
    codec = numcodecs.get_codec({'id': name, **settings})
    self.write('data/state', np.arange(6.0), codec)
    self.assertEqual(relabel.load(self.path).observation['state'][5], 5)
    self.write('data/state', np.zeros(1 << 20), codec, shape=[6], chunks=[6])
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    with self.assertRaisesRegex(relabel.InputError, 'state/0: it expands'):
      relabel.load(self.path)
    self.assertLess(tracemalloc.get_traced_memory()[1], 4 << 20)

  def test_120_million_declared_chunks_are_refused(self):
    self.write('data/state', np.zeros(1, np.uint8), shape=[120_000_000])
    with data.caught(), self.assertRaisesRegex(relabel.InputError, 'lacks'):
      relabel.load(self.path)


if __name__ == '__main__':
  absltest.main()
