"""`Head`: looks at the start of an input before the input is worked on."""

import collections
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes

_Chunk = TypeVar('_Chunk')


class Head(Generic[_Chunk]):
  """Reads chunks ahead, and keeps them so that no file is read twice.

  Args:
    chunks: One or more chunks, whose episodes have the same fields.
    episodes_of: Gives the episodes of a chunk.
  """

  def __init__(
    self, chunks: Iterator[_Chunk], episodes_of: Callable[[_Chunk], Episodes]
  ) -> None:
    self._chunks, self._episodes_of = chunks, episodes_of
    self._kept = collections.deque([next(chunks)])
    self._error: Exception | None = None

  def first(self, size: int) -> Episodes:
    """Returns the fewest first episodes that fill `size` bytes, or all."""
    parts: list[Episodes] = []
    while size > 0 and (len(parts) < len(self._kept) or self._read()):
      episodes = self._episodes_of(self._kept[len(parts)])
      frame_bytes = episodes_lib.frame_bytes(episodes)
      parts.append(episodes[: (episodes.starts * frame_bytes < size).sum()])
      size -= episodes.num_frames * frame_bytes
    return Episodes.concatenate([x for x in parts if len(x)] or parts[:1])

  def __iter__(self) -> Iterator[_Chunk]:
    """Yields every chunk of the input, once, and lets go of each."""
    while self._kept or self._read():
      yield self._kept.popleft()

  def _read(self) -> bool:
    """Keeps one more chunk, and says whether there was one."""
    if self._error:  # A reader that has failed would seem to have finished.
      raise self._error
    try:
      self._kept.append(next(self._chunks))
    except StopIteration:
      return False
    except Exception as error:
      self._error = error
      raise
    return True
