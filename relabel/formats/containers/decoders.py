"""Keeps a few video decoders open, since opening one costs several frames."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MAX_IDLE_BYTES = 128 << 20
MAX_IDLE = 16


class _Entry(NamedTuple):
  owner: object
  size: int
  decoder: Any
  stack: contextlib.ExitStack


class Pool:
  """Lends each decoder to one thread at a time, and closes the stalest."""

  def __init__(self) -> None:
    self._lock = threading.Lock()
    self._idle: list[_Entry] = []

  @contextlib.contextmanager
  def borrowed(
    self,
    owner: object,
    size: int,
    opened: Callable[[], contextlib.AbstractContextManager[Any]],
  ) -> Iterator[Any]:
    """Yields an idle decoder of `owner`, or else a new one.

    Args:
      owner: What stands for the video.
      size: About how many bytes the open decoder takes.
      opened: Opens a decoder. It must start no threads: a fork loses them.
    """
    with self._lock:
      found = [i for i, x in enumerate(self._idle) if x.owner is owner]
      entry = self._idle.pop(found[-1]) if found else None
    if entry is None:
      stack = contextlib.ExitStack()
      entry = _Entry(owner, size, stack.enter_context(opened()), stack)
    with contextlib.ExitStack() as closing:
      closing.callback(entry.stack.close)  # A failure may have left it unfit.
      yield entry.decoder
      closing.pop_all()
      with self._lock:
        self._idle.append(entry)
        while (
          len(self._idle) > MAX_IDLE
          or sum(x.size for x in self._idle) > MAX_IDLE_BYTES
        ):
          closing.callback(self._idle.pop(0).stack.close)

  def clear(self) -> None:
    """Closes the idle decoders. No other thread may be using the pool."""
    idle, self._idle, self._lock = self._idle, [], threading.Lock()
    for entry in idle:
      entry.stack.close()


POOL = Pool()
atexit.register(POOL.clear)
if hasattr(os, 'register_at_fork'):  # Windows has no fork.
  # A child shares the position in each open file with its parent.
  os.register_at_fork(after_in_child=POOL.clear)
