"""The replay folders of DrQ-v2, ExORL and Dreamer, with `.npz` files of rows.

Most save an episode a file, and its first row holds zeros for an action and a
reward. The original DreamerV3 saves a stream in files of a fixed size, and
pairs each observation with the action that leaves it.
"""

import os
import re
from collections.abc import Iterator

import numpy as np

from relabel.episodes import assembly, errors, nest, ranges
from relabel.formats import base, columns, conventions, names, support
from relabel.formats.arrays import ends, episodic, rows

_MARKS = ('is_first', 'is_last', 'is_terminal')
_FIELDS = {
  'observation': 'observations',
  **{
    name: key
    for key in ('observations', 'actions', 'rewards')
    for name in names.spellings(key)
  },
}
# What Dreamer's agents and replay buffers store beside the observation.
_NO_OBSERVATION = re.compile(
  r'log([_/].*|prob)|(dyn|enc|dec|extras)/.*|stepid|id|reset|deter|stoch'
)
# DreamerV3's files are named TIME-ID-NEXT_ID-ROWS. Rows beyond ROWS are unset.
_STREAM_FILE = re.compile(r'\d{8}T\w+-\w+-\w+-(\d+)\.npz')


def _is_stream(table: columns.Table) -> bool:
  return 'is_first' in table and (
    'stepid' in table or {'id', 'reset'} <= table.keys()
  )


def _detect(source: base.Input) -> bool:
  held = columns.roots(source.table)
  if not (
    source.head.startswith(b'PK')
    and {'actions', 'rewards'} <= set(map(_FIELDS.get, held))
    and ('discount' in held or {'is_first', 'is_last'} <= held)
    and held.isdisjoint(
      (
        'next_step_type',  # A Trajectory that lacks its step_type.
        'next_observation',
        *names.spellings('next_observations', 'terminals', 'timeouts'),
      )
    )
  ):
    return False
  if _is_stream(source.table) or held.isdisjoint(
    names.spellings('observations')
  ):
    return True
  # Plain arrays have these names too, so the first row must be a dummy.
  table = base.Input(source.path, source.stack, source.mapping).table
  return held.isdisjoint(names.spellings('done')) and all(
    name in table and not np.count_nonzero(table[name].read(1))
    for name in ('action', 'reward')
  )


def _fields(table: columns.Table) -> columns.Table:
  """Without an array for the observation, all with no other role are in it."""
  has_one = 'observations' in map(_FIELDS.get, columns.roots(table))
  result = {}
  for key, column in table.items():
    root, slash, rest = key.partition('/')
    if root in _FIELDS:
      name = _FIELDS[root] + slash + rest
    elif key in (*_MARKS, 'discount'):
      name = key
    elif has_one or names.is_mark(key) or _NO_OBSERVATION.fullmatch(key):
      name = f'extras/{key.removeprefix("extras/")}'
    else:
      name = f'observations/{key}'
    if name in result:
      raise errors.InputError(
        f'It has two arrays for {name}. Map {key} to extras/NAME with '
        f'{errors.option("columns=")}.'
      )
    result[name] = column
  if 'observations' not in columns.roots(result):
    raise errors.InputError(
      f'It has no observation, only {", ".join(list(table)[:20])}. Map an '
      f'array to observation with {errors.option("columns=")}.'
    )
  return result


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  is_stream = _is_stream(source.table)
  if options.previous_actions is False and not is_stream:
    return episodic.read(_as_plain(source), options)
  return _read_shifted(source, options, is_stream)


def _as_plain(source: base.Input) -> columns.Table:
  """Returns the arrays by the names of `episodic`."""
  table = {}
  for key, column in _fields(rows.table_of(source)).items():
    name = key if key in source.table else key.removeprefix('extras/')
    table[re.sub(r'^observations\b', 'obs', name)] = column
  if 'discount' in table and table.keys().isdisjoint(_MARKS):
    discount = assembly.numbers('discount', table['discount'].read_all())
    table['discount'] = columns.Column.of(discount)
    if np.isin(discount, (0, 1)).all():
      del table['discount']
      table['terminals'] = columns.Column.of(discount == 0)
  return table


def _other_ends(block: rows.Fields, options: base.Options) -> np.ndarray:
  """Returns [rows], the last rows that episode ids or a discount of 0 show."""
  is_end = assembly.numbers('discount', block['discount']) == 0
  is_end[:1] = False  # The first row holds no step.
  table = {
    name: columns.Column.of(array)
    for name, array in block.get('extras', {}).items()
    if isinstance(array, np.ndarray) and f'extras/{name}' not in options.columns
  }
  marks = ends.find(table, len(is_end), options.columns)
  return np.any([is_end, *marks.values()], axis=0)


def _read_shifted(
  source: base.Input, options: base.Options, is_stream: bool
) -> Iterator[base.Chunk]:
  table = _fields(source.table)
  count = columns.first(columns.nested(table)['actions']).rows
  needed = {k: v for k, v in table.items() if not k.startswith('extras/')}
  columns.check_rows(needed, (count,), 'the action')
  table = {**needed, **columns.spare(table, columns.roots(needed), (count,))}
  size = count * sum(column.row_bytes for column in table.values())
  support.check_limit('bytes in it', size, support.MAX_WHOLE_BYTES)
  block = columns.nested({k: v.read_all() for k, v in table.items()})
  if stated := _STREAM_FILE.fullmatch(os.path.basename(source.path)):
    count = min(count, int(stated[1])) if is_stream else count
    block = columns.part(block, slice(count))
  is_first, is_last, is_terminal = (
    ends.flags(name, assembly.numbers(name, block.get(name, np.zeros(count))))
    for name in _MARKS
  )
  is_last = is_last | np.roll(is_first, -1)
  if 'is_first' not in block and 'discount' in block:
    is_last |= _other_ends(block, options)
  is_last[-1:] = True
  sizes = ends.from_ends('is_last', is_last)
  first = ranges.starts(sizes)
  extras, discount = block.get('extras', {}), block.get('discount')
  if 'is_terminal' in block:  # A discount beside it may be 0 at time limits.
    extras = extras if discount is None else {**extras, 'discount': discount}
    discount = ~is_terminal
  convention = conventions.LEADS_IN
  if is_stream and not options.previous_actions:
    convention = conventions.REWARD_LEADS_IN
  elif not options.previous_actions:
    _require_dummies(nest.take(block['actions'], first))
  episodes = conventions.Assembler(
    convention, dataset=options.dataset
  ).episodes(
    sizes,
    observation=block['observations'],
    action=block['actions'],
    reward=block['rewards'],
    discount=discount,
    extras=extras,
    facts={'headless': ~is_first[first]} if is_stream else {},
  )
  if headless := int(episodes.facts['headless'].sum()):
    episodes.fragments['no_head'] += headless
  yield base.Chunk(episodes, 1.0)


def _require_dummies(actions: nest.Nest) -> None:
  """Refuses first actions that may be real ones."""
  leaves = nest.flatten(actions)
  if any(np.count_nonzero(leaf) for leaf in leaves):
    habit = 'begin each episode with an action of zeros'
  elif all(leaf.dtype.kind in 'biu' for leaf in leaves):
    habit = 'store actions as floats'
  else:
    return
  raise errors.InputError(
    'Its arrays are named like those of DrQ and Dreamer, but those programs '
    f'{habit}, and it does not. If a row holds the action that led into its '
    f'observation, pass {errors.option("previous_actions=True")}. If the '
    'action leaves the observation, pass '
    f'{errors.option("previous_actions=False")}.'
  )


FORMAT = base.Format(
  'dreamer',
  'an .npz episode of DrQ, ExORL or Dreamer',
  _detect,
  _read,
  names=(*_FIELDS, *_MARKS, 'discount'),
  convention_is_open=True,
  file_per_episode=True,
)
