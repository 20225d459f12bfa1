"""The error and the warning that relabel gives about its input."""

import numbers
import warnings
from typing import Any


class InputError(ValueError):
  """Data or an argument can't be used. The message gives cause and remedy."""


class RelabelWarning(UserWarning):
  """The work went on, but its result may not be what was meant."""


def warn(message: str) -> None:
  warnings.warn(message, RelabelWarning, stacklevel=3)


def plain(text: object) -> str:
  """Spells out the characters that a terminal would obey, or can't show."""
  return ''.join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
  """Returns `value` as an int, having checked that it is at least `minimum`."""
  if (
    isinstance(value, bool)
    or not isinstance(value, numbers.Integral)
    or int(value) < minimum
  ):
    raise InputError(
      f'{name} must be a whole number, {minimum} or more; got {value!r}.'
    )
  return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
  """Returns `value` as a float, having checked that it is in [low, high]."""
  if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
    raise InputError(
      f'{name} must be a number from {low:g} to {high:g}; got {value!r}.'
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
