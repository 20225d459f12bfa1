"""Tests what RLDS and Minari must both do with the episodes that we write."""

import json
import pathlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import tree
from absl.testing import absltest, parameterized

import relabel
from relabel.formats import base, files
from relabel.jobs import file_job
from relabel.testing import damage, data


def rich(seed=0, lengths=(3, 1, 4, 2)):
  """Episodes with every kind of nest, dtype and name that is stored."""
  episodes = data.World(seed, 'dict').episodes(lengths, damage=0.3)
  rng, size = np.random.default_rng(seed), episodes.num_frames

  def pixels(*shape):
    return rng.integers(256, size=(size, *shape), dtype=np.uint8)

  def words(count, dtype):
    return np.array([f'{"é" * i}\0{i}' for i in range(count)], dtype)

  observation = {
    **episodes.observation,
    'camera': [pixels(32, 33, 3), pixels(32, 32), pixels(32, 32, 1)],
    'stacked': pixels(32, 32, 6),
    'small': pixels(2, 3),
    'instruction': words(size, object),
  }
  extras = {
    'infos': {'success': rng.random(size) < 0.5},
    'success': rng.random(size).astype(np.float16),
    'discount': rng.integers(2**63, 2**64, size, np.uint64),
    'is_last': words(size, 'U'),
    'raw': np.array([[b'\xff', b'']] * size, object),
    'none': np.zeros((size, 0)),
  }
  facts = {
    'task': np.arange(len(episodes)) % 2,
    'language': words(len(episodes), object),
    'options/goal': rng.random((len(episodes), 2)),
    'steps': np.ones(len(episodes), np.int8),
    'seed': np.full(len(episodes), b'none'),
  }
  action = {'move': episodes.action['move'], 'paint': pixels(32, 32, 3)}
  action['say'] = words(size, object)
  info = data.Info(np.arange(size, dtype=np.float32), ())
  return episodes.replace(
    observation=observation,
    action=action,
    policy_info=info,
    extras=extras,
    facts=facts,
  ).renumbered(7)


@parameterized.parameters('rlds', 'minari')
class BothTest(parameterized.TestCase):
  def save(self, episodes, kind):
    path = pathlib.Path(self.create_tempdir().full_path, 'walk-v1')
    relabel.save(episodes, path, format=kind)
    return path

  def test_round_trip_keeps_everything(self, kind):
    fillers = 0
    for seed in range(4):
      want = rich(seed)
      with data.caught() as warnings:
        got = relabel.load(self.save([want[:0], want[:1], want[1:]], kind))
      self.assertEmpty(warnings)
      damage.assert_same(got, want)
      tree.assert_same_structure(got.frames, want.frames)
      fillers += got.facts['filler'].sum()
    self.assertGreater(fillers, 0)

  def test_reads_in_chunks_in_order(self, kind):
    want = data.lines(*[range(i, i + 3) for i in range(12)])
    path = self.save(want, kind)
    chunks = list(files.read(str(path), base.Options(chunk_bytes=150)))
    self.assertGreater(len(chunks), 3)
    self.assertEqual(chunks[-1].done, 1)
    got = relabel.Episodes.concatenate(chunk.episodes for chunk in chunks)
    damage.assert_same(got, want)

  def test_no_episodes(self, kind):
    got = relabel.load(self.save(data.line([0, 1])[:0], kind))
    self.assertEqual(got.observation.shape, (0, 2))

  def test_replaces_its_own_folder(self, kind):
    path = self.save(data.line([0, 1]), kind)
    relabel.save(data.line([5, 6, 7]), path, format=kind)
    damage.assert_same(relabel.load(path), data.line([5, 6, 7]))

  def test_names_what_it_leaves_out(self, kind):
    extras = {'z': np.zeros(2, complex), 'b': np.zeros(2, ml_dtypes.bfloat16)}
    with data.caught() as warnings:
      path = self.save(data.line([0, 1]).replace(extras=extras), kind)
    self.assertRegex(warnings[0], "can't hold extras/z, extras/b")
    damage.assert_same(relabel.load(path), data.line([0, 1]))

  def test_a_conversion_names_the_metadata(self, kind):
    path = self.save(data.line([0, 1]), kind)

    def convert():
      with data.caught() as warnings:
        output = f'{path}.npz'
        file_job.run([path], output, options=base.Options(), overwrite=True)
      return warnings

    self.assertEmpty(convert())
    name = 'dataset_info.json' if kind == 'rlds' else 'data/metadata.json'
    content = json.loads((path / name).read_text())
    content.update(author='A', description='Walks.', env_spec='{}')
    (path / name).write_text(json.dumps(content))
    if kind == 'minari':
      self.assertEmpty(convert())
      (kept,) = relabel.load(f'{path}.npz').facts['minari_metadata']
      self.assertEqual(json.loads(kept)['description'], 'Walks.')
    else:
      (warning,) = convert()
      self.assertIn("dataset's author, description, env_spec:", warning)

  def test_refuses_what_it_cannot_store(self, kind):
    for change, message in [
      ({'observation': np.zeros(2, complex)}, 'observation is complex'),
      ({'extras': {'x': np.array([{}, {}])}}, 'extras/x holds Python'),
      ({'extras': {'': np.zeros(2)}}, 'empty key'),
    ]:
      with self.assertRaisesRegex(relabel.InputError, message):
        self.save(data.line([0, 1]).replace(**change), kind)

  def test_refuses_a_newer_version(self, kind):
    path = self.save(data.line([0, 1]), kind)
    (file,) = path.rglob('metadata.json')
    content = json.loads(file.read_text())
    content['relabel']['version'] += 1
    file.write_text(json.dumps(content))
    with self.assertRaisesRegex(relabel.InputError, 'Upgrade relabel'):
      relabel.load(path)

  def test_damage_gives_an_error_or_the_right_data(self, kind):
    episodes = data.World(1, 'dict').episodes([3, 2, 4])
    episodes = episodes.replace(facts={'name': np.array(['a', 'b', 'c'])})
    with data.caught():
      path = self.save(episodes, kind)
    outcomes = damage.check(path, count=40, unguarded=['*.json'])
    self.assertGreater(outcomes['error'], 60)
    self.assertGreater(outcomes['salvaged'], 0)

  def test_detection_loads_no_library(self, kind):
    code = (
      'import sys; from relabel.formats import base, files; '
      'print(files.detect(base.Input(sys.argv[1], None)).name, '
      "*{'tensorflow', 'h5py', 'PIL', 'minari'} & set(sys.modules))"
    )
    path = self.save(data.line([0, 1]), kind)
    code = f'import sys; sys.path[:] = {sys.path!r}; {code}'
    output = subprocess.check_output([sys.executable, '-c', code, path])
    self.assertEqual(output.decode().strip(), kind)


if __name__ == '__main__':
  absltest.main()
