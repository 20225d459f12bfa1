"""Describes a nest in JSON, and builds it again without importing any class."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from relabel.episodes import errors, nest

_MAPPINGS = {'dict': dict, 'OrderedDict': collections.OrderedDict}
_SEQUENCES = {'list': list, 'tuple': tuple}


def describe(names: nest.Nest) -> Any:
  """Returns the description of a nest whose leaves are strings."""
  kind = type(names).__name__
  if isinstance(names, str):
    return names
  if isinstance(names, tuple) and hasattr(names, '_fields'):
    pairs = zip(names._fields, names, strict=True)
    items = [[key, describe(item)] for key, item in pairs]
    return {'type': 'namedtuple', 'name': kind, 'items': items}
  if kind in _SEQUENCES:
    return {'type': kind, 'items': [describe(item) for item in names]}
  if kind in _MAPPINGS and all(isinstance(key, str | int) for key in names):
    items = [[key, describe(item)] for key, item in names.items()]
    return {'type': kind, 'items': items}
  raise errors.InputError(
    f"The {kind} that holds {', '.join(nest.flatten(names))} can't be saved. "
    'Use lists, tuples, named tuples, and dictionaries with text or integer '
    'keys.'
  )


def build(description: Any, leaf: Callable[[str], Any]) -> nest.Nest:
  """Returns the nest that was described, with `leaf(name)` for each name."""
  if isinstance(description, str):
    return leaf(description)
  kind, items = description['type'], description['items']
  if kind in _SEQUENCES:
    return _SEQUENCES[kind]([build(item, leaf) for item in items])
  values = {key: build(item, leaf) for key, item in items}
  if kind == 'namedtuple':
    return _named_tuple(description['name'], tuple(values))(*values.values())
  return _MAPPINGS[kind](values)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
  """`tf.nest` takes named tuples of equal name and fields for the same type."""
  return collections.namedtuple(name, fields, rename=True)
