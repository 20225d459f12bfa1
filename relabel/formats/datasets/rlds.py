"""RLDS: a TensorFlow Datasets folder with a record for each episode.

An RLDS step is a frame: the last one holds the final observation.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import assembly, errors, fragments, nest
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.formats import base, names, support
from relabel.formats.containers import tfrecord_records
from relabel.formats.datasets import rlds_features, rlds_minari
from relabel.formats.datasets.rlds_features import STEPS

_INFO, _FEATURES, _NOTES = 'dataset_info.json', 'features.json', 'metadata.json'
_TEMPLATE = '{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}'
_FLAGS = ('is_first', 'is_last', 'is_terminal')
_SHARD_BYTES = 256 << 20
_VERSION = 1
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
    if found := glob.glob(os.path.join(glob.escape(path), below, _INFO)):
      return sorted(os.path.dirname(name) for name in found)
  return []


def _shard_name(info: Any, split: Any, index: int) -> str:
  count = len(split['shardLengths'])
  width = max(len(str(count)), 5)
  parts = {
    'DATASET': info['name'],
    'SPLIT': split['name'],
    'FILEFORMAT': 'tfrecord',
    'SHARD_INDEX': f'{index:0{width}}',
    'NUM_SHARDS': f'{count:0{width}}',
    'SHARD_X_OF_Y': f'{index:0{width}}-of-{count:0{width}}',
  }
  template = split.get('filepathTemplate') or _TEMPLATE
  return re.sub(r'{(\w+)}', lambda match: parts[match[1]], template)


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
      _Shard(_shard_name(info, split, index), name, int(records))
      for name, split in splits.items()
      if chosen in (None, name) and not _is_empty(split)
      for index, records in enumerate(split['shardLengths'])
    ]
  except rlds_minari.MALFORMED as error:
    raise support.DamageError(_INFO, repr(error)) from error
  if not splits:
    raise support.DamageError(_INFO, 'it lists no shards')
  if chosen is not None and chosen not in splits:
    raise errors.InputError(
      f'It has no split {chosen!r}. Set {errors.option("split")} to one of '
      f'{", ".join(splits)}.'
    )
  for shard in shards:
    if re.search(r'^/|://|\0|(^|/)\.\.(/|$)', shard.name):
      raise errors.InputError(
        f'{_INFO} places a shard outside the folder, at {shard.name!r:.120}. '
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
  miscount = f'{_INFO} lists {shard.records:,} records'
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


def _episodes(
  source: base.Input,
  options: base.Options,
  note: Any,
  table: dict[str, np.ndarray],
  split: str,
  first_id: int,
) -> tuple[Episodes, bool]:
  """Converts one record, and says whether it had a dummy last step."""
  is_foreign = not note
  note = None if options.columns else note
  fields = rlds_minari.restore(note, table, _VERSION) if note else {}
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
  last = _flag(steps, 'is_last', position == size - 1)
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
  if isinstance(reward, np.ndarray) and reward.shape[1:] in ((), (1,)):
    fields['reward'] = assembly.numbers('reward', reward).copy()
    fields['reward'][last] += 0  # Minus zero would mark a filler.
  discount = assembly.numbers('discount', fields['discount']).copy()
  if is_foreign and options.boundary_terminates:
    terminal |= last & (discount == 0)
  discount[:-1][terminal[1:]] = 0
  discount[last & (terminal | is_foreign)] = 1  # RLDS gives it no meaning.
  kinds = np.where(last, LAST, np.where(first, FIRST, MID)).astype(np.int32)
  after = np.where(last, FIRST, np.where(np.roll(last, -1), LAST, MID))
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
  return episodes_lib.from_split(parts, first_id), bool(is_dummy)


def _each(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  """Yields a chunk for each record."""
  folder, *others = _versions(source.path)
  if others:
    raise errors.InputError(
      f'It holds several datasets: {", ".join([folder, *others])}. Name one.'
    )
  info = rlds_minari.read_json(folder, _INFO)
  shards = _shards(info, options.split)
  features = rlds_features.parse(rlds_minari.read_json(folder, _FEATURES))
  if not any(name.startswith(STEPS) for name in features):
    raise errors.InputError(
      'It is a TensorFlow dataset, but not RLDS: its examples have no steps. '
      'Pass a dataset of episodes.'
    )
  notes = {}
  if rlds_minari.has_note(folder, _NOTES) or (
    not options.columns and os.path.exists(os.path.join(folder, _NOTES))
  ):
    notes = rlds_minari.read_json(folder, _NOTES)
  note = notes.get(rlds_minari.NOTE)
  total = sum(shard.records for shard in shards)
  done = count = late = dummies = 0
  for shard in shards:
    for table in _tables(folder, shard, features):
      episodes, is_dummy = _episodes(
        source, options, note, table, shard.split, count
      )
      dummies += is_dummy
      done, count = done + 1, count + len(episodes)
      rewards = nest.flatten(nest.take(episodes.reward, episodes.boundaries))
      late += any(column.any() for column in rewards)
      yield base.Chunk(episodes, done / max(total, done))
  if not done:
    table = {
      name: rlds_features.empty(feature, int(not name.startswith(STEPS)))
      for name, feature in features.items()
    }
    yield base.Chunk(_episodes(source, options, note, table, '', 0)[0], 1.0)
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
      'follows. It is kept on the boundary frame, and nothing learns from it. '
      'If it pays for reaching that frame, move it to the frame before.'
    )


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  return rlds_minari.gather(_each(source, options), options.chunk_bytes)


class _SplitWriter:
  """Writes the shards of one split, whose names hold their final number."""

  def __init__(self, folder: str, name: str) -> None:
    self._folder, self._name = os.path.abspath(folder), name
    self._lengths: list[int] = []
    self._bytes = 0
    self._open()

  def _draft(self, index: int) -> str:
    return os.path.join(self._folder, f'{self._name}.{index}')

  def _open(self) -> None:
    import tensorflow as tf

    self._file = tf.io.TFRecordWriter(self._draft(len(self._lengths)))
    self._lengths.append(0)

  def add(self, record: bytes) -> None:
    if self._bytes >= _SHARD_BYTES * len(self._lengths):
      self.close()
      self._open()
    self._file.write(record)
    self._lengths[-1] += 1
    self._bytes += len(record)

  def close(self) -> None:
    self._file.close()

  def finish(self, info: Mapping[str, Any]) -> dict[str, Any]:
    """Names the closed shards, and returns the split's entry in `info`."""
    split = {
      'filepathTemplate': _TEMPLATE,
      'name': self._name,
      'numBytes': str(self._bytes),
      'shardLengths': [str(length) for length in self._lengths],
    }
    for index in range(len(self._lengths)):
      name = _shard_name(info, split, index)
      os.rename(self._draft(index), os.path.join(self._folder, name))
    return split


def _place(field: str, path: str) -> tuple[str, str]:
  if field == 'facts':
    return '', path[1:]
  return STEPS, path[1:] if field == 'extras' else field + path


def _flags(episode: Episodes) -> dict[str, np.ndarray]:
  last = episode.step_type == LAST
  terminal = last & (np.roll(episode.discount, 1) == 0)
  values = (episode.step_type == FIRST, last, terminal)
  return {STEPS + k: v for k, v in zip(_FLAGS, values, strict=True)}


def _features(
  model: Episodes, schema: rlds_minari.Schema
) -> dict[str, rlds_features.Feature]:
  fields = model.frames._asdict()
  ours = nest.named({**fields, 'extras': model.extras, 'facts': model.facts})
  arrays = {stored: ours[name] for name, stored in schema.names.items()}
  return {
    name: rlds_features.choose(array.shape[1:], array.dtype)
    for name, array in {**arrays, **_flags(model)}.items()
  }


def _split_of(episode: Episodes) -> str:
  """Returns the fact `split`, if TFDS allows it as the name of one."""
  name = episode.facts['split'].tolist()[0] if 'split' in episode.facts else ''
  name = name.decode(errors='replace') if isinstance(name, bytes) else name
  is_name = isinstance(name, str) and re.fullmatch(r'[a-z]\w*', name, re.ASCII)
  return name if is_name and name != 'all' else 'train'


def _write(chunks: Iterable[Episodes], path: str) -> None:
  os.mkdir(path)
  schema = None
  splits: dict[str, _SplitWriter] = {}
  with support.tensorflow_writing(), contextlib.ExitStack() as stack:
    for chunk in chunks:
      if schema is None:
        reserved = [STEPS + flag for flag in _FLAGS]
        schema = rlds_minari.Schema(chunk, _place, reserved)
        features = _features(chunk, schema)
      for episode in chunk:
        split = _split_of(episode)
        if split not in splits:
          splits[split] = _SplitWriter(path, split)
          stack.callback(splits[split].close)
        arrays = {**schema.arrays(episode), **_flags(episode)}
        splits[split].add(rlds_features.encode(features, arrays))
    if not splits:
      splits['train'] = _SplitWriter(path, 'train')
      splits['train'].close()
  assert schema
  info: dict[str, Any] = {
    'fileFormat': 'tfrecord',
    'name': 'episodes',
    'version': '1.0.0',
  }
  info['splits'] = [writer.finish(info) for writer in splits.values()]
  rlds_minari.write_json(path, _INFO, info)
  rlds_minari.write_json(path, _FEATURES, rlds_features.describe(features))
  rlds_minari.write_json(
    path, _NOTES, {rlds_minari.NOTE: schema.note(_VERSION)}
  )
  support.left_out('RLDS', schema.lost)


FORMAT = base.Format(
  name='rlds',
  description='an RLDS folder',
  detect=lambda source: source.is_folder and bool(_versions(source.path)),
  read=_read,
  write=_write,
  folder=(_INFO, _FEATURES, _NOTES, '*.tfrecord-*-of-*'),
  is_ours=lambda path: rlds_minari.has_note(path, _NOTES),
  names=('observation', 'action', 'reward', 'discount', *_FLAGS),
  has_splits=True,
)
