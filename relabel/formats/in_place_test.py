"""Cameras that are read in place, against `load` and against plain decoding."""

import concurrent.futures
import io
import multiprocessing
import os
import pathlib
import sys
import tempfile

import h5py
import numpy as np
from absl.testing import absltest, parameterized
from PIL import Image
from pyarrow import parquet

import relabel
from relabel.episodes import nest
from relabel.formats import base, cameras, in_place
from relabel.formats.arrays import trajectories
from relabel.formats.containers import decoders
from relabel.testing import data, films

_SIZES = [9, 2, 14, 7]


def _noise(rows, seed=0, shape=(32, 48, 3)):
  rng = np.random.default_rng(seed)
  return rng.integers(256, size=(rows, *shape), dtype=np.uint8)


def _encoded(image, kind):
  Image.fromarray(image).save(file := io.BytesIO(), kind)
  return file.getvalue()


def _resized(frames, how):
  return np.stack([Image.fromarray(x).resize((10, 6), how) for x in frames])


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    folder = tempfile.TemporaryDirectory()
    self.addCleanup(folder.cleanup)
    self.addCleanup(decoders.POOL.clear)
    self.folder = pathlib.Path(folder.name)
    self.path = self.folder / 'data'

  def open(self, keys=None, size=None, **options):
    (part,) = in_place.open_all(self.path, base.Options(**options), keys, size)
    return part

  def assert_equal(self, got, want):
    np.testing.assert_array_equal(got, want, strict=True)

  def assert_as_loaded(self, lazy, **options):
    """Compares every field with `load`'s, and names the lazy ones."""
    with data.caught():
      both = self.open(**options), relabel.load(self.path, **options)
    self.assertEqual(both[0].fragments, both[1].fragments)
    got, want = [nest.named(trajectories.as_fields(x)) for x in both]
    self.assertEqual(list(got), list(want))
    self.assertEqual(
      [k for k, x in got.items() if isinstance(x, cameras.Camera)], lazy
    )
    for name, column in want.items():
      self.assertEqual(got[name].shape, column.shape)
      self.assert_equal(got[name][np.arange(len(column))], column)
    return both[0]


class VideosTest(_Case):
  def write(self, sizes=_SIZES, each=2, **how):
    """Returns a plain decode of the camera `top`. `side` has no files."""
    self.videos, _ = films.describe(self.path, sizes, ['top', 'side'], each)
    scene = _noise(1, shape=(64, 200, 3))[0]
    frames = [scene[:, 2 * i : 2 * i + 80] for i in range(sum(sizes))]
    stops = np.cumsum([0, *sizes])[::each]
    for path, start, stop in zip(self.videos, stops, stops[1:], strict=False):
      films.write(path, frames[start:stop], **how)
    return np.concatenate([films.decode(path) for path in self.videos])

  @parameterized.parameters(
    ('libx264', 2), ('libx264', 12), ('libx265', 6), ('libsvtav1', 2)
  )
  def test_pixels_equal_a_plain_decode(self, codec, every):
    want = self.write(codec=codec, keyframe_every=every)
    column = self.open(['top']).observation['top']
    self.assertEqual((len(column), column.shape), (32, want.shape))
    rng = np.random.default_rng(0)
    for shape in [(), (0,), (1,), (2, 3), (5,), (5,), (9,), (4, 2, 9)]:
      index = rng.integers(-32, 32, shape)
      self.assert_equal(column[index], want[index])

  def test_options_mean_what_they_do_for_load(self):
    self.write()
    self.assert_as_loaded([])
    self.assert_as_loaded(['observation/top'], videos=True, salvage=True)
    self.assert_as_loaded(
      ['extras/top'],
      videos=True,
      salvage=True,
      columns={'extras/top': 'observation.top'},
    )

  def test_keys(self):
    self.write()
    with data.caught() as warnings:
      self.assertEqual(list(self.open(['state']).observation), ['state'])
      self.assertEqual(list(self.open('top').observation), ['top'])
    self.assertEmpty(warnings)
    with self.assertRaisesRegex(relabel.InputError, "'up'.*side, state, top"):
      self.open(['up'])
    with self.assertRaisesRegex(relabel.InputError, 'side/0.mp4.*missing'):
      self.open(['side'])

  def test_image_size(self):
    want = _resized(self.write(), Image.Resampling.BILINEAR)
    got = self.open(['top', 'state'], (6, 10)).observation
    self.assert_equal(got['top'][got['state']], want)
    with self.assertRaisesRegex(relabel.InputError, 'has no image'):
      self.open(['state'], (6, 10))
    for size in (6, (6,), (6, 0), (6.5, 2)):
      with self.assertRaisesRegex(relabel.InputError, 'a height and a width'):
        self.open(['top'], size)

  def test_a_clip_that_does_not_match_its_rows(self):
    want = self.write()
    column = self.open(['top']).observation['top']
    films.write(self.videos[0], want[1:11])
    with self.assertRaisesRegex(relabel.InputError, '0.mp4 was changed'):
      column[np.arange(3)]
    with self.assertRaisesRegex(relabel.InputError, '2 rows, but .* 1 frames'):
      self.open(['top'])

  @absltest.skipUnless(sys.platform == 'linux', 'Needs fork and /proc.')
  def test_threads_forks_and_open_files(self):
    want = self.write([2] * 24, each=1)
    column = self.open(['top']).observation['top']
    before = len(os.listdir('/proc/self/fd'))

    def check(seed):
      index = np.random.default_rng(seed).integers(48, size=40)
      self.assert_equal(column[index], want[index])

    check(0)
    self.assertLessEqual(
      len(os.listdir('/proc/self/fd')), before + decoders.MAX_IDLE
    )
    child = multiprocessing.get_context('fork').Process(target=check, args=[9])
    child.start()
    self.addCleanup(child.kill)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
      list(pool.map(check, range(6)))
    child.join(30)
    self.assertEqual(child.exitcode, 0)

  def test_images_in_parquet(self):
    films.describe(self.path, _SIZES, [], 1)
    (path,) = self.path.glob('data/*/*')
    cells = [{'bytes': _encoded(x, 'PNG'), 'path': ''} for x in _noise(32)]
    table = parquet.read_table(path).append_column('wrist', [cells])
    parquet.write_table(table, path, 5)
    self.assert_as_loaded(['observation/wrist'])
    self.assertEqual(list(self.open(['state']).observation), ['state'])


class ArraysTest(_Case):
  def write(self, group, fields):
    with h5py.File(self.path, 'w') as file:
      for i, rows in enumerate(_SIZES):
        file[f'{group}_{i}/actions'] = np.arange(rows, dtype=np.float32)
        for name, array in fields(rows, i).items():
          file.create_dataset(
            f'{group}_{i}/{name}', data=array, compression='gzip'
          )

  @parameterized.parameters('moves', 'stands', 'absent')
  def test_robomimic_with_jumps(self, state):
    def fields(rows, seed):
      seen = {'cam': _noise(rows + 1, seed)}
      if state != 'absent':
        seen['pos'] = np.arange(rows + 1.0) * (state == 'moves')
      result = {f'obs/{k}': x[:-1] for k, x in seen.items()}
      result |= {f'next_obs/{k}': x[1:].copy() for k, x in seen.items()}
      if seed == 2:
        result['next_obs/pos' if state == 'moves' else 'next_obs/cam'][4] += 1
      return result | {'render': _noise(rows, 9)}

    self.write('data/demo', fields)
    got = self.assert_as_loaded(['extras/render', 'observation/cam'])
    self.assertEqual(got.fragments['jump'], 1)

  @parameterized.parameters('libero', 'isaac_lab', 'maniskill')
  def test_conventions(self, kind):
    final = kind == 'maniskill'
    self.write(
      'traj' if final else 'data/demo',
      lambda rows, i: {
        'obs/hand/rgb': _noise(rows + final, i),
        'rewards': np.arange(rows) == rows - 1,
      },
    )
    with h5py.File(self.path, 'a') as file:
      if kind == 'libero':
        file['data'].attrs['bddl_file_name'] = 'task'
      if kind == 'isaac_lab':
        file.create_group('data/demo_0/initial_state')
    self.assert_as_loaded(['observation/hand/rgb'])

  def test_aloha_with_jpeg(self):
    self.path.mkdir()
    for i, rows in enumerate(_SIZES):
      jpegs = np.array([_encoded(x, 'JPEG') for x in _noise(rows, i)])
      with h5py.File(self.path / f'episode_{i}.hdf5', 'w') as file:
        file['observations/images/top'] = jpegs.view('u1').reshape(rows, -1)
        file['observations/qpos'] = file['action'] = np.ones((rows, 2))
    self.assert_as_loaded(['observation/images/top'])
    for key in ('images', 'images/top'):
      self.assertEqual(
        list(nest.named(self.open([key]).observation)), ['images/top']
      )

  @parameterized.parameters('hdf5', 'npz', 'tuple of both', 'mat')
  def test_image_size_in_each_format(self, kind):
    self.write(
      'traj',
      lambda rows, i: {
        'obs/rgb': _noise(rows + 1, i),
        'obs/planes': _noise(rows + 1, i).transpose(0, 3, 1, 2),
        'obs/depth': _noise(rows + 1, i)[..., :1].astype(np.float32),
        'obs/points': np.ones((rows + 1, 64, 6), np.float32),
        'obs/other': _noise(rows + 1),
      },
    )
    episodes = relabel.load(self.path)
    want = episodes.observation
    if kind == 'tuple of both':
      relabel.save(episodes, other := self.folder / 'data.npz')
      self.path, want = (self.path, other), nest.concatenate([want, want])
    elif kind != 'hdf5':
      self.path = self.folder / f'data.{kind}'
      relabel.save(episodes, self.path)
    keys = ['depth', 'planes', 'points', 'rgb']
    got = self.open(keys, (6, 10)).observation
    got = nest.take(got, np.arange(len(want['rgb'])))
    self.assertCountEqual(got, keys)
    colors = _resized(want['rgb'], Image.Resampling.BILINEAR)
    depths = _resized(want['depth'][..., 0], Image.Resampling.NEAREST)
    self.assert_equal(got['rgb'], colors)
    self.assert_equal(got['planes'], colors.transpose(0, 3, 1, 2))
    self.assert_equal(got['depth'], depths[..., None])
    self.assert_equal(got['points'], want['points'])

  def test_episodes_with_images_of_other_sizes(self):
    self.write(
      'traj', lambda rows, i: {'obs': _noise(rows + 1, shape=(8, 8 + i, 3))}
    )
    with self.assertRaisesRegex(relabel.InputError, r'traj_1/obs has images'):
      self.open()


if __name__ == '__main__':
  absltest.main()
