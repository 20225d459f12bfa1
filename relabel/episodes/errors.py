"""The error and the warning that relabel gives about its input."""

import contextlib
import numbers
import warnings
from collections.abc import Collection, Iterator
from typing import Any

# The flags of the binary that is running; None in a user's own program.
_flags: Collection[str] | None = None


class InputError(ValueError):
  """Data or an argument can't be used. The message gives cause and remedy."""


class RelabelWarning(UserWarning):
  """The work went on, but its result may not be what was meant."""


def option(in_python: str, in_binary: str | None = None) -> str:
  """Spells an argument as the reader of a message would type it.

  Call it while making the message, not at import. In a binary that has these
  flags, `goal_size` becomes `--goal_size`, and `terminate=False` becomes
  `--noterminate`.

  Args:
    in_python: The argument's name, or `name=value`.
    in_binary: What a binary says in its place, if that isn't the same name.
  """
  if _flags is None:
    return in_python
  if in_binary is not None:
    return in_binary
  name, _, value = in_python.partition('=')
  if name not in _flags:
    return in_python
  return '--' + {'True': name, 'False': f'no{name}'}.get(value, in_python)


@contextlib.contextmanager
def in_binary(flags: Collection[str] | None) -> Iterator[None]:
  """Makes `option` speak to the user of a binary that has these flags."""
  global _flags
  before, _flags = _flags, flags
  try:
    yield
  finally:
    _flags = before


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
      f'{option(name)} must be a whole number, {minimum} or more; got '
      f'{value!r}.'
    )
  return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
  """Returns `value` as a float, having checked that it is in [low, high]."""
  if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
    raise InputError(
      f'{option(name)} must be a number from {low:g} to {high:g}; got '
      f'{value!r}.'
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
