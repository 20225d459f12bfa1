"""The reward of a Gymnasium goal environment, from its own functions."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import env_wrappers, goal_functions, values
from relabel.goals import steps as steps_lib
from relabel.goals.env_wrappers import find_method

_MAZES = 'gymnasium_robotics.envs.maze.'
_KITCHEN = 'gymnasium_robotics.envs.franka_kitchen.'
_ASK = 'Give GoalEnvReward a function success(achieved_goal, desired_goal).'
# Moves that take a goal out of reach. There are several, since a goal may be
# an angle or a lower bound.
_FAR = (100_223, -100_223, 1151, -1151, 37, -37)


class GoalEnvReward:
  """Scores steps with an environment's `compute_reward`.

  A success is decided by the first of these that exists: the argument
  `success`; the environment's `_is_success`, which Fetch and highway-env have;
  its `compute_terminated`, which must then be true only at the goal. None of
  the functions needs to take batches. They run on a stand-in for the
  environment, so what they change is lost.

  Args:
    env: A Gymnasium environment, wrapped or not, or an `envs.GymnasiumEnv`.
    success: A function `(achieved_goal, desired_goal)` that says whether the
      goal is reached.
    infos: The keys of `info` that the functions read. Each step's values come
      from `extras['infos']`.
  """

  def __init__(
    self,
    env: Any,
    *,
    success: Callable[[Any, Any], Any] | None = None,
    infos: Iterable[str] = (),
  ) -> None:
    compute_reward: Any = find_method(env, 'compute_reward')
    if compute_reward is None:
      raise errors.InputError(
        f'{env!r:.80} has no compute_reward, so it is no goal environment. '
        'State its reward with SparseReward or ObservationReward. If it runs '
        'goal environments in other processes, pass a separate instance.'
      )
    if success is not None and not callable(success):
      raise errors.InputError(
        'success must be a function (achieved_goal, desired_goal); got '
        f'{success!r}.'
      )
    self._infos = names = goal_functions.info_names(infos)
    function = goal_functions.GoalFunction
    tasks = _kitchen_tasks(compute_reward)
    settings: Any = {'tasks_to_complete': tasks} if tasks else None
    self._reward = function(compute_reward, 'compute_reward', names, settings)
    self._success: goal_functions.GoalFunction | None = None
    self._full_reward = 0  # If it isn't 0, what a success is paid.
    self._may_crash = self._probed = False
    method = None
    test: Any
    if success is not None:
      self._success = function(success, 'success', None)
    elif test := find_method(env, '_is_success'):
      method, self._success = '_is_success', function(test, 'success', None)
    elif tasks:
      self._full_reward = len(tasks)
    elif test := find_method(env, 'compute_terminated'):
      method, settings = 'compute_terminated', None
      self._may_crash = not _is_from(test, _MAZES)
      if not self._may_crash:  # By default a maze goes on at the goal.
        settings = {'continuing_task': False, 'reward_type': 'sparse'}
        if _is_from(compute_reward, _MAZES):
          test = compute_reward  # The same test, but it takes batches.
      self._success = function(test, method, names, settings)
    env_wrappers.check(env, method)

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    achieved, desired = steps.achieved_goal, steps.desired_goal
    batch = achieved, desired, self._stored(steps) if self._infos else {}
    count = values.count(desired)
    reward = self._reward(batch, count)
    if self._full_reward:
      return reward, reward == self._full_reward
    if not self._probed and count:
      self._probe(batch)
    if self._success is None:
      return reward, np.zeros(count, bool)
    success = self._success(batch, count)
    if self._may_crash:
      _refuse_crashes(self._success, batch, success.nonzero()[0])
    return reward, success

  def _stored(self, steps: steps_lib.Steps) -> dict[str, nest.Nest]:
    stored = steps.extras().get('infos')
    stored = stored if isinstance(stored, Mapping) else {}
    if missing := [name for name in self._infos if name not in stored]:
      raise errors.InputError(
        f'GoalEnvReward reads the infos {missing}, but the steps have '
        + (f'only {list(stored)}. ' if stored else 'none. ')
        + goal_functions.how_to_store(list(self._infos))
      )
    return {name: stored[name] for name in self._infos}

  def _probe(self, batch: goal_functions.Batch) -> None:
    """Warns if even a step that lands on its goal is no success."""
    _, goal, infos = nest.take(batch, np.arange(1))
    try:
      seen = self._success and self._success((goal, goal, infos), 1)[0]
    except errors.InputError as error:
      if not isinstance(error.__cause__, NotImplementedError):
        raise
      seen = self._success = None  # The base class's placeholder.
    self._probed = True
    # With infos, it may be this step's that forbid a success.
    if not seen and not (self._infos and self._may_crash and self._success):
      errors.warn(
        "The environment doesn't say when a goal is reached, so no step counts "
        'as a success: no copy is cut, and every episode counts as failed. '
        + _ASK
      )


def _refuse_crashes(
  ends: goal_functions.GoalFunction,
  batch: goal_functions.Batch,
  rows: np.ndarray,
) -> None:
  """Raises if one of these steps would end its episode under any goal."""
  judged = False
  for move in _FAR:
    if not len(rows):
      return
    achieved, desired, infos = nest.take(batch, rows)
    far = nest.map(functools.partial(_moved, move), desired)
    try:
      rows = rows[ends((achieved, far, infos), len(rows)).nonzero()[0]]
      judged = True
    except errors.InputError:  # There is no such goal.
      continue
  if judged and len(rows):
    raise errors.InputError(
      "The environment's compute_terminated is true for a step however far "
      'away its goal is, as after a crash, so it does not say what a success '
      f'is. {_ASK}'
    )


def _moved(move: int, goal: np.ndarray) -> np.ndarray:
  if goal.dtype == bool:
    return ~goal
  return goal + np.array(move).astype(goal.dtype)


def _is_from(method: Any, package: str) -> bool:
  return str(getattr(method, '__module__', '')).startswith(package)


def _kitchen_tasks(compute_reward: Any) -> set[str]:
  """Returns all of FrankaKitchen's tasks; it pays only for those still open."""
  if not _is_from(compute_reward, _KITCHEN):
    return set()
  env = compute_reward.__self__
  ends_at_first = len(env.goal) == 1 and env.terminate_on_tasks_completed
  if env.remove_task_when_completed and not ends_at_first:
    errors.warn(
      'This FrankaKitchen pays for a task only once, but its compute_reward '
      'sees one step, so relabeled steps are paid for every task that is at '
      'its goal. Make it with remove_task_when_completed=False.'
    )
  return set(env.goal)
