"""Keeps samplers working in a forked process."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.transforms import runner

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_unseeded: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = (
  weakref.WeakKeyDictionary()
)
_held: list[Any] = []


def lock() -> Any:
  """Returns a reentrant lock that no other thread holds at a fork."""
  result = threading.RLock()
  _locks.add(result)
  return result


def after_fork(owner: Any, renew: Callable[[Any], None]) -> None:
  """Calls `renew(owner)` in each forked child, for as long as `owner` lives.

  Args:
    owner: What was made without a seed.
    renew: Reseeds it. It holds no reference to `owner`, so pass `Class.method`.
  """
  _unseeded[owner] = renew


def generator(seed: int | None, owner: Any) -> np.random.Generator:
  """Returns a generator. Unless seeded, each forked child reseeds its copy."""
  rng = np.random.default_rng(runner.resolve_seed(seed))

  def renew(_: Any) -> None:
    rng.bit_generator.state = type(rng.bit_generator)().state

  if seed is None:
    after_fork(owner, renew)
  return rng


def _acquire() -> None:
  # Waiting with a lock in hand could deadlock with a thread that takes two.
  while busy := [x for x in list(_locks) if not _take(x)]:
    _release()
    with busy[0]:
      pass


def _take(each: Any) -> bool:
  if taken := each.acquire(blocking=False):
    _held.append(each)
  return taken


def _release() -> None:
  while _held:
    _held.pop().release()


def _in_child() -> None:
  _release()
  for owner, renew in list(_unseeded.items()):
    renew(owner)


if hasattr(os, 'register_at_fork'):
  os.register_at_fork(
    before=_acquire, after_in_parent=_release, after_in_child=_in_child
  )
