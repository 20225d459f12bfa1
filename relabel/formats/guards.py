"""Shields other libraries from what they mishandle: signals and names."""

import contextlib
import glob
import os
import signal
import tempfile
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
  """Puts off the Python handlers of SIGINT and SIGTERM until the block ends.

  h5py runs Python code whenever it frees an object, and an exception that a
  handler raises there is lost.
  """
  with contextlib.ExitStack() as pending, contextlib.ExitStack() as handlers:
    if threading.current_thread() is threading.main_thread():
      for number in (signal.SIGINT, signal.SIGTERM):
        if callable(before := signal.getsignal(number)):
          handlers.callback(signal.signal, number, before)
          signal.signal(
            number, lambda n, _: pending.callback(signal.raise_signal, n)
          )
    yield


@contextlib.contextmanager
def no_pattern(prefix: str) -> Iterator[str]:
  """Yields a name for a folder, or for the files `prefix.*`, that is no glob.

  TensorFlow both globs and opens the path of a checkpoint, so no escaping
  serves. Given `run[1]`, it would look for, and delete, the files in `run1`.
  """
  prefix = os.path.abspath(prefix)
  if not (set('*?[\\') - {os.sep}) & set(prefix):
    yield prefix
    return
  with tempfile.TemporaryDirectory(prefix='relabel-') as folder:
    link = os.path.join(folder, 'link')
    for name in (prefix, *glob.glob(glob.escape(prefix) + '.*')):
      os.symlink(name, link + name.removeprefix(prefix))
    yield link
