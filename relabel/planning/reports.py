"""Predictions and plans for stored windows, as flat arrays for a file."""

from typing import Any

import numpy as np
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step

from relabel.episodes import errors, nest
from relabel.goals import layouts, values
from relabel.planning import dynamics, planned_steps, policies, vectors
from relabel.planning.windows import Windows

Arrays = dict[str, np.ndarray]


def predictions(model: dynamics.Dynamics, windows: Windows) -> Arrays:
  """Sets predictions beside what happened, with mean Euclidean errors [H]."""
  predicted, deviation = model.predict(windows)
  result = {
    **_starts(windows),
    'actions': _flat(windows.actions, 2),
    'predicted': _flat(predicted, 2),
    'deviation': _flat(deviation, 2),
    'actual': _flat(windows.next_observations, 2),
  }
  guesses = {
    'error': result['predicted'],
    'no_change_error': result['start'][:, None],
  }
  for name, guess in guesses.items():
    gaps = np.subtract(guess, result['actual'], dtype=float)
    result[name] = np.linalg.norm(gaps, axis=-1).mean(axis=0)
  return result


def plans(
  policy: policies.PlanningPolicy, windows: Windows, goals: values.Goals
) -> Arrays:
  plan = policy.plan(windows, goals)
  nested = not isinstance(goals, np.ndarray)
  return {
    **_starts(windows),
    'goals': _flat(goals) if nested else goals,
    'actions': _flat(plan.actions, 2),
    'costs': plan.cost,
    'predicted': _flat(plan.observations, 2),
  }


def own_goals(windows: Windows, layout: layouts.Layout | None) -> values.Goals:
  """Returns the desired goals [N, ...], or else the path taken [N, H, ...]."""
  if layout is not None:
    return values.convert(layout.desired(windows.observation))
  path = windows.next_observations
  return path if isinstance(path, np.ndarray) else _flat(path, 2)


def achieved_goals(
  windows: Windows, layout: layouts.Layout | None
) -> values.Goals:
  """Returns the goals [N, ...] that the windows achieve in the end."""
  last = nest.map(lambda path: path[:, -1], windows.next_observations)
  return planned_steps.achieved(layout, last)


def specs(windows: Windows, low: Any, high: Any) -> tuple[Any, Any]:
  """Returns a time step spec and an action spec for stored data.

  Args:
    windows: On that data.
    low: [1] or [A], the least flat action; None for the least that is stored.
    high: The same for the greatest.
  """
  table = windows._table
  like, stored = table.frames.action, table.actions[table.real_steps()]
  bounds = []
  for name, given, seen in (
    ('action_min', low, stored.min(axis=0)),
    ('action_max', high, stored.max(axis=0)),
  ):
    if given is not None and len(given) not in (1, len(seen)):
      raise errors.InputError(
        f'{errors.option(name)} has {len(given)} numbers. Pass 1, or one for '
        f"each of the action's {len(seen)}."
      )
    bounds.append(np.broadcast_to(seen if given is None else given, seen.shape))
  if (bounds[0] > bounds[1]).any():
    raise errors.InputError(
      f'The least action {bounds[0]} lies above the greatest, {bounds[1]}. '
      f'Correct {errors.option("action_min")} or {errors.option("action_max")}.'
    )
  if any(leaf.dtype.kind != 'f' for leaf in nest.flatten(like)):
    raise errors.InputError(
      f'A planner needs float actions, not {nest.row_types({"action": like})}.'
      ' If these are continuous, store them as floats.'
    )
  observation = nest.map(
    lambda x: array_spec.ArraySpec(x.shape[1:], x.dtype),
    table.frames.observation,
  )
  action = nest.map(
    lambda x: array_spec.BoundedArraySpec(x.shape[1:], x.dtype, *x),
    vectors.unflatten(np.stack(bounds), like),
  )
  return time_step.time_step_spec(observation), action


def _starts(windows: Windows) -> Arrays:
  observation = windows.observation
  names = [
    f'{field}[{index}]'
    for field, size in vectors.sizes('observation', observation).items()
    for index in range(size)
  ]
  return {
    'start': _flat(observation),
    'episode': windows.episode,
    'time': windows.time,
    'columns': np.array(names),
  }


def _flat(arrays: nest.Nest, outer_rank: int = 1) -> np.ndarray:
  """Flattens into float32, unless that would lose precision."""
  dtype = np.result_type(np.float32, *(x.dtype for x in nest.flatten(arrays)))
  return vectors.flatten(arrays, outer_rank).astype(dtype)
