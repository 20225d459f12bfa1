"""Gives forked processes draws of their own, unless a seed fixed them."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.transforms import runner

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


def generator(
  seed: int | None, owner: Any, restart: Callable[[Any], None] = lambda _: None
) -> np.random.Generator:
  """Returns a generator. If unseeded, a fork renews it and calls `restart`."""
  rng = np.random.default_rng(runner.resolve_seed(seed))

  def renew(owner: Any) -> None:
    rng.bit_generator.state = type(rng.bit_generator)().state
    restart(owner)

  if seed is None:
    after_fork(owner, renew)
  return rng


def _renew_all() -> None:
  for owner, renew in list(_unseeded.items()):
    renew(owner)


if hasattr(os, 'register_at_fork'):
  os.register_at_fork(after_in_child=_renew_all)
