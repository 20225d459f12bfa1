"""Checks the names that the stub makes public."""

import inspect
import os
import pathlib
import subprocess
import sys

from absl.testing import absltest

import relabel


class PublicNamesTest(absltest.TestCase):
  def test_a_star_brings_every_name_but_the_subpackages(self):
    self.assertCountEqual(
      set(dir(relabel)) - set(relabel.__all__),
      ['__version__', 'beam', 'envs', 'learned', 'multitask', 'planning'],
    )

  def test_every_name_is_documented(self):
    for name in relabel.__all__:
      value = getattr(relabel, name)
      self.assertFalse(inspect.ismodule(value), name)
      self.assertNotEmpty(value.__doc__, name)

  def test_a_name_is_imported_on_first_use(self):
    script = (
      'import sys, relabel; assert "numpy" not in sys.modules; '
      'relabel.Hindsight, relabel.load, relabel.multitask.TaskBuffer; '
      'assert "tensorflow" not in sys.modules'
    )
    path = [str(pathlib.Path(relabel.__file__).parents[1]), *sys.path]
    env = {**os.environ, 'PYTHONPATH': os.pathsep.join(path)}
    subprocess.run([sys.executable, '-c', script], check=True, env=env)


if __name__ == '__main__':
  absltest.main()
