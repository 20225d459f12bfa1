"""Infers a task's latent from recent steps, while the network stays fixed.

The posterior is computed at M fixed points that cover the prior N(0, I). Unlike
gradient descent, that needs no step size and meets no local optimum, and a new
step costs one batched call of the network.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from relabel.planning import rollouts

# M, for latents of size 1, 2, and more. These Sobol sequences are symmetric.
_POINTS = (63, 255, 1023)
# The points are spread this much wider than the prior, to reach its tails.
_WIDENING = 1.5


class Latent(NamedTuple):
  """A Gaussian belief: `mean` and `deviation`, each [..., latent_size]."""

  mean: Any
  deviation: Any


class Grid:
  """The points for latents of one size.

  Attributes:
    points: float32 [M, L].
  """

  def __init__(self, size: int) -> None:
    count = _POINTS[min(size, len(_POINTS)) - 1]
    with tf.init_scope():
      normal = tf.math.ndtri(tf.math.sobol_sample(size, count)).numpy()
    self.points: np.ndarray = normal * np.float32(_WIDENING)
    self._log_prior = (normal**2 - self.points**2).sum(axis=1) / 2

  def evidence(
    self,
    moments: rollouts.Moments,
    context: rollouts.Context,
    action: tf.Tensor,
    change: tf.Tensor,
  ) -> tf.Tensor:
    """Returns the log-likelihoods [N, M] of N steps, up to a constant a row."""
    count = len(self.points)
    latent = tf.tile(self.points, [tf.shape(action)[0], 1])
    mean, deviation = moments(
      rollouts.repeat(context, count)._replace(latent=latent),
      tf.repeat(action, count, axis=0),
    )
    losses = negative_log_likelihood(
      tf.repeat(change, count, axis=0) - mean, deviation
    )
    result = -tf.reshape(tf.reduce_sum(losses, axis=1), [-1, count])
    return result - tf.reduce_max(result, axis=1, keepdims=True)

  def posterior(self, evidence: Any) -> Latent:
    """Returns tensors [N, L], given the sum [N, M] of some steps' evidence."""
    weights = tf.nn.softmax(evidence + self._log_prior)
    mean = tf.matmul(weights, self.points)
    squares = tf.square(self.points - mean[:, None])
    return Latent(mean, tf.sqrt(tf.einsum('nm,nml->nl', weights, squares)))


def negative_log_likelihood(
  error: tf.Tensor, deviation: tf.Tensor
) -> tf.Tensor:
  """Returns minus Gaussian log-densities, less a constant; 0 if no spread."""
  safe = tf.where(deviation > 0, deviation, 1.0)
  return tf.square(tf.math.divide_no_nan(error, deviation)) / 2 + tf.math.log(
    safe
  )
