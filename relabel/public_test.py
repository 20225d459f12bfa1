"""Checks that the lazily imported names are typed and documented."""

import ast
import pathlib

from absl.testing import absltest

import relabel


class PublicNamesTest(absltest.TestCase):
  def test_type_checkers_see_every_name(self):
    module = ast.parse(pathlib.Path(relabel.__file__).read_text())
    declared = [
      alias.asname
      for node in ast.walk(module)
      if isinstance(node, ast.ImportFrom)
      for alias in node.names
      if alias.asname
    ]
    self.assertCountEqual([*declared, '__version__'], dir(relabel))

  def test_every_name_is_documented(self):
    for name in relabel.__all__:
      self.assertNotEmpty(getattr(relabel, name).__doc__, name)


if __name__ == '__main__':
  absltest.main()
