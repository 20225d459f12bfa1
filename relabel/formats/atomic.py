"""Output that appears whole, or not at all."""

import contextlib
import fnmatch
import os
import secrets
import shutil
from collections.abc import Iterator

from relabel.episodes import errors
from relabel.formats import base, guards

_SCRATCH = '.relabel-{}.partial'


def check(
  path: str, overwrite: bool | None, kind: base.Format | None = None
) -> None:
  """Raises unless a file, or the output of `kind`, may be written at `path`.

  Args:
    path: The output.
    overwrite: True replaces any file, and False none. None replaces an empty
      file, or what relabel wrote in the format `kind`.
    kind: The format of the output, if it has one.
  """
  target = os.path.realpath(path)
  folder = os.path.dirname(target)
  if kind and kind.folder:
    _check_folder(path, overwrite, kind)
    folder = target if os.path.isdir(target) else folder
  else:
    for name in (path, *[target + e for e in (kind.sidecars if kind else ())]):
      if os.path.exists(name) and not os.path.isfile(name):
        raise errors.InputError(f'{name} is not a regular file. Name a file.')
      if not os.path.exists(name) or overwrite:
        continue
      if overwrite is not None:
        raise _exists(name)
      if os.path.getsize(name) and not (kind and kind.is_ours(target)):
        raise _foreign(name)
  if not os.path.isdir(folder):
    raise errors.InputError(
      f"{path} can't be written: there is no folder {folder}. Create it first."
    )
  if not os.access(folder, os.W_OK | os.X_OK):
    raise errors.InputError(
      f"{path} can't be written: its folder is read-only. Choose another."
    )


def entries(folder: str) -> list[str]:
  """Lists a folder, but for drafts and what a new file system comes with."""
  return [
    name
    for name in os.listdir(folder)
    if name != 'lost+found' and not fnmatch.fnmatch(name, _SCRATCH.format('*'))
  ]


def _check_folder(path: str, overwrite: bool | None, kind: base.Format) -> None:
  target = os.path.realpath(path)
  if not os.path.exists(target):
    return
  if not os.path.isdir(target):
    raise errors.InputError(
      f'{path} is a file, but {kind.name} is written as a folder. Choose '
      'another name.'
    )
  if not entries(target):
    return
  held = (
    os.path.relpath(name, target)
    for entry in entries(target)
    for name in _files(os.path.join(target, entry))
  )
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
  if not overwrite and not kind.is_ours(target):
    raise _foreign(path)
  if not overwrite and overwrite is not None:
    raise _exists(path)


@contextlib.contextmanager
def replacing(
  path: str, overwrite: bool | None, kind: base.Format | None = None
) -> Iterator[str]:
  """Yields a name to write to, and moves what was written on success.

  A folder that exists stays, and gets new contents: it may be a mount point, or
  someone's working directory.
  """
  target = os.path.realpath(path)
  folder, name = os.path.split(target)
  fills = bool(kind and kind.folder and os.path.isdir(target))
  draft = scratch = os.path.join(
    target if fills else folder, _SCRATCH.format(secrets.token_hex(8))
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
    if kind and fills:
      main = kind.folder[0].split('/')[0]
      _swap(draft, entries(draft), target, entries(target), main, scratch)
      return
    leaving = [e for e in endings if os.path.exists(target + e)]
    for ending in leaving:
      shutil.copymode(target + ending, draft + ending)
    if draft == scratch:
      os.replace(draft, target)
    else:
      old, new = ([name + e for e in some] for some in (leaving, endings))
      _swap(os.path.dirname(draft), new, folder, old, name, scratch)
  finally:
    with guards.signals_held():
      shutil.rmtree(scratch, ignore_errors=True)
      if os.path.isfile(scratch):
        os.remove(scratch)


@contextlib.contextmanager
def making(folder: str) -> Iterator[None]:
  """Creates a folder if need be, and takes it back if nothing is put there."""
  is_new = not os.path.isdir(folder)
  try:
    os.makedirs(folder, exist_ok=True)
    yield
  finally:
    if is_new and os.path.isdir(folder) and not os.listdir(folder):
      os.rmdir(folder)


def _swap(
  new: str,
  coming: list[str],
  folder: str,
  leaving: list[str],
  main: str,
  scratch: str,
) -> None:
  """Moves `leaving` from `folder` to `scratch/old`, and `coming` in from `new`.

  The entry `main`, by which readers know the output, leaves first and comes
  last, so that it is never seen beside the wrong files.
  """
  old = os.path.join(scratch, 'old')
  os.mkdir(old)
  out = sorted(leaving, key=lambda name: name != main)
  into = sorted(coming, key=lambda name: name == main)
  join = os.path.join
  _move_all(
    [(join(folder, name), join(old, name)) for name in out]
    + [(join(new, name), join(folder, name)) for name in into]
  )


def _move_all(moves: list[tuple[str, str]]) -> None:
  """Renames in order, and undoes it all after an error."""

  def undo(source: str, target: str) -> None:
    if not os.path.exists(source):
      os.rename(target, source)

  with guards.signals_held(), contextlib.ExitStack() as stack:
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


def _foreign(path: str) -> errors.InputError:
  return errors.InputError(
    f'{path} exists, and has no mark that relabel wrote it, so it may hold '
    'more than `load` reads. Choose another name, or pass '
    f'{errors.option("overwrite=True")} to replace it.'
  )


def _exists(path: str) -> errors.InputError:
  return errors.InputError(
    f'{path} exists. Pass {errors.option("overwrite=True")} to replace it, or '
    'choose another name.'
  )
