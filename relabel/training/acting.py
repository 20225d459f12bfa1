"""Steps environments with a policy whose weights stand still meanwhile."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tf_agents.policies import py_tf_eager_policy
from tf_agents.trajectories import trajectory

from relabel.episodes import nest
from relabel.episodes.frames import LAST


class GraphPolicy(py_tf_eager_policy.PyTFEagerPolicy):
  """Runs a `TFPolicy` on NumPy batches, and returns arrays, not tensors.

  Args:
    policy: The policy that acts.
    source: A policy of the same build, whose weights `refresh` copies.
  """

  def __init__(self, policy: Any, source: Any = None) -> None:
    super().__init__(policy, use_tf_function=True, batch_time_steps=False)
    self._source = source

  def refresh(self) -> None:
    if self._source is not None:
      pairs = zip(
        self._policy.variables(), self._source.variables(), strict=True
      )
      for variable, source in pairs:
        variable.assign(source)

  def _action(self, *args: Any, **options: Any) -> Any:
    return nest.map(np.asarray, super()._action(*args, **options))


def stack(time_steps: Sequence[Any]) -> Any:
  """Joins time steps as a batch, much faster than `nest_utils` does."""
  columns = zip(*map(nest.flatten, time_steps), strict=True)
  return nest.pack(time_steps[0], [np.array(rows) for rows in columns])


def collect(
  policy: Any,
  envs: Sequence[Any],
  now: Any,
  observer: Callable[[Any], object],
  steps: int,
) -> tuple[Any, int]:
  """Does a `PyDriver`'s work, without its cost for each step.

  Args:
    policy: A policy without state that takes batches of `len(envs)`.
    envs: Unbatched environments that reset themselves after a last step.
    now: Their latest time steps, stacked.
    observer: Gets each batch of frames.
    steps: The least number of steps to take. Resets don't count.

  Returns:
    The latest time steps, and the number of steps that were taken.
  """
  taken = 0
  while taken < steps:
    chosen = policy.action(now)
    pairs = zip(envs, chosen.action, strict=True)
    after = stack([env.step(np.asarray(action)) for env, action in pairs])
    observer(trajectory.from_transition(now, chosen, after))
    taken += int(np.count_nonzero(now.step_type != LAST))
    now = after
  return now, taken
