"""ManiSkill's HDF5 files: a group for each episode, as `traj_0`.

Its `RecordEpisode` stores T + 1 rows of `obs` and `env_states`, and T of the
rest. With `obs_mode='none'`, as in the published demonstrations, `obs` is an
empty group. A recording may go on after `terminated`, so only the last row
says how an episode ended.
"""

from collections.abc import Iterator
from typing import Any

from relabel.episodes import errors
from relabel.formats import base, columns
from relabel.formats.containers import hdf5
from relabel.formats.robots import demos, steps

_ROOTS = {
  'actions': 'actions',
  'rewards': 'rewards',
  'terminated': 'terminals',
  'truncated': 'timeouts',
}


def _detect(source: base.Input) -> bool:
  if not source.head.startswith(hdf5.SIGNATURE):
    return False
  with hdf5.reading('its index'):
    file = hdf5.open_file(source)
    return any(hdf5.subgroup(file, n) for n in demos.numbered(file, 'traj'))


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  file = demos.File(source)
  with hdf5.reading('its index'):
    names = demos.numbered(file.root, 'traj')
    others = sorted(map(str, set(file.root) - set(names)))
  if others:
    errors.warn(
      f'Left out {", ".join(others[:20])}: episodes are named traj_0, traj_1 '
      'and so on.'
    )

  def describe(name: str, group: Any) -> demos.Demo:
    table = {
      key: column
      for key, column in file.table(name, group).items()
      if key != 'obs' or 0 not in column.shape
    }
    seen = 'obs' if 'obs' in columns.roots(table) else 'env_states'
    roots = {**_ROOTS, seen: 'observations'}
    return file.demo(name, table, roots, task=file.language(group))

  return demos.read_groups(file, file.root, names, describe, options)


FORMAT = base.Format(
  'maniskill',
  'a ManiSkill HDF5 file',
  _detect,
  _read,
  names=steps.NAMES,
  lists_cameras=True,
)
