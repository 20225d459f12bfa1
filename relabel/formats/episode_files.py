"""Judges the rewards of a dataset that has a file for each episode."""

import contextlib
from collections.abc import Iterable

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, conventions, names
from relabel.formats.arrays import ends, rows


def paid_only_last(paths: Iterable[str], options: base.Options) -> bool:
  """Does `conventions.paid_only_last` for all files, from rewards and marks."""
  for path in paths:
    # A file that can't be read is reported when its turn comes.
    with (
      contextlib.suppress(errors.InputError, OSError),
      contextlib.ExitStack() as stack,
    ):
      if _pays_earlier(base.Input(path, stack, options.columns), options):
        return False
  return True


def _pays_earlier(source: base.Input, options: base.Options) -> bool:
  """Says whether a file has a reward before the last row of an episode."""
  table = names.usual(rows.table_of(source), names.ALIASES)
  column = table.get('rewards')
  if column is None or not column.shape or set(column.shape[1:]) - {1}:
    return False
  count = column.rows
  marks = [np.zeros(count, bool)]
  marks += ends.find(table, count, options.columns).values()
  for name in rows.FLAGS:
    if name in table and table[name].shape in ((count,), (count, 1)):
      table[name].position = 0
      marks.append(ends.flags(name, table[name].read_all()))
  is_last = np.any(marks, axis=0)
  if options.episode_rows:
    sizes = ends.from_ends('done', is_last)
    is_last |= ends.limited(sizes, options.episode_rows)
  sizes = ends.from_ends('done', is_last)
  return not conventions.paid_only_last(column.read_all(), sizes)
