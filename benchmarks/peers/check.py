"""Checks sampled transitions against the episodes that were stored."""

from typing import NamedTuple

import numpy as np

from benchmarks.peers import workloads


class Transitions(NamedTuple):
  """A contender's output [B, ...], in common terms.

  Attributes:
    action: As stored.
    observation: Before the step, under Gymnasium's three keys.
    next_observation: After it.
    reward: [B].
    terminated: [B], or None where the contender does not recompute it.
  """

  action: np.ndarray
  observation: dict[str, np.ndarray]
  next_observation: dict[str, np.ndarray]
  reward: np.ndarray
  terminated: np.ndarray | None = None


def problems(
  data: workloads.Data, batches: list[Transitions], share: float
) -> list[str]:
  """Says what is wrong with batches of which `share` should be relabeled."""
  rows = [_judge(data, batch) for batch in batches]
  means = {k: np.concatenate([row[k] for row in rows]).mean() for k in rows[0]}
  relabeled = means.pop('relabeled')
  found = [f'{mean:.2%} have {what}' for what, mean in means.items() if mean]
  # Over four standard deviations for 1,000 independent draws.
  if abs(relabeled - share) > 0.06:
    found.append(f'{relabeled:.0%} are relabeled, not {share:.0%}')
  return found


def _judge(data: workloads.Data, batch: Transitions) -> dict[str, np.ndarray]:
  """Returns masks [B]: the relabeled transitions, and those with each fault."""
  episode, time = batch.action[:, :2].astype(int).T
  boundary = time == data.steps
  before = data.at(episode, time)
  after = data.at(episode, np.minimum(time + 1, data.steps))
  intact = _same(batch.action, data.action[episode, time])
  for key in ('observation', 'achieved_goal'):
    intact &= _same(batch.observation[key], before[key])
    intact &= _same(batch.next_observation[key], after[key])

  goal = batch.observation['desired_goal']
  relabeled = ~_same(goal, before['desired_goal'])
  # A goal's first entries are enough to find its frame.
  reached = data.observation['achieved_goal']
  heads = reached.reshape(*reached.shape[:2], -1)[episode, :, :8]
  frame = (heads == goal.reshape(len(goal), 1, -1)[..., :8]).all(2).argmax(1)
  future = (frame > time) & _same(goal, reached[episode, frame])

  distance = workloads.distance(after['achieved_goal'], goal)
  success = distance <= workloads.TOLERANCE
  clear = abs(distance - workloads.TOLERANCE) > 1e-6  # Of rounding.
  masks = {
    'relabeled': relabeled,
    'a start on a boundary frame': boundary,
    'a step that was never stored': ~intact & ~boundary,
    "a goal outside their episode's future": relabeled & ~future,
    'another goal after the step': (
      ~_same(goal, batch.next_observation['desired_goal']) & ~boundary
    ),
    'a wrong reward': (batch.reward != success - 1.0) & clear & ~boundary,
  }
  if batch.terminated is not None:
    masks['a wrong termination'] = (batch.terminated != success) & clear
  return masks


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
  return (a == b).reshape(len(a), -1).all(axis=1)
