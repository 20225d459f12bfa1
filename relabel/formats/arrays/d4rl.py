"""D4RL's HDF5 files, and the same columns in an `.npz` or a pickle.

D4RL's rows follow `conventions.LEAVES`. Many other programs use its column
names, so `Options.previous_actions` may say otherwise.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, names, support
from relabel.formats.arrays import ends, rows, transitions
from relabel.formats.containers import hdf5


def _detect(source: base.Input) -> bool:
  is_hdf5 = source.head.startswith(hdf5.SIGNATURE)
  return is_hdf5 or 'observations' in columns.roots(source.table)


def _marks_success(table: rows.Fields, options: base.Options) -> bool:
  """Says whether `terminals` only repeats the rewards, and ends no episode.

  So it is in AntMaze, where the ant walks on after it has reached the goal.
  That shows in a run of ones, or in `infos/goal`.
  """
  if 'rewards' not in table or 'terminals' in options.columns:
    return False
  pair = {name: table[name] for name in ('terminals', 'rewards')}
  has_mark, has_run, before = False, False, np.zeros(0, bool)
  with contextlib.suppress(support.DamageError):  # The reading will meet it.
    for block, _ in columns.blocks(pair, options.chunk_bytes):
      marks = rows.flags(block, 'terminals')
      if not np.array_equal(marks, block['rewards'].reshape(-1)):
        return False
      before = np.append(before[-1:], marks)
      has_run |= bool((before[1:] & before[:-1]).any())
      has_mark |= bool(marks.any())
  infos = table['extras'].get('infos')
  has_goal = isinstance(infos, dict) and 'goal' in infos
  if has_run or (has_goal and 'timeouts' in table):
    return True
  if has_mark and 'timeouts' in table:
    errors.warn(
      'terminals equals rewards, and is read as terminations. With '
      f'{errors.option("columns=")}, map terminals to terminals to confirm '
      'that, or to extras/terminals if episodes go on after a success.'
    )
  return False


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  table = names.usual(rows.table_of(source), names.STEPS)
  if 'next_observations' in columns.roots(table):
    return transitions.read(table, options)
  found = rows.fields(table, options)
  rows.require_ends(table, found, options)
  # Whichever way the values are read, shards must get the same fields.
  copied = ['terminals'] if {'terminals', 'rewards'} <= found.keys() else []
  is_success = 'terminals' in table and _marks_success(found, options)
  columns.rewind(found)
  if not is_success:
    return rows.read(found, options, copied=copied)
  terminals = found['extras']['terminals'] = found.pop('terminals')
  if found.keys().isdisjoint(rows.FLAGS) and not options.episode_rows:
    errors.warn(
      'terminals equals rewards and comes in runs, so it marks success. With '
      'no timeouts, episodes end where a run does. Check them for jumps, or '
      f'give the time limit with {errors.option("episode_rows=")}.'
    )
    marks = ends.flags('terminals', terminals.read_all())
    marks[:-1] &= ~marks[1:]
    found['terminals'], terminals.position = columns.Column.of(marks), 0
  return rows.read(found, options)


FORMAT = base.Format(
  'd4rl',
  "a table of steps like D4RL's",
  _detect,
  _read,
  names=(*names.WITH_MARKS, 'infos'),
  finds_ends=True,
  convention_is_open=True,
)
