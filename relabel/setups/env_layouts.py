"""Finds where an environment's wrappers put its goals."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, values
from relabel.setups import env_instances, env_rollouts

_NAMES = (('achieved_goal', 'desired_goal'), ('achieved', 'desired'))
_MARKED_STEPS = 12
_Path = tuple[str, ...]


def find(env: Any) -> layouts.Layout:
  """Sends made-up goals through the wrappers, and sees where they come out.

  Real goals would not do: an object that lies still is at the same place in
  every frame of a stack.

  Args:
    env: A spare instance.
  """
  chain = env_instances.layers(env)
  source, paths = _source(chain)
  spaces = [copy.deepcopy(_at(source.observation_space, x)) for x in paths]
  for seed, space in enumerate(spaces):
    space.seed(seed)
  marks: list[Any] = []

  def marked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    observation = copy.deepcopy(result[0])
    marks[:] = [space.sample() for space in spaces]
    for path, mark in zip(paths, marks, strict=True):
      _at(observation, path[:-1])[path[-1]] = mark
    return observation, *result[1:]

  step, reset = source.step, source.reset
  actions = env_rollouts.actions(env.action_space, 0, _MARKED_STEPS)
  seen = []
  with env_rollouts.replaced(
    source,
    step=lambda action: marked(step(action)),
    reset=lambda **options: marked(reset(**options)),
  ):
    ended = True
    for seed, action in enumerate(actions):
      if ended:
        env.reset(seed=seed)
      observation, _, terminated, truncated, _ = env.step(action)
      seen.append(copy.deepcopy((observation, *marks)))
      ended = terminated or truncated
  observation, achieved, desired = env_rollouts.stack(seen)
  if values.shapes(achieved) != values.shapes(desired):
    raise errors.InputError(
      f'The achieved goal has shape {values.shapes(achieved)} and the desired '
      f'goal {values.shapes(desired)}, so one cannot stand for the other. Give '
      'both the same space.'
    )
  if layout := _matching(observation, achieved, desired, paths):
    return layout
  if min(x.ndim for x in nest.flatten(observation)) > 1:
    newest = nest.map(lambda x: x[:, -1], observation)
    if layout := _matching(newest, achieved, desired, paths):
      return layouts.StackedLayout(layout)
  around = itertools.takewhile(lambda layer: layer is not source, chain)
  names = [type(x).__name__ for x in around if _changes_observations(x)]
  raise errors.InputError(
    f'The goals do not come out of the wrappers ({", ".join(names)}) as '
    'compute_reward takes them: they are rescaled or dropped, or a goal that '
    'is no plain vector is flattened. Remove the wrapper that does so '
    '(envs.GoalInputs joins and scales fields inside the networks), or pass '
    'both layout= and reward=.'
  )


def _changes_observations(wrapper: Any) -> bool:
  return hasattr(type(wrapper), 'observation') or (
    vars(wrapper).get('_observation_space') is not None
  )


def _source(chain: list[Any]) -> tuple[Any, tuple[_Path, _Path]]:
  """Returns the layer whose goals `compute_reward` takes, and their paths."""
  scoring = (
    i
    for i, layer in enumerate(chain)
    if hasattr(type(layer), 'compute_reward') or 'compute_reward' in vars(layer)
  )
  first = next(scoring, len(chain) - 1)
  for layer in chain[first::-1] + chain[first + 1 :]:
    found = set(_paths(getattr(layer, 'observation_space', None)))
    for path, (achieved, desired) in itertools.product(sorted(found), _NAMES):
      if path[-1] == achieved and (other := (*path[:-1], desired)) in found:
        return layer, (path, other)
  raise errors.InputError(
    "The environment's observation has no fields achieved_goal and "
    'desired_goal, so nothing says where its goals are. Pass layout=, such as '
    'ConcatLayout(goal_size) or DictLayout(achieved_key, desired_key).'
  )


def _paths(value: Any) -> Iterator[_Path]:
  """Yields the path of everything in nested dictionaries."""
  if isinstance(value, Mapping):
    for key, part in value.items():
      yield (key,)
      yield from ((key, *rest) for rest in _paths(part))


def _at(value: Any, path: _Path) -> Any:
  return _at(value[path[0]], path[1:]) if path else value


def _matching(
  observation: nest.Nest, achieved: Any, desired: Any, paths: tuple[_Path, ...]
) -> layouts.Layout | None:
  """Returns the layout that reads these goals from the observations."""
  if isinstance(observation, Mapping):
    known = sorted(_paths(observation), key=lambda path: path not in paths)
    keys = [
      next(('/'.join(x) for x in known if _same(_at(observation, x), goal)), '')
      for goal in (achieved, desired)
    ]
    return layouts.DictLayout(*keys) if all(keys) else None
  if not all(getattr(x, 'ndim', 0) > 1 for x in (observation, desired)):
    return None
  size, width = desired.shape[-1], observation.shape[-1]
  starts = [
    [i for i in range(width) if _same(observation[..., i : i + size], goal)]
    for goal in (achieved, desired)
  ]
  if not all(starts):
    return None
  start = None if starts[1][-1] == width - size else starts[1][-1]
  return layouts.ConcatLayout(size, starts[0][0], desired_start=start)


def _same(found: Any, goal: Any) -> bool:
  return values.shapes(found) == values.shapes(goal) and np.allclose(
    env_rollouts.rows(found), env_rollouts.rows(goal), rtol=1e-5, atol=1e-7
  )
