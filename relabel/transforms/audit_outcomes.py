"""Signs that rewards or ends are not those of the environment.

Each finder takes a `Sample`, and returns a message or ''.
"""

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import labels, values
from relabel.transforms import audit_goals, audit_sample
from relabel.transforms.audit_sample import Sample

# Where other terms are expected, so many steps must show the same scale.
_SCALED_STEPS = 4
# By so many standard errors successes must stand out from the other terms.
_ODD = 3.5


def scaled(sample: Sample) -> str:
  """Looks for stored rewards that are a multiple or a shift of the user's."""
  if not sample.differs.any() or sample.unscored:
    return ''
  reward = sample.scores[0].astype(float)
  line = _line(reward, sample.stored.astype(float))
  irregular = sample.add('irregular', line is None)
  if line is None:
    return _odd_successes(sample) if sample.rules.keep_other_rewards else ''
  scale, shift, exact = line
  if sample.rules.keep_other_rewards:
    steps = sample.add(f'line_{scale:.2g}_{shift:.2g}', len(reward))
    # Where other terms are common, one of them may look like this by chance.
    if steps < _SCALED_STEPS * (1 + irregular):
      return ''
  times = f'{scale:g} times yours' if scale != 1 else 'yours'
  plus = f' {"plus" if shift > 0 else "minus"} {abs(shift):g}' if shift else ''
  advice = _rescale(sample, scale, shift)
  if not np.ptp(reward):
    advice += ', and check what the environment pays for other outcomes'
  example = _mismatch(sample, sample.differs.argmax())
  return (
    f'The stored rewards are {times}{plus}: {example}. {advice}; '
    f'{errors.option("keep_other_rewards")} does not mend this.'
    if exact
    else f'The stored rewards are about {times}, with other terms: {example}. '
    f'{advice}, and set {errors.option("keep_other_rewards")}.'
  )


def _rescale(sample: Sample, scale: float, shift: float = 0.0) -> str:
  reward, names = sample.rules.reward, ('success_reward', 'failure_reward')
  if all(hasattr(reward, name) for name in names):
    return 'Set ' + ' and '.join(
      f'{errors.option(name)}={scale * getattr(reward, name) + shift + 0.0:g}'
      for name in names
    )
  return (
    f'In place of your reward r, pass `lambda steps: ({scale:g} * r(steps)[0]'
    f'{f" {shift:+g}" if shift else ""}, r(steps)[1])`'
  )


def _odd_successes(sample: Sample) -> str:
  """Looks for other terms that depend on success, which copies can't keep."""
  reward, success = sample.scores
  # Only arrivals count: at its goal, an agent may well spend less effort.
  won = np.flatnonzero(success[1:] & ~success[:-1]) + 1
  if not len(won):
    return ''
  other = sample.stored.astype(float) - reward
  low, usual, high = np.percentile(other[~success], [25, 50, 75])
  jump = np.median(reward[won]) - np.median(reward[~success])
  if not jump > 0:
    return ''
  gaps = np.nan_to_num((other[won] - usual) / jump).clip(-1e9, 1e9)
  # In deviations of the other terms, capped so that no single step decides.
  deviations = (gaps / max((high - low) / 1.35 / jump, 0.5)).clip(-2, 2)
  odd = abs(sample.add('odd', 100 * deviations.sum())) / 100
  count = sample.add('won', len(won))
  percent = sample.add('gaps', 100 * gaps.sum())
  if not odd > max(_ODD * count**0.5, 0.8 * count):
    return ''
  scale = float(f'{1 + percent / 100 / count:.2g}')
  return (
    f'A success adds about {scale:g} times as much to the stored reward as to '
    f'yours: {_mismatch(sample, won[np.abs(gaps).argmax()])}. So copies are '
    'paid less or more for one than originals. '
    + f'{_rescale(sample, scale)}, or better the exact scale, if you '
    'know it. '
    * (scale > 0)
    + 'If nothing is scaled, check the tolerance, and add any bonus.'
  )


def miscut(sample: Sample) -> str:
  """Looks for rewards that differ only where episodes were split."""
  if sample.learned or not sample.differs.any() or sample.unscored:
    return ''
  frame, (reward, success) = sample.frame, sample.scores
  headless = sample.episodes.facts['headless'][sample.chosen]
  first, last = sample.source.time(frame) == 0, np.diff(frame, append=0) != 1
  first &= headless.repeat(sample.num_steps)
  # A piece begins with the success of the one before, or outlasts its own.
  lost = first & (sample.stored > reward)
  over = last & ~lost & (first | np.roll(success, 1))
  over &= sample.episodes.discount[frame] > 0
  if (sample.differs & ~lost & ~over).any() or sample.differs.all():
    return ''
  late = bool(sample.differs[over].sum() > sample.differs[lost].sum())
  return (
    f'Rewards differ only at the {"last" if late else "first"} step of '
    f'episodes: {_mismatch(sample, sample.differs.argmax())}. If they were '
    'split where the goal changes, the cut is a step off. Drop that split. '
  ) + audit_goals.chain(
    f'SplitOnGoalChange(layout{", late=True" * late})',
    '--split_on_goal_change' + ' --late_goal' * late,
  )


def _line(
  reward: np.ndarray, stored: np.ndarray
) -> tuple[float, float, bool] | None:
  """Returns a and b if stored = a * reward + b, and whether that is exact."""
  order = reward.argsort(kind='stable')
  low, high = order[: len(order) // 2], order[::-1][: len(order) // 2]
  apart = audit_sample.unequal(reward[low], reward[high])
  low, high = low[apart], high[apart]
  if len(low):  # Medians, which a few penalties don't move.
    slopes = (stored[high] - stored[low]) / (reward[high] - reward[low])
    scale = np.median(slopes)
  else:  # One value can't tell a scale from a shift. Scaling is more common.
    scale = stored[0] / reward[0] if stored[0] * reward[0] > 0 else 1.0
  scale = float(f'{scale:.5g}')
  shift = float(f'{np.median(stored - scale * reward):.5g}')
  if abs(shift) < 1e-4 * np.abs(stored).max():
    shift = 0.0
  if not scale > 0:
    return None
  if not audit_sample.unequal(scale * reward + shift, stored).any():
    return scale, shift, True
  # Other terms must be small beside what the scale explains. They hide a shift,
  # and may well grow with a dense reward.
  rest = np.median(np.abs(scale * reward + shift - stored))
  share = 0.05 if len(np.unique(reward)) == 2 else 1e-4
  if (
    len(low) >= 3
    and not 2 / 3 < scale < 3 / 2
    and rest < share * abs(scale - 1) * np.ptp(reward)
  ):
    return float(f'{scale:.2g}'), 0.0, False
  return None


def other_rewards(sample: Sample, originals: bool) -> str:
  """Words any other difference between the two rewards."""
  differs, (reward, success) = sample.differs, sample.scores
  if sample.learned:  # A model isn't expected to agree with the environment.
    return (
      'Originals keep their stored rewards, while copies get learned ones. '
      'Chain Rescore before Hindsight, or give a HindsightReplayBuffer rescore.'
      if originals and differs.any()
      else ''
    )
  if sample.unscored:  # With `keep_other_rewards`, copies build on the zeros.
    return (
      'These episodes came without rewards, so the originals have only zeros. '
      'Chain Rescore before Hindsight.'
      if differs.any() and (originals or sample.rules.keep_other_rewards)
      else ''
    )
  higher = differs & (sample.stored > reward)
  # Rare high rewards where we see no success at all are most likely successes.
  missed = higher.any() and not differs.all() and not success.any()
  if not missed and (sample.rules.keep_other_rewards or not differs.any()):
    return ''
  return (
    f'Under their own goals, {differs.sum():,} of {len(differs):,} audited '
    'steps get another reward than the stored one: '
    f'{_mismatch(sample, (higher if missed else differs).argmax())}. Check the '
    'layout and the reward against the environment'
  ) + (
    ': by them, no audited step is a success.'
    if missed
    else ', which may scale its rewards; if the stored reward has other terms, '
    f'set {errors.option("keep_other_rewards")}.'
  )


def _mismatch(sample: Sample, row: int | np.integer) -> str:
  return (
    f'{sample.example(sample.frame[row])} has {sample.stored[row]:g} stored, '
    f'but gets {sample.scores[0][row]:g}'
  )


def time_limit(sample: Sample) -> str:
  """Looks for failures that terminate at one length, which is the greatest."""
  episodes, chosen = sample.episodes, sample.chosen
  last = sample.num_steps.cumsum() - 1
  judged = ~(episodes.facts['headless'] | episodes.facts['imagined'])[chosen]
  ended = episodes.discount[episodes.boundaries[chosen] - 1] == 0
  # A success, a crash and a last reward of its own all explain a termination.
  explained = sample.scores[1][last]
  if not sample.learned:
    before = last - (sample.num_steps > 1)
    explained = explained | (sample.differs[last] & ~sample.differs[before])
  if sample.source.unsafe is not None:
    explained = explained | sample.source.unsafe[episodes.boundaries[chosen]]
  lengths = episodes.lengths[chosen] - 1
  for index in np.flatnonzero(judged):
    kind = 'timeout' if ended[index] else 'cut'
    if ended[index] and (explained[index] or _has_clock(sample, chosen[index])):
      kind = 'ended'
    sample.add(f'{kind}_{lengths[index]}', 1)
  longest = max(int(lengths.max()), sample.seen['audit_longest'])
  sample.seen['audit_longest'] = longest
  count = sample.add(f'timeout_{longest}', 0)
  every = sum(
    n for k, n in sample.seen.items() if k.startswith('audit_timeout')
  )
  # Crashes agree in length by chance, the more so where episodes are short.
  # Limits tend to be round numbers.
  enough = 8 if every > count or longest < 5 else 5 if longest % 10 else 3
  shown = np.flatnonzero(judged & ended & ~explained & (lengths == longest))
  if (
    longest < 2
    or count < max(enough, every / 3)
    or sample.add(f'cut_{longest}', 0)
    or not len(shown)
  ):
    return ''
  spare = ', reward, layout=layout' if sample.rules.terminate else ''
  return (
    f'{count} audited episodes fail with discount 0 after exactly {longest} '
    'steps, and none is longer. That is most likely a time limit, yet copies '
    f'would end there: see {sample.example(sample.frame[last[shown[0]]])}. '
    + audit_goals.chain(
      f'TimeLimits({longest}{spare})', f'--time_limit={longest}'
    )
    + ' If the task really ends then, its observation should hold the time.'
  )


def _has_clock(sample: Sample, episode: int) -> bool:
  """Says whether an observation counts its steps, up from 0 or down to 0."""
  source, first = sample.source, sample.episodes.starts[episode]
  frame = first + np.arange(source.num_steps[episode] + 1)

  def clocks(columns: nest.Nest) -> int:
    total = 0
    for leaf in map(values.flat, values.parts(columns)):
      if leaf.dtype.kind in 'iuf':
        leaf = leaf[:, (leaf[0] == 0) != (leaf[-1] == 0)].astype(float)
        ticks = np.diff(leaf, axis=0)
        total += np.isclose(ticks, ticks[0], 0.01, 0).all(axis=0).sum()
    return total

  # An achieved goal that moves at a steady speed is no clock.
  observation = nest.take(source.frames.observation, frame)
  return clocks(observation) > clocks(source.achieved(frame))


def endings(sample: Sample, originals: bool) -> str:
  """Compares `terminate` with what the source does after a success."""
  episodes, terminate = sample.episodes, sample.rules.terminate
  won = sample.frame[sample.scores[1]]
  episode = episodes.boundaries.searchsorted(won)
  # Imagined steps say nothing of where the environment stops.
  imagined = episodes.facts['imagined'][episode]
  is_last = episodes.boundaries[episode] == won + 1
  ends = episodes.discount[won] == 0
  went_on = won[~imagined & ~is_last]
  stopped = won[~imagined & is_last & ends]
  uncut = won[imagined & ~ends]
  if terminate and len(went_on):
    return (
      'Copies are cut at their first success, but the source goes on after one '
      f'at {sample.example(went_on[0])}. If the environment does not stop at a '
      f'success, pass {errors.option("terminate=False")}.'
    )
  if not (terminate or sample.add('went_on', len(went_on))) and len(stopped):
    return (
      'Copies go on after a success, but the source terminates with its first, '
      f'at {sample.example(stopped[0])}. If the environment stops there, pass '
      f'{errors.option("terminate=True")}.'
    )
  if terminate and originals and len(uncut):
    return (
      'Copies terminate at a success, but an imagined original does not, at '
      f'{sample.example(uncut[0])}. Imagine with a reward and '
      f'{errors.option("terminate=True")}, or pass '
      f'{errors.option("keep_original=False")}.'
    )
  return ''


def unused_labels(sample: Sample) -> str:
  source = sample.source
  key = labels.discounted_key(source.frames.observation, source.extras)
  if source.unsafe is not None or key is None:
    return ''
  return (
    'These episodes have unsafe labels, but crashes may become goals and be '
    f'rewarded. To prevent that, set {errors.option("unsafe_key")} to {key!r}.'
  )
