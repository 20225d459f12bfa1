"""Gives forked processes draws of their own, unless a seed fixed them."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_unseeded: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = (
  weakref.WeakKeyDictionary()
)


def after_fork(owner: Any, renew: Callable[[Any], None]) -> None:
  """Calls `renew(owner)` in each forked child, for as long as `owner` lives.

  Args:
    owner: What was made without a seed.
    renew: Reseeds it and drops what it drew ahead. It holds no reference to
      `owner`, so pass `Class.method`, and it takes no lock.
  """
  _unseeded[owner] = renew


def reseed(rng: np.random.Generator) -> None:
  """Gives `rng` a fresh state, in place."""
  rng.bit_generator.state = type(rng.bit_generator)().state


def _renew_all() -> None:
  for owner, renew in list(_unseeded.items()):
    renew(owner)


if hasattr(os, 'register_at_fork'):
  os.register_at_fork(after_in_child=_renew_all)
