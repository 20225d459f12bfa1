"""Keeps one copy of text that repeats, in memory and in relabel's `.npz`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.formats import columns

LONG = 256  # An `.npz` stores a string of more bytes apart from its column.
_MEMORY_BYTES = 64 << 20


def convert(array: np.ndarray, function: Callable[[Any], Any]) -> np.ndarray:
  """Maps strings to objects, with one call and one result for equal strings."""
  items = array.ravel().tolist()
  results = {item: function(item) for item in set(items)}
  return np.array([results[x] for x in items], object).reshape(array.shape)


class Recent:
  """Numbers distinct strings, and starts again after every 64 MiB of them."""

  def __init__(self) -> None:
    self.items: list[Any] = []
    self.numbers: dict[Any, int] = {}
    self._bytes = 0

  def add(self, item: Any, size: int) -> None:
    if self._bytes >= _MEMORY_BYTES:
      self.items, self.numbers, self._bytes = [], {}, 0
    self.numbers[item] = len(self.items)
    self.items.append(item)
    self._bytes += max(size, LONG)

  def shared(self, item: Any) -> Any:
    """Returns an earlier string that equals `item`, or else `item`."""
    if item not in self.numbers:
      self.add(item, len(item))
    return self.items[self.numbers[item]]


def pack(
  array: np.ndarray, recent: Recent, store: Callable[[np.ndarray], None]
) -> tuple[np.ndarray, np.ndarray]:
  """Returns the short strings, padded, and the sizes of docs/files.md.

  Args:
    array: Objects of `bytes` or `str`.
    recent: The long strings of the column so far.
    store: Takes the bytes of each long string that is not among them.
  """
  short, sizes = [], []
  for item in array.ravel().tolist():
    if item in recent.numbers:
      short.append(b'')
      sizes.append(~recent.numbers[item])
      continue
    is_str = isinstance(item, str)
    data = item.encode(errors='surrogatepass') if is_str else item
    sizes.append(len(data))
    short.append(data if len(data) <= LONG else b'')
    if len(data) > LONG:
      recent.add(item, len(data))
      store(np.frombuffer(data, np.uint8))
  return (
    np.array(short, 'S').reshape(array.shape),
    np.array(sizes, np.int64).reshape(array.shape),
  )


def unpack_long(
  array: np.ndarray,
  sizes: np.ndarray,
  recent: Recent,
  stored: columns.Column,
  is_str: bool,
) -> None:
  """Puts the long strings, which `pack` left empty, back into `array`."""
  for i in np.flatnonzero((sizes < 0) | (sizes > LONG)):
    size = int(sizes.flat[i])
    if ~size >= len(recent.items) or size > stored.rows - stored.position:
      raise ValueError('a size names a string that is not stored')
    if size > 0:
      data = stored.read(size).tobytes()
      recent.add(data.decode(errors='surrogatepass') if is_str else data, size)
    array.flat[i : i + 1] = np.array(
      [recent.items[-1 if size > 0 else ~size]], object
    )


class Long:
  """Reads the long strings of a mapped column in any order."""

  def __init__(self, sizes: np.ndarray, stored: np.ndarray) -> None:
    self._stored = stored
    self._spans = np.zeros((*sizes.shape, 2), np.int64)
    spans, recent, start = self._spans.reshape(-1, 2), Recent(), 0
    for i in np.flatnonzero((sizes < 0) | (sizes > LONG)):
      if (size := int(sizes.flat[i])) > 0:
        recent.add((start, start + size), size)
        start += size
      spans[i] = recent.items[-1 if size > 0 else ~size]
    if start != len(stored):
      raise ValueError("The sizes don't fit.")

  def fill(self, array: np.ndarray, key: Any, is_str: bool) -> None:
    """Puts the long strings of the rows `key` into `array`."""
    spans, found = self._spans[key].reshape(-1, 2), {}
    for i in np.flatnonzero(spans[:, 1]):
      start, stop = spans[i]
      if start not in found:
        data = self._stored[start:stop].tobytes()
        item = data.decode(errors='surrogatepass') if is_str else data
        found[start] = np.array([item], object)
      array.flat[i : i + 1] = found[start]
