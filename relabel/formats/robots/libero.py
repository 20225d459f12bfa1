"""LIBERO's HDF5 files, which look like robomimic's but mean something else.

Its `create_dataset.py` takes each action and then stores the observation that
follows. Only `states` is from before the action.
"""

from collections.abc import Iterator
from typing import Any

from relabel.episodes import errors
from relabel.formats import base, conventions
from relabel.formats.containers import hdf5
from relabel.formats.robots import demos, robomimic

_AFTER_ACTION = conventions.Convention(
  leads_in=True, with_action=('states', 'dones')
)


def _detect(source: base.Input) -> bool:
  data = robomimic.data_of(source)
  with hdf5.reading('its index'):
    return data is not None and 'bddl_file_name' in data.attrs


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  file = demos.File(source)
  data, names = robomimic.chosen(file, options)
  task = robomimic.stated(file, data, 'problem_info', 'language_instruction')
  with hdf5.reading('its index'):
    groups = (set(demos.group(data, name)) for name in names)
    held: set[str] = next(filter(None, groups), set())
  # A raw recording has only `states`, and robomimic's tools write `next_obs`.
  seen = {
    theirs.split('/')[0]
    for ours, theirs in source.mapping.items()
    if ours.split('/')[0] == 'observations'
  } or {'obs'}
  after = set() if 'next_obs' in held else (seen & held) - {'states'}
  if after and 'states' in seen:
    raise errors.InputError(
      f'In a LIBERO file, states is from before each action and {min(after)} '
      "from after it, so they can't form one observation. With "
      f'{errors.option("columns=")}, map only one of them to observations.'
    )

  def describe(name: str, group: Any) -> demos.Demo:
    return robomimic.describe(file, name, file.table(name, group), task)

  convention = _AFTER_ACTION if after else conventions.LEAVES
  return demos.read_groups(file, data, names, describe, options, convention)


FORMAT = robomimic.FORMAT._replace(
  name='libero', description='a LIBERO HDF5 file', detect=_detect, read=_read
)
