"""Output that appears whole, or not at all."""

import contextlib
import fnmatch
import os
import secrets
import shutil
from collections.abc import Iterator

from relabel.episodes import errors
from relabel.formats import base


def check(path: str, overwrite: bool, kind: base.Format | None = None) -> None:
  """Raises unless a file, or the output of `kind`, may be written at `path`."""
  target = os.path.realpath(path)
  folder = os.path.dirname(target)
  if kind and kind.folder:
    _check_folder(path, overwrite, kind)
  else:
    for name in (path, *[target + e for e in (kind.sidecars if kind else ())]):
      if os.path.exists(name) and not os.path.isfile(name):
        raise errors.InputError(f'{name} is not a regular file. Name a file.')
      if os.path.exists(name) and not overwrite:
        raise _exists(name)
  if not os.path.isdir(folder):
    raise errors.InputError(
      f"{path} can't be written: there is no folder {folder}. Create it first."
    )
  if not os.access(folder, os.W_OK | os.X_OK):
    raise errors.InputError(
      f"{path} can't be written: its folder is read-only. Choose another."
    )


def _check_folder(path: str, overwrite: bool, kind: base.Format) -> None:
  target = os.path.realpath(path)
  if not os.path.exists(target):
    return
  if not os.path.isdir(target):
    raise errors.InputError(
      f'{path} is a file, but {kind.name} is written as a folder. Choose '
      'another name.'
    )
  if not os.listdir(target):
    return
  held = (os.path.relpath(name, target) for name in _files(target))
  foreign = (
    name
    for name in held
    if not any(fnmatch.fnmatch(name, pattern) for pattern in kind.folder)
  )
  other = next(foreign, None)
  with contextlib.ExitStack() as stack:
    if other or not kind.detect(base.Input(target, stack)):
      raise errors.InputError(
        f'{path} is a folder that holds {other or "something"} besides '
        f'{kind.description}, so it is never replaced. Name a new folder.'
      )
  if not kind.is_ours(target):
    raise errors.InputError(
      f'{path} is {kind.description} that relabel did not write, so it is '
      'never replaced: its metadata would be lost. Name a new folder.'
    )
  if not overwrite:
    raise _exists(path)


@contextlib.contextmanager
def replacing(
  path: str, overwrite: bool, kind: base.Format | None = None
) -> Iterator[str]:
  """Yields a name beside `path` to write to, and moves it on success."""
  target = os.path.realpath(path)
  folder, name = os.path.split(target)
  draft = scratch = os.path.join(
    folder, f'.relabel-{secrets.token_hex(8)}.partial'
  )
  endings = (*(kind.sidecars if kind else ()), '')
  try:
    if kind and (kind.folder or kind.sidecars):
      draft = os.path.join(scratch, 'new', name)
      os.makedirs(os.path.dirname(draft))
    yield draft
    for ending in endings:
      for written in _files(draft + ending):
        with open(written, 'r+b') as file:
          os.fsync(file.fileno())
    check(path, overwrite, kind)  # Something may have appeared meanwhile.
    leaving = [e for e in endings[::-1] if os.path.exists(target + e)]
    for ending in leaving:
      shutil.copymode(target + ending, draft + ending)
    if draft == scratch:
      os.replace(draft, target)
    else:
      # The old data leaves first and the new comes last, so that data is never
      # seen beside the wrong sidecar.
      old = os.path.join(scratch, 'old')
      _move_all(
        [(target + e, old + e) for e in leaving]
        + [(draft + e, target + e) for e in endings]
      )
  finally:
    shutil.rmtree(scratch, ignore_errors=True)
    if os.path.isfile(scratch):
      os.remove(scratch)


def _move_all(moves: list[tuple[str, str]]) -> None:
  """Renames in order, and undoes it all after an error or an interrupt."""

  def undo(source: str, target: str) -> None:
    if not os.path.exists(source):
      os.rename(target, source)

  with contextlib.ExitStack() as stack:
    for source, target in moves:
      stack.callback(undo, source, target)
      os.rename(source, target)
    stack.pop_all()


def _files(path: str) -> Iterator[str]:
  """Yields a file, or all the files under a folder."""
  if not os.path.isdir(path):
    yield path
  for folder, _, names in os.walk(path):
    yield from (os.path.join(folder, name) for name in names)


def _exists(path: str) -> errors.InputError:
  return errors.InputError(
    f'{path} exists. Pass \0[overwrite=True] to replace it, or choose another '
    'name.'
  )
