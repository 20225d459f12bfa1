"""MATLAB files with `obs`, `acs`, and optionally `episode_sizes`, `latent`.

They store arrays column by column, so they are read and written whole.
"""

import collections
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, structure, versions
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.formats import base, columns, support
from relabel.formats.arrays import episodic, trajectories
from relabel.formats.containers import mat_elements

_VERSION = 1
_VARIABLES = {
  'observation': 'obs',
  'action': 'acs',
  'extras/latent': 'latent',
}
_ONE_A_ROW = ('step_type', 'next_step_type', 'reward', 'discount', 'facts')
_FLAGS = ('filler', 'headless', 'imagined', 'unscored')  # Loaded as uint8.
_MAX_VARIABLE_BYTES = 2**31 - 1  # MATLAB's, for files before version 7.3.
_TITLE = b'MATLAB 5.0 MAT-file, written by relabel'.ljust(116)


def _load(data: bytes) -> dict[str, np.ndarray]:
  """Returns the arrays by names like `obs/goal`, with structs taken apart."""
  if data.startswith(b'MATLAB 7.3'):
    raise errors.InputError(
      "It is a MAT-file of version 7.3. Save it with save(..., '-v7')."
    )
  scipy_io = support.require('scipy.io', 'mat')
  mat_elements.check(data)
  try:
    # MATLAB stores whole doubles as small integers. Asking for their class
    # would drop imaginary parts, so complex arrays come from a plain reading.
    with warnings.catch_warnings(record=True) as lossy:
      warnings.simplefilter('always')
      arrays = _flat(scipy_io.loadmat(io.BytesIO(data), mat_dtype=True))
    if lossy:
      plain = _flat(scipy_io.loadmat(io.BytesIO(data)))
      arrays.update({k: v for k, v in plain.items() if v.dtype.kind == 'c'})
  except MemoryError:
    raise
  except Exception as error:  # Damage can raise nearly anything.
    raise support.DamageError('a variable', str(error)[:120]) from error
  return arrays


def _flat(variables: dict[str, Any]) -> dict[str, np.ndarray]:
  result = {}
  pending = [item for item in variables.items() if item[0][:2] != '__']
  for name, value in pending:  # The list grows.
    if not isinstance(value, np.ndarray):  # A sparse matrix.
      result[name] = np.array(None)
    elif value.dtype.names and value.size == 1:
      pending += [(f'{name}/{k}', value.flat[0][k]) for k in value.dtype.names]
    else:
      result[name] = _from_cells(value) if value.dtype.hasobject else value
  return result


def _from_cells(cells: np.ndarray) -> np.ndarray:
  """Returns a cell array of text as strings, and any other as irregular."""
  if not all(
    isinstance(cell, np.ndarray) and cell.dtype.kind == 'U' and cell.size < 2
    for cell in cells.flat
  ):
    return np.array(None)
  items = [''.join(cell.ravel().tolist()) for cell in cells.flat]
  return np.array(items, object).reshape(cells.shape)


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  arrays = source.renamed(_load(source.read()))
  if 'structure' in arrays:
    episodes = _restore(arrays)
    if not options.boundary_terminates:
      return iter([base.Chunk(episodes, 1.0)])
    fields = nest.map(columns.Column.of, trajectories.as_fields(episodes))
    return trajectories.read_fields(fields, options)
  for name, array in arrays.items():
    # MATLAB keeps a flat list as a row. A fact has one row for one episode.
    if array.ndim == 2 and len(array) == 1 and not name.startswith('facts/'):
      array = array[0]
    native = array.dtype.newbyteorder('=')
    arrays[name] = array.astype(native, order='C', copy=False)
  if 'step_type' in arrays:
    return trajectories.read(_as_trajectory(arrays), options)
  table = {name: columns.Column.of(array) for name, array in arrays.items()}
  return episodic.read(table, options)


def _as_trajectory(arrays: dict[str, np.ndarray]) -> columns.Table:
  """Gives the variables of `_write` our names, with no `structure` to help."""
  arrays.pop('episode_sizes', None)  # The step types say the same.
  if 'facts/latent' in arrays:
    arrays.pop('latent', None)
  ours = {theirs: name for name, theirs in _VARIABLES.items()}
  table = {}
  for name, array in arrays.items():
    root, slash, rest = name.partition('/')
    if array.shape[1:] == (1,) and root in _ONE_A_ROW:
      array = array[:, 0]
    if root == 'facts' and rest in _FLAGS:
      array = array.astype(bool)
    name = ours.get(root, root) + slash + rest
    if name in table:
      raise errors.InputError(f'Two variables hold {name}. Remove one.')
    table[name] = columns.Column.of(array)
  return table


def _restore(arrays: dict[str, np.ndarray]) -> Episodes:
  """Gives what `_write` stored its nests, shapes and dtypes back."""

  def leaf(name: str) -> np.ndarray:
    kind, shape = stored['types'][name]
    array = arrays.pop(name)
    array = array.reshape(len(array), *shape)
    if kind.endswith('bytes'):
      items = [item.encode() for item in array.flat]
      array = np.array(items, object).reshape(array.shape)
    return array.astype(kind.split()[0], order='C')

  try:
    stored = json.loads(arrays.pop('structure').item())
    versions.check('structure', stored.get('version', 1), _VERSION)
    fields = {
      key: structure.build(stored['fields'][key], leaf)
      for key in (*Frames._fields, 'extras', 'facts')
    }
    arrays.pop('latent', None)  # A fact of that name, repeated for each frame.
    lengths = arrays.pop('episode_sizes').reshape(-1).astype(np.int64)
  except errors.InputError:
    raise
  except (AttributeError, KeyError, TypeError, ValueError) as error:
    raise errors.InputError(
      f"It is cut short, or structure doesn't match the variable {error}. If "
      'you edited the file, save it without structure.'
    ) from error
  if arrays:
    errors.warn(f'Left out {", ".join(arrays)}, which structure does not name.')
  extras, facts = fields.pop('extras'), fields.pop('facts')
  return Episodes(Frames(**fields), lengths, extras=extras, facts=facts)


def _encode(array: np.ndarray) -> tuple[np.ndarray, str] | None:
  """Returns what MATLAB can hold and its former type, or None."""
  if array.dtype.kind in 'biufc':
    held = array.astype(np.float32) if array.dtype == np.float16 else array
    return held, array.dtype.str
  if array.dtype.kind not in 'OSU':
    return None
  items = array.ravel().tolist()
  are_bytes = all(isinstance(item, bytes) for item in items)
  try:
    items = [item.decode() if are_bytes else item for item in items]
    if b'\0' in ''.join(items).encode():
      return None
  except (TypeError, UnicodeError):
    return None
  kind = array.dtype.str + (' bytes' if are_bytes else '')
  return np.array(items, object).reshape(array.shape), kind


def _place(name: str) -> str:
  """Returns where an array goes, in names that MATLAB allows."""
  for ours, theirs in _VARIABLES.items():
    if f'{name}/'.startswith(f'{ours}/'):
      name = theirs + name[len(ours) :]
  parts = [re.sub(r'\W', '_', p, flags=re.ASCII) for p in name.split('/')]
  return '/'.join((p if p[:1].isalpha() else f'x{p}')[:63] for p in parts)


def _gather(chunks: Iterable[Episodes]) -> Episodes:
  """Joins the chunks, and stops as soon as they are too large."""
  sizes: collections.Counter[str] = collections.Counter()
  parts = []
  for chunk in chunks:
    parts.append(chunk)
    for name, array in nest.named(trajectories.as_fields(chunk)).items():
      sizes[_place(name).split('/')[0]] += array.nbytes
    name, size = sizes.most_common(1)[0]
    if size > _MAX_VARIABLE_BYTES:
      raise errors.InputError(
        f"{name} is over 2 GB, which a .mat file can't hold. Write an .npz."
      )
  return Episodes.concatenate(parts)


def _write(chunks: Iterable[Episodes], path: str) -> None:
  scipy_io = support.require('scipy.io', 'mat')
  episodes = _gather(chunks)
  fields = trajectories.as_fields(episodes)
  arrays, types, lost = {}, {}, []
  places: list[Any] = []
  for name, array in nest.named(fields).items():
    place, encoded = _place(name), _encode(array)
    if encoded is None or place in arrays:
      lost.append(name)
      places.append(())
      continue
    arrays[place], kind = encoded
    types[place] = kind, array.shape[1:]
    places.append(place)
  support.left_out('A .mat file', lost)
  if 'facts/latent' in arrays and 'latent' not in columns.roots(arrays):
    arrays['latent'] = arrays['facts/latent'].repeat(episodes.lengths, axis=0)
  names = nest.pack(fields, places)
  for key in ('extras', 'facts'):
    names[key] = {
      k: v for k, v in names[key].items() if f'{key}/{k}' not in lost
    }
  layout = {key: structure.describe(value) for key, value in names.items()}
  stored = {'version': _VERSION, 'fields': layout, 'types': types}
  variables = {  # With `structure` first, a file that is cut short shows.
    'structure': json.dumps(stored, sort_keys=True),
    **columns.nested(
      {k: v[:, None] if v.ndim == 1 else v for k, v in arrays.items()}
    ),
    'episode_sizes': episodes.lengths[None],
  }
  with open(path, 'xb') as file:
    # Compression brings a checksum.
    scipy_io.savemat(
      file, variables, long_field_names=True, do_compression=True
    )
    file.seek(0)
    file.write(_TITLE)  # In place of the date, so that the bytes repeat.


def _is_ours(path: str) -> bool:
  with open(path, 'rb') as file:
    return file.read(len(_TITLE)) == _TITLE


FORMAT = base.Format(
  'mat',
  'a .mat file',
  lambda source: source.head.startswith(b'MATLAB '),
  _read,
  '.mat',
  _write,
  is_ours=_is_ours,
  names=(*episodic.NAMES, *Frames._fields, 'facts'),
  finds_ends=True,
)
