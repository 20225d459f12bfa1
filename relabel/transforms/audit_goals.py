"""Signs that the goals are not where, or not as steady as, a layout assumes.

Each finder takes a `Sample`, and returns a message or ''.
"""

from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, values
from relabel.transforms import audit_sample
from relabel.transforms.audit_sample import Sample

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


def stacked(sample: Sample) -> str:
  """Looks for an axis along which observations move up by one at each step."""
  source, frame = sample.source, sample.frame[:256]
  if len(frame) < 2:
    return ''
  observation = source.frames.observation
  now, then = nest.take(observation, frame), nest.take(observation, frame + 1)
  goals = _pairs(source.achieved(frame), source.achieved(frame + 1))
  goals += _pairs(source.desired(frame), source.desired(frame + 1))
  if all(_shifted(*pair, 0) for pair in goals) and any(
    _shifted(*pair) for pair in _pairs(now, then)
  ):
    shape = goals[0][0].shape[1:]
    return (
      f'Each observation stacks the last {shape[0]} frames, but the layout '
      f'takes them for one goal, as at {sample.example(frame[0])}. {_wrap()}.'
    )
  if not _places(sample):
    return ''
  width, size = now.shape[-1], goals[0][0].shape[-1]
  for count in range(width // (2 * size), 1, -1):
    if width % count == 0:
      a, b = (
        np.moveaxis(x.reshape(*x.shape[:-1], count, -1), -2, 1)
        for x in (now, then)
      )
      if _shifted(a, b):
        return (
          f'Each observation is the last {count} frames side by side, so the '
          'layout mixes the goals of different frames, as at '
          f'{sample.example(frame[0])}. Store them as a stack of shape '
          f'{a.shape[1:]}. {_wrap()}.'
        )
  return ''


def _pairs(*nests: nest.Nest) -> list[tuple[Any, Any]]:
  return list(zip(*map(values.parts, nests), strict=True))


def _shifted(now: np.ndarray, then: np.ndarray, least: int = 2) -> bool:
  """Says whether axis 1 moves up, visibly at `least` times: one is chance."""
  return (
    now.ndim > 1
    and now.shape[1] > 1
    and np.array_equal(now[:, 1:], then[:, :-1])
    and values.differ(now[:, :-1], then[:, :-1]).sum() >= least
  )


def keeps_moving(sample: Sample) -> bool:
  """Says whether the goal changes at most steps, and in runs."""
  changes, joined = sample.goal_changes, np.diff(sample.frame) == 1
  again = sample.add('again', (changes[1:] & changes[:-1] & joined).sum())
  count = sample.add('changes', changes.sum())
  return 2 * count > sample.add('steps', len(changes)) and 3 * again >= count


def misplaced(sample: Sample) -> str:
  """Looks for a better place for the desired goal than the layout's."""
  agrees = not sample.learned and not sample.differs.any()
  confirmed = sample.add('confirmed', agrees and np.ptp(sample.scores[0]) > 0)
  moves = values.differ(*map(sample.source.achieved, sample.both_ends))
  moved = sample.add('moves', moves.sum())
  # An object that is taken for the goal may move only now and then.
  moving = 3 * sample.add('again', 0) >= sample.add('changes', 0) >= _CHANGES
  if agrees and not moving:
    return ''
  places, start = _places(sample), None
  if moving:
    changes = sample.goal_changes
    sign = (
      f'The supposed goal changes at {changes.sum():,} of {len(changes):,} '
      f'audited steps, as at {sample.example(sample.frame[changes.argmax()])}'
    )
    if places and not confirmed:
      start = _steady_place(sample, *places, must_fit=False)
    if start is None and not moved:
      still = sample.add('still', len(sample.chosen))
      if still >= _STILL_EPISODES or not (agrees or sample.learned):
        return f'{sign}, while the achieved one never does. {_swap(places)}'
  elif places and not sample.learned and np.ptp(sample.stored.astype(float)):
    sign = (
      'The stored rewards are not those of the supposed goal, as at '
      f'{sample.example(sample.frame[sample.differs.argmax()])}, but of another'
    )
    start = None if confirmed else _steady_place(sample, *places, must_fit=True)
  if start is None or not places:
    return ''
  return (
    f'{sign}. Columns {start} to {start + places[2] - 1} stay constant, so the '
    f'goal is most likely there. Set {errors.option("desired_start=")}{start}.'
  )


def _swap(places: tuple[int, int, int] | None) -> str:
  if places is None:
    return 'Swap the achieved and the desired goal in the layout.'
  return (
    f'Set {errors.option("desired_start=")}{places[0]}, and say where the '
    f'achieved goal begins: {errors.option("achieved_start=")}{places[1]}, if '
    'the two are only swapped.'
  )


def _places(sample: Sample) -> tuple[int, int, int] | None:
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
  changed = (now != then).reshape(len(now), -1, now.shape[-1]).any(axis=1)
  # A goal may change now and then.
  steady = changed.sum(axis=0) <= len(frame) // 20
  steady[achieved : achieved + size] = False
  ranked = []
  for start in range(len(steady) - size + 1):
    goal = now[..., start : start + size]
    if (
      start != desired
      and steady[start : start + size].all()
      and not np.allclose(goal, 0, atol=1e-6)
      and not np.array_equal(goal, reached)
    ):
      # Goals differ between episodes, and tend to lie beside the achieved one.
      fixed = np.isclose(goal, goal[0]).reshape(-1, size).all(axis=0).sum()
      distance = abs(start - achieved)
      ranked.append((fixed == size, distance > size, fixed, distance, start))
  best, most = None, len(frame) - 1 if must_fit else -1
  for *_, start in sorted(ranked)[:_PLACES]:
    goal = now[..., start : start + size].copy()
    try:
      fits = 0 if sample.learned else sample.fits(goal, np.s_[:]).sum()
    except Exception:  # The reward can't take these numbers for a goal.
      continue
    if fits > most:
      best, most = start, fits
  return best


def changes_late(sample: Sample) -> str:
  """Looks for an environment that shows goals which are out of date.

  Such an environment pays for the old goal at step t - 1 and judges step t by
  the new one, which only frame t + 1 shows.
  """
  source, frame, paid = sample.source, sample.frame, sample.paid
  rows = np.flatnonzero(sample.goal_changes & (source.time(frame) > 0))
  if not len(rows):
    return ''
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
    return ''
  at = frame[rows[late.argmax()]]
  return (
    'The goal changes within an episode, and is observed a frame late: '
    f'{sample.example(at)} is judged by a goal already reached, and may be '
    'paid twice. '
  ) + chain(
    'SplitOnGoalChange(layout, late=True)', '--split_on_goal_change --late_goal'
  )


def changes(sample: Sample) -> str:
  # No step is judged by the goal of a boundary frame.
  at = sample.frame[sample.goal_changes]
  at = at[sample.source.usable_steps(at) > 1]
  if not len(at):
    return ''
  return (
    f'The goal changes within an episode: after {sample.example(at[0])} it is '
    f'{audit_sample.show(sample.source.desired(at[:1] + 1))}. Copies would run '
    'across the change. '
  ) + chain('SplitOnGoalChange(layout)', '--split_on_goal_change')


def stale(sample: Sample) -> str:
  """Tries a new goal, and looks for places where the old one stays."""
  source, frame = sample.source, sample.frame
  assert source.layout is not None
  new = source.achieved(frame + 1)
  old = values.parts(source.desired(frame))
  parts = [
    x.astype(y.dtype) for x, y in zip(values.parts(new), old, strict=True)
  ]
  if all(map(np.array_equal, old, parts)):
    return ''
  observation = nest.take(source.frames.observation, frame)
  new = nest.pack(source.no_goals, parts)
  observation = layouts.set_goal(source.layout, observation, new)
  found = values.parts(values.convert(source.layout.desired(observation)))
  for got, part, before in zip(found, parts, old, strict=True):
    if not np.array_equal(got, part) and (
      part.dtype.kind != 'f'
      or not np.allclose(got, part, atol=1e-3 * np.abs(part).max())
    ):
      return (
        "After the layout's set_goal, its `desired` doesn't give the new goal "
        'back. Make set_goal write into the observation that it returns.'
      )
    # Any field may be all zeros, by chance.
    if (before == before.flat[:1]).all() or np.array_equal(before, part):
      continue
    for name, column in nest.named({'observation': observation}).items():
      if column.dtype == before.dtype and np.array_equal(column, before):
        return (
          f'{name} equals the desired goal in every audited frame, but the '
          'layout leaves it unchanged. If it is a copy of the goal, add it to '
          f'{errors.option("desired_key")}, or write it in set_goal.'
        )
    if (
      isinstance(observation, np.ndarray) and observation.ndim == part.ndim == 2
    ):
      # Where the goal is reached, the state may equal it as well.
      away = values.differ(part, before)
      away &= values.differ(source.achieved(frame), before)
      runs = np.lib.stride_tricks.sliding_window_view(
        observation[away][:256], part.shape[1], axis=1
      )
      same = (runs == before[away][:256, None]).all(axis=2).sum(axis=0)
      # A stack may begin with frames of zeros.
      if same.max() > max(len(runs) / 2, _CHANGES):
        return (
          f'The columns from {same.argmax()} hold the desired goal too, but '
          'the layout leaves them unchanged. If frames were stacked and then '
          'flattened, flatten each first, then stack them, and name the '
          f'columns of one frame. {_wrap()}. Otherwise write every copy of the '
          'goal in set_goal.'
        )
  return ''
