"""Pools of steps to draw from: episodes, live buffers and plain arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import source as source_lib
from relabel.replay import readers

# One draw from a live buffer serves up to this many updates.
UPDATES_A_DRAW = 8


class Pool(NamedTuple):
  """N steps, as positions in shared columns, which are gathered on use.

  Attributes:
    observation: A nest [frames, ...].
    action: A nest [frames, ...], or ().
    before: [N], the frames that hold each step's action and goal.
    after: [N], those that hold the state to be judged.
  """

  observation: nest.Nest
  action: nest.Nest
  before: np.ndarray
  after: np.ndarray

  @property
  def size(self) -> int:
    return len(self.before)

  def select(self, rows: Any) -> 'Pool':
    return self._replace(before=self.before[rows], after=self.after[rows])

  def draw(self, count: int, random: np.random.Generator) -> 'Pool':
    return self.select(random.integers(self.size, size=count))

  def pieces(self, size: int = 1024) -> Iterator['Pool']:
    for start in range(0, self.size, size):
      yield self.select(slice(start, start + size))

  def gather(self) -> tuple[nest.Nest, nest.Nest, nest.Nest]:
    """Returns the observations before, the actions and those after [N, ...]."""
    return (
      nest.take(self.observation, self.before),
      nest.take(self.action, self.before),
      nest.take(self.observation, self.after),
    )


def of_episodes(episodes: Episodes) -> Pool:
  """Returns all steps whose next observation is real."""
  frame = source_lib.EpisodeSource(episodes, None).real_steps()
  return Pool(episodes.observation, episodes.action, frame, frame + 1)


def of_arrays(name: str, arrays: Any, use_action: bool) -> Pool:
  """Wraps observations [N, ...], or the pair (observations, actions)."""
  if isinstance(arrays, Episodes):
    raise errors.InputError(
      f'{name} takes observations, not Episodes. For the final ones, index '
      '`episodes.observation` with `episodes.boundaries`.'
    )
  if use_action and not (isinstance(arrays, tuple) and len(arrays) == 2):
    raise errors.InputError(
      f'With {errors.option("use_action")}, {name} must be the pair '
      '(observations, actions).'
    )
  observation, action = nest.to_numpy(arrays if use_action else (arrays, ()))
  sizes = {leaf.shape[:1] for leaf in nest.flatten((observation, action))}
  if len(sizes) != 1 or sizes & {(), (0,)}:
    raise errors.InputError(
      f'{name} must be arrays with one row for each example, at least one, but '
      f'their lengths are {sorted(size[0] for size in sizes if size)}. Stack '
      'the observations along a first axis.'
    )
  rows = np.arange(sizes.pop()[0])
  return Pool(observation, action, rows, rows)


def of_buffer(
  buffer: Any, count: int, random: np.random.Generator, gap: int = 1
) -> Pool:
  """Draws steps uniformly and as they are stored, and reads no others.

  `after` lies `gap` frames after `before`, or at the end of its episode.
  """
  reader = readers.require(buffer, 'draw steps from', 'Or pass Episodes.')
  frames = reader.pairs(random, count, gap)
  observation, action = nest.map(
    lambda x: x.reshape(2 * count, *x.shape[2:]),
    (frames.observation, frames.action),
  )
  before = np.arange(0, 2 * count, 2)
  return Pool(observation, action, before, before + 1)


def for_updates(
  buffer: Any,
  updates: int,
  batch_size: int,
  first_size: int,
  random: np.random.Generator,
  gap: int = 1,
) -> Iterator[Pool]:
  """Yields a pool for each update, from one `of_buffer` for several of them.

  The first has at least `first_size` steps, as to scale a new model's inputs.
  """
  for done in range(0, updates, UPDATES_A_DRAW):
    count = min(UPDATES_A_DRAW, updates - done)
    size = max(count * batch_size, 0 if done else first_size)
    yield from [of_buffer(buffer, size, random, gap)] * count
