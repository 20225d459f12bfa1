"""The reader of LeRobot datasets."""

import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa
from absl.testing import absltest, parameterized
from PIL import Image
from pyarrow import parquet

import relabel
from relabel.formats import base, files
from relabel.testing import damage, data, films

_SIZES = [4, 2, 5]
_STOPS = np.cumsum(_SIZES)
_ROWS = [slice(stop - n, stop) for stop, n in zip(_STOPS, _SIZES, strict=True)]
_STATE = np.random.default_rng(0).random((11, 3), np.float32)
_ACTION = np.random.default_rng(1).random((11, 2))
_IMAGE = np.random.default_rng(2).integers(256, size=(11, 8, 6, 3), dtype='u1')
_DONE = np.isin(np.arange(11), _STOPS - 1)
_FILM = [np.full((64, 64, 3), 15 * i, np.uint8) for i in range(13)]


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
      self.info['data_path'] = (
        'data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet'
      )
      self.info['video_path'] = (
        'videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4'
      )
      for row, rows in zip(episodes, _ROWS, strict=True):
        row['data/chunk_index'], row['data/file_index'] = 0, rows.start // 6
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

  def records(self, change):
    """Rewrites the record of each episode with the keys that `change` gives."""
    if (path := self.path / 'meta/episodes.jsonl').exists():
      rows = list(map(json.loads, path.read_text().splitlines()))
      lines = [json.dumps(row | change(i)) for i, row in enumerate(rows)]
      path.write_text('\n'.join(lines))
    else:
      (path,) = self.path.glob('meta/episodes/*/*')
      rows = parquet.read_table(path).to_pylist()
      rows = [row | change(i) for i, row in enumerate(rows)]
      parquet.write_table(pa.Table.from_pylist(rows), path, 2)

  @parameterized.parameters(2, 3)
  def test_the_only_reward_is_in_the_last_row(self, version):
    self.write(version, **{'next.done': _DONE, 'next.reward': _DONE * 1.0})
    got = self.load()
    self.assertEqual(got[0].reward.tolist(), [0, 0, 0, 1, 0])
    self.assertEqual(got.reward.sum(), 3)
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [0, 0, 0])

  def test_done_alone_may_be_a_time_limit(self):
    reward = np.where(np.arange(11) < 7, _DONE, 2.0)
    self.write(3, **{'next.done': _DONE, 'next.reward': reward})
    self.assertTrue(self.load('last row is left out').discount.all())
    got = self.load(columns={'terminals': 'next.done'})
    self.assertEqual(got.reward.sum(), reward.sum())
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [0, 0, 0])

  def test_done_and_truncated(self):
    self.write(3, **{'next.done': _DONE, 'next.truncated': np.arange(11) == 5})
    got = self.load()
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [0, 1, 0])

  def test_success(self):
    self.write(2, **{'next.done': _DONE, 'next.success': np.arange(11) == 5})
    got = self.load()
    self.assertEqual(got.facts['success'].tolist(), [False, True, False])
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [1, 0, 1])
    self.records(lambda i: {'is_success': True} if i else {})
    self.assert_equal(self.load().facts['is_success'], np.array([np.nan, 1, 1]))

  def film(self, version, sizes=_SIZES, images=_FILM, info=None, **how):
    """Writes clips of `sizes` frames, and returns the last file."""
    camera = {'dtype': 'video', 'info': info}
    self.describe(features={'observation.cam': camera})
    stops = np.cumsum(sizes)
    clips = {'chunk-000/file-000': images[: stops[-1]]}
    if version == 2:
      clips = {
        f'chunk-00{i // 2}/episode_00000{i}': images[stop - sizes[i] : stop]
        for i, stop in enumerate(stops)
      }
    else:
      self.records(
        lambda i: {
          'videos/observation.cam/from_timestamp': (stops - sizes)[i] / 10,
          'videos/observation.cam/to_timestamp': stops[i] / 10,
        }
      )
    for name, clip in clips.items():
      path = self.file(f'videos/observation.cam/{name}.mp4')
      films.write(path, clip, **how)
    return path

  def assert_shows(self, got, frames):
    shades = got.observation['cam'].mean((1, 2, 3))
    np.testing.assert_allclose(shades, np.array(frames) * 15, atol=5)

  @parameterized.product(version=(2, 3), codec=('libx264', 'libx265'))
  def test_videos(self, version, codec):
    self.write(version)
    path = self.film(version, codec=codec)
    self.assertNotIn('cam', self.load('pass videos=True').observation)
    self.assert_shows(self.load(videos=True), range(11))
    path.write_bytes(path.read_bytes()[:100])
    self.refuses('damaged at videos/', videos=True)

  @parameterized.parameters(2, 3)
  def test_a_missing_video(self, version):
    self.write(version)
    self.film(version).unlink()
    self.refuses('mp4, the video .* is missing.*salvage=True', videos=True)
    for options in ({}, {'videos': True, 'salvage': True}):
      got = self.load('observation.cam: video files are absent', **options)
      self.assert_rows_are_frames(got, got.observation['state'])
      self.assertEqual(list(got.observation), ['state'])

  @parameterized.parameters(2, 3)
  def test_a_short_clip(self, version):
    self.write(version)
    self.film(version, [3, 2, 5])
    message = r'set: Episode 0 has 4 rows, but its clip in \S+ has 3 frames'
    self.refuses(message, videos=True)
    self.assertLen(self.load('Left out the videos'), 3)
    if version == 3:  # A span that runs into the next clip ends there.
      self.records(lambda i: {'videos/observation.cam/to_timestamp': 9.0})
      self.refuses(message, videos=True)

  @parameterized.product(version=(2, 3), rate=(0.87, 1.13))
  def test_clock_timestamps(self, version, rate):
    frame = np.concatenate([np.arange(n) for n in _SIZES])
    self.write(version, timestamp=frame / 10 * rate)
    self.film(version)
    self.assert_shows(self.load(videos=True), range(11))
    self.film(version, [6, 2, 5])
    self.refuses('4 rows, but .* 6 frames, and the timestamps', videos=True)

  @parameterized.parameters(2, 3)
  def test_timestamps_choose_among_more_frames(self, version):
    self.write(version)
    self.film(version, [6, 2, 5])
    self.assert_shows(self.load(videos=True), [0, 1, 2, 3, *range(6, 13)])

  @parameterized.parameters(
    (
      {'is_depth_map': True},
      lambda m: np.log((m + 3.5) / 3.51) / np.log(13.5 / 3.51),
    ),
    (
      {
        'video.is_depth_map': True,
        'video.use_log': False,
        'video.depth_max': 2,
      },
      lambda m: (m - 0.01) / 1.99,
    ),
  )
  def test_depth(self, info, encode):
    depths = np.arange(500, 566, 6)[:, None, None] + np.eye(64, dtype=int)
    codes = np.rint(encode(depths / 1000) * 4095).astype(np.uint16)
    self.write(3)
    self.film(3, images=codes, info=info, codec='libx265')
    got = self.load(videos=True).observation['cam']
    self.assertEqual((got.shape, got.dtype), ((11, 64, 64, 1), np.uint16))
    np.testing.assert_allclose(got[..., 0], depths, atol=1)
    self.film(3, info=info)
    self.assert_shows(self.load('not millimeters', videos=True), range(11))

  def test_a_home_made_folder(self):
    self.write(2)
    template = self.info['data_path'].replace('episode_chunk', 'chunk_index')
    self.describe(data_path=template)
    self.file('meta/tasks.jsonl').unlink()
    self.records(lambda i: {'tasks': [['x'], 'y', ['x', 'y']][i]})
    got = self.load()
    self.assert_rows_are_frames(got, got.observation['state'])
    self.assertEqual(
      got.extras['task'].tolist(), ['x'] * 4 + ['y'] * 2 + ['x\ny'] * 5
    )
    self.describe(data_path='data/{robot}.parquet')
    self.refuses(r'set: data_path in meta/info.json holds \{robot\}')

  @parameterized.parameters(2, 3)
  def test_stray_files(self, version):
    self.write(version)
    first = min(self.path.glob('data/*/*'))
    self.file('data/backup/copy.parquet').write_bytes(first.read_bytes())
    got = self.load('such as data/backup/copy.parquet')
    self.assert_rows_are_frames(got, got.observation['state'])

  def test_records_that_name_the_wrong_data_file(self):
    self.write(3)
    self.records(lambda i: {'data/file_index': 0})
    got = self.load()
    self.assert_rows_are_frames(got, got.observation['state'])

  @absltest.skipUnless(sys.platform == 'linux', 'Needs a limit on memory.')
  @parameterized.parameters(2, 3)
  def test_repeated_text_is_stored_once(self, version):
    self.write(version)
    for path in self.path.glob('data/*/*'):
      path.unlink()
    text, zeros = 'x' * (1 << 20), np.zeros(5000, np.int32)
    words = pa.DictionaryArray.from_arrays(zeros, [text])
    lists = pa.ListArray.from_arrays(np.arange(5001, dtype=np.int32), words)
    table = {'state': zeros, 'action': zeros, 'task_index': zeros}
    table |= {'episode_index': zeros, 'note': words, 'notes': lists}
    stem = 'episode_000000' if version == 2 else 'file-000'
    path = self.file(f'data/chunk-000/{stem}.parquet')
    parquet.write_table(pa.table(table), path, 2000, store_schema=False)
    task = {'task_index': 0, 'task': text}
    record = {'episode_index': 0, 'length': 5000}
    for name, row in (('tasks', task), ('episodes', record)):
      self.file(f'meta/{name}.jsonl').write_text(json.dumps(row))
    for name, row in (('tasks', task), ('episodes/chunk-000/file-000', record)):
      path = self.file(f'meta/{name}.parquet')
      parquet.write_table(pa.Table.from_pylist([row]), path)
    code = """if True:
      import resource, sys
      resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
      import relabel
      extras = relabel.load([sys.argv[1]] * 2).extras
      for texts in extras['task'], extras['note']:
        assert len(texts) == 10000 and len(texts[-1]) == 1 << 20
        assert len(set(map(id, texts))) <= 2
    """
    subprocess.run([sys.executable, '-c', code, self.path], check=True)

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'no public data')
  def test_public_data(self):
    self.path = pathlib.Path(os.environ['RELABEL_DATA'], 'lerobot/g1')
    got = self.load('cam_high: video files are absent')
    self.assertEqual((len(got), got.lengths.sum()), (100, 35965))
    self.assertEqual(
      set(got.extras['task']), {'Pick up the yellow bottle on the table.'}
    )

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
