"""Dictionaries of transitions, a row a step, in an `.npz` or a pickle."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, MID, Frames
from relabel.formats import base, columns

_REQUIRED = (
  'observations',
  'actions',
  'rewards',
  'terminals',
  'next_observations',
)
_KNOWN = {*_REQUIRED, 'timeouts'}


def _fields(table: columns.Table) -> dict[str, nest.Nest]:
  """Returns checked nests of columns, with all unknown ones under `extras`."""
  fields = {k: v for k, v in columns.nested(table).items() if k in _KNOWN}
  if missing := [name for name in _REQUIRED if name not in fields]:
    raise errors.InputError(
      f'It has no {", ".join(missing)}. A dictionary of transitions needs '
      f'{", ".join(_REQUIRED)}.'
    )
  for name in ('terminals', 'rewards', 'timeouts'):
    column = fields.get(name, fields['terminals'])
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
  outer = fields['terminals'].shape[:1]
  columns.check_rows(fields, outer, 'terminals')
  if problem := nest.differences(
    nest.row_types({'next_observations': fields['next_observations']}),
    nest.row_types({'next_observations': fields['observations']}),
  ):
    raise errors.InputError(
      f'{problem} in observations. Save both with the same shapes and dtypes.'
    )
  extras = columns.nested(columns.spare(table, _KNOWN, outer))
  return {**fields, 'extras': extras}


def _flags(block: dict[str, Any], name: str) -> np.ndarray:
  values = block[name].reshape(-1)
  if (bad := (values != 0) & (values != 1)).any():
    raise errors.InputError(
      f'{name} holds {values[bad][0]}. Use 1 at the end of an episode, else 0.'
    )
  return values != 0


def _marked(block: dict[str, Any]) -> np.ndarray:
  """[steps], whether the file says that an episode ends there."""
  result = _flags(block, 'terminals')
  return result | _flags(block, 'timeouts') if 'timeouts' in block else result


def _ends(block: dict[str, Any]) -> np.ndarray:
  """[steps - 1], whether an episode ends there, by a mark or by a jump."""
  result = _marked(block)[:-1]
  for now, after in zip(
    nest.flatten(block['observations']),
    nest.flatten(block['next_observations']),
    strict=True,
  ):
    differs = now[1:] != after[:-1]
    if now.dtype.kind in 'fc':
      differs &= ~(np.isnan(now[1:]) & np.isnan(after[:-1]))
    result |= differs.any(axis=tuple(range(1, differs.ndim)))
  return result


def _episodes(block: dict[str, Any], first_id: int, is_last: bool) -> Episodes:
  """Adds a boundary frame, with its next observation, after each last step."""
  steps = len(block['terminals'])
  last = np.append(_ends(block), True)[:steps].nonzero()[0]
  lengths = np.diff(last, prepend=-1) + 1
  boundaries = lengths.cumsum() - 1
  index = ranges.spans(last - lengths + 2, lengths)
  index[boundaries] = last
  kinds = np.full(steps, MID, np.int32)
  frames = frames_lib.gather_episodes(
    Frames(
      step_type=kinds,
      observation=block['observations'],
      action=block['actions'],
      policy_info=(),
      next_step_type=kinds,
      reward=block['rewards'].reshape(-1).astype(np.float32),
      discount=(~_flags(block, 'terminals')).astype(np.float32),
    ),
    index,
    boundaries,
  )
  frames.step_type[ranges.starts(lengths)] = FIRST
  for column, after in zip(
    nest.flatten(frames.observation),
    nest.flatten(block['next_observations']),
    strict=True,
  ):
    if after.dtype.itemsize > column.dtype.itemsize:
      raise errors.InputError(
        'next_observations holds wider text than observations. Save both with '
        'the same dtype.'
      )
    column[boundaries] = after[last]
  jumps = ~_marked(block)[last[:-1] if is_last else last]
  return Episodes(
    frames,
    lengths,
    extras=nest.take(block['extras'], index),
    facts={'id': np.arange(first_id, first_id + len(lengths))},
    fragments=+collections.Counter(jump=int(jumps.sum())),
  )


def _read(source: base.Source, options: base.Options) -> Iterator[base.Chunk]:
  fields = _fields(source.table)
  steps = fields['terminals']
  count = 0
  for block, _ in columns.blocks(fields, options.chunk_bytes, _ends):
    episodes = _episodes(block, count, steps.position == steps.rows)
    yield base.Chunk(episodes, steps.position / max(steps.rows, 1))
    count += len(episodes)


FORMAT = base.Format(
  'transitions',
  'a dictionary of transitions',
  lambda source: 'observations' in columns.roots(source.table),
  _read,
)
