"""Tables with a row for each step, and flags at the ends of episodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors
from relabel.formats import base, columns, names

# Nests of columns, or of some of their rows, by the names of D4RL.
Fields = dict[str, Any]
_NUMBERS = ('terminals', 'timeouts', 'done', 'rewards')


def fields(
  table: columns.Table, required: Sequence[str], optional: Sequence[str]
) -> Fields:
  """Returns checked nests of columns, with all unknown ones under `extras`."""
  known = {*required, *optional}
  found = {k: v for k, v in columns.nested(table).items() if k in known}
  require(columns.nested(table), required)
  numbers = [name for name in _NUMBERS if name in found]
  for name in numbers:
    column = found[name]
    if not (
      isinstance(column, columns.Column)
      and column.shape
      and set(column.shape[1:]) <= {1}
      and column.dtype.kind in 'biuf'
    ):
      raise errors.InputError(
        f'{name} must hold one number for each step. Save it with the shape '
        '[steps] or [steps, 1], with all episodes end to end.'
      )
  lead = (*numbers, 'observations')[0]
  outer = (columns.first(found[lead]).rows,)
  columns.check_rows(found, outer, lead)
  names.warn_of_marks(name for name in table if name not in known)
  spare = columns.nested(columns.spare(table, known, outer))
  return {**found, 'extras': names.as_extras(spare)}


def require(found: Mapping[str, Any], needed: Sequence[str]) -> None:
  if missing := [name for name in needed if name not in found]:
    raise errors.InputError(
      f'It has no {", ".join(missing)}, only {", ".join(list(found)[:20])}. '
      f'This format needs {", ".join(needed)}; map other names with '
      '\0[columns=].'
    )


def flags(block: Fields, name: str) -> np.ndarray:
  """[rows], a column of 0 and 1; all false if there is none of that name."""
  if name not in block:
    return np.zeros(len(columns.first(block['actions'])), bool)
  values = block[name].reshape(-1)
  if (bad := (values != 0) & (values != 1)).any():
    raise errors.InputError(
      f'{name} holds {values[bad][0]}. Use 1 at the end of an episode, else 0.'
    )
  return values != 0


def marked(block: Fields) -> np.ndarray:
  """[rows], whether the file says that an episode ends there."""
  ends = flags(block, 'timeouts') | flags(block, 'done')
  return flags(block, 'terminals') | ends


def read(
  found: Fields,
  options: base.Options,
  ends: Callable[[Fields], np.ndarray] = marked,
  *,
  has_boundaries: bool = False,
  copied: Sequence[str] = (),
) -> Iterator[base.Chunk]:
  """Reads rows with no next observations.

  Args:
    found: From `fields`. An episode terminated if its last row is in
      `terminals`.
    options: How to read.
    ends: Says after which rows of a block an episode ends, as one does at the
      end of the file.
    has_boundaries: Whether an episode's last row is its boundary, not a step.
    copied: The fields that are also kept as extras.

  Yields:
    The chunks.
  """
  lead = columns.first(found['actions'])
  count = 0
  for block, _ in columns.blocks(
    found, options.chunk_bytes, lambda block: ends(block)[:-1]
  ):
    is_last = ends(block)
    is_last[-1:] = True
    last = is_last.nonzero()[0]
    episodes = assembly.from_steps(
      np.diff(last, prepend=-1) - has_boundaries,
      observation=block['observations'],
      action=block['actions'],
      reward=block.get('rewards'),
      terminated=flags(block, 'terminals')[last],
      extras={**{name: block[name] for name in copied}, **block['extras']},
      first_id=count,
    )
    count += len(episodes)
    yield base.Chunk(episodes, lead.position / max(lead.rows, 1))
