"""`Setup`: what must be known of a task before its episodes are relabeled."""

from typing import NamedTuple

from relabel.goals import layouts, rewards


class Setup(NamedTuple):
  """The settings of `Hindsight` that depend on the task.

  Attributes:
    layout: Where the observation keeps its goals.
    reward: Scores a step under a goal.
    terminate: Whether a success ends the episode; None if nothing shows it.
    keep_other_rewards: Whether a step's reward has other terms, none of which
      depends on the goal.
    tolerance_range: For a tolerance that was fitted to stored steps, the
      distances of the farthest success and of the nearest failure.
  """

  layout: layouts.Layout
  reward: rewards.Reward
  terminate: bool | None = None
  keep_other_rewards: bool = False
  tolerance_range: tuple[float, float] | None = None
