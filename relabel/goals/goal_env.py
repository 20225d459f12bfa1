"""The reward of a Gymnasium goal environment, from its own functions."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import (
  distances,
  env_probes,
  env_wrappers,
  goal_functions,
  reprs,
  rewards,
  values,
)
from relabel.goals import steps as steps_lib
from relabel.goals.env_wrappers import find_method

_MAZES = 'gymnasium_robotics.envs.maze.'
_KITCHEN = 'gymnasium_robotics.envs.franka_kitchen.'
_ASK = (
  'Give GoalEnvReward a function success(achieved_goal, desired_goal), or '
  'tolerance=, the greatest distance that is a success.'
)


class GoalEnvReward:
  """Scores steps with an environment's `compute_reward`.

  A success is decided by the first of these that exists: the argument
  `success`, `tolerance` or `threshold`; the environment's `_is_success` or
  `is_success`, which Fetch, highway-env and panda-gym have; its
  `compute_terminated`, if that is true at a goal, and then only there.
  Otherwise a success is a step that a sparse `compute_reward` pays what it pays
  for a reached goal. None of the functions needs to take batches. They run on a
  stand-in for the environment, so what they change is lost.

  Args:
    env: A Gymnasium environment, wrapped or not, or an `envs.GymnasiumEnv`.
    success: A function `(achieved_goal, desired_goal)` that says whether the
      goal is reached.
    tolerance: In place of `success`, the greatest Euclidean distance that is a
      success, as for `SparseReward`.
    threshold: In place of `success`, the least that `compute_reward` pays for a
      success.
    infos: The keys of `info` that the functions read. Each step's values come
      from `extras['infos']`.

  Attributes:
    ends_only_at_goal: Whether the environment is known to have no crashes.
    unknown_success: After the first call, why no success can be told from a
      failure; empty if it can.
  """

  def __init__(
    self,
    env: Any,
    *,
    success: Callable[[Any, Any], Any] | None = None,
    tolerance: float | Mapping[str, Any] | None = None,
    threshold: float | None = None,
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
    if success is not None and tolerance is not None:
      raise errors.InputError('Pass either success or tolerance, not both.')
    if threshold is not None:
      if success is not None or tolerance is not None:
        raise errors.InputError('Pass threshold without success or tolerance.')
      if not isinstance(threshold, numbers.Real) or math.isnan(threshold):
        raise errors.InputError(
          f'threshold must be a number; got {threshold!r}.'
        )
    if tolerance is not None:
      tolerance = rewards.check_tolerance(tolerance)
    self._tolerance, self._threshold = tolerance, threshold
    self._infos = names = goal_functions.info_names(infos)
    function = goal_functions.GoalFunction
    tasks = _kitchen_tasks(compute_reward)
    settings: Any = {'tasks_to_complete': tasks} if tasks else None
    self._reward = function(compute_reward, 'compute_reward', names, settings)
    self._success: goal_functions.GoalFunction | None = None
    self._full_reward = 0  # If it isn't 0, what a success is paid.
    self._may_crash = self._probed = False
    self._kitchen = compute_reward.__self__ if tasks else None
    self._ends: Any = find_method(env, 'compute_terminated')
    self._space = env_wrappers.find_goal_space(env, 'compute_terminated')
    self.ends_only_at_goal = bool(tasks)
    self.unknown_success = ''
    method = None
    if success is not None:
      self._success = function(success, 'success', None)
    elif tolerance is not None or threshold is not None:
      pass
    elif found := _find_success(env, compute_reward):
      method, self._success = found[0], function(found[1], 'success', None)
    elif tasks:
      self._full_reward = len(tasks)
    elif test := self._ends:
      method, settings = 'compute_terminated', None
      self._may_crash = not _is_from(test, _MAZES)
      if not self._may_crash:  # By default a maze goes on at the goal.
        settings = {'continuing_task': False, 'reward_type': 'sparse'}
        if _is_from(compute_reward, _MAZES):
          test = compute_reward  # The same test, but it takes batches.
      self._success = function(test, method, names, settings)
    env_wrappers.check(env, method)
    used = ['compute_reward', method, self._ends and 'compute_terminated']
    given: dict[str, Any] = {'success': success, 'tolerance': tolerance}
    given |= {'threshold': threshold, 'infos': names or None}
    self._arguments = [
      env_wrappers.as_code(env, [name for name in used if name]),
      *(f'{k}={reprs.code(x)}' for k, x in given.items() if x is not None),
    ]

  def __repr__(self) -> str:
    return f'relabel.GoalEnvReward({", ".join(self._arguments)})'

  @property
  def terminates(self) -> bool | None:
    """Whether a reached goal ends the episode; None if no function says."""
    if self._kitchen is not None:
      return bool(self._kitchen.terminate_on_tasks_completed)
    if _is_from(self._ends, _MAZES):
      return not self._ends.__self__.continuing_task
    if self._ends is None or self._space is None:
      return None
    return env_probes.ends_at_goal(self._ends, self._space)

  def __call__(self, steps: steps_lib.Steps) -> tuple[Any, Any]:
    achieved, desired = steps.achieved_goal, steps.desired_goal
    batch = achieved, desired, self._stored(steps) if self._infos else {}
    count = values.count(desired)
    reward = self._reward(batch, count)
    if self._full_reward:
      return reward, reward == self._full_reward
    if not self._probed and count:
      self._probe(batch)
    if self._tolerance is not None:
      _, success = distances.measure(achieved, desired, None, self._tolerance)
    elif self._threshold is not None:
      success = reward >= self._threshold
    elif self.unknown_success:
      success = np.zeros(count, bool)
    elif self._success is None:
      success = self._paid_in_full(batch, reward)
    else:
      success = self._success(batch, count)
      if self._may_crash:
        _refuse_crashes(self._success, batch, success)
    return reward, success

  def _paid_in_full(
    self, batch: goal_functions.Batch, reward: np.ndarray
  ) -> np.ndarray:
    """Says which steps would earn the same if they were at their goal."""
    achieved, _, infos = batch
    success = reward == self._reward((achieved, achieved, infos), len(reward))
    # A crash may be paid the same under every goal, and is no success.
    rows = success.nonzero()[0]
    rows = env_probes.whatever_the_goal(self._reward, batch, reward, rows)
    success[rows] = False
    return success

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
    """Checks `compute_reward`, and drops a test that no goal passes."""
    sparse = env_probes.is_sparse(self._reward, batch)
    _, goal, infos = nest.take(batch, np.arange(1))
    try:
      if self._success and self._may_crash:
        if not env_probes.marks_goals(self._success, batch):
          self._success = None
      elif self._success and not self._success.once((goal, goal, infos)):
        errors.warn(
          'The success function is false even for a step that lands on its '
          f'goal, so perhaps no step counts as a success. {_ASK}'
        )
    except errors.InputError as error:
      if not isinstance(error.__cause__, NotImplementedError):
        raise
      self._success = None  # The base class's placeholder.
    self._probed = True
    tests = self._success, self._tolerance, self._threshold
    if not sparse and all(test is None for test in tests):
      self.unknown_success = (
        "The environment's compute_reward is dense, and none of its functions "
        f'says when a goal is reached. {_ASK}'
      )
      errors.warn(f'No step counts as a success. {self.unknown_success}')


def _find_success(env: Any, compute_reward: Any) -> tuple[str, Any] | None:
  """Returns a test of two goals, and the method of the layer that has it."""
  if test := find_method(env, '_is_success'):
    return '_is_success', test
  # In panda-gym both functions belong to `env.task`.
  owner = getattr(compute_reward, '__self__', None)
  for name, where in (('is_success', env), ('compute_reward', owner)):
    if test := find_method(where, 'is_success'):
      try:
        inspect.signature(test).bind('achieved_goal', 'desired_goal')
      except (TypeError, ValueError):  # It judges the current state.
        continue
      return name, test
  return None


def _refuse_crashes(
  ends: goal_functions.GoalFunction,
  batch: goal_functions.Batch,
  ended: np.ndarray,
) -> None:
  """Raises if one of these steps would end its episode under any goal."""
  if len(env_probes.whatever_the_goal(ends, batch, ended, ended.nonzero()[0])):
    raise errors.InputError(
      "The environment's compute_terminated is true for a step however far "
      'away its goal is, as after a crash, so it does not say what a success '
      f'is. {_ASK}'
    )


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
