"""What a format is given, and what it offers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from relabel.episodes.episodes import Episodes
from relabel.formats import columns, npz, pickles


@dataclasses.dataclass(frozen=True)
class Options:
  """How to read.

  Attributes:
    boundary_terminates: As in `Episodes.from_trajectory`.
    chunk_bytes: About how large a chunk is, unless one episode is larger.
  """

  boundary_terminates: bool = False
  chunk_bytes: int = 8 << 20


class Chunk(NamedTuple):
  episodes: Episodes
  done: float  # How much of the input has been read, from 0 to 1.


class Source:
  """A path, and what the formats have found in it so far."""

  def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
    self.path = path
    self._stack = stack

  @functools.cached_property
  def table(self) -> columns.Table:
    """The arrays of an `.npz` or a pickle; empty for any other file."""
    file = self._stack.enter_context(open(self.path, 'rb'))  # noqa: SIM115
    head = file.read(64)
    file.seek(0)
    if head.startswith(b'PK'):
      return npz.open_table(file, self._stack)
    if pickles.looks_pickled(head):
      return columns.from_objects('', pickles.loads(file.read()))
    return {}


class Format(NamedTuple):
  """One row of the table of formats.

  Attributes:
    description: What a message calls it.
    detect: Says from its content whether a source has this format.
    read: Yields at least one chunk, which may be empty. Episodes with no stored
      id are numbered by their position in the source.
    suffix: The ending of the names that `write` is chosen for.
    write: Creates a path from one or more chunks with the same fields.
  """

  description: str
  detect: Callable[[Source], bool]
  read: Callable[[Source, Options], Iterator[Chunk]]
  suffix: str | None = None
  write: Callable[[Iterable[Episodes], str], None] | None = None
