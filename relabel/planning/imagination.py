"""Short rollouts of a model from stored states, as `Episodes`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tf_agents.trajectories import time_step as time_step_lib

from relabel.episodes import assembly, errors, hashing, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.episodes.frames import FIRST, MID
from relabel.goals import layouts, rewards, values
from relabel.goals import source as source_lib
from relabel.learned import imitation_loop
from relabel.planning import dynamics, policies, rollouts, vectors
from relabel.planning import simulator as simulator_lib
from relabel.planning import windows as windows_lib
from relabel.transforms import copies, rules, runner

__all__ = ['imagine']

# So many episodes are imagined side by side.
_BATCH = 1024
# From observations [N, ...] to actions and policy infos.
_Act = Callable[[nest.Nest], tuple[nest.Nest, nest.Nest]]


def imagine(
  model: Any,
  episodes: Episodes,
  count: int,
  *,
  horizon: int = 5,
  policy: Any = None,
  reward: rewards.Reward | None = None,
  layout: layouts.Layout | None = None,
  terminate: bool = False,
  noise: bool = False,
  seed: int | None = None,
) -> Episodes:
  """Rolls a model forward from uniformly drawn stored steps.

  Args:
    model: A fitted `Dynamics`; or a function from tensors of observations and
      actions to next observations.
    episodes: Give the first observations, with their history and task.
    count: How many episodes to imagine.
    horizon: The steps of each.
    policy: A `TFPolicy`, or a `PyPolicy` that takes batches. By default actions
      are drawn from the stored ones.
    reward: Scores the steps under their own goals. Without it, rewards are 0
      and the episodes are marked as unscored.
    layout: For the reward. By default the model's.
    terminate: Whether a success ends an episode, as a termination.
    noise: Whether changes are drawn from the model's Gaussian, not its mean.
    seed: Fixes the starts, the drawn actions and the noise.

  Returns:
    Episodes with the fact `imagined`, truncated unless a success ended them.
  """
  errors.whole_number('count', count)
  errors.whole_number('horizon', horizon)
  layouts.check(layout)
  if reward is not None:
    errors.instance('reward', reward, '__call__')
  elif terminate:
    raise errors.InputError('terminate needs a reward, to tell a success.')
  seed = runner.resolve_seed(seed)
  random = np.random.default_rng(seed)
  stored = windows_lib.of_real(episodes)
  starts = stored[random.integers(len(stored), size=count)]
  simulator, layout = dynamics.resolve(
    model, layout, episodes.observation, episodes.action
  )
  actor = None if policy is None else imitation_loop.for_numpy(policy)
  parts = []
  for rows in simulator_lib.pieces(count, _BATCH):
    some = starts[rows]
    act = (
      _random(stored, random)
      if policy is None
      else _acting(policy, actor, some)
    )
    steps = _steps(simulator, layout, some, act, random if noise else None)
    parts.append(_assemble(some, [next(steps) for _ in range(horizon)]))
  result = Episodes.concatenate(parts)
  ids = hashing.mix(seed, result.facts['id'], np.arange(count))
  facts = {**result.facts, 'id': ids, 'source_id': ids}
  if simulator.grid:
    facts['task'] = starts.task
  result = result.replace(facts=facts)
  if reward is None:
    return result.replace(
      facts={**result.facts, UNSCORED: np.full(count, True)}
    )
  return _scored(result, rules.Rules(reward, terminate), layout)


def _random(stored: windows_lib.Windows, random: np.random.Generator) -> _Act:
  frames = stored._table.frames

  def act(observation: nest.Nest) -> tuple[nest.Nest, nest.Nest]:
    count = len(nest.flatten(observation)[0])
    rows = stored._frame[random.integers(len(stored), size=count)]
    action, info = nest.take((frames.action, frames.policy_info), rows)
    return action, nest.map(np.zeros_like, info)

  return act


def _acting(policy: Any, actor: Any, starts: windows_lib.Windows) -> _Act:
  """A planner goes on from each start; any other policy begins an episode."""
  count = len(starts)
  kind, state = np.full(count, FIRST, np.int32), actor.get_initial_state(count)
  if isinstance(policy, policies.PlanningPolicy):
    kind[starts.time > 0], state = MID, policies.state_at(policy, starts)

  def act(observation: nest.Nest) -> tuple[nest.Nest, nest.Nest]:
    nonlocal kind, state
    zeros = np.zeros(count, np.float32)
    now = time_step_lib.TimeStep(
      kind, zeros, zeros + 1, nest.map(np.copy, observation)
    )
    action, state, info = actor.action(now, state)
    kind = np.full_like(kind, MID)
    return nest.map(np.array, nest.to_numpy((action, info)))

  return act


def _steps(
  simulator: simulator_lib.Simulator,
  layout: layouts.Layout | None,
  starts: windows_lib.Windows,
  act: _Act,
  noise: np.random.Generator | None,
) -> Iterator[tuple[nest.Nest, nest.Nest, nest.Nest]]:
  """Yields actions, policy infos and next observations [N, ...], for ever."""
  count = len(starts)
  observation, context = simulator.start(starts)
  flat = vectors.flatten(observation)
  while True:
    action, info = act(observation)
    frames_lib.check_columns({'action': action}, (count,), 'episode')
    simulator.check(action=action)
    move = simulator_lib.finite("The policy's action", vectors.flatten(action))
    mean, deviation = simulator.roll(context, move[:, None])
    change = mean[:, 0]
    if noise:
      change += deviation[:, 0] * noise.normal(size=change.shape)
    flat = simulator_lib.finite("The model's prediction", flat + change)
    context = nest.to_numpy(
      rollouts.advance(context, move.astype(np.float32), change)
    )
    observation = vectors.unflatten(flat, observation)
    if layout is not None:  # It may compute entries from the goal.
      goal = nest.map(np.copy, values.convert(layout.desired(observation)))
      observation = layouts.set_goal(layout, observation, goal)
    yield action, info, observation


def _assemble(starts: windows_lib.Windows, taken: list[Any]) -> Episodes:
  """Returns truncated episodes with no rewards, and their sources' ids."""
  table, count, horizon = starts._table, len(starts), len(taken)
  source = table.episodes

  def column(rows: list[nest.Nest]) -> nest.Nest:
    """Turns nests [N, ...] into one, episode after episode."""
    order = np.arange(len(rows) * count).reshape(len(rows), count).T.ravel()
    return nest.take(nest.concatenate(rows), order)

  actions, infos, observations = map(list, zip(*taken, strict=True))
  discount = source.discount[starts._frame]
  discount = np.where(
    discount == 0, rules.truncated_discount(table, starts._frame), discount
  )
  facts = nest.take(source.facts, starts.episode)
  facts.pop(UNSCORED, None)
  facts.update(
    filler=np.zeros(count, bool),
    headless=facts['headless'] | (starts.time > 0),
    imagined=np.ones(count, bool),
  )
  return assembly.from_steps(
    np.full(count, horizon),
    observation=column([starts.observation, *observations]),
    action=column(actions),
    policy_info=column(infos),
    reward=np.zeros(count * horizon),
    discount=discount.repeat(horizon),
    facts=facts,
    like=source.frames,
  )


def _scored(
  episodes: Episodes, by: rules.Rules, layout: layouts.Layout | None
) -> Episodes:
  """Scores all steps under their own goals, and cuts as `by` says."""
  source = source_lib.EpisodeSource(episodes, layout)
  steps = source.num_steps.copy()
  reward, discount, _ = copies.relabel(by, source, episodes.starts, steps, None)
  result = assembly.truncate(episodes, steps)
  result.reward[ranges.spans(result.starts, steps)] = reward
  result.discount[result.boundaries - 1] = discount
  return result
