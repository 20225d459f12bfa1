"""Keeps a buffer's own `as_dataset` and `get_next` within episodes.

Copies are short, so about half of the pairs that a uniform buffer draws would
join the end of one episode to the start of the next. The sampling methods are
replaced on the one buffer object; its class and its variables stay as they are.
"""

import gc
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.replay_buffers import tf_uniform_replay_buffer

from relabel.episodes import errors
from relabel.episodes.frames import LAST
from relabel.replay import datasets, internals, reverb_target, tf_data
from relabel.sampling import windows

# The function that a TFUniformReplayBuffer's dataset traces when it is made.
_TRACED = 'TFUniformReplayBuffer._as_dataset.<locals>.get_next'


def keep_within_episodes(buffer: Any, seed: int | None) -> None:
  """Replaces the sampling of a buffer that needs it, unless that was done."""
  if isinstance(buffer, reverb_target.ReverbTarget):
    buffer = buffer.replay_buffer
  if '_as_dataset' in getattr(buffer, '__dict__', ()):
    return
  if reverb_target.is_reverb_buffer(buffer):
    buffer._as_dataset = _whole_items(buffer)
  elif ring := internals.ring(buffer):
    _refuse_earlier_dataset(buffer)
    buffer._single_deterministic_pass_dataset = _filtered(
      buffer._single_deterministic_pass_dataset,
      getattr(buffer, '_dataset_drop_remainder', False),
    )
    if ring.can_replace_sampling():
      sampler = _Sampler(buffer, seed)
      buffer._get_next = sampler.get_next
      buffer._as_dataset = sampler.as_dataset
    else:
      buffer._as_dataset = _filtered(buffer._as_dataset, True)


class _Sampler:
  """Gives the batches of `relabel.as_dataset` in the form of a buffer's own."""

  def __init__(self, buffer: Any, seed: int | None) -> None:
    self._buffer, self._seed = buffer, seed
    self._ring = internals.ring(buffer)
    self._ops: dict[tuple[int, int | None], Callable[[], Any]] = {}

  def get_next(
    self,
    sample_batch_size: int | None = None,
    num_steps: int | None = None,
    time_stacked: bool = True,
  ) -> Any:
    if isinstance(self._ring, internals.TFRing):
      return self._op(sample_batch_size, num_steps, time_stacked)()
    with tf.init_scope():  # A Python buffer gives arrays, even in a graph.
      frames = self._op(sample_batch_size, num_steps, time_stacked)()
      return tf.nest.map_structure(lambda x: x.numpy(), frames)

  def as_dataset(
    self,
    sample_batch_size: int | None = None,
    num_steps: int | None = None,
    sequence_preprocess_fn: Any = None,
    num_parallel_calls: int | None = None,
  ) -> tf.data.Dataset:
    del num_parallel_calls  # Batches are drawn one at a time.
    if sequence_preprocess_fn is not None:  # As in both uniform buffers.
      raise NotImplementedError('sequence_preprocess_fn is not supported.')
    return tf_data.Endless(self._op(sample_batch_size, num_steps, True))

  def _op(
    self, batch_size: int | None, num_steps: int | None, time_stacked: bool
  ) -> Callable[[], Any]:
    _check_length(num_steps)
    count = 1 if batch_size is None else batch_size
    key = errors.whole_number('sample_batch_size', count), num_steps
    if key not in self._ops:
      self._ops[key] = datasets.ring_op(self._buffer, *key, None, self._seed)
    sample, ring = self._ops[key], self._ring

    def shaped(tensors: Any) -> Any:
      if batch_size is None:
        tensors = tf_data.cut(tensors, 0)
      if time_stacked or num_steps is None:
        return tensors
      return tf_data.unstack_time(tensors, num_steps, batch_size is not None)

    def op() -> Any:
      frames, info = sample()
      if not isinstance(ring, internals.TFRing):  # A Python buffer has no info.
        frames = shaped(frames)
        return frames if time_stacked or num_steps is None else list(frames)
      ids, chances = info.ids // ring.rows, info.probabilities
      if num_steps is not None:
        ids = ids[:, None] + tf.range(num_steps, dtype=tf.int64)
      return shaped(frames), tf_uniform_replay_buffer.BufferInfo(
        shaped(ids), chances[0] if batch_size is None else chances
      )

    return op


def _check_length(num_steps: int | None) -> None:
  if windows.size_of(num_steps) > 2:
    raise errors.InputError(
      'This buffer holds relabeled copies, which are short episodes, so '
      f'windows of {num_steps} frames must be padded, and that needs the '
      "agent's gamma. Sample with relabel.as_dataset(buffer, "
      f'sample_batch_size, num_steps={num_steps}, gamma=...).'
    )


def _filtered(make: Callable[..., Any], drop_remainder: bool) -> Any:
  """Makes a method's datasets leave out pairs that start at a boundary."""

  def as_dataset(
    sample_batch_size: int | None, num_steps: int | None, **options: Any
  ) -> tf.data.Dataset:
    _check_length(num_steps)
    dataset = make(
      sample_batch_size=sample_batch_size, num_steps=num_steps, **options
    )
    if num_steps != 2:
      return dataset
    keep = tf.autograph.experimental.do_not_convert(
      lambda *element: tf.nest.flatten(element)[0][0] != LAST  # A step type.
    )
    if sample_batch_size is None:
      return dataset.filter(keep)
    pairs = dataset.unbatch().filter(keep)
    return pairs.batch(sample_batch_size, drop_remainder=drop_remainder)

  return as_dataset


def _whole_items(buffer: Any) -> Any:
  """Makes a Reverb buffer refuse to cut up its items, which end in padding."""
  make, length = buffer._as_dataset, buffer._sequence_length

  def as_dataset(num_steps: int | None, **options: Any) -> tf.data.Dataset:
    if length and num_steps not in (None, length):
      raise errors.InputError(
        f'Each item is a window of {length} frames, padded as '
        f'relabel.as_dataset pads, so a piece of {num_steps} frames may hold '
        f'only padding. Pass num_steps={length}, or make the buffer with '
        f'sequence_length={num_steps}.'
      )
    return make(num_steps=num_steps, **options)

  return as_dataset


def _refuse_earlier_dataset(buffer: Any) -> None:
  """Raises if a dataset is alive whose graph has the buffer's old sampling."""

  def exists() -> bool:
    holders = [buffer]
    for kind in (types.CellType, tuple, types.FunctionType):  # A closure.
      if holders:
        holders = [x for x in gc.get_referrers(*holders) if type(x) is kind]
    return any(function.__qualname__ == _TRACED for function in holders)

  if exists():
    gc.collect()  # A dataset that is out of use must not count.
    if exists():
      raise errors.InputError(
        "This buffer's as_dataset was called before the observer was made. "
        "That dataset can't be changed, and would pair the end of each "
        'relabeled copy with the start of the next. Make the observer first, '
        'and then the dataset.'
      )
