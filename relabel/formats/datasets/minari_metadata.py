"""Carries a Minari dataset's spaces and metadata from `load` to `save`.

They travel as JSON in a fact, so they follow the episodes through selections,
transforms and other formats. Nothing that they name is imported or run.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats.datasets import rlds_minari

FACT = 'minari_metadata'
_SPACES = {'observations': 'observation_space', 'actions': 'action_space'}
# Entries that describe the files, which every writer states afresh.
_LAYOUT = (
  *('data_format', 'jpeg_encoding', 'dataset_id', 'dataset_size'),
  *('minari_version', 'total_episodes', 'total_steps', rlds_minari.NOTE),
)
_OF_ENVIRONMENT = (
  *('env_spec', 'eval_env_spec'),
  *('ref_max_score', 'ref_min_score', 'num_episodes_average_score'),
)


def leaves(name: str, space: Any) -> Iterator[tuple[str, dict[str, Any]]]:
  """Yields the spaces in nested `Dict` and `Tuple` spaces, by stored names."""
  if space['type'] == 'Dict':
    for key, item in space['subspaces'].items():
      yield from leaves(f'{name}/{key}', item)
  elif space['type'] == 'Tuple':
    for i, item in enumerate(space['subspaces']):
      yield from leaves(f'{name}/_index_{i}', item)
  else:
    yield name, space


def shape_of(space: Mapping[str, Any]) -> tuple[int, ...]:
  shape = space.get('shape', np.shape(space.get('nvec', 0)))
  shape = np.ravel(space['n']) if space['type'] == 'MultiBinary' else shape
  return tuple(abs(int(n)) for n in shape)


def as_fact(metadata: Mapping[str, Any]) -> str | None:
  """Returns the fact, or None if relabel made up all that `metadata` says."""
  entries = {
    k: v for k, v in metadata.items() if k not in _LAYOUT and v is not None
  }
  note = metadata.get(rlds_minari.NOTE)
  is_made_up = isinstance(note, dict) and not note.get(FACT)
  if is_made_up and entries.keys() <= {*_SPACES.values()}:
    return None
  for key in _SPACES.values():
    if text := entries.pop(key, None):
      entries[key] = json.loads(text, object_hook=_short_bounds)
  return json.dumps(dict(sorted(entries.items())), default=_plain)


def _plain(value: Any) -> Any:
  """Converts what older datasets keep in HDF5 attributes."""
  if isinstance(value, bytes):
    return value.decode(errors='replace')
  return value.tolist() if hasattr(value, 'tolist') else None


def _short_bounds(space: dict[str, Any]) -> dict[str, Any]:
  """Writes a bound that is the same in every entry as one number."""
  for key in ('low', 'high') if space.get('type') == 'Box' else ():
    if len(values := np.unique(space.get(key, ()))) == 1:
      space[key] = values.item()
  return space


def _holds(space: Mapping[str, Any], rows: np.ndarray) -> bool:
  kind = space['type']
  if rows.shape[1:] != shape_of(space):
    return False
  if kind == 'Text' or rows.dtype.hasobject:
    return (kind == 'Text' and rows.dtype.hasobject) and all(
      space['min_length'] <= len(text) <= space['max_length']
      and set(text) <= set(space['charset'])
      for text in map(bytes.decode, set(rows))
    )
  if kind == 'Box':
    dtype = np.dtype(space['dtype'])
    if (dtype.kind == 'f') != (rows.dtype.kind == 'f'):
      return False
    low, high = (np.array(space[key], dtype) for key in ('low', 'high'))
    rows = rows.astype(dtype) if dtype.kind == 'f' else rows
  elif rows.dtype.kind == 'f':
    return False
  else:
    count = {'Discrete': 'n', 'MultiDiscrete': 'nvec', 'MultiBinary': ''}[kind]
    low = np.array(space.get('start', 0))
    high = low + space.get(count, 2) - 1
  return bool(((low <= rows) & (rows <= high)).all())


class Carried:
  """What stays true of the sources' metadata as episodes are written."""

  def __init__(self) -> None:
    self._seen: set[Any] = set()
    self._entries: dict[str, Any] = {}
    self._spaces: dict[str, dict[str, Any]] = {}
    self._disputed: set[str] = set()
    self._unfit: set[str] = set()

  def add_source(self, fact: Any) -> None:
    """Takes an episode's fact, and notes where it differs from the first."""
    if fact in self._seen:
      return
    try:
      entries = {k: v for k, v in json.loads(fact).items() if k not in _LAYOUT}
      spaces = {
        name: space
        for root, key in _SPACES.items()
        if key in entries
        for name, space in leaves(root, entries[key])
      }
    except rlds_minari.MALFORMED as error:
      raise _malformed() from error
    if not self._seen:
      self._entries, self._spaces = entries, spaces
    self._seen.add(fact)
    for first, new, differing in (
      (self._entries, entries, self._disputed),
      (self._spaces, spaces, self._unfit),
    ):
      differing.update(k for k in first | new if first.get(k) != new.get(k))

  def add_rows(self, name: str, rows: np.ndarray) -> None:
    """Gives up the space of the column `name` unless it holds `rows`."""
    try:
      if name in self._spaces and not _holds(self._spaces[name], rows):
        self._unfit.add(name)
    except rlds_minari.MALFORMED as error:
      raise _malformed() from error

  def metadata(self, widest: dict[str, Any], images: set[str]) -> Any:
    """Returns the entries to write, and warns of those that are left out.

    Args:
      widest: The widest spaces that hold the data, under `observations` and
        `actions`. They are narrowed in place.
      images: The columns whose space tells Minari how to decode them.
    """
    lost = self._disputed - {*_SPACES.values()}
    for root, key in _SPACES.items():
      written = dict(leaves(root, widest[root]))
      if key in self._entries:
        stated = dict(leaves(root, self._entries[key]))
        if _shapes(stated) != _shapes(written):
          lost.update(self._entries.keys() & {*_OF_ENVIRONMENT})
      for name in written.keys() & self._spaces.keys():
        if name in self._unfit:
          lost.add(f'space of {name}')
        elif name not in images:
          written[name].clear()
          written[name].update(_full_bounds(self._spaces[name]))
    if lost:
      errors.warn(
        f"Left out the Minari source's {', '.join(sorted(lost))}: not true of "
        'all the episodes that were written. Keep the original, which has them.'
      )
    return {
      **{k: v for k, v in self._entries.items() if k not in lost},
      **{key: json.dumps(widest[root]) for root, key in _SPACES.items()},
    }


def _shapes(spaces: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
  return {name: shape_of(space) for name, space in spaces.items()}


def _full_bounds(space: dict[str, Any]) -> dict[str, Any]:
  keys = ('low', 'high') if space['type'] == 'Box' else ()
  return space | {k: np.full(space['shape'], space[k]).tolist() for k in keys}


def _malformed() -> errors.InputError:
  return errors.InputError(
    f"The fact {FACT} doesn't hold the metadata of a Minari dataset. Remove it "
    'from the facts.'
  )
