"""The readers of robot data, on files that each format's library wrote."""

import json
import os
import pathlib
import pickle
import shutil
import tempfile

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import zarr
from absl.testing import absltest, parameterized

import relabel
from relabel.formats import base, files
from relabel.testing import damage, data

_SIZES = [4, 2, 5]
_STOPS = np.cumsum(_SIZES)
_ROWS = [slice(stop - n, stop) for stop, n in zip(_STOPS, _SIZES, strict=True)]
_STATE = np.random.default_rng(0).random((11, 3), np.float32)
_ACTION = np.random.default_rng(1).random((11, 2))
_IMAGE = np.random.default_rng(2).integers(256, size=(11, 8, 6, 3), dtype='u1')
_ZARR_2 = zarr.__version__.startswith('2.')


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    folder = tempfile.TemporaryDirectory()
    self.addCleanup(folder.cleanup)
    self.path = pathlib.Path(folder.name, 'set')

  def load(self, warns=None, **options):
    """Loads whole and in the smallest chunks, with one warning or none."""
    with data.caught() as texts:
      got = relabel.load(self.path, **options)
    self.assertLen(texts, int(bool(warns)), texts)
    if warns:
      self.assertRegex(texts[0], warns)
    with data.caught():
      small = base.Options(chunk_bytes=1, **options)
      parts = [chunk.episodes for chunk in files.read(str(self.path), small)]
    damage.assert_same(relabel.Episodes.concatenate(parts), got)
    return got

  def refuses(self, message, **options):
    with self.assertRaisesRegex(relabel.InputError, message), data.caught():
      relabel.load(self.path, **options)

  def assert_equal(self, got, want):
    np.testing.assert_array_equal(got, want, strict=True)

  def assert_rows_are_frames(self, got, state):
    self.assertEqual(got.lengths.tolist(), _SIZES)
    self.assert_equal(state, _STATE)
    self.assert_equal(got.action, _ACTION)  # With the real last ones.
    self.assertTrue(got.discount.all())
    self.assertEqual(+got.fragments, {'cut_short': 3})


class RobomimicTest(_Case):
  def write(self, after=None, key='obs/arm'):
    with h5py.File(self.path, 'w') as file:
      for number, rows in zip((1, 2, 10), _ROWS, strict=True):
        demo = file.create_group(f'data/demo_{number}')
        demo[key], demo['actions'] = _STATE[rows], _ACTION[rows]
        demo['rewards'] = demo['dones'] = (np.arange(11) > 7)[rows]
        if after is not None:
          demo['next_obs/arm'] = after[rows]
      file['mask/train'] = np.array(['demo_10', 'demo_1'], 'S')
      file['mask/valid'] = ['demo_2', 'demo_3']

  def test_without_next_obs(self):
    self.write()
    got = self.load('last row is left out')
    self.assert_rows_are_frames(got, got.observation['arm'])
    self.assertEqual(got.extras['dones'].sum(), 3)

  def test_raw_states(self):
    self.write(key='states')
    got = self.load('last row is left out')
    self.assert_rows_are_frames(got, got.observation)

  def test_with_next_obs(self):
    after = np.roll(_STATE, -1, 0)
    after[_STOPS - 1] = 7
    self.write(after)
    got = self.load()
    self.assertEqual(got.lengths.tolist(), [5, 3, 6])
    self.assertTrue((got.observation['arm'][got.boundaries] == 7).all())
    self.assertTrue(got.discount.all())
    got = self.load(columns={'terminals': 'dones'})
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [1, 1, 0])
    after[7] = 9
    self.write(after)
    got = self.load()
    self.assertEqual(got.lengths.tolist(), [5, 3, 3, 4])
    self.assertEqual(got.facts['demo'][2:].tolist(), ['demo_10'] * 2)
    self.assertEqual(+got.fragments, {'jump': 1})

  def test_splits(self):
    self.write()
    got = self.load('last row is left out', split='train')
    self.assertEqual(got.facts['demo'].tolist(), ['demo_1', 'demo_10'])
    self.assertLen(self.load('only 1 of the 2', split='valid'), 1)
    self.refuses('Choose from train, valid', split='test')

  def test_bad_demos(self):
    self.write()
    with h5py.File(self.path, 'a') as file:
      file['data/demo_2/obs/more'] = np.zeros(2)
    self.refuses('same columns')
    with h5py.File(self.path, 'a') as file:
      file['data/demo_1/obs/more'] = h5py.ExternalLink('other.h5', 'x')
    self.refuses('another file')


class ImitationTest(_Case):
  def test_the_folder_of_imitation(self):
    held = {
      'obs': [[[0.0], [1.0], [2.0]], [[5.0], [6.0]]],
      'acts': [[1, 2], [3]],
      'infos': [['{}', '{"a": 1}'], ['{}']],
      'terminal': [False, True],
      'rews': [[1.0, 2.0], [3.0]],
    }
    self.path.mkdir()
    table, shards = pa.table(held), [self.path / f'{i}.arrow' for i in (0, 1)]
    for i, shard in enumerate(shards):
      with pa.ipc.new_stream(str(shard), table.schema) as writer:
        writer.write_table(table[i : i + 1])
    for name, content in {
      'state': {'_data_files': [{'filename': s.name} for s in shards]},
      'dataset_info': {'features': dict.fromkeys(held)},
    }.items():
      (self.path / f'{name}.json').write_text(json.dumps(content))
    got = self.load()
    self.assertEqual([e.observation.tolist() for e in got], held['obs'])
    self.assertEqual(got.action.tolist(), [1, 2, 2, 3, 3])
    self.assertEqual(got.reward.tolist(), [1, 2, 0, 3, 0])
    self.assertEqual(got.discount.tolist(), [1, 1, 1, 0, 1])
    self.assertEqual(got.extras['infos'][1], '{"a": 1}')
    shards[1].write_bytes(shards[1].read_bytes()[:-40])
    self.refuses('damaged at 1.arrow')


class ZarrTest(_Case):
  def write(self, version=2, **more):
    arrays = {'data/state': _STATE, 'data/action': _ACTION}
    arrays |= {'meta/episode_ends': _STOPS, **more}
    options = {} if _ZARR_2 else {'zarr_format': version}
    for name, array in arrays.items():
      zarr.open_array(
        str(self.path),
        mode='w',
        path=name,
        shape=array.shape,
        dtype=array.dtype,
        chunks=(3, *array.shape[1:]),
        **options,
      )[:] = array

  def change(self, name, **changes):
    path = self.path / name / '.zarray'
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

  @parameterized.product(version=(2, 3), zipped=(None, '.', 'set'))
  def test_folder_or_zip(self, version, zipped):
    if version == 3 and _ZARR_2:
      self.skipTest('Needs zarr 3.')
    self.write(version, **{'meta/seed': np.array([7, 8, 9])})
    if zipped:
      root = self.path if zipped == '.' else self.path.parent
      with tempfile.TemporaryDirectory() as folder:
        made = shutil.make_archive(f'{folder}/a', 'zip', root, zipped)
        self.path = shutil.move(made, self.path.parent)
    got = self.load()
    self.assert_rows_are_frames(got, got.observation['state'])
    self.assertEqual(got.facts['meta/seed'].tolist(), [7, 8, 9])
    self.refuses('has no splits', split='train')

  @parameterized.parameters(2, 3)
  def test_a_conversion_names_the_attributes(self, version):
    if version == 3 and _ZARR_2:
      self.skipTest('Needs zarr 3.')
    self.write(version)
    zarr.open_group(str(self.path)).attrs['author'] = 'Ada'
    zarr.open_array(str(self.path / 'data/state')).attrs['shape'] = 'x, y, z'
    self.load()
    with self.assertWarnsRegex(
      relabel.RelabelWarning, 'author, data/state/shape|data/state/shape, auth'
    ):
      list(files.read(str(self.path), base.Options(converting=True)))

  @parameterized.parameters(
    # The entries are those that Diffusion Policy's own codecs store.
    ('jpeg2k', 'codecformat colorspace tile reversible bitspersample '
     'resolutions numthreads verbose level'),
    ('jpegxl', 'level effort distance lossless decodingspeed photometric '
     'planar usecontainer index keeporientation numthreads'),
  )  # fmt: skip
  def test_compressed_images(self, codec, entries):
    self.write(**{'data/img': _IMAGE})
    config = {'id': f'imagecodecs_{codec}', **dict.fromkeys(entries.split())}
    self.change('data/img', chunks=[1, 8, 6, 3], compressor=config)
    for row, image in enumerate(_IMAGE):
      encoded = getattr(imagecodecs, f'{codec}_encode')(image)
      (self.path / f'data/img/{row}.0.0.0').write_bytes(encoded)
    self.assert_equal(self.load().observation['img'], _IMAGE)

  def test_runs_no_pickle(self):
    made = self.path.parent / 'made'

    class Code:
      def __reduce__(self):
        return os.mkdir, (str(made),)

    self.write()
    (self.path / 'data/state/0.0').write_bytes(pickle.dumps(Code()))
    codec = {'id': 'pickle'}
    for how in (
      {'compressor': codec},
      {'compressor': None, 'filters': [codec]},
    ):
      self.change('data/state', **how)
      self.refuses('codec pickle')
    self.assertFalse(made.exists())

  def test_damage_and_limits(self):
    self.write()
    chunk = self.path / 'data/state/3.0'
    chunk.write_bytes(b'x' * 40)
    self.refuses('damaged at row')
    chunk.unlink()
    self.load('lacks 1 of its 4 chunks')
    for how in ({'chunks': [1 << 40, 3]}, {'shape': [1 << 40, 3]}):
      self.change('data/state', **how)
      self.refuses('the limit is')
    self.write(**{'meta/episode_ends': np.array([4, 3, 11])})
    self.refuses('episode_ends must be')


if __name__ == '__main__':
  absltest.main()
