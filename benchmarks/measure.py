"""Timing, and the episodes that several benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import relabel
from relabel.episodes import assembly, nest


def interleaved(
  contenders: Mapping[str, Callable[[], Any]], rounds: int = 7
) -> dict[str, float]:
  """Returns the median seconds of calls that take turns, after a warm-up."""
  seconds: dict[str, list[float]] = {name: [] for name in contenders}
  for _ in range(rounds + 1):
    for name, call in contenders.items():
      start = time.perf_counter()
      call()
      seconds[name].append(time.perf_counter() - start)
  return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def truncated(observation: nest.Nest, action: np.ndarray) -> relabel.Episodes:
  """Returns episodes of equal length, from arrays [episodes, frames, ...]."""
  count, frames = action.shape[:2]
  observation, action = nest.map(
    lambda x: x.reshape(count * frames, *x.shape[2:]), (observation, action)
  )
  return assembly.from_steps(
    np.full(count, frames - 1),
    observation=observation,
    action=action,
    reward=np.zeros(count * frames),
  )


def walks(count: int, steps: int) -> relabel.Episodes:
  """Returns random walks, with observations [state (6) | far goal (6)]."""
  rng = np.random.default_rng(0)
  state = rng.normal(0, 0.3, (count, steps + 1, 6)).cumsum(axis=1)
  observation = np.concatenate([state, np.full_like(state, 1e3)], axis=-1)
  action = rng.uniform(-1, 1, (count, steps + 1, 3))
  return truncated(observation.astype(np.float32), action.astype(np.float32))
