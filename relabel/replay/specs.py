"""Matches frames with the data spec of a buffer."""

from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import Frames


class Spec:
  """A `Trajectory` of array or tensor specs.

  Attributes:
    empty: No frames, with the spec's nests, dtypes and shapes.
    fields: The field of each leaf, in the order of `tf.nest.flatten`.
    pack: Returns such leaves as frames.
  """

  def __init__(self, data_spec: Any) -> None:
    if not all(hasattr(data_spec, name) for name in Frames._fields):
      raise errors.InputError(
        f"The buffer's data_spec is a {type(data_spec).__name__}. It must be a "
        'Trajectory, such as `agent.collect_data_spec`.'
      )
    self.empty = empty_frames(data_spec)
    self._types = nest.row_types(self.empty)
    self._signature = signature(self.empty)
    self.fields = [name.split('/')[0] for name in self._types]
    self.pack = nest.packer(self.empty)

  def conform(self, frames: Frames) -> Frames:
    """Checks frames [N, ...], and returns them in the spec's own nests."""
    columns = nest.named(frames)
    if self._signature != signature(columns) and (
      problem := nest.differences(nest.row_types(frames), self._types)
    ):
      raise errors.InputError(
        f"The frames don't match the buffer's data_spec: {problem} in the "
        'spec. Change the spec, or convert the data with '
        '`episodes.replace(field=...)`.'
      )
    return self.pack([columns[name] for name in self._types])


def empty_frames(data_spec: Any) -> Frames:
  def empty(spec: Any) -> np.ndarray:
    dtype = tf.as_dtype(spec.dtype).as_numpy_dtype
    return np.zeros((0, *tf.TensorShape(spec.shape).as_list()), dtype)

  return frames_lib.as_frames(tf.nest.map_structure(empty, data_spec))


def signature(frames: nest.Nest) -> list[Any]:
  """Is equal only where `nest.row_types` is, and much quicker to make."""
  columns = frames if isinstance(frames, dict) else nest.named(frames)
  return [(name, x.dtype, x.shape[1:]) for name, x in columns.items()]
