"""Signs that the goals are not where, or not as steady as, a layout assumes.

Each finder takes a `Sample`, and returns a `Finding` or None.
"""

import zlib

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, values
from relabel.setups import dependents, places, stacks
from relabel.transforms import audit_sample
from relabel.transforms.audit_sample import Finding, Sample

# So many changes show that a goal keeps moving.
_CHANGES = 4
# So many other places for the goal are tried against the stored rewards.
_PLACES = 8
# In so many episodes nothing must move before the two goals count as swapped.
_STILL_EPISODES = 4


def chain(transform: str, flags: str) -> str:
  """Words the advice to run a transform before `Hindsight`."""
  return errors.option(
    f'Chain {transform} first. A HindsightReplayBuffer gets it if you fill it '
    'through RelabelObserver(buffer, transform).',
    f'Run relabel-goals with {flags}.',
  )


def _wrap() -> str:
  return errors.option('Wrap the layout in StackedLayout', 'Pass --stacked')


def stacked(sample: Sample) -> Finding | None:
  """Looks for stacked frames that the layout takes for one."""
  source, frame = sample.source, sample.frame
  observation = source.frames.observation
  if count := stacks.history(observation, frame):
    every = np.arange(frame[:256].max() + 2)
    goals = source.achieved(every), source.desired(every)
    if all(x.shape[1:2] == (count,) for x in nest.flatten(goals)) and (
      stacks.history((*goals, nest.take(observation, every)), frame)
    ):
      return Finding(
        f'Each observation stacks the last {count} frames, but the layout '
        f'takes them for one goal, as at {sample.example(frame[0])}. {_wrap()}.'
      )
  columns = _columns(sample) if len(frame) > 1 else None
  if columns and (
    count := stacks.side_by_side(observation, frame, 2 * columns[2])
  ):
    shape = (count, *observation.shape[1:-1], observation.shape[-1] // count)
    return Finding(
      f'Each observation is the last {count} frames side by side, so the '
      'layout mixes the goals of different frames, as at '
      f'{sample.example(frame[0])}. Store them as a stack of shape {shape}. '
      f'{_wrap()}.'
    )
  return None


def keeps_moving(sample: Sample) -> bool:
  """Says whether the goal changes at most steps, and in runs."""
  changes, joined = sample.goal_changes, np.diff(sample.frame) == 1
  again = sample.add('again', (changes[1:] & changes[:-1] & joined).sum())
  count = sample.add('changes', changes.sum())
  return 2 * count > sample.add('steps', len(changes)) and 3 * again >= count


def misplaced(sample: Sample) -> Finding | None:
  """Looks for a better place for the desired goal than the layout's."""
  judged = not (sample.learned or sample.unscored)
  wrong = judged and bool(sample.differs.any())
  agrees = judged and not wrong
  confirmed = sample.add('confirmed', agrees and np.ptp(sample.scores[0]) > 0)
  moves = values.differ(*map(sample.source.achieved, sample.both_ends))
  moved = sample.add('moves', moves.sum())
  # An object that is taken for the goal may move only now and then.
  moving = 3 * sample.add('again', 0) >= sample.add('changes', 0) >= _CHANGES
  if not (moving or wrong):
    return None
  columns, start = _columns(sample), None
  if moving:
    changes = sample.goal_changes
    sign = (
      f'The supposed goal changes at {changes.sum():,} of {len(changes):,} '
      f'audited steps, as at {sample.example(sample.frame[changes.argmax()])}'
    )
    if columns and not confirmed:
      if _is_offset(sample):
        return Finding(
          f'{sign}, but only as the achieved goal does: these entries are an '
          'offset to the goal. Write a layout that computes the goal from '
          'them, as the page "Extending" of the manual shows.'
        )
      start = _steady_place(sample, *columns, must_fit=False)
    if start is None and not moved:
      still = sample.add('still', len(sample.chosen))
      if still >= _STILL_EPISODES or wrong:
        swap = _swap(columns)
        return Finding(f'{sign}, while the achieved one never does. {swap}')
  elif columns and np.ptp(sample.stored.astype(float)) and not confirmed:
    sign = (
      'The stored rewards are not those of the supposed goal, as at '
      f'{sample.example(sample.frame[sample.differs.argmax()])}, but of another'
    )
    start = _steady_place(sample, *columns, must_fit=True)
  if start is None or not columns:
    return None
  stop = start + columns[2]
  return Finding(
    f'{sign}. Columns {start} to {stop - 1} stay constant, so the goal is most '
    f'likely there. Set {errors.option("desired_start=")}{start}.',
    wrong or _is_drawn(sample, start, stop),
  )


def _is_offset(sample: Sample) -> bool:
  """Says whether the supposed goal changes just as the achieved one does."""
  goal, reached = (
    np.subtract(*map(find, sample.both_ends), dtype=float)
    for find in (sample.source.desired, sample.source.achieved)
  )
  return any(np.allclose(goal, x, 1e-3, 1e-5) for x in (reached, -reached))


def _is_drawn(sample: Sample, start: int, stop: int) -> bool:
  """Says whether steady columns were drawn, as goals are, and no constants."""
  first = sample.episodes.starts[sample.chosen]
  goals = sample.source.frames.observation[first, ..., start:stop]
  for goal in goals:
    is_new = sample.add(f'goal_{zlib.crc32(goal.tobytes()) % 61}', 1) == 1
    sample.add('goals', is_new)
  return sample.add('goals', 0) > 1 or not np.allclose(
    goals, goals.round(3), 0, 1e-5
  )


def _swap(columns: tuple[int, int, int] | None) -> str:
  if columns is None:
    return 'Swap the achieved and the desired goal in the layout.'
  return (
    f'Set {errors.option("desired_start=")}{columns[0]}, and say where the '
    f'achieved goal begins: {errors.option("achieved_start=")}{columns[1]}, if '
    'the two are only swapped.'
  )


def _columns(sample: Sample) -> tuple[int, int, int] | None:
  """For goals that are columns: where achieved and desired begin; the size."""
  observation, layout = sample.source.frames.observation, sample.source.layout
  if not isinstance(observation, np.ndarray) or observation.ndim < 2:
    return None
  assert layout is not None
  numbers = np.zeros(observation[:1].shape) + np.arange(observation.shape[-1])
  try:
    found = np.stack([layout.achieved(numbers), layout.desired(numbers)])
  except Exception:  # A layout that computes its goals needs real observations.
    return None
  size, starts = found.shape[-1], found.reshape(2, -1)[:, 0]
  if found.ndim < 3 or found.dtype != float:
    return None
  are_columns = np.isin(found, numbers).all() and (np.diff(found) == 1).all()
  return (int(starts[0]), int(starts[1]), size) if are_columns else None


def _steady_place(
  sample: Sample, achieved: int, desired: int, size: int, must_fit: bool
) -> int | None:
  """Returns the first of the `size` columns that look most like a goal."""
  frame, observation = sample.frame, sample.source.frames.observation
  reached = sample.source.achieved(frame)
  if observation.ndim > reached.ndim:  # The newest frame of a stack.
    observation = observation[:, -1]
  now, then = observation[frame], observation[frame + 1]
  likely = places.likely_goals(now, then, achieved, size)
  best, most = None, len(frame) - 1 if must_fit else -1
  for start in [x for x in likely if x != desired][:_PLACES]:
    goal = now[..., start : start + size].copy()
    try:
      blind = sample.learned or sample.unscored
      fits = 0 if blind else sample.fits(goal, np.s_[:]).sum()
    except Exception:  # The reward can't take these numbers for a goal.
      continue
    if fits > most:
      best, most = start, fits
  return best


def changes_late(sample: Sample) -> Finding | None:
  """Looks for an environment that shows goals which are out of date.

  Such an environment pays for the old goal at step t - 1 and judges step t by
  the new one, which only frame t + 1 shows.
  """
  source, frame, paid = sample.source, sample.frame, sample.paid
  rows = np.flatnonzero(sample.goal_changes & (source.time(frame) > 0))
  if not len(rows):
    return None
  late = sample.scores[1][rows - 1]
  if paid.min() < paid.max():
    before = paid[rows - 1]
    late = (late | (before == paid.max())) & (before > paid[rows])
    if not sample.learned:
      own, new = (
        sample.fits(source.desired(frame[rows] + ahead), rows)
        for ahead in (0, 1)
      )
      # Only a reward that is the environment's can tell the two goals apart.
      tells = (own != new) & sample.fits(None, rows - 1)
      late = np.where(tells, new, late)
  if 2 * late.sum() <= len(rows):
    return None
  at = frame[rows[late.argmax()]]
  advice = chain(
    'SplitOnGoalChange(layout, late=True)', '--split_on_goal_change --late_goal'
  )
  # A copy has one goal throughout, so it is wrong only if it keeps other terms.
  return Finding(
    'The goal changes within an episode, and is observed a frame late: '
    f'{sample.example(at)} is judged by a goal already reached, and may be '
    f'paid twice. {advice}',
    sample.rules.keep_other_rewards,
  )


def changes(sample: Sample) -> Finding | None:
  # No step is judged by the goal of a boundary frame.
  at = sample.frame[sample.goal_changes]
  at = at[sample.source.usable_steps(at) > 1]
  if not len(at):
    return None
  return Finding(
    f'The goal changes within an episode: after {sample.example(at[0])} it is '
    f'{audit_sample.show(sample.source.desired(at[:1] + 1))}. Copies would run '
    'across the change. '
    + chain('SplitOnGoalChange(layout)', '--split_on_goal_change'),
    certain=False,
  )


def unwritten(sample: Sample) -> Finding | None:
  """Tries a new goal, and sees whether the layout reads it back."""
  source, frame = sample.source, sample.frame[:256]
  assert source.layout is not None
  new, old = source.achieved(frame + 1), source.desired(frame)
  pairs = zip(values.parts(new), values.parts(old), strict=True)
  parts = [x.astype(y.dtype) for x, y in pairs]
  observation = nest.take(source.frames.observation, frame)
  new = nest.pack(source.no_goals, parts)
  observation = layouts.set_goal(source.layout, observation, new)
  found = values.parts(values.convert(source.layout.desired(observation)))
  if all(
    np.array_equal(got, part)
    or (
      part.dtype.kind == 'f'
      and np.allclose(got, part, atol=1e-3 * np.abs(part).max())
    )
    for got, part in zip(found, parts, strict=True)
  ):
    return None
  return Finding(
    "After the layout's set_goal, its `desired` doesn't give the new goal "
    'back. Make set_goal write into the observation that it returns.'
  )


def stale(sample: Sample) -> Finding | None:
  """Looks for entries that depend on the goal, and that the layout leaves."""
  layout = sample.source.layout
  assert layout is not None
  found = dependents.find(sample.episodes[sample.chosen], layout, sample.seen)
  if not found:
    return None
  sure = [entry for entry in found if entry.certain]
  try:
    mended = dependents.following(layout, sure or found)
  except errors.InputError as error:
    return Finding(str(error), bool(sure))
  return Finding(
    f'{dependents.describe(sure or found)} {"" if sure else "may "}depend on '
    'the goal, but the layout leaves them as they were under the old one. '
    + errors.option(
      f'Pass layout={mended!r}.',
      'Put episodes with several different goals at the start of the input.',
    ),
    bool(sure),
  )
