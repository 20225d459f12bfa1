"""Gathers all that a report says, in one pass over chunks of episodes."""

import collections
import dataclasses
from typing import Any

import numpy as np

from relabel.episodes import nest
from relabel.episodes.episodes import Episodes
from relabel.inspection import fields, findings, jumps, outcomes, shifts
from relabel.inspection import sample as sample_lib

# Raise it when a key of the report is removed, or changes its meaning.
VERSION = 1


class Survey:
  """Inspects chunks with the same fields. Its memory does not grow with them.

  Attributes:
    terminated: For each number of steps, the episodes that end with discount 0.
    truncated: The same for the others.
    successes: The scores, if the task has a reward.
    sample: What a picture draws, if one was asked for.
  """

  def __init__(
    self,
    task: outcomes.Task,
    *,
    draw: bool = False,
    boundary_terminates: bool = False,
  ) -> None:
    self._mended = boundary_terminates
    self._task = task
    self._files: dict[str, int] = {}
    self._fields = fields.Fields()
    self._jumps = jumps.Jumps()
    self._shifts = shifts.Shifts()
    self._steps = fields.Range()
    self._returns = fields.Range()
    self._unscored = 0
    self._fragments: collections.Counter[str] = collections.Counter()
    # By their steps, the terminations that may be time limits.
    self._unexplained: collections.Counter[int] = collections.Counter()
    self._bad_discounts = findings.Finding(
      'discount', 'The discount is outside 0 to 1. Repair it.', 'discount', 0
    )
    self._early_zeros = findings.Finding(
      'early_termination',
      'The discount is 0, but the episode goes on. Unless that is meant, as '
      'for a lost life, the mark of its end is missing.',
      'discount',
      0,
    )
    self._goal_changes = findings.Finding(
      'goal_change',
      'The desired goal changes within an episode. If the task does that, use '
      'SplitOnGoalChange, or relabel-goals --split_on_goal_change. If not, the '
      'layout is wrong or the mark of an end is missing.',
      count=0,
    )
    key, reward = task.unsafe_key, task.reward
    self._labels = None if key is None else outcomes.Labels(key)
    self.terminated: collections.Counter[int] = collections.Counter()
    self.truncated: collections.Counter[int] = collections.Counter()
    self.successes = (
      None if reward is None else outcomes.Successes(task, reward)
    )
    self.sample = sample_lib.Sample(task) if draw else None

  def add(self, episodes: Episodes, file: str, before: int) -> None:
    """Takes a chunk of `file`, which has `before` episodes ahead of it."""
    part = findings.Part(episodes, file, before)
    self._files[file] = self._files.get(file, 0) + len(episodes)
    self._fragments += episodes.fragments
    with np.errstate(all='ignore'):  # Bad numbers are reported, with a place.
      finite = self._fields.add(part)
      if len(episodes):
        self._add(part, finite)

  def _add(self, part: findings.Part, finite: np.ndarray) -> None:
    episodes = part.episodes
    first_success = np.zeros(len(episodes), int)
    won = np.zeros(len(episodes), bool)
    if self._labels:
      self._labels.add(episodes)
    if self.successes and finite.any():
      first_success[finite], won[finite] = self.successes.add(
        episodes if finite.all() else episodes[finite]
      )
    if self._task.layout is not None:
      changes = outcomes.goal_changes(episodes, self._task.layout)
      self._goal_changes.add(part, changes)
    self._add_ends(part, won)
    self._jumps.add(part)
    self._shifts.add(episodes)
    self._unscored += int(outcomes.unscored(episodes).sum())
    returns = _returns(episodes)
    self._returns.add(returns)
    if self.sample:
      self.sample.add(part, returns, first_success)

  def _add_ends(self, part: findings.Part, won: np.ndarray) -> None:
    episodes, discount = part.episodes, part.episodes.discount
    steps, last = episodes.lengths - 1, episodes.boundaries - 1
    ended = discount[last] == 0
    self._steps.add(steps)
    self.terminated.update(steps[ended].tolist())
    self.truncated.update(steps[~ended].tolist())
    whole = ~episodes.facts['headless']
    self._unexplained.update(steps[ended & whole & ~won].tolist())
    outside = ((discount < 0) | (discount > 1)) & np.isfinite(discount)
    self._bad_discounts.add(part, outside.nonzero()[0])
    early = discount == 0
    early[last] = early[last + 1] = False
    self._early_zeros.add(part, early.nonzero()[0])

  def report(self) -> dict[str, Any]:
    """Returns the report in the types of JSON, as docs/inspect.md lists it."""
    lengths = self.terminated + self.truncated
    steps = sum(length * count for length, count in lengths.items())
    return {
      'version': VERSION,
      'files': [{'path': k, 'episodes': n} for k, n in self._files.items()],
      'episodes': lengths.total(),
      'steps': steps,
      'frames': steps + lengths.total(),
      'terminated': self.terminated.total(),
      'truncated': self.truncated.total(),
      'lengths': self._steps.result(),
      'returns': self._returns.result(),
      'fragments': dict(sorted(self._fragments.items())),
      'reset_sensitivity': self._jumps.sensitivity(),
      'specs': self._fields.specs(),
      'unsafe': self._labels.result() if self._labels else None,
      'audit': self.successes.result() if self.successes else None,
      'faults': _listed(self._faults()),
      'hints': _listed(self._hints()),
    }

  def _faults(self) -> list[findings.Finding]:
    problems = self.successes.problems if self.successes else []
    return [
      findings.Finding(
        'empty',
        'There is no episode. Collect at least one whole step.',
        count=int(not (self.terminated or self.truncated)),
      ),
      *self._fields.found(learned=True),
      self._bad_discounts,
      self._jumps.result(),
      findings.Finding(
        'unmarked_end',
        "A step's next observation is not the following step's observation, "
        'and no flag says that an episode ends at this jump. relabel ends one '
        'there, but other readers may not.',
        count=self._fragments['jump'],
      ),
      *[findings.Finding('audit', problem) for problem in problems],
    ]

  def _hints(self) -> list[findings.Finding]:
    longest = max(self.terminated + self.truncated, default=0)
    count = self._unexplained[longest]
    # A time limit shows as a heap of terminations at the greatest length.
    heap = count > max(2 * self.terminated[longest - 1], 1)
    return [
      findings.Finding(
        'time_limit',
        f'Episodes terminate after exactly {longest:,} steps, and none is '
        'longer. If that is a time limit, it should be a truncation: use '
        f'TimeLimits({longest}), or relabel-goals --time_limit={longest}.',
        count=count if heap and not self.truncated[longest] else 0,
      ),
      findings.Finding(
        'boundary_discount',
        'Discount 0 is on a boundary frame, but not on the step before, so the '
        'episode counts as truncated. If it terminated, pass '
        '--boundary_terminates.',
        'discount',
        0 if self._mended else self._fragments['boundary_discount'],
      ),
      findings.Finding(
        'unscored',
        'Episodes came without rewards, and zeros stand in for them. '
        'relabel-goals and Rescore give them some.',
        'reward',
        self._unscored,
      ),
      self._shifts.result(),
      self._early_zeros,
      self._goal_changes,
      *self._fields.found(learned=False),
    ]


def _returns(episodes: Episodes) -> np.ndarray:
  """Returns [episodes], the sum of all rewards of each episode's steps."""
  total = np.zeros(episodes.num_frames)
  for column in nest.flatten(episodes.reward):
    if findings.is_real(column):
      total += column.sum(axis=tuple(range(1, column.ndim)), dtype=float)
  total[episodes.boundaries] = 0
  return np.add.reduceat(total, episodes.starts)


def _listed(found: list[findings.Finding]) -> list[dict[str, Any]]:
  return [
    {
      **dataclasses.asdict(finding),
      'places': [place._asdict() for place in finding.places],
    }
    for finding in found
    if finding.count != 0
  ]
