"""What all formats share: shards, names, limits, folders and assembly."""

import os
import pathlib
import pickle
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import assembly, errors
from relabel.formats import atomic, base, files, support
from relabel.testing import damage, data

_FOLDER = base.Format(
  'parts',
  'a folder of parts',
  lambda source: os.path.exists(os.path.join(source.path, 'a.part')),
  lambda source, options: iter(()),
  folder=('*.part',),
  is_ours=lambda path: True,
)


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )


class LoadTest(_Case):
  def test_missing_shard_warns(self):
    folder = self.create_tempdir().full_path
    for shard in (0, 2):
      files.save(data.line([0, 1]), f'{folder}/e-0000{shard}-of-00003.npz')
    with data.caught() as warned:
      self.assertLen(files.load(f'{folder}/e-*'), 2)
    self.assertRegex(warned[0], 'Only 2 of the 3 shards')

  def test_shards_are_in_natural_order(self):
    for number in (10, 2, 1):
      files.save(data.line([number, 0]), self.folder / f'part-{number}.npz')
    (self.folder / 'part-2.npz.spec').touch()
    got = files.load(self.folder / 'part-*')
    self.assertEqual(got.observation[got.starts, 0].tolist(), [1, 2, 10])
    self.assertLen(set(got.facts['id']), 3)
    both = [self.folder / 'part-?.npz', self.folder / 'part-10.npz']
    damage.assert_same(files.load(both), got)

  def test_a_name_that_looks_like_a_glob(self):
    files.save(data.line([0, 1]), self.folder / 'run[1].npz')
    self.assertLen(files.load(self.folder / 'run[1].npz'), 1)

  def test_bad_paths(self):
    for path, message in (
      (self.folder / '*.npz', 'matches nothing'),
      (self.folder, 'pass a glob'),
      ([], 'is empty'),
      (7, 'no path'),
    ):
      with self.assertRaisesRegex(errors.InputError, message):
        files.load(path)

  def test_columns(self):
    path = self.folder / 'data.npz'
    np.savez(path, q=[1, 2], g=[3, 4], u=[5, 6], done=[0, 1])
    names = {'obs/arm': 'q', 'obs/hand': 'g', 'acs': 'u', 'terminals': 'done'}
    got = files.load(path, columns=names)
    self.assertEqual(got.observation['hand'].tolist(), [3, 4, 4])
    self.assertEqual(got.discount.tolist(), [1, 0, 1])
    for names, message in (
      ({}, 'Map its names'),
      ({'obs': 'x'}, "no column 'x'"),
      ({'obs': 'q'}, 'no actions'),
      ({'done': 'q'}, 'done already'),
      ({'obs': 'q', 'acs': 'q'}, 'twice'),
      (['q'], 'must map'),
    ):
      with self.assertRaisesRegex(errors.InputError, message):
        files.load(path, columns=names)

  def test_limits(self):
    deep, shared, circle = [0], [0], []
    circle.append(circle)
    for _ in range(40):
      deep = [deep]
    for _ in range(12):
      shared = [shared] * 10
    wide = dict.fromkeys(range(support.MAX_COLUMNS + 1), 0)
    for value in (deep, shared, circle, wide):
      (self.folder / 'data').write_bytes(pickle.dumps({'obs': value}))
      with self.assertRaisesRegex(errors.InputError, 'the limit is'):
        files.load(self.folder / 'data')

  def test_a_missing_library_gives_the_command(self):
    with self.assertRaisesRegex(errors.InputError, r'pip install "\.\[mat\]"'):
      support.require('relabel.no_such_library', 'mat')


class ReplaceTest(_Case):
  def write_folder(self, name, overwrite=True):
    path = str(self.folder / 'out')
    atomic.check(path, overwrite, _FOLDER)
    with atomic.replacing(path, overwrite, _FOLDER) as draft:
      os.mkdir(draft)
      pathlib.Path(draft, name).touch()

  def test_a_folder_of_the_format_is_replaced(self):
    self.write_folder('a.part')
    with self.assertRaisesRegex(errors.InputError, 'exists'):
      self.write_folder('b.part', overwrite=False)
    self.write_folder('b.part')
    self.assertEqual(os.listdir(self.folder / 'out'), ['b.part'])
    self.assertEqual(os.listdir(self.folder), ['out'])

  @parameterized.parameters((['b.part'],), (['a.part', 'notes.txt'],))
  def test_any_other_is_kept(self, names):
    (self.folder / 'out').mkdir()
    for name in names:
      (self.folder / 'out' / name).touch()
    with self.assertRaisesRegex(errors.InputError, 'never replaced'):
      self.write_folder('c.part')
    self.assertCountEqual(os.listdir(self.folder / 'out'), names)

  def test_a_file_moves_with_its_sidecar_or_not_at_all(self):
    kind = _FOLDER._replace(folder=(), sidecars=('.spec',))

    def write(text, *endings):
      with atomic.replacing(str(self.folder / 'out'), True, kind) as draft:
        for ending in endings:
          pathlib.Path(draft + ending).write_text(text)

    write('1', '', '.spec')
    write('2', '', '.spec')
    self.assertRaises(OSError, write, '3', '.spec')
    held = {path.name: path.read_text() for path in self.folder.iterdir()}
    self.assertEqual(held, {'out': '2', 'out.spec': '2'})


class AssemblyTest(absltest.TestCase):
  def test_facts_follow_the_episodes_that_are_kept(self):
    got = assembly.from_steps(
      [2, 1, 0, 1],
      observation=np.arange(4),
      action=np.arange(4),
      terminated=np.array([0, 0, 0, 1]),
      facts={'name': np.arange(4)},
      first_id=5,
    )
    self.assertEqual(got.observation.tolist(), [0, 1, 3, 3])
    self.assertEqual(got.facts['name'].tolist(), [0, 3])
    self.assertEqual(got.facts['id'].tolist(), [5, 6])
    self.assertEqual(
      got.fragments,
      {'cut_short': 1, 'lone_step': 1, 'lone_boundary': 1, 'filler': 1},
    )


if __name__ == '__main__':
  absltest.main()
