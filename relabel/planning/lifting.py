"""Runs NumPy functions, such as a layout's methods, in a planner's graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import nest
from relabel.planning import vectors


class Callbacks:
  """Calls Python from a graph, and remembers that it does.

  Attributes:
    names: What is called back. A graph that calls anything can't be saved.
    error: What the latest failed call raised, which TensorFlow only quotes.
  """

  def __init__(self) -> None:
    self.names: set[str] = set()
    self.error: Exception | None = None

  def call(
    self, name: str, fn: Callable[..., Any], tensors: Any, shape: Any
  ) -> tf.Tensor:
    """Returns `fn(*tensors)` as a float32 tensor of that shape."""

    def run(*arrays: np.ndarray) -> np.ndarray:
      try:
        return np.asarray(fn(*arrays), np.float32)
      except Exception as error:
        self.error = error
        raise

    self.names.add(name)
    result = tf.numpy_function(run, tensors, tf.float32, stateful=False)
    return tf.ensure_shape(result, shape)


class Lifted:
  """A NumPy function of rows, as a function of flat float32 tensors.

  A function that only picks, scales and adds entries becomes TensorFlow ops.
  Any other is called back.

  Attributes:
    like: A `like` of `vectors`, for the function's result.
  """

  def __init__(
    self, fn: Callable[..., nest.Nest], callbacks: Callbacks, *likes: nest.Nest
  ) -> None:
    """Takes a function of nests [N, ...], and a `like` for each argument."""
    self._fn, self._callbacks, self._likes = fn, callbacks, likes
    size = vectors.size(likes)
    with np.errstate(all='ignore'), tf.init_scope():
      self.like = fn(*vectors.unflatten(np.ones((1, size)), likes))
      floats = nest.map(lambda x: x.astype(np.result_type(x, 'f4')), likes)
      try:
        self._terms = _terms(lambda rows: self._flat(rows, floats), size)
      except Exception:  # It may refuse made-up rows, and still take real ones.
        self._terms = None

  def __call__(self, *tensors: tf.Tensor) -> tf.Tensor:
    """Maps a tensor [N, size] for each argument to the result [N, size]."""
    rows = tf.concat(tensors, axis=1)
    if self._terms is None:
      return self._callbacks.call(
        'layout',
        lambda rows: self._flat(rows, self._likes),
        [rows],
        [None, vectors.size(self.like)],
      )
    columns, weights, offset = self._terms
    return offset + sum(
      tf.gather(rows, column, axis=1) * weight
      for column, weight in zip(columns, weights, strict=True)
    )

  def _flat(self, rows: np.ndarray, likes: nest.Nest) -> np.ndarray:
    return vectors.flatten(self._fn(*vectors.unflatten(rows, likes)))


def _terms(
  fn: Callable[[np.ndarray], np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
  """Finds the affine map that `fn` is, from [N, size] to [N, M], or else None.

  Returns:
    The columns [K, M] that add up to each result, their weights [K, M], and an
    offset [M].
  """
  random = np.random.default_rng(0)
  # These are exact in float32, and not 0, which is padding in a stack.
  base = random.integers(1, 64, (1, size)) / 16
  identity = np.eye(size, dtype=bool)
  matrix = fn(base + identity) - fn(base)
  offset = (fn(base) - base @ matrix)[0]
  # Small whole numbers find flags, and the scales find curves and clipping.
  trials = [np.where(identity, value, base) for value in (-1, 0, 1, 2)]
  trials += [random.normal(0, 10.0**k, (64, size)) for k in range(-2, 7, 2)]
  for rows in trials:
    margin = 1e-5 * (1 + np.abs(rows)) @ np.abs(matrix)
    if not (np.abs(fn(rows) - rows @ matrix - offset) <= margin).all():
      return None
  count = (matrix != 0).sum(axis=0).max(initial=1)
  columns = np.argsort(matrix == 0, axis=0, kind='stable')[:count]
  weights = np.take_along_axis(matrix, columns, axis=0)
  columns = np.where(weights == 0, columns[0], columns)
  return columns, weights.astype(np.float32), offset.astype(np.float32)
