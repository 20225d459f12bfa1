"""Finds the entries of an observation that change when only the goal does."""

from collections.abc import Sequence

import numpy as np

from relabel.episodes import nest
from relabel.goals import layouts
from relabel.setups import dependents, env_instances
from relabel.setups.env_rollouts import Lab, Rollout

Pairs = Sequence[tuple[Rollout, Rollout]]

_MOST_FITTED = 64


def find(
  lab: Lab, pairs: Pairs, runs: Sequence[Rollout]
) -> list[dependents.Dependent]:
  """Returns the entries that the lab's layout would leave stale.

  Args:
    lab: An environment whose goal can be set, and whose episodes repeat.
    pairs: Episodes under their own goal, each with a repeat under another.
    runs: Episodes, by their seed.
  """
  moves, changes, sizes = _changes(lab, pairs)
  if not any(_noticed(changes[key], sizes[key]).any() for key in changes):
    return []
  if (size := moves.shape[1]) <= _MOST_FITTED:
    moves, changes, sizes = _changes(lab, [*pairs, *_more(lab, runs, size)])
  found = []
  for key, change in changes.items():
    noticed = _noticed(change, sizes[key])
    for column in noticed.reshape(-1, change.shape[-1]).any(0).nonzero()[0]:
      weights = None
      if change.ndim == 2 and size <= _MOST_FITTED:
        weights = _weights(moves, change[:, column], sizes[key][column])
      kind = 'a function of' if weights is None else 'an offset to'
      found.append(
        dependents.Dependent(
          key or None, int(column), weights, kind=f'{kind} the goal'
        )
      )
  return found


def _more(lab: Lab, runs: Sequence[Rollout], size: int) -> Pairs:
  """Tries enough goals to fit a weight for each entry, and to check the fit."""
  rng = np.random.default_rng(0)
  pool = np.concatenate([(run.achieved[-1], run.goal[0]) for run in runs])
  pairs = []
  for trial in range(2 * size + 16):
    seed, goal = trial % len(runs), pool[rng.integers(len(pool))]
    if (pool % 1).any():  # The goals seen so far may all lie in one plane.
      goal = goal + rng.normal(size=size) * 0.05 * np.ptp(pool, axis=0).max()
    pairs.append((runs[seed], lab.run(seed, _history(lab) + 2, goal)))
  return pairs


def _history(lab: Lab) -> int:
  """Returns the first frame that shows nothing of the observation at reset."""
  if isinstance(lab.layout, layouts.StackedLayout):
    return 1  # Only the newest frame is compared.
  return max(
    max(vars(x).get('stack_size', 1), getattr(x, 'history_length', 1))
    for x in env_instances.layers(lab.env)
  )


def _changes(
  lab: Lab, pairs: Pairs
) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, np.ndarray]]:
  """Compares what the environment showed with what the layout would write.

  Returns:
    For N frames, how the goal moved [N, goal size]; by field, the error of the
    layout [N, ...]; and by field, the largest value of each entry.
  """
  moves, real, written = [], [], []
  for own, other in pairs:
    time = np.arange(_history(lab), min(len(own), len(other)) + 1)
    for run in (own, other):  # Some tasks draw a new goal after a success.
      kept = np.isclose(run.shown[1:], run.goal[0]).all(1)
      time = time[np.logical_and.accumulate(kept)[time - 1]]
    if not len(time):
      continue
    goal = lab.goals(other.shown[time])
    moves.append(other.shown[time] - own.shown[time])
    real.append(nest.take(other.observation, time))
    written.append(
      layouts.set_goal(lab.layout, nest.take(own.observation, time), goal)
    )
  if not moves:
    return np.zeros((0, sum(lab.sizes))), {}, {}
  both = nest.concatenate(real), nest.concatenate(written)
  if isinstance(lab.layout, layouts.StackedLayout):
    both = nest.map(lambda x: x[:, -1], both)
  changes, sizes = {}, {}
  for key, a in nest.named(both[0]).items():
    if a.dtype.kind in 'biuf':
      b = nest.named(both[1])[key]
      a, b = (
        x.astype(float) if x.ndim > 1 else x[:, None] * 1.0 for x in (a, b)
      )
      changes[key], sizes[key] = a - b, np.abs([a, b]).max((0, 1))
  return np.concatenate(moves), changes, sizes


def _noticed(change: np.ndarray, size: np.ndarray) -> np.ndarray:
  """Says which entries differ, in some frame, by more than rounding."""
  return (np.abs(change) > 1e-5 * size + 1e-6).any(0)


def _weights(
  moves: np.ndarray, change: np.ndarray, size: np.ndarray
) -> np.ndarray | None:
  weights = np.linalg.lstsq(moves, change, rcond=1e-5)[0]
  weights[np.abs(weights) < 1e-4 * np.abs(weights).max()] = 0
  return None if _noticed(moves @ weights - change, size) else weights
