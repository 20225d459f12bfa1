"""The default networks. They take a dictionary of float32 tensors [N, ...].

A saved model holds only their weights, so their layers are part of its format.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Shapes = Mapping[str, tuple[int, ...]]

_FILTERS = (16, 32)
# Feature maps are pooled down to this many cells along an axis, at most.
_CELLS = 8
# The ops that pass on the values of their first input.
_PASSING = (
  *('Cast', 'Identity', 'StridedSlice'),
  *('ExpandDims', 'Reshape', 'Squeeze'),
)


def is_image(shape: Sequence[int]) -> bool:
  """Says whether rows of this shape are [height, width, channels]."""
  return len(shape) == 3


def is_squashed(output: tf.Tensor) -> bool:
  """Says whether a graph's tensor holds the values of a sigmoid or softmax."""
  op = output.op
  if op.type == 'Pack':
    return any(map(is_squashed, op.inputs))
  if op.type in _PASSING:
    return is_squashed(op.inputs[0])
  return op.type in ('Sigmoid', 'Softmax')


def dense(
  units: int, random: np.random.Generator, activation: str | None = None
) -> Any:
  """Returns a dense layer whose first weights `random` fixes."""
  return tf.keras.layers.Dense(
    units, activation, kernel_initializer=_initializer(random)
  )


def default(
  shapes: Shapes,
  random: np.random.Generator,
  hidden: Sequence[int] = (64, 64),
  outputs: int | None = 1,
) -> Any:
  """Returns a Keras model: convolutions for each image, then dense layers.

  Args:
    shapes: That of one row of each input.
    random: Fixes the first weights.
    hidden: The widths of the dense layers.
    outputs: The width of a last, linear layer. With None there is none.
  """
  layers = tf.keras.layers
  inputs = {name: tf.keras.Input(shapes[name]) for name in sorted(shapes)}
  parts = []
  for name, x in inputs.items():
    if is_image(shapes[name]):
      for filters in _FILTERS:
        x = layers.Conv2D(
          filters,
          kernel_size=3,
          strides=2,
          padding='same',
          activation='relu',
          kernel_initializer=_initializer(random),
        )(x)
      pool = [math.ceil(size / _CELLS) for size in x.shape[1:3]]
      if max(pool) > 1:
        x = layers.MaxPool2D(pool, padding='same')(x)
    parts.append(layers.Flatten()(x))
  x = layers.Concatenate()(parts) if len(parts) > 1 else parts[0]
  for units in hidden:
    x = dense(units, random, 'relu')(x)
  return tf.keras.Model(inputs, dense(outputs, random)(x) if outputs else x)


def _initializer(random: np.random.Generator) -> Any:
  return tf.keras.initializers.HeUniform(int(random.integers(1, 2**31)))
