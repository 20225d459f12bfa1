"""Shows pictures as other cameras might have seen them."""

import math
from collections.abc import Mapping

import tensorflow as tf

# The most that a picture is turned, in radians; the log of the most that it is
# stretched along an axis; and the most that it is moved, as a share of a side.
_TURN, _STRETCH, _SHIFT = math.pi / 4, 0.2, 0.125
# The deviation of the offset that is added to each channel.
_OFFSET = 0.25


def recaptured(
  pictures: Mapping[str, tf.Tensor], seed: tf.Tensor
) -> dict[str, tf.Tensor]:
  """Gives each row a random viewpoint and random colours. It runs in a graph.

  Args:
    pictures: Scaled float32 [N, height, width, channels], all of one shape.
      Row i of each is seen by the same camera.
    seed: int64 [2].

  Returns:
    Pictures of the same shape.
  """
  like = next(iter(pictures.values()))
  count, (height, width, channels) = tf.shape(like)[0], like.shape[1:]
  seeds = tf.random.split(tf.ensure_shape(seed, [2]), 3)
  turn, stretch_x, stretch_y, shift_x, shift_y = tf.unstack(
    tf.random.stateless_uniform([5, count], seeds[0], -1, 1), 5
  )
  # Every rotation or reflection of the colours is as likely as any other, so
  # no hue gives the first camera away, and all contrasts keep their size.
  q, r = tf.linalg.qr(
    tf.random.stateless_normal([count, channels, channels], seeds[1])
  )
  mixing = q * tf.sign(tf.linalg.diag_part(r))[:, None]
  offset = tf.random.stateless_normal(
    [count, 1, 1, channels], seeds[2], stddev=_OFFSET
  )
  cos, sin = tf.cos(_TURN * turn), tf.sin(_TURN * turn)
  # The pixel (x, y) is read from (a x + b y + c, d x + e y + f).
  a, b = tf.unstack(tf.exp(_STRETCH * stretch_x) * [cos, -sin], 2)
  d, e = tf.unstack(tf.exp(_STRETCH * stretch_y) * [sin, cos], 2)
  x, y = (width - 1) / 2, (height - 1) / 2
  c = x - a * x - b * y + _SHIFT * width * shift_x
  f = y - d * x - e * y + _SHIFT * height * shift_y
  transforms = tf.pad(tf.stack([a, b, c, d, e, f], axis=1), [[0, 0], [0, 2]])

  def seen(rows: tf.Tensor) -> tf.Tensor:
    moved = tf.raw_ops.ImageProjectiveTransformV3(
      images=rows,
      transforms=transforms,
      output_shape=[height, width],
      fill_value=0.0,
      interpolation='BILINEAR',
      fill_mode='NEAREST',
    )
    return tf.einsum('nhwc,ncd->nhwd', moved, mixing) + offset

  return {name: seen(rows) for name, rows in pictures.items()}
