"""The steps that the audit looks at, and all of its access to their goals."""

import collections
import functools
from typing import NamedTuple

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.episodes import UNSCORED
from relabel.goals import rewards, values
from relabel.goals import source as source_lib
from relabel.setups.payments import unequal
from relabel.transforms import add_goal
from relabel.transforms import rules as rules_lib


class Finding(NamedTuple):
  """A difference between the settings and the episodes.

  Attributes:
    text: The likeliest cause, an example and the remedy.
    certain: Whether the output would be wrong. If not, sound data may look the
      same.
  """

  text: str
  certain: bool = True


class Sample:
  """The real steps of some episodes, under their own goals.

  Attributes:
    chosen: [E], the positions of those episodes in `source`.
    frame: [N], where their steps begin.
    stored: [N], the stored rewards of those steps.
    paid: [N], what the environment paid for them, before any `Rescore`.
    seen: Evidence that adds up over the samples of one audit.
    may_go_on: Whether `terminate` is unset, and can still be turned off.
  """

  def __init__(
    self,
    rules: rules_lib.Rules,
    source: source_lib.EpisodeSource,
    chosen: np.ndarray,
    seen: collections.Counter[str],
  ) -> None:
    self.rules, self.source, self.seen = rules, source, seen
    self.episodes = source.episodes
    self.chosen = chosen[source.num_steps[chosen] > 0]
    self.num_steps = source.num_steps[self.chosen]
    self.frame = ranges.spans(self.episodes.starts[self.chosen], self.num_steps)
    self.both_ends = self.frame, self.frame + 1
    self.stored = source.frames.reward[self.frame]
    paid = source.extras.get('true_reward', source.frames.reward)
    self.paid = paid[self.frame]
    self.unscored = np.any(self.episodes.facts.get(UNSCORED, False))
    self.learned = rewards.is_learned(rules.reward)
    self.invented = np.any(self.episodes.facts.get(add_goal.INVENTED, False))
    self.may_go_on = False

  def add(self, name: str, count: float | np.number | np.bool_) -> int:
    """Adds to a count in `seen`, and returns the total."""
    self.seen[f'audit_{name}'] += int(count)
    return self.seen[f'audit_{name}']

  @functools.cached_property
  def scores(self) -> tuple[np.ndarray, np.ndarray]:
    """The rewards [N] and the successes [N]."""
    return self.rules.score(self.source, self.frame)

  @functools.cached_property
  def differs(self) -> np.ndarray:
    """[N], whether the reward is another than the stored one, if any."""
    return unequal(self.scores[0], self.stored) & ~self.unscored

  @functools.cached_property
  def goal_changes(self) -> np.ndarray:
    """[N], whether the next frame shows another desired goal."""
    return values.differ(*map(self.source.desired, self.both_ends))

  def fits(self, goal: nest.Nest, rows: np.ndarray | slice) -> np.ndarray:
    """Says which of the steps `rows` get their stored reward under `goal`."""
    frame, rules = self.frame[rows], rules_lib.Rules(self.rules.reward)
    places = None if goal is None else source_lib.Places.of(goal)
    return ~unequal(rules.score(self.source, frame, places)[0], self.paid[rows])

  def example(self, frame: int) -> str:
    """Names the step that begins at `frame`, with its goals."""
    source, at = self.source, np.array([frame])
    episode = self.episodes.boundaries.searchsorted(frame)
    return (
      f'step {source.time(at)[0]} of the episode with id '
      f'{self.episodes.facts["id"][episode]} (achieved '
      f'{show(source.achieved(at + 1))}, desired {show(source.desired(at))})'
    )


def show(goal: nest.Nest) -> str:
  """Words one goal [1, ...]."""
  return ' '.join(
    np.array2string(row[0], precision=3, threshold=8, max_line_width=999)
    for row in map(values.flat, values.parts(goal))
  )
