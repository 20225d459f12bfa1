"""Flattens a nest and checks its types in one pass, for calls at each step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.episodes import nest

Matcher = Callable[[nest.Nest], tuple[np.ndarray, ...] | None]


def nothing(_: nest.Nest) -> None:
  """The `Matcher` that no nest matches."""


def matcher(model: nest.Nest, any_length: bool = False) -> Matcher:
  """Returns a function that flattens nests of arrays exactly like `model`.

  It returns None for a nest with other containers, keys, dtypes or shapes. It
  is written out without loops, as `dataclasses` writes its methods, and so is
  over twice as fast as `nest.flatten` followed by a comparison. Its text holds
  only names made here, and nothing from the model.

  Args:
    model: Dictionaries, lists and tuples of NumPy arrays. If it holds anything
      else, no nest matches.
    any_length: Whether the first axis may have another size.
  """
  lines: list[str] = []
  leaves: list[str] = []
  constants: dict[str, Any] = {}

  def constant(value: Any) -> str:
    name = f'c{len(constants)}'
    constants[name] = value
    return name

  def visit(part: nest.Nest, name: str) -> bool:
    children: dict[str, Any] = {}
    if type(part) is np.ndarray:
      dtype, shape = constant(part.dtype), constant(part.shape[any_length:])
      axes = '[1:]' * any_length
      differs = f'{name}.dtype != {dtype} or {name}.shape{axes} != {shape}'
      leaves.append(f'{name},')
    elif isinstance(part, dict):
      differs = f'{name}.keys() != {constant(set(part))}'
      children = {constant(key): part[key] for key in sorted(part)}
    elif isinstance(part, tuple | list):
      differs = f'len({name}) != {len(part)}'
      children = {str(i): child for i, child in enumerate(part)}
    else:
      return False
    kind = constant(type(part))
    lines.append(f'if type({name}) is not {kind} or {differs}: return None')
    for key, child in children.items():
      lines.append(f'{name}_{key} = {name}[{key}]')
      if not visit(child, f'{name}_{key}'):
        return False
    return True

  if not visit(model, 'x'):
    return nothing
  text = '\n  '.join(['def match(x):', *lines, f'return ({"".join(leaves)})'])
  exec(_compiled(text), constants)
  return constants.pop('match')


@functools.lru_cache
def _compiled(text: str) -> Any:
  return compile(text, '<matcher>', 'exec')
