"""Writes an RLDS dataset that TensorFlow Datasets opens."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST
from relabel.formats import support
from relabel.formats.datasets import rlds_features, rlds_minari
from relabel.formats.datasets.rlds_features import STEPS

INFO, FEATURES, NOTES = 'dataset_info.json', 'features.json', 'metadata.json'
_TEMPLATE = '{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}'
FLAGS = ('is_first', 'is_last', 'is_terminal')
_SHARD_BYTES = 256 << 20
VERSION = 1


def shard_name(info: Any, split: Any, index: int) -> str:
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
      name = shard_name(info, split, index)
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
  return {STEPS + k: v for k, v in zip(FLAGS, values, strict=True)}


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


def write(chunks: Iterable[Episodes], path: str) -> None:
  os.mkdir(path)
  schema = None
  splits: dict[str, _SplitWriter] = {}
  with support.tensorflow_writing(), contextlib.ExitStack() as stack:
    for chunk in chunks:
      if schema is None:
        reserved = [STEPS + flag for flag in FLAGS]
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
  rlds_minari.write_json(path, INFO, info)
  rlds_minari.write_json(path, FEATURES, rlds_features.describe(features))
  rlds_minari.write_json(path, NOTES, {rlds_minari.NOTE: schema.note(VERSION)})
  support.left_out('RLDS', schema.lost)
