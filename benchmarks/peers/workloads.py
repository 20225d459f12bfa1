"""The episodes that every contender stores, and their reward."""

import math
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = 0.05
RELABELED = 0.8
OBSERVATION_SIZE = 25


class Workload(NamedTuple):
  title: str
  episodes: int
  steps: int
  goal_shape: tuple[int, ...]

  @property
  def transitions(self) -> int:
    return self.episodes * self.steps


WORKLOADS = {
  'vectors': Workload('goals of 3 floats, 50-step episodes', 4000, 50, (3,)),
  'images': Workload('64x64x3 uint8 goals', 100, 50, (64, 64, 3)),
  'long': Workload('goals of 3 floats, 1,000-step episodes', 200, 1000, (3,)),
}


class Data(NamedTuple):
  """Episodes that never reach their own goal, and end at a time limit.

  Attributes:
    observation: Gymnasium's three keys, each [episodes, steps + 1, ...].
    action: [episodes, steps + 1, 4]. It begins with the episode's number and
      the time, which tell where a sampled transition came from.
  """

  observation: dict[str, np.ndarray]
  action: np.ndarray

  @property
  def episodes(self) -> int:
    return self.action.shape[0]

  @property
  def steps(self) -> int:
    return self.action.shape[1] - 1

  def at(self, *index: Any) -> dict[str, np.ndarray]:
    """Returns the observation at `[episode, time]`."""
    return {k: v[index] for k, v in self.observation.items()}


def generate(workload: Workload) -> Data:
  """Returns the same episodes in every process."""
  rng = np.random.default_rng(0)
  outer = (workload.episodes, workload.steps + 1)
  shape = outer + workload.goal_shape
  achieved: np.ndarray
  if len(workload.goal_shape) > 1:
    achieved = rng.integers(256, size=shape, dtype=np.uint8)
    own = 255 - achieved[:, :1]
  else:
    achieved = rng.normal(0, 0.03, shape).cumsum(axis=1).astype(np.float32)
    own = achieved[:, :1] + 100
  action = rng.random((*outer, 4), np.float32)
  action[..., 0], action[..., 1] = np.indices(outer)
  observation = {
    'observation': rng.random((*outer, OBSERVATION_SIZE), np.float32),
    'achieved_goal': achieved,
    'desired_goal': own.repeat(outer[1], axis=1),
  }
  return Data(observation, action)


def distance(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
  """Returns Euclidean distances [N] between goals [N, ...]."""
  gap = np.subtract(achieved, desired, dtype=np.float32)
  gap = gap.reshape(len(gap), math.prod(gap.shape[1:]))
  return np.sqrt(np.einsum('ij,ij->i', gap, gap))


def reward(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
  """Returns [N]: 0 at the goal, -1 elsewhere."""
  return (distance(achieved, desired) <= TOLERANCE) - np.float32(1)
