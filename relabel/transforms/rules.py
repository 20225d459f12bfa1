"""The rule for one relabeled copy, numbered as in docs/relabeling.md.

Stored copies and windows relabeled at sample time both come from here:

    keeps           which copies are made            rule 6, and `only_failed`
    score_steps     rewards and successes            rules 2 and 5
    final_discount  what becomes of a termination    rule 4
    write_goals     what its frames show             rule 1

Rule 3, the cut at the first success, is compiled, in `cut.py`. Where a layout
only copies bytes, a sampler moves them as it gathers the rows.
"""

import dataclasses
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.episodes.frames import LAST, Frames
from relabel.goals import layouts, rewards
from relabel.goals.source import Places, Source, required
from relabel.goals.steps import Steps


@dataclasses.dataclass(slots=True)
class Rules:
  """Decides rewards and endings. For the fields, see `Hindsight`."""

  reward: rewards.Reward
  terminate: bool = True
  keep_other_rewards: bool = False
  only_failed: bool = False
  skip_trivial: bool = False

  @property
  def filters(self) -> bool:
    """Whether `keeps` may drop any copy."""
    return self.only_failed or self.skip_trivial

  def keeps(
    self, source: Source, first: np.ndarray, goal: Places
  ) -> np.ndarray:
    """Says which of the copies from the frames `first` are made."""
    keep = np.ones(len(first), bool)
    if self.only_failed:
      last = first + source.usable_steps(first) - 1
      last, copy = np.unique(last, return_inverse=True)
      keep = ~self.score(source, last)[1][copy]
    if self.skip_trivial:  # Rule 6: standing still would be a success.
      still = Steps(source, first[keep], goal[keep], next_frame=first[keep])
      dtype = source.frames.reward.dtype
      keep[keep] = ~rewards.score(self.reward, still, dtype)[1]
    if self.filters:
      self._require_success()
    return keep

  def judge(
    self, steps: Steps, discount: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray]:
    """Scores N steps of copies, and mends their stored `discount` in place.

    Returns:
      The rewards [N] and the successes [N].
    """
    reward, success = self.score_steps(steps)
    if len(ended := (discount == 0).nonzero()[0]):
      discount[ended] = self.final_discount(steps._source, steps._frame[ended])
    if self.cuts():
      np.putmask(discount, success, 0)
    return reward, success

  def final_discount(self, source: Source, frame: np.ndarray) -> np.ndarray:
    """Rule 4: returns the discount, in a copy, of steps that have 0 stored.

    It stays 0, unless the source terminated there for reaching its own goal.
    That reason is gone.
    """
    gone = source.frames.next_step_type[frame] == LAST
    if self._never_ends_at_goal():
      gone[:] = False
    elif not getattr(self.reward, 'ends_only_at_goal', False):
      gone[gone] = self.score(source, frame[gone])[1]
    elif source.unsafe is not None:
      gone &= ~source.unsafe[frame + 1]
    return truncated_discount(source, frame) * gone

  def cuts(self) -> bool:
    """Says whether a success ends a copy, with discount 0."""
    if self.terminate and hasattr(self.reward, 'unknown_success'):
      self._require_success()
    return self.terminate

  def _never_ends_at_goal(self) -> bool:
    """A model's `terminates` says only whether its threshold is trusted."""
    says = getattr(self.reward, 'terminates', None)
    return says is False and not (
      self.terminate or rewards.is_learned(self.reward)
    )

  def _require_success(self) -> None:
    if why := getattr(self.reward, 'unknown_success', ''):
      raise errors.InputError(
        'Successes decide which copies are made or where they end, but no '
        f'step can be called one. {why}'
      )

  def score_steps(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """Returns rewards [N] and successes [N]."""
    source, frame = steps._source, steps._frame
    stored = source.frames.reward
    # Rule 2: the reward function judges the next frame under the new goal.
    reward, success = rewards.score(self.reward, steps, stored.dtype)
    if self.keep_other_rewards and steps._goal is not None:
      own = Steps(source, frame)
      reward += stored[frame] - rewards.score(self.reward, own, stored.dtype)[0]
    if source.unsafe is not None:  # Rule 5: a crash is never rewarded.
      crash = source.unsafe[frame + 1]
      success &= ~crash
      reward[crash] = np.minimum(reward[crash], stored[frame[crash]])
    return reward, success

  def score_goals(
    self, source: Source, achieved: np.ndarray, desired: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray] | None:
    """Does `score_steps` where a compiled reward says it all; else None."""
    reward: Any = self.reward
    if (
      type(reward).__call__ is not rewards.SparseReward.__call__
      or self.keep_other_rewards
      or source.unsafe is not None
    ):
      return None
    return reward._pay(achieved, desired, source.frames.reward.dtype)

  def score(
    self, source: Source, frame: np.ndarray, goal: Places | None = None
  ) -> tuple[np.ndarray, np.ndarray]:
    """Scores the steps at `frame`; by default under their own goals."""
    return self.score_steps(Steps(source, frame, goal))


def write_goals(
  frames: Frames, rows: np.ndarray, source: Source, goal: Places
) -> None:
  """Rule 1: every frame of a copy, at `rows`, shows the new goal."""
  layout = required(source.layout)
  layouts.put_goals(layout, frames.observation, rows, source.goals(goal))


def truncated_discount(source: Source, frame: np.ndarray) -> np.ndarray:
  """Returns the discount of the step before each step, or else 1."""
  return np.where(source.time(frame) > 0, source.frames.discount[frame - 1], 1)
