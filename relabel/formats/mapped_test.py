"""Tests which files are mapped, and follows the advice about the others."""

import os
import pathlib
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_copy
from relabel.formats import base, in_place, mapped
from relabel.testing import damage, data

# Samples a file with 30 MB to spare, and prints how much of it opening read.
_CAPPED = """
import re, resource, sys, relabel

def size(pattern, name):
  found = re.search(pattern + ': *(.*?) kB', open(name).read(), re.S)
  return 1024 * int(found[1])

goals = {'goal': relabel.Future()}
relabel.GoalSampler('testdata/tabletop.npz', goals).sample()  # Loads all code.
cap = size('VmData', '/proc/self/status') + 30_000_000
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
sampler = relabel.GoalSampler(sys.argv[1], goals)
print(size(re.escape(sys.argv[1]) + '.*?Rss', '/proc/self/smaps'))
for _ in range(50):
  batch = sampler.sample(64)
  assert (batch.observation[:, 9, 9, 0] == batch.ids % 50).all()
"""


def _save_rows(path, observations, save=np.savez):
  """Saves in D4RL's layout, with 50 rows an episode."""
  row = np.arange(len(observations))
  save(path, observations=observations, actions=row, timeouts=row % 50 == 49)


class MappedTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)
    self.other, self.ours = self.folder / 'other.npz', self.folder / 'data.npz'

  def convert(self, path):
    flags = [f'--input={path}', f'--output={self.ours}']
    self.assertEqual(relabel_copy.run(flags), 0)

  def open(self, source):
    """Returns the parts and the warnings, as if any size were large."""
    with mock.patch.object(mapped, '_LARGE_BYTES', 0), data.caught() as said:
      parts = in_place.open_all(source, base.Options())
    return parts, [text for text in said if 'loaded into memory' in text]

  @parameterized.parameters('rows', 'fortran', 'compressed', 'mat', 'mixed')
  def test_converting_ends_the_warning(self, kind):
    source, line = self.other, data.lines(range(4), range(3))
    if kind in ('rows', 'fortran'):
      states = np.arange(300.0).reshape(100, 3)
      _save_rows(source, states if kind == 'rows' else states.copy('F'))
    elif kind == 'mat':
      relabel.save(line, source := self.folder / 'other.mat')
    else:
      relabel.save(line, first := self.folder / 'one.npz')
      with np.load(first) as arrays:
        np.savez_compressed(source, **arrays)
      source = self.folder / 'o*.npz' if kind == 'mixed' else source
    (loaded,), (warning,) = self.open(source)
    self.assertIn('relabel-copy --input=... --output=data.npz', warning)
    self.convert(source)
    (in_place,), warnings = self.open(self.ours)
    self.assertEmpty(warnings)
    damage.assert_same(in_place, loaded)

  def test_a_small_file_loads_with_no_warning(self):
    _save_rows(self.other, np.zeros((100, 3)))
    with data.caught() as said:
      self.assertLen(in_place.open_all(self.other, base.Options())[0], 2)
    self.assertNotIn('memory', ''.join(said))

  def test_loading_takes_little_more_than_the_data(self):
    images = np.broadcast_to(np.uint8(1), (6000, 64, 64, 3))
    _save_rows(self.other, images)
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    (loaded,), _ = self.open(self.other)
    self.assertLess(tracemalloc.get_traced_memory()[1], 1.2 * images.nbytes)
    self.assertEqual(loaded.observation.shape, images.shape)

  def test_a_file_cut_short_is_refused(self):
    relabel.save(data.line(range(9)), self.ours)
    self.ours.write_bytes(self.ours.read_bytes()[:-200])
    with self.assertRaisesRegex(relabel.InputError, 'data.npz'):
      in_place.open_all(self.ours, base.Options())

  def test_saving_over_a_mapped_file_leaves_the_map_whole(self):
    relabel.save(line := data.line(range(5000)), self.ours)
    (opened,) = in_place.open_all(self.ours, base.Options())
    relabel.save(data.line(range(2)), self.ours)
    damage.assert_same(opened, line)

  @absltest.skipUnless(sys.platform == 'linux', 'It reads /proc.')
  def test_merging_ends_the_lack_of_descriptors(self):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = len(os.listdir('/proc/self/fd')) + 12
    for i in range(room):
      relabel.save(data.line(range(3)), self.folder / f'part{i}.npz')
    self.addCleanup(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    with self.assertRaisesRegex(relabel.InputError, 'Merge.*relabel-copy'):
      in_place.open_all(self.folder / 'part*.npz', base.Options())
    self.convert(self.folder / 'part*.npz')
    self.assertLen(in_place.open_all(self.ours, base.Options())[0], room)

  @absltest.skipUnless(sys.platform == 'linux', 'It reads /proc.')
  def test_converting_makes_room(self):
    def sample(path):
      return subprocess.run(
        [sys.executable, '-c', _CAPPED, path.resolve()],
        cwd=relabel.__path__[0] + '/..',
        capture_output=True,
        text=True,
        timeout=200,
      )

    times = (np.arange(5000) % 50).astype(np.uint8).reshape(-1, 1, 1, 1)
    images = np.broadcast_to(times, (5000, 64, 64, 3))  # 61 MB
    _save_rows(self.other, images)
    self.assertRegex(
      sample(self.other).stderr, "doesn't fit into memory.*relabel-copy"
    )
    self.convert(self.other)
    result = sample(self.ours)
    self.assertEqual(result.returncode, 0, result.stderr)
    self.assertLess(int(result.stdout), images.nbytes / 8)


if __name__ == '__main__':
  absltest.main()
