"""robomimic's HDF5 files: a group for each episode, as `data/demo_0`."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors
from relabel.formats import base, columns, support
from relabel.formats.containers import hdf5
from relabel.formats.datasets import rlds_minari
from relabel.formats.robots import demos, steps

_ROOTS = {
  'obs': 'observations',
  'next_obs': 'next_observations',
  'actions': 'actions',
  'rewards': 'rewards',
}


def data_of(source: base.Input) -> Any:
  """Returns the group `data` if it holds demonstrations, or else None."""
  if not source.head.startswith(hdf5.SIGNATURE):
    return None
  with hdf5.reading('its index'):
    data = hdf5.subgroup(hdf5.open_file(source), 'data')
    return data if data is not None and demos.numbered(data, 'demo') else None


def chosen(file: demos.File, options: base.Options) -> tuple[Any, list[str]]:
  """Returns the group `data`, and the names of the demonstrations to read."""
  with hdf5.reading('its index'):
    data = hdf5.subgroup(file.root, 'data')
    names = demos.numbered(data, 'demo')
    if others := sorted(map(str, set(data) - {*names, 'mask'})):
      errors.warn(
        f'Left out {", ".join(others[:20])} under data: episodes are named '
        'demo_0, demo_1 and so on.'
      )
    if options.split is not None:
      names = _in_split(file, data, names, options.split)
    if options.converting:
      first = hdf5.subgroup(data, names[0])
      about = dict.fromkeys([*data.attrs, *getattr(first, 'attrs', ())])
      rlds_minari.warn_of_metadata(about, ('total', 'num_samples', 'success'))
  return data, names


def _in_split(
  file: demos.File, data: Any, names: list[str], split: str
) -> list[str]:
  group = hdf5.subgroup(file.root, 'mask') or hdf5.subgroup(data, 'mask')
  masks = file.table('mask', group) if group else {}
  support.check_split(split, masks)
  listed = set(np.ravel(masks[split].read_all()).astype('S').astype(str))
  if not (names := [name for name in names if name in listed]):
    raise errors.InputError(
      f'It has none of the episodes of the split {split}. Choose another.'
    )
  if len(names) < len(listed):
    errors.warn(
      f'It has only {len(names):,} of the {len(listed):,} episodes of the '
      f'split {split}.'
    )
  return names


def stated(file: demos.File, group: Any, attribute: str, key: str) -> Any:
  """Returns the text under `key` in an attribute that holds JSON, or None."""
  if (text := file.value(group, attribute)) is None:
    return None
  try:
    value = json.loads(text).get(key)
  except (AttributeError, TypeError, ValueError):
    errors.warn(
      f'The attribute {attribute} of {group.name} should be a dictionary in '
      'JSON, but is not, so no instruction is read from it.'
    )
    return None
  if isinstance(value, list) and all(isinstance(x, str) for x in value):
    value = ''.join(value)
  return value.strip('"') if isinstance(value, str) else None


def describe(
  file: demos.File, name: str, table: columns.Table, task: str | None
) -> demos.Demo:
  """Maps the datasets of a demonstration to fields."""
  roots = dict(_ROOTS)
  if 'obs' not in columns.roots(table):  # A raw file has the simulator's state.
    roots['states'] = 'observations'
  return file.demo(name, table, roots, task=task, known=['dones'])


def _tables(
  file: demos.File, data: Any, names: Sequence[str]
) -> Iterator[columns.Table]:
  """Lists the demonstrations ahead of the reading, up to any damage."""
  index = hdf5.Index(file.source.path)
  with contextlib.suppress(support.DamageError):
    for name in names:
      with hdf5.reading(name):
        table = index.table(demos.group(data, name))
      if 'actions' in table and table['actions'].rows:
        yield table


def _last(column: columns.Column | None) -> np.ndarray | None:
  if column is None or not column.shape:
    return None
  column.position = max(column.rows - 1, 0)
  try:
    return column.read(1)
  except support.DamageError:  # The reading meets it.
    return None


def _ends_in_copy(table: columns.Table) -> bool:
  """Says whether the last `next_obs` only repeats the last `obs`."""
  keys = [key for key in table if key.split('/')[0] == 'next_obs']
  for key in keys:
    after, before = _last(table[key]), _last(table.get(key[len('next_') :]))
    if after is None or before is None or after.tobytes() != before.tobytes():
      return False
  return bool(keys)


def _success_reward(tables: Iterator[columns.Table]) -> float | None:
  """Returns the reward of a success, if `dones` is 1 at every end.

  So it is with `--done_mode` 1 or 2, where failures are marked too.

  Args:
    tables: All demonstrations of the file.

  Returns:
    None if `dones` marks only successes, and NaN if the rewards don't tell.
  """
  values: set[float] = set()
  for table in tables:
    if (done := _last(table.get('dones'))) is None or not done.all():
      return None
    if 'rewards' in table and len(values) <= 2:
      with contextlib.suppress(support.DamageError):
        paid = assembly.numbers('rewards', table['rewards'].read_all())
        values.update(np.unique(paid).tolist())
  if values and values <= {0, 1}:
    return 1
  return 0 if values and values <= {-1, 0} else np.nan


def _unmark_failure(demo: demos.Demo, success: float) -> None:
  """Clears `terminals` in the last row, unless that row is a success."""
  marks = demo.fields['terminals'].read_all().copy()
  if np.isnan(success):
    marks[-1] = marks[-2] if len(marks) > 1 else 0
  elif (rewards := demo.fields.get('rewards')) is not None:
    marks[-1] = np.all(_last(rewards) == success)
    rewards.position = 0
  demo.fields['terminals'] = columns.Column.of(marks)


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  file = demos.File(source)
  data, names = chosen(file, options)
  with hdf5.reading('its index'):
    every = demos.numbered(data, 'demo')
  # `convert_d4rl.py` ends every episode so. One such end may be a real move.
  is_copied = 'next_observations' not in source.mapping and all(
    map(_ends_in_copy, _tables(file, data, every))
  )
  success = None
  if source.mapping.get('terminals') == 'dones':
    success = _success_reward(_tables(file, data, every))
    if success is not None and np.isnan(success):
      errors.warn(
        'dones is 1 at the end of every episode, as robomimic may write it '
        'for failures too, and the rewards do not show which succeeded. Only '
        'episodes with dones in their last two rows are terminated.'
      )
  task = file.language(data)

  def one(name: str, group: Any) -> demos.Demo:
    own = stated(file, group, 'ep_meta', 'lang') or file.language(group)
    demo = describe(file, name, file.table(name, group), own or task)
    if is_copied:
      for field in [k for k in demo.fields if k.startswith('next_obs')]:
        del demo.fields[field]
    if success is not None:
      _unmark_failure(demo, success)
    return demo

  return demos.read_groups(file, data, names, one, options)


FORMAT = base.Format(
  'robomimic',
  'a robomimic HDF5 file',
  lambda source: data_of(source) is not None,
  _read,
  names=steps.NAMES,
  has_splits=True,
  lists_cameras=True,
)
