"""Builds `Episodes` from arrays with a row for each step, and cuts them."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames

# A fact, true where the source had no rewards and zeros stand in for them.
UNSCORED = episodes_lib.UNSCORED


def from_steps(
  steps: Any,
  *,
  observation: nest.Nest,
  action: nest.Nest,
  final_observation: nest.Nest = None,
  unclosed: np.ndarray | None = None,
  reward: np.ndarray | None = None,
  terminated: np.ndarray | None = None,
  discount: np.ndarray | None = None,
  policy_info: nest.Nest = (),
  extras: Mapping[str, nest.Nest] | None = None,
  facts: Mapping[str, Any] | None = None,
  first_id: int = 0,
  like: Frames | None = None,
) -> Episodes:
  """Builds E episodes from their S steps, which lie end to end.

  Each array has T or T + 1 rows for an episode of T steps, so S or S + E in
  all. With T, the boundary frame repeats the last row. Observations are the
  exception: without the final one, the rules for fragments apply, so that a
  truncated episode loses its last step and a terminated one gets a filler.

  Args:
    steps: [E], the T of each episode. One with none is counted, and skipped.
    observation: A nest of arrays.
    action: A nest of arrays.
    final_observation: A nest of arrays [E, ...], for the boundary frames.
    unclosed: [E], whose `final_observation` is unknown, and is not read.
    reward: One number a row. None gives zeros, and the fact `UNSCORED`.
    terminated: [E], whether each last step gets discount 0. The others are
      truncated, as all are by default.
    discount: One number a row; by default 1.
    policy_info: A nest of arrays.
    extras: Nests of arrays.
    facts: Arrays [E, ...].
    first_id: The id of the first episode, unless `facts` has ids. Pass the
      number of episodes in the chunks so far.
    like: Gives the dtypes of step types, rewards and discounts. By default they
      are int32 and float32.

  Returns:
    The episodes, in arrays of their own.
  """
  steps = np.asarray(steps, np.int64)
  total, lengths = int(steps.sum()), steps + 1
  facts = dict(facts or {})
  if reward is None:
    reward, facts[UNSCORED] = np.zeros(total), np.ones(len(steps), bool)
  kind_type, reward_type, discount_type = (
    (like.step_type.dtype, like.reward.dtype, like.discount.dtype)
    if like
    else (np.int32, np.float32, np.float32)
  )
  discount = np.ones(total) if discount is None else discount
  fields = {
    'observation': observation,
    'action': action,
    'policy_info': policy_info,
    'reward': numbers('reward', reward, reward_type),
    'discount': numbers('discount', discount, discount_type),
    'extras': dict(extras or {}),
  }
  for name, column in nest.named(fields).items():
    if column.shape[:1] not in ((total,), (total + len(steps),)):
      raise errors.InputError(
        f'{name} has shape {column.shape}, but there are {total:,} steps in '
        f'{len(steps):,} episodes. Save a row for each step, or one more in '
        'each episode.'
      )
  frames_lib.check_columns({'facts': facts}, (len(steps),), 'episode')
  is_closed = all(len(leaf) > total for leaf in nest.flatten(observation))

  kept = (steps > 0).nonzero()[0]
  boundaries = lengths[kept].cumsum() - 1
  by_frame = ranges.spans(ranges.starts(lengths)[kept], lengths[kept])
  by_step = ranges.spans(ranges.starts(steps)[kept], lengths[kept])
  by_step[boundaries] -= 1
  fields = nest.map(
    lambda x: nest.take_rows(x, by_step if len(x) == total else by_frame),
    fields,
  )
  more = fields.pop('extras')
  kinds = np.full(len(by_frame), MID, kind_type)
  frames = Frames(step_type=kinds, next_step_type=kinds.copy(), **fields)
  frames.step_type[boundaries - steps[kept]] = FIRST
  frames.next_step_type[boundaries - 1] = LAST
  frames_lib.mark_boundaries(frames, boundaries)
  if terminated is not None:
    frames.discount[boundaries[np.asarray(terminated, bool)[kept]] - 1] = 0
  if final_observation is not None:
    is_closed = True
    for column, final in zip(
      nest.flatten(frames.observation),
      nest.flatten(final_observation),
      strict=True,
    ):
      column[boundaries] = final[kept]

  is_open = np.full(len(kept), not is_closed)
  if unclosed is not None:
    is_open |= unclosed[kept]
  if not is_open.any():
    split = fragments.Split(
      frames=frames,
      lengths=lengths[kept],
      extras=more,
      origin=kept,
      facts={},
      fragments=collections.Counter(),
    )
  else:
    rows = np.delete(np.arange(len(kinds)), boundaries[is_open])
    sizes = lengths[kept] - is_open
    split = fragments.split(
      nest.take(frames, rows), sizes, extras=nest.take(more, rows)
    )
    kept = kept[ranges.starts(sizes).searchsorted(split.origin)]
  if empty := int((steps == 0).sum()):
    split.fragments['lone_boundary'] += empty
  for name, column in facts.items():
    split.facts[name] = np.asarray(column)[kept]
  return episodes_lib.from_split(split, first_id)


def truncate(
  episodes: Episodes, steps: np.ndarray, where: np.ndarray | None = None
) -> Episodes:
  """Keeps the first steps of each episode, and drops those left with none.

  Args:
    episodes: E episodes, which are not changed.
    steps: [E], how many steps each keeps. They keep their discounts.
    where: [E], whose last frame is made a boundary; by default everyone's. It
      must hold those that lose a step.

  Returns:
    The episodes, in arrays of their own.
  """
  kept = (steps > 0).nonzero()[0]
  lengths = steps[kept] + 1
  index = ranges.spans(episodes.starts[kept], lengths)
  boundaries = lengths.cumsum() - 1
  if where is not None:
    boundaries = boundaries[where[kept]]
  facts = nest.take(episodes.facts, kept)
  facts['filler'] &= lengths == episodes.lengths[kept]
  frames = frames_lib.gather_episodes(episodes.frames, index, boundaries)
  extras = nest.take(episodes.extras, index)
  return episodes_lib.unchecked(frames, lengths, extras, facts)


def numbers(name: str, column: Any, dtype: Any = np.float32) -> np.ndarray:
  """Returns [rows] or [rows, 1] as [rows] of `dtype`."""
  if not (
    isinstance(column, np.ndarray)
    and column.dtype.kind in 'biuf'
    and column.ndim
    and column.size == len(column)
  ):
    raise errors.InputError(
      f'{name} must hold one number for each step. Save it with the shape '
      '[steps] or [steps, 1].'
    )
  return column.reshape(-1).astype(dtype, copy=False)
