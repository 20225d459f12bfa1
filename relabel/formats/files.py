"""`load` and `save`, and the table of formats behind them."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import atomic, base, columns, trajectories, transitions

# The first that detects a file reads it.
_FORMATS = (trajectories.FORMAT, transitions.FORMAT)


def load(
  path: str | os.PathLike[str], *, boundary_terminates: bool = False
) -> Episodes:
  """Reads the episodes in a file, whose format is told from its content.

  Args:
    path: An `.npz` of `Trajectory` fields, or an `.npz` or a pickle with a
      dictionary of transitions. No code in it is ever run.
    boundary_terminates: Reads discount 0 on a boundary frame as a termination
      of the step before it.

  Returns:
    Its episodes. Their `fragments` count what was not a whole episode.

  Raises:
    InputError: The file is missing, damaged or in no known format.
  """
  chunks = read(os.fspath(path), base.Options(boundary_terminates))
  return Episodes.concatenate(chunk.episodes for chunk in chunks)


def save(
  episodes: Episodes | Iterable[Episodes],
  path: str | os.PathLike[str],
  *,
  overwrite: bool = True,
) -> None:
  """Writes episodes. If that fails, `path` is left as it was.

  Args:
    episodes: `Episodes`, or chunks of them such as `stream` yields. Chunks are
      written as they come, so together they may be larger than memory.
    path: A name that ends in `.npz`.
    overwrite: Whether to replace a file that exists, as `np.savez` does.

  Raises:
    InputError: The episodes can't be stored, or not under that name.
    OSError: Writing failed, as on a full disk.
  """
  path = os.fspath(path)
  write = writer_for(path, overwrite)
  with atomic.replacing(path, overwrite) as draft:
    write(_alike(episodes), draft)


def writer_for(
  path: str, overwrite: bool
) -> Callable[[Iterable[Episodes], str], None]:
  """Checks that `path` may be written, and finds its format by its name."""
  atomic.check(path, overwrite)
  for known in _FORMATS:
    if known.write and known.suffix and path.lower().endswith(known.suffix):
      return known.write
  suffixes = ' or '.join(known.suffix for known in _FORMATS if known.suffix)
  raise errors.InputError(
    f'{path} names no format that can be written. End the name in {suffixes}.'
  )


def read(path: str, options: base.Options) -> Generator[base.Chunk, None, None]:
  """Yields a file's episodes in one or more chunks."""
  with naming(path), contextlib.ExitStack() as stack:
    source = base.Source(path, stack)
    for known in _FORMATS:
      if known.detect(source):
        yield from known.read(source, options)
        return
    if not os.path.getsize(path):
      raise errors.InputError('The file is empty. Copy or write it again.')
    held = ', '.join(sorted(columns.roots(source.table))[:12])
    raise errors.InputError(
      f'Its format is unknown{f" (it holds {held})" if held else ""}. Pass '
      f'{", or ".join(known.description for known in _FORMATS)}.'
    )


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
  """Puts `path` before the message of what goes wrong in reading it."""
  try:
    yield
  except errors.InputError as error:
    raise errors.InputError(f'{path}: {error}') from error.__cause__
  except OSError as error:
    raise errors.InputError(
      f'{path}: {error.strerror or error}. Name a file that can be read.'
    ) from error
  except RecursionError as error:
    raise errors.InputError(
      f'{path}: Its data is nested too deeply. Save plain arrays.'
    ) from error


def field_types(episodes: Episodes) -> dict[str, str]:
  """Returns what must be equal among the episodes of one file."""
  arrays = nest.named(trajectories.as_fields(episodes))
  return {
    name: kind + (' objects' if arrays[name].dtype.hasobject else '')
    for name, kind in nest.row_types(arrays).items()
  }


def _alike(chunks: Any) -> Iterator[Episodes]:
  """Checks that there are chunks, and that all have the same fields."""
  first = None
  for chunk in episodes_lib.chunks_of(chunks):
    types = field_types(chunk)
    first = first or types
    if problem := nest.differences(types, first):
      raise errors.InputError(
        f'A chunk differs from the first: {problem}. Convert them to the same '
        'fields and dtypes.'
      )
    yield chunk
  if first is None:
    raise errors.InputError('There is nothing to save: pass some Episodes.')
