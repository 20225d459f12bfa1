"""RLDS: a TensorFlow Datasets folder with a record for each episode.

An RLDS step is a frame: the last one holds the final observation. If no
`is_last` says so and that row is paid, it may be a terminal step instead.
"""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import assembly, errors, fragments, nest
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.formats import base, conventions, names, support
from relabel.formats.arrays import trajectories
from relabel.formats.containers import texts, tfrecord_records
from relabel.formats.datasets import rlds_features, rlds_minari, rlds_writer
from relabel.formats.datasets.rlds_features import STEPS
from relabel.formats.datasets.rlds_writer import FEATURES, INFO, NOTES, VERSION

_LAYOUT = (
  *('alternativeFileFormats', 'fileFormat', 'disableShuffling', 'splits'),
  *('configName', 'moduleName', 'name', 'version'),
)


class _Shard(NamedTuple):
  name: str
  split: str
  records: int


def _versions(path: str) -> list[str]:
  """Returns the dataset at `path`, or else its `[CONFIG/]VERSION` folders."""
  for below in ('', '[0-9]*.*.*', '*/[0-9]*.*.*'):
    if found := glob.glob(os.path.join(glob.escape(path), below, INFO)):
      return sorted(os.path.dirname(name) for name in found)
  return []


def _is_empty(split: Any) -> bool:
  """Says whether a split has no records. Its JSON omits what is 0 or empty."""
  counts = [*split.get('shardLengths', ()), split.get('numBytes', 0)]
  counts.append(split.get('statistics', {}).get('numExamples', 0))
  return not any(int(count) for count in counts)


def _shards(info: Any, chosen: str | None) -> list[_Shard]:
  storage = info.get('fileFormat', 'tfrecord')
  if 'tfrecord' not in f'{storage} {info.get("alternativeFileFormats")}':
    raise errors.InputError(
      f'Its shards are stored as {storage!r:.40}, and only tfrecord is read. '
      'Read them with tfds.builder_from_directory(path).as_data_source(), and '
      'write them to a new folder with tfds.core.SequentialWriter.'
    )
  try:
    splits = {str(split['name']): split for split in info.get('splits', ())}
    shards = [
      _Shard(rlds_writer.shard_name(info, split, index), name, int(records))
      for name, split in splits.items()
      if chosen in (None, name) and not _is_empty(split)
      for index, records in enumerate(split['shardLengths'])
    ]
  except rlds_minari.MALFORMED as error:
    raise support.DamageError(INFO, repr(error)) from error
  if not splits:
    raise support.DamageError(INFO, 'it lists no shards')
  if chosen is not None and chosen not in splits:
    raise errors.InputError(
      f'It has no split {chosen!r}. Set {errors.option("split")} to one of '
      f'{", ".join(splits)}.'
    )
  for shard in shards:
    if re.search(r'^/|://|\0|(^|/)\.\.(/|$)', shard.name):
      raise errors.InputError(
        f'{INFO} places a shard outside the folder, at {shard.name!r:.120}. '
        'Move it in, and correct filepathTemplate.'
      )
  return shards


def _tables(
  folder: str, shard: _Shard, features: Mapping[str, rlds_features.Feature]
) -> Iterator[dict[str, np.ndarray]]:
  """Yields the arrays of each record, and checks their number."""
  path = os.path.join(folder, shard.name)
  if not os.path.isfile(path):
    raise support.DamageError(shard.name, 'the file is missing')
  reader = tfrecord_records.Reader(path)
  miscount = f'{INFO} lists {shard.records:,} records'
  try:
    for batch in reader.batches(1) if reader.size else ():
      if reader.count == shard.records:
        raise reader.damage(miscount)
      try:
        table = rlds_features.decode(features, bytes(np.asarray(batch)[0]))
      except ValueError as error:
        raise reader.damage(str(error)) from error
      reader.accept(batch)
      yield table
    if reader.count != shard.records:
      raise reader.damage(miscount)
  except support.DamageError as error:
    place, cause = error.args
    raise support.DamageError(f'{place} of {shard.name}', cause) from error


def _flag(steps: dict[str, Any], name: str, default: np.ndarray) -> np.ndarray:
  return assembly.numbers(name, steps.pop(name, default)) != 0


def _ends_in_dummy(observation: nest.Nest) -> bool:
  """Says whether the last observation, and no other, is all zeros."""
  leaves = [x for x in nest.flatten(observation) if x.dtype.kind in 'biuf']
  if not leaves or len(leaves[0]) < 2 or any(x[-1].any() for x in leaves):
    return False
  is_real = [x[:-1].any(axis=tuple(range(1, x.ndim))) for x in leaves]
  return bool(np.any(is_real, axis=0).all())


def _paid_only_last(
  folder: str,
  shards: list[_Shard],
  features: Mapping[str, rlds_features.Feature],
  name: str,
) -> bool:
  """Says whether the rewards, in the feature `name`, lie only in last rows."""
  with contextlib.suppress(support.DamageError):  # The reading meets it too.
    return all(
      conventions.paid_only_last(table[name])
      for shard in shards
      for table in _tables(folder, shard, {name: features[name]})
    )
  return True


def _episodes(
  source: base.Input,
  options: base.Options,
  note: Any,
  table: dict[str, np.ndarray],
  split: str,
  first_id: int,
  paid_only_last: Callable[[], bool],
) -> tuple[Episodes, bool, bool]:
  """Converts one record.

  Returns:
    Its episodes, whether it had a dummy last step, and whether it had a reward
    that belongs to no move.
  """
  is_foreign = not note
  note = None if options.columns else note
  fields = rlds_minari.restore(note, table, VERSION) if note else {}
  in_steps = {
    name.removeprefix(STEPS): table.pop(name)
    for name in list(table)
    if name.startswith(STEPS)
  }
  steps = rlds_minari.nested(source.renamed(in_steps))
  if 'observation' not in {**fields, **steps}:
    raise errors.InputError(
      f'Its steps have no observation, only {", ".join(steps)}. Map one of '
      f"them with {errors.option('columns=')}{{'observation': NAME}}."
    )
  size = len(nest.flatten((steps, fields.get('discount', ())))[0])
  position = np.arange(size)
  first = _flag(steps, 'is_first', position == 0)
  is_closed = 'is_last' in steps
  last = _flag(steps, 'is_last', position == size - 1)
  is_closed &= bool(last[-1:].any())
  terminal = _flag(steps, 'is_terminal', position < 0)
  last[-1:] |= terminal[-1:]

  facts = rlds_minari.as_facts(table)
  if not note:
    if 'split' in facts:
      facts['stored_split'] = facts['split']
    facts['split'] = np.array([split], object)
    if 'reward' not in steps:
      facts[assembly.UNSCORED] = np.ones(1, bool)
    fields = {
      'observation': steps.pop('observation'),
      'action': steps.pop('action', ()),
      'policy_info': (),
      'reward': steps.pop('reward', np.zeros(size)),
      'discount': steps.pop('discount', np.ones(size)),
    }
  facts.update(fields.pop('facts', {}))
  extras = {**names.as_extras(steps), **fields.pop('extras', {})}
  reward = fields['reward']
  ends_in_step = False
  if isinstance(reward, np.ndarray) and reward.shape[1:] in ((), (1,)):
    fields['reward'] = assembly.numbers('reward', reward).copy()
    fields['reward'][last] += 0  # Minus zero would mark a filler.
    ends_in_step = bool(
      is_foreign
      and not is_closed
      and reward[-1:].any()
      and not _ends_in_dummy(fields['observation'])
      and (terminal[-1] or paid_only_last())
    )
  unused = last | (position == size - 1)
  if ends_in_step:
    last[-1] = terminal[-1] = unused[-1] = False
  is_late = any(column[unused].any() for column in nest.flatten(reward))
  discount = assembly.numbers('discount', fields['discount']).copy()
  if is_foreign and options.boundary_terminates:
    terminal |= last & (discount == 0)
  discount[:-1][terminal[1:]] = 0
  discount[last & (terminal | is_foreign)] = 1  # RLDS gives it no meaning.
  kinds = np.where(last, LAST, np.where(first, FIRST, MID)).astype(np.int32)
  after = np.where(last, FIRST, np.where(np.roll(last, -1), LAST, MID))
  if ends_in_step:
    after[-1], discount[-1] = LAST, 0
  frames = Frames(
    **{**fields, 'discount': discount},
    step_type=kinds,
    next_step_type=after.astype(np.int32),
  )
  is_dummy = (
    is_foreign
    and options.columns.get('is_last') != 'is_last'
    and last[-1:].any()
    and _ends_in_dummy(frames.observation)
  )
  if is_dummy:
    size -= 1
    frames, extras = nest.take((frames, extras), np.arange(size))
  parts = fragments.split(
    frames,
    np.array([size]),
    extras=extras,
    boundary_terminates=options.boundary_terminates,
  )
  if is_foreign:  # Where a step became the boundary, its action is real.
    rows = parts.origin + parts.lengths - 1 - parts.facts['filler']
    actions = nest.flatten(parts.frames.action), nest.flatten(frames.action)
    for ours, stored in zip(*actions, strict=True):
      ours[parts.lengths.cumsum() - 1] = stored[rows]
  for name, column in facts.items():
    column = column.repeat(len(parts.lengths), axis=0)
    met = parts.facts.get(name)
    parts.facts[name] = column if met is None else column | met
  return episodes_lib.from_split(parts, first_id), bool(is_dummy), is_late


def _each(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  """Yields a chunk for each record."""
  folder, *others = _versions(source.path)
  if others:
    raise errors.InputError(
      f'It holds several datasets: {", ".join([folder, *others])}. Name one.'
    )
  info = rlds_minari.read_json(folder, INFO)
  shards = _shards(info, options.split)
  features = rlds_features.parse(rlds_minari.read_json(folder, FEATURES))
  if not any(name.startswith(STEPS) for name in features):
    raise errors.InputError(
      'It is a TensorFlow dataset, but not RLDS: its examples have no steps. '
      'Pass a dataset of episodes.'
    )
  notes = {}
  if rlds_minari.has_note(folder, NOTES) or (
    not options.columns and os.path.exists(os.path.join(folder, NOTES))
  ):
    notes = rlds_minari.read_json(folder, NOTES)
  note = notes.get(rlds_minari.NOTE)
  total = sum(shard.records for shard in shards)
  done = count = late = dummies = 0
  recent = texts.Recent()
  reward = STEPS + options.columns.get('reward', 'reward')
  survey = functools.cache(
    lambda: _paid_only_last(folder, shards, features, reward)
  )
  for shard in shards:
    for table in _tables(folder, shard, features):
      episodes, is_dummy, is_late = _episodes(
        source, options, note, table, shard.split, count, survey
      )
      for column in nest.flatten(trajectories.as_fields(episodes)):
        if column.dtype.hasobject:
          column[...] = texts.convert(column, recent.shared)
      dummies += is_dummy
      done, count = done + 1, count + len(episodes)
      late += is_late
      yield base.Chunk(episodes, done / max(total, done))
  if not done:
    table = {
      name: rlds_features.empty(feature, int(not name.startswith(STEPS)))
      for name, feature in features.items()
    }
    yield base.Chunk(
      _episodes(source, options, note, table, '', 0, survey)[0], 1.0
    )
  if options.converting:
    rlds_minari.warn_of_metadata({**info, **notes}, _LAYOUT)
  if dummies:
    errors.warn(
      f'{dummies:,} episodes end in an observation of all zeros. That step is '
      'taken for a dummy and left out, so it is never a goal. If the zeros are '
      'a real state, pass '
      + errors.option(
        "columns={'is_last': 'is_last'}.", '--columns=is_last=is_last.'
      )
    )
  if late and not note:
    errors.warn(
      f'{late:,} episodes have a reward on their last RLDS step, which no move '
      'follows, so nothing learns from it. If it pays for reaching that step, '
      'move it to the step before.'
    )


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  return rlds_minari.gather(_each(source, options), options.chunk_bytes)


FORMAT = base.Format(
  name='rlds',
  description='an RLDS folder',
  detect=lambda source: source.is_folder and bool(_versions(source.path)),
  read=_read,
  write=rlds_writer.write,
  folder=(INFO, FEATURES, NOTES, '*.tfrecord-*-of-*'),
  is_ours=lambda path: rlds_minari.has_note(path, NOTES),
  names=('observation', 'action', 'reward', 'discount', *rlds_writer.FLAGS),
  has_splits=True,
)
