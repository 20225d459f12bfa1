"""Output that appears whole, or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator

from relabel.episodes import errors


def check(path: str, overwrite: bool) -> None:
  """Raises unless a file may be written at `path`."""
  folder = os.path.dirname(os.path.realpath(path))
  if os.path.exists(path) and not os.path.isfile(path):
    raise errors.InputError(f'{path} is not a regular file. Name a file.')
  if os.path.exists(path) and not overwrite:
    raise _exists(path)
  if not os.path.isdir(folder):
    raise errors.InputError(
      f"{path} can't be written: there is no folder {folder}. Create it first."
    )
  if not os.access(folder, os.W_OK | os.X_OK):
    raise errors.InputError(
      f"{path} can't be written: its folder is read-only. Choose another."
    )


@contextlib.contextmanager
def replacing(path: str, overwrite: bool) -> Iterator[str]:
  """Yields a name beside `path` to write to, and renames it on success."""
  target = os.path.realpath(path)
  draft = os.path.join(
    os.path.dirname(target), f'.relabel-{secrets.token_hex(8)}.partial'
  )
  try:
    yield draft
    with open(draft, 'r+b') as file:
      os.fsync(file.fileno())
    if os.path.exists(target):
      if not overwrite:  # It appeared during the work.
        raise _exists(path)
      shutil.copymode(target, draft)
    os.replace(draft, target)
  finally:
    with contextlib.suppress(FileNotFoundError):
      os.remove(draft)


def _exists(path: str) -> errors.InputError:
  return errors.InputError(
    f'{path} exists. Pass overwrite=True to replace it, or choose another name.'
  )
