"""The contenders that run in the project's own environment."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import relabel
from benchmarks import measure
from benchmarks.peers import check, contender, workloads
from relabel.episodes import nest
from relabel.sampling import store


def _episodes(data: workloads.Data) -> relabel.Episodes:
  episodes = measure.truncated(data.observation, data.action)
  episodes.frames.reward.reshape(data.episodes, -1)[:, :-1] = -1
  return episodes


def _spec(episodes: relabel.Episodes) -> Any:
  import tensorflow as tf

  return nest.map(
    lambda column: tf.TensorSpec(column.shape[1:], column.dtype),
    episodes.to_trajectory(),
  )


def _reward(steps: relabel.Steps) -> tuple[np.ndarray, np.ndarray]:
  values = workloads.reward(steps.achieved_goal, steps.desired_goal)
  return values, values == 0


class _TFBuffer(contender.Contender):
  """A TF-Agents `ReplayBuffer`."""

  buffer: Any

  def dataset(self, size: int) -> Iterator[Any]:
    # As in TF-Agents' DQN tutorial.
    dataset = self.buffer.as_dataset(size, num_steps=2, num_parallel_calls=3)
    return iter(dataset.prefetch(3))

  def transitions(self, batch: Any) -> check.Transitions:
    frames = nest.map(np.asarray, batch[0])
    first, second = (
      {key: column[:, t] for key, column in frames.observation.items()}
      for t in range(2)
    )
    return check.Transitions(
      frames.action[:, 0],
      first,
      second,
      frames.reward[:, 0],
      frames.discount[:, 0] == 0,
    )


class Relabel(_TFBuffer):
  """`HindsightReplayBuffer`, with the NumPy reward that the peers call."""

  def reward(self) -> relabel.Reward:
    return _reward

  def __init__(
    self, data: workloads.Data, prioritized: bool = False, repeats: int = 1
  ) -> None:
    super().__init__(data)
    episodes = _episodes(data)
    self.buffer = relabel.HindsightReplayBuffer(
      _spec(episodes),
      1,
      repeats * episodes.num_frames,
      hindsight=relabel.Hindsight(
        relabel.DictLayout(), self.reward(), relabel.Future()
      ),
      relabel_probability=workloads.RELABELED,
      seed=0,
      priority_exponent=contender.PRIORITY_EXPONENT if prioritized else None,
      importance_exponent=contender.IMPORTANCE_EXPONENT,
    )
    for _ in range(repeats):
      self.buffer.add_episodes(episodes)

  def dataset(self, size: int) -> Iterator[Any]:
    # As the manual says: with no prefetching.
    return iter(self.buffer.as_dataset(size, num_steps=2))

  def steps(self, episode: int) -> list[Any]:
    one = slice(episode, episode + 1)
    data = workloads.Data(self.data.at(one), self.data.action[one])
    whole = _episodes(data).to_trajectory()
    pack, leaves = nest.packer(whole), nest.flatten(whole)
    frames = [
      pack([leaf[t : t + 1] for leaf in leaves]) for t in range(data.steps + 1)
    ]
    # The last step also pays for the boundary frame.
    return [*([frame] for frame in frames[:-2]), frames[-2:]]

  def add(self, step: Any) -> None:
    for frame in step:
      self.buffer.add_batch(frame)

  def sample(self, size: int) -> Any:
    return self.buffer.sample(size)

  def update(self, batch: Any, priorities: np.ndarray) -> None:
    self.buffer.update_priorities(batch[1].ids, priorities)


class GoalEnv(Relabel):
  """The same function as an environment's, beside a test of success."""

  def reward(self) -> relabel.Reward:
    return relabel.GoalEnvReward(_Environment())


class _Environment:
  def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
    return workloads.reward(achieved, desired)

  def _is_success(self, achieved: Any, desired: Any) -> Any:
    return workloads.distance(achieved, desired) <= workloads.TOLERANCE


class Sparse(Relabel):
  """The built-in reward, with the same tolerance and values."""

  def reward(self) -> relabel.Reward:
    return relabel.SparseReward(workloads.TOLERANCE, None, 0, -1)


class GoalBuffer(contender.Contender):
  """`GoalBuffer`, with the NumPy reward that the peers call.

  It has no method that adds one step, so it gets each episode at its last step.
  """

  def __init__(self, data: workloads.Data) -> None:
    super().__init__(data)
    episodes = _episodes(data)
    self.buffer = relabel.GoalBuffer(
      episodes.num_frames,
      relabel.Hindsight(relabel.DictLayout(), _reward, relabel.Future()),
      relabel_probability=workloads.RELABELED,
      seed=0,
    )
    self.buffer.add_episodes(episodes)

  def steps(self, episode: int) -> list[Any]:
    one = slice(episode, episode + 1)
    data = workloads.Data(self.data.at(one), self.data.action[one])
    return [None] * (data.steps - 1) + [_episodes(data)]

  def add(self, step: Any) -> None:
    if step is not None:
      self.buffer.add_episodes(step)

  def sample(self, size: int) -> Any:
    return self.buffer.sample(size)

  def transitions(self, batch: Any) -> check.Transitions:
    return check.Transitions(
      batch.action,
      batch.observation,
      batch.next_observation,
      batch.reward,
      batch.discount == 0,
    )


class TFAgents(_TFBuffer):
  """`TFUniformReplayBuffer`, which relabels nothing."""

  def __init__(self, data: workloads.Data) -> None:
    from tf_agents.replay_buffers import tf_uniform_replay_buffer

    super().__init__(data)
    episodes = _episodes(data)
    self.buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
      _spec(episodes), 1, episodes.num_frames
    )
    relabel.add_episodes(self.buffer, episodes)

  def problems(self, batches: list[Any]) -> list[str]:
    found = [self.transitions(batch) for batch in batches]
    return check.problems(self.data, found, 0)


class Limit(contender.Contender):
  """`np.take` of two adjacent rows, as wide as relabel's, for each window.

  The positions are drawn beforehand, and adding does nothing.
  """

  def __init__(self, data: workloads.Data) -> None:
    super().__init__(data)
    episodes = _episodes(data)
    width = store.Store(episodes.frames, 2).row_bytes
    rng = np.random.default_rng(0)
    self._rows = rng.integers(0, 256, (episodes.num_frames, width), np.uint8)
    starts = rng.integers(episodes.num_frames - 1, size=(1 << 20, 1))
    self._windows = starts + np.arange(2)
    self._end = 0

  def steps(self, episode: int) -> list[Any]:
    return [None] * self.data.steps

  def add(self, step: Any) -> None:
    pass

  def sample(self, size: int) -> Any:
    start = self._end if self._end + size <= len(self._windows) else 0
    self._end = start + size
    return self._rows.take(self._windows[start : self._end], axis=0)

  def problems(self, batches: list[Any]) -> list[str]:
    return []  # Its rows are only bytes.
