"""Compares a layout and a reward with what the environment really did."""

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import UNSCORED
from relabel.goals import labels, layouts, rewards
from relabel.goals import source as source_lib
from relabel.transforms import rules as rules_lib
from relabel.transforms import run as run_lib

# How many episodes of a run are audited.
_EPISODES = 32


def check(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  run: run_lib.Run,
  originals: bool = True,
) -> None:
  """Audits the first episodes of a run, and warns at most once.

  Args:
    rules: Those of the relabeling.
    source: Its input.
    run: Counts the episodes that were audited.
    originals: Whether the stored rewards go on to the agent, too.
  """
  count = min(_EPISODES - run.counts['audited'], len(source.episodes))
  if count <= 0:
    return
  found = findings(rules, source, count, originals)
  run.counts['audited'] += count
  if found:
    run.counts['audited'] = _EPISODES
    errors.warn(' '.join(found))


def findings(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  count: int,
  originals: bool = True,
) -> list[str]:
  """Scores the first `count` episodes as stored, and words the faults."""
  episodes = source.episodes
  frame = ranges.spans(episodes.starts[:count], source.num_steps[:count])
  if not len(frame):
    return []
  reward, success = rules.score(source, frame, None)
  if not rewards.is_learned(rules.reward):
    # Imagined steps say nothing of where the environment stops.
    imagined = episodes.facts['imagined'][
      episodes.boundaries.searchsorted(frame)
    ]
    found = [
      _rewards(rules, source, frame, reward, success, originals),
      _endings(rules, source, frame[~imagined], success[~imagined]),
    ]
    if originals and rules.terminate:
      found.append(_uncut(source, frame[imagined & success]))
  elif originals and differ(reward, source.frames.reward[frame]).any():
    # A model isn't expected to agree with the environment.
    found = [
      'Originals keep their stored rewards, while copies get learned ones. '
      'Chain Rescore before Hindsight, or give a HindsightReplayBuffer rescore.'
    ]
  else:
    found = []
  found += [_new_goal(source, frame), _unused_labels(source)]
  return [finding for finding in found if finding]


def differ(reward: np.ndarray, stored: np.ndarray) -> np.ndarray:
  """Says which rewards differ by more than rounding."""
  return ~np.isclose(reward, stored, rtol=1e-4, atol=1e-4)


def _rewards(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  frame: np.ndarray,
  reward: np.ndarray,
  success: np.ndarray,
  originals: bool,
) -> str:
  stored = source.frames.reward[frame]
  differs = differ(reward, stored)
  higher = differs & (stored > reward)
  # Rare high rewards where we see no success at all are most likely successes.
  missed = higher.any() and not differs.all() and not success.any()
  if not missed and (rules.keep_other_rewards or not differs.any()):
    return ''
  if np.any(source.episodes.facts.get(UNSCORED, False)):
    if not originals:
      return ''
    return (
      'These episodes came without rewards, so the originals have only zeros. '
      'Chain Rescore before Hindsight.'
    )
  at = (higher if missed else differs).argmax()
  return (
    f'Under their own goals, {differs.sum():,} of {len(frame):,} audited steps '
    f'get another reward than the stored one: {_example(source, frame[at])} '
    f'has {stored[at]:g} stored, but gets {reward[at]:g}. Check the layout and '
    'the reward against the environment'
  ) + (
    ': by them, no audited step is a success.'
    if missed
    else '; if the stored reward has other terms, set keep_other_rewards.'
  )


def _endings(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  frame: np.ndarray,
  success: np.ndarray,
) -> str:
  is_last = np.isin(frame + 1, source.episodes.boundaries)
  went_on = frame[success & ~is_last]
  stopped = frame[success & is_last & (source.frames.discount[frame] == 0)]
  if rules.terminate and len(went_on):
    return (
      'Copies are cut at their first success, but the source goes on after one '
      f'at {_example(source, went_on[0])}. If the environment does not stop at '
      'a success, turn terminate off.'
    )
  if not rules.terminate and len(stopped) and not len(went_on):
    return (
      'Copies go on after a success, but the source terminates with its first, '
      f'at {_example(source, stopped[0])}. If the environment stops there, '
      'turn terminate on.'
    )
  return ''


def _uncut(source: source_lib.EpisodeSource, successes: np.ndarray) -> str:
  """Looks among the successes of imagined episodes for one that ends none."""
  uncut = successes[source.frames.discount[successes] != 0]
  if not len(uncut):
    return ''
  return (
    'Copies terminate at a success, but an imagined original does not, at '
    f'{_example(source, uncut[0])}. Imagine with a reward and terminate=True, '
    'or turn keep_original off.'
  )


def _new_goal(source: source_lib.EpisodeSource, frame: np.ndarray) -> str:
  """Tries a new goal, and looks for places where the old one stays."""
  assert source.layout is not None
  old = source.desired(frame)
  new = source.achieved(frame + 1).astype(old.dtype)
  if np.array_equal(old, new):
    return ''
  observation = nest.take(source.frames.observation, frame)
  observation = layouts.set_goal(source.layout, observation, new)
  found = np.asarray(source.layout.desired(observation))
  if not np.array_equal(found, new) and (
    new.dtype.kind != 'f'
    or not np.allclose(found, new, atol=1e-3 * np.abs(new).max())
  ):
    return (
      "After the layout's set_goal, its `desired` doesn't give the new goal "
      'back. Make set_goal write into the observation that it returns.'
    )
  if (old == old.flat[0]).all():  # Any field may be all zeros, by chance.
    return ''
  for name, column in nest.named({'observation': observation}).items():
    if column.dtype == old.dtype and np.array_equal(column, old):
      return (
        f'{name} equals the desired goal in every audited frame, but the '
        'layout leaves it unchanged. If it is a copy of the goal, add it to '
        'desired_key, or write it in set_goal.'
      )
  return ''


def _unused_labels(source: source_lib.EpisodeSource) -> str:
  key = labels.discounted_key(source.frames.observation, source.extras)
  if source.unsafe is not None or key is None:
    return ''
  return (
    'These episodes have unsafe labels, but crashes may become goals and be '
    f'rewarded. To prevent that, set unsafe_key to {key!r}.'
  )


def _example(source: source_lib.EpisodeSource, frame: int) -> str:
  episodes, at = source.episodes, np.array([frame])
  episode = episodes.boundaries.searchsorted(frame)
  achieved, desired = [
    np.array2string(goal.ravel(), precision=3, threshold=8, max_line_width=999)
    for goal in (source.achieved(at + 1), source.desired(at))
  ]
  return (
    f'step {source.time(at)[0]} of the episode with id '
    f'{episodes.facts["id"][episode]} (achieved {achieved}, desired {desired})'
  )
