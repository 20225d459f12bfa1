"""The peer libraries, each with future goals for 80% of its samples."""

from typing import Any

import numpy as np

from benchmarks.peers import check, contender, workloads

_NEW_GOALS = 4  # For each stored one.


def _columns(data: workloads.Data, episodes: slice) -> tuple[Any, ...]:
  """Returns observations, actions, next observations and ends, all [N, ...]."""

  def flat(column: np.ndarray) -> np.ndarray:
    return column.reshape(-1, *column.shape[2:])

  before, after = (
    {key: flat(column) for key, column in data.at(episodes, times).items()}
    for times in (slice(-1), slice(1, None))
  )
  action = flat(data.action[episodes, :-1])
  return before, action, after, action[:, 1] == data.steps - 1


class StableBaselines(contender.Contender):
  """`HerReplayBuffer`, which asks a vectorized environment for rewards."""

  def __init__(self, data: workloads.Data) -> None:
    import gymnasium
    import stable_baselines3
    from stable_baselines3.common import vec_env

    super().__init__(data)

    def box(like: Any) -> Any:
      low, high = (0, 255) if like.dtype == np.uint8 else (-np.inf, np.inf)
      return gymnasium.spaces.Box(low, high, like.shape, like.dtype)

    class Env(gymnasium.Env):
      observation_space = gymnasium.spaces.Dict(
        {key: box(value) for key, value in data.at(0, 0).items()}
      )
      action_space = box(data.action[0, 0])

      def compute_reward(self, achieved: Any, desired: Any, _: Any) -> Any:
        return workloads.reward(achieved, desired)

    self._buffer = stable_baselines3.HerReplayBuffer(
      data.episodes * data.steps,
      Env.observation_space,
      Env.action_space,
      vec_env.DummyVecEnv([Env]),
      device='cpu',
      n_sampled_goal=_NEW_GOALS,
      goal_selection_strategy='future',
    )
    for episode in range(data.episodes):  # It has no bulk add.
      for step in self.steps(episode):
        self.add(step)

  def steps(self, episode: int) -> list[Any]:
    data, reward = self.data, np.array([-1], np.float32)
    frames = [data.at(episode, t, None) for t in range(data.steps + 1)]
    steps = []
    for t in range(data.steps):
      last = t == data.steps - 1
      ending = np.array([last]), [{'TimeLimit.truncated': last}]
      action = data.action[episode, t, None]
      steps.append((frames[t], frames[t + 1], action, reward, *ending))
    return steps

  def add(self, step: Any) -> None:
    self._buffer.add(*step)

  def sample(self, size: int) -> Any:
    return self._buffer.sample(size)

  def transitions(self, batch: Any) -> check.Transitions:
    return check.Transitions(
      batch.actions.numpy(),
      {key: value.numpy() for key, value in batch.observations.items()},
      {key: value.numpy() for key, value in batch.next_observations.items()},
      batch.rewards.numpy()[:, 0],
    )


class Cpprb(contender.Contender):
  """`HindsightReplayBuffer`, which stores each step under five goals.

  Its state is the observation and the achieved goal side by side. An image has
  another dtype, so there the observation gets fields of its own.
  """

  def __init__(self, data: workloads.Data, prioritized: bool = False) -> None:
    import cpprb

    super().__init__(data)
    goal = data.at(0, 0)['desired_goal']
    self._joined = goal.ndim == 1
    self._options = (
      {'beta': contender.IMPORTANCE_EXPONENT} if prioritized else {}
    )
    self._buffer = cpprb.HindsightReplayBuffer(
      (1 + _NEW_GOALS) * data.episodes * data.steps,
      {
        key: {'shape': column.shape[1:] or 1, 'dtype': column.dtype}
        for key, column in self._fields(0).items()
      },
      max_episode_len=data.steps,
      reward_func=lambda state, _, goal: workloads.reward(
        self._achieved(state), goal
      ),
      goal_func=self._achieved,
      goal_shape=goal.shape,
      strategy='future',
      additional_goals=_NEW_GOALS,
      prioritized=prioritized,
      **({'alpha': contender.PRIORITY_EXPONENT} if prioritized else {}),
    )
    for episode in range(data.episodes):
      self.add((self._fields(episode), data.at(episode, 0)['desired_goal']))

  def _achieved(self, state: np.ndarray) -> np.ndarray:
    return state[:, workloads.OBSERVATION_SIZE :] if self._joined else state

  def _fields(self, episode: int) -> dict[str, np.ndarray]:
    frames, action = self.data.at(episode), self.data.action[episode, :-1]
    states = {'obs': frames['achieved_goal'], 'rest': frames['observation']}
    if self._joined:
      states = {'obs': np.hstack([states['rest'], states['obs']])}
    fields = {'act': action, 'done': np.zeros(len(action), np.float32)}
    for key, column in states.items():
      fields[key], fields[f'next_{key}'] = column[:-1], column[1:]
    return fields

  def steps(self, episode: int) -> list[Any]:
    fields, last = self._fields(episode), self.data.steps - 1
    goal = self.data.at(episode, 0)['desired_goal']
    return [
      ({k: v[t] for k, v in fields.items()}, goal if t == last else None)
      for t in range(last + 1)
    ]

  def add(self, step: Any) -> None:
    fields, goal = step
    self._buffer.add(**fields)
    if goal is not None:
      self._buffer.on_episode_end(goal)

  def sample(self, size: int) -> Any:
    return self._buffer.sample(size, **self._options)

  def update(self, batch: Any, priorities: np.ndarray) -> None:
    self._buffer.update_priorities(batch['indexes'], priorities)

  def transitions(self, batch: Any) -> check.Transitions:
    def observation(prefix: str) -> dict[str, np.ndarray]:
      state = batch[f'{prefix}obs']
      rest = batch.get(f'{prefix}rest', state)
      return {
        'observation': rest[:, : workloads.OBSERVATION_SIZE],
        'achieved_goal': self._achieved(state),
        'desired_goal': batch['goal'],
      }

    return check.Transitions(
      batch['act'], observation(''), observation('next_'), batch['rew'][:, 0]
    )


class Tianshou(contender.Contender):
  """`HERReplayBuffer`, which rewrites the episodes that a batch touches."""

  def __init__(self, data: workloads.Data) -> None:
    import tianshou.data

    super().__init__(data)
    self._batch = tianshou.data.Batch
    self._buffer = tianshou.data.HERReplayBuffer(
      data.episodes * data.steps,
      compute_reward_fn=workloads.reward,
      horizon=data.steps,
      future_k=1 + _NEW_GOALS,  # It relabels a share of 1 - 1 / future_k.
    )
    everything = self._fields(slice(None))
    self._buffer.update(
      tianshou.data.ReplayBuffer.from_data(
        **everything, done=everything.truncated
      )
    )

  def _fields(self, episodes: slice) -> Any:
    before, action, after, last = _columns(self.data, episodes)
    return self._batch(
      obs=before,
      act=action,
      rew=np.full(len(last), -1.0),
      terminated=np.zeros_like(last),
      truncated=last,
      obs_next=after,
    )

  def steps(self, episode: int) -> list[Any]:
    return list(self._fields(slice(episode, episode + 1)))

  def add(self, step: Any) -> None:
    self._buffer.add(step)

  def sample(self, size: int) -> Any:
    return self._buffer.sample(size)[0]

  def transitions(self, batch: Any) -> check.Transitions:
    return check.Transitions(
      batch.act, dict(batch.obs), dict(batch.obs_next), batch.rew
    )


class TorchRL(contender.Contender):
  """`HERReplayBuffer` on a `LazyTensorStorage`, which stays in memory."""

  def __init__(self, data: workloads.Data) -> None:
    import tensordict
    import torch
    import torchrl.data

    super().__init__(data)
    self._tensordict = tensordict.TensorDict

    def reward(steps: Any) -> Any:
      goals = steps['next', 'achieved_goal'], steps['desired_goal']
      rewards = workloads.reward(*(goal.numpy() for goal in goals))
      return torch.from_numpy(rewards[:, None])

    self._buffer = torchrl.data.HERReplayBuffer(
      reward_fn=reward,
      her_ratio=workloads.RELABELED,
      strategy='future',
      # By default a goal may be the state before the step, and never the last.
      achieved_goal_key=('next', 'achieved_goal'),
      storage=torchrl.data.LazyTensorStorage(data.episodes * data.steps),
    )
    self._buffer.extend(self._fields(slice(None)))

  def _fields(self, episodes: slice) -> Any:
    before, action, after, last = _columns(self.data, episodes)
    after['reward'] = np.full((len(last), 1), -1, np.float32)
    after['done'] = last[:, None]
    fields = {**before, 'action': action, 'next': after}
    return self._tensordict(fields, batch_size=[len(last)])

  def steps(self, episode: int) -> list[Any]:
    return list(self._fields(slice(episode, episode + 1)).unbind(0))

  def add(self, step: Any) -> None:
    self._buffer.add(step)

  def sample(self, size: int) -> Any:
    return self._buffer.sample(size)

  def transitions(self, batch: Any) -> check.Transitions:
    before, after = (
      {key: frame[key].numpy() for key in self.data.observation}
      for frame in (batch, batch['next'])
    )
    reward = batch['next', 'reward'].numpy()[:, 0]
    return check.Transitions(batch['action'].numpy(), before, after, reward)
