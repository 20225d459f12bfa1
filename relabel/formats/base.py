"""What a format is given, and what it offers.

A format is a module that exports `FORMAT`, listed in `files`. It imports its
library only to read or write (`support.require`), builds episodes under
one of `conventions`, reports damage with `support.DamageError`, names what it
can't hold with `support.left_out`, and checks sizes that a file states against
the limits in `support` before it allocates. `files` does the rest: shards,
salvage, the path before each message, and output that appears whole or not at
all.

It lies in the folder of its family: `arrays` for one table of named arrays,
`datasets` for folders with metadata, or `tfagents`. The parsing of bytes that
formats share, such as HDF5, lies in `containers`.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import cameras, columns, support
from relabel.formats.containers import npz, pickles

_T = TypeVar('_T')
AUTORESETS = ('next_step', 'same_step', 'disabled')


@dataclasses.dataclass
class Dataset:
  """What is shared by files of one episode each that are read together.

  Attributes:
    paths: All of the files.
    paid_only_last: Returns `conventions.paid_only_last` of all of them.
    has_success: Whether any has the attribute `success`, once that is known.
    said: What the warnings so far were about, so that each comes once.
    empty: How many files so far had no steps.
  """

  paths: Sequence[str] = ()
  paid_only_last: Callable[[], bool] = lambda: True
  has_success: bool | None = None
  said: set[str] = dataclasses.field(default_factory=set)
  empty: int = 0


@dataclasses.dataclass(frozen=True)
class Options:
  """How to read.

  Attributes:
    boundary_terminates: As in `Episodes.from_trajectory`.
    chunk_bytes: About how large a chunk is, unless one episode is larger.
    columns: For names that the format expects, the names that the file uses.
      Readers apply it through `Input.renamed`.
    converting: Whether the episodes go to another file, so that a reader
      warns of the dataset's metadata, which they don't carry.
    salvage: Whether a `DamageError` ends a source with only a warning. Readers
      need not look at it.
    split: The split to read. Only a format that `has_splits` is given one.
    videos: Whether to decode videos that are stored beside the steps.
    autoreset: One of `AUTORESETS`, or None to judge from the rows.
    episode_rows: A time limit that the file doesn't mark.
    previous_actions: Whether a row of plain arrays holds the action and reward
      that led into its observation. See `conventions`. None leaves that to the
      format.
    dataset: The files that are read together with this one. Only a format with
      a `file_per_episode` is given them.
    catalog: If given, a format that `lists_cameras` enters its cameras there,
      and gives frame numbers in place of their pixels.
  """

  boundary_terminates: bool = False
  chunk_bytes: int = 8 << 20
  columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
  salvage: bool = False
  split: str | None = None
  videos: bool = False
  converting: bool = False
  autoreset: str | None = None
  episode_rows: int | None = None
  previous_actions: bool | None = None
  dataset: Dataset | None = None
  catalog: cameras.Catalog | None = None

  def __post_init__(self) -> None:
    if not isinstance(self.columns, Mapping) or not all(
      isinstance(name, str) for name in (*self.columns, *self.columns.values())
    ):
      raise errors.InputError(
        "columns must map names to names, as in {'observations': 'states'}."
      )
    if self.autoreset not in (None, *AUTORESETS):
      raise errors.InputError(
        f'{errors.option("autoreset")} must be one of {", ".join(AUTORESETS)}; '
        f'got {self.autoreset!r}.'
      )
    if self.episode_rows is not None:
      errors.whole_number('episode_rows', self.episode_rows)


class Chunk(NamedTuple):
  episodes: Episodes
  done: float  # How much of the input has been read, from 0 to 1.


class Input:
  """A file or a folder, and what the formats have found in it so far.

  Attributes:
    path: Where it is.
    is_folder: Whether it is a folder.
    stack: Closes what a reader enters into it, once the reading ends.
    mapping: `Options.columns`.
    was_renamed: Whether the reader took `Options.columns` into account.
  """

  def __init__(
    self,
    path: str,
    stack: contextlib.ExitStack,
    names: Mapping[str, str] | None = None,
  ) -> None:
    self.path = path
    self.is_folder = os.path.isdir(path)
    self.stack = stack
    self.was_renamed = False
    self.mapping = names or {}

  @functools.cached_property
  def head(self) -> bytes:
    """The first 1,024 bytes of a file; empty for a folder."""
    if self.is_folder:
      return b''
    with open(self.path, 'rb') as file:
      return file.read(1024)

  @functools.cached_property
  def table(self) -> columns.Table:
    """The renamed arrays of an `.npz` or a pickle; empty for anything else."""
    if self.head.startswith(b'PK'):
      file = self.stack.enter_context(open(self.path, 'rb'))  # noqa: SIM115
      return self.renamed(npz.open_table(file, self.stack))
    if pickles.looks_pickled(self.head):
      return self.renamed(columns.from_objects('', pickles.loads(self.read())))
    return {}

  def read(self) -> bytes:
    """Returns the whole of a file that can't be read in chunks."""
    size = os.path.getsize(self.path)
    support.check_limit('bytes in it', size, support.MAX_WHOLE_BYTES)
    with open(self.path, 'rb') as file:
      return file.read()

  def renamed(self, table: Mapping[str, _T]) -> dict[str, _T]:
    """Applies `Options.columns` to keys like `a/b`, and checks their limits."""
    self.was_renamed = True
    result = {}
    taken: set[str] = set()
    for ours, theirs in self.mapping.items():
      found = [k for k in table if f'{k}/'.startswith(f'{theirs}/')]
      if not found:
        raise errors.InputError(
          f'It has no column {theirs!r} to read as {ours}. Name one of '
          f'{", ".join(list(table)[:30])}.'
        )
      result.update({ours + key[len(theirs) :]: table[key] for key in found})
      if again := taken.intersection(found):
        raise errors.InputError(f'{min(again)} is mapped twice. Map it once.')
      taken.update(found)
    for key in table:
      if key in result and key not in taken:
        raise errors.InputError(
          f'It has a column {key} already. Map that to extras/{key} too.'
        )
    result.update({k: v for k, v in table.items() if k not in taken})
    support.check_names(list(result))
    return result


class Format(NamedTuple):
  """One row of the table of formats.

  Attributes:
    name: Its short name, as in `save(..., format=name)`.
    description: What a message calls it, in a few words.
    detect: Says from its content whether a source, which may be a folder, has
      this format. It is quick, and loads no TensorFlow.
    read: Yields at least one chunk, which may be empty. Episodes with no stored
      id are numbered by their position in the source.
    suffix: The ending of the names that `write` is chosen for.
    write: Creates a path from one or more chunks with the same fields, some of
      which may be empty. The path doesn't exist yet. With `sidecars` or
      `folder` it has its final base name, and lies in a scratch folder where
      other files may be left.
    sidecars: Endings like `.spec`: `write` also creates `path + ending`. They
      move into place with it, and globs skip them.
    folder: Empty if `write` creates a file. Otherwise it creates a folder, and
      these `fnmatch` patterns cover the relative path of each file in such a
      one, first that by which it is detected. A folder is filled only if it is
      empty, or if it is detected and holds nothing else.
    is_ours: Says whether `write` created what lies at a path. Anything else is
      replaced only with `overwrite=True`.
    names: What `Options.columns` may map to, besides `extras/NAME`.
    has_splits: Whether `read` obeys `Options.split`. Otherwise one is refused.
    finds_ends: Whether it obeys `Options.autoreset` and `episode_rows`.
    convention_is_open: Whether it obeys `Options.previous_actions`. Otherwise
      that is refused.
    file_per_episode: Whether its writers save each episode as a file, so that
      a folder of such files is read like a glob of them.
    lists_cameras: Whether it obeys `Options.catalog`.
  """

  name: str
  description: str
  detect: Callable[[Input], bool]
  read: Callable[[Input, Options], Iterator[Chunk]]
  suffix: str | None = None
  write: Callable[[Iterable[Episodes], str], None] | None = None
  sidecars: tuple[str, ...] = ()
  folder: tuple[str, ...] = ()
  is_ours: Callable[[str], bool] = lambda path: False
  names: tuple[str, ...] = ()
  has_splits: bool = False
  finds_ends: bool = False
  convention_is_open: bool = False
  file_per_episode: bool = False
  lists_cameras: bool = False
