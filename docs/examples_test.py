"""Runs the examples of README.md and of each page under docs/."""

import contextlib
import importlib.util
import io
import os
import pathlib
import re
import shlex
import shutil
import textwrap

from absl.testing import absltest, parameterized

_ROOT = pathlib.Path(__file__).absolute().parent.parent
_PAGES = [_ROOT / 'README.md', *sorted(_ROOT.glob('docs/*.md'))]
_BLOCK = re.compile(r'^ *```(\w*)[^\n]*\n(.*?)^ *```$', re.M | re.S)
_COMMAND = re.compile(r'^relabel-.*', re.M)


def examples(text):
  """Yields a page's examples in order, as (language, source)."""
  for block in _BLOCK.finditer(text):
    source = textwrap.dedent(block[2])
    if block[1] == 'python':
      # The blank lines give a traceback the page's line numbers.
      yield 'python', '\n' * text.count('\n', 0, block.start(2)) + source
    elif block[1] == 'sh':
      for command in _COMMAND.findall(source.replace('\\\n', '')):
        yield 'sh', command


_WITH_EXAMPLES = [
  (page.stem, page) for page in _PAGES if any(examples(page.read_text('utf-8')))
]


class ExamplesTest(parameterized.TestCase):
  def run_page(self, page):
    """Runs a page in a scratch folder, and returns its namespace."""
    folder = self.create_tempdir().full_path
    shutil.copytree(_ROOT / 'testdata', os.path.join(folder, 'testdata'))
    self.addCleanup(os.chdir, os.getcwd())
    os.chdir(folder)
    namespace = {'__name__': 'example'}
    for language, source in examples(page.read_text('utf-8')):
      if 'import reverb' in source and not importlib.util.find_spec('reverb'):
        continue  # It has no wheel from Python 3.12.
      if language == 'python':
        exec(compile(source, page, 'exec'), namespace)
      else:
        self.run_command(source)
    return namespace

  def run_command(self, source):
    """Calls a binary here, which spares it the import of TensorFlow."""
    name, *argv = shlex.split(source, comments=True)
    binary = importlib.import_module(f'bin.{name.replace("-", "_")}')
    with contextlib.redirect_stderr(io.StringIO()) as err:
      status = binary.run(argv)
    self.assertEqual(status, 0, f'{source}\n{err.getvalue()}')

  def page(self, text):
    return pathlib.Path(self.create_tempfile(content=text).full_path)

  @parameterized.named_parameters(_WITH_EXAMPLES)
  def test_page(self, page):
    self.run_page(page)

  def test_blocks_run_in_order_in_one_namespace(self):
    namespace = self.run_page(
      self.page(
        '```sh\nfalse\nrelabel-copy --input=testdata/tabletop.npz \\\n'
        '  --output=copy.npz\n```\n'
        '```text\nnot code\n```\n'
        '```python\nimport os\n```\n'
        '- item\n  ```python\n  found = os.path.exists("copy.npz")\n  ```\n'
      )
    )
    self.assertTrue(namespace['found'])

  def test_a_failing_command_fails(self):
    with self.assertRaisesRegex(AssertionError, 'missing.npz'):
      self.run_page(self.page('```sh\nrelabel-copy --input=missing.npz\n```\n'))


if __name__ == '__main__':
  absltest.main()
