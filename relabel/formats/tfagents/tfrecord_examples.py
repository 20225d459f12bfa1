"""TF-Agents' `.spec` file and its `Example` a record, a batch at a time.

The encoding is that of `tf_agents.utils.example_encoding`: a feature for each
leaf, named by its path, with float32 and int64 as lists, and the other dtypes
as little-endian bytes, or as JPEG for images.
"""

import functools
import math
import os
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import message  # type: ignore[import-untyped]
from tensorflow.core.protobuf import struct_pb2

from relabel.episodes import errors, nest, structure
from relabel.formats import support
from relabel.formats.containers import tfrecord_records

DTYPES = frozenset(
  ['float16', 'float32', 'float64', 'int8', 'int16', 'int32', 'int64']
) | {'uint8', 'uint16'}
_LISTS = (np.dtype('float32'), np.dtype('int64'))
_JPEG = b'\xff\xd8\xff\xe0\x00\x10JFIF\x00'
_MAX_LAYOUTS = 64  # Orders of the features in a batch, for NumPy to try.
_SHIFTS = np.arange(0, 70, 7, dtype=np.uint64)  # Of the bytes of a varint.
_MAX_SPEC_BYTES = 16 << 20


class MisfitError(Exception):
  """A record doesn't hold what the spec says."""


def read_spec(path: str) -> nest.Nest:
  """Returns a `.spec` as arrays [0, ...]. It looks up no class or name."""
  reader = tfrecord_records.Reader(path)
  support.check_limit('bytes in its .spec', reader.size, _MAX_SPEC_BYTES)
  leaves: list[np.ndarray] = []
  try:
    records = []
    for batch in reader.batches(2):
      reader.accept(batch)
      records += tfrecord_records.as_bytes(batch)
    if len(records) != 1:
      raise ValueError(f'It has {len(records):,} records, not one.')
    proto = struct_pb2.StructuredValue.FromString(records[0])
    description = _describe(proto, leaves, 0)
    return structure.build(description, lambda index: leaves[int(index)])
  except (message.DecodeError, TypeError, ValueError) as error:
    raise errors.InputError(
      f"{os.path.basename(path)} can't be used. {error} Copy it again, or "
      'write it with `example_encoding_dataset.encode_spec_to_file`.'
    ) from error


def _describe(proto: Any, leaves: list[np.ndarray], depth: int) -> Any:
  """Returns what `structure.build` takes, with positions in `leaves`."""
  support.check_limit('levels of nesting', depth, support.MAX_DEPTH)
  kind = proto.WhichOneof('kind') or 'nothing'
  value: Any = getattr(proto, kind, None)

  def inner(item: Any) -> Any:
    return _describe(item, leaves, depth + 1)

  if kind == 'named_tuple_value':
    items = [[pair.key, inner(pair.value)] for pair in value.values]
    return {'type': 'namedtuple', 'name': value.name, 'items': items}
  if kind == 'dict_value':
    items = [[key, inner(value.fields[key])] for key in sorted(value.fields)]
    return {'type': 'dict', 'items': items}
  if kind in ('list_value', 'tuple_value'):
    items = [inner(item) for item in value.values]
    return {'type': kind.removesuffix('_value'), 'items': items}
  if kind not in ('tensor_spec_value', 'bounded_tensor_spec_value'):
    raise ValueError(f'It holds {kind} in place of a tensor spec.')
  dtype = tf.as_dtype(value.dtype).name
  shape = [dim.size for dim in value.shape.dim]
  if (
    dtype not in DTYPES or value.shape.unknown_rank or min(shape, default=1) < 1
  ):
    raise ValueError(f'TF-Agents writes no records of {dtype}{shape}.')
  support.check_row('the spec', shape, np.dtype(dtype).itemsize)
  leaves.append(np.zeros((0, *shape), dtype))
  support.check_limit('arrays', len(leaves), support.MAX_COLUMNS)
  return str(len(leaves) - 1)


def write_spec(path: str, columns: nest.Nest, mark: bytes = b'') -> None:
  """Writes the spec of columns [N, ...], with `mark` at the record's end."""
  from tf_agents.specs import tensor_spec

  spec = nest.map(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), columns)
  with tf.io.TFRecordWriter(path) as writer:
    writer.write(tensor_spec.to_proto(spec).SerializeToString() + mark)


def feature_names(record: bytes) -> set[str]:
  """Returns the names in one record; none if it is broken."""
  try:
    return set(tf.train.Example.FromString(record).features.feature)
  except message.DecodeError:
    return set()


def decode(batch: Any, like: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
  """Returns arrays [n, ...] like those in `like`, from n records."""
  if isinstance(batch, np.ndarray):
    if arrays := _by_position(batch, like):
      return arrays
    batch = tfrecord_records.as_bytes(batch)
  features = {
    name: tf.io.FixedLenFeature(x.shape[1:], x.dtype)
    if x.dtype in _LISTS
    else tf.io.FixedLenFeature([], tf.string)
    for name, x in like.items()
  }
  try:
    parsed = tf.io.parse_example(batch, features)
    return {
      name: parsed[name].numpy()
      if x.dtype in _LISTS
      else _from_bytes(name, parsed[name], x)
      for name, x in like.items()
    }
  except (tf.errors.InvalidArgumentError, UnicodeDecodeError) as error:
    text = getattr(error, 'message', 'it is no Example')
    text = text.rpartition('}} ')[2].partition(' [Op:')[0]
    raise MisfitError(text[:200].rstrip('. ')) from error


def _from_bytes(name: str, strings: Any, like: np.ndarray) -> np.ndarray:
  shape = like.shape[1:]
  if like.dtype == np.uint8 and len(shape) == 3:
    images = strings.numpy()
    if all(image.startswith(_JPEG) for image in images):
      return np.stack([_from_jpeg(name, image, shape) for image in images])
  size = math.prod(shape) * like.itemsize
  if (tf.strings.length(strings).numpy() != size).any():
    raise MisfitError(f'{name} is not {size:,} bytes long')
  return tf.io.decode_raw(strings, like.dtype).numpy().reshape(-1, *shape)


def _from_jpeg(name: str, image: bytes, shape: tuple[int, ...]) -> np.ndarray:
  if tuple(tf.io.extract_jpeg_shape(image).numpy()) != shape:
    raise MisfitError(f'{name} is a JPEG of another shape than {shape}')
  return tf.io.decode_jpeg(image).numpy()


def _by_position(
  rows: np.ndarray, like: dict[str, np.ndarray]
) -> dict[str, np.ndarray] | None:
  """Decodes uint8 [n, length] as slices; None unless all of it is plain.

  Records whose framing equals that of one have their values in its places.
  """
  if sum(math.prod(x.shape[1:]) for x in like.values()) > rows.shape[1]:
    return None
  result = {
    name: np.empty((len(rows), *x.shape[1:]), x.dtype)
    for name, x in like.items()
  }
  left = np.arange(len(rows))
  for _ in range(_MAX_LAYOUTS):
    places = _layout(rows[0].tobytes(), like)
    if not places:
      return None
    differs = rows != rows[0]
    for place in places.values():
      differs[:, place] = False
    same = ~differs.any(axis=1) if differs.any() else slice(None)
    matched = rows[same]
    for name, place in places.items():
      data, column = matched[:, place], result[name]
      values = (
        _from_varints(data.reshape(len(data), column[0].size, -1))
        if column.dtype == np.int64
        else data.view(column.dtype.newbyteorder('<'))
      )
      if values is None:
        return None
      target = same if len(data) == len(column) else left[same]
      column[target] = values.reshape(-1, *column.shape[1:])
    if isinstance(same, slice):
      return result
    rows, left = rows[~same], left[~same]
  return None


def _layout(record: bytes, like: dict[str, np.ndarray]) -> dict[str, slice]:
  """Finds the values of each feature; empty if there is anything else."""
  start = next((i + 2 for i, b in enumerate(record[1:6]) if b < 0x80), 0)
  if record[:start] != _example_prefix(len(record) - start):
    return {}
  options = {
    name: [
      _entry(name, x.dtype, math.prod(x.shape[1:]), width)
      for width in ((1, 10) if x.dtype == np.int64 else (x.itemsize,))
    ]
    for name, x in like.items()
  }
  places = {}
  for _ in like:
    matches = (
      (name, start + len(prefix), size)
      for name, entries in options.items()
      for prefix, size in entries
      if record.startswith(prefix, start)
    )
    name, begin, size = next(matches, (None, 0, 0))
    if name is None or record.startswith(_JPEG, begin):
      return {}
    del options[name]
    start = begin + size
    places[name] = slice(begin, start)
  return places if start == len(record) else {}


def encode(columns: dict[str, np.ndarray]) -> list[bytes]:
  """Returns a record for each row of arrays [n >= 1, ...], in one layout."""

  def repeated(prefix: bytes, count: int) -> np.ndarray:
    return np.tile(np.frombuffer(prefix, np.uint8), (count, 1))

  parts = []
  for name, column in columns.items():
    values = column.reshape(len(column), -1)
    if values.dtype == np.int64:
      data = _varints(values)
    else:
      little = values.dtype.newbyteorder('<')
      data = np.ascontiguousarray(values, little).view(np.uint8)
    count = values.shape[1]
    prefix, _ = _entry(name, values.dtype, count, data.shape[1] // count)
    parts += [repeated(prefix, len(data)), data]
  prefix = _example_prefix(sum(part.shape[1] for part in parts))
  rows = np.hstack([repeated(prefix, len(parts[0])), *parts])
  return tfrecord_records.as_bytes(rows)


@functools.lru_cache(maxsize=1024)
def _entry(
  name: str, dtype: np.dtype, count: int, width: int
) -> tuple[bytes, int]:
  """Returns what precedes `count` values of `width` bytes, and their size."""
  feature = tf.train.Feature()
  if dtype == np.int64:
    feature.int64_list.value.extend([0 if width == 1 else -1] * count)
  elif dtype == np.float32:
    feature.float_list.value.extend([0.0] * count)
  else:
    feature.bytes_list.value.append(bytes(count * width))
  entry = tf.train.Features(feature={name: feature}).SerializeToString()
  return entry[: -count * width], count * width


def _example_prefix(size: int) -> bytes:
  """Returns what comes before `size` bytes of features: field 1, and length."""
  return tf.train.BytesList(value=[bytes(size)]).SerializeToString()[:-size]


def _varints(values: np.ndarray) -> np.ndarray:
  """Encodes [n, k] as [n, 10 k]: each padded to the length that -1 has."""
  groups = (values.astype(np.uint64)[..., None] >> _SHIFTS).astype(np.uint8)
  groups[..., :-1] |= 0x80
  return groups.reshape(len(values), -1)


def _from_varints(groups: np.ndarray) -> np.ndarray | None:
  """Decodes uint8 [n, k, width]; None unless each is `width` bytes long."""
  if (groups[..., :-1] < 0x80).any() or (groups[..., -1] >= 0x80).any():
    return None
  bits = (groups & 0x7F).astype(np.uint64) << _SHIFTS[: groups.shape[-1]]
  return np.bitwise_or.reduce(bits, axis=-1).view(np.int64)
