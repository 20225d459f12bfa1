"""Reads and writes the arrays of an `.npz` side by side, in bounded memory."""

import contextlib
import io
import lzma
import math
import os
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from relabel.episodes import errors
from relabel.formats import columns, support
from relabel.formats.containers import pickles

_BLOCK_BYTES = 1 << 20
# What zipfile, its decompressors and NumPy's header parser raise on damage.
_DAMAGE = (
  EOFError,
  OSError,
  RuntimeError,
  SyntaxError,
  TypeError,
  ValueError,
  lzma.LZMAError,
  tokenize.TokenError,
  zipfile.BadZipFile,
  zlib.error,
)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
  try:
    yield
  except errors.InputError:
    raise
  except _DAMAGE as error:
    raise errors.InputError(
      f'{what} is cut short or damaged, and its checksum shows no part to be '
      'sound. Copy or write the file again.'
    ) from error


def open_table(file: IO[bytes], stack: contextlib.ExitStack) -> columns.Table:
  """Returns the arrays of an `.npz`, which can be read until `stack` closes."""
  with _reading('The index at the end of the archive'):
    archive = stack.enter_context(zipfile.ZipFile(file))
  support.check_limit('arrays', len(archive.infolist()), support.MAX_COLUMNS)
  table = {}
  for info in archive.infolist():
    if info.comment or not info.filename.endswith('.npy'):
      # NumPy writes neither. A damaged comment size hides the arrays after it.
      raise errors.InputError(
        'Expected only NumPy arrays in the archive, but '
        f'{info.filename[:80]!r} is not one. Write the file again with '
        '`np.savez`.'
      )
    name = info.filename.removesuffix('.npy')
    with _reading(f'The array {name}'):
      member = stack.enter_context(archive.open(info))
    table.update(open_array(name, member, info.file_size))
  return table


def has_arrays(path: str, *names: str) -> bool:
  """Says whether a file is an `.npz` that has all those arrays."""
  try:
    with zipfile.ZipFile(path) as archive:
      return {f'{name}.npy' for name in names} <= set(archive.namelist())
  except _DAMAGE:
    return False


def open_array(name: str, file: IO[bytes], size: int) -> columns.Table:
  """Opens an `.npy` of `size` bytes. Pickled dictionaries give many columns."""
  what = f'The array {name}'
  with _reading(what):
    if npy.read_magic(file) == (1, 0):
      shape, fortran, dtype = npy.read_array_header_1_0(file)
    else:
      shape, fortran, dtype = npy.read_array_header_2_0(file)
    if dtype.hasobject or fortran:
      support.check_limit(f'bytes in {name}', size, support.MAX_WHOLE_BYTES)
    if dtype.hasobject:
      return columns.from_objects(name, pickles.loads(file.read()))
    if min(shape, default=0) < 0:
      raise ValueError('The shape is negative.')
    if math.prod(shape) * dtype.itemsize != size - file.tell():
      raise ValueError('The data does not fit the shape.')
    support.check_row(name, shape[2:], dtype.itemsize)

  def read(shape: tuple[int, ...]) -> np.ndarray:
    with _reading(what):
      array = np.empty(shape, dtype)
      raw = array.reshape(-1).view(np.uint8)
      for start in range(0, len(raw), _BLOCK_BYTES):
        block = raw[start : start + _BLOCK_BYTES]
        block.data[:] = file.read(len(block))
    return array

  if fortran:  # Its rows are not contiguous, so it can't be streamed.
    return {name: columns.Column.of(read(shape[::-1]).T)}
  return {
    name: columns.Column(
      shape, dtype, lambda start, stop: read((stop - start, *shape[1:]))
    )
  }


class Writer(contextlib.AbstractContextManager['Writer']):
  """Collects rows in nameless files, since a zip takes one array at a time."""

  def __init__(self, path: str) -> None:
    self._path = path
    self._spools: dict[str, _Spool] = {}

  def append(self, name: str, rows: np.ndarray) -> None:
    """Adds rows to an array. Only the width of text may vary between calls."""
    if name not in self._spools:
      self._spools[name] = _Spool(os.path.dirname(self._path), rows)
    self._spools[name].append(rows)

  def finish(self, scalars: Mapping[str, np.ndarray]) -> None:
    """Writes the file, whose bytes depend on the arrays alone."""
    with zipfile.ZipFile(self._path, 'x') as archive:
      for name, value in scalars.items():
        with _create(archive, name, value.shape, value.dtype) as member:
          member.write(value.tobytes())
      # When long text first comes depends on the chunks, so it goes last.
      late = sorted(name for name in self._spools if name.startswith('long/'))
      for name in [n for n in self._spools if n not in late] + late:
        spool = self._spools[name]
        with _create(archive, name, spool.shape, spool.dtype) as member:
          spool.drain(member)

  def __exit__(self, *unused_error: Any) -> None:
    for spool in self._spools.values():
      with contextlib.suppress(OSError):  # A full disk can't take the rest.
        spool.file.close()


class _Spool:
  """The rows of one array so far."""

  def __init__(self, folder: str, like: np.ndarray) -> None:
    self.file = tempfile.SpooledTemporaryFile(1 << 16, dir=folder)  # noqa: SIM115
    self.shape, self.dtype = (0, *like.shape[1:]), like.dtype
    self._runs: list[tuple[np.dtype, int]] = []  # Of elements.

  def append(self, rows: np.ndarray) -> None:
    if rows.dtype.itemsize > self.dtype.itemsize:
      self.dtype = rows.dtype
    self.shape = (self.shape[0] + len(rows), *self.shape[1:])
    count = rows.size
    if self._runs and self._runs[-1][0] == rows.dtype:
      count += self._runs.pop()[1]
    self._runs.append((rows.dtype, count))
    step = max(_BLOCK_BYTES // max(rows[:1].nbytes, 1), 1)
    for start in range(0, len(rows), step):
      self.file.write(rows[start : start + step].tobytes())

  def drain(self, member: IO[bytes]) -> None:
    self.file.seek(0)
    step = max(_BLOCK_BYTES // max(self.dtype.itemsize, 1), 1)
    for dtype, count in self._runs:
      for start in range(0, count, step):
        data = self.file.read(min(step, count - start) * dtype.itemsize)
        if dtype != self.dtype:
          data = np.frombuffer(data, dtype).astype(self.dtype).tobytes()
        member.write(data)
    self.file.close()


@contextlib.contextmanager
def _create(
  archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype
) -> Iterator[IO[bytes]]:
  info = zipfile.ZipInfo(f'{name}.npy')  # Dated 1980, whatever the clock says.
  info.create_system, info.external_attr = 3, 0o644 << 16
  header = io.BytesIO()
  descr = npy.dtype_to_descr(dtype)
  npy.write_array_header_1_0(
    header, {'descr': descr, 'fortran_order': False, 'shape': shape}
  )
  with archive.open(info, 'w', force_zip64=True) as member:
    member.write(header.getvalue())
    yield member
