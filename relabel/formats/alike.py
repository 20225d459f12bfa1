"""Checks that chunks, or files, have the same fields and dtypes."""

from collections.abc import Iterator
from typing import Any

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats.arrays import trajectories


def field_types(episodes: Episodes) -> dict[str, str]:
  """Returns what must be equal among the episodes of one file."""
  arrays = nest.named(trajectories.as_fields(episodes))
  return {
    name: kind + (' objects' if arrays[name].dtype.hasobject else '')
    for name, kind in nest.row_types(arrays).items()
  }


def check_alike(
  path: str, episodes: Episodes, other: str, types: dict[str, str]
) -> None:
  """Raises unless a source's episodes have the `field_types` of another's."""
  if problem := nest.differences(field_types(episodes), types):
    raise errors.InputError(
      f'{path}: {problem} in {other}. Only files with the same fields and '
      'dtypes can be merged.'
    )


def checked_chunks(chunks: Any) -> Iterator[Episodes]:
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
