"""Cuts a stream of frames into episodes without inventing a transition."""

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import FIRST, LAST, MID, Frames

# What is counted, and how a report words it.
KINDS = {
  'lone_boundary': 'boundary frames with no steps, skipped',
  'no_head': 'episodes with no head',
  'closed_by_last_step': 'episodes closed with last_step',
  'cut_short': 'episodes with no boundary frame, ended a frame early',
  'filler': 'terminated episodes with no final observation',
  'lone_step': 'single frames with no next observation, skipped',
  'boundary_discount': 'episodes with discount 0 on the boundary frame only',
  'reset': 'resets in the middle of an episode',
  'jump': 'episodes that end at a jump with no flag',
  'no_step': 'rows that hold a reset and no step, skipped',
  'unjudged': "terminations with no head, which a time limit can't judge",
}


class Split(NamedTuple):
  """The parts of `Episodes` that a stream of frames holds."""

  frames: Frames
  lengths: np.ndarray
  extras: dict[str, nest.Nest]
  facts: dict[str, np.ndarray]
  fragments: collections.Counter[str]
  origin: np.ndarray  # [episodes], where each began in the stream.


def describe(fragments: Mapping[str, int]) -> str:
  """Words the counts of `Episodes.fragments`."""
  parts = [f'{KINDS.get(k, k)}: {n:,}' for k, n in fragments.items() if n]
  return '; '.join(parts) or 'none'


def split(
  frames: Frames,
  row_lengths: np.ndarray,
  *,
  extras: dict[str, nest.Nest] | None = None,
  last_step: Any = None,
  boundary_terminates: bool = False,
) -> Split:
  """Applies the rules for fragments.

  Args:
    frames: Columns of shape [N, ...], which are not changed.
    row_lengths: [rows], the lengths of independent streams that lie end to end
      in `frames`.
    extras: More columns of shape [N, ...].
    last_step: The `TimeStep` that follows each row, or None.
    boundary_terminates: Whether discount 0 on a boundary frame means that the
      episode terminated.

  Returns:
    New arrays that hold whole episodes.
  """
  _check_step_types(frames)
  kind, after = frames.step_type, frames.next_step_type
  row_ends = row_lengths.cumsum() - 1
  ends_run = np.ones(len(kind), bool)
  ends_run[:-1] = ~frames_lib.continues(
    frames._replace(step_type=kind[:-1], next_step_type=after[:-1]), kind[1:]
  )
  ends_run[row_ends[row_lengths > 0]] = True
  last = ends_run.nonzero()[0]
  if last_step is not None:
    step_type, final = _read_last_step(last_step, frames, len(row_lengths))
  if len(last) == 1 and is_plain_episode(frames):  # As after each collection.
    frames, more = nest.take((frames, extras or {}), np.arange(len(kind)))
    facts = {name: np.zeros(1, bool) for name in ('filler', 'headless')}
    counts = collections.Counter[str]()
    return Split(frames, last + 1, more, facts, counts, 0 * last)
  size = np.diff(last, prepend=-1)
  first = last - size + 1

  whole = kind[last] == LAST
  row = row_ends.searchsorted(last)
  at_row_end = row_ends[row] == last
  closed = np.zeros(len(last), bool)
  if last_step is not None:
    closed = _closable(~whole & at_row_end, after[last], step_type[row])
    _check_rewards(last_step, frames, last[closed], row[closed])
  filler = ~whole & ~closed & (after[last] == LAST)
  filler &= frames.discount[last] == 0
  lengths = size + (closed | filler)
  keep = lengths > 1
  headless = keep & (kind[first] != FIRST)
  late = whole & keep & (frames.discount[last] == 0)
  late &= frames.discount[last - 1] != 0
  follower = kind[np.minimum(last + 1, len(kind) - 1)]
  met = {
    'lone_boundary': whole & ~keep,
    'no_head': headless,
    'closed_by_last_step': closed,
    'cut_short': ~whole & ~closed & ~filler & keep,
    'filler': filler,
    'lone_step': ~whole & ~keep,
    'boundary_discount': late,
    'reset': ~whole & ~at_row_end & (after[last] != LAST) & (follower == FIRST),
  }

  lengths = lengths[keep]
  index = ranges.spans(first[keep], lengths)
  boundary = lengths.cumsum() - 1
  index[boundary] = last[keep]
  result = frames_lib.gather_episodes(frames, index, boundary[~whole[keep]])
  result.step_type[boundary - lengths + 1] = FIRST
  if closed.any():
    for name, column in nest.named(result.observation).items():
      column[boundary[closed[keep]]] = final[name][row[closed]]
  if boundary_terminates:
    result.discount[boundary[late[keep]] - 1] = 0
    result.discount[boundary[late[keep]]] = 1
  return Split(
    result,
    lengths,
    nest.take(extras or {}, index),
    {
      'filler': filler[keep] | _unmark_filler(result, boundary),
      'headless': headless[keep],
    },
    +collections.Counter({k: int(np.count_nonzero(v)) for k, v in met.items()}),
    first[keep],
  )


def is_plain_episode(frames: Frames) -> bool:
  """Says whether `split` has nothing to mend or count in an unbroken run."""
  kind = frames.step_type
  return (
    kind.item(0) == FIRST
    and kind.item(-1) == LAST
    and frames.discount.ndim == 1
    and frames.discount.item(-1) != 0
    and not (_can_mark(frames) and _is_minus_zero(frames.reward.item(-1)))
  )


def _is_minus_zero(value: float) -> bool:
  return value == 0 and math.copysign(1, value) < 0


def mark_filler(frames: Frames, boundaries: np.ndarray) -> Frames:
  """Marks filler boundaries for a store that has no room for facts.

  The mark is a reward of minus zero, which no agent can tell from zero. Without
  it, a later reader would take the repeated observation for a real move.

  Args:
    frames: Columns of shape [N, ...], which are not changed.
    boundaries: The positions of the filler frames.

  Returns:
    Frames in which `split` finds the filler again.
  """
  if not len(boundaries) or not _can_mark(frames):
    return frames
  reward = frames.reward.copy()
  reward[boundaries] = -0.0
  return frames._replace(reward=reward)


def _can_mark(frames: Frames) -> bool:
  reward = frames.reward
  return (
    isinstance(reward, np.ndarray)
    and reward.dtype.kind == 'f'
    and reward.ndim == 1
  )


def _unmark_filler(frames: Frames, boundary: np.ndarray) -> np.ndarray:
  """Finds, and removes, the marks of `mark_filler`."""
  if not _can_mark(frames):
    return np.zeros(len(boundary), bool)
  reward = frames.reward[boundary]
  marked = np.signbit(reward) & (reward == 0)
  if marked.any():
    marked &= frames.discount[boundary - 1] == 0
    for column in nest.flatten(frames.observation):
      same = column[boundary] == column[boundary - 1]
      marked &= same.reshape(len(boundary), -1).all(axis=1)
    frames.reward[boundary[marked]] = 0
  return marked


def _check_step_types(frames: Frames) -> None:
  for name in ('step_type', 'next_step_type', 'discount'):
    column = getattr(frames, name)
    kinds = 'iuf' if name == 'discount' else 'iu'
    if not (
      isinstance(column, np.ndarray)
      and column.ndim == 1
      and column.dtype.kind in kinds
    ):
      raise errors.InputError(
        f'{name} must hold one {"number" if "f" in kinds else "integer"} for '
        f'each frame, but its rows are {nest.row_types({name: column})}. '
        'Reshape or cast it.'
      )
    if name != 'discount' and (bad := (column < FIRST) | (column > LAST)).any():
      raise errors.InputError(
        f'{name} is {column[bad][0]} at frame {bad.argmax()}. Use 0 for FIRST, '
        '1 for MID and 2 for LAST.'
      )


def _read_last_step(
  last_step: Any, frames: Frames, rows: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
  """Returns its step types [rows] and its observation's leaves [rows, ...]."""
  if not hasattr(last_step, 'observation'):
    raise errors.InputError(
      f'last_step must be a TimeStep, not a {type(last_step).__name__}. Pass '
      'the first result of `driver.run()`.'
    )
  step_type = np.asarray(last_step.step_type)
  observation = nest.to_numpy(last_step.observation)
  if step_type.ndim == 0:
    step_type = step_type[None]
    observation = nest.map(lambda leaf: leaf[None], observation)
  if step_type.shape != (rows,):
    raise errors.InputError(
      f'last_step has {len(step_type)} rows, but the frames have {rows}. Pass '
      'the time step of the environment that wrote them.'
    )
  if problem := nest.differences(
    nest.row_types({'observation': observation}),
    nest.row_types({'observation': frames.observation}),
  ):
    raise errors.InputError(
      f"last_step doesn't match the frames: {problem}. Pass the time step of "
      'the environment that wrote them.'
    )
  return step_type, nest.named(observation)


def _closable(
  is_open: np.ndarray, expected: np.ndarray, given: np.ndarray
) -> np.ndarray:
  """Says which open runs are continued by the step types of `last_step`."""
  fits = (given == expected) & ((given == MID) | (given == LAST))
  if (is_open & ~fits & (expected != FIRST)).any():
    errors.warn(
      "last_step doesn't follow the last frame (was the environment reset or "
      'stepped since?), so it was not used to close that episode. Pass the '
      'time step that `driver.run()` returned.'
    )
  return is_open & fits


def _check_rewards(
  last_step: Any, frames: Frames, last: np.ndarray, row: np.ndarray
) -> None:
  """Warns of an older time step, as far as its reward or discount shows it."""
  for name in ('reward', 'discount'):
    stored = getattr(frames, name)
    given = np.ravel(getattr(last_step, name, ()))
    if (
      isinstance(stored, np.ndarray)
      and stored.ndim == 1
      and len(given) == np.size(last_step.step_type)
      and not np.allclose(given[row], stored[last])
    ):
      errors.warn(
        f'The {name} of last_step is not that of the last frame. If it is an '
        'older time step, the episode now ends with a move that never '
        'happened: pass the one that the latest `driver.run()` returned.'
      )
      return
