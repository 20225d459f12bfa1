"""What RLDS and Minari share: both store episodes apart, as named arrays."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest, structure, versions
from relabel.episodes.episodes import Episodes
from relabel.formats import base, columns, support
from relabel.formats.arrays import trajectories
from relabel.formats.containers import texts

# The entry of `metadata.json` that describes nests and text.
NOTE = 'relabel'
_MAX_JSON_BYTES = 256 << 20
_MAX_TEXT_BYTES = 256 << 20
_ESSENTIAL = ('observation', 'action', 'reward', 'discount')
_FIELDS = (*_ESSENTIAL, 'policy_info', 'extras', 'facts')
_STANDARD_FACTS = episodes_lib.complete_facts({}, 0)

# What code meets in JSON of another shape than it expects.
MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


def read_json(folder: str, name: str) -> dict[str, Any]:
  path = os.path.join(folder, name)
  if not os.path.isfile(path):
    raise support.DamageError(name, 'the file is missing')
  size = os.path.getsize(path)
  support.check_limit(f'bytes in {name}', size, _MAX_JSON_BYTES)
  with open(path, 'rb') as file:
    try:
      content = json.load(file)
    except ValueError as error:
      raise support.DamageError(name, str(error)) from error
  if not isinstance(content, dict):
    raise support.DamageError(name, 'it holds no JSON object')
  return content


def has_note(folder: str, name: str) -> bool:
  """Says whether a JSON file has the entry that our writers add."""
  try:
    return NOTE in read_json(folder, name)
  except errors.InputError:
    return False


def write_json(folder: str, name: str, content: Any) -> None:
  with open(os.path.join(folder, name), 'w', encoding='utf-8') as file:
    json.dump(content, file)


class Schema:
  """The names under which a writer stores the arrays of episodes.

  Attributes:
    names: For each of our names, like `extras/infos/x`, the stored one.
    lost: Our names of the arrays whose dtype can't be stored.
  """

  def __init__(
    self,
    model: Episodes,
    place: Callable[[str, str], tuple[str, str]],
    reserved: Iterable[str],
  ) -> None:
    """Chooses the names.

    Args:
      model: A chunk.
      place: Given a field and the path of a leaf in it, like `/a/b`, returns
        the stored group, like `steps/`, and the name in that.
      reserved: Stored names that the format has a use for.
    """
    self.names: dict[str, str] = {}
    self.lost: list[str] = []
    self._text: dict[str, str] = {}
    self._taken = set(reserved)
    self._place = place
    fields = trajectories.as_fields(model)
    self._fields = {
      key: structure.describe(self._name(fields[key], key, key, ''))
      for key in _FIELDS
    }

  def _name(self, node: nest.Nest, field: str, ours: str, path: str) -> Any:
    """Returns `node` with stored names as leaves, and `()` for lost ones."""
    if isinstance(node, np.ndarray):
      return self._name_leaf(node, field, ours, path)
    if isinstance(node, Mapping):
      named = {
        key: self._name(item, field, f'{ours}/{key}', f'{path}/{key}')
        for key, item in node.items()
      }
      kept = {k: v for k, v in named.items() if f'{ours}/{k}' not in self.lost}
      return type(node)(kept)  # type: ignore[call-arg]
    keys = getattr(node, '_fields', None)
    items = []
    for i, item in enumerate(node):
      key, stored = (keys[i], keys[i]) if keys else (i, f'_index_{i}')
      items.append(self._name(item, field, f'{ours}/{key}', f'{path}/{stored}'))
    return type(node)(items) if keys is None else type(node)(*items)

  def _name_leaf(
    self, leaf: np.ndarray, field: str, ours: str, path: str
  ) -> Any:
    is_number = leaf.dtype.kind in 'biuf' and leaf.itemsize <= 8
    if not (is_number and leaf.dtype.isbuiltin != 2) and not is_text(leaf):
      if field in _ESSENTIAL:
        raise errors.InputError(
          f"{ours} is {leaf.dtype}, which this format can't hold. Convert it, "
          'as to float32, or save an .npz.'
        )
      self.lost.append(ours)
      return ()
    if {'', '.'} & set(path.split('/')[1:]):
      raise errors.InputError(f"{ours!r} has an empty key or '.'. Rename it.")
    group, name = self._place(field, path)
    while any(_overlap(group + name, other) for other in self._taken):
      name = f'{field}_{name}'
    self._taken.add(group + name)
    self.names[ours] = group + name
    return group + name

  def arrays(self, episode: Episodes) -> dict[str, np.ndarray]:
    """Returns one episode by stored names: facts [...], others [frames, ...].

    All text becomes objects of `bytes`.
    """
    ours = nest.named(trajectories.as_fields(episode))
    result = {}
    for name, stored in self.names.items():
      array = ours[name]
      if is_text(array):
        array = self._encode(name, stored, array)
      result[stored] = array[0, ...] if name.startswith('facts/') else array
    return result

  def _encode(self, name: str, stored: str, array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    is_str = bool(items) and isinstance(items[0], str)
    found = 'str' if is_str else 'bytes'
    kind = self._text.setdefault(
      stored, found if array.dtype.hasobject else array.dtype.kind
    )
    expected = str if kind in ('str', 'U') else bytes
    if not all(isinstance(item, expected) for item in items):
      raise errors.InputError(
        f"{name} holds Python objects that can't be saved. Convert it to an "
        'array of numbers, of bytes or of text.'
      )
    if len(set(items)) * 2 <= len(items):
      check_text(name, sum(map(len, items)))
    return as_text(array, 'bytes')

  def note(self, version: int) -> dict[str, Any]:
    """Returns what `restore` needs, once all episodes have passed `arrays`."""
    return {'version': version, 'fields': self._fields, 'text': self._text}


def _overlap(a: str, b: str) -> bool:
  return f'{a}/'.startswith(f'{b}/') or f'{b}/'.startswith(f'{a}/')


def is_text(array: np.ndarray) -> bool:
  return array.dtype.kind in 'OSU'


def as_text(array: np.ndarray, kind: str) -> np.ndarray:
  """Converts text to objects of `bytes` or `str`, or to NumPy's `S` or `U`."""

  def convert(item: Any) -> Any:
    if isinstance(item, str):
      item = item.encode(errors='surrogatepass')
    return item.decode(errors='surrogatepass') if kind in ('str', 'U') else item

  dtype = {'S': 'S', 'U': 'U', 'str': 'O', 'bytes': 'O'}[kind]
  return texts.convert(array, convert).astype(dtype, copy=False)


def check_text(name: str, size: int) -> None:
  """Refuses an episode's column of text that takes `size` bytes when stored."""
  if size > _MAX_TEXT_BYTES:
    raise errors.InputError(
      f'{name} would take {size:,} bytes in one episode, because this format '
      'stores text again in every step. Save an .npz, which stores it once.'
    )


def restore(
  note: Any, table: dict[str, np.ndarray], newest: int
) -> dict[str, nest.Nest]:
  """Moves the arrays that a `Schema` stored out of `table`, into our fields."""

  def take(name: str) -> np.ndarray:
    array = table.pop(name)
    return as_text(array, note['text'][name]) if name in note['text'] else array

  if isinstance(note, dict) and 'version' in note:
    versions.check(f'the entry {NOTE!r}', note['version'], newest)
  try:
    if 'version' not in note:
      raise KeyError('version')
    fields = {k: structure.build(note['fields'][k], take) for k in _FIELDS}
    fields['extras'] = {**fields['extras']}
    nest.flatten(fields)  # Raises on keys that can't be sorted.
    for array in (fields['discount'], *fields['facts'].values()):
      if not isinstance(array, np.ndarray):
        raise TypeError('a fact or the discount is no array')
  except MALFORMED as error:
    raise support.DamageError(
      'metadata.json', f"its entry {NOTE!r} doesn't fit the data ({error!r})"
    ) from error
  return fields


def nested(table: Mapping[str, Any]) -> dict[str, nest.Nest]:
  """Does `columns.nested`, with tuples for the keys `_index_0`, `_index_1`."""

  def convert(node: Any) -> Any:
    if not isinstance(node, dict):
      return node
    keys = [f'_index_{i}' for i in range(len(node))]
    if set(keys) == set(node):
      return tuple(convert(node[key]) for key in keys)
    return {key: convert(item) for key, item in node.items()}

  return {k: convert(v) for k, v in columns.nested(dict(table)).items()}


def as_facts(table: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
  """Renames the columns [1, ...] that can't be the standard fact they name."""
  result = {}
  for name, column in table.items():
    if name in _STANDARD_FACTS:
      kinds = 'b' if _STANDARD_FACTS[name].dtype == bool else 'iu'
      if column.ndim != 1 or column.dtype.kind not in kinds:
        while name in table:
          name = f'stored_{name}'
    result[name] = column
  return result


def warn_irregular(names: Iterable[str]) -> None:
  if listed := ', '.join(sorted(names)):
    errors.warn(
      f'Left out {listed}: a column needs numbers, text or images of one shape '
      'in every step, or in every episode.'
    )


def warn_of_metadata(entries: Mapping[str, Any], layout: Iterable[str]) -> None:
  """Names the entries that say more of a dataset than how it is laid out."""
  if listed := ', '.join(sorted(entries.keys() - {NOTE, *layout})):
    errors.warn(
      f"Left out the dataset's {listed}: only episodes are converted. Keep the "
      'original, which has them.'
    )


def gather(
  parts: Iterator[base.Chunk], chunk_bytes: int
) -> Iterator[base.Chunk]:
  """Joins small chunks. Before it passes damage on, it yields what it holds."""
  held: list[Episodes] = []
  size, done = 0, 0.0
  try:
    for episodes, done in parts:
      held.append(episodes)
      size += episodes.num_frames * episodes_lib.frame_bytes(episodes)
      if size >= chunk_bytes:
        yield base.Chunk(Episodes.concatenate(held), done)
        held, size = [], 0
  except support.DamageError:
    if held:
      yield base.Chunk(Episodes.concatenate(held), done)
    raise
  if held:
    yield base.Chunk(Episodes.concatenate(held), done)
