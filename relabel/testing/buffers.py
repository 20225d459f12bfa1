"""Real TF-Agents buffers for tests, filled and read by their public methods."""

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.trajectories import trajectory

from relabel.testing import data, reference


def spec_of(frames):
  """Returns the tensor spec of columns [N, ...]."""
  return tf.nest.map_structure(
    lambda column: tf.TensorSpec(column.shape[1:], column.dtype),
    trajectory.Trajectory(*frames),
  )


def uniform(like, rows=1, length=200):
  return tf_uniform_replay_buffer.TFUniformReplayBuffer(
    spec_of(like), rows, length
  )


def fill(buffer, *rows):
  """Adds the columns of each row with `add_batch`, a frame at a time."""
  block = tf.nest.map_structure(lambda *xs: np.stack(xs), *rows)
  for t in range(block.step_type.shape[1]):
    buffer.add_batch(trajectory.Trajectory(*data.cut(block, np.s_[:, t])))
  return buffer


def rows_of(buffer):
  """Returns each row of a uniform buffer as the reference's frames."""
  block = tf.nest.map_structure(np.asarray, buffer.gather_all())
  return [
    reference.rows(tf.nest.map_structure(lambda x, row=row: x[row], block))
    for row in range(len(block.step_type))
  ]
