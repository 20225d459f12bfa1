"""`Reader`: the one way in which the contents of any buffer are read.

A buffer of this library returns its reader from the method `_open_reader`.
`relabel.replay.readers` calls that, and has readers for TF-Agents' buffers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.goals import labels
from relabel.sampling import around, sampler
from relabel.sampling import store as store_lib
from relabel.sampling import windows as windows_lib


class Windows(NamedTuple):
  """Batches, each drawn from what a buffer holds at that moment.

  Attributes:
    sample: Returns NumPy windows [count, num_steps, ...] and their info.
    like: Any frames [N, ...] with their nests and types.
    op: Returns such a batch as tensors, if a graph can draw it without Python.
  """

  sample: Callable[[], sampler.Batch]
  like: Frames
  op: Callable[[], Any] | None = None


class Reader(Protocol):
  """The three things that a buffer is asked for."""

  def episodes(self, last_step: Any, boundary_terminates: bool) -> Episodes:
    """Returns a copy of all that is stored, as `read_episodes` does."""

  def windows(
    self,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> Windows:
    """Returns the batches of `as_dataset`, relabeled if the buffer relabels."""

  def pairs(self, rng: np.random.Generator, count: int, gap: int) -> Frames:
    """Draws steps t uniformly, as they are stored, and calls no reward.

    Returns:
      [count, 2, ...]: frames t and t + `gap`, clipped to the episode.
    """


def stored_pairs(
  store: store_lib.Store, rng: np.random.Generator, count: int, gap: int
) -> Frames:
  """Does `Reader.pairs` on a store."""
  with store.lock:
    start = store.draw_steps(rng, count)
    left = store.columns.steps_to_end[start]
    pairs, _ = around.ahead(start, left, range(0, gap + 1, gap))
    return nest.take(store.columns.frames, pairs)


def without_index(episodes: Episodes, key: labels.Key | None) -> Episodes:
  """Turns a store's index of unsafe frames back into the usual extras."""
  extras = dict(episodes.extras)
  unsafe, *_ = [extras.pop(x, None) for x in ('unsafe', 'rank', 'select')]
  if unsafe is not None and key is not None:
    like = labels.view(episodes.observation, key)
    name = labels.raw_name(episodes.observation, key)
    extras[name] = unsafe.astype(like.dtype)
  elif unsafe is not None:
    extras[labels.CRASH] = unsafe
  return episodes.replace(extras=extras)


class CoreReader:
  """Reads a buffer that is made of a `BufferCore`.

  Args:
    core: Returns that core, which a restore may replace.
  """

  def __init__(self, core: Callable[[], Any]) -> None:
    self._core = core

  def episodes(self, last_step: Any, boundary_terminates: bool) -> Episodes:
    return self._core().episodes()

  def windows(
    self,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> Windows:
    core = self._core()
    if seed is not None or gamma not in (None, core.gamma):
      raise errors.InputError(
        'This buffer samples with its own gamma and seed. Pass them when you '
        'make it.'
      )
    windows_lib.boundary_discount(windows_lib.size_of(num_steps), core.gamma)
    sample = functools.partial(core.sample, count, num_steps)
    return Windows(sample, core.store.like)

  def pairs(self, rng: np.random.Generator, count: int, gap: int) -> Frames:
    return stored_pairs(self._core().store, rng, count, gap)
