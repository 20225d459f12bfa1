"""Unsafe labels, successes and the audit: what needs the task to be known."""

import collections
import dataclasses
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import labels, layouts, rewards, values
from relabel.goals import source as source_lib
from relabel.inspection import findings
from relabel.transforms import audit, audit_sample, rules, unsafe


@dataclasses.dataclass(frozen=True)
class Task:
  """What the user has said of the task, as `Hindsight` takes it."""

  layout: layouts.Layout | None = None
  reward: rewards.Reward | None = None
  unsafe_key: labels.Key | None = None
  keep_other_rewards: bool = False


def usual_unsafe_key(episodes: Episodes) -> labels.Key | None:
  """Returns the label that `UnsafeLabels` has set, or would set by default."""
  key = labels.discounted_key(episodes.observation, episodes.extras)
  key = unsafe.UnsafeLabels().key if key is None else key
  try:
    raw = labels.raw(episodes.observation, episodes.extras, key)
    if not findings.is_real(raw):
      return None
    labels.check_values(raw[np.isfinite(raw)], key)
  except errors.InputError:
    return None
  return key


class Labels:
  """Counts unsafe labels."""

  def __init__(self, key: labels.Key) -> None:
    self._key = key
    self._counts = dict.fromkeys(
      ('frames', 'episodes', 'episodes_ending', 'discounted_frames'), 0
    )

  def add(self, episodes: Episodes) -> None:
    raw = labels.raw(episodes.observation, episodes.extras, self._key)
    if not findings.is_real(raw):
      raise errors.InputError(
        f'The unsafe label {self._key!r} holds no numbers. Name another field.'
      )
    labels.check_values(raw[np.isfinite(raw)], self._key)
    stored = labels.view(episodes.observation, self._key)
    real = np.ones(len(raw), bool)
    real[episodes.boundaries[episodes.facts['filler']]] = False
    violation = (raw == 1) & real
    for name, flags in {
      'frames': violation,
      'episodes': np.logical_or.reduceat(violation, episodes.starts),
      'episodes_ending': violation[episodes.boundaries],
      'discounted_frames': (stored > 0) & (raw < 1) & real,
    }.items():
      self._counts[name] += int(flags.sum())

  def result(self) -> dict[str, Any]:
    return {'key': self._key, **self._counts}


class Successes:
  """Scores all episodes under their own goals.

  Attributes:
    first: For each number of steps, the episodes whose first success took that
      many; 0 stands for never.
    problems: What the audit says of the first chunk in which it finds anything.
  """

  def __init__(self, task: Task, reward: rewards.Reward) -> None:
    self._task = task
    self._rules = rules.Rules(reward, True, task.keep_other_rewards)
    self._counts: collections.Counter[str] = collections.Counter()
    self.first: collections.Counter[int] = collections.Counter()
    self.problems: list[str] = []

  def add(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """Scores episodes that hold only finite numbers.

    Returns:
      For each episode the frame of its first success, or 0; and whether its
      last step with a real next observation succeeded.
    """
    source = self._source(episodes)
    frame = source.real_steps()
    reward, success = self._rules.score(source, frame, None)
    won = np.zeros(episodes.num_frames, bool)  # By the frame that is reached.
    won[frame + 1] = success
    ever = np.logical_or.reduceat(won, episodes.starts)
    first = (ranges.until_first(won, episodes.lengths) - 1) * ever
    at_end = won[episodes.starts + source.num_steps]
    went_on = ever & (first < episodes.lengths - 1)
    # Zeros that stand in for missing rewards are compared with nothing.
    missing = unscored(episodes).repeat(source.num_steps)
    stored = np.where(missing, reward, episodes.reward[frame])
    differs = audit_sample.unequal(reward, stored)
    self.first.update(first.tolist())
    self._counts.update(
      episodes=len(episodes),
      compared_steps=int((~missing).sum()),
      successful_steps=int(success.sum()),
      ever_successful=int(ever.sum()),
      successful_at_end=int(at_end.sum()),
      went_on_after_success=int(went_on.sum()),
      differing_rewards=int(differs.sum()),
    )
    if not self.problems:
      if missing.any():
        filled, facts = episodes.reward.copy(), dict(episodes.facts)
        filled[frame] = stored
        del facts[UNSCORED]
        source = self._source(episodes.replace(reward=filled, facts=facts))
      # Either way of ending is right here: the report says which it is.
      fitting = dataclasses.replace(self._rules, terminate=not went_on.any())
      # Time limits and changes of goal are hints of the report.
      found = audit.findings(fitting, source, len(episodes), guesses=False)
      self.problems = [finding.text for finding in found]
    return first, at_end

  def result(self) -> dict[str, Any] | None:
    counts = self._counts
    if not counts['episodes']:
      return None
    rate = counts['successful_at_end'] / counts['episodes']
    return {**counts, 'success_rate': rate}

  def _source(self, episodes: Episodes) -> source_lib.EpisodeSource:
    task = self._task
    return source_lib.EpisodeSource(episodes, task.layout, task.unsafe_key)


def unscored(episodes: Episodes) -> np.ndarray:
  """Returns [episodes], whether each came without rewards and got none."""
  result = np.zeros(len(episodes), bool)
  result |= episodes.facts.get(UNSCORED, False) != 0
  for column in nest.flatten(episodes.reward) if result.any() else ():
    paid = (column != 0).any(axis=tuple(range(1, column.ndim)))
    result &= ~np.logical_or.reduceat(paid, episodes.starts)
  return result


def goal_changes(episodes: Episodes, layout: layouts.Layout) -> np.ndarray:
  """Returns the steps [K] whose goal is not that of the step before."""
  goals = values.convert(layout.desired(episodes.observation))
  changed = np.zeros(episodes.num_frames, bool)
  for goal in map(nest.contiguous, values.parts(goals)):
    differs = (goal[1:] != goal[:-1]) & (goal == goal)[1:] & (goal == goal)[:-1]
    changed[1:] |= values.flat(differs).any(axis=1)
  changed[episodes.starts] = changed[episodes.boundaries] = False
  return changed.nonzero()[0]
