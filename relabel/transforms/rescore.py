"""`Rescore`: new rewards under the stored goals."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import errors, ranges
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import labels, layouts, rewards
from relabel.goals import source as source_lib
from relabel.goals.steps import Steps
from relabel.transforms import audit, rules
from relabel.transforms import run as run_lib

# So many steps are scored at a time, since a file may be larger than memory.
_STEPS = 16384


class Rescore:
  """Replaces the reward of every step; goals, ends and discounts stay.

  The rewards that an episode came with are kept in `extras['true_reward']`,
  unless its source held none. A step into a filler boundary can't be judged,
  and keeps its reward. A crash that `AddGoal` has marked is paid as a failure.
  It warns if the observation shows a new goal a frame late, since a success
  would then be paid twice.

  Args:
    reward: The new reward.
    layout: Where the goals are, if the reward reads them.
  """

  def __init__(
    self, reward: rewards.Reward, *, layout: layouts.Layout | None = None
  ) -> None:
    errors.instance('reward', reward, '__call__')
    layouts.check(layout)
    self.reward = reward
    self.layout = layout

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    source = source_lib.EpisodeSource(episodes, self.layout)
    judge = rules.Rules(self.reward)
    reward = _scored(self.reward, source, np.ones(len(episodes), bool))
    if self.layout is not None:
      audit.check_rescoring(self, judge, source, run)
    facts, extras = dict(episodes.facts), episodes.extras
    if facts.pop(UNSCORED, None) is None:  # Else the zeros were never true.
      extras = {'true_reward': episodes.reward, **extras}
    yield episodes.replace(reward=reward, extras=extras, facts=facts)


def unscored(
  episodes: Episodes, reward: rewards.Reward, layout: layouts.Layout | None
) -> Episodes:
  """Scores the episodes that came without rewards, and drops that fact.

  An episode that has been given rewards since it was loaded keeps them.
  """
  if UNSCORED not in episodes.facts:
    return episodes
  facts = dict(episodes.facts)
  missing = facts.pop(UNSCORED).astype(bool)
  paid = episodes.reward
  if missing.any():
    source = source_lib.EpisodeSource(episodes, layout)
    missing &= ~np.logical_or.reduceat(paid != 0, episodes.starts)
    paid = _scored(reward, source, missing)
  return episodes.replace(reward=paid, facts=facts)


def unpaid_crashes(
  episodes: Episodes, reward: rewards.Reward, layout: layouts.Layout | None
) -> Episodes:
  """Replaces only the rewards of the crashes that `AddGoal` has marked."""
  if (crashes := labels.crashes(episodes.extras)) is None:
    return episodes
  source = source_lib.EpisodeSource(episodes, layout)
  paid = _scored(reward, source, crashes[episodes.boundaries])
  into_crash = np.roll(crashes, -1)
  return episodes.replace(reward=np.where(into_crash, paid, episodes.reward))


def _scored(
  reward: rewards.Reward, source: source_lib.EpisodeSource, which: np.ndarray
) -> np.ndarray:
  """Returns the rewards [frames], with new ones for the episodes `which`."""
  episodes = source.episodes
  paid = episodes.reward.copy()
  frame = ranges.spans(episodes.starts[which], source.num_steps[which])
  for start in range(0, len(frame), _STEPS):
    some = frame[start : start + _STEPS]
    paid[some], _ = rewards.score(reward, Steps(source, some), paid.dtype)
  crashes = labels.crashes(episodes.extras)
  if crashes is None or source.layout is None:
    return paid
  which = which & crashes[episodes.boundaries]
  if which.any():
    # A reward need not say what a failure earns. A crash then gets the least
    # that any frame of its episode would earn, the first one included.
    first, steps = episodes.starts[which], source.num_steps[which]
    still = Steps(source, first, next_frame=first)
    least, _ = rewards.score(reward, still, paid.dtype)
    np.minimum.at(least, ranges.owners(steps), paid[ranges.spans(first, steps)])
    failure = getattr(reward, 'failure_reward', None)
    paid[episodes.boundaries[which] - 1] = least if failure is None else failure
  return paid
