"""Signs that episodes don't end as the settings assume.

Each finder takes a `Sample`, and returns a `Finding` or None.
"""

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import labels, success_flags, values
from relabel.setups import endings as endings_lib
from relabel.transforms import audit_goals
from relabel.transforms.audit_sample import Finding, Sample


def time_limit(sample: Sample) -> Finding | None:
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
    return None
  spare = ', reward, layout=layout' if sample.rules.terminate else ''
  advice = audit_goals.chain(
    f'TimeLimits({longest}{spare})', f'--time_limit={longest}'
  )
  return Finding(
    f'{count} audited episodes fail with discount 0 after exactly {longest} '
    'steps, and none is longer. That is most likely a time limit, yet copies '
    f'would end there: see {sample.example(sample.frame[last[shown[0]]])}. '
    f'{advice} If the task really ends then, its observation should hold the '
    'time.',
    certain=False,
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


def endings(sample: Sample, originals: bool) -> Finding | None:
  """Compares `terminate` with what the source does after a success."""
  if sample.invented:  # The environment knew nothing of this goal.
    return None
  won, terminate = sample.frame[sample.scores[1]], sample.rules.terminate
  went_on, stopped, imagined = endings_lib.after(sample.episodes, won)
  sample.add('goes_on', len(went_on))
  # A success that brings a new goal has its own finding.
  went_on = np.setdiff1d(went_on, sample.frame[sample.goal_changes])
  if terminate and len(went_on) and not sample.may_go_on:
    # The environment may have another idea of success than the user's reward.
    marked = success_flags.of(sample.episodes)
    agreed = not sample.unscored and 'true_reward' not in sample.source.extras
    return Finding(
      'Copies are cut at their first success, but the source goes on after one '
      f'at {sample.example(went_on[0])}. If the environment does not stop at a '
      f'success, pass {errors.option("terminate=False")}.',
      agreed or (marked is not None and bool(marked[went_on].any())),
    )
  if sample.add('goes_on', 0) and (sample.may_go_on or not terminate):
    return _held(sample, stopped)
  if not terminate and len(stopped):
    # Demonstrations are often cut at a success, though the task would go on.
    return Finding(
      'Copies go on after a success, but the source terminates with its first, '
      f'at {sample.example(stopped[0])}. If the environment stops there, pass '
      f'{errors.option("terminate=True")}.',
      certain=False,
    )
  if terminate and originals and len(imagined):
    return Finding(
      'Copies terminate at a success, but an imagined original does not, at '
      f'{sample.example(imagined[0])}. Imagine with a reward and '
      f'{errors.option("terminate=True")}, or pass '
      f'{errors.option("keep_original=False")}.'
    )
  return None


def _held(sample: Sample, stopped: np.ndarray) -> Finding | None:
  """Looks for a task that ends at its goal, but not at the first success."""
  # A termination at the greatest length may be a time limit.
  longest = sample.add('longest', 0) or sample.num_steps.max()
  last = sample.frame[sample.num_steps.cumsum() - 1][sample.num_steps < longest]
  ends = last[sample.episodes.discount[last] == 0]
  won = np.intersect1d(ends, stopped)
  crashes = sample.add('crashes', len(ends) - len(won))
  if sample.add('held', len(won)) < 3 + crashes or not len(won):
    return None
  return Finding(
    'The source goes on after a success, yet terminates at a later one, as at '
    f'{sample.example(won[0])}. Copies do not terminate there. If the task '
    'asks to hold the goal for some steps, write a reward whose success says '
    f'so, and pass {errors.option("terminate=True")}.',
    certain=False,
  )


def unused_labels(sample: Sample) -> Finding | None:
  """Looks for unsafe labels that the user has not named."""
  source = sample.source
  key = labels.discounted_key(source.frames.observation, source.extras)
  if source.unsafe is not None or key is None:
    return None
  return Finding(
    'These episodes have unsafe labels, but crashes may become goals and be '
    f'rewarded. To prevent that, set {errors.option("unsafe_key")} to {key!r}.',
    certain=False,
  )
