"""Sets an environment's goal, through the attributes that hold it."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relabel.setups import env_instances

# The number of a layer of wrappers, then names of attributes, keys or indices.
Path = tuple[Any, ...]
# For each attribute: which of its entries hold which entries of the goal.
Holders = dict[Path, list[tuple[slice, slice]]]

_DEPTH = 4
_MOST_ITEMS = 512
_MOST_ENTRIES = 1 << 18
_NOT_STATE = {'env', 'spec', 'metadata', '_cached_spec', '_saved_kwargs'}


def numbers(env: Any) -> dict[Path, np.ndarray]:
  """Returns flat copies of the numbers that an environment keeps."""
  found = {}
  level: list[tuple[Path, Any]] = [
    ((i,), layer) for i, layer in enumerate(env_instances.layers(env))
  ]
  seen = {id(layer) for _, layer in level}
  for _ in range(_DEPTH):
    level, parents = [], level
    for path, parent in parents:
      items = _items(parent)
      keys = items if isinstance(items, dict) else range(len(items))
      for key in keys if len(keys) <= _MOST_ITEMS else ():
        value = items[key]
        if key in _NOT_STATE:
          continue
        if _is_numeric(value):
          found[(*path, key)] = np.array(value, float).ravel()
        elif id(value) not in seen and _is_container(value):
          seen.add(id(value))
          level.append(((*path, key), value))
  return found


def holders(
  snapshots: Sequence[dict[Path, np.ndarray]],
  goals: np.ndarray,
  sizes: Sequence[int],
) -> Holders | None:
  """Returns the attributes that equal the goal in every snapshot, or None.

  Args:
    snapshots: What `numbers` returned in N episodes.
    goals: [N, goal size], the flattened goals of those episodes.
    sizes: The size of each part of a goal.
  """
  kept = {
    path: np.array([snapshot[path] for snapshot in snapshots])
    for path, first in snapshots[0].items()
    if all(len(x.get(path, ())) == len(first) for x in snapshots)
  }
  result: Holders = {}

  def search(first: int, stop: int, inside: bool) -> bool:
    wanted, size, found = goals[:, first:stop], stop - first, False
    for path, held in kept.items():
      if held.shape[1] == size or (inside and held.shape[1] > size):
        heads = held[:, : held.shape[1] - size + 1]
        for i in _close(heads, wanted[:, :1]).all(0).nonzero()[0]:
          if _close(held[:, i : i + size], wanted).all():
            pair = slice(i, i + size), slice(first, stop)
            result.setdefault(path, []).append(pair)
            found = True
    return found

  varies = np.ptp(goals, axis=0) > 0
  for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
    first = stop - size
    whole = search(first, stop, varies[first:stop].any())
    # Attributes such as `goal_x` may stand beside an array that is a cache.
    single = [
      size <= 16 and varies[i] and search(i, i + 1, False)
      for i in range(first, stop)
    ]
    if not (whole or all(single)):
      return None
  return result


@contextlib.contextmanager
def put(env: Any, where: Holders, goal: np.ndarray) -> Iterator[None]:
  """Sets a flattened goal, and puts the old values back afterwards.

  No array is written to, since other instances may share it.
  """
  chain = env_instances.layers(env)
  with contextlib.ExitStack() as undo:
    for (layer, *names, last), pairs in where.items():
      items = _items(chain[layer])
      try:
        for name in names:
          items = _items(items[name])
        old = items[last]
      except (LookupError, TypeError):  # A cache that only a step fills.
        continue
      if not _is_numeric(old):
        continue
      new = np.array(old, order='C')
      if (goal % 1).any() and new.dtype.kind != 'f':
        new = new.astype(float)
      for target, source in pairs:
        new.reshape(-1)[target] = goal[source]
      undo.callback(items.__setitem__, last, old)
      items[last] = _like(old, new)
    yield


def _like(old: Any, new: np.ndarray) -> Any:
  if isinstance(old, np.ndarray):
    return new
  if isinstance(old, list | tuple):
    return getattr(old, '_make', type(old))(new.tolist())
  return new[()] if isinstance(old, np.generic) else new.item()


def _close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
  return np.isclose(a, b, rtol=1e-6, atol=1e-9)


def _items(value: Any) -> Any:
  return value if isinstance(value, dict | list) else vars(value)


def _is_numeric(value: Any) -> bool:
  if isinstance(value, np.ndarray | np.generic):
    return value.dtype.kind in 'biuf' and 0 < value.size <= _MOST_ENTRIES
  if isinstance(value, list | tuple):
    return bool(value) and all(
      isinstance(x, int | float | np.number) for x in value
    )
  return isinstance(value, int | float)


def _is_container(value: Any) -> bool:
  if isinstance(value, dict | list):
    return True
  is_space = hasattr(type(value), 'sample') and hasattr(type(value), 'contains')
  code = callable(value) or isinstance(value, types.ModuleType)
  return (
    hasattr(type(value), '__weakref__')
    and not (is_space or code)
    and (isinstance(getattr(value, '__dict__', None), dict))
  )
