"""The TFRecord files of TF-Agents' `TFRecordObserver`, with their `.spec`."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.formats import base, columns, support
from relabel.formats.containers import tfrecord_records
from relabel.formats.tfagents import tfrecord_frames

_SPEC = '.spec'
_TRANSITIONS = '.transitions.tfrecord'  # Chooses the kind of record to write.
_HOLDER = 'A TF-Agents TFRecord'
_WIDER = {'bool': 'uint8', 'uint32': 'int64', 'bfloat16': 'float32'}
_BATCH_BYTES = 4 << 20
# Ends the record of a spec that relabel wrote. It is a string in field 2,047 of
# the protocol buffer, which TensorFlow doesn't define, and so skips.
_MARK = b'\xfa\x7f\x07relabel'


class _Records(columns.Column):
  """A file's records as one structured column, of a length not yet known.

  Attributes:
    file: What reads the file.
    outer: `()`, or `(rows,)` if a record has a frame of several environments.
    damage: What ended the column early, if anything did.
  """

  def __init__(self, path: str, spec: nest.Nest, chunk_bytes: int) -> None:
    self.file = tfrecord_records.Reader(path)
    self.damage: support.DamageError | None = None
    self._like = nest.named(spec)
    self._pack = nest.packer(spec)
    step_type = tfrecord_frames.frames_of(spec).step_type
    self.outer = np.shape(step_type)[1:2]
    frames_lib.check_columns(spec, (0, *self.outer), 'environment')
    shapes = [x.shape[1 + len(self.outer) :] for x in self._like.values()]
    size = sum(x.itemsize * np.prod(x.shape[1:]) for x in self._like.values())
    support.check_limit('bytes in a record', size, support.MAX_RECORD_BYTES - 1)
    dtypes = [x.dtype for x in self._like.values()]
    fields = [('', *field) for field in zip(dtypes, shapes, strict=True)]
    dtype = np.dtype(fields, align=True)
    super().__init__((sys.maxsize, *self.outer), dtype, self._next)
    # Refuses step types that are not plain integers, before any is read.
    tfrecord_frames.run_ends(self.unpack(np.zeros(0, dtype)))
    budget = min(chunk_bytes, _BATCH_BYTES)
    self._batches = self._decoded(budget // max(self.row_bytes, 256) + 1)

  def read(self, count: int) -> np.ndarray:
    """Returns `count` records or a few more, or all that are left."""
    return self._next(self.position, self.position + count)

  def unpack(self, rows: np.ndarray) -> Any:
    """Returns views of `rows`, in the nest of the spec."""
    return self._pack([rows[name] for name in self.dtype.names or ()])

  def _next(self, start: int, stop: int) -> np.ndarray:
    parts = []
    try:
      while self.position < min(stop, self.rows):
        parts.append(next(self._batches))
        self.position = self.file.count
    except (StopIteration, support.DamageError) as end:
      self.damage = end if isinstance(end, support.DamageError) else None
      self.shape = (self.position, *self.outer)
    rows = np.empty((self.position - start, *self.outer), self.dtype)
    for name, view in nest.named(self.unpack(rows)).items() if parts else ():
      np.concatenate([part[name] for part in parts], out=view)
    return rows

  def _decoded(self, size: int) -> Iterator[dict[str, np.ndarray]]:
    from relabel.formats.tfagents import tfrecord_examples

    def parts(batch: Any) -> Iterator[dict[str, np.ndarray]]:
      try:
        arrays = tfrecord_examples.decode(batch, self._like)
      except tfrecord_examples.MisfitError as error:
        if len(batch) == 1:
          cause = f"it doesn't fit the .spec ({error})"
          raise self.file.damage(cause) from error
        yield from parts(batch[: len(batch) // 2])
        yield from parts(batch[len(batch) // 2 :])
      else:
        self.file.accept(batch)
        yield arrays

    for batch in self.file.batches(int(size)):
      if not self.file.count:
        (first,) = tfrecord_records.as_bytes(batch[:1])
        if more := tfrecord_examples.feature_names(first) - self._like.keys():
          errors.warn(
            f'Left out {", ".join(sorted(more))}, which the records hold but '
            'their .spec lacks. Is it the right .spec?'
          )
      yield from parts(batch)


def _spec_path(path: str) -> str | None:
  names = (path + _SPEC, os.path.realpath(path) + _SPEC)
  return next((name for name in names if os.path.isfile(name)), None)


def _detect(source: base.Input) -> bool:
  if tfrecord_records.stated_length(source.head) is not None:
    return True
  # It may be empty, or damaged in its first header.
  spec = _spec_path(source.path)
  if source.is_folder or not spec or source.head.startswith(b'PK\3\4'):
    return False
  head = base.Input(spec, source.stack).head
  return tfrecord_records.stated_length(head) is not None


def _open(source: base.Input, chunk_bytes: int) -> _Records:
  spec = _spec_path(source.path)
  if not spec:
    raise errors.InputError(
      'It is the spec of a TFRecord. Pass the file beside it, without .spec.'
      if source.path.endswith(_SPEC)
      else f'It is a TFRecord with no {os.path.basename(source.path)}{_SPEC} '
      'beside it. Copy that too; for an RLDS dataset, pass its folder.'
    )
  is_gzip = source.head.startswith(b'\x1f\x8b\x08')
  if is_gzip and tfrecord_records.stated_length(source.head) is None:
    raise errors.InputError('It is compressed. Unpack it with gunzip first.')
  from relabel.formats.tfagents import tfrecord_examples
  from relabel.replay import tf_data

  tf_data.require_eager('load')
  return _Records(source.path, tfrecord_examples.read_spec(spec), chunk_bytes)


def _streams(
  records: _Records, source: base.Input, chunk_bytes: int
) -> list[columns.Column]:
  """Returns a column of frames for each environment."""
  if not records.outer:
    return [records]
  # The environments take turns, so they are told apart in a scratch file.
  spool = source.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
  for block, _ in columns.blocks(records, chunk_bytes):
    block.tofile(spool)
  if not records.rows:
    return [columns.Column.of(np.zeros(0, records.dtype))]
  spool.flush()
  rows = np.asarray(np.memmap(spool, records.dtype, 'r', shape=records.shape))
  return [columns.Column.of(stream) for stream in rows.T]


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  records = _open(source, options.chunk_bytes)
  streams = _streams(records, source, options.chunk_bytes)
  count = 0
  for number, stream in enumerate(streams):
    for block, rest in columns.blocks(
      stream,
      options.chunk_bytes,
      lambda rows: tfrecord_frames.run_ends(records.unpack(rows)),
    ):
      record = records.unpack(block)
      if records.damage and stream.position == stream.rows:
        record = tfrecord_frames.without_open_end(record)
      episodes = tfrecord_frames.to_episodes(
        record, records.unpack(rest), count, options.boundary_terminates
      )
      count += len(episodes)
      done = records.file.offset / max(records.file.size, 1)
      if records.outer:
        done = (number + stream.position / max(stream.rows, 1)) / len(streams)
      yield base.Chunk(episodes, done if records.file.size else 1.0)
  if records.damage:
    raise records.damage


def _storable(frames: Frames) -> tuple[Frames, dict[str, str], list[str]]:
  """Returns frames that fit, the dtypes that changed, and what was dropped."""
  from relabel.formats.tfagents import tfrecord_examples

  widened, dropped = {}, []

  def fit(name: str, node: Any) -> Any:
    if isinstance(node, np.ndarray):
      dtype = _WIDER.get(node.dtype.name, node.dtype.name)
      if dtype not in tfrecord_examples.DTYPES or 0 in node.shape[1:]:
        dropped.append(f'{name} ({nest.type_name(node.dtype, node.shape[1:])})')
        return ()
      if dtype != node.dtype.name:
        widened[name] = f'{node.dtype.name} as {dtype}'
      return node.astype(dtype, copy=False)
    if isinstance(node, Mapping):
      items = {str(key): fit(f'{name}/{key}', x) for key, x in node.items()}
      return {
        str(key): items[str(key)]
        for key, x in node.items()
        if nest.flatten(items[str(key)]) or not nest.flatten(x)
      }
    keys = getattr(node, '_fields', range(len(node)))
    values = [fit(f'{name}/{k}', x) for k, x in zip(keys, node, strict=True)]
    return getattr(node, '_make', tuple)(values)  # `tf.data` takes no lists.

  return Frames(*map(fit, Frames._fields, frames)), widened, dropped


def _write(chunks: Iterable[Episodes], path: str) -> None:
  import tensorflow as tf

  from relabel.formats.tfagents import tfrecord_examples

  path = os.path.abspath(path)
  as_record = frames_lib.as_trajectory
  if path.lower().endswith(_TRANSITIONS):
    as_record = tfrecord_frames.as_transition
  with support.tensorflow_writing():
    with tf.io.TFRecordWriter(path) as writer:
      for frames in tfrecord_frames.bare_frames(chunks, _HOLDER):
        frames, widened, dropped = _storable(frames)
        record = as_record(frames)
        arrays = nest.map(columns.Column.of, nest.named(record))
        for block, _ in columns.blocks(arrays, _BATCH_BYTES):
          if len(nest.flatten(block)[0]):
            for example in tfrecord_examples.encode(block):
              writer.write(example)
    tfrecord_examples.write_spec(path + _SPEC, record, _MARK)
  support.left_out(_HOLDER, dropped)
  if widened:
    listed = ', '.join(f'{name} ({how})' for name, how in widened.items())
    errors.warn(
      f"{_HOLDER} can't hold the dtype of {listed}. The values are the same."
    )


def _is_ours(path: str) -> bool:
  if not os.path.isfile(path + _SPEC):
    return False
  with open(path + _SPEC, 'rb') as file:
    file.seek(max(os.path.getsize(file.name) - len(_MARK) - 4, 0))
    return file.read(len(_MARK)) == _MARK  # A checksum follows it.


FORMAT = base.Format(
  'tfrecord',
  'a TF-Agents TFRecord',
  _detect,
  _read,
  '.tfrecord',
  _write,
  sidecars=(_SPEC,),
  is_ours=_is_ours,
)
