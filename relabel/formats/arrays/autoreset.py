"""Finds the resets that a log holds as if they were moves.

A vector environment resets by itself. In the same step, the reset takes the
place of the final observation. In the next step, it gets a row of its own, with
reward 0. Either way the next observation at an end is the following row's.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.formats import base, columns

_ENDS = 32  # How many of each kind are looked at.
_NUMBERS = 1 << 20  # How many are searched for a time limit.


class Resets(NamedTuple):
  """What lies at the marked ends. If in doubt, all of it is assumed."""

  hides_terminal: bool = False  # A termination's next observation is a reset.
  hides_truncated: bool = False  # So is a truncation's.
  own_row: bool = False  # The row after an end is a reset, and no step.


def stated(mode: str | None) -> Resets:
  return Resets(mode == 'same_step', mode == 'same_step', mode == 'next_step')


def jumps(block: Mapping[str, Any]) -> np.ndarray:
  """[rows - 1], whether the next observation is not that of the next row."""
  return _differ(
    columns.part(block['observations'], slice(1, None)),
    columns.part(block['next_observations'], slice(-1)),
  )


def _differ(one: nest.Nest, other: nest.Nest) -> np.ndarray:
  result = np.zeros(len(columns.first(one)), bool)
  for now, after in zip(nest.flatten(one), nest.flatten(other), strict=True):
    differs = now != after
    if now.dtype.kind in 'fc':
      differs &= ~(np.isnan(now) & np.isnan(after))
    result |= differs.any(axis=tuple(range(1, differs.ndim)))
  return result


def _numbers(observations: nest.Nest) -> np.ndarray:
  """Returns [rows, up to 256 numbers of each array], all finite."""
  parts = [np.zeros((len(columns.first(observations)), 0))]
  for leaf in nest.flatten(observations):
    if leaf.dtype.kind in 'biuf' and leaf.size:
      flat = leaf.reshape(len(leaf), -1)
      parts.append(flat[:, :: -(-flat.shape[1] // 256)])
  return np.nan_to_num(np.hstack(parts)).clip(-1e30, 1e30)


def judge(
  found: Mapping[str, Any],
  is_end: np.ndarray,
  terminal: np.ndarray,
  seam: np.ndarray,
  options: base.Options,
) -> Resets:
  """Says what lies at the ends, and warns unless `options.autoreset` did.

  Args:
    found: Nests of columns, which it rewinds.
    is_end: [rows], the marked ends.
    terminal: [rows], those that are terminations.
    seam: [rows], where the next row is another environment's.
    options: How to read.
  """
  mode, has_next = options.autoreset, 'next_observations' in found
  inner = (is_end & ~seam)[:-1].nonzero()[0]
  if mode == 'disabled' or not len(inner) or (mode and not has_next):
    return stated(mode)
  kinds = (terminal[inner], ~terminal[inner])
  at = np.concatenate([inner[kind][:_ENDS] for kind in kinds])
  index, places = np.unique(
    (at + np.arange(-1, 3)[:, None]).clip(0, len(is_end) - 1),
    return_inverse=True,
  )

  def around(name: str) -> list[nest.Nest]:
    """Returns the rows before the ends, at them, and the two after."""
    held = nest.map(
      lambda c: columns.gather(c, index, options.chunk_bytes), found[name]
    )
    return [nest.take(held, row) for row in places.reshape(4, -1)]

  # A reset's own row has no mark and no reward.
  may_have_row, stands_out = not is_end[inner + 1].any(), False
  if 'rewards' in found:
    before, _, after, beyond = around('rewards')
    may_have_row &= not after.any()
    stands_out = bool(before.all() and beyond.all())
  is_telling = stands_out and len(at) > 2
  if not has_next and not may_have_row:
    return Resets()
  seen = around('observations')
  following = around('next_observations') if has_next else seen[1:]
  hides = [True, True]
  if has_next:
    same = ~_differ(following[1], seen[2])
    # Some programs put the final observation back at truncations only.
    parts = (same[terminal[at]], same[~terminal[at]])
    hides = [bool((p if len(p) else same).mean() > 0.75) for p in parts]
    if not any(hides):
      return Resets()
  if mode:
    return Resets(*hides) if mode == 'same_step' else stated(mode)

  # Of three moves in a row, a reset has most of the distance.
  moves = np.stack(
    [
      np.abs(_numbers(b) - _numbers(a)).sum(axis=0)
      for a, b in zip(seen[:3], following[:3], strict=True)
    ]
  )
  moves = moves[:, moves.any(axis=0)]
  usual, early, late = (moves / moves.sum(0)).sum(1) / max(moves.shape[1], 1)
  is_late = late > 0.9 or (late > 0.5 and (is_telling or len(at) >= 8))
  if may_have_row and all(hides) and is_late:
    errors.warn(
      'The row after each end holds a reset, as with autoreset in the next '
      f'step, and is skipped. {_choice()}'
    )
    return stated('next_step')
  if not has_next and (early > 0.5 or not is_telling):
    seems_late = (late > 0.5 or stands_out) and early <= 5 * usual
    if seems_late or (early <= 0.5 and len(at) >= 8 and 'rewards' in found):
      errors.warn(
        'The row after each end is read as a step, but may be a reset. '
        + _choice()
      )
    return Resets()
  if has_next and (early > 0.5 or not may_have_row or not all(hides)):
    errors.warn(
      'At marked ends the next observation is the following first one, as with '
      f'autoreset in the same step, so it is not used. {_choice()}'
    )
    return Resets(*hides)
  errors.warn(
    'A reset lies in the row of each end or in the one after, so neither move '
    f'is used. {_choice()}'
  )
  return Resets(True, True, True)


def _first_rows(
  found: Mapping[str, Any], most: int, options: base.Options
) -> np.ndarray:
  """Returns the `_numbers` of as many first observations as are cheap."""
  leaves = nest.flatten(found['observations'])
  width = sum(column.row_bytes for column in leaves)
  count = min(leaves[0].rows, most, 4 * _NUMBERS // max(width, 1) + 1)
  index = np.arange(count)
  return _numbers(
    [columns.gather(column, index, options.chunk_bytes) for column in leaves]
  )


def warn_of_turns(found: Mapping[str, Any], options: base.Options) -> bool:
  """Warns, and says so, if the rows seem to be of environments in turn."""
  seen = _first_rows(found, 2048, options)
  if len(seen) < 64 or not seen.size:
    return False
  seen = seen[:, :: seen.shape[1] // 32 + 1]
  seen = seen / (seen.std(axis=0) + 1e-30)

  def distance(lag: int, most: int | None = None) -> float:
    return float(np.abs(seen[lag:][:most] - seen[:-lag][:most]).mean())

  near = distance(1)
  if near <= 0.3 * distance(len(seen) // 2 | 1):
    return False
  lag = min(range(2, len(seen) // 4 + 1), key=lambda n: distance(n, 128))
  # Episodes that repeat each other are as near after two periods as after one.
  if distance(lag) >= min(0.5 * near, 0.8 * distance(2 * lag)):
    return False
  errors.warn(
    f'Its observations are far from the next row, but near the one {lag:,} '
    f'rows on. If {lag:,} environments take turns, its moves never happened: '
    f'save the arrays as [time, {lag}, ...], and pass '
    f'{errors.option("autoreset=")}.'
  )
  return True


def warn_of_time_limit(
  found: Mapping[str, Any], sizes: np.ndarray, options: base.Options
) -> None:
  """Looks for an unmarked time limit within episodes of `sizes` rows.

  It warns if most moves at some period stand out from the other moves.

  Raises:
    InputError: If nearly all of those moves are jumps, which proves resets.
  """
  if sizes.max(initial=0) < 20:
    return
  seen = _first_rows(found, 20_000, options)
  count = len(seen)
  place = ranges.spans(np.zeros_like(sizes), sizes.clip(max=count))[1:count]
  moves, place = np.abs(np.diff(seen, axis=0))[place > 0], place[place > 0]
  if not len(moves):
    return
  size = (moves / (moves.mean(axis=0) + 1e-30)).sum(axis=1)
  if not (length := _period(size, place)):
    return
  at_limit = place % length == 0
  suspects, large = size[at_limit], np.quantile(size[~at_limit], 0.99)
  if len(suspects) < 2 or np.median(suspects) <= large:
    return
  # A goal that is drawn anew jumps too, while the rest of the state moves on.
  moving = 2 * np.count_nonzero(moves, axis=0) > len(moves)
  usual = np.quantile(moves[~at_limit], 0.99, axis=0)
  jumped = (moves[at_limit] > 2 * usual)[:, moving].any(axis=1)
  advice = f'pass {errors.option("episode_rows=")}{length}.'
  if len(suspects) >= 3 and jumped.mean() >= 0.75:
    raise errors.InputError(
      f'It marks no timeouts, but the observations jump every {length:,} rows, '
      'so several episodes are joined. If the jumps are real moves, give a '
      f'time limit of {sizes.max():,} rows or more. To separate the episodes, '
      + advice
    )
  errors.warn(
    f'It marks no timeouts, but the observations move unusually far every '
    f'{length:,} rows. If the environment was reset there, {advice}'
  )


def _period(size: np.ndarray, place: np.ndarray) -> int | None:
  """Returns the period in `place` at which moves are too large for chance."""
  as_large = len(size) - np.sort(size).searchsorted(size)
  surprise = np.bincount(place, np.log(len(size) / as_large))
  counts = np.bincount(place)
  best, most = None, np.log(len(counts)) + 2
  for period in range(5, len(counts)):
    count = counts[period::period].sum()
    mean = surprise[period::period].sum() / count
    # By chance each surprise is exponential, and this bounds their sum.
    if mean > 2 and (score := count * (mean - 1 - np.log(mean))) > most:
      best, most = period, score
  return best


def _choice() -> str:
  return (
    f'Pass {errors.option("autoreset=")}next_step or same_step, as the '
    'environment had it, or disabled if every row is a real step.'
  )
