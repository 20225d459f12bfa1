"""The features of TensorFlow Datasets, and how they lie in an `Example`.

TFDS imports any module that `features.json` names, and opens any path or URL
given there for class labels. So it is never shown that file: class names are
only compared with those below.
"""

import importlib
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors
from relabel.formats import columns, support
from relabel.formats.datasets import rlds_minari

_PACKAGE = 'tensorflow_datasets.core.features.'
_IMAGES = ('Image', 'LabeledImage')
STEPS = 'steps/'


class Feature(NamedTuple):
  """One array of a step, or of an episode.

  Attributes:
    shape: With -1 for a size of an image that isn't stated.
    dtype: `object` for strings.
    encoding: `none`, `bytes`, `zlib` or `image`.
    outer: The lengths of the sequences around it, `steps` aside.
    optional: Whether a record may lack it.
  """

  shape: tuple[int, ...]
  dtype: np.dtype
  encoding: str = 'none'
  outer: tuple[int, ...] = ()
  optional: bool = False


def parse(content: Mapping[str, Any]) -> dict[str, Feature]:
  """Returns the features in `features.json`, and warns of irregular ones."""
  try:
    found = dict(_leaves(content, '', (), 0))
  except errors.InputError:
    raise
  except rlds_minari.MALFORMED as error:
    raise support.DamageError('features.json', repr(error)) from error
  support.check_names(list(found))
  features = {name: item for name, item in found.items() if item}
  for name, item in features.items():
    shape = [abs(size) for size in item.outer + item.shape]
    support.check_row(name, shape, item.dtype.itemsize)
  rlds_minari.warn_irregular(found.keys() - features.keys())
  return features


def _leaves(
  node: Mapping[str, Any], name: str, outer: tuple[int, ...], depth: int
) -> Iterator[tuple[str, Feature | None]]:
  """Yields each leaf by its name; None if it has no one shape."""
  support.check_limit('levels of nesting', depth, support.MAX_DEPTH)
  kind, body, is_plain = _open(node)
  if kind == 'FeaturesDict':
    for key, item in (body if is_plain else body.get('features', {})).items():
      path = f'{name}/{key}' if name else key
      yield from _leaves(item, path, outer, depth + 1)
  elif kind in ('Dataset', 'Sequence'):
    if name != 'steps' or outer:
      outer = (*outer, _size(body.get('length', 0)))
    yield from _leaves(body['feature'], name, outer, depth + 1)
  else:
    yield name, None if -1 in outer else _leaf(kind, body, outer)


def _open(node: Mapping[str, Any]) -> tuple[str, Any, bool]:
  """Returns a class, its arguments, and whether they aren't a proto's JSON."""
  if 'type' in node:  # As TFDS wrote it up to version 4.4.
    name, body = node['type'], node['content']
    is_plain = not node.get('proto_cls')
  else:
    name = node['pythonClassName']
    (key,) = [key for key, value in node.items() if isinstance(value, dict)]
    is_plain = key == 'jsonFeature'
    body = node[key]['json'] if is_plain else node[key]
  if not name.startswith(_PACKAGE):
    raise errors.InputError(
      f'features.json names the class {name!r:.120}, which is no feature of '
      'TensorFlow Datasets and is never imported. Build the dataset with the '
      'standard features.'
    )
  body = json.loads(body) if isinstance(body, str) else body
  return name.rpartition('.')[2], body, is_plain


def _size(value: Any) -> int:
  return -1 if value is None else max(int(value), -1)


def _leaf(kind: str, body: Any, outer: tuple[int, ...]) -> Feature | None:
  if kind in ('Text', 'ClassLabel'):
    dtype: np.dtype = np.dtype(object if kind == 'Text' else np.int64)
    return Feature((), dtype, outer=outer)
  if kind == 'BBoxFeature':
    return Feature((4,), np.dtype(np.float32), outer=outer)
  if kind not in ('Tensor', 'Scalar', *_IMAGES):
    return None
  sizes = body.get('shape', ())
  sizes = sizes.get('dimensions', ()) if isinstance(sizes, dict) else sizes
  shape = tuple(_size(size) for size in sizes)
  name = body['dtype']
  if name == 'bfloat16':
    name = importlib.import_module('ml_dtypes').bfloat16  # TensorFlow's.
  elif name != 'string' and not (name.isalnum() and name in np.sctypeDict):
    raise ValueError(f'unknown dtype {name}')
  dtype = np.dtype(object if name == 'string' else name)
  encoding = 'image' if kind in _IMAGES else body.get('encoding') or 'none'
  if encoding not in ('none', 'bytes', 'zlib', 'image'):
    raise ValueError(f'unknown encoding {encoding}')
  if encoding == 'image' and len(shape) != 3:
    return None  # An animation.
  if -1 in shape and encoding != 'image':
    return None
  return Feature(shape, dtype, encoding, outer, bool(body.get('optional')))


def choose(row: tuple[int, ...], dtype: np.dtype) -> Feature:
  """Returns the feature that stores rows of this shape without loss."""
  if dtype.kind in 'OSU':
    return Feature(row, np.dtype(object))
  encoding = 'none'
  if dtype == np.uint8 and len(row) > 1 and all(row):
    is_image = len(row) == 3 and row[2] in (1, 3, 4)
    encoding = 'image' if is_image else 'zlib'
  elif dtype.name == 'float64':  # An `Example` would round it to float32.
    encoding = 'bytes'
  return Feature(row, np.dtype(dtype.name), encoding)


def describe(features: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the content of `features.json`."""

  def entry(name: str, key: str, body: Any) -> dict[str, Any]:
    return {'pythonClassName': _PACKAGE + name, key: body}

  def group(items: dict[str, Any]) -> dict[str, Any]:
    name = 'features_dict.FeaturesDict'
    return entry(name, 'featuresDict', {'features': items})

  def convert(node: Any) -> dict[str, Any]:
    if isinstance(node, dict):
      return group({key: convert(item) for key, item in node.items()})
    body = {
      'shape': {'dimensions': [str(size) for size in node.shape]},
      'dtype': 'string' if node.dtype.hasobject else node.dtype.name,
    }
    if node.encoding == 'image':
      body['encodingFormat'] = 'png'
      return entry('image_feature.Image', 'image', body)
    body['encoding'] = node.encoding
    return entry('tensor_feature.Tensor', 'tensor', body)

  top = {k: convert(v) for k, v in columns.nested(dict(features)).items()}
  steps = {'feature': top['steps'], 'length': '-1'}
  top['steps'] = entry('dataset_feature.Dataset', 'sequence', steps)
  return group(top)


def _list_name(feature: Feature) -> str:
  if feature.encoding != 'none' or feature.dtype.hasobject:
    return 'bytes_list'
  return 'int64_list' if feature.dtype.kind in 'biu' else 'float_list'


def encode(
  features: Mapping[str, Feature], arrays: Mapping[str, np.ndarray]
) -> bytes:
  """Returns the record of one episode."""
  import tensorflow as tf

  example = tf.train.Example()
  size = 0
  for name, feature in features.items():
    rows = arrays[name].astype(feature.dtype, copy=False)
    rows = rows if name.startswith(STEPS) else rows[None]
    if feature.encoding == 'image':
      values = [tf.io.encode_png(row).numpy() for row in rows]
    elif feature.encoding == 'zlib':
      values = [zlib.compress(row.tobytes()) for row in rows]
    elif feature.encoding == 'bytes':
      values = [row.tobytes() for row in rows]
    else:
      rows = rows.astype(np.int64) if rows.dtype.kind in 'biu' else rows
      values = rows.ravel().tolist()
    target = getattr(example.features.feature[name], _list_name(feature))
    target.SetInParent()
    target.value.extend(values)
    size += target.ByteSize() + len(name) + 32
    support.check_limit('bytes in an episode', size, support.MAX_RECORD_BYTES)
  return example.SerializeToString(deterministic=True)


def decode(
  features: Mapping[str, Feature], record: bytes
) -> dict[str, np.ndarray]:
  """Returns arrays [steps, ...] and, for the episode's own, [1, ...].

  Raises:
    ValueError: The record doesn't fit the features.
  """
  import tensorflow as tf
  from google.protobuf import message  # type: ignore[import-untyped]

  try:
    stored = tf.train.Example.FromString(record).features.feature
  except message.DecodeError as error:
    raise ValueError('it is no Example') from error
  lists, counts = {}, set()
  for name, feature in features.items():
    is_step = name.startswith(STEPS)
    is_ragged = len(feature.outer) + is_step > 1
    key = f'{name}/ragged_flat_values' if is_ragged else name
    if key not in stored and not (feature.optional and not is_step):
      raise ValueError(f'it has no {name}')
    values = getattr(stored[key], _list_name(feature)).value
    lists[name] = values
    each = math.prod(feature.outer)
    each *= math.prod(feature.shape) if feature.encoding == 'none' else 1
    if is_step and each:
      counts.add(len(values) / each)
  if len(counts) != 1 or not min(counts).is_integer():
    raise ValueError('its columns differ in their number of steps')
  steps = int(counts.pop())
  result = {}
  for name, feature in features.items():
    try:
      count = steps if name.startswith(STEPS) else 1
      result[name] = _array(feature, lists[name], count)
    except (ValueError, TypeError, zlib.error, tf.errors.OpError) as error:
      raise ValueError(
        f"{name} doesn't fit features.json ({str(error)[:160]})"
      ) from error
  return result


def empty(feature: Feature, count: int) -> np.ndarray:
  """Returns `count` rows of what TFDS gives for a missing optional value."""
  dtype = feature.dtype
  value: Any = b'' if dtype.hasobject else 0
  if dtype.kind in 'if':
    value = np.iinfo(dtype).min if dtype.kind == 'i' else np.finfo(dtype).min
  shape = [max(size, 0) for size in feature.outer + feature.shape]
  return np.full((count, *shape), value, dtype)


def _array(feature: Feature, values: Any, count: int) -> np.ndarray:
  shape, dtype = feature.shape, feature.dtype
  if not count or (feature.optional and not values):
    return empty(feature, count)
  size = math.prod(abs(n) for n in shape) * dtype.itemsize
  total = size * count * math.prod(feature.outer)
  support.check_limit('bytes in it', total, support.MAX_WHOLE_BYTES)
  if feature.encoding == 'image':
    array = np.stack([_image(feature, value) for value in values])
    shape = array.shape[1:]
  elif feature.encoding != 'none':
    if feature.encoding == 'zlib':
      values = [zlib.decompressobj().decompress(v, size + 1) for v in values]
    if any(len(value) != size for value in values):
      raise ValueError(f'a value is not of {size:,} bytes')
    array = np.frombuffer(b''.join(values), dtype)
  else:
    wide = {'bytes_list': 'O', 'int64_list': 'i8', 'float_list': 'f4'}
    array = np.array(values[:], wide[_list_name(feature)]).astype(dtype)
  return array.reshape(count, *feature.outer, *shape)


def _image(feature: Feature, encoded: bytes) -> np.ndarray:
  import tensorflow as tf

  is_float = feature.dtype == np.float32  # Its four bytes are the channels.
  image = tf.io.decode_image(
    encoded,
    channels=4 if is_float else max(feature.shape[2], 0),
    dtype=np.uint8 if is_float else feature.dtype,
    expand_animations=False,
  ).numpy()
  image = image.view(feature.dtype)
  sizes = zip(feature.shape, image.shape, strict=True)
  if any(stated not in (-1, found) for stated, found in sizes):
    raise ValueError(f'an image has the shape {image.shape}')
  return image
