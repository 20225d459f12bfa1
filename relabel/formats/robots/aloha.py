"""HDF5 files that hold one episode each, and so mark no ends.

ALOHA's `record_episodes.py` stores each action beside the observation that it
leaves, and no final observation. Its images may be JPEG files, padded with
zeros to the longest, whose lengths are in `compress_len`.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, names, support
from relabel.formats.arrays import d4rl, episodic, rows
from relabel.formats.containers import hdf5, hdf5_images
from relabel.formats.robots import demos, steps

_ROOTS = {
  alias: name for name in names.FIELDS for alias in names.spellings(name)
}
_DONE = names.spellings('done')
_MARKS = {
  *names.spellings(*rows.FLAGS),
  *(
    alias
    for name, aliases in names.MARKS.items()
    for alias in (name, *aliases)
    if name != 'episode_step'
  ),
}


def _ends_once(source: base.Input, root: Any, mark: str) -> bool:
  """Says whether a mark is a `done` beside ALOHA's joints, and ends only it."""
  key = source.mapping.get(mark, mark)
  if key not in _DONE or mark not in names.spellings(*rows.FLAGS):
    return False
  seen = hdf5.subgroup(root, 'observations')
  if seen is None or 'qpos' not in list(seen) or not hdf5.holds(root, key):
    return False
  limit = support.expansion_limit(os.path.getsize(source.path))
  return not hdf5.read_whole(root, key, limit).ravel()[:-1].any()


def _unmarked(source: base.Input) -> set[str]:
  """Returns the top names of an HDF5 file, or none if it marks ends."""
  if not source.head.startswith(hdf5.SIGNATURE):
    return set()
  with hdf5.reading('its index'):
    root = hdf5.open_file(source)
    held = set(root) - set(source.mapping.values())
    held |= columns.roots(source.mapping)
    is_one = all(_ends_once(source, root, mark) for mark in held & _MARKS)
  return held if is_one else set()


def _detect(source: base.Input) -> bool:
  if 'observations' not in (held := _unmarked(source)):
    return False
  with hdf5.reading('its index'):
    seen = hdf5.subgroup(hdf5.open_file(source), 'observations')
    return seen is not None and ('action' in held or 'qpos' in list(seen))


def _success(file: demos.File, dataset: base.Dataset | None) -> bool | None:
  """Returns the flag `success`, or False if only other files have one."""
  if (flag := file.success(file.root)) is not None or dataset is None:
    return flag
  if dataset.has_success is None:
    dataset.has_success = any(map(_has_success, dataset.paths))
    if dataset.has_success:
      errors.warn(
        f'Some files, first {file.source.path}, lack the attribute success '
        'that the others have. Their fact success is False.'
      )
  return False if dataset.has_success else None


def _has_success(path: str) -> bool:
  # A file that can't be read is reported when its turn comes.
  with contextlib.suppress(errors.InputError), contextlib.ExitStack() as stack:
    file = demos.File(base.Input(path, stack))
    return file.success(file.root) is not None
  return False


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  if options.episode_rows or options.autoreset:  # It holds several episodes.
    return d4rl.FORMAT.read(source, options)
  file = demos.File(source, options.dataset)
  table = file.table('its index', file.root)
  table.pop('compress_len', None)
  limit = support.expansion_limit(os.path.getsize(source.path))
  for key, column in table.items():
    table[key] = hdf5_images.decoded(key, column, limit)
    if table[key] is not column:
      limit -= table[key].rows * table[key].row_bytes
  task = file.language(file.root)
  demo = file.demo('the file', table, _ROOTS, task=task, known=_DONE)
  if not demo.rows:
    raise support.NoStepsError('It has no steps. Leave the file out.')
  if (success := _success(file, options.dataset)) is not None:
    demo.facts['success'] = success
  return demos.chunks(file, iter([demo]), 1, options)


def _read_plain(
  source: base.Input, options: base.Options
) -> Iterator[base.Chunk]:
  """Reads `obs` and `acs` as from an `.npz`, with the file's attributes."""
  file = demos.File(source)
  success, task = _success(file, options.dataset), file.language(file.root)
  for chunk in episodic.FORMAT.read(source, options):
    episodes = chunk.episodes
    if success is not None:
      episodes.facts['success'] = np.full(len(episodes), success)
    if task is not None:
      text = np.array([task], object).repeat(episodes.lengths.sum())
      episodes.extras.setdefault('task', text)
    yield chunk


FORMAT = base.Format(
  'aloha',
  'an ALOHA HDF5 file',
  _detect,
  _read,
  names=steps.NAMES,
  finds_ends=True,
  lists_cameras=True,
  file_per_episode=True,
)
PLAIN = episodic.FORMAT._replace(
  name='hdf5_episode',
  description='an HDF5 file with the obs and acs of one episode',
  detect=lambda source: 'obs' in _unmarked(source),
  read=_read_plain,
  file_per_episode=True,
)
