"""Opens what a sampler is given: paths, globs, `Episodes` or buffers."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import base, files, in_place
from relabel.offline import on_demand
from relabel.replay import readers

Source = Episodes | list[str]


def is_source(source: Any) -> bool:
  """Says whether it is `Episodes`, a path, or a list of paths."""
  many = isinstance(source, list | tuple) and len(source)
  return isinstance(source, Episodes) or all(
    isinstance(x, str | os.PathLike) for x in (source if many else [source])
  )


def resolve(source: Any, boundary_terminates: bool = False) -> Source:
  """Returns `Episodes`, or paths that name the same files at a later time."""
  if reader := readers.find(source):
    return reader.episodes(None, boundary_terminates)
  if not is_source(source):
    raise errors.InputError(
      f"Can't sample this {type(source).__name__}. Pass a path, a glob, a list "
      'of one or more paths, a single Episodes or a buffer. To mix sources, '
      'pass {source: weight}.'
    )
  if isinstance(source, Episodes):
    return source
  return [os.path.join(os.getcwd(), path) for path in files.expand(source)]


def options(
  columns: Mapping[str, str] | None = None, **others: Any
) -> base.Options:
  """Returns how to read, given the options of `load`."""
  # A reader holds a few chunks at once, on top of what has been loaded.
  mapping = copy.copy(columns)
  return base.Options(
    columns={} if mapping is None else mapping,
    chunk_bytes=2 << 20,
    **others,
  )


def open_parts(
  source: Any,
  how: base.Options,
  keys: Sequence[str] | None = None,
  image_size: Sequence[int] | None = None,
  checksums: list[int] | None = None,
) -> list[Episodes]:
  """Returns the episodes of an `is_source`, as `in_place.open_all` does."""
  if isinstance(source, Episodes):
    parts = [in_place.view(source, keys, image_size)]
  else:
    parts = in_place.open_all(source, how, keys, image_size, checksums)
  if not (parts := [part for part in parts if len(part)]):
    raise errors.InputError('There is nothing to sample. Pass some episodes.')
  return list(map(on_demand.read_once, parts))
