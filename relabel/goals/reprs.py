"""Prints an object as the call that builds it."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np


class AsCode:
  """Gives a class a `repr` that can be pasted into a program.

  Each argument of `__init__` must be kept in an attribute of the same name.
  Arguments that have their default value are left out.
  """

  def __repr__(self) -> str:
    kind, arguments = type(self), []
    if not kind.__module__.startswith('relabel.'):  # A user's subclass.
      return object.__repr__(self)
    for name, about in inspect.signature(kind).parameters.items():
      value = code(getattr(self, name))
      if value != code(about.default):
        arguments.append(f'{name}={value}')
    return f'relabel.{kind.__name__}({", ".join(arguments)})'


def code(value: Any) -> str:
  """Returns the Python expression for an argument."""
  if isinstance(value, np.ndarray | np.generic):
    value = value.tolist()
  if isinstance(value, Mapping):
    items = [f'{code(key)}: {code(item)}' for key, item in value.items()]
    return f'{{{", ".join(items)}}}'
  if isinstance(value, list | tuple):
    return f'[{", ".join(map(code, value))}]'
  if isinstance(value, float) and not np.isfinite(value):
    return f"float('{value}')"
  return value.__name__ if inspect.isfunction(value) else repr(value)
