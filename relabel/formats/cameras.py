"""Columns of images that stay in their files until a frame is asked for.

A reader that is given a `Catalog` puts a column of frame numbers in place of
each camera, and builds its episodes as usual. A `Camera` then turns the numbers
of a batch into pixels. A number holds a reel in its high 32 bits and a row of
that reel in the low ones, so sorted numbers are in the order of the files. The
number 0, which pads the extras of a boundary frame, is an image of zeros.
"""

import concurrent.futures
import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from relabel.episodes import errors, nest
from relabel.formats import images, support

_ROW_BITS = 32
_MAX_THREADS = 8


class Reel(Protocol):
  """The images of one video or array.

  Attributes:
    path: The file. Reels with the same path can share what `opened` gives.
    name: What messages call it.
  """

  path: str
  name: str

  def opened(self) -> contextlib.AbstractContextManager[Any]:
    """Opens the file for the calling thread alone."""

  def read(self, file: Any, rows: list[int]) -> Iterator[np.ndarray]:
    """Yields the images of strictly rising rows."""


class Catalog:
  """The reels that readers have met, and the fields that stand for them.

  Attributes:
    keys: The parts of the observation that are wanted, or None for all.
    reels: The reels, in the order of their numbers, which start at 1.
    kinds: The shape and the dtype of a frame, by names like `observations/top`.
    stamps: The size and the time of change of each file, when it was listed.
  """

  def __init__(self, keys: Sequence[str] | None = None) -> None:
    self.keys = keys
    self.reels: list[Reel] = []
    self.kinds: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
    self.stamps: dict[str, tuple[int, int]] = {}
    self._numbers: dict[Reel, int] = {}

  def wants(self, field: str) -> bool:
    """Says whether a field, such as `observations/top`, is kept."""
    root, _, part = field.partition('/')
    if self.keys is None or root != 'observations':
      return True
    return any(f'{part}/'.startswith(f'{key}/') for key in self.keys)

  def add(
    self,
    field: str,
    reel: Reel,
    rows: np.ndarray,
    shape: tuple[int, ...],
    dtype: np.dtype,
  ) -> np.ndarray:
    """Returns the frame numbers of a reel's rows, which have that shape."""
    first = self.kinds.setdefault(field, (shape, dtype))
    if first != (shape, dtype):
      raise errors.InputError(
        f'{reel.name} has images of {nest.type_name(dtype, shape)}, but '
        f'earlier episodes have {nest.type_name(first[1], first[0])}. Save '
        'all images of a camera alike.'
      )
    if reel not in self._numbers:
      self.reels.append(reel)
      self._numbers[reel] = len(self.reels)
      if reel.path:
        self.stamps.setdefault(reel.path, _stamp(reel.path))
    return rows.astype(np.int64) + (self._numbers[reel] << _ROW_BITS)


class ArrayReel:
  """The rows of an array that is mapped or in memory."""

  path = ''

  def __init__(self, name: str, array: np.ndarray) -> None:
    self.name, self._array = name, array

  def opened(self) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()

  def read(self, file: Any, rows: list[int]) -> Iterator[np.ndarray]:
    return (self._array[row] for row in rows)


class Camera:
  """A column of images, which are read as it is indexed.

  Several threads may index it at once, and so may a forked process.

  Args:
    catalog: What the readers filled in.
    field: The column's name in the catalog.
    numbers: [frames], the frame numbers.
    size: The height and width to resize to, if any.
  """

  def __init__(
    self,
    catalog: Catalog,
    field: str,
    numbers: np.ndarray,
    size: tuple[int, int] | None = None,
  ) -> None:
    self._catalog, self._numbers = catalog, numbers
    self._stored, self.dtype = catalog.kinds[field]
    shape, self._resize = images.resizer(field, self._stored, self.dtype, size)
    self.shape = (len(numbers), *shape)
    self.ndim = len(self.shape)

  def __len__(self) -> int:
    return self.shape[0]

  def __getitem__(self, index: Any) -> np.ndarray:
    asked = np.asarray(self._numbers[index])
    flat = asked.ravel()
    result = np.empty((len(flat), *self.shape[1:]), self.dtype)
    result[flat == 0] = 0
    places: dict[int, list[int]] = {}
    for place, number in enumerate(flat.tolist()):
      places.setdefault(number, []).append(place)
    numbers = sorted(places.keys() - {0})
    count = max(min(_cores(), _MAX_THREADS, len(numbers)), 1)
    cuts = [len(numbers) * i // count for i in range(count + 1)]
    first, *others = [numbers[a:b] for a, b in itertools.pairwise(cuts)]
    # The threads end with the call, so that a forked process misses none.
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
      jobs = [pool.submit(self._fill, result, places, x) for x in others]
      self._fill(result, places, first)
      for job in jobs:
        job.result()
    return result.reshape(asked.shape + self.shape[1:])

  def _fill(
    self, result: np.ndarray, places: dict[int, list[int]], numbers: list[int]
  ) -> None:
    """Reads rising frame numbers, each into all of its places in the result."""
    path, file = None, None
    with contextlib.ExitStack() as stack:
      for which, group in itertools.groupby(numbers, lambda n: n >> _ROW_BITS):
        reel, start = self._catalog.reels[which - 1], which << _ROW_BITS
        rows = [number - start for number in group]
        try:
          if reel.path != path:
            stack.close()
            self._check_unchanged(path := reel.path)
            file = stack.enter_context(reel.opened())
          for row, image in zip(rows, reel.read(file, rows), strict=True):
            if (image.shape, image.dtype) != (self._stored, self.dtype):
              raise errors.InputError(
                f'The images of {reel.name} differ. Give all one size.'
              )
            result[places[start + row]] = self._resize(image)
        except support.DamageError as error:
          raise errors.InputError(
            f'{reel.path or reel.name}: {error} Copy or write it again.'
          ) from error

  def _check_unchanged(self, path: str) -> None:
    with contextlib.suppress(OSError):
      if not path or _stamp(path) == self._catalog.stamps[path]:
        return
    raise errors.InputError(
      f'{path} was changed or removed after it was opened for sampling, so '
      'its frames may no longer match the rows. Make a new sampler.'
    )


def _stamp(path: str) -> tuple[int, int]:
  status = os.stat(path)
  return status.st_size, status.st_mtime_ns


def _cores() -> int:
  if hasattr(os, 'sched_getaffinity'):  # Only Linux has it.
    return len(os.sched_getaffinity(0))
  return os.cpu_count() or 1
