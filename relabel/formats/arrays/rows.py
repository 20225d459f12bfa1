"""Tables with a row for each step, and flags at the ends of episodes."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.formats import base, columns, conventions, names, support
from relabel.formats.arrays import autoreset, ends
from relabel.formats.containers import hdf5

# Nests of columns, or of some of their rows, by the names of D4RL. `seam` is
# true in the last row of each environment of a vector environment, and `limit`
# where only `Options.episode_rows` ends an episode.
Fields = dict[str, Any]
FLAGS = ('terminals', 'timeouts', 'done')
_NUMBERS = (*FLAGS, 'rewards', 'valids')


def table_of(source: base.Input) -> columns.Table:
  """Returns the columns of an HDF5 file, `.npz` or pickle, able to rewind."""
  if source.head.startswith(hdf5.SIGNATURE):
    return hdf5.open_table(source)
  if not source.head.startswith(b'PK'):
    return dict(source.table)
  opened = [source.table]  # An archive is read forwards, so it is opened anew.

  def rewinding(name: str, column: columns.Column) -> columns.Column:
    turn = 0

    def fetch(start: int, stop: int) -> np.ndarray:
      nonlocal turn
      turn += start < opened[turn][name].position
      if turn == len(opened):
        again = base.Input(source.path, source.stack, source.mapping)
        opened.append(again.table)
      return opened[turn][name].read(stop - start)

    if not column.shape:
      return column
    return columns.Column(column.shape, column.dtype, fetch)

  return {name: rewinding(name, c) for name, c in source.table.items()}


def environments(table: columns.Table) -> tuple[int, ...]:
  """Returns (time, environments) if the marks have two such axes, else ()."""
  seen = [v for k, v in table.items() if k.startswith('obs')]
  is_one = all(len(c.shape) > 2 and c.shape[1] == 1 for c in seen)
  for name in (*names.spellings(*FLAGS), 'episode_starts'):
    shape = table[name].shape if name in table else ()
    if len(shape) > 1 and (shape[1] > 1 or is_one):
      return shape[:2]
  return ()


def _by_environment(
  table: columns.Table, outer: tuple[int, ...]
) -> columns.Table:
  """Lays the environments end to end, for which it reads the whole table."""
  result = dict(table)
  for name, column in table.items():
    root, slash, rest = name.partition('/')
    arrays = {}
    if column.shape[:2] == outer:
      arrays[name] = column.read_all()
    elif root == 'observations' and column.shape[:2] == (
      outer[0] + 1,
      outer[1],
    ):
      whole = column.read_all()
      arrays[name] = whole[:-1]
      if 'next_observations' not in columns.roots(table):
        arrays[f'next_observations{slash}{rest}'] = whole[1:]
    for key, array in arrays.items():
      flat = array.swapaxes(0, 1).reshape(np.prod(outer), *array.shape[2:])
      result[key] = columns.Column.of(flat)
  return result


def fields(table: columns.Table, options: base.Options) -> Fields:
  """Returns checked nests of columns, with all unknown ones under `extras`."""
  require(columns.nested(table), ('observations', 'actions'))
  outer = environments(table)
  if outer and options.autoreset:
    table = _by_environment(table, outer)
  elif outer and outer[1] > 1:
    raise errors.InputError(
      f'Its marks have the shape {outer}, but must hold one number for each '
      f'step, with all episodes end to end. {vector_advice()} '
      + _episodes_advice()
    )
  known = {*names.STEPS, 'done'}
  if columns.roots(table) & {'next_observations', 'terminals'}:
    known.add('valids')
  found = {k: v for k, v in columns.nested(table).items() if k in known}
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
        '[steps] or [steps, 1], with all episodes end to end. '
        + _episodes_advice()
      )
  lead = (*numbers, 'observations')[0]
  count = columns.first(found[lead]).rows
  columns.check_rows(found, (count,), lead)
  if 'next_observations' in found:
    check_types(found)
  marks = ends.find(table, count, options.columns)
  if marks.keys() - {'done'}:
    found['done'] = columns.Column.of(np.any(list(marks.values()), axis=0))
  if 'dones' in marks and 'timeouts' in found and 'terminals' not in found:
    is_limit = _whole_flags(found, options, 'timeouts')  # Stable Baselines 3.
    found['terminals'] = columns.Column.of(marks['dones'] & ~is_limit)
  if outer and options.autoreset:
    found['seam'] = columns.Column.of(np.arange(1, count + 1) % outer[0] == 0)
    _check_axes(_whole_flags(found, options, *FLAGS).reshape(outer[::-1]))
  names.warn_of_marks(n for n in table if n not in known and n not in marks)
  rest = {k: v for k, v in table.items() if k not in marks or v.rows == count}
  spare = columns.nested(columns.spare(rest, known, (count,)))
  return {**found, 'extras': names.as_extras(spare)}


def _check_axes(is_end: np.ndarray) -> None:
  """Takes [environments, time], and refuses what is [time, episodes]."""
  if min(is_end.shape) > 1 and is_end[-1].all() and not is_end[:-1].all():
    raise errors.InputError(
      'Read as [time, environments], every row of its last environment is an '
      f'end. Leave {errors.option("autoreset")} out. {_episodes_advice()}'
    )


def require_ends(
  table: columns.Table, found: Fields, options: base.Options
) -> None:
  """Refuses a table from which `fields` found no ends, and says why."""
  if found.keys().isdisjoint(FLAGS) and not options.episode_rows:
    count = columns.first(found['actions']).rows
    ends.find(table, count, list(filter(names.is_mark, table)))
    raise errors.InputError(
      'It has no terminals, only '
      f'{", ".join(list(columns.nested(table))[:20])}, so the ends of episodes '
      f'are unknown. {names.mark_advice()}. For episodes of one length, pass '
      f'{errors.option("episode_rows=")}.'
    )


def require(found: Mapping[str, Any], needed: Sequence[str]) -> None:
  if missing := [name for name in needed if name not in found]:
    raise errors.InputError(
      f'It has no {", ".join(missing)}, only {", ".join(list(found)[:20])}. '
      f'This format needs {", ".join(needed)}; map other names with '
      f'{errors.option("columns=")}.'
    )


def check_types(found: Fields) -> None:
  """Checks that next observations are of the same kind as observations."""
  now, after = found['observations'], found['next_observations']
  if problem := nest.differences(
    nest.row_types({'next_observations': after}),
    nest.row_types({'next_observations': now}),
  ):
    raise errors.InputError(
      f'{problem} in observations. Save both with the same shapes and dtypes.'
    )
  for ours, theirs in zip(nest.flatten(now), nest.flatten(after), strict=True):
    if theirs.dtype.itemsize > ours.dtype.itemsize:
      raise errors.InputError(
        'next_observations holds wider text than observations. Save both with '
        'the same dtype.'
      )


def flags(block: Fields, name: str) -> np.ndarray:
  """[rows], a column of 0 and 1; all false if there is none of that name."""
  if name not in block:
    return np.zeros(len(columns.first(block['actions'])), bool)
  return ends.flags(name, block[name])


def marked(block: Fields) -> np.ndarray:
  """[rows], whether the file says that an episode ends there."""
  return np.any([flags(block, name) for name in FLAGS], axis=0)


def _whole_flags(
  found: Fields, options: base.Options, *keys: str
) -> np.ndarray:
  """[rows], whether any of these columns is 1. It rewinds them."""
  result = np.zeros(columns.first(found['actions']).rows, bool)
  for key in found.keys() & keys:
    at = 0
    with contextlib.suppress(support.DamageError):  # The reading will meet it.
      for block, _ in columns.blocks(found[key], options.chunk_bytes):
        result[at : at + len(block)] |= ends.flags(key, block)
        at += len(block)
    found[key].position = 0
  return result


def _limited(found: Fields, options: base.Options) -> tuple[Fields, np.ndarray]:
  """Applies the time limit. Also returns the rows of episodes without it."""
  is_end = _whole_flags(found, options, *FLAGS)
  sizes = ends.from_ends('done', is_end | _whole_flags(found, options, 'seam'))
  if options.episode_rows:
    is_limit = ends.limited(sizes, options.episode_rows)
    found = {**found, 'done': columns.Column.of(is_end | is_limit)}
    found['limit'] = columns.Column.of(is_limit & ~is_end)
  return found, sizes


def _survey(
  found: Fields, options: base.Options
) -> tuple[Fields, autoreset.Resets]:
  """Applies the time limit, and finds out what lies at the ends."""
  found, sizes = _limited(found, options)
  seam = _whole_flags(found, options, 'seam')
  terminal = _whole_flags(found, options, 'terminals')
  is_end = _whole_flags(found, options, *FLAGS)
  with contextlib.suppress(support.DamageError):  # The reading will meet it.
    if not autoreset.warn_of_turns(found, options) and found.keys().isdisjoint(
      ('timeouts', 'done', 'next_observations')
    ):
      autoreset.warn_of_time_limit(found, sizes, options)
    return found, autoreset.judge(found, is_end, terminal, seam, options)
  return found, autoreset.stated(options.autoreset)


def _cuts(
  block: Fields, resets: autoreset.Resets
) -> tuple[np.ndarray, np.ndarray]:
  """Returns two of [rows]: whether it is a last step, and whether no step."""
  is_last, seam = marked(block), flags(block, 'seam')
  breaks = seam.copy()
  if 'next_observations' in block:
    breaks[:-1] |= autoreset.jumps(block)
  skipped = np.zeros_like(is_last)
  if resets.own_row:
    skipped[1:] = (is_last & ~breaks)[:-1] & ~is_last[1:]
  if 'valids' in block:
    skipped |= ~flags(block, 'valids')
  is_last |= breaks
  is_last[:-1] |= skipped[1:]
  is_last[-1:] = True
  return is_last & ~skipped, skipped


def convention_of(options: base.Options) -> conventions.Convention:
  """Returns what the rows of plain arrays mean, which only the user knows."""
  return (
    conventions.LEADS_IN if options.previous_actions else conventions.LEAVES
  )


def refuse_leading_in(convention: conventions.Convention) -> None:
  """Raises unless the convention suits rows that have next observations."""
  if convention.leads_in:
    raise errors.InputError(
      'Each of its actions is read as leading into the observation of its row, '
      'but it also has next observations. Map those to extras/NAME with '
      f'{errors.option("columns=")}.'
    )


def _paid_only_last(
  found: Fields, options: base.Options, resets: autoreset.Resets
) -> bool:
  """Does `conventions.paid_only_last` for a whole table, and rewinds it."""
  is_last = _whole_flags(found, options, *FLAGS, 'seam')
  if 'valids' in found:
    is_last[:-1] |= ~_whole_flags(found, options, 'valids')[1:]
  is_last[-1:] = True
  is_free = is_last | (np.roll(is_last, 1) & resets.own_row)
  at = 0
  try:
    with contextlib.suppress(support.DamageError):  # The reading will meet it.
      for block, _ in columns.blocks(found['rewards'], options.chunk_bytes):
        if block[~is_free[at : at + len(block)]].any():
          return False
        at += len(block)
    return True
  finally:
    columns.rewind(found['rewards'])


def read(
  found: Fields,
  options: base.Options,
  *,
  convention: conventions.Convention | None = None,
  resets: autoreset.Resets | None = None,
  keeps_actions: bool = False,
  copied: Sequence[str] = (),
  facts: Mapping[str, np.ndarray] | None = None,
) -> Iterator[base.Chunk]:
  """Cuts rows into episodes.

  Args:
    found: From `fields`. An episode terminated if its last row is in
      `terminals`.
    options: How to read.
    convention: What a row means, if the format says so.
    resets: What lies at the ends, if the format says so.
    keeps_actions: Whether a last row that becomes a boundary keeps its action.
    copied: The fields that are also kept as extras.
    facts: Arrays with a row for each episode.

  Yields:
    The chunks.
  """
  convention = convention or convention_of(options)
  if 'next_observations' in found:
    refuse_leading_in(convention)
  if convention.leads_in:
    found = _limited(found, options)[0]
  elif resets is None and not convention.has_dummy:
    found, resets = _survey(found, options)
  known = resets or autoreset.Resets()
  may_lose = convention == conventions.LEAVES and 'rewards' in found
  only_last = may_lose and _paid_only_last(found, options, known)
  assembler = conventions.Assembler(
    convention, lambda: only_last, options.dataset
  )

  def may_cut(block: Fields) -> np.ndarray:
    is_last, skipped = _cuts(block, known)
    return (is_last | skipped)[:-1] & ~skipped[1:]

  lead = columns.first(found['actions'])
  count = met = 0
  for block, rest in columns.blocks(found, options.chunk_bytes, may_cut):
    is_last, skipped = _cuts(block, known)
    last = is_last.nonzero()[0]
    is_marked = marked(block)[last]
    terminated = flags(block, 'terminals')[last]
    truncated = (flags(block, 'timeouts') | flags(block, 'limit'))[last]
    unclosed = is_marked & np.where(
      terminated, known.hides_terminal, known.hides_truncated
    )
    final, counts = None, collections.Counter(no_step=int(skipped.sum()))
    if 'next_observations' in block:
      final = nest.take(block.pop('next_observations'), last)
      is_jump = ~is_marked & ~flags(block, 'seam')[last]
      is_jump &= ~np.append(skipped[1:], not len(flags(rest, 'seam')))[last]
      counts['jump'] = int(is_jump.sum())
    elif known.own_row:
      after = np.minimum(last + 1, len(skipped) - 1)
      final = nest.take(block['observations'], after)
      unclosed |= ~skipped[after]
    if skipped.any():
      block = nest.take(block, (~skipped).nonzero()[0])
    sizes = ends.from_ends('done', is_last[~skipped])
    episodes = assembler.episodes(
      sizes,
      observation=block['observations'],
      final_observation=final,
      unclosed=unclosed,
      action=block['actions'],
      reward=block.get('rewards'),
      terminated=terminated,
      truncated=truncated,
      extras={**{name: block[name] for name in copied}, **block['extras']},
      facts={k: v[met : met + len(last)] for k, v in (facts or {}).items()},
      first_id=count,
      keeps_actions=keeps_actions,
    )
    episodes.fragments += counts
    count, met = count + len(episodes), met + len(last)
    yield base.Chunk(episodes, lead.position / max(lead.rows, 1))


def vector_advice() -> str:
  return (
    'If the arrays are [time, environments, ...], pass '
    f'{errors.option("autoreset=")}next_step, same_step or disabled, as the '
    'vector environment had it.'
  )


def _episodes_advice() -> str:
  return (
    'If the arrays are [episodes, time, ...], map the observations to obs and '
    f'the actions to acs with {errors.option("columns=")}.'
  )
