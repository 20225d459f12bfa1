"""Stable Baselines' experts, and `imitation`'s rollouts in both forms."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy

from relabel.episodes import errors, nest
from relabel.formats import base, columns, conventions, names, support
from relabel.formats.arrays import ends, episodic, rows
from relabel.formats.containers import arrow, npz, pickles
from relabel.formats.datasets import rlds_minari

_EXPERT = {'obs', 'actions', 'episode_starts', 'episode_returns'}
_SAVED = {'obs', 'acts', 'terminal'}
_ROLLOUTS = {*_SAVED, 'indices'}
_INFO = 'dataset_info.json'
_TRUNCATED = 'TimeLimit.truncated'


def _read_expert(
  source: base.Input, options: base.Options
) -> Iterator[base.Chunk]:
  table = names.usual(rows.table_of(source), names.ALIASES)
  returns, starts = table['episode_returns'], table['episode_starts']
  steps = columns.first(columns.nested(table)['actions']).rows
  columns.check_rows({'episode_starts': starts}, (steps,), 'actions')
  count = len(ends.from_starts('episode_starts', starts.read_all()))
  starts.position = 0
  facts = {}
  # Only the starts may cut episodes, if a return is to stay with its own.
  if (
    returns.shape[:1] == (count,)
    and columns.roots(table).isdisjoint((*rows.FLAGS, 'next_observations'))
    and not options.episode_rows
  ):
    facts['episode_returns'] = table.pop('episode_returns').read_all()
  found = rows.fields(table, options)
  return rows.read(
    found,
    options,
    convention=conventions.LEAVES,
    keeps_actions=True,
    facts=facts,
  )


def _is_saved_dataset(source: base.Input) -> bool:
  """Tells the folder of Hugging Face's `save_to_disk`, with rollouts in it."""
  if not os.path.isfile(os.path.join(source.path, 'state.json')):
    return False
  with contextlib.suppress(support.DamageError):
    features = rlds_minari.read_json(source.path, _INFO).get('features')
    return isinstance(features, dict) and features.keys() >= _SAVED
  return False


def _read_folder(
  source: base.Input, options: base.Options
) -> Iterator[base.Chunk]:
  """Each row is an episode. Its infos stay text: jsonpickle may run code."""
  with support.reading('state.json'):
    files = rlds_minari.read_json(source.path, 'state.json')['_data_files']
    leaves = [os.path.basename(file['filename']) for file in files]
  held = arrow.mapped(os.path.join(source.path, leaf) for leaf in leaves)
  with support.reading('its columns'):
    terminal = arrow.array('terminal', held['terminal'].combine_chunks())
    table = {'terminal': columns.Column.of(terminal)}
    for key in held.drop_columns('terminal').column_names:
      table[key] = arrow.flattened(key, held[key])
    steps, seen = (arrow.lengths(held[key]) for key in ('acts', 'obs'))
  if (seen != steps + 1).any():
    raise errors.InputError('Each episode needs one more row of obs than acts.')
  table['indices'] = columns.Column.of(steps.cumsum()[:-1])
  if options.converting:
    info = rlds_minari.read_json(source.path, _INFO)
    stated = {key: value for key, value in info.items() if value}
    rlds_minari.warn_of_metadata(stated, ['features'])
  return _read_rollouts(source.renamed(table), options)


def _read_archive(
  source: base.Input, options: base.Options
) -> Iterator[base.Chunk]:
  table, name = dict(source.table), f'infos/{_TRUNCATED}'
  is_sparse = name in table and not table[name].shape
  if is_sparse and npz.has_arrays(source.path, 'infos'):
    # Gym puts the key into last steps only, which makes no regular column.
    with (
      zipfile.ZipFile(source.path) as archive,
      archive.open('infos.npy') as file,
    ):
      if npy.read_magic(file) == (1, 0):
        npy.read_array_header_1_0(file)
      else:
        npy.read_array_header_2_0(file)
      infos = pickles.loads(file.read())
    table[name] = columns.Column.of(np.array([*map(_says_truncated, infos)]))
  return _read_rollouts(table, options)


def _read_rollouts(
  table: columns.Table, options: base.Options
) -> Iterator[base.Chunk]:
  """`indices` cuts the steps, and each episode has one more observation."""
  if options.autoreset:
    errors.warn(
      f'It gives its episodes, so {errors.option("autoreset")} plays no part.'
    )
  table = names.usual(table, names.FIELDS)
  rows.require(
    columns.nested(table), ('observations', 'actions', 'indices', 'terminal')
  )
  cuts = table.pop('indices').read_all()
  terminal = ends.flags('terminal', table.pop('terminal').read_all())
  found = {k: v for k, v in columns.nested(table).items() if k in names.FIELDS}
  total = columns.first(found['actions']).rows
  sizes = ends.from_stops('indices', np.append(cuts, total), total)
  if len(terminal) != len(sizes):
    raise errors.InputError(
      f'terminal needs a value for each of the {len(sizes):,} episodes.'
    )
  seen = {'observations': found.pop('observations')}
  columns.check_rows(seen, (total + len(sizes),), 'acts with its ends')
  columns.check_rows(found, (total,), 'acts')
  terminal &= ~_timed_out(table, sizes)
  rest = columns.nested(columns.spare(table, {*seen, *found}, (total,)))
  found['extras'] = names.as_extras(rest)
  is_limit = len(sizes) > 1 and terminal.all() and (sizes == sizes[0]).all()
  if is_limit and not options.episode_rows:
    errors.warn(
      f'Every episode is terminal after {sizes[0]:,} steps, which looks like a '
      'time limit. They are read as terminations, as stored. To read them as '
      f'truncations, pass {errors.option("episode_rows=")}{sizes[0]}.'
    )
  terminal &= sizes != options.episode_rows
  width = sum(column.row_bytes for column in nest.flatten([seen, found]))
  chunk = sizes.cumsum() * width // options.chunk_bytes
  assembler, first = conventions.Assembler(conventions.LEAVES), 0
  for count in ends.from_indices('chunk', chunk):
    part = slice(first, first + count)
    steps = int(sizes[part].sum())
    block = _take(found, steps)
    episodes = assembler.episodes(
      sizes[part],
      observation=_take(seen['observations'], steps + count),
      action=block['actions'],
      reward=block.get('rewards'),
      terminated=terminal[part],
      extras=block['extras'],
      first_id=first,
    )
    first += int(count)
    yield base.Chunk(episodes, first / len(sizes))


def _timed_out(table: columns.Table, sizes: np.ndarray) -> np.ndarray:
  """Returns [episodes], whether the last step's info names a time limit.

  imitation sets `terminal` wherever the environment was done, for any reason.
  It leaves the column of infos in `table`, ready to be read again.
  """
  name = f'infos/{_TRUNCATED}' if f'infos/{_TRUNCATED}' in table else 'infos'
  column, last = table.get(name), sizes.cumsum() - 1
  if column is None or column.shape != (sizes.sum(),):
    return np.zeros(len(sizes), bool)
  values = column.read_all()
  table[name] = columns.Column.of(values)
  if name != 'infos':
    return ends.flags(name, values[last])
  return np.array([_says_truncated(text) for text in values[last]], bool)


def _says_truncated(info: object) -> bool:
  """Takes a dictionary, or its text, which is read as plain JSON."""
  if isinstance(info, str | bytes):
    with contextlib.suppress(ValueError, RecursionError):
      info = json.loads(info)
  flag = info.get(_TRUNCATED) if isinstance(info, dict) else None
  return isinstance(flag, bool | np.bool_) and bool(flag)


def _take(fields: nest.Nest, count: int) -> nest.Nest:
  return nest.map(lambda column: column.read(count), fields)


STABLE_BASELINES = base.Format(
  'stable_baselines',
  "a Stable Baselines expert's .npz",
  lambda source: (
    {'episode_starts', 'episode_returns'} <= source.table.keys()
    and columns.roots(source.table) >= _EXPERT
  ),
  _read_expert,
  names=(*episodic.NAMES, 'episode_returns'),
  finds_ends=True,
)
IMITATION = base.Format(
  'imitation',
  "imitation's rollouts",
  lambda source: (
    {'indices', 'terminal'} <= source.table.keys()
    and columns.roots(source.table) >= _ROLLOUTS
  ),
  _read_archive,
  names=(*names.spellings(*names.FIELDS), 'indices', 'terminal', 'infos'),
  finds_ends=True,
)
IMITATION_FOLDER = IMITATION._replace(
  description="imitation's folder", detect=_is_saved_dataset, read=_read_folder
)
