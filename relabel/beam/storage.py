"""Paths on any of Beam's file systems. Formats only ever see local ones."""

import contextlib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from apache_beam.io import filesystem
from apache_beam.io.filesystems import FileSystems

from relabel.episodes import errors
from relabel.formats import files, globs

_SIDECARS = {ending for known in files.FORMATS for ending in known.sidecars}
_GLOB = r'[*?[]'
# Otherwise Beam would guess from a name like `.gz`.
_AS_IT_IS = filesystem.CompressionTypes.UNCOMPRESSED


def is_local(path: str) -> bool:
  """Says whether a path has no scheme. Any scheme must be one of Beam's."""
  if FileSystems.get_scheme(path) is None:
    return True
  try:
    FileSystems.get_filesystem(path)
  except ValueError as error:
    raise errors.InputError(
      f'Beam has no file system for {path}. Install its extra, such as '
      'apache-beam[gcp] or apache-beam[aws].'
    ) from error
  return False


def absolute(path: str) -> str:
  """Returns a path that a worker finds, whatever its own folder."""
  return os.path.abspath(path) if is_local(path) else path


def expand(paths: Any) -> list[str]:
  """Does `files.expand`, in the same order, on any file system."""
  is_list = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
  result: list[str] = []
  for path in paths if is_list else [paths]:
    if not isinstance(path, str) or is_local(path):
      result += map(os.path.abspath, files.expand([path]))
      continue
    found = _match_deep(path) if '**' in path else set(_match(path))
    found -= {name + ending for name in found for ending in _SIDECARS}
    if not found and _under(path):
      found = {path.rstrip('/')}
    if not found:
      raise errors.InputError(f'{path} matches nothing. Check the path.')
    result += globs.in_order(found)
  return result or files.expand([])


def starting_with(prefix: str) -> list[str]:
  """Returns the files whose paths are `prefix` and the rest of a name."""
  if is_local(prefix):
    return glob.glob(glob.escape(prefix) + '*')
  return list(_match(prefix + '*'))


def _match(pattern: str) -> dict[str, int]:
  """Returns the size of each match. HDFS can't search a missing folder."""
  folder = re.split(_GLOB, pattern)[0].rpartition('/')[0] + '/'
  if _has_folders(folder) and not FileSystems.exists(folder):
    return {}
  found = FileSystems.match([pattern])[0].metadata_list
  return {file.path: file.size_in_bytes for file in found}


def _match_deep(pattern: str) -> set[str]:
  """Matches `**/` with any number of folders. Beam would need at least one."""
  folder = re.split(_GLOB, pattern)[0].rpartition('/')[0]
  regex = filesystem.FileSystem.translate_pattern(pattern)
  regex = re.sub(r'(?<=/)\.\*/', '(?:.*/)?', regex)
  return {path for path in _under(folder) or () if re.match(regex, path)}


def _has_folders(path: str) -> bool:
  system: Any = FileSystems.get_filesystem(path)  # Beam's annotation is wrong.
  return system.has_dirs()


def _under(folder: str) -> list[str] | None:
  """Returns a folder's files, at any depth. For a file it is None or empty."""
  if re.search(_GLOB, folder):
    return None
  try:
    found = _match(folder.rstrip('/') + '/**')
  except filesystem.BeamIOError:
    if _has_folders(folder):
      return None  # Beam shows a file on HDFS only by failing to list it.
    raise
  result: list[str] = []
  for path, size in found.items():
    # HDFS lists one level, in which a folder looks like an empty file.
    inside = _under(path) if not size and _has_folders(path) else None
    result += [path] if inside is None else inside
  return [path for path in result if not path.endswith('/')]


@contextlib.contextmanager
def fetched(path: str) -> Iterator[str]:
  """Yields a local name for a file with its sidecars, or for a folder."""
  if is_local(path):
    yield path
    return
  with tempfile.TemporaryDirectory(prefix='relabel-') as scratch:
    local = os.path.join(scratch, FileSystems.split(path)[1])
    names = [path + ending for ending in ('', *_SIDECARS)]
    for name in _under(path) or [n for n in names if FileSystems.exists(n)]:
      target = os.path.normpath(local + name[len(path) :])
      if not target.startswith(scratch + os.sep):
        raise errors.InputError(f'{name} lies outside {path}. Rename it.')
      copy(name, target)
    try:
      yield local
    except errors.InputError as error:
      raise errors.InputError(str(error).replace(local, path)) from error


def copy(source: str, target: str) -> None:
  """Copies a file from one file system to another."""
  with (
    FileSystems.open(source, compression_type=_AS_IT_IS) as reader,
    FileSystems.create(target, compression_type=_AS_IT_IS) as writer,
  ):
    while block := reader.read(8 << 20):
      writer.write(block)


def delete_folder(path: str) -> None:
  """Deletes a folder with all that is in it, if it is there."""
  if is_local(path):
    shutil.rmtree(path, ignore_errors=True)
  elif FileSystems.exists(path) or _under(path):
    FileSystems.delete([path + '/'])


def delete(paths: list[str]) -> None:
  """Deletes files. Beam would take a local name with brackets for a glob."""
  if is_local(paths[0]):
    for path in paths:
      os.remove(path)
  else:
    FileSystems.delete(paths)
