"""Euclidean distances between goals, as arrays or as tensors."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import values

Dims = tuple[int, ...] | None
# Up to so many squares are added from left to right, as `np.linalg.norm` does.
_SUMMED_IN_ORDER = 7
_PROBES = 64
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def check_dims(dims: Iterable[int] | None) -> Dims:
  if dims is None:
    return None
  array = np.array(list(dims) if isinstance(dims, Iterable) else dims)
  if array.ndim != 1 or not array.size or array.dtype.kind not in 'iu':
    raise errors.InputError(
      f'{errors.option("dims", "--goal_dims")} must list positions, as in [0, '
      f'1]; got {dims!r}.'
    )
  return tuple(array.tolist())


def columns_of(dims: Dims, shape: Sequence[int]) -> list[int]:
  """Returns the entries of the last axis that count, in goals [N, ...]."""
  width = shape[-1] if len(shape) > 1 else 0
  if dims is None:
    return list(range(width))
  columns = [dim % width for dim in dims if -width <= dim < width]
  if len(set(columns)) != len(dims):
    raise errors.InputError(
      f'{errors.option("dims", "--goal_dims")} {list(dims)} must be distinct '
      f'positions in a goal, which has {width} entries. Count them from the '
      f'start of the goal, or correct {errors.option("goal_size")}.'
    )
  return columns


def measure(
  achieved: Any, desired: Any, dims: Dims, tolerance: Any
) -> tuple[Any, Any]:
  """Returns distances [N], and whether each part is within its tolerance."""
  if hasattr(achieved, 'shape') and not isinstance(tolerance, dict):
    distance = _distance(achieved, desired, dims)
    return distance, distance <= tolerance
  a, b = nest.named(achieved), nest.named(desired)
  if dims is not None and len(a) > 1:
    raise errors.InputError(
      f'{errors.option("dims", "--goal_dims")} is for a goal of one array, not '
      f'the parts {list(a)}. Give a dictionary of tolerances, with inf to skip '
      'a part.'
    )
  limits = dict.fromkeys(a, tolerance)
  if isinstance(tolerance, Mapping):
    # A dictionary's tolerance holds for its parts.
    limits = {
      name: limit
      for key, limit in nest.named(tolerance).items()
      for name in [x for x in a if f'{x}/'.startswith(f'{key}/')] or [key]
    }
  if set(limits) != set(a):
    raise errors.InputError(
      f'tolerance has the parts {list(limits)}, but goals have '
      f'{list(filter(None, a))}. Give one for each, or one number for all.'
    )
  each = [measure(a[name], b[name], dims, limits[name]) for name in a]
  distances, near = zip(*each, strict=True)
  return np.sqrt(np.square(distances).sum(axis=0)), np.all(near, axis=0)


def are_few_floats(a: Any, b: Any) -> bool:
  """Says whether goals are short rows of one type, added up in order."""
  return (
    type(a) is type(b) is np.ndarray
    and a.shape == b.shape
    and a.ndim == 2
    and a.shape[1] <= _SUMMED_IN_ORDER
    and a.dtype == b.dtype
    and a.dtype in _FLOATS
  )


def is_image(column: Any) -> bool:
  return (
    isinstance(column, np.ndarray)
    and column.dtype == np.uint8
    and column[:1].size >= 16 * _PROBES
    and column[0].flags.c_contiguous
  )


def near_images(
  a: np.ndarray, i: np.ndarray, b: np.ndarray, j: np.ndarray, tolerance: float
) -> np.ndarray:
  """Says which `a[i]` are near `b[j]`, and reads as few pixels as it can."""
  near, same = np.ones(len(i), bool), (i == j) & (a is b)
  a, b = values.flat(a), values.flat(b)
  middle, size = a.shape[1] // 2, a.shape[1]
  # Between most images, a sample of the pixels is already too far apart.
  for pixels in np.s_[middle : middle + 16, :: size // _PROBES | 1, :]:
    if len(rows := (near & ~same).nonzero()[0]):
      x, y = a[i[rows], pixels], b[j[rows], pixels]
      unequal = (x != y).any(axis=1)
      near[rows[unequal]] = _distance(x[unequal], y[unequal], None) <= tolerance
  return near


def _distance(achieved: Any, desired: Any, dims: Dims) -> Any:
  columns = None if dims is None else columns_of(dims, achieved.shape)
  if not (isinstance(achieved, np.ndarray) and isinstance(desired, np.ndarray)):
    return _tensor_distance(achieved, desired, columns)
  gap = _difference(achieved, desired)
  if columns is not None:
    gap = gap[..., columns]
  if gap.ndim != 2:
    gap = values.flat(gap)
  if not 0 < gap.shape[1] <= _SUMMED_IN_ORDER:
    return np.sqrt(np.einsum('ij,ij->i', gap, gap))
  gap *= gap
  return np.sqrt(functools.reduce(np.add, gap.T))


def _difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
  """Subtracts, up to sign, in floats: integers never wrap round."""
  if a.dtype == b.dtype == np.float32:
    return a - b
  dtype = np.result_type(a, b)
  if dtype.kind == 'f':
    return np.subtract(a, b, dtype=np.promote_types(dtype, np.float32))
  if dtype.kind not in 'biu':
    raise errors.InputError(
      f'Goals of type {dtype} have no distance. Write a reward that compares '
      'them.'
    )
  if dtype.itemsize == 8:  # Too wide for a float64 to tell neighbours apart.
    return (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64).astype(float)
  return np.subtract(a, b, dtype=float)


def _tensor_distance(a: Any, b: Any, columns: list[int] | None) -> Any:
  import tensorflow as tf

  a = tf.convert_to_tensor(a)
  dtype = a.dtype if a.dtype.is_floating else tf.float32
  gap = tf.cast(a, dtype) - tf.cast(b, dtype)
  if columns is not None:
    gap = tf.gather(gap, columns, axis=-1)
  return tf.sqrt(tf.reduce_sum(gap * gap, axis=list(range(1, gap.shape.rank))))
