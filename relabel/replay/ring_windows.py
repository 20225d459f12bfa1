"""Draws windows from a uniform buffer, with NumPy or with graph ops.

The code is written once, in the functions that `Ops` lists. A frame's number is
its id times the number of rows, plus its row.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import FIRST, LAST, Frames
from relabel.sampling import windows as windows_lib

EMPTY = (
  'The buffer holds no step to sample. Collect a whole episode first. If an '
  'observer writes into several rows, call its flush().'
)
# Up to this many frames, all steps are found for each batch. Beyond it, steps
# are found by trial, and their number is estimated.
_SCAN_FRAMES = 1 << 14
_KINDS = ('step_type', 'next_step_type', 'discount')


class Ops(NamedTuple):
  """The functions whose names differ between NumPy and TensorFlow."""

  arange: Callable[..., Any]
  cast: Callable[..., Any]
  concat: Callable[..., Any]
  cond: Callable[..., Any]
  cumsum: Callable[..., Any]
  fill: Callable[..., Any]
  find: Callable[..., Any]  # The indices at which a vector is true.
  minimum: Callable[..., Any]
  positive: Callable[..., Any]  # Returns a count of steps, or raises if 0.
  reshape: Callable[..., Any]
  size: Callable[..., Any]
  take: Callable[..., Any]
  where: Callable[..., Any]


def _positive(count: int) -> int:
  if not count:
    raise errors.InputError(EMPTY)
  return count


def _positive_op(count: Any) -> Any:
  check = tf.raw_ops.Assert(condition=count > 0, data=[EMPTY])
  with tf.control_dependencies([check]):
    return tf.identity(count)


NUMPY = Ops(
  arange=np.arange,
  cast=np.asarray,
  concat=np.concatenate,
  cond=lambda condition, yes, no: yes() if condition else no(),
  cumsum=np.cumsum,
  fill=np.full,
  find=np.flatnonzero,
  minimum=np.minimum,
  positive=_positive,
  reshape=np.reshape,
  size=np.size,
  take=np.take,
  where=np.where,
)
GRAPH = Ops(
  arange=tf.range,
  cast=tf.cast,
  concat=tf.concat,
  cond=tf.cond,
  cumsum=tf.cumsum,
  fill=tf.fill,
  find=lambda flags: tf.reshape(tf.where(flags), [-1]),
  minimum=tf.minimum,
  positive=_positive_op,
  reshape=tf.reshape,
  size=lambda x: tf.size(x, tf.int64),
  take=tf.gather,
  where=tf.where,
)


class View(NamedTuple):
  """A uniform buffer while its lock is held.

  Attributes:
    ops: `NUMPY` or `GRAPH`.
    rows: The buffer's rows.
    length: The frames that each row has room for.
    oldest: The id of the oldest frame of a row.
    end: One past the id of the newest frame that may be read.
    read: Maps positions and the names of fields to frames with those fields.
  """

  ops: Ops
  rows: int
  length: int
  oldest: Any
  end: Any
  read: Callable[[Any, Sequence[str]], Frames]

  def position(self, ids: Any, numbers: Any) -> Any:
    """Returns where the frames `ids` lie in the rows of frames `numbers`."""
    if self.rows == 1:
      return ids % self.length
    return ids % self.length + numbers % self.rows * self.length

  def id(self, numbers: Any) -> Any:
    return numbers if self.rows == 1 else numbers // self.rows


def draw(
  view: View,
  integers: Callable[[Any, Any, int], Any],
  count: int,
  size: int,
  discount: float,
) -> tuple[Frames, windows_lib.SampleInfo]:
  """Gives every stored step the same chance to start a padded window.

  Args:
    view: The buffer.
    integers: Maps `low`, `high` and `n` to n random integers below `high`.
    count: The windows in the batch.
    size: The frames in a window, at least 2.
    discount: From `windows.boundary_discount`.

  Returns:
    Windows [count, size, ...], and their info.
  """
  ops = view.ops
  numbers, chance = _starts(view, integers, count)
  windows, real = _windows(view, numbers, size, discount)
  return windows, windows_lib.SampleInfo(
    ids=numbers,
    probabilities=ops.fill([count], chance),
    weights=ops.fill([count], np.float32(1)),
    mask=ops.cast(real, np.float32),
  )


def _links(view: View, numbers: Any, ids: Any) -> tuple[Frames, Any, Any, Any]:
  """Applies the rules for fragments to the frames `ids`.

  Args:
    view: The buffer.
    numbers: Frames in the same rows.
    ids: Those from `view.end` on give results that mean nothing.

  Returns:
    The frames' step types and discounts; whether each is no boundary frame;
    whether the next frame goes on from it; and whether it begins a step. A
    termination is a step even if its final observation is missing.
  """
  later = ids + 1
  frames = view.read(view.position(ids, numbers), _KINDS)
  kind = view.read(view.position(later, numbers), _KINDS[:1]).step_type
  acts = frames.step_type != LAST
  goes_on = frames_lib.continues(frames, kind) & (later < view.end)
  terminal = (frames.next_step_type == LAST) & (frames.discount == 0)
  return frames, acts, goes_on, goes_on | (acts & terminal)


def _starts(
  view: View, integers: Callable[[Any, Any, int], Any], count: int
) -> tuple[Any, Any]:
  """Returns the numbers of `count` random steps, and the chance of each."""
  ops = view.ops
  low, high = view.oldest * view.rows, view.end * view.rows
  # At least half of the frames of whole episodes begin a step.
  trials = int(2 * count + 8 * count**0.5 + 32)

  def steps_among(numbers: Any) -> Any:
    return ops.take(
      numbers, ops.find(_links(view, numbers, view.id(numbers))[3])
    )

  def scan() -> tuple[Any, Any]:
    steps = steps_among(ops.arange(low, high))
    total = ops.positive(ops.size(steps))
    chosen = ops.take(steps, integers(np.int64(0), total, count))
    return chosen, ops.cast(total, np.float32)

  def by_trial() -> tuple[Any, Any]:
    steps = steps_among(integers(low, high, trials))
    found = ops.size(steps)
    total = ops.cast(found * (high - low), np.float32) / np.float32(trials)
    return ops.cond(found < count, scan, lambda: (steps[:count], total))

  if view.rows * view.length <= max(_SCAN_FRAMES, trials):
    numbers, total = scan()
  else:
    small = high - low <= max(_SCAN_FRAMES, trials)
    numbers, total = ops.cond(small, scan, by_trial)
  return ops.reshape(numbers, [count]), np.float32(1) / total


def _windows(
  view: View, numbers: Any, size: int, discount: float
) -> tuple[Frames, Any]:
  """Returns padded windows [B, size], and which of their pairs are steps."""
  ops, time, count = view.ops, np.arange(size), numbers.shape[0]
  numbers = ops.reshape(numbers, [count, 1])
  first = view.id(numbers)
  kinds, acts, goes_on, begins = _links(view, numbers, first + time)
  # A frame is reached if no link before it is broken. The window's last frame
  # counts as a step unless it is a boundary frame.
  broken = ops.cast(~goes_on, np.int64)
  reached = ops.cumsum(broken, 1) == broken
  real = reached & ops.where(time == size - 1, acts, begins)

  def repeat_last(flags: Any, fields: Sequence[str]) -> Frames:
    ids = first + (ops.cumsum(ops.cast(flags, np.int64), 1) - 1)
    return view.read(view.position(ids, numbers), fields)

  def pad(column: Any, value: float) -> Any:
    shape = [count, size] + [1] * (len(column.shape) - 2)
    flags = real if len(shape) == 2 else ops.reshape(real, shape)
    return ops.where(flags, column, ops.cast(value, column.dtype))

  acted = repeat_last(real, ('action', 'policy_info', 'reward'))
  step_follows = ops.concat([real[:, 1:], np.ones((count, 1), bool)], 1)
  last = ops.cast(LAST, kinds.next_step_type.dtype)
  windows = acted._replace(
    step_type=pad(kinds.step_type, LAST),
    observation=repeat_last(reached, ('observation',)).observation,
    next_step_type=pad(
      ops.where(step_follows, kinds.next_step_type, last), FIRST
    ),
    reward=nest.map(lambda column: pad(column, 0), acted.reward),
    discount=pad(kinds.discount, discount),
  )
  return windows, real[:, :-1]
