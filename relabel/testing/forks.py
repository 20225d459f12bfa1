"""Runs a function in a forked process."""

import os
from collections.abc import Callable


def in_child(fn: Callable[[], bytes]) -> bytes:
  """Returns what `fn` returns there."""
  source, sink = os.pipe()
  if not (child := os.fork()):
    try:
      os.write(sink, fn())
      os._exit(0)
    finally:
      os._exit(1)
  os.close(sink)
  with os.fdopen(source, 'rb') as pipe:
    result = pipe.read()
  assert os.waitpid(child, 0)[1] == 0, 'The child failed.'
  return result
