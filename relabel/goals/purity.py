"""Tells methods that may run ahead of time from those that may not.

A pure method's answer depends only on its arguments and on some settings of its
object, and needs no checks. The mark is on the function: a subclass keeps it
until it overrides that method. Any other code may change between two batches.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Method = TypeVar('_Method', bound=Callable[..., Any])
_SETTINGS: dict[Any, Callable[[Any], Any]] = {}


def pure(
  read: Callable[[Any], Any] = lambda _: (),
) -> Callable[[_Method], _Method]:
  """Marks a method. `read(self)` gives what `settings` returns."""

  def mark(method: _Method) -> _Method:
    _SETTINGS[method] = read
    return method

  return mark


def is_marked(method: Any) -> bool:
  return getattr(method, '__func__', None) in _SETTINGS


def settings(method: Any) -> tuple[Any, ...] | None:
  """Returns what a bound method depends on; None if that isn't known."""
  read = _SETTINGS.get(getattr(method, '__func__', None))
  return None if read is None else read(method.__self__)
