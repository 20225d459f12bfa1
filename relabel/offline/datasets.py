"""`as_dataset`: windows that are safe to learn from, as a `tf.data.Dataset`."""

import functools
from typing import Any

import tensorflow as tf

from relabel.episodes import errors
from relabel.offline import fixed_store, intake, sources
from relabel.replay import datasets, tf_data
from relabel.sampling import sampler as sampler_lib
from relabel.sampling import windows
from relabel.transforms import hindsight as hindsight_lib


def as_dataset(
  replay_buffer: Any,
  sample_batch_size: int,
  num_steps: int | None = 2,
  *,
  gamma: float | None = None,
  seed: int | None = None,
  hindsight: hindsight_lib.Hindsight | None = None,
  relabel_probability: float = 0.8,
) -> tf.data.Dataset:
  """Samples windows that start at a step and stay within its episode.

  A buffer's own `as_dataset` also starts windows at boundary frames, which most
  agents learn from as if the reset were a move.

  Args:
    replay_buffer: Any buffer but Reverb's; each batch is drawn from what it
      holds at that time, and relabeled if the buffer has a hindsight. Or else
      a path, a glob or `Episodes`.
    sample_batch_size: The windows in a batch.
    num_steps: The frames in a window: n + 1 for n-step targets. None gives
      single steps with no time axis, and 1 the same with one.
    gamma: The agent's discount factor. Required if `num_steps` is over 2.
    seed: Fixes the draws.
    hindsight: For files and `Episodes`: relabels the windows, as a
      `HindsightReplayBuffer` does.
    relabel_probability: The share of the windows that it relabels.

  Returns:
    Endless pairs of a `Trajectory` [sample_batch_size, num_steps, ...] and its
    `SampleInfo`.
  """
  count = errors.whole_number('sample_batch_size', sample_batch_size)
  if not sources.is_source(replay_buffer):
    if hindsight is not None:
      raise errors.InputError(
        'hindsight is for files and Episodes. To relabel a live buffer as it '
        'is sampled, make it a HindsightReplayBuffer, a GoalBuffer or a '
        'TaskBuffer, and give that the hindsight.'
      )
    return datasets.of_buffer(replay_buffer, count, num_steps, gamma, seed)
  share = errors.number('relabel_probability', relabel_probability, 0, 1)
  windows.boundary_discount(windows.size_of(num_steps), gamma)
  if not isinstance(hindsight, hindsight_lib.Hindsight | None):
    raise errors.InputError(
      f'hindsight must be a Hindsight, not a {type(hindsight).__name__}. Run '
      'other transforms first, with relabel.apply.'
    )
  parts, goes_on = sources.open_parts(replay_buffer, sources.options()), False
  if hindsight is None:
    store = fixed_store.FixedStore(parts)
  else:
    index = fixed_store.index(parts, hindsight.unsafe_key)
    parts, terminate = intake.prepare(parts, hindsight)
    # A window's rewards are copied as bytes, so they must be an array.
    parts = list(map(intake.with_stored_rewards, parts))
    goes_on = not terminate
    store = fixed_store.FixedStore(parts, index)
  sampler = sampler_lib.Sampler(store, hindsight, share, gamma, seed)
  sampler.goes_on = goes_on
  sample = functools.partial(sampler.sample, count, num_steps)
  return tf_data.Endless(
    tf_data.sample_op(sample, store.like, count, num_steps)
  )
