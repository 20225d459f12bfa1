"""Writes a Minari dataset that loses nothing, and has checksums throughout.

Minari's own writer stores images as JPEG, and takes other uint8 arrays for
images too. Its reader opens PNG as well. Values of variable length are avoided,
since HDF5 keeps no checksum of them.
"""

import collections
import io
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import support
from relabel.formats.containers import hdf5_output
from relabel.formats.datasets import minari_metadata, rlds_minari

DATA, METADATA = 'main_data.hdf5', 'metadata.json'
# What sets the name of an attribute apart from that of a dataset.
ATTRIBUTES = '@'
# In version 1 of our entry, row t of an info belonged to frame t.
VERSION = 2
# The group for a boundary frame's values, where they don't repeat the step's.
BOUNDARY = 'boundary/'
# Before the name of an info, this names the attribute with the reset's row.
RESET = f'{ATTRIBUTES}reset_'
_SPACES = ('observations', 'actions')
# Attributes that only repeat what the arrays say, and would go stale.
DERIVED = {
  'id',
  'total_steps',
  *(f'rewards_{name}' for name in ('max', 'mean', 'min', 'std', 'sum')),
}


def _place(field: str, path: str) -> tuple[str, str]:
  if field == 'facts':
    return ATTRIBUTES, path[1:]
  if field in ('observation', 'action', 'reward'):
    return '', f'{field}s{path}'
  if field == 'extras':
    return 'infos/', path[1:].removeprefix('infos/')
  return 'infos/', field + path


def _is_image(array: np.ndarray) -> bool:
  """Says whether Minari takes the rows for image files, given a uint8 Box."""
  return (
    array.dtype == np.uint8
    and array.ndim in (3, 4)
    and min(array.shape[1:3]) >= 32
  )


def _is_png(array: np.ndarray) -> bool:
  return _is_image(array) and array.shape[3:] in ((), (3,), (4,))


def _png(rows: np.ndarray) -> np.ndarray:
  """Returns [rows, bytes], the files padded with zeros."""
  library = support.require('PIL.Image', 'minari')
  files = []
  for row in rows:
    file = io.BytesIO()
    library.fromarray(row).save(file, format='PNG')
    files.append(file.getvalue())
  return np.array(files).view(np.uint8).reshape(len(rows), -1)


def _padded(name: str, text: np.ndarray) -> np.ndarray:
  if any(item.endswith(b'\0') for item in text.flat):
    raise errors.InputError(
      f"{name} holds a string that ends in a zero byte, which HDF5 can't "
      'hold. Convert it to uint8, or save as RLDS or .npz.'
    )
  if len(set(text.flat)) * 2 <= text.size:
    rlds_minari.check_text(
      name, text.size * max(map(len, text.flat), default=0)
    )
  return text.astype('S')


class _Writer:
  """Adds episodes to an open file, and describes them afterwards."""

  def __init__(self, file: Any, model: Episodes) -> None:
    if not isinstance(model.reward, np.ndarray) or model.reward.ndim != 1:
      raise errors.InputError(
        'Minari holds one reward for each step. Move the others to extras, or '
        'save as RLDS or .npz.'
      )
    self._file = file
    facts = dict(model.facts)
    self._has_source = facts.pop(minari_metadata.FACT, None) is not None
    self._carried = minari_metadata.Carried()
    model = model.replace(facts=facts)
    reserved = [ATTRIBUTES + name for name in DERIVED]
    seed = model.facts.get('seed')
    if seed is not None and (seed.ndim != 1 or seed.dtype.kind not in 'iu'):
      reserved.append(f'{ATTRIBUTES}seed')
    self._schema = rlds_minari.Schema(model, _place, reserved)
    ours = nest.named(model[:0].frames)
    self._leaves = {
      stored: ours[name]
      for name, stored in self._schema.names.items()
      if stored.split('/')[0] in _SPACES
    }
    self._strings: dict[str, set[str]] = collections.defaultdict(set)
    self._longest: collections.Counter[str] = collections.Counter()
    self._episodes = self._steps = 0
    self.lost = dict.fromkeys(self._schema.lost)

  def add(self, episode: Episodes) -> None:
    steps = episode.num_frames - 1
    # Only groups that track order take attributes of over 64 KiB.
    name = f'episode_{self._episodes}'
    group = self._file.create_group(name, track_order=True)
    group.attrs.update(id=self._episodes, total_steps=steps)
    arrays = self._schema.arrays(episode)
    if self._has_source:
      self._carried.add_source(episode.facts[minari_metadata.FACT].item(0))
    terminated = episode.discount[:-1] == 0
    arrays['terminations'] = terminated
    arrays['truncations'] = (np.arange(steps) == steps - 1) & ~terminated
    if episode.reward[-1] != 0:
      self.lost['the rewards of boundary frames'] = None
    if episode.discount[-1] != 1:
      self.lost['the discounts of boundary frames'] = None
    discount = self._schema.names['discount']
    arrays[discount] = arrays[discount][np.r_[:steps, steps - 1]]
    for name, array in _rows(arrays):
      column = name.removeprefix(BOUNDARY)
      root = column.split('/')[0]
      if array.dtype.hasobject and root in _SPACES:
        self._note_text(column, array)
      self._carried.add_rows(name, array)
      if array.dtype.hasobject:
        array = _padded(name, array)
      elif root in _SPACES and _is_png(array):
        array = _png(array)
      if name.startswith(ATTRIBUTES):
        group.attrs[name.removeprefix(ATTRIBUTES)] = array
      elif array.size:
        is_small = array.nbytes < 1 << 20
        chunks = array.shape if is_small else True
        group.create_dataset(name, data=array, chunks=chunks, fletcher32=True)
      else:
        group[name] = array
    for name in _SPACES:
      if name not in group:
        group.create_group(name)
    self._episodes += 1
    self._steps += steps

  def _note_text(self, name: str, array: np.ndarray) -> None:
    try:
      strings = [item.decode() for item in set(array)]
    except (AttributeError, TypeError, UnicodeDecodeError) as error:
      raise errors.InputError(
        f'{name} must hold one UTF-8 string a frame to be a Text space. Move '
        'it to extras, or save as RLDS or .npz.'
      ) from error
    self._strings[name].update(*strings)
    self._longest[name] = max(self._longest[name], *map(len, strings))

  def _space(self, node: Any) -> dict[str, Any]:
    """Returns the widest space for a nest of stored names."""
    if isinstance(node, dict):
      items = {key: self._space(item) for key, item in node.items()}
      return {'type': 'Dict', 'subspaces': items}
    if isinstance(node, tuple):
      return {'type': 'Tuple', 'subspaces': [self._space(x) for x in node]}
    leaf = self._leaves[node]
    if rlds_minari.is_text(leaf):
      return {
        'type': 'Text',
        'min_length': 0,
        'max_length': self._longest[node],
        'charset': ''.join(sorted(self._strings[node])),
      }
    low, high = (-np.inf, np.inf) if leaf.dtype.kind == 'f' else (0, 1)
    if leaf.dtype.kind in 'iu':
      low, high = np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max
    # Minari would look for image files, which can't have these channels.
    is_raw = _is_image(leaf) and not _is_png(leaf)
    return {
      'type': 'Box',
      'dtype': 'int16' if is_raw else leaf.dtype.name,
      'shape': leaf.shape[1:],
      'low': np.full(leaf.shape[1:], low).tolist(),
      'high': np.full(leaf.shape[1:], high).tolist(),
    }

  def metadata(self) -> dict[str, Any]:
    names = rlds_minari.nested({name: name for name in self._leaves})
    widest = {k: self._space(names.get(k, {})) for k in _SPACES}
    images = {name for name, leaf in self._leaves.items() if _is_image(leaf)}
    note = self._schema.note(VERSION)
    if self._has_source:
      note[minari_metadata.FACT] = True
    return {
      **self._carried.metadata(widest, images),
      'data_format': 'hdf5',
      'minari_version': '0.5.0',  # The version whose layout this is.
      'total_episodes': self._episodes,
      'total_steps': self._steps,
      rlds_minari.NOTE: note,
    }


def _repeats(array: np.ndarray) -> bool:
  """Says whether the last row equals the one before."""
  if array.dtype.hasobject:
    return np.array_equal(array[-1], array[-2])
  return array[-1].tobytes() == array[-2].tobytes()


def _rows(arrays: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
  """Lays frames out as Minari does: infos begin with a row for the reset."""
  for name, array in arrays.items():
    root = name.split('/')[0]
    if root in ('actions', 'infos') and not _repeats(array):
      yield BOUNDARY + name, array[-1:]
    if root in ('actions', 'rewards'):
      array = array[:-1]
    elif root == 'infos':
      array = np.roll(array, 1, axis=0)
      array[:1] = b'' if array.dtype.hasobject else 0
      if (reset := arrays.get(RESET + name)) is not None and (
        (reset.dtype, reset.shape) == (array.dtype, array.shape[1:])
      ):
        array[:1] = reset
    yield name, array


def write(chunks: Iterable[Episodes], path: str) -> None:
  """Creates the folder `path`, whose name gives the dataset's id."""
  folder = os.path.join(path, 'data')
  os.makedirs(folder)
  writer = None
  with hdf5_output.create(os.path.join(folder, DATA)) as (file, step):
    for chunk in chunks:
      writer = writer or _Writer(file, chunk)
      for episode in chunk:
        with step():
          writer.add(episode)
  assert writer
  name = re.sub(r'[^-\w]', '_', os.path.basename(path))
  metadata = {
    'dataset_id': name if re.fullmatch(r'.+-v\d+', name) else f'{name}-v0',
    'dataset_size': round(os.path.getsize(os.path.join(folder, DATA)) / 1e6, 1),
    **writer.metadata(),
  }
  rlds_minari.write_json(folder, METADATA, metadata)
  support.left_out('Minari', writer.lost)
