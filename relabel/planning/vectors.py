"""Observations and actions as flat vectors, and back.

`like` is a nest of arrays [any, ...], of which only the structure, the shapes
of rows and the dtypes are read. Its leaves lie in a vector in their nest order.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.learned import networks


def sizes(name: str, like: nest.Nest) -> dict[str, int]:
  """Returns how many numbers each leaf has, and refuses what is no vector."""
  result = {}
  for field, leaf in nest.named({name: like}).items():
    is_image = networks.is_image(leaf.shape[1:])
    if is_image or leaf.dtype.kind not in 'biuf' or not leaf.ndim:
      raise errors.InputError(
        f'{field} is {nest.type_name(leaf.dtype, leaf.shape[1:])}, but '
        'dynamics take a batch of numbers, with no images or text. Leave it '
        f'out, as with episodes.replace({name}=...).'
      )
    result[field] = math.prod(leaf.shape[1:])
  if not sum(result.values()):
    raise errors.InputError(f'The {name} is empty. Pass data that has one.')
  return result


def check(name: str, like: nest.Nest, fitted: Mapping[str, int]) -> None:
  """Raises unless `like` lies in a vector as the fitted data did."""
  found = sizes(name, like)
  if list(found.items()) != list(fitted.items()):
    raise errors.InputError(
      f'The model takes the fields and sizes {dict(fitted)}, but got {found}. '
      'Pass a batch with the same fields, or fit a new model.'
    )


def size(like: nest.Nest) -> int:
  return sum(math.prod(leaf.shape[1:]) for leaf in nest.flatten(like))


def like_specs(specs: Any) -> nest.Nest:
  """Returns `like` for a nest of array or tensor specs."""
  return nest.to_numpy(
    tf.nest.map_structure(
      lambda s: np.zeros((0, *s.shape), tf.as_dtype(s.dtype).as_numpy_dtype),
      specs,
    )
  )


def flatten(arrays: nest.Nest, outer_rank: int = 1) -> np.ndarray:
  """Returns float64 [..., size], with the first `outer_rank` axes kept."""
  parts = [
    leaf.reshape(*leaf.shape[:outer_rank], math.prod(leaf.shape[outer_rank:]))
    for leaf in nest.flatten(arrays)
  ]
  return np.concatenate(parts, axis=-1, dtype=float)


def unflatten(
  vectors: np.ndarray, like: nest.Nest, dtype: Any = None
) -> nest.Nest:
  """Undoes `flatten`. Whole numbers are rounded, and never wrap round."""

  def leaf(part: np.ndarray, model: np.ndarray) -> np.ndarray:
    kind = np.dtype(dtype or model.dtype)
    if kind.kind == 'b':
      part = part >= 0.5
    elif kind.kind != 'f':
      part = part.round().clip(np.iinfo(kind).min, np.iinfo(kind).max)
    return part.astype(kind).reshape(part.shape[:-1] + model.shape[1:])

  return _split(vectors, like, leaf)


def flatten_tensors(tensors: Any, like: nest.Nest) -> tf.Tensor:
  """Returns float32 [N, size] for a nest of tensors [N, ...]."""
  parts = [
    tf.reshape(tf.cast(leaf, tf.float32), [-1, math.prod(model.shape[1:])])
    for leaf, model in zip(
      tf.nest.flatten(tensors), nest.flatten(like), strict=True
    )
  ]
  return tf.concat(parts, axis=1)


def unflatten_tensors(
  vectors: tf.Tensor, like: nest.Nest, cast: bool = False
) -> Any:
  """Undoes `flatten_tensors`; in the dtypes of `like`, if `cast`."""

  def leaf(part: tf.Tensor, model: np.ndarray) -> tf.Tensor:
    part = tf.reshape(part, [tf.shape(part)[0], *model.shape[1:]])
    return tf.cast(part, model.dtype) if cast else part

  return _split(vectors, like, leaf)


def _split(
  vectors: Any, like: nest.Nest, leaf: Callable[[Any, np.ndarray], Any]
) -> nest.Nest:
  leaves, start = [], 0
  for model in nest.flatten(like):
    stop = start + math.prod(model.shape[1:])
    leaves.append(leaf(vectors[..., start:stop], model))
    start = stop
  return nest.pack(like, leaves)
