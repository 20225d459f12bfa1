"""The rules for one relabeled copy, numbered as in docs/relabeling.md.

Stored copies and windows relabeled at sample time both come from here. In every
method `frame` [N] holds the positions in `source` at which N steps begin, and
`goal` [N, ...] their new goals.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from relabel.episodes import ranges
from relabel.episodes.frames import LAST
from relabel.goals import rewards
from relabel.goals import source as source_lib
from relabel.goals import steps as steps_lib


class Outcome(NamedTuple):
  """What becomes of C copies.

  Attributes:
    num_steps: [C], the steps that each keeps.
    reward: The rewards of those steps, end to end.
    success: [C], whether the last of them succeeded.
    discount: [C], the discount of that last step.
  """

  num_steps: np.ndarray
  reward: np.ndarray
  success: np.ndarray
  discount: np.ndarray


@dataclasses.dataclass(frozen=True)
class Rules:
  """Decides rewards and endings. Rule 1, the new goal, is the layout's."""

  reward: rewards.Reward
  terminate: bool = True
  keep_other_rewards: bool = False

  def relabel(
    self,
    source: source_lib.Source,
    first: np.ndarray,
    num_steps: np.ndarray,
    goal: np.ndarray,
  ) -> Outcome:
    """Relabels C spans of `num_steps` [C] from the frames `first` [C]."""
    frame = ranges.spans(first, num_steps)
    reward, success = self.score(source, frame, goal.repeat(num_steps, axis=0))
    begin = ranges.starts(num_steps)
    if self.terminate:  # Rule 3: a copy stops at its first success.
      num_steps = ranges.until_first(success, num_steps)
      if num_steps.sum() < len(reward):
        reward = reward[ranges.spans(begin, num_steps)]
    last = begin + num_steps - 1
    discount = self.last_discount(source, frame[last], success[last])
    return Outcome(num_steps, reward, success[last], discount)

  def score(
    self,
    source: source_lib.Source,
    frame: np.ndarray,
    goal: np.ndarray | None,
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns rewards [N] and successes [N]; None is the stored goal."""
    stored = source.frames.reward
    # Rule 2: the reward function judges the next frame under the new goal.
    steps = steps_lib.Steps(source, frame, goal)
    reward, success = rewards.score(self.reward, steps, stored.dtype)
    if self.keep_other_rewards and goal is not None:
      steps = steps_lib.Steps(source, frame)
      explained, _ = rewards.score(self.reward, steps, stored.dtype)
      reward += stored[frame] - explained
    if source.unsafe is not None:  # Rule 5: a crash is never rewarded.
      crash = source.unsafe[frame + 1]
      success &= ~crash
      reward[crash] = np.minimum(reward[crash], stored[frame[crash]])
    return reward, success

  def last_discount(
    self, source: source_lib.Source, frame: np.ndarray, success: np.ndarray
  ) -> np.ndarray:
    """Returns the discounts [N] of steps with which copies end."""
    discount = source.frames.discount[frame]
    won = success & self.terminate
    # Rule 4: the source's discount stands, unless the source terminated there
    # for reaching its own goal. That reason is gone.
    ended = ((discount == 0) & ~won).nonzero()[0]
    if len(ended):
      ended = ended[source.frames.next_step_type[frame[ended]] == LAST]
      ended = ended[self.succeeded(source, frame[ended])]
      discount[ended] = truncated_discount(source, frame[ended])
    discount[won] = 0  # Rule 3.
    return discount

  def succeeded(
    self, source: source_lib.Source, frame: np.ndarray
  ) -> np.ndarray:
    """Says which steps were a success under their stored goal."""
    return self.score(source, frame, None)[1]

  def already_met(
    self, source: source_lib.Source, frame: np.ndarray, goal: np.ndarray
  ) -> np.ndarray:
    """Rule 6: says where standing still at `frame` would be a success."""
    steps = steps_lib.Steps(source, frame, goal.copy(), next_frame=frame)
    return rewards.score(self.reward, steps, source.frames.reward.dtype)[1]


def truncated_discount(
  source: source_lib.Source, frame: np.ndarray
) -> np.ndarray:
  """Returns the discount of the step before each step, or else 1."""
  return np.where(source.time(frame) > 0, source.frames.discount[frame - 1], 1)
