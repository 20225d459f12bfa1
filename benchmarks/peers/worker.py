"""One contender's process. It answers each line of JSON with another."""

import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

from benchmarks.peers import contender as contender_lib
from benchmarks.peers import jobs, workloads

_CHECKED_TRANSITIONS = 1024


def _resident_bytes() -> int:
  gc.collect()
  with contextlib.suppress(AttributeError, OSError, TypeError):
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed memory otherwise.
  return psutil.Process().memory_info().rss


class Runner:
  """Times one full buffer, to which it adds the same episodes over and over.

  The methods that take `size` and `seconds` are turns: they work for about that
  long, and return the mean microseconds of the calls that count.
  """

  def __init__(self, make: Callable[[], contender_lib.Contender]) -> None:
    before = _resident_bytes()
    self._contender = make()
    data = self._contender.data
    self._bytes = (_resident_bytes() - before) / (data.episodes * data.steps)
    self._episodes = itertools.cycle(range(data.episodes))
    self._waiting: list[Any] = []  # The rest of the open episode, last first.
    self._dataset: Iterator[Any] | None = None

  def bytes(self) -> float:
    """Returns the resident memory that filling took, for each transition."""
    return self._bytes

  def add(self, size: int, seconds: float) -> float:
    """Adds whole episodes step by step, so that work at their end counts."""
    del size
    while self._waiting:
      self._add_step()
    add, spent, count = self._contender.add, 0.0, 0
    end = time.perf_counter() + seconds
    while not count or time.perf_counter() < end:
      steps = self._contender.steps(next(self._episodes))
      start = time.perf_counter()
      for step in steps:
        add(step)
      spent += time.perf_counter() - start
      count += len(steps)
    return 1e6 * spent / count

  def sample(self, size: int, seconds: float) -> float:
    sample = self._contender.sample
    return self._turn(self._add_step, lambda: sample(size), seconds)

  def episode(self, size: int, seconds: float) -> float:
    sample = self._contender.sample
    return self._turn(self._add_episode, lambda: sample(size), seconds)

  def update(self, size: int, seconds: float) -> float:
    sample, update = self._contender.sample, self._contender.update
    errors = np.random.default_rng(0).exponential(size=size).astype(np.float32)
    return self._turn(
      self._add_step, lambda: update(sample(size), errors), seconds
    )

  def dataset(self, size: int, seconds: float) -> float:
    """Takes batches back to back: a pause would let prefetching hide work."""
    if self._dataset is None:
      self._dataset = self._contender.dataset(size)
    for _ in range(8):  # More than can have been fetched since the last turn.
      next(self._dataset)
    start, count = time.perf_counter(), 0
    while count < 6 or time.perf_counter() < start + seconds:
      next(self._dataset)
      count += 1
    return 1e6 * (time.perf_counter() - start) / count

  def finish(self, size: int) -> list[str]:
    """Ends a job, and says what is wrong with further batches like its own."""
    dataset, self._dataset = self._dataset, None
    batches = []
    for _ in range(max(_CHECKED_TRANSITIONS // size, 1)):
      if dataset is None:
        self._add_step()
        batches.append(self._contender.sample(size))
      else:
        batches.append(next(dataset))
    return self._contender.problems(batches)

  def _add_step(self) -> None:
    if not self._waiting:
      self._waiting = self._contender.steps(next(self._episodes))[::-1]
    self._contender.add(self._waiting.pop())

  def _add_episode(self) -> None:
    self._add_step()
    while self._waiting:
      self._add_step()

  def _turn(
    self, untimed: Callable[[], None], timed: Callable[[], Any], seconds: float
  ) -> float:
    """Alternates two calls, if time allows up to the end of an episode.

    A buffer may put work off until an episode ends, so only a mean over whole
    episodes is fair.
    """
    begin, spent, count = time.perf_counter(), 0.0, 0
    while True:
      untimed()
      start = time.perf_counter()
      timed()
      now = time.perf_counter()
      spent += now - start
      count += 1
      if now - begin > (3 * seconds if self._waiting else seconds):
        return 1e6 * spent / count


def main(name: str) -> None:
  replies = os.fdopen(os.dup(1), 'w')
  os.dup2(2, 1)  # What a library prints is no reply.
  module, attribute = jobs.CONTENDERS[name][1].split('.')
  make = getattr(importlib.import_module(f'{__package__}.{module}'), attribute)
  runners: dict[str, Runner] = {}

  def load(workload: list[Any], buffers: dict[str, dict[str, Any]]) -> None:
    runners.clear()
    title, episodes, steps, goal_shape = workload
    shape = workloads.Workload(title, episodes, steps, tuple(goal_shape))
    # Imports and caches must not be taken for storage.
    make(workloads.generate(shape._replace(episodes=2)))
    data = workloads.generate(shape)
    for key, options in buffers.items():
      runners[key] = Runner(functools.partial(make, data, **options))

  for line in sys.stdin:
    buffer, method, *arguments = json.loads(line)
    call: Any = load if method == 'load' else getattr(runners[buffer], method)
    print(json.dumps(call(*arguments)), file=replies, flush=True)


if __name__ == '__main__':
  main(sys.argv[1])
