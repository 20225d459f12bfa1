"""`Rescore`: new rewards under the stored goals."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import layouts, rewards
from relabel.goals import source as source_lib
from relabel.transforms import audit, rules
from relabel.transforms import run as run_lib


class Rescore:
  """Replaces the reward of every step; goals, ends and discounts stay.

  The rewards that an episode came with are kept in `extras['true_reward']`,
  unless its source held none. A step into a filler boundary can't be judged,
  and keeps its reward. It warns if the observation shows a new goal a frame
  late, since a success would then be paid twice.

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
    judge, frame = rules.Rules(self.reward), source.real_steps()
    reward = episodes.reward.copy()
    reward[frame], _ = judge.score(source, frame)
    if self.layout is not None:
      audit.check(judge, source, run, owner=self, rescoring=True)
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
    frame = source.real_steps()[missing.repeat(source.num_steps)]
    if len(frame):
      paid = paid.copy()
      paid[frame], _ = rules.Rules(reward).score(source, frame)
  return episodes.replace(reward=paid, facts=facts)
