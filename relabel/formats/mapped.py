"""Opens an `.npz` of ours in place, through a memory map."""

import dataclasses
import errno
import json
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest, structure
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.formats import alike, base, files
from relabel.formats.arrays import trajectories
from relabel.formats.containers import texts

# Loading more than this gets a warning.
_LARGE_BYTES = 1 << 30
_CONVERT = (
  'Only an .npz that relabel wrote is sampled in place. Convert the data once, '
  'with relabel-copy --input=... --output=data.npz, and sample that.'
)
_UNUSUAL = (
  AttributeError,
  IsADirectoryError,
  LookupError,
  TypeError,
  ValueError,
  struct.error,
  zipfile.BadZipFile,
)


class Text:
  """A column of padded strings, which are decoded as they are read."""

  def __init__(
    self, padded: np.ndarray, sizes: np.ndarray, kind: Any, long: Any = None
  ) -> None:
    if sizes.shape != padded.shape or padded.dtype.kind != 'S':
      raise ValueError("The sizes don't fit.")
    self._padded, self._sizes, self._kind = padded, sizes, kind
    self._long = None if long is None else texts.Long(sizes, long)
    self.shape, self.dtype = padded.shape, np.dtype(object)

  def __getitem__(self, key: Any) -> np.ndarray:
    result = trajectories.decode_text(
      self._padded[key], self._sizes[key], self._kind
    )
    if self._long:
      self._long.fill(result, key, self._kind == 'str')
    return result


def map_all(
  paths: list[str], checksums: list[int] | None = None
) -> list[Episodes]:
  """Maps each file, or returns no episodes unless all can be mapped.

  Args:
    paths: What `files.expand` gave.
    checksums: If given, it is extended by numbers that depend on the data. A
      mapped file lists its own, so it isn't read for them.
  """
  listed: list[int] = [] if checksums is None else checksums
  parts = []
  for shard, path in enumerate(paths):
    with files.naming(path):
      try:
        part = _open(path, listed)
      except OSError as error:
        if error.errno != errno.EMFILE:
          raise
        raise errors.InputError(
          f'Each of the {len(paths):,} files stays open, which is more than '
          'the system allows. Merge them, with relabel-copy --input=... '
          '--output=data.npz, and sample that.'
        ) from None
    if part is None:
      return []
    parts.append(episodes_lib.in_shard(part, shard) if paths[1:] else part)
    alike.check_alike(path, part, paths[0], alike.field_types(parts[0]))
  return parts


def checksums_of(episodes: Episodes) -> list[int]:
  """Returns a number for each array of episodes in memory."""
  fields = episodes.frames, episodes.extras, episodes.facts
  return list(map(_checksum, nest.flatten(fields)))


def _checksum(column: np.ndarray) -> int:
  total, rows = 0, max((1 << 20) // max(column[:1].nbytes, 1), 1)
  for first in range(0, len(column), rows):
    some = column[first : first + rows]
    is_text = some.dtype.hasobject
    data = repr(some.tolist()).encode() if is_text else some.tobytes()
    total = zlib.crc32(data, total)
  return total


def load(
  paths: list[str],
  options: base.Options,
  reduce: Callable[[Episodes], Episodes] = lambda chunk: chunk,
) -> Episodes:
  """Loads what can't be mapped, with `reduce` applied to each chunk."""

  def watched(chunks: Iterable[base.Chunk]) -> Iterator[Episodes]:
    total = 0
    for chunk in chunks:
      episodes = reduce(chunk.episodes)
      size = episodes_lib.frame_bytes(episodes) * episodes.num_frames
      if total <= _LARGE_BYTES < total + size:
        errors.warn(f'{paths[0]} is being loaded into memory. {_CONVERT}')
      total += size
      yield episodes

  # A reader holds a few chunks at once, on top of what has been loaded.
  options = dataclasses.replace(options, chunk_bytes=2 << 20)
  try:
    return episodes_lib.join(watched(files.read_all(paths, options)))
  except MemoryError:
    pass  # Leaves the handler, which frees what was loaded.
  raise errors.InputError(f"{paths[0]} doesn't fit into memory. {_CONVERT}")


def _open(path: str, checksums: list[int]) -> Episodes | None:
  """Returns None for anything unusual, which `load` then reads or explains."""
  try:
    arrays = _arrays(path, checksums)
    if arrays.pop('format_version') not in (1, trajectories.VERSION):
      return None
    stored = json.loads(arrays.pop('structure').item())

    def leaf(name: str) -> Any:
      array, kind = arrays.pop(name), stored['dtypes'].get(name)
      if (sizes := arrays.pop(f'sizes/{name}', None)) is not None:
        return Text(array, sizes, kind, arrays.pop(f'long/{name}', None))
      return array if kind is None else array.view(trajectories.dtype_of(kind))

    fields = {k: structure.build(x, leaf) for k, x in stored['fields'].items()}
    frames = Frames(*[fields[name] for name in Frames._fields])
    lengths = _lengths(frames)
    facts = {name: np.array(x[:]) for name, x in fields['facts'].items()}
    rows = {x.shape[:1] for x in nest.flatten((frames, fields['extras']))}
    if (
      arrays
      or len(rows) > 1
      or {len(x) for x in facts.values()} != {len(lengths)}
    ):
      return None
    facts = episodes_lib.complete_facts(facts, len(lengths))
    return episodes_lib.unchecked(frames, lengths, fields['extras'], facts)
  except _UNUSUAL:
    return None


def _arrays(path: str, checksums: list[int]) -> dict[str, np.ndarray]:
  """Returns read-only views of the members of an uncompressed `.npz`."""
  arrays: dict[str, np.ndarray] = {}
  with open(path, 'rb') as file, zipfile.ZipFile(file) as archive:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for info in archive.infolist():
      # The local header has 30 bytes, then a name and a field of stated sizes.
      sizes = struct.unpack_from('<HH', memory, info.header_offset + 26)
      file.seek(start := info.header_offset + 30 + sum(sizes))
      is_stored = info.compress_type == zipfile.ZIP_STORED
      if not is_stored or npy.read_magic(file) != (1, 0):
        raise ValueError('It is not as relabel writes it.')
      shape, fortran, dtype = npy.read_array_header_1_0(file)
      size = start + info.file_size - file.tell()
      if (
        fortran or dtype.hasobject or math.prod(shape) * dtype.itemsize != size
      ):
        raise ValueError('It is not as relabel writes it.')
      name = info.filename.removesuffix('.npy')
      arrays[name] = np.ndarray(shape, dtype, memory, file.tell())
      checksums.append(info.CRC)
  return arrays


def _lengths(frames: Frames) -> np.ndarray:
  """Reads the step types, which must be those of whole episodes."""
  kind = frames.step_type
  ends = (kind == LAST).nonzero()[0]
  lengths = np.diff(ends, prepend=-1)
  if (
    kind.shape != (lengths.sum(),)
    or lengths.min(initial=2) < 2
    or (kind[ends - lengths + 1] != FIRST).any()
    or np.count_nonzero(kind == MID) != len(kind) - 2 * len(ends)
    or ((frames.next_step_type[:-1] != kind[1:]) & (kind[:-1] != LAST)).any()
  ):
    raise ValueError('It holds fragments.')
  return lengths
