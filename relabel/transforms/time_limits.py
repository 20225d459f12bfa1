"""`TimeLimits`: tells a time limit from a termination."""

from collections.abc import Iterator

from relabel.episodes import assembly, errors
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, rewards
from relabel.goals import source as source_lib
from relabel.transforms import rules
from relabel.transforms import run as run_lib


class TimeLimits:
  """Turns a termination after exactly `steps` steps into a truncation.

  Gym's time limit reaches TF-Agents as discount 0, which tells an agent that
  nothing follows. Run this before `Hindsight`. Episodes with no head can't be
  judged: they stay as they are, and the summary counts them.

  Args:
    steps: The environment's time limit.
    reward: If given, a success at that very step stays a termination.
    layout: Where the goals are, if the reward reads them.
  """

  def __init__(
    self,
    steps: int,
    reward: rewards.Reward | None = None,
    *,
    layout: layouts.Layout | None = None,
  ) -> None:
    self.steps = errors.whole_number('steps', steps)
    if reward is not None:
      errors.instance('reward', reward, '__call__')
    layouts.check(layout)
    self.reward = reward
    self.layout = layout

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    last = episodes.boundaries - 1
    headless, filler = episodes.facts['headless'], episodes.facts['filler']
    terminated = episodes.discount[last] == 0
    run.counts['unjudged'] += int((terminated & headless).sum())
    timed_out = terminated & ~headless & (episodes.lengths == self.steps + 1)
    run.counts['truncated'] += 0  # The summary reports a count of none, too.
    if not timed_out.any():
      yield episodes
      return
    source = source_lib.EpisodeSource(episodes, self.layout)
    if self.reward is not None:
      known = timed_out & ~filler
      _, success = rules.Rules(self.reward).score(source, last[known])
      timed_out[known] = ~success
    discount, at = episodes.discount.copy(), last[timed_out]
    discount[at] = rules.truncated_discount(source, at)
    run.counts['truncated'] += len(at)
    episodes = episodes.replace(discount=discount)
    if (drop := timed_out & filler).any():  # Nothing may bootstrap from filler.
      episodes = assembly.truncate(episodes, episodes.lengths - 1 - drop, drop)
    yield episodes
