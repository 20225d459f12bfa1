"""Writes an HDF5 file so that a full disk or a signal is a plain exception."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

from relabel.formats import guards, support
from relabel.formats.containers import hdf5


class _Disk(io.FileIO):
  """A file whose writes never fail, since HDF5 crashes after one that does.

  Attributes:
    error: The first failure. What is written from then on is kept in memory,
      for HDF5 reads its own writes back.
  """

  def __init__(self, path: str) -> None:
    super().__init__(path, 'x+')
    self.error: OSError | None = None
    self._kept: list[tuple[int, bytes]] = []

  def write(self, data: Any) -> int:
    rest = whole = memoryview(data).cast('B')
    while rest and not self.error:
      try:
        rest = rest[super().write(rest) :]
      except OSError as error:
        self.error = OSError(*error.args)  # No traceback holds HDF5's memory.
    if rest:
      self._kept.append((self.tell(), bytes(rest)))
      self.seek(len(rest), os.SEEK_CUR)
    return len(whole)

  def readinto(self, buffer: Any) -> int:
    view, start = memoryview(buffer).cast('B'), self.tell()
    count = super().readinto(view) or 0
    view[count:] = bytes(len(view) - count)
    for at, data in self._kept:
      low, high = max(at, start), min(at + len(data), start + len(view))
      if low < high:
        view[low - start : high - start] = data[low - at : high - at]
    return len(view)

  def truncate(self, size: int | None = None) -> int:
    try:
      return super().truncate(size)
    except OSError as error:
      self.error = self.error or error
      return 0


@contextlib.contextmanager
def create(path: str) -> Iterator[tuple[Any, Callable[[], Any]]]:
  """Yields an `h5py.File`, and a context manager to put around each use."""
  h5py = support.require('h5py', 'minari')

  @contextlib.contextmanager
  def step() -> Iterator[None]:
    with guards.signals_held():
      yield
    if disk.error:
      raise disk.error

  with _Disk(path) as disk:
    file = None
    try:
      with step():
        # From this version of the file format on, its indexes have checksums.
        file = h5py.File(disk, 'w', libver='v110')
        hdf5.limit_cache(file)
      yield file, step
    finally:
      with guards.signals_held():
        if file is not None:
          file.close()
    if disk.error:
      raise disk.error
