"""MkDocs hooks that add the README and the reference to the pages of docs/."""

from __future__ import annotations

import ast
import functools
import logging
import pathlib
import re
from typing import Any

import griffe
from mkdocs.structure.files import File

_ROOT = pathlib.Path(__file__).resolve().parent.parent
_LOG = logging.getLogger('mkdocs.hooks.site')
_LINK_OUT_OF_DOCS = re.compile(r'(?<=\]\()\.\./([^)#]+)')
# What public methods return. Nobody imports these, but their fields are public.
_RETURNED = {
  'relabel': [
    'offline.batches.GoalBatch',
    'offline.batches.Goal',
    'online.transitions.Transitions',
  ],
  'relabel.planning': [
    'planning.dynamics.Prediction',
    'planning.inference.Latent',
    'planning.policies.Plan',
    'planning.windows.Statistics',
  ],
}
# Users are handed these, and never make them.
_MADE_BY_US = ('GoalPool', 'Run', 'Steps')
_NO_CONSTRUCTOR = """\
    options:
      merge_init_into_class: false
      filters: ['!^(_|stage$|walk$|snapshot$|restore$)']
"""


@functools.cache
def _public() -> dict[str, list[Any]]:
  """Returns the public objects of `relabel` and of each public subpackage."""
  root = griffe.load('relabel', search_paths=[_ROOT], allow_inspection=False)
  # Read by hand, since griffe drops the stub's `from . import envs as envs`.
  stub = ast.parse((_ROOT / 'relabel/__init__.pyi').read_text('utf-8'))
  names = [node.name for node in ast.walk(stub) if isinstance(node, ast.alias)]
  public: dict[str, list[Any]] = {'relabel': []}
  for name in sorted(names, key=str.lower):
    member = root[name]
    if member.is_module:
      public[member.path] = [member[str(each)] for each in member.exports]
    else:
      public['relabel'].append(member)
  for package, paths in _RETURNED.items():
    public[package] += [root[path] for path in paths]
  return public


def on_config(config: Any) -> None:
  _public.cache_clear()
  (section,) = (group for group in config.nav if 'Reference' in group)
  section['Reference'] = [f'reference/{package}.md' for package in _public()]


def on_files(files: Any, config: Any) -> None:
  """Adds the generated pages, and the sources that any page links to."""

  def add(path: str, content: str) -> None:
    files.append(File.generated(config, path, content=content))

  readme = (_ROOT / 'README.md').read_text('utf-8')
  readme = re.sub(r'\]\((?!\w+:|#)', '](../', readme)
  add('index.md', readme.replace('](../docs/', ']('))
  for package, members in _public().items():
    entries = ''.join(
      f'\n::: {member.path}\n' + _NO_CONSTRUCTOR * (member.name in _MADE_BY_US)
      for member in members
    )
    add(f'reference/{package}.md', f'# {package}\n{entries}')
  linked = {
    path
    for page in files.documentation_pages()
    for path in _LINK_OUT_OF_DOCS.findall(page.content_string)
  }
  for path in linked:
    if (_ROOT / path).is_file():
      add(f'source/{path}.txt', (_ROOT / path).read_text('utf-8'))


def on_page_markdown(markdown: str, **_: Any) -> str:
  return _LINK_OUT_OF_DOCS.sub(r'source/\1.txt', markdown)


def on_post_build(config: Any) -> None:
  """Warns of public names that have no entry, or an empty one."""
  for package, members in _public().items():
    page = pathlib.Path(config.site_dir, 'reference', f'{package}.html')
    html = page.read_text('utf-8')
    for member in members:
      if f'id="{member.path}"' not in html or not member.docstring:
        _LOG.warning('%s has no entry with a docstring.', member.path)
