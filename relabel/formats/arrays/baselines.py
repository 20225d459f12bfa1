"""Demonstrations for OpenAI Baselines: `obs`, `acs` and `info` by episode."""

from collections.abc import Iterator, Sequence

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, names
from relabel.formats.arrays import episodic, rows


def _detect(source: base.Input) -> bool:
  """Tells `[episodes, time, ...]` from `[steps, ...]`."""
  table = source.table
  seen = [c for name, c in table.items() if name.split('/')[0] == 'obs']
  if not seen or 'acs' not in table or 'episode_sizes' in table:
    return False
  actions = table['acs']
  if actions.parts or any(column.parts for column in seen):
    return True
  if len(actions.shape) < 2 or len(table.get('done', actions).shape) < 2:
    return False
  count, steps = actions.shape[:2]
  if not (
    all(c.shape[:2] in ((count, steps), (count, steps + 1)) for c in seen)
    and any(len(column.shape) > 2 for column in seen)
  ):
    return False
  if (
    len(actions.shape) > 2
    or actions.dtype.kind in 'iu'  # Discrete actions.
    or {'info', 'ep_rets'} & columns.roots(table)
  ):
    return True
  if 'done' not in table:
    errors.warn(
      f'acs is read as {count} steps with actions of size {steps}. If it holds '
      f'{count} episodes, give it a last axis of size 1.'
    )
  return False


def _by_episode(column: columns.Column) -> Sequence[np.ndarray] | np.ndarray:
  if column.shape:
    return column.read_all()
  return column.parts


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  if options.autoreset and rows.environments(source.table):
    yield from episodic.read(rows.table_of(source), options)
    return
  if options.autoreset or options.episode_rows:
    errors.warn(names.ends_are_given())
  table = names.usual(source.table, episodic.APART)
  parts = {name: _by_episode(column) for name, column in table.items()}
  steps = np.array([len(part) for part in parts['actions']], np.int64)
  joined, facts, lost = {}, {}, []
  for name, values in parts.items():
    is_field = name.split('/')[0] in names.FIELDS
    fits = len(values) == len(steps)
    if fits and all(np.ndim(value) for value in values):
      surplus = {len(v) - n for v, n in zip(values, steps, strict=True)}
      if surplus in ({0}, {1}):
        joined[name] = np.concatenate([v for v in values if len(v)] or values)
        continue
    if name == 'terminals' and fits and isinstance(values, np.ndarray):
      joined[name] = values  # One for each episode.
      continue
    if is_field:
      raise errors.InputError(
        f"{name} doesn't fit the {len(steps):,} episodes of acs. Save a value "
        'of one size for each step, or one more in every episode.'
      )
    if fits and isinstance(values, np.ndarray):
      facts[name] = values
    elif table[name].rows:
      lost.append(name)
  columns.warn_irregular(lost)
  episodes = episodic.assemble(
    steps, columns.nested(joined), facts, rows.convention_of(options)
  )
  flags = [joined[name] for name in names.ENDS if name in joined]
  if flags and rows.environments(table) and not any(map(np.any, flags)):
    errors.warn(
      'It marks no end, and is read as [episodes, time]. '
      + rows.vector_advice()
    )
  yield base.Chunk(episodes, 1.0)


FORMAT = base.Format(
  'baselines',
  'Baselines demonstrations',
  _detect,
  _read,
  names=(*episodic.NAMES, 'ep_rets'),
  finds_ends=True,
  convention_is_open=True,
)
