"""Runs the demo or the tests, setting up all they need. Needs only Python.

  python tools/run.py demo         relabels a sample from testdata/
  python tools/run.py test [ARGS]  runs pytest with ARGS
  python tools/run.py docs [ARGS]  builds the manual into site/, or runs mkdocs
  python tools/run.py setup        only prepares .venv, which the tests use
  python tools/run.py pin [ARGS]   rewrites the pins; ARGS go to uv

Everything is installed in .venv* folders of the checkout.
"""

from __future__ import annotations

import os
import pathlib
import shlex
import shutil
import subprocess
import sys

_ROOT = pathlib.Path(__file__).resolve().parent.parent
_PINS = _ROOT / 'tools' / 'requirements.txt'
_DOCS_PINS = _ROOT / 'tools' / 'docs_requirements.txt'
_ON_PINNED_PYTHON = (3, 10) <= sys.version_info[:2] <= (3, 13)

_DEMO_FLAGS = [
  '--input=testdata/tabletop.npz',
  '--output=relabeled.npz',
  '--goal_size=2',
  '--tolerance=0.1',
  '--strategy=visited',
  '--num_goals=4',
  '--seed=0',
  '--overwrite',
]


def _run(*command: str | pathlib.Path) -> None:
  """Runs a command in the checkout. If it fails, exits with its status."""
  status = subprocess.call([str(word) for word in command], cwd=_ROOT)
  if status:
    sys.exit(status)


def environment(
  name: str,
  packages: list[str],
  *,
  pins: pathlib.Path = _PINS,
  pinned_python: bool = False,
) -> pathlib.Path:
  """Makes a virtual environment, unless it is up to date.

  Args:
    name: Its folder in the checkout.
    packages: The arguments of `pip install`.
    pins: The file after whose change it is out of date.
    pinned_python: Whether it must have a Python that the pins are for.

  Returns:
    Its interpreter.
  """
  folder = _ROOT / name
  python = folder / ('Scripts/python.exe' if os.name == 'nt' else 'bin/python')
  stamp = folder / 'relabel-requirements.txt'
  wanted = '\n'.join([*packages, pins.read_text()])
  if python.exists() and stamp.exists() and stamp.read_text() == wanted:
    return python
  print(f'Setting up {name}, once.', file=sys.stderr)
  # An environment that is already there is added to, never emptied.
  if not python.exists() or not shutil.which('pip', path=python.parent):
    if pinned_python and not _ON_PINNED_PYTHON:
      _uv('venv', '--seed', '--allow-existing', '--python=3.11', name)
    else:
      _run(sys.executable, '-m', 'venv', name)
  quiet = ['--quiet', '--disable-pip-version-check']
  _run(python, '-m', 'pip', 'install', *quiet, *packages)
  stamp.write_text(wanted)
  return python


def _uv(*args: str) -> None:
  _run(environment('.venv-uv', ['uv']), '-m', 'uv', *args)


def setup() -> pathlib.Path:
  """Installs the pins but not the project, which would hide Bazel's errors."""
  # From Python 3.12 the pins hold what TF-Agents imports, but not TF-Agents.
  packages = ['--no-deps', '--requirement', str(_PINS), 'tf-agents==0.19.0']
  return environment('.venv', packages, pinned_python=True)


def demo(args: list[str]) -> None:
  """Relabels a sample. Work on NumPy files needs no TensorFlow."""
  packages = ['absl-py', 'dm-tree', 'lazy-loader', 'numba', 'numpy', 'tqdm']
  if _ON_PINNED_PYTHON:
    packages += ['--constraint', str(_PINS)]
  python = environment('.venv-demo', packages)
  flags = [*_DEMO_FLAGS, *args]
  print('$ relabel-goals', shlex.join(flags), flush=True)
  _run(python, '-m', 'bin.relabel_goals', *flags)


def test(args: list[str]) -> None:
  _run(setup(), '-m', 'pytest', *args)


def docs(args: list[str]) -> None:
  """Builds the site. It reads the sources, and imports none of them."""
  packages = ['--no-deps', '--requirement', str(_DOCS_PINS)]
  python = environment(
    '.venv-docs', packages, pins=_DOCS_PINS, pinned_python=True
  )
  _run(python, '-m', 'mkdocs', *(args or ['build']))


def pin(args: list[str]) -> None:
  """Resolves the pins again, keeping those that still fit."""
  for pins, sources in (
    (_PINS, ['pyproject.toml', 'tools/requirements.in', '--all-extras']),
    (_DOCS_PINS, ['tools/docs_requirements.in']),
  ):
    _uv(
      *['pip', 'compile', *sources],
      *['--universal', '--no-annotate', '--quiet'],
      '--python-version=3.10',
      f'--output-file={pins}',
      '--custom-compile-command=python tools/run.py pin',
      *args,
    )


def main(argv: list[str]) -> None:
  commands = {'demo': demo, 'test': test, 'docs': docs, 'pin': pin}
  if argv == ['setup']:
    print(setup())
  elif argv and argv[0] in commands:
    commands[argv[0]](argv[1:])
  elif argv in (['-h'], ['--help']):
    print(__doc__)
  else:
    sys.exit(__doc__)


if __name__ == '__main__':
  main(sys.argv[1:])
