"""Full disks, signals, folders that exist, and names that look like globs."""

import os
import pathlib
import shutil
import signal
import subprocess
import sys
import weakref
from unittest import mock

from absl.testing import absltest, parameterized

import relabel
from relabel.formats import files
from relabel.formats.datasets import minari_writer
from relabel.testing import data

_FOLDERS = ('checkpoint', 'rlds', 'minari')
# A limit on the size of files fails a write as a full disk does.
_FULL_DISK = """
import resource, sys
from relabel.formats import files
from relabel.jobs import cli
for name in files.WRITABLE:
  for limit in (10, 1000, 9000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 1 << 20))
    flags = [f'--input={sys.argv[1]}/in.npz', f'--format={name}', '--overwrite']
    flags.append(f'--output={sys.argv[1]}/{name}')
    print(cli.main('job', '', cli.define_file_flags, cli.run_file_job, flags))
"""


def _contents(folder):
  return {p: p.is_file() and p.read_bytes() for p in folder.rglob('*')}


class GuardsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)
    self.enter_context(data.caught())

  def save(self, path, name, lengths):
    relabel.save(data.World(0).episodes(lengths), path, format=name)

  def test_a_full_disk_gives_one_line_and_changes_nothing(self):
    self.save(self.folder / 'in.npz', 'npz', [30] * 60)
    for name in files.WRITABLE:
      self.save(self.folder / name, name, [2])
    before = _contents(self.folder)
    result = subprocess.run(
      [sys.executable, '-B', '-c', _FULL_DISK, self.folder],
      capture_output=True,
      text=True,
      env={**os.environ, 'PYTHONPATH': os.pathsep.join(sys.path)},
    )
    count = 3 * len(files.WRITABLE)
    self.assertEqual(result.returncode, 0, result.stderr)
    self.assertEqual(result.stdout.split(), ['1'] * count)
    line = r'job: error: \S+ was not written: File too large\. .*\n'
    self.assertRegex(result.stderr, rf'\A({line}){{{count}}}\Z')
    self.assertEqual(_contents(self.folder), before)

  @parameterized.parameters(signal.SIGINT, signal.SIGTERM)
  def test_a_signal_while_h5py_frees_an_object_is_not_lost(self, number):
    before = signal.signal(number, signal.default_int_handler)
    self.addCleanup(signal.signal, number, before)
    self.save(self.folder, 'minari', [2])
    contents, add = _contents(self.folder), minari_writer._Writer.add

    def add_and_signal(writer, episode):
      add(writer, episode)
      weakref.finalize(set(), signal.raise_signal, number)

    with (
      mock.patch.object(minari_writer._Writer, 'add', add_and_signal),
      self.assertRaises(KeyboardInterrupt),
    ):
      self.save(self.folder, 'minari', [3, 4])
    self.assertEqual(_contents(self.folder), contents)
    self.assertIs(signal.getsignal(number), signal.default_int_handler)

  @parameterized.parameters(*_FOLDERS)
  def test_a_folder_is_filled_and_stays_the_same_folder(self, name):
    inode = self.folder.stat().st_ino
    spare = [self.folder / 'lost+found', self.folder / '.relabel-0.partial']
    for lengths in ([2], [3, 4]):
      self.save(self.folder, name, lengths)
      self.assertEqual(self.folder.stat().st_ino, inode)
      self.assertLen(relabel.load(self.folder), len(lengths))
      for folder in spare:
        folder.mkdir(exist_ok=True)
        (folder / 'file').touch()
    self.save(self.folder, name, [2])
    self.assertEqual(list(self.folder.glob('.*')), spare[1:])
    self.assertTrue(all((folder / 'file').exists() for folder in spare))

  @parameterized.parameters(*files.WRITABLE)
  def test_a_name_is_not_taken_for_a_pattern(self, name):
    for i, folder in enumerate(('run1', 'run[1]', 'r\\un*')):
      (self.folder / folder).mkdir()
      path = self.folder / folder / 'a[0]'
      for _ in range(2):
        self.save(path, name, [2] * (i + 1))
      self.assertLen(relabel.load(path), i + 1)
      self.assertLen(relabel.load(path.with_name('a*')), i + 1)

  def test_nor_is_the_name_of_a_checkpoint(self):
    self.save(self.folder, 'checkpoint', [2, 3])
    for path in list(self.folder.glob('relabel-0.*')):
      shutil.move(path, self.folder / path.name.replace('-0.', '[0].'))
    self.assertLen(relabel.load(self.folder / 'relabel[0].index'), 2)


if __name__ == '__main__':
  absltest.main()
