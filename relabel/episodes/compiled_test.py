"""Tests of when Numba is loaded, and of where compiled code is kept."""

import os
import pathlib
import subprocess
import sys
import tempfile

from absl.testing import absltest

import relabel

_LOOP = """
from relabel.episodes import compiled

@compiled.loop
def draw(key):
  return compiled.uniform(key, 1)
"""
_DRAW = """
import loops
print(loops.draw(0), len(loops.draw.stats.cache_hits))
"""
# The first output of SplitMix64 from the seed 0, as a fraction.
_DRAWN = 0xE220A8397B1DCDAF / 2**64
_HELP = """
import runpy, sys
import relabel

sys.argv[1:] = ['--help']
try:
  runpy.run_module('bin.relabel_goals', run_name='__main__')
except SystemExit:
  print('numba' in sys.modules)
"""
_SAMPLE = """
import sys
import numpy as np
import relabel
from relabel.episodes import assembly
from relabel.sampling import buffer

episodes = assembly.from_steps(
  np.array([4]),
  observation=np.float32([[t, 99] for t in range(5)]),
  action=np.zeros(5),
  reward=np.zeros(5),
)
hindsight = relabel.Hindsight(
  relabel.ConcatLayout(1), relabel.SparseReward(0.1), relabel.Future()
)
like = episodes[:0].frames
core = buffer.BufferCore(like, 10, hindsight, 0.8, None, None, 0)
print('numba' in sys.modules)
core.add([episodes])
core.sample(4)
print('numba' in sys.modules)
"""


def _run(code, *folders, **settings):
  """Returns the words that a new Python prints. A setting of None is unset."""
  root = pathlib.Path(relabel.__file__).parents[1]
  path = os.pathsep.join(map(str, [*folders, root, *sys.path]))
  env = {**os.environ, 'PYTHONPATH': path, **settings}
  env = {key: str(value) for key, value in env.items() if value is not None}
  command = [sys.executable, '-c', code]
  return subprocess.check_output(command, env=env, text=True).split()


class LoadingTest(absltest.TestCase):
  def test_a_change_in_another_file_is_never_served_from_the_cache(self):
    folder = pathlib.Path(self.create_tempdir())
    (folder / 'loops.py').write_text(
      _LOOP.replace('@', 'from numbers_ import DRAW\n@').replace('1)', 'DRAW)')
    )
    drawn = set()
    for draw in (1, 22):
      (folder / 'numbers_.py').write_text(f'DRAW = {draw}')
      drawn.add(_run(_DRAW, folder)[0])
    self.assertLen(drawn, 2)

  def test_importing_and_help_do_not_load_numba(self):
    words = _run(_HELP)
    self.assertIn('--input', ' '.join(words))
    self.assertEqual(words[-1], 'False')

  def test_a_buffer_loads_numba_only_when_it_is_used(self):
    self.assertEqual(_run(_SAMPLE), ['False', 'True'])

  def test_a_second_program_compiles_nothing(self):
    _run(_SAMPLE)
    log = ' '.join(_run(_SAMPLE, NUMBA_DEBUG_CACHE=1))
    self.assertIn('data loaded', log)
    self.assertNotIn('data saved', log)


class CacheTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    self.package, self.home = self.root / 'package', self.root / 'home'
    self.package.mkdir()
    (self.package / 'loops.py').write_text(_LOOP)

  def _was_cached(self, folder):
    unset = dict.fromkeys(['NUMBA_CACHE_DIR', 'XDG_CACHE_HOME'])
    value, hits = _run(_DRAW, folder, HOME=self.home, **unset)
    self.assertAlmostEqual(float(value), _DRAWN, delta=2**-31)
    return bool(int(hits))

  def _make_read_only(self):
    # A file in place of the folder stops even root, as permissions do not.
    (self.package / '__pycache__').touch()

  def test_a_read_only_install_uses_the_users_cache(self):
    self._make_read_only()
    self.assertFalse(self._was_cached(self.package))
    self.assertNotEmpty(list(self.home.rglob('*.nbc')))
    self.assertTrue(self._was_cached(self.package))

  def test_it_works_with_no_writable_cache(self):
    self._make_read_only()
    self.home.touch()
    self.assertFalse(self._was_cached(self.package))
    self.assertEmpty(list(self.root.rglob('*.nbc')))

  def test_a_tree_of_links_like_bazels_runfiles_has_its_own_cache(self):
    runfiles = self.root / 'runfiles'
    runfiles.mkdir()
    (runfiles / 'loops.py').symlink_to(self.package / 'loops.py')
    self.assertFalse(self._was_cached(runfiles))
    self.assertTrue(self._was_cached(runfiles))
    self.assertEqual(os.listdir(self.package), ['loops.py'])


if __name__ == '__main__':
  absltest.main()
