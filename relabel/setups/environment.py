"""Works out a task's set-up by experiments on a spare Gymnasium environment.

The main experiment repeats an episode with the same seed and actions under
another goal. Whatever then differs depends on the goal. Where the goal can't be
set, episodes under the environment's own goals are the evidence.
"""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.goals import env_wrappers, goal_env, layouts, rewards
from relabel.setups import (
  dependents,
  env_dependents,
  env_instances,
  env_layouts,
  env_rewards,
  env_rollouts,
  payments,
  setup,
)
from relabel.setups.env_rollouts import Lab, Rollout, joined

_EPISODES, _STEPS = 8, 30
_MOST_EPISODES, _SUCCESSES = 200, 12


def find(
  env: Any,
  *,
  layout: layouts.Layout | None = None,
  reward: rewards.Reward | None = None,
  keep_other_rewards: bool | None = None,
  terminate: bool | None = None,
) -> setup.Setup:
  """Returns the set-up of a goal environment.

  An argument that is given is kept, and what it replaces is neither worked out
  nor refused.

  Args:
    env: A Gymnasium environment, its id, a vector environment or an
      `envs.GymnasiumEnv`. It is never stepped, reset or changed.
    layout: Where the observation keeps its goals.
    reward: Scores a step under a goal.
    keep_other_rewards: Whether copies keep the rest of the step's reward.
    terminate: Whether a success ends the episode.

  Raises:
    InputError: If copies would differ from what the environment does.
  """
  layouts.check(layout)
  with env_instances.spare(env) as (spare, live):
    if reward is None and not env_wrappers.find_method(spare, 'compute_reward'):
      raise errors.InputError(
        'The environment has no compute_reward, so nothing says what a step is '
        'paid under another goal. Pass reward=, such as SparseReward(0.05).'
      )
    with warnings.catch_warnings():  # An experiment decides what they suspect.
      warnings.simplefilter('ignore')
      lab = Lab(spare, env_layouts.find(spare) if layout is None else layout)
      own, pairs, more = _experiments(lab)
      runs = [*own, *(other for _, other in pairs), *more]
      judge, interval = reward, None
      fitted: dict[str, Any] = {}
      if judge is None:
        env_rewards.check_arguments(lab, own)
        fitted, interval = _success(lab, runs, pairs)
        judge = goal_env.GoalEnvReward(spare, **fitted)
      if layout is None:
        layout = _following(lab, own, pairs)
      if keep_other_rewards is None and not rewards.is_learned(judge):
        # The audit reports a chosen reward that differs from the step's.
        ignored = [] if reward is None else [errors.InputError]
        with contextlib.suppress(*ignored):
          keep_other_rewards = env_rewards.has_other_terms(
            lab, judge, runs, pairs
          )
      if terminate is None and not rewards.is_learned(judge):
        terminate = _terminates(lab, judge, runs, pairs, reward is not None)
    if reward is None:
      reward = goal_env.GoalEnvReward(live, **fitted)
  return setup.Setup(
    layout, reward, terminate, bool(keep_other_rewards), interval
  )


def _experiments(
  lab: Lab,
) -> tuple[list[Rollout], env_dependents.Pairs, list[Rollout]]:
  """Returns plain episodes, pairs that differ in the goal, and other runs."""
  # Odd seeds hold their actions, and so may get as far as a wall.
  own = [lab.run(x, _STEPS if x % 2 else 10) for x in range(_EPISODES)]
  if not lab.holders:
    # Chance has to bring the agent to its goal, unless a success can be faked.
    wanted = 0 if _success_method(lab) else _SUCCESSES
    while wanted > 0 and len(own) < _MOST_EPISODES:
      own.append(run := lab.run(len(own), _STEPS))
      told = not np.isnan(run.flag).all()
      wanted -= bool((run.flag == 1).any() if told else np.ptp(run.reward))
    return own, [], []
  pairs = []
  for seed, run in enumerate(own[:3]):
    here, far = run.achieved[min(len(run), 4 + seed)], run.goal[0]
    goals = [here, own[seed + 1].goal[0], own[seed + 4].achieved[-1]]
    if (np.append(here, far) % 1).any():  # A near miss.
      goals.append(here + (far - here) * 0.5 ** (seed + 1))
    if len(lab.sizes) > 1:  # One part of the goal is reached.
      goals.append(np.append(here[: lab.sizes[0]], far[lab.sizes[0] :]))
    pairs += [(run, lab.run(seed, 10, goal)) for goal in goals]
  if all(_alike(own[seed], lab.run(seed, 10)) for seed in range(3)):
    return own, pairs, []
  # A seed doesn't fix the episode, so no two runs can be compared.
  more = [lab.run(seed, _STEPS, 'here') for seed in range(_EPISODES)]
  return own, [], [other for _, other in pairs] + more


def _alike(a: Rollout, b: Rollout) -> bool:
  x, y = (env_rollouts.rows(run.observation)[: len(b) + 1] for run in (a, b))
  return (
    x.shape == y.shape
    and np.allclose(x, y, rtol=1e-6, atol=1e-7, equal_nan=True)
    and not payments.unequal(a.reward[: len(b)], b.reward).any()
  )


def _following(
  lab: Lab, own: Sequence[Rollout], pairs: env_dependents.Pairs
) -> layouts.Layout:
  """Returns the layout that also rewrites what depends on the goal."""
  found = env_dependents.find(lab, pairs, own) if pairs else []
  # An entry that `reset` works out once doesn't move with a goal set later.
  known = {(x.key, x.column) for x in found}
  found += [
    x
    for x in dependents.find(env_rollouts.episodes(own), lab.layout)
    if x.certain and (x.key, x.column) not in known
  ]
  return dependents.following(lab.layout, found)


def _success(
  lab: Lab, runs: list[Rollout], pairs: env_dependents.Pairs
) -> tuple[dict[str, Any], tuple[float, float] | None]:
  """Fits a tolerance or a threshold, if the environment's reward needs one.

  Args:
    lab: The environment.
    runs: Its episodes. Those that are run for the fit are added.
    pairs: Those of them that differ only in their goal.

  Returns:
    The arguments for `GoalEnvReward`, and the range of tolerances that fit.
  """
  reward = goal_env.GoalEnvReward(lab.env)
  flag = joined(runs, 'flag')
  told = ~np.isnan(flag)
  # `info` may hold the flag only when it is up.
  field = 'flag' if told.any() else 'terminated'
  try:
    success, problem = lab.score(reward, runs)[1], reward.unknown_success
  except errors.InputError as error:
    if not told.any():
      raise
    problem = str(error)
  if not problem:
    # A flag may stay up once the goal has been reached.
    episodes = env_rollouts.each(runs, success).values()
    stays = [np.logical_or.accumulate(x) for x in episodes]
    if any((x == flag)[told].all() for x in (success, np.concatenate(stays))):
      return {}, None
  elif not told.any() and _no_goal_ends(lab, runs, pairs):
    return {}, None  # The task has no successes.
  if lab.holders:
    runs += [other for _, other in _bisect(lab, runs, field, 16)]
  reached = joined(runs, field) == 1
  if fit := payments.tolerance(env_rollouts.distances(runs), reached):
    return {'tolerance': fit[0]}, fit[1:]
  paid = lab.score(goal_env.GoalEnvReward(lab.env, threshold=0), runs)[0]
  top = np.ceil(paid.max())
  if fit := payments.tolerance(top - paid, reached):
    return {'threshold': float(f'{top - fit[0]:.15g}')}, None
  raise errors.InputError(
    "Nothing shows what a success is: the environment's functions "
    + ("don't say" if problem else 'disagree with its info')
    + ', and neither the distance to the goal nor the reward parts the steps '
    + 'that '
    + ('info calls a success' if told.any() else 'end an episode')
    + ' from the rest. Pass reward=GoalEnvReward(env, success=...), with a '
    'function of achieved_goal and desired_goal.'
  )


def _end_apart(a: Rollout, b: Rollout) -> bool:
  t = min(len(a), len(b)) - 1
  return bool(a.terminated[t] != b.terminated[t])


def _no_goal_ends(
  lab: Lab, runs: Sequence[Rollout], pairs: env_dependents.Pairs
) -> bool:
  """Says whether goals were reached, and no ending depended on the goal."""
  if pairs:
    return not any(_end_apart(*pair) for pair in pairs)
  return bool(lab.holders) and not joined(runs, 'terminated').any()


def _bisect(
  lab: Lab, runs: Sequence[Rollout], field: str, halvings: int
) -> env_dependents.Pairs:
  """Repeats first steps under goals that close in on the edge of success."""
  rng, tried = np.random.default_rng(0), []
  whole = not (joined(runs, 'achieved') % 1).any()
  for seed in range(3):
    here = runs[seed].achieved[1]
    low, high = 0.0, float(env_rollouts.distances(runs).max())
    way = rng.normal(size=len(here))
    way /= np.linalg.norm(way)
    for _ in range(halvings):
      middle = (low + high) / 2
      goal = here + middle * way
      step = lab.run(seed, 1, goal.round() if whole else goal)
      tried.append((runs[seed], step))
      reached = getattr(step, field)[0] == 1
      low, high = (middle, high) if reached else (low, middle)
  return tried


def _success_method(lab: Lab) -> Any:
  """Returns the environment's `_is_success`, if it is a method of a layer."""
  method = env_wrappers.find_method(lab.env, '_is_success')
  return method if hasattr(method, '__self__') else None


def _terminates(
  lab: Lab,
  reward: rewards.Reward,
  runs: Sequence[Rollout],
  pairs: env_dependents.Pairs,
  given: bool,
) -> bool | None:
  """Says whether a success ends the episode; None if nothing shows it.

  Args:
    lab: The environment.
    reward: Says which steps succeed.
    runs: All the episodes that were run.
    pairs: Those of them that differ only in their goal.
    given: Whether the caller chose `reward`.

  Raises:
    InputError: If the successes don't explain the endings.
  """
  if given and any(_end_apart(*pair) for pair in pairs):
    edge = _bisect(lab, runs, 'terminated', 10)
    runs, pairs = [*runs, *(other for _, other in edge)], [*pairs, *edge]
  success = lab.score(reward, runs)[1]
  won = env_rollouts.each(runs, success)
  ended = joined(runs, 'terminated')
  time = np.concatenate([np.arange(len(run)) for run in runs])
  for a, b in pairs:
    t = min(len(a), len(b)) - 1
    # A task of several parts may end once each has been done at some time.
    failed = not won[id(a if a.terminated[t] else b)][t]
    if _end_apart(a, b) and failed and len(lab.sizes) == 1:
      raise _odd_endings(
        'a step that is no success ends it under one goal', given
      )
  if given and (ended & ~success & (joined(runs, 'flag') == 1)).any():
    raise _odd_endings('it ends at successes that the reward misses', given)
  if getattr(reward, 'unknown_success', '') and _no_goal_ends(lab, runs, pairs):
    return False
  if success.any() and ended[success].all():
    return True
  if success.any():
    # A crash or a time limit may end a step that also succeeds.
    crashes = np.isin(time, time[ended & ~success])
    if not (success & ended & ~crashes).any():
      return False
    if any(_end_apart(*pair) for pair in pairs) or (given and not pairs):
      raise _odd_endings('some successes end it and others do not', given)
    return False if pairs else None
  if method := _success_method(lab):
    with env_rollouts.replaced(
      method.__self__, _is_success=lambda *_, **__: np.True_
    ):
      faked = lab.run(0, 1)
    if not runs[0].terminated[0] and (
      faked.terminated[0] or faked.flag[0] == 1
    ):
      return bool(faked.terminated[0])
  return getattr(reward, 'terminates', None)


def _odd_endings(evidence: str, given: bool) -> errors.InputError:
  if given:
    return errors.InputError(
      "The reward's successes don't match where the environment ends an "
      f'episode: {evidence}. Copies would end at other steps than the '
      'environment. Pass reward=GoalEnvReward(env, success=...) with the '
      "environment's own test, or pass terminate= to accept that."
    )
  return errors.InputError(
    'When an episode ends depends on the goal, but not on success alone: '
    f'{evidence}. Copies would end at other steps than the environment. Make '
    'it end at every success or at none, or pass terminate= to accept that.'
  )
