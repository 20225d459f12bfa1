"""The transform protocol, and the state of one run of a transform."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes

# A chunk of this size and its index arrays stay in the processor's caches, yet
# hide the cost of the Python around them.
CHUNK_BYTES = 4 << 20


class Transform(Protocol):
  """Maps episodes to episodes: `transform(episodes, run)` yields the result.

  It leaves `episodes` unchanged, and keeps no state of its own: `run` does.
  """

  def __call__(self, episodes: Episodes, run: Run, /) -> Iterable[Episodes]:
    """Yields the result in chunks, and leaves `episodes` unchanged."""


class Run:
  """What lasts from one batch of episodes to the next.

  Attributes:
    seed: The integer from which all randomness must derive.
    state: Arrays that the transform may keep. Observers checkpoint them.
  """

  def __init__(
    self, seed: int, chunk_bytes: int = CHUNK_BYTES, path: tuple[int, ...] = ()
  ) -> None:
    self.seed = seed
    self.path = path
    self.state: dict[str, np.ndarray] = {}
    self.counts: collections.Counter[str] = collections.Counter()
    self._chunk_bytes = chunk_bytes
    self._stages: list[Run] = []

  def chunk_frames(self, episodes: Episodes) -> int:
    """Returns how many frames like these make a chunk."""
    return self._chunk_bytes // max(episodes_lib.frame_bytes(episodes), 1)

  def stage(self, index: int) -> Run:
    """Returns the run of a transform's `index`-th inner transform."""
    while len(self._stages) <= index:
      path = (*self.path, len(self._stages))
      self._stages.append(Run(self.seed, self._chunk_bytes, path))
    return self._stages[index]

  def walk(self) -> Iterator[Run]:
    """Yields this run and all its stages, in order."""
    yield self
    for stage in self._stages:
      yield from stage.walk()

  def snapshot(self) -> dict[str, Any]:
    """Returns a nest that `restore` takes. It shares the arrays of `state`."""
    return {
      'state': dict(self.state),
      'counts': dict(self.counts),
      'stages': [stage.snapshot() for stage in self._stages],
    }

  def restore(self, snapshot: dict[str, Any]) -> None:
    """Returns to the state of a `snapshot`."""
    self.state = dict(snapshot['state'])
    self.counts = counter(snapshot['counts'])
    self._stages = []
    for index, stage in enumerate(snapshot['stages']):
      self.stage(index).restore(stage)


def counter(counts: dict[str, Any]) -> collections.Counter[str]:
  """Returns stored counts, which may have become arrays, as integers."""
  return collections.Counter({name: int(n) for name, n in counts.items()})
