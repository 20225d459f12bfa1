"""Nests of arrays, in the order of `tf.nest` but without TensorFlow."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tree

from relabel.episodes import errors

# An array, or dictionaries, lists and (named) tuples of nests.
Nest = Any

flatten = tree.flatten
pack = tree.unflatten_as


def map(fn: Callable[[Any], Any], nest: Nest) -> Nest:
  """Applies `fn` to each leaf. Quicker than `tree` on the usual small nests."""
  kind = type(nest)
  if kind is np.ndarray:
    return fn(nest)
  if kind is dict:
    return {key: map(fn, value) for key, value in nest.items()}
  if isinstance(nest, tuple):
    if kind is tuple:
      return tuple([map(fn, value) for value in nest])
    if hasattr(kind, '_fields'):
      return kind(*[map(fn, value) for value in nest])
  return tree.map_structure(fn, nest)


def named(nest: Nest) -> dict[str, Any]:
  """Returns the leaves in order, by names like `observation/achieved_goal`."""
  leaves: list[tuple[str, Any]] = []
  _collect(nest, '', leaves)
  result = {name[1:]: leaf for name, leaf in leaves}
  if len(result) != len(leaves):
    raise errors.InputError(
      f'Two fields have the same name among {list(result)}. Rename the key '
      "that contains '/'."
    )
  return result


def _collect(nest: Nest, name: str, leaves: list[tuple[str, Any]]) -> None:
  """Does `tree.flatten_with_path`, which is slow, for the usual containers."""
  kind = type(nest)
  if kind is np.ndarray:
    leaves.append((name, nest))
  elif kind is dict:
    for key in sorted(nest):
      _collect(nest[key], f'{name}/{key}', leaves)
  elif isinstance(nest, tuple):
    keys = getattr(nest, '_fields', range(len(nest)))
    for key, value in zip(keys, nest, strict=True):
      _collect(value, f'{name}/{key}', leaves)
  else:
    for path, leaf in tree.flatten_with_path(nest):
      leaves.append((name + ''.join(f'/{key}' for key in path), leaf))


def to_numpy(nest: Nest) -> Nest:
  """Turns tensors into arrays, and `tf.Module`'s wrappers into builtins."""
  if isinstance(nest, np.ndarray):
    return nest
  nest = getattr(nest, '__wrapped__', nest)
  if isinstance(nest, Mapping):
    items = {key: to_numpy(value) for key, value in nest.items()}
    return OrderedDict(items) if isinstance(nest, OrderedDict) else items
  if isinstance(nest, list):
    return [to_numpy(value) for value in nest]
  if isinstance(nest, tuple):
    values = [to_numpy(value) for value in nest]
    return type(nest)(*values) if hasattr(nest, '_fields') else tuple(values)
  if tree.is_nested(nest):
    return tree.map_structure(np.asarray, nest)
  return np.asarray(nest)


def take_rows(column: np.ndarray, index: np.ndarray) -> np.ndarray:
  """Returns `column[index]`, by the quickest way for the column's strides."""
  flags = getattr(column, 'flags', None)
  if flags is None:  # No array, but a column that is read as it is indexed.
    return column[index]
  if flags.c_contiguous and flags.aligned:
    return column.take(index, axis=0)
  if flags.c_contiguous and column.size:  # As in a mapped file.
    rows = column.reshape(len(column), -1).view(np.uint8).take(index, axis=0)
    return rows.view(column.dtype).reshape(index.shape + column.shape[1:])
  # `take` would first copy the whole column.
  if column.ndim == 1 or index.size < 64:
    return column[index]
  items, _ = _as_items(column, column)
  if items.ndim == column.ndim:
    return column[index]
  return items[index][..., None].view(column.dtype)


def take(nest: Nest, index: np.ndarray) -> Nest:
  """Returns new arrays with the given rows of each leaf."""
  return map(lambda column: take_rows(column, index), nest)


def row_types(nest: Nest, outer_rank: int = 1) -> dict[str, str]:
  """Describes each leaf's rows, as in `{'action': 'float32[3]'}`."""
  return {
    name: type_name(leaf.dtype, leaf.shape[outer_rank:])
    for name, leaf in named(nest).items()
  }


def type_name(dtype: np.dtype, shape: Sequence[int]) -> str:
  """Returns a name like `float32[3]`; text of any width has one name."""
  name = {'O': 'bytes', 'S': 'bytes', 'U': 'text'}.get(dtype.kind, dtype.name)
  return f'{name}{[int(size) for size in shape]}'


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
  """Says how two results of `row_types` differ; empty if they don't."""
  return '; '.join(
    f'{name} is {ours.get(name, "missing")} against '
    f'{theirs.get(name, "missing")}'
    for name in {**ours, **theirs}
    if ours.get(name) != theirs.get(name)
  )


def concatenate(nests: Sequence[Nest]) -> Nest:
  """Joins nests end to end. They must agree in names, dtypes and row shapes."""
  first = named(nests[0])
  kinds = [(leaf.dtype, leaf.shape[1:]) for leaf in first.values()]
  parts = [list(first.values())]
  for other in nests[1:]:
    leaves = named(other)
    same = list(leaves) == list(first) and kinds == [
      (leaf.dtype, leaf.shape[1:]) for leaf in leaves.values()
    ]
    if not same and (
      problem := differences(row_types(nests[0]), row_types(other))
    ):
      raise errors.InputError(
        f"Episodes with different fields can't be joined: {problem}. Convert "
        'them to the same fields and dtypes first.'
      )
    parts.append([leaves[name] for name in first])
  columns = zip(*parts, strict=True)
  return pack(nests[0], [np.concatenate(column) for column in columns])


def field(observation: Nest, key: str) -> np.ndarray:
  """Returns the array that `key`, or a path like `goals/desired`, names."""
  if isinstance(observation, dict):
    leaf = observation.get(key)
    if isinstance(leaf, np.ndarray):
      return leaf
  leaves = named(observation)
  if key not in leaves:
    raise errors.InputError(
      f'The observation has no array {key!r}: '
      + (
        'it is one flat array. Name columns, not keys (for goals, with '
        'ConcatLayout).'
        if isinstance(observation, np.ndarray)
        else f'it has {list(leaves)}. Give one of those keys.'
      )
    )
  return leaves[key]


def assign(target: np.ndarray, values: np.ndarray) -> None:
  """Does `target[...] = values`, several times faster for strided rows."""
  target, values = _as_items(target, values)
  target[...] = values


def put_rows(target: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
  """Does `target[index] = values`, several times faster for short rows."""
  target, values = _as_items(target, values)
  target[index] = values


def _as_items(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  """Views the last axis as one opaque item, to spare NumPy an inner loop."""
  if (
    b.ndim > 1
    and b.size > 256
    and a.shape[1:] == b.shape[1:]
    and a.dtype == b.dtype
    and not a.dtype.hasobject
    and a.strides[-1] == b.strides[-1] == a.itemsize
  ):
    item = np.dtype(f'V{a.itemsize * a.shape[-1]}')
    return a.view(item)[..., 0], b.view(item)[..., 0]
  return a, b


def contiguous(column: np.ndarray) -> np.ndarray:
  """Returns `column`, or a C-contiguous copy of it if it is strided."""
  if column.flags.c_contiguous:
    return column
  result = np.empty(column.shape, column.dtype)
  assign(result, column)
  return result


def rows(nest: Nest) -> Iterator[Nest]:
  """Yields the nest of each row in turn, for code that takes no batches."""
  for i in range(len(flatten(nest)[0])):
    yield map(operator.itemgetter(i), nest)


def packer(model: Nest) -> Callable[[Sequence[Any]], Nest]:
  """Returns `pack` for one structure, at a fraction of its cost a call.

  It is one Python expression, written for the structure as `namedtuple` writes
  a constructor. The keys and types reach it as values, never as text.
  """
  values: list[Any] = []

  def name(value: Any) -> str:
    values.append(value)
    return f'values[{len(values) - 1}]'

  def write(places: Nest) -> str:
    if type(places) is int:
      return f'leaves[{places}]'
    if type(places) is dict:
      items = [f'{name(key)}: {write(x)}' for key, x in places.items()]
      return f'{{{", ".join(items)}}}'
    if not isinstance(places, tuple):
      return f'map(leaves.__getitem__, {name(places)})'
    items = [f'{write(x)},' for x in places]
    if type(places) is tuple:
      return f'({"".join(items)})'
    return f'new({name(type(places))}, ({"".join(items)}))'

  text = write(pack(model, list(range(len(flatten(model))))))
  return _compiled(text)(values)


@functools.lru_cache(256)
def _compiled(expression: str) -> Callable[[list[Any]], Any]:
  names = {'map': map, 'new': tuple.__new__}
  return eval(f'lambda values: lambda leaves: {expression}', names)
