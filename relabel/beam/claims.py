"""Keeps two steps of one pipeline from using the same output or counters."""

import weakref
from typing import Any

from relabel.episodes import errors

_CLAIMS: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def claim(pipeline: Any, what: str) -> None:
  """Raises if a step of `pipeline` has already claimed what is described."""
  taken = _CLAIMS.setdefault(pipeline, set())
  if what in taken:
    raise errors.InputError(
      f'Two steps of this pipeline use {what}. Give each its own.'
    )
  taken.add(what)
