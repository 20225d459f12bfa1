"""Finds the compiled kernels, if they can be had."""

import functools
import os
from typing import Any


@functools.cache
def kernels() -> Any:
  """Returns the module `kernel`, or None without a Numba that works here."""
  if os.environ.get('RELABEL_NO_NUMBA'):
    return None
  try:
    from relabel.sampling import kernel
  except ImportError:
    return None
  return kernel
