"""HDF5 files that hold one episode each, and so mark no ends.

ALOHA's `record_episodes.py` stores each action beside the observation that it
leaves, and no final observation. Its images may be JPEG files, padded with
zeros to the longest, whose lengths are in `compress_len`.
"""

import os
from collections.abc import Iterator

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, names, support
from relabel.formats.arrays import d4rl, episodic, rows
from relabel.formats.containers import hdf5, hdf5_images
from relabel.formats.robots import demos, steps

_ROOTS = {
  alias: name for name in names.FIELDS for alias in names.spellings(name)
}
_MARKS = {
  *names.spellings(*rows.FLAGS),
  *(
    alias
    for name, aliases in names.MARKS.items()
    for alias in (name, *aliases)
    if name != 'episode_step'
  ),
}


def _unmarked(source: base.Input) -> set[str]:
  """Returns the top names of an HDF5 file, or none if it marks ends."""
  if not source.head.startswith(hdf5.SIGNATURE):
    return set()
  with hdf5.reading('its index'):
    held = set(hdf5.open_file(source))
  held = held - set(source.mapping.values()) | columns.roots(source.mapping)
  return set() if held & _MARKS else held


def _detect(source: base.Input) -> bool:
  if 'observations' not in (held := _unmarked(source)):
    return False
  with hdf5.reading('its index'):
    seen = hdf5.subgroup(hdf5.open_file(source), 'observations')
    return seen is not None and ('action' in held or 'qpos' in list(seen))


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  if options.episode_rows or options.autoreset:  # It holds several episodes.
    return d4rl.FORMAT.read(source, options)
  file = demos.File(source)
  table = file.table('its index', file.root)
  table.pop('compress_len', None)
  limit = support.expansion_limit(os.path.getsize(source.path))
  for key, column in table.items():
    table[key] = hdf5_images.decoded(key, column, limit)
    if table[key] is not column:
      limit -= table[key].rows * table[key].row_bytes
  demo = file.demo('the file', table, _ROOTS, task=file.language(file.root))
  if not demo.rows:
    raise errors.InputError('It has no steps. Leave the file out.')
  if (success := file.success(file.root)) is not None:
    demo.facts['success'] = success
  return demos.chunks(iter([demo]), 1, options)


def _read_plain(
  source: base.Input, options: base.Options
) -> Iterator[base.Chunk]:
  """Reads `obs` and `acs` as from an `.npz`, with the file's attributes."""
  file = demos.File(source)
  success, task = file.success(file.root), file.language(file.root)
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
  file_per_episode=True,
)
PLAIN = episodic.FORMAT._replace(
  name='hdf5_episode',
  description='an HDF5 file with the obs and acs of one episode',
  detect=lambda source: 'obs' in _unmarked(source),
  read=_read_plain,
  file_per_episode=True,
)
