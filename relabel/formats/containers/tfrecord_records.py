"""The container of a TFRecord file, and where it is damaged.

A record is its length (8 bytes), a checksum of that (4), its data, and a
checksum of the data (4). TensorFlow's reader takes a microsecond for each, more
than all the rest of a load, so short records of one length are read with NumPy.
A batch is then uint8 [n, length], and otherwise a string tensor [n].
"""

import functools
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.formats import support

_HEADER = struct.Struct('<QI')
_FRAMING = _HEADER.size + 4
_SHORT = 8192
_ONES = 0xFFFFFFFF


def stated_length(head: bytes) -> int | None:
  """Returns the length in the header that `head` begins with, if it is one."""
  if len(head) < _HEADER.size:
    return None
  length, checksum = _HEADER.unpack_from(head)
  crc = _ONES
  for byte in head[:8]:
    crc = _shift(crc ^ byte, 8)
  return length if _masked(crc) == checksum else None


def _shift(crc: Any, bits: int) -> Any:
  """Advances CRC-32C registers, an int or uint32 [n], over zero bits."""
  for _ in range(bits):
    crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
  return crc


def _masked(crc: Any) -> Any:
  crc = crc ^ _ONES
  return ((crc >> 15 | crc << 17) + 0xA282EAD8) & _ONES


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
  """What the low and the high half of a register become after 32 bits."""
  high = _shift(np.arange(1 << 16, dtype=np.uint32), 16)
  return high[high & 0xFFFF] ^ high >> 16, high


def _checksums(data: np.ndarray) -> np.ndarray:
  """Returns the checksum of each row of uint8 [n, length]."""
  low, high = _tables()
  whole = data.shape[1] // 4 * 4
  crc = np.full(len(data), _ONES, '<u4')
  halves = crc.view('<u2')
  for word in data[:, :whole].view('<u4').T:
    crc ^= word
    np.bitwise_xor(low.take(halves[::2]), high.take(halves[1::2]), out=crc)
  for byte in data[:, whole:].T:
    crc = _shift(crc ^ byte, 8)
  return _masked(crc)


def as_bytes(batch: Any) -> list[bytes]:
  """Returns the records of a batch."""
  if isinstance(batch, np.ndarray):
    return [row.tobytes() for row in batch]
  return batch.numpy().tolist()


class Reader:
  """Reads records up to the first that is damaged.

  Attributes:
    size: The bytes in the file.
    count: The records that were accepted so far.
    offset: Where the next one begins.
  """

  def __init__(self, path: str) -> None:
    self._path = os.path.abspath(path)  # TensorFlow would follow a URL.
    self.size = os.path.getsize(path)
    self.count = self.offset = 0

  def batches(self, size: int) -> Iterator[Any]:
    """Yields batches of at most `size` records, for the caller to `accept`.

    Raises:
      DamageError: After the last sound record, unless the file ends there.
    """
    import tensorflow as tf

    yield from self._alike(size)
    if not self._framing_fault():
      # An error ends the file; left to surface, it would take the sound records
      # of its batch with it. Some cuts raise none, so the offset decides.
      records = tf.data.TFRecordDataset(self._path, buffer_size=1 << 20)
      yield from records.skip(self.count).ignore_errors().batch(size)
    if self.offset < self.size:
      raise self.damage(self._framing_fault() or 'its checksum is wrong')

  def _alike(self, size: int) -> Iterator[np.ndarray]:
    """Yields the first records, while they are sound, short and one length."""
    with open(self._path, 'rb') as file:
      head = file.read(_HEADER.size)
      length = stated_length(head)
      if length is None or not 4 <= length <= _SHORT:
        return
      file.seek(0)
      width = length + _FRAMING
      while count := len(block := file.read(size * width)) // width:
        rows = np.frombuffer(block, np.uint8, count * width).reshape(-1, width)
        data = rows[:, _HEADER.size : -4]
        if (rows[:, : _HEADER.size] != np.frombuffer(head, np.uint8)).any():
          return
        if (_checksums(data) != rows[:, -4:].view('<u4')[:, 0]).any():
          return
        yield data

  def accept(self, batch: Any) -> None:
    import tensorflow as tf

    if isinstance(batch, np.ndarray):
      size = batch.size
    else:
      size = int(tf.strings.length(batch).numpy().sum(dtype=np.int64))
    self.count += len(batch)
    self.offset += size + _FRAMING * len(batch)

  def damage(self, cause: str) -> support.DamageError:
    """Returns the error for the first record that was not accepted."""
    place = f'record {self.count:,} (byte {self.offset:,})'
    return support.DamageError(place, cause)

  def _framing_fault(self) -> str:
    with open(self._path, 'rb') as file:
      file.seek(self.offset)
      head = file.read(_HEADER.size)
    if len(head) < _HEADER.size:
      return 'the file ends inside its header'
    length = stated_length(head)
    if length is None:
      return 'the checksum of its header is wrong'
    if (missing := self.offset + _FRAMING + length - self.size) > 0:
      return f'its last {missing:,} bytes are missing'
    support.check_limit(
      f'bytes in record {self.count:,}', length, support.MAX_RECORD_BYTES
    )
    return ''
