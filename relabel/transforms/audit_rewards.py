"""Signs that the rewards are not those of the environment.

Each finder takes a `Sample`, and returns a `Finding` or None.
"""

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import distances, success_flags, values
from relabel.setups import flags, payments, stored
from relabel.transforms import audit_goals
from relabel.transforms.audit_sample import Finding, Sample

# Where other terms are expected, so many steps must show the same scale.
_SCALED_STEPS = 4
# By so many standard errors successes must stand out from the other terms.
_ODD = 3.5


def scaled(sample: Sample) -> Finding | None:
  """Looks for stored rewards that are a multiple or a shift of the user's."""
  if not sample.differs.any():
    return None
  reward = sample.scores[0].astype(float)
  line = payments.line(reward, sample.stored.astype(float))
  irregular = sample.add('irregular', line is None)
  if line is None:
    return _odd_successes(sample) if sample.rules.keep_other_rewards else None
  scale, shift, exact = line
  keeps, tells = sample.rules.keep_other_rewards, bool(np.ptp(reward))
  if keeps:
    # A constant is a term like any other. Until something has succeeded it may
    # be a scale instead, unless the reward is the environment's own.
    own = hasattr(sample.rules.reward, 'terminates')
    shifts = sample.add('shift', tells and exact and scale == 1)
    if (scale == 1 and tells) or (not tells and (own or shifts)):
      return None
    steps = sample.add(f'line_{scale:.2g}_{shift:.2g}', len(reward))
    # Where other terms are common, one of them may look like this by chance.
    if steps < _SCALED_STEPS * (1 + irregular):
      return None
  times = f'{scale:g} times yours' if scale != 1 else 'yours'
  plus = f' {"plus" if shift > 0 else "minus"} {abs(shift):g}' if shift else ''
  advice = _rescale(sample, scale, shift)
  if not tells:
    advice += ', and check what the environment pays for other outcomes'
  example = _mismatch(sample, sample.differs.argmax())
  return Finding(
    f'The stored rewards are {times}{plus}: {example}. {advice}.'
    if exact
    else f'The stored rewards are about {times}, with other terms: {example}. '
    f'{advice}, and set {errors.option("keep_other_rewards")}.',
    not keeps or (exact and tells and not irregular),
  )


def _rescale(sample: Sample, scale: float, shift: float = 0.0) -> str:
  reward, names = sample.rules.reward, ('success_reward', 'failure_reward')
  if all(hasattr(reward, name) for name in names):
    return 'Set ' + ' and '.join(
      f'{errors.option(name)}='
      f'{round(scale * getattr(reward, name) + shift, 6) + 0.0:.5g}'
      for name in names
    )
  return (
    f'In place of your reward r, pass `lambda steps: ({scale:g} * r(steps)[0]'
    f'{f" {shift:+g}" if shift else ""}, r(steps)[1])`'
  )


def _odd_successes(sample: Sample) -> Finding | None:
  """Looks for other terms that depend on success, which copies can't keep."""
  reward, success = sample.scores
  # Only arrivals count: at its goal, an agent may well spend less effort.
  won = np.flatnonzero(success[1:] & ~success[:-1]) + 1
  if not len(won):
    return None
  other = sample.stored.astype(float) - reward
  low, usual, high = np.percentile(other[~success], [25, 50, 75])
  jump = np.median(reward[won]) - np.median(reward[~success])
  if not jump > 0:
    return None
  gaps = np.nan_to_num((other[won] - usual) / jump).clip(-1e9, 1e9)
  # In deviations of the other terms, capped so that no single step decides.
  deviations = (gaps / max((high - low) / 1.35 / jump, 0.5)).clip(-2, 2)
  odd = abs(sample.add('odd', 100 * deviations.sum())) / 100
  count = sample.add('won', len(won))
  percent = sample.add('gaps', 100 * gaps.sum())
  if not odd > max(_ODD * count**0.5, 0.8 * count):
    return None
  scale = float(f'{1 + percent / 100 / count:.2g}')
  return Finding(
    f'A success adds about {scale:g} times as much to the stored reward as to '
    f'yours: {_mismatch(sample, won[np.abs(gaps).argmax()])}. So copies are '
    'paid less or more for one than originals. '
    + f'{_rescale(sample, scale)}, or better the exact scale, if you '
    'know it. '
    * (scale > 0)
    + 'If nothing is scaled, check the tolerance, and add any bonus.',
    certain=False,
  )


def miscut(sample: Sample) -> Finding | None:
  """Looks for rewards that differ only where episodes were split."""
  if sample.learned or not sample.differs.any():
    return None
  frame, (reward, success) = sample.frame, sample.scores
  headless = sample.episodes.facts['headless'][sample.chosen]
  first, last = sample.source.time(frame) == 0, np.diff(frame, append=0) != 1
  first &= headless.repeat(sample.num_steps)
  # A piece begins with the success of the one before, or outlasts its own.
  lost = first & (sample.stored > reward)
  over = last & ~lost & (first | np.roll(success, 1))
  over &= sample.episodes.discount[frame] > 0
  if (sample.differs & ~lost & ~over).any() or sample.differs.all():
    return None
  late = bool(sample.differs[over].sum() > sample.differs[lost].sum())
  advice = audit_goals.chain(
    f'SplitOnGoalChange(layout{", late=True" * late})',
    '--split_on_goal_change' + ' --late_goal' * late,
  )
  return Finding(
    f'Rewards differ only at the {"last" if late else "first"} step of '
    f'episodes: {_mismatch(sample, sample.differs.argmax())}. If they were '
    'split where the goal changes, the cut is a step off, so drop that split. '
    + advice,
    # A bonus or a penalty may fall on those steps too.
    not sample.rules.keep_other_rewards or bool(headless.any()),
  )


def other_rewards(sample: Sample, originals: bool) -> Finding | None:
  """Words any other difference between the two rewards."""
  differs, (reward, success) = sample.differs, sample.scores
  if sample.unscored:
    return _other_flags(sample)
  if not differs.any():
    return None
  if sample.learned:  # A model isn't expected to agree with the environment.
    mixed = Finding(
      'Originals keep their stored rewards, while copies get learned ones. '
      'Chain Rescore before Hindsight, or give a HindsightReplayBuffer '
      'rescore.',
      certain=False,
    )
    return mixed if originals else None
  rescore = errors.option(
    'To replace the stored rewards with yours, chain Rescore(reward, '
    'layout=layout) first.',
    'To replace the stored rewards with yours, run relabel-rescore first.',
  )
  if _is_shaped(sample):
    return Finding(
      'The stored rewards have a term that depends on the distance to the '
      f'goal, and that your reward lacks: {_mismatch(sample, differs.argmax())}'
      '. Copies can neither keep nor drop it. Pass a reward that computes it. '
      f'{rescore}{_suggestion(sample)}'
    )
  higher = differs & (sample.stored > reward)
  # Rare high rewards where we see no success at all are most likely successes.
  missed = higher.any() and not differs.all() and not success.any()
  keeps = sample.rules.keep_other_rewards
  suggestion = _suggestion(sample) if missed or not keeps else ''
  if keeps and not missed:
    return None
  return Finding(
    f'Under their own goals, {differs.sum():,} of {len(differs):,} audited '
    'steps get another reward than the stored one: '
    f'{_mismatch(sample, (higher if missed else differs).argmax())}. Check the '
    'layout and the reward against the environment'
    + ': by them, no audited step is a success' * bool(missed)
    + '.'
    + (
      suggestion
      or ' If the stored reward has other terms, which do not depend on the '
      f'goal, set {errors.option("keep_other_rewards")}. {rescore}'
      * (not keeps)
    ),
    not keeps,
  )


def _other_flags(sample: Sample) -> Finding | None:
  """Compares successes with the flags of episodes that have no rewards."""
  marked = success_flags.of(sample.episodes)
  if marked is None or sample.learned or sample.invented:
    return None
  differs = marked[sample.frame] != sample.scores[1]
  if not differs.any():
    return None
  # The flags may ask for more than a distance, unless a set-up explains them.
  suggestion = _suggestion(sample)
  return Finding(
    f'At {differs.sum():,} of {len(differs):,} audited steps, the stored '
    "success flag is not your reward's, as at "
    f'{sample.example(sample.frame[differs.argmax()])}. Check the layout and '
    f'the tolerance.{suggestion}',
    bool(suggestion),
  )


def _suggestion(sample: Sample) -> str:
  """Names the set-up that the episodes fit, in the user's layout if it can."""
  episodes = sample.episodes[sample.chosen]
  for layout in (sample.source.layout, None):
    try:
      setup = stored.find(episodes, layout=layout)._replace(terminate=None)
    except errors.InputError:
      continue
    code = f'layout={setup.layout!r}, reward={setup.reward!r}'
    if hasattr(setup.reward, 'success_reward'):
      code = errors.option(code, ' '.join(flags.of(setup)))
    return f' These episodes fit {code}.'
  return ''


def _is_shaped(sample: Sample) -> bool:
  """Says whether the other terms follow the distance to the goal exactly."""
  source, frame = sample.source, sample.frame
  goal = source.desired(frame)
  if any(part.dtype.kind not in 'biuf' for part in values.parts(goal)):
    return False
  apart = [
    distances.measure(source.achieved(at), goal, None, 0)[0]
    for at in sample.both_ends
  ]
  others = [source.time(frame)]
  for action in nest.flatten(nest.take(source.frames.action, frame)):
    if action.dtype.kind in 'biuf':
      sizes = np.abs(values.flat(action).astype(float))
      squares = (sizes**2).sum(axis=1)
      others += [sizes.sum(axis=1), squares, np.sqrt(squares)]
  rest = sample.stored.astype(float) - sample.scores[0]
  return payments.needs(rest, [*apart, *np.square(apart)], others)


def _mismatch(sample: Sample, row: int | np.integer) -> str:
  return (
    f'{sample.example(sample.frame[row])} has {sample.stored[row]:g} stored, '
    f'but gets {sample.scores[0][row]:g}'
  )
