r"""The error and the warning that relabel gives about its input.

A message marks each argument that it names, so that a binary can show its flag:

  mark                   in Python        in a binary that has the flag
  \0[goal_size]          goal_size        --goal_size
  \0[overwrite=True]     overwrite=True   --overwrite
  \0[dims|--goal_dims]   dims             --goal_dims

No path or command line can hold a NUL, so a user's text is not taken for a
mark. To put one message into another, use `error.marked`, not `str(error)`.
"""

import numbers
import re
import warnings
from collections.abc import Container
from typing import Any

_MARK = re.compile(r'\0\[([^\0|\]]*)(?:\|([^\0\]]*))?\]')


def spell(marked: str, flags: Container[str] | None = None) -> str:
  """Words a message for Python, or else for a binary with these flags."""

  def word(mark: re.Match[str]) -> str:
    text, for_binaries = mark.groups()
    if flags is None:
      return text
    if for_binaries is not None:
      return for_binaries
    name, _, value = text.partition('=')
    if name not in flags:
      return text
    return '--' + {'True': name, 'False': f'no{name}'}.get(value, text)

  return _MARK.sub(word, marked)


class _Message(Exception):
  """Reads as plain text, and keeps its marks aside."""

  def __init__(self, *args: object) -> None:
    super().__init__(*(spell(x) if isinstance(x, str) else x for x in args))
    self._given = args

  @property
  def marked(self) -> str:
    """The message with its marks, for `spell` or for a longer message."""
    return str(self._given[0] if len(self._given) == 1 else self)


class InputError(_Message, ValueError):
  """Data or an argument can't be used. The message gives cause and remedy."""


class RelabelWarning(_Message, UserWarning):
  """The work went on, but its result may not be what was meant."""


def warn(message: str) -> None:
  warnings.warn(RelabelWarning(message), stacklevel=3)


def plain(text: object) -> str:
  """Spells out the characters that a terminal would obey, or can't show."""
  return ''.join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
  """Returns `value` as an int, having checked that it is at least `minimum`."""
  if (
    isinstance(value, bool)
    or not isinstance(value, (int, numbers.Integral))
    or int(value) < minimum
  ):
    raise InputError(
      f'\0[{name}] must be a whole number, {minimum} or more; got {value!r}.'
    )
  return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
  """Returns `value` as a float, having checked that it is in [low, high]."""
  if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
    raise InputError(
      f'\0[{name}] must be a number from {low:g} to {high:g}; got {value!r}.'
    )
  return float(value)


def instance(name: str, value: Any, *methods: str) -> None:
  """Checks that `value` is an object, not a class, with the given methods."""
  if isinstance(value, type):
    raise InputError(
      f'{name} is the class {value.__name__}. Pass an instance: '
      f'{value.__name__}(...).'
    )
  if not all(callable(getattr(value, method, None)) for method in methods):
    raise InputError(
      f'{value!r:.80} is no {name}, which needs the methods '
      f'{", ".join(methods)}. Are the arguments in the right order?'
    )


def check_fit(size: int, capacity: float, unit: str) -> None:
  """Warns of a single write that is larger than its buffer."""
  if size > capacity:
    warn(
      f'{size:,} {unit} were written into a buffer that holds {capacity:,}, so '
      'the first of them are gone. Use a larger buffer, or make fewer copies.'
    )
