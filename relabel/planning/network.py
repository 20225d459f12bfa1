"""The Keras model inside `Dynamics`. Its layers are part of the saved form."""

from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors
from relabel.learned import networks

_HIDDEN = (128, 128)
# Standardized inputs are cut off here, so that a rollout can't blow up.
_FARTHEST = 30.0
# Soft bounds on the log of a standardized change's deviation.
_LEAST, _MOST = -5.0, 2.0
_FIRST_LOG_DEVIATION = -1.5


def default(
  shapes: networks.Shapes, size: int, random: np.random.Generator
) -> Any:
  """Returns dense layers from the inputs to [N, 2 * size]."""
  layers = tf.keras.layers
  inputs = {name: tf.keras.Input(shapes[name]) for name in sorted(shapes)}
  x = layers.Concatenate()([layers.Flatten()(x) for x in inputs.values()])
  for units in _HIDDEN:
    x = networks.dense(units, random, 'swish')(x)
  last = layers.Dense(2 * size, kernel_initializer='zeros')
  return tf.keras.Model(inputs, last(x))


class Network(tf.keras.Model):
  """From scaled inputs to the mean and deviation [N, D] of a scaled change.

  Attributes:
    body: The default network, or the user's.
    change_center: [D], the change that a scaled 0 stands for.
    change_scale: [D], 0 for columns whose change is always `change_center`.
    latent_mean: [tasks, L].
    latent_log_deviation: [tasks, L].
  """

  def __init__(self, body: Any, size: int, tasks: int, latent: int) -> None:
    super().__init__()
    self.body = body
    self.change_center = tf.Variable(tf.zeros(size), trainable=False)
    self.change_scale = tf.Variable(tf.ones(size), trainable=False)
    shape, learned = (tasks, latent), tasks > 0
    self.latent_mean = tf.Variable(tf.zeros(shape), trainable=learned)
    self.latent_log_deviation = tf.Variable(
      tf.fill(shape, _FIRST_LOG_DEVIATION), trainable=learned
    )

  def call(
    self, inputs: dict[str, tf.Tensor], training: bool = False
  ) -> tuple[tf.Tensor, tf.Tensor]:
    inputs = {
      name: tf.clip_by_value(rows, -_FARTHEST, _FARTHEST)
      for name, rows in inputs.items()
    }
    if 'past_mask' in inputs:  # Scaling has moved the padding off zero.
      for name in ('past_changes', 'past_actions'):
        inputs[name] *= inputs['past_mask'][..., None]
    result = self.body(inputs, training=training)
    width = 2 * self.change_scale.shape[0]
    if not tf.is_tensor(result) or list(result.shape[1:]) != [width]:
      raise errors.InputError(
        f'The network must return [N, {width}]: the mean of each change, then '
        f'the log of its deviation. End it with Dense({width}).'
      )
    mean, log = tf.split(tf.cast(result, tf.float32), 2, axis=1)
    log = _LEAST + tf.nn.softplus(_MOST - tf.nn.softplus(_MOST - log) - _LEAST)
    return mean, tf.exp(log) * tf.sign(self.change_scale)
