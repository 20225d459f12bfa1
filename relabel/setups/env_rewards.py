"""Compares what an environment's steps pay with what its functions say."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.goals import env_wrappers, goal_functions, rewards
from relabel.setups import env_goals, env_instances, env_rollouts, payments
from relabel.setups.env_dependents import Pairs
from relabel.setups.env_rollouts import Lab, Rollout, joined

# Bounds on the search for a time limit.
_MOST_STEPS, _MOST_EPISODES = 1001, 16


def check_arguments(lab: Lab, runs: Sequence[Rollout]) -> None:
  """Raises if `compute_reward` reads a goal from the environment's state."""
  points = np.array([x for r in runs[:3] for x in (r.achieved[-1], r.goal[0])])
  count = len(points)
  achieved, desired = np.divmod(np.arange(count * count), count)
  batch: Any = lab.goals(points[achieved]), lab.goals(points[desired]), {}
  method: Any = env_wrappers.find_method(lab.env, 'compute_reward')

  def table() -> np.ndarray:
    function = goal_functions.GoalFunction(method, 'compute_reward', ())
    return function(batch, count * count).astype(float).reshape(count, count)

  paid = table()
  if not np.ptp(points, axis=0).any():
    return
  ignored = [
    name
    for name, same in (
      ('achieved_goal', paid[:1]),
      ('desired_goal', paid[:, :1]),
    )
    if (paid == same).all()
  ]
  for goal in points[: 2 if lab.holders and not ignored else 0]:
    assert lab.holders
    with env_goals.put(lab.env, lab.holders, goal):
      if payments.unequal(table(), paid).any():
        raise _reads_state("changes its answer with the environment's own goal")
  if ignored:
    # Where no point is near the environment's own goal, both look ignored.
    raise _reads_state(f'gives the same answer for any {ignored[-1]}')


def _reads_state(fault: str) -> errors.InputError:
  return errors.InputError(
    f"The environment's compute_reward {fault}, so it can't score a step under "
    'another goal. Make it use its arguments achieved_goal and desired_goal, '
    'not an attribute such as self.goal; or pass reward=.'
  )


def has_other_terms(
  lab: Lab, reward: rewards.Reward, runs: Sequence[Rollout], pairs: Pairs
) -> bool:
  """Says whether steps are paid more than `reward`, whatever their goal.

  Args:
    lab: The environment.
    reward: The part that a new goal changes.
    runs: All the episodes that were run.
    pairs: Episodes that differ only in their goal; there may be none.

  Raises:
    InputError: If the rest depends on the goal, or nothing shows that it
      doesn't.
  """
  if pairs:
    whole = _whole_episodes(lab, reward)
    runs = [*runs, *(run for pair in whole for run in pair)]
    pairs = [*pairs, *whole]
  scored, success = lab.score(reward, runs)
  paid = joined(runs, 'reward')
  if not payments.unequal(scored, paid).any():
    return False
  rest = paid - scored
  # The next frame may still show the old goal, so look two frames ahead.
  redrawn = np.concatenate([_redrawn(run) for run in runs])
  if (success & redrawn)[payments.unequal(scored, paid)].mean() > 0.5 and (
    rest[success & redrawn] < 0
  ).all():
    raise errors.InputError(
      'The environment draws a new goal as soon as one is reached, and pays '
      'that step less than compute_reward does, so copies would be paid for '
      'successes that it never pays for. Pay the step before drawing the goal '
      '(AntMaze does so from v4 on).'
    )
  if pairs:
    each = env_rollouts.each(runs, rest)
    for own, other in pairs:
      steps = min(len(own), len(other))
      a, b = each[id(own)][:steps], each[id(other)][:steps]
      if (differ := payments.unequal(a, b)).any():
        t = differ.argmax()
        raise _depends(
          lab.env,
          f'step {t + 1} was paid {a[t]:.4g} extra under one goal and '
          f'{b[t]:.4g} under another',
        )
    return True

  # The goal can't be set. A crash is the step that ends with no success.
  plain = success | ~joined(runs, 'terminated')
  action = np.concatenate([env_rollouts.rows(run.action) for run in runs])
  costs = [action, np.abs(action), action**2]
  costs += [np.linalg.norm(action, axis=1), action.any(1)]
  if len(kinds := np.unique(action, axis=0)) <= 32:
    costs.append((action[:, None] == kinds).all(2))
  costs = [cost[plain] for cost in costs]
  # While `reward` has one value, a scale looks like a cost for each step.
  varies = np.ptp(scored) > 0
  if not payments.unequal(scored, paid)[plain].any() or (
    payments.explains(rest[plain], costs)
    and (varies or not _reward_wrappers(lab.env))
  ):
    return True
  before = np.concatenate([run.achieved[:-1] for run in runs])
  after = np.concatenate([run.achieved[1:] for run in runs])
  moves = np.unique(np.c_[before, action, after], axis=0, return_inverse=True)
  move = moves[1].ravel()
  first = np.unique(move, return_index=True)[1][move]
  goal = joined(runs, 'goal')
  repeated = (goal != goal[first]).any(1)
  if (
    varies
    and not payments.unequal(rest, rest[first]).any()
    and repeated.mean() > 0.25
  ):
    return True
  near = env_rollouts.distances(runs)
  progress = np.linalg.norm(before - goal, axis=1) - near
  terms = [term[plain] for term in (scored, success, near, progress)]
  if varies and payments.explains(rest[plain], [*costs, *terms]):
    raise _depends(lab.env, 'it follows the distance to the goal')
  raise errors.InputError(
    "The environment's step pays more than its compute_reward, and its goal "
    "can't be set to see whether the rest depends on it. If the rest doesn't, "
    'as with an action cost, pass keep_other_rewards=True. If it does, move it '
    'into compute_reward or remove it.'
  )


def _whole_episodes(lab: Lab, reward: rewards.Reward) -> Pairs:
  """Pairs whole episodes with repeats whose last step reaches the goal."""
  pairs, left = [], _MOST_STEPS
  for seed in range(_MOST_EPISODES):
    own = lab.run(seed, left)
    if not (left := left - len(own)):
      break
    other = lab.run(seed, len(own), own.achieved[-1])
    if len(other) < len(own):  # An earlier step was near enough to end it.
      other = lab.run(seed, len(own), _just_reached(lab, reward, own))
    # A simulator may not repeat a long episode exactly.
    if np.allclose(own.achieved[: len(other) + 1], other.achieved, atol=1e-6):
      pairs.append((own, other))
      at_limit = len(other) == len(own) and not own.terminated[-1]
      if at_limit and not lab.score(reward, [own])[1][-1]:
        break
  return pairs


def _just_reached(lab: Lab, reward: rewards.Reward, run: Rollout) -> np.ndarray:
  """Returns a goal ahead of the last step that the step only just reaches."""
  last, move = run.achieved[-1], run.achieved[-1] - run.achieved[-2]
  if not (run.achieved % 1).any():  # Goals between whole numbers may not exist.
    return last
  low, high = 0.0, 64.0
  for _ in range(10):
    middle = (low + high) / 2
    goal = np.tile(last + middle * move, (len(run), 1))
    reached = lab.score(reward, [dataclasses.replace(run, goal=goal)])[1][-1]
    low, high = (middle, high) if reached else (low, middle)
  return last + max(low - 0.1, 0) * move  # Rounding decides at the very edge.


def _redrawn(run: Rollout) -> np.ndarray:
  """Says for each step whether the environment drew a new goal after it."""
  later = run.shown[np.minimum(np.arange(len(run)) + 2, len(run))]
  return ~np.isclose(later, run.goal).all(1)


def _reward_wrappers(env: Any) -> list[str]:
  return [
    type(layer).__name__
    for layer in env_instances.layers(env)[:-1]
    if hasattr(type(layer), 'reward') or 'return_rms' in vars(layer)
  ]


def _depends(env: Any, evidence: str) -> errors.InputError:
  remedy = (
    'Move that term, such as a bonus for progress or a penalty for failing, '
    'into compute_reward, or remove it.'
  )
  if names := _reward_wrappers(env):
    remedy = (
      f'Remove the wrapper {", ".join(names)} (agents have '
      'reward_scale_factor), or give it a compute_reward that pays as it does.'
    )
  elif getattr(env_instances.layers(env)[-1], 'remove_task_when_completed', 0):
    remedy = 'Make the environment with remove_task_when_completed=False.'
  return errors.InputError(
    "What the environment's step pays beyond compute_reward depends on the "
    f'goal ({evidence}), so copies would be paid for the old goal. {remedy}'
  )
