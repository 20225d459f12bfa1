"""What all formats share: damage, losses, optional libraries and limits."""

import contextlib
import errno
import importlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from relabel.episodes import errors

MAX_DEPTH = 32  # Levels of a nest.
MAX_COLUMNS = 10_000  # Arrays in a frame.
MAX_RECORD_BYTES = 2 << 30  # One frame or record; protocol buffers end there.
MAX_WHOLE_BYTES = 64 << 30  # What can't be read in chunks.


class DamageError(errors.InputError):
  """Damage, before which all that a reader has yielded is known to be right.

  A reader yields the whole episodes before the damage and then raises this.
  `files` handles `salvage`. If what was yielded may be wrong, as under a
  checksum that covers the whole file, raise a plain `InputError`.
  """

  def __init__(self, place: str, cause: str = '') -> None:
    """Takes, say, 'record 7 (byte 2,048)' and 'its checksum is wrong'."""
    super().__init__(place, cause)

  def __str__(self) -> str:
    place, cause = self.args
    return f'It is cut short or damaged at {place}{cause and ": "}{cause}.'


class NoStepsError(errors.InputError):
  """A file of one episode has no steps. Among other files, it is a fragment."""


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
  """Reports what a library, a codec or odd metadata raise as damage."""
  try:
    yield
  except (errors.InputError, MemoryError):
    raise
  except Exception as error:
    cause = str(error).rstrip('.')[:160]
    if isinstance(error, KeyError):
      cause = f'{cause} is missing'
    raise DamageError(place, cause) from error


def left_out(holder: str, names: Iterable[str], remedy: str = '') -> None:
  """Warns of what `holder`, say 'A .mat file', can't hold. Call it once."""
  if listed := ', '.join(dict.fromkeys(names)):
    remedy = remedy or "relabel's .npz keeps everything."
    errors.warn(f"{holder} can't hold {listed}: left out. {remedy}")


def require(module: str, extra: str) -> Any:
  """Imports an optional library, or says how to install it."""
  try:
    return importlib.import_module(module)
  except ImportError as error:
    raise errors.InputError(
      f'This needs {module}, which failed to import ({error}). In the folder '
      f'of relabel, run: pip install ".[{extra}]"'
    ) from error


@contextlib.contextmanager
def tensorflow_writing() -> Iterator[None]:
  """Turns TensorFlow's failures to write, as on a full disk, into `OSError`."""
  import tensorflow as tf

  try:
    yield
  except tf.errors.OpError as error:
    # Its file system says 'PATH; CAUSE', and each layer above adds to that.
    said = error.message
    for number in errno.errorcode:
      if re.search(rf'; {re.escape(os.strerror(number))}\b(?! [a-z])', said):
        raise OSError(number, os.strerror(number)) from error
    raise


def refuse_pointer(name: str, head: bytes) -> None:
  """Refuses what a clone without Git LFS has in place of a file."""
  if head.startswith(b'version https://git-lfs'):
    raise errors.InputError(
      f'{name} is only a pointer of Git LFS. Fetch the data with git lfs pull.'
    )


def check_split(split: object, known: Iterable[str]) -> None:
  """Refuses a split that is not among those of a source."""
  if split not in (known := list(known)):
    remedy = f'Choose from {", ".join(known[:30])}.'
    raise errors.InputError(
      f'It has no split {split!r}. '
      + (
        remedy
        if known
        else (f'It has none: leave {errors.option("split")} out.')
      )
    )


def check_limit(what: str, found: int, limit: int) -> None:
  """Refuses, say, 'bytes in record 7' past a limit. Call before allocating."""
  if found > limit:
    raise errors.InputError(
      f'There are {found:,} {what}, and the limit is {limit:,}. If the file is '
      'not damaged, split or simplify it.'
    )


def expansion_limit(file_bytes: int) -> int:
  """Returns how many bytes a file of that size may claim to hold."""
  return max(1 << 28, 2000 * file_bytes)  # Deflate reaches 1,032 to 1.


def check_names(names: Sequence[str]) -> None:
  """Checks the number and the depth of names like `observation/goal`."""
  check_limit('arrays', len(names), MAX_COLUMNS)
  depth = max((name.count('/') + 1 for name in names), default=0)
  check_limit('levels of nesting', depth, MAX_DEPTH)


def check_row(name: str, shape: Sequence[int], itemsize: int) -> None:
  """Checks the size of one frame's value of an array."""
  size = math.prod(int(n) for n in shape) * itemsize
  check_limit(f'bytes in a row of {name}', size, MAX_RECORD_BYTES)
