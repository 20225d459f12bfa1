"""The alternating loop: collect, fit a reward, rescore, update an agent."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging
from tf_agents.policies import py_tf_eager_policy, tf_policy
from tf_agents.trajectories import trajectory
from tf_agents.utils import common, nest_utils

from relabel.episodes import errors, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.goals import rewards
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import windows
from relabel.transforms import rescore, runner

__all__ = ['Round', 'collect', 'imitate']

_LONGEST_EPISODE = 10_000

# From an environment to the extras of its present frame.
_Extras = Callable[[Any], Mapping[str, nest.Nest]]


class Round(NamedTuple):
  """One round of `imitate`.

  Attributes:
    steps: The environment steps so far.
    learned_return: The mean over this round's episodes, under the new fit.
    true_return: Their mean under the environment's own rewards.
    loss: The agent's, in its last update.
    metrics: What `fit` returned.
  """

  steps: int
  learned_return: float
  true_return: float
  loss: float
  metrics: Any


def collect(
  policy: Any, envs: Any, count: int, *, extras: _Extras | None = None
) -> Episodes:
  """Runs whole episodes.

  Args:
    policy: A `TFPolicy`, or a `PyPolicy` that takes batches.
    envs: An unbatched `PyEnvironment`, or a list of them to run side by side.
    count: How many episodes.
    extras: Is called with an environment after each reset and step, and returns
      that frame's extras, as in `lambda env: {'image': env.render()}`.

  Returns:
    The episodes, with ids from 0.
  """
  errors.whole_number('count', count)
  return _collect(for_numpy(policy), _as_list(envs), count, extras)


def imitate(
  agent: Any,
  envs: Any,
  reward: rewards.Reward,
  fit: Callable[[Episodes], Any],
  *,
  rounds: int,
  episodes: int = 32,
  updates: int | None = None,
  batch_size: int = 128,
  keep: int = 500,
  extras: _Extras | None = None,
  standardize: bool = False,
  gamma: float | None = None,
  seed: int | None = None,
) -> Iterator[Round]:
  """Trains an agent on a reward that is fitted as it goes.

  The agent never sees the environment's rewards. One with a
  `train_sequence_length`, such as DQN or SAC, learns from windows of the kept
  episodes, all of which are rescored in each round. One without, such as PPO,
  learns from the round's own episodes, end to end as a batch [1, frames].

  Args:
    agent: An initialized TF-Agents agent.
    envs: As for `collect`.
    reward: The learned reward.
    fit: Is called in each round with the kept episodes, oldest first, and
      updates `reward`.
    rounds: How many rounds.
    episodes: How many to collect in each.
    updates: Calls of `agent.train` in each; by default 200 on windows, else 1.
    batch_size: The windows in an update.
    keep: How many of the latest episodes are kept.
    extras: As for `collect`.
    standardize: Whether the agent gets each round's rewards with mean 0 and
      standard deviation 1. That changes the worth of ending an episode early.
    gamma: The agent's discount factor, if its windows have over 2 frames.
    seed: Fixes the windows.

  Returns:
    An iterator that runs and logs a round for each item taken from it.
  """
  errors.instance('agent', agent, 'train')
  errors.instance('fit', fit, '__call__')
  errors.whole_number('rounds', rounds)
  errors.whole_number('keep', keep, errors.whole_number('episodes', episodes))
  transform, envs = rescore.Rescore(reward), _as_list(envs)
  update = _updater(agent, updates, batch_size, gamma, seed)
  policy = for_numpy(agent.collect_policy)

  def run() -> Iterator[Round]:
    kept: list[Episodes] = []
    steps = 0
    for index in range(rounds):
      new = _collect(policy, envs, episodes, extras)
      steps += new.num_frames - episodes
      both = [*kept, new.renumbered(index * episodes)]
      kept = [Episodes.concatenate(both)[-keep:]]
      metrics = fit(kept[0])
      needed = kept[0] if agent.train_sequence_length else kept[0][-episodes:]
      scored = runner.apply(transform, needed, seed=0)
      given = _standardized(scored) if standardize else scored
      result = Round(
        steps,
        float(scored[-episodes:].reward.sum()) / episodes,
        float(new.reward.sum()) / episodes,
        update(given.replace(extras={})),
        metrics,
      )
      logging.info(
        '%d steps: learned return %.4g, true return %.4g', *result[:3]
      )
      yield result

  return run()


def _standardized(episodes: Episodes) -> Episodes:
  is_step = episodes.step_type != frames_lib.LAST
  values = episodes.reward[is_step].astype(float)
  reward = episodes.reward.copy()
  reward[is_step] = (values - values.mean()) / (values.std() or 1)
  return episodes.replace(reward=reward)


def _updater(
  agent: Any,
  updates: int | None,
  batch_size: int,
  gamma: float | None,
  seed: int | None,
) -> Callable[[Episodes], float]:
  """Returns a function that does a round's updates, and gives the last loss."""
  length = agent.train_sequence_length
  if updates is None:
    updates = 200 if length else 1
  count = errors.whole_number('updates', updates)
  errors.whole_number('batch_size', batch_size)
  if length:
    windows.boundary_discount(length, windows.check_gamma(gamma))
  random = np.random.default_rng(runner.resolve_seed(seed))
  train = common.function(
    lambda batch: agent.train(batch).loss, reduce_retracing=True
  )

  def batches(episodes: Episodes) -> Iterator[frames_lib.Frames]:
    if not length:
      whole = nest.map(lambda column: column[None], episodes.frames)
      return itertools.repeat(whole, count)
    buffer = buffer_lib.BufferCore(
      episodes[:0].frames,
      episodes.num_frames,
      hindsight=None,
      relabel_probability=0,
      gamma=gamma,
      priority_exponent=None,
      seed=int(random.integers(2**63)),
    )
    buffer.add([episodes])
    return (buffer.sample(batch_size, length)[0] for _ in range(count))

  def update(episodes: Episodes) -> float:
    for batch in batches(episodes):
      loss = train(frames_lib.as_trajectory(batch))
    return float(loss)

  return update


def _collect(
  policy: Any, envs: list[Any], count: int, extras: _Extras | None
) -> Episodes:
  frames, more = [], []
  for done in range(0, count, len(envs)):
    for episode in _wave(policy, envs, count - done, extras or (lambda _: {})):
      frames += [frame for frame, _ in episode]
      more += [row for _, row in episode]
  return Episodes.from_trajectory(
    frames, extras=nest_utils.stack_nested_arrays(more)
  )


def _wave(
  policy: Any, envs: list[Any], limit: int, extras: _Extras
) -> list[list[tuple[Any, Any]]]:
  """Runs one episode in each of up to `limit` environments.

  Returns:
    For each episode, its frames as pairs of a `Trajectory` and extras.
  """
  now = [_copy(env.reset()) for env in envs]
  state = policy.get_initial_state(len(envs))
  running = list(range(min(len(envs), limit)))
  result: list[list[tuple[Any, Any]]] = [[] for _ in running]
  for _ in range(_LONGEST_EPISODE):
    chosen = policy.action(nest_utils.stack_nested_arrays(now), state)
    state = chosen.state
    choices = list(nest.rows(nest.to_numpy(chosen._replace(state=()))))
    for row in list(running):
      env, choice = envs[row], choices[row]
      seen = _copy(dict(extras(env)))
      after = _copy(env.step(_copy(choice.action)))
      frame = trajectory.from_transition(now[row], choice, after)
      result[row].append((frame, seen))
      now[row] = after
      if after.is_last():
        boundary = frame.replace(
          step_type=after.step_type,
          observation=after.observation,
          next_step_type=np.full_like(after.step_type, frames_lib.FIRST),
          reward=nest.map(np.zeros_like, after.reward),
          discount=np.ones_like(after.discount),
        )
        result[row].append((boundary, _copy(dict(extras(env)))))
        running.remove(row)
    if not running:
      return result
  raise errors.InputError(
    f'An episode did not end in {_LONGEST_EPISODE:,} steps. Give the '
    'environment a time limit.'
  )


def _copy(arrays: nest.Nest) -> nest.Nest:
  """Environments and renderers may reuse their arrays."""
  return nest.map(np.array, arrays)


def for_numpy(policy: Any) -> Any:
  """Returns a policy that takes and gives batches of arrays."""
  errors.instance('policy', policy, 'action', 'get_initial_state')
  if not isinstance(policy, tf_policy.TFPolicy):
    return policy
  return py_tf_eager_policy.PyTFEagerPolicy(
    policy, use_tf_function=True, batch_time_steps=False
  )


def _as_list(envs: Any) -> list[Any]:
  result = list(envs) if isinstance(envs, Sequence) else [envs]
  for env in result:
    errors.instance('environment', env, 'reset', 'step')
  if (
    not result
    or any(getattr(env, 'batched', False) for env in result)
    or len(set(map(id, result))) < len(result)
  ):
    raise errors.InputError(
      'envs must be an unbatched PyEnvironment, or a list of distinct ones. '
      'For a BatchedPyEnvironment, pass its `envs`.'
    )
  return result
