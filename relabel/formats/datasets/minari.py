"""Minari datasets in HDF5 storage, with a group for each episode.

Minari's own reader makes the environment that the metadata names if a space is
missing. This one needs only h5py, and never looks at the environment.
"""

import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors, nest, versions
from relabel.episodes.episodes import Episodes
from relabel.formats import base, guards, names, support
from relabel.formats.containers import hdf5
from relabel.formats.datasets import minari_metadata, minari_writer, rlds_minari
from relabel.formats.datasets.minari_writer import (
  ATTRIBUTES,
  BOUNDARY,
  DATA,
  METADATA,
  RESET,
  VERSION,
)

_REQUIRED = ('observations', 'actions', 'rewards', 'terminations')
_ENDS = ('terminations', 'truncations')
_HDF5_ERRORS = (OSError, RuntimeError, *rlds_minari.MALFORMED)

# The dtype of a column, and the shape of a row of it.
_Kind = tuple[np.dtype, tuple[int, ...]]


def _folder(source: base.Input) -> str | None:
  """Returns the dataset's `data` folder, if there is one."""
  if not source.is_folder:
    folder, name = os.path.split(os.path.abspath(source.path))
    is_main = name == DATA and source.head.startswith(hdf5.SIGNATURE)
    return folder if is_main else None
  for folder in (os.path.join(source.path, 'data'), source.path):
    if os.path.isfile(os.path.join(folder, DATA)):
      return folder
    try:
      if 'minari_version' in rlds_minari.read_json(folder, METADATA):
        return folder
    except errors.InputError:
      continue
  return None


def _spaces(metadata: Mapping[str, Any]) -> dict[str, _Kind]:
  """Returns the leaves of the stated spaces; text has the dtype `object`."""
  result: dict[str, _Kind] = {}
  try:
    for root in ('observation', 'action'):
      if not (text := metadata.get(f'{root}_space')):
        continue
      for name, space in minari_metadata.leaves(f'{root}s', json.loads(text)):
        dtype = 'O' if space['type'] == 'Text' else space.get('dtype', 'int8')
        if dtype not in np.sctypeDict and dtype != 'O':
          raise ValueError(f'unknown dtype {dtype}')
        result[name] = np.dtype(dtype), minari_metadata.shape_of(space)
  except rlds_minari.MALFORMED as error:
    raise support.DamageError(METADATA, f'a space: {error!r}') from error
  for name, (dtype, shape) in result.items():
    support.check_row(name, shape, dtype.itemsize)
  return result


def _child(group: Any, key: str) -> Any:
  """Opens a member, unless its data lies in another file."""
  h5py = support.require('h5py', 'minari')
  if not isinstance(
    group.get(key, getlink=True), h5py.ExternalLink | h5py.SoftLink
  ):
    item = group[key]
    if isinstance(item, h5py.Group) or not (item.is_virtual or item.external):
      return item
  raise errors.InputError(
    f'{group.name}/{key} in {DATA} is a link, which is never followed. Store '
    'the data in its place.'
  )


def _datasets(episode: Any) -> dict[str, Any]:
  """Returns an episode's datasets by names like `infos/success`."""
  result = {}
  pending, count = [('', episode)], 0
  while pending:
    prefix, group = pending.pop()
    support.check_names([prefix])
    for key in group:
      count += 1
      support.check_limit('arrays', count, support.MAX_COLUMNS)
      item = _child(group, key)
      if hasattr(item, 'keys'):
        pending.append((f'{prefix}{key}/', item))
      else:
        result[prefix + key] = item
  return result


def _picture(encoded: np.ndarray) -> np.ndarray:
  library = support.require('PIL.Image', 'minari')
  file = io.BytesIO(encoded.tobytes())
  try:
    with library.open(file, formats=('JPEG', 'PNG')) as image:
      return np.asarray(image, np.uint8)
  except (SyntaxError, library.DecompressionBombError) as error:
    raise ValueError(error) from error


def _is_encoded(dataset: Any) -> bool:
  """Says whether the rows are image files."""
  is_table = dataset.dtype == np.uint8 and dataset.ndim == 2
  is_list = (dataset.dtype.metadata or {}).get('vlen') == np.uint8
  if not (is_table or (is_list and dataset.ndim == 1)) or not dataset.size:
    return False
  return dataset[0].tobytes().startswith((b'\xff\xd8\xff\xe0', b'\x89PNG\r\n'))


def _value(value: Any) -> np.ndarray:
  """Returns an array with any text as objects."""
  array = np.asarray(value)
  return array.astype(object) if rlds_minari.is_text(array) else array


def _kind(array: Any) -> _Kind | None:
  """Describes a dataset or an array; None if it can't be a column."""
  dtype = array.dtype
  element = (dtype.metadata or {}).get('vlen')
  if dtype.kind == 'S' or element in (str, bytes):
    return np.dtype(object), array.shape[1:]
  return (dtype, array.shape[1:]) if dtype.kind in 'biuf' else None


class _Reader:
  """Reads the episodes of one file.

  Attributes:
    lost: The infos and attributes that can't be columns.
    early: How many episodes had a truncation before their last step.
  """

  def __init__(
    self, source: base.Input, file: Any, metadata: Mapping[str, Any]
  ) -> None:
    self._source, self._file = source, file
    self._limit = support.expansion_limit(os.path.getsize(file.filename))
    self._spaces = _spaces(metadata)
    with support.reading(METADATA):
      self._metadata = minari_metadata.as_fact(metadata)
    self._note: Any = metadata.get(rlds_minari.NOTE)
    is_dict = isinstance(self._note, dict)
    self._version = self._note.get('version') if is_dict else None
    if self._version is not None:
      versions.check(f'the entry {rlds_minari.NOTE!r}', self._version, VERSION)
    self._columns: dict[str, _Kind] | None = None
    self._no_reset: set[str] = set()  # What lacks that row in some episode.
    self.lost: set[str] = set()
    self.early = 0

  def _open(self, index: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns an episode's datasets, and its attributes as arrays [1, ...]."""
    group = _child(self._file, f'episode_{index}')
    datasets = _datasets(group)
    for name, dataset in datasets.items():
      shape = dataset.shape or ()
      support.check_row(name, shape[1:], dataset.dtype.itemsize)
      size = math.prod(shape) * dataset.dtype.itemsize
      support.check_limit(f'bytes in {name}', size, self._limit)
    attributes = {}
    for key in sorted(group.attrs.keys() - minari_writer.DERIVED):
      value = _value(group.attrs[key])[None]
      if key == 'seed' and value.dtype.kind == 'i' and not self._note:
        value = value.astype(np.uint64)  # Only large seeds are stored so.
      attributes[ATTRIBUTES + key] = value
    return datasets, attributes

  def survey(self, index: int) -> None:
    """Narrows the infos and attributes to those that every episode has."""
    datasets, attributes = self._open(index)
    steps = len(datasets['terminations'])
    kinds: dict[str, _Kind | None] = {}
    for name, dataset in datasets.items():
      if name.split('/')[0] in (*_REQUIRED, 'truncations'):
        continue
      if self._note and name.startswith(BOUNDARY):
        continue
      kinds[name] = None
      if dataset.shape and len(dataset) - steps in (0, 1):
        if len(dataset) == steps:
          self._no_reset.add(name)
        is_image = not self._note and _is_encoded(dataset)
        kinds[name] = _kind(_picture(dataset[0])[None] if is_image else dataset)
    for name, value in attributes.items():
      is_text = all(isinstance(item, str | bytes) for item in value.flat)
      kinds[name] = (value.dtype, value.shape[1:]) if is_text else _kind(value)
    before: Any = kinds if self._columns is None else self._columns
    self._columns = {}
    for name in {*kinds, *before}:
      a, b = kinds.get(name), before.get(name)
      if a and b and a[1] == b[1] and a[0].hasobject == b[0].hasobject:
        self._columns[name] = np.promote_types(a[0], b[0]), a[1]
      else:
        self.lost.add(name.removeprefix(ATTRIBUTES))

  def arrays(self, index: int) -> dict[str, np.ndarray]:
    """Returns the decoded arrays of a surveyed episode."""
    datasets, table = self._open(index)
    kept = self._columns or {}
    table = {k: v.astype(kept[k][0]) for k, v in table.items() if k in kept}
    for name in self._spaces.keys() - datasets.keys():
      raise ValueError(f'it has no {name}')
    for name, dataset in datasets.items():
      column = name.removeprefix(BOUNDARY) if self._note else name
      if column in self.lost and column not in self._spaces:
        continue
      kind = self._spaces.get(column) or kept.get(column)
      dtype, shape = kind or (None, None)
      if dataset.shape[1:] != shape and _is_encoded(dataset):
        array = np.stack([_picture(row) for row in dataset[()]])
        if shape and shape == (*array.shape[1:], 1):
          array = array[..., None]
      elif _kind(dataset):
        array = _value(dataset[()])
      else:
        raise ValueError(f'{name} holds neither numbers nor text')
      if column in kept:
        array = array.astype(dtype, copy=False)
      elif array.dtype.hasobject:
        array = rlds_minari.as_text(array, 'str')
      table[name] = array
    return table

  def blank(self) -> dict[str, np.ndarray]:
    """Returns the arrays of an episode with no steps."""
    self._note = None
    table = {'rewards': np.zeros(0), 'terminations': np.zeros(0, bool)}
    for name, (dtype, shape) in self._spaces.items():
      table[name] = np.zeros((0, *shape), dtype)
    return table

  def _align(self, table: dict[str, np.ndarray]) -> None:
    """Gives step t row t + 1 of each info, whose row 0 is the reset's."""
    if self._version == 1:
      return
    steps = len(table['terminations'])
    last = {
      name.removeprefix(BOUNDARY): table.pop(name)
      for name in list(table)
      if self._note and name.startswith(BOUNDARY)
    }
    stored = {name: name for name in table if not name.startswith(ATTRIBUTES)}
    for target, name in self._source.renamed(stored).items():
      rows, root = table[name], target.split('/')[0]
      if name.startswith('infos/') and len(rows) == steps + 1:
        if self._note:  # The reset's row is an attribute too, or a blank.
          last.setdefault(name, rows[-1:])
        elif root == 'observations':  # These begin at the reset as well.
          continue
        elif name in self._no_reset:
          self.lost.add(f'reset_{name}')
        else:
          table[RESET + name] = rows[:1]
        rows = rows[1:]
      if name in last and root not in _ENDS:
        rows = np.concatenate([rows, last[name]])
      table[name] = rows

  def episodes(
    self, table: dict[str, np.ndarray], options: base.Options, first_id: int
  ) -> Episodes:
    """Converts what `arrays` gave."""
    # Episodes that Minari has added since lack some of what the note lists.
    use_note = self._note and not options.columns and not self.lost
    self._align(table)
    fields = rlds_minari.restore(self._note, table, VERSION) if use_note else {}
    facts = {
      name.removeprefix(ATTRIBUTES): table.pop(name)
      for name in list(table)
      if name.startswith(ATTRIBUTES)
    }
    rest = rlds_minari.nested(self._source.renamed(table))
    terminated = assembly.numbers('terminations', rest.pop('terminations', 0))
    truncated = rest.pop('truncations', terminated * 0)
    if assembly.numbers('truncations', truncated)[:-1].any():
      self.early += 1
    if not use_note:
      fields = {
        'observation': rest.pop('observations', None),
        'action': rest.pop('actions', ()),
        'reward': rest.pop('rewards', None),
        'discount': terminated == 0,
      }
      if fields['observation'] is None:
        raise errors.InputError(
          'Its episodes have no observations. Map them with '
          f"{errors.option('columns=')}{{'observations': NAME}}."
        )
    facts = {**rlds_minari.as_facts(facts), **fields.pop('facts', {})}
    if self._metadata:
      facts[minari_metadata.FACT] = np.array([self._metadata], object)
    extras = {**names.as_extras(rest), **fields.pop('extras', {})}
    return assembly.from_steps(
      [len(terminated)], **fields, extras=extras, facts=facts, first_id=first_id
    )


def _damage(index: int, error: Exception) -> support.DamageError:
  return support.DamageError(f'episode_{index} of {DATA}', str(error)[:200])


def _each(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  """Yields a chunk for each episode."""
  folder = _folder(source)
  assert folder
  metadata = None
  if os.path.exists(os.path.join(folder, METADATA)):
    metadata = rlds_minari.read_json(folder, METADATA)
    if (storage := metadata.get('data_format', 'hdf5')) != 'hdf5':
      raise errors.InputError(
        f"It is in Minari's {storage!r:.40} storage, and only hdf5 is read. "
        'Write it again with minari.create_dataset_from_buffers(..., '
        "data_format='hdf5')."
      )
  h5py = support.require('h5py', 'minari')
  path = os.path.join(folder, DATA)
  if not os.path.isfile(path):
    raise support.DamageError(DATA, 'the file is missing')
  try:
    file = source.stack.enter_context(h5py.File(path, 'r', locking=False))
    hdf5.check_heaps(path)
    hdf5.limit_cache(file)
    # Before there was a metadata file, its entries were the root's attributes.
    metadata = dict(file.attrs) if metadata is None else metadata
    stored = len(file)
  except _HDF5_ERRORS as error:
    raise support.DamageError(DATA, str(error)[:200]) from error
  total = metadata.get('total_episodes')
  if not isinstance(total, int | np.integer) or total < 0:
    raise support.DamageError(METADATA, 'it gives no total_episodes')

  reader = _Reader(source, file, metadata)
  damage = None
  if stored > total:
    damage = support.DamageError(
      f'episode_{total} of {DATA}', f'{METADATA} lists {total:,} episodes'
    )
  for index in range(total):
    try:
      with guards.signals_held():
        reader.survey(index)
    except errors.InputError:
      raise
    except _HDF5_ERRORS as error:
      damage, total = _damage(index, error), index
      break
  count, first = 0, None
  for index in range(total):
    try:
      with guards.signals_held():
        episodes = reader.episodes(reader.arrays(index), options, count)
    except errors.InputError as error:
      if not index:
        raise
      raise _damage(index, error) from error
    except _HDF5_ERRORS as error:
      raise _damage(index, error) from error
    types = nest.row_types(episodes.frames)
    first = first or types
    if problem := nest.differences(types, first):
      raise _damage(index, ValueError(f'{problem} in episode_0'))
    count += len(episodes)
    yield base.Chunk(episodes, (index + 1) / int(total))
  rlds_minari.warn_irregular(reader.lost)
  if reader.early:
    errors.warn(
      f'{reader.early:,} episodes go on after a truncation. They are read as '
      'they are stored, without that mark.'
    )
  if damage:
    raise damage
  if not total:
    yield base.Chunk(reader.episodes(reader.blank(), options, 0)[:0], 1.0)


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  return rlds_minari.gather(_each(source, options), options.chunk_bytes)


FORMAT = base.Format(
  name='minari',
  description='a Minari folder',
  detect=lambda source: _folder(source) is not None,
  read=_read,
  write=minari_writer.write,
  folder=(f'data/{DATA}', f'data/{METADATA}'),
  is_ours=lambda path: rlds_minari.has_note(f'{path}/data', METADATA),
  names=(*_REQUIRED, 'truncations', 'infos'),
)
