"""Chooses settings from what random actions do in a goal environment."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors
from relabel.goals import layouts
from relabel.setups import env_instances, env_rollouts
from relabel.training import settings as settings_lib

_EPISODES, _STEPS = 16, 25
# An episode that outlasts this many steps is taken to have no time limit.
_LONGEST = 2_000
# The search for a time limit ends after this many episodes or truncations.
_TRIES, _TRUNCATIONS = 128, 4
# A step moves the achieved goal by at least this share of the way to the goal.
_LEAST_MOVE = 1e-3
# Fetch's and Panda's objects move in under 20% of steps, and their grippers and
# the ball of a maze in over 90%.
_RARELY = 0.3
# `Behaviour.offset` is over 2 where a puck is slid, and under 1 where a block
# is pushed or lifted.
_FAR = 1.5
_SHORT = 100


class Behaviour(NamedTuple):
  """What random actions show of an environment.

  Attributes:
    discrete: Whether its actions are whole numbers.
    length: The steps of an episode that runs out of time, or of the longest
      episode if all of them terminate.
    moving: The share of steps that move the achieved goal.
    offset: The distance between the mean desired goal and the mean achieved
      goal at the start, in units of their spread.
  """

  discrete: bool
  length: int
  moving: float
  offset: float


def observe(env: Any, layout: layouts.Layout | None) -> Behaviour:
  """Steps a Gymnasium environment, with the same seeds at every call.

  Args:
    env: An instance that is used for nothing else.
    layout: Where its goals are. With None, every step counts as a move.
  """
  discrete = np.issubdtype(env.action_space.dtype or float, np.integer)
  if layout is None:
    return Behaviour(discrete, _length(env), 1.0, 0.0)
  runs = [
    env_rollouts.stack(
      _episode(env, seed, env_rollouts.actions(env.action_space, seed, _STEPS))
    )
    for seed in range(_EPISODES)
  ]
  paths = [env_rollouts.rows(layout.achieved(run)) for run in runs]
  goals = np.array([env_rollouts.rows(layout.desired(run))[0] for run in runs])
  starts = np.array([path[0] for path in paths])
  way = np.linalg.norm(goals - starts, axis=1).mean()
  moves = np.concatenate([np.diff(path, axis=0) for path in paths])
  moving = np.mean(np.linalg.norm(moves, axis=1) > _LEAST_MOVE * way)
  spread = np.sqrt(goals.var(0).sum() + starts.var(0).sum())
  gap = np.linalg.norm(goals.mean(0) - starts.mean(0))
  offset = gap / spread if spread else 0.0
  return Behaviour(discrete, _length(env), float(moving), float(offset))


def choose(seen: Behaviour) -> tuple[settings_lib.Settings, str]:
  """Returns the settings, and a sentence that says why they were chosen."""
  moves = f'random actions move the achieved goal in {seen.moving:.0%} of steps'
  lasts = f'episodes last up to {seen.length:,} steps'
  replace = dataclasses.replace
  if seen.discrete:
    settings = replace(
      settings_lib.GYMNASIUM,
      steps=200_000,
      num_envs=8,
      collect_steps=200,
      hidden=(128, 128),
      eval_every=2_000,
    )
    choice = 'discrete actions'
    reason = f'the actions are whole numbers, and {lasts}'
  elif seen.moving < _RARELY and seen.offset > _FAR:
    settings, choice = settings_lib.FETCH_SLIDE, 'an object with far goals'
    reason = f'{moves}, and the goals lie far from where it starts'
  elif seen.moving < _RARELY:
    settings, choice = settings_lib.RARE_MOVEMENT, 'an object'
    reason = f'{moves}, so something must be reached before it moves'
  elif seen.length > _SHORT:
    settings = replace(
      settings_lib.RARE_MOVEMENT, movement=False, eval_episodes=30
    )
    choice, reason = 'long episodes', f'{moves}, and {lasts}'
  else:
    settings = replace(settings_lib.GYMNASIUM, steps=50_000)
    choice, reason = 'direct control', f'{moves}, and {lasts}'
  if seen.length > _SHORT:
    settings = replace(
      settings,
      gamma=0.98 if seen.length <= 500 else 0.99,
      steps=max(settings.steps, 1_000 * seen.length),
      # Evaluating then takes no more steps than training does.
      eval_every=max(settings.eval_every, settings.eval_episodes * seen.length),
    )
  return settings, f'Chose the recipe for {choice}: {reason}.'


def _episode(env: Any, seed: int, actions: Iterable[Any]) -> list[Any]:
  """Returns the observations, until the episode or the actions end."""
  frames = [copy.deepcopy(env.reset(seed=seed)[0])]
  for action in actions:
    frame, _, terminated, truncated, _ = env.step(copy.deepcopy(action))
    frames.append(copy.deepcopy(frame))
    if terminated or truncated:
      break
  return frames


def _length(env: Any) -> int:
  """Returns the time limit, which the environment may keep by itself.

  Only a truncation shows a limit. If episodes terminate, more are tried, in
  search of one that never ends.
  """
  layers = env_instances.layers(env)
  limit = min(filter(None, map(_limit, layers)), default=0)
  most = min(limit or _LONGEST, _LONGEST)
  lengths, truncations = [], 0
  for seed in range(_TRIES):
    env.reset(seed=seed)
    pair = _idle_actions(env.action_space, seed)
    steps, terminated, truncated = 0, False, False
    while steps < most and not (terminated or truncated):
      action = copy.deepcopy(pair[steps % 2])
      _, _, terminated, truncated, _ = env.step(action)
      steps += 1
    if limit and steps == most:
      return limit
    if not (terminated or truncated):
      raise errors.InputError(
        f'An episode did not end in {_LONGEST:,} steps, so the environment '
        'seems to have no time limit. Give it one, such as '
        f'{errors.option("max_episode_steps=50")}.'
      )
    lengths.append(steps)
    truncations += bool(truncated)
    if (
      truncations == _TRUNCATIONS
      or (truncated and steps > _SHORT)
      or sum(lengths) > 2 * _LONGEST
    ):
      break
  return limit if limit and not truncations else max(lengths)


def _idle_actions(space: Any, seed: int) -> list[Any]:
  """Returns two actions that may keep an episode going, if taken in turn."""
  first, second = env_rollouts.actions(space, 2 * seed, 2)
  if not hasattr(space, 'low'):
    return [first, second]  # One may undo the other.
  # Even seeds stand still, and odd seeds go back and forth.
  move = first * (seed % 2)
  return [np.clip(x, space.low, space.high) for x in (move, -move)]


def _limit(layer: Any) -> int | None:
  return vars(layer).get('_max_episode_steps')
