"""The reader of LeRobot datasets."""

import io
import json
import pathlib
import tempfile

import av
import numpy as np
import pyarrow as pa
import zarr
from absl.testing import absltest, parameterized
from PIL import Image
from pyarrow import parquet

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


class LeRobotTest(_Case):
  def write(self, version, state='observation.state', action='action', **more):
    index = np.repeat([0, 1, 2], _SIZES)
    frame = np.concatenate([np.arange(n) for n in _SIZES])
    table = pa.table(
      {
        state: pa.FixedSizeListArray.from_arrays(_STATE.ravel(), 3),
        action: _ACTION.tolist(),
        'timestamp': (frame / 10).astype(np.float32),
        'frame_index': frame,
        'episode_index': index,
        'task_index': index % 2,
        **more,
      }
    )
    self.info = {
      'codebase_version': f'v{version}.0',
      'fps': 10,
      'chunks_size': 2,
      'splits': {'train': '0:2', 'test': '2:3'},
      'features': {},
    }
    episodes = [{'episode_index': i, 'length': n} for i, n in enumerate(_SIZES)]
    if version == 2:
      name = 'chunk-{episode_chunk:03d}/episode_{episode_index:06d}'
      self.info['data_path'] = f'data/{name}.parquet'
      self.info['video_path'] = f'videos/{{video_key}}/{name}.mp4'
      for i, rows in enumerate(_ROWS):
        stem = name.format(episode_chunk=i // 2, episode_index=i)
        parquet.write_table(table[rows], self.file(f'data/{stem}.parquet'))
      tasks = [{'task_index': i, 'task': t} for i, t in enumerate(['a', 'é'])]
      for name, lines in (('episodes', episodes), ('tasks', tasks)):
        text = '\n'.join(map(json.dumps, lines))
        self.file(f'meta/{name}.jsonl').write_text(text)
    else:
      self.info['video_path'] = (
        'videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4'
      )
      for row, rows in zip(episodes, _ROWS, strict=True):
        video = {'chunk_index': 0, 'file_index': 0}
        video['from_timestamp'] = rows.start / 10
        row.update({f'videos/observation.cam/{k}': video[k] for k in video})
      tasks = pa.table({'task_index': [0, 1], '__index_level_0__': ['a', 'é']})
      for name, part in {
        'data/chunk-000/file-000': table[:6],
        'data/chunk-000/file-001': table[6:],
        'meta/episodes/chunk-000/file-000': pa.Table.from_pylist(episodes),
        'meta/tasks': tasks,
      }.items():
        parquet.write_table(part, self.file(f'{name}.parquet'), 3)
    self.describe()

  def file(self, name):
    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
    return self.path / name

  def describe(self, **changes):
    self.file('meta/info.json').write_text(json.dumps(self.info | changes))

  def test_pandas_stores_nan_as_an_empty_cell(self):
    self.write(2, force=[None, *[1.5] * 10])
    self.assert_equal(self.load().extras['force'][:2], np.array([np.nan, 1.5]))

  def test_a_clone_without_git_lfs(self):
    self.write(2)
    self.file('data/chunk-000/episode_000000.parquet').write_text(
      'version https://git-lfs.github.com/spec/v1'
    )
    self.refuses('episode_000000.parquet is only a pointer')

  @parameterized.parameters(2, 3)
  def test_rows_tasks_and_splits(self, version):
    self.write(version)
    got = self.load()
    self.assert_rows_are_frames(got, got.observation['state'])
    self.assertEqual(''.join(got.extras['task']), 'aaaaééaaaaa')
    self.assertEqual(self.load(split='test').facts['id'].tolist(), [2])
    self.assertEqual(self.load(split='train').lengths.tolist(), [4, 2])
    self.refuses('Choose from train, test', split='val')

  def test_other_names_and_embedded_images(self):
    cells = []
    for image in _IMAGE:
      Image.fromarray(image).save(file := io.BytesIO(), 'PNG')
      cells.append({'bytes': file.getvalue(), 'path': 'unused.png'})
    self.write(2, 'state', 'actions', wrist=cells)
    got = self.load()
    self.assert_rows_are_frames(got, got.observation['state'])
    self.assert_equal(got.observation['wrist'], _IMAGE)

  def test_rewards_and_the_advice_on_done(self):
    done = np.isin(np.arange(11), _STOPS - 1)
    self.write(3, **{'next.done': done, 'next.reward': np.arange(11.0)})
    got = self.load('map it to terminals')
    self.assertEqual(got.reward[:4].tolist(), [0, 1, 2, 0])
    damage.assert_same(
      self.load(columns={'extras/next.done': 'next.done'}), got
    )
    got = self.load(columns={'terminals': 'next.done'})
    self.assertEqual(got.reward[:5].tolist(), [0, 1, 2, 3, 0])
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [0, 0, 0])

  @parameterized.parameters(2, 3)
  def test_videos(self, version):
    self.write(version)
    self.describe(features={'observation.cam': {'dtype': 'video'}})
    got = self.load('observation.cam: video files are absent', videos=True)
    self.assertEqual(list(got.observation), ['state'])
    shades = np.arange(11) * 20
    clips = {'chunk-000/file-000': shades}
    if version == 2:
      clips = {
        f'chunk-00{i // 2}/episode_00000{i}': shades[rows]
        for i, rows in enumerate(_ROWS)
      }
    for name, clip in clips.items():
      path = self.file(f'videos/observation.cam/{name}.mp4')
      with av.open(str(path), 'w') as video:
        stream = video.add_stream('libx264', 10, options={'g': '3'})
        stream.width = stream.height = 16
        for shade in clip:
          image = np.full((16, 16, 3), shade, np.uint8)
          video.mux(stream.encode(av.VideoFrame.from_ndarray(image, 'rgb24')))
        video.mux(stream.encode())
    self.assertNotIn('cam', self.load('pass videos=True').observation)
    got = self.load(videos=True).observation['cam']
    np.testing.assert_allclose(got.mean((1, 2, 3)), shades, atol=5)
    path.write_bytes(path.read_bytes()[:100])
    self.refuses('damaged at videos/', videos=True)

  @parameterized.parameters(2, 3)
  def test_salvage(self, version):
    self.write(version)
    last = max(self.path.glob('data/*/*'))
    last.write_bytes(last.read_bytes()[:-9])
    self.refuses('salvage=True')
    self.assertLen(self.load('Kept the 2', salvage=True), 2)
    last.unlink()
    self.assertLen(self.load('Kept the 2', salvage=True), 2)

  def test_rows_out_of_order(self):
    self.write(3, frame_index=np.arange(11) * 2)
    self.refuses('map it to extras/frame_index')
    got = self.load(columns={'extras/frame_index': 'frame_index'})
    self.assert_rows_are_frames(got, got.observation['state'])

  def test_bad_metadata(self):
    self.write(2)
    for path in ('../other.parquet', str(self.path.parent / 'other.parquet')):
      self.describe(data_path=path)
      self.refuses('lies outside')
    self.describe(codebase_version='v4.0')
    self.refuses('upgrade relabel')
    self.describe(features=3)
    self.refuses('damaged at its metadata')
    self.describe()
    lines = self.file('meta/episodes.jsonl')
    lines.write_text(lines.read_text().replace('4', '3'))
    self.refuses('4 rows, not 3')


if __name__ == '__main__':
  absltest.main()
