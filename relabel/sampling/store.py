"""A ring of whole episodes, in which each frame is stored once."""

import contextlib
import copy
import functools
import math
import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.goals import plans
from relabel.sampling import forks
from relabel.sampling import rows as rows_lib

# A frame's time, steps to the end and filler flag share a cache line.
_INDEX = np.dtype('i4,i4,?', align=True)
# A child that is forked in the middle of an import would wait for ever for it.
LOADING = forks.lock()
_NO_GOALS = plans.of(plans.CURRENT)


@functools.cache
def kernels() -> Any:
  """Returns the module `kernels`. Numba is loaded at the first call."""
  with LOADING:
    from relabel.sampling import kernels

  return kernels


class Rows(NamedTuple):
  """What is kept for each frame.

  Attributes:
    frames: The frame itself.
    extras: Further columns, as the store's owner declared them.
    time: How many steps of its episode lie before it.
    steps_to_end: How many steps begin at or after it; 0 in a boundary frame.
    filler: Whether its episode's boundary is filler.
  """

  frames: Frames
  extras: dict[str, nest.Nest]
  time: np.ndarray
  steps_to_end: np.ndarray
  filler: np.ndarray


class Store:
  """Keeps the newest episodes that fit into `capacity` frames.

  Each frame gets an id that is never used again, and lies at the position
  id % capacity. An episode that would wrap round starts over at position 0, so
  that its frames stay side by side; the ids in between go unused.

  All fields of a frame share one packed row of memory, because fetching a row
  costs about as much as fetching any one of them. The other columns are small
  arrays of their own, which stay in a cache.

  Rows are written only where nothing is stored, and the counts change together
  in `set_counts`, so an interrupt leaves whole episodes.

  Attributes:
    capacity: The most frames that it holds.
    like: No frames, in the nests that batches have.
    lock: Is held by whoever writes, and by whoever calls `draw`.
    state: Is replaced before a stored frame is overwritten. See `kept`.
    row_bytes: The memory that a frame takes.
    parts: The arrays in which the frames lie, end to end. A ring has one part.
    columns: Views [capacity, ...] of the rows.
    infos: Columns [capacity, ...] beside the rows, made at the first `add`.
    tasks: [capacity], each frame's task; None until `keep_tasks` meets one.
    oldest: The id of the oldest stored frame.
    end: The id that the next frame gets.
    num_steps: How many steps are stored.
    num_frames: How many frames are stored.
  """

  state = 0, 0
  tasks: np.ndarray | None = None
  # The ids of first frames, with room for more; their number; and `end` then.
  _firsts = np.arange(0), 0, 0

  def __init__(
    self,
    like: Frames,
    capacity: int,
    extras: Mapping[str, nest.Nest] | None = None,
  ) -> None:
    """Makes room for frames and extras with the types of these [N, ...]."""
    self.capacity = errors.whole_number('capacity', capacity, 2)
    self.like, self.lock = like, forks.lock()
    # Text can't be packed, and gets arrays of its own.
    leaves = [
      _blank(x, self.capacity) if x.dtype.kind in 'OSU' else x
      for x in nest.flatten(like)
    ]
    row = rows_lib.record(
      [x if x.dtype.kind != 'O' else np.zeros((0, 0)) for x in leaves]
    )
    self.row_bytes = row.itemsize
    packed: Any = np.ndarray(
      self.capacity, row, _zeros((self.capacity, row.itemsize))
    )
    frames = nest.pack(
      Frames(*like),
      [
        x if x.dtype.kind == 'O' else packed[str(i)]
        for i, x in enumerate(leaves)
      ],
    )
    self.parts = [frames]
    self.columns = Rows(frames, {}, *blank_index(self.capacity))
    self.declare(extras or {})
    self.infos: dict[str, np.ndarray] = {}
    self.oldest = self.end = self.num_steps = self.num_frames = 0

  def declare(
    self, extras: Mapping[str, nest.Nest], filled: bool = False
  ) -> None:
    """Replaces the further columns by zeros like these, or these themselves."""
    if not filled:
      extras = nest.map(lambda leaf: _blank(leaf, self.capacity), dict(extras))
    columns = self.columns._replace(extras=dict(extras))
    self.columns, self._leaves = columns, nest.flatten(columns)

  def add(
    self,
    episodes: Episodes,
    extras: Mapping[str, nest.Nest] | None = None,
    infos: Mapping[str, np.ndarray] | None = None,
  ) -> None:
    """Stores episodes, and evicts the oldest to make room.

    Args:
      episodes: With the nests and types of `like`.
      extras: The declared columns [num_frames, ...].
      infos: Columns [num_frames, ...], of the same types at every call.
    """
    self.check(episodes, infos)
    lengths, filler = episodes.lengths, episodes.facts['filler']
    if len(lengths) == 1:  # As under a driver, where each NumPy call counts.
      time = np.arange(len(episodes.frames.step_type), dtype=np.int32)
      to_end, filler = time[::-1], filler.repeat(len(time))
    else:
      time, filler = ranges.spans(0, lengths), filler.repeat(lengths)
      to_end = (lengths - 1).repeat(lengths) - time
    leaves = nest.flatten((episodes.frames, extras or ()))
    columns, leaves = self._leaves, [*leaves, time, to_end, filler]
    if infos:
      self.add_infos(infos)
      columns = [*columns, *map(self.infos.__getitem__, infos)]
      leaves += infos.values()
    if self.tasks is not None:
      columns = [*columns, self.tasks]
      leaves.append(episodes.facts['task'].repeat(lengths))
    while size := len(time):
      at = self.end % self.capacity
      room = self.capacity - at
      # As many whole episodes as fit before the end of the ring.
      count = size if size <= room else room - int(time[room])
      self._evict(self.end + (count or room) - self.capacity)
      if not count:
        self.columns.steps_to_end[at:] = self.columns.time[at:] = 0
        self.end += room
        continue
      place = slice(at, at + count)
      for column, leaf in zip(columns, leaves, strict=True):
        column[place] = leaf if count == size else leaf[:count]
      steps = self.num_steps + int(np.count_nonzero(time[:count]))
      self.set_counts(
        self.oldest, self.end + count, steps, self.num_frames + count
      )
      if count == size:
        break
      time, leaves = time[count:], [leaf[count:] for leaf in leaves]

  def add_infos(self, like: Mapping[str, np.ndarray]) -> None:
    """Makes the columns of infos, unless they are there."""
    if not self.infos:
      self.infos.update({k: _blank(x, self.capacity) for k, x in like.items()})

  def keep_tasks(self, episodes: Episodes) -> None:
    """Makes room for the tasks of episodes, in as few bytes as will do."""
    tasks = episodes.facts['task'].tolist()
    if tasks.count(-1) == len(tasks):
      return
    dtype = np.min_scalar_type(min(*tasks, -1 - max(tasks), -1))
    if self.tasks is None:
      self.tasks = np.full(self.capacity, -1, dtype)
    elif dtype.itemsize > self.tasks.itemsize:
      self.tasks = self.tasks.astype(dtype)

  def set_counts(self, *counts: int) -> None:
    if counts[0] != self.oldest:
      self.state = counts[0], self.state[1]
    self.oldest, self.end, self.num_steps, self.num_frames = counts

  def check(
    self, episodes: Episodes, infos: Mapping[str, np.ndarray] | None = None
  ) -> None:
    """Raises if `add` would."""
    for name, column in self.infos.items():
      new = (infos or {}).get(name, column)
      if new.shape[1:] != column.shape[1:] or not np.can_cast(
        new.dtype, column.dtype, 'same_kind'
      ):
        raise errors.InputError(
          f'The info {name!r} is {nest.type_name(new.dtype, new.shape[1:])}, '
          f'but was {nest.type_name(column.dtype, column.shape[1:])} before. '
          'Give it one type.'
        )
    total = len(episodes.frames.step_type)
    if total > self.capacity and episodes.lengths.max() > self.capacity:
      raise errors.InputError(
        f"An episode of {episodes.lengths.max():,} frames doesn't fit into a "
        f'buffer of {self.capacity:,}. Make the buffer larger, or cut episodes '
        f'with {errors.option("max_episode_steps")}.'
      )

  def clear(self) -> None:
    """Drops everything. Frames may then be written under any ids."""
    self.state, self._firsts = (self.end, self.state[1] + 1), Store._firsts
    self.set_counts(self.end, self.end, 0, 0)

  def kept(self, state: tuple[int, int], position: np.ndarray) -> np.ndarray:
    """Says which frames, stored in an earlier `state`, are still untouched.

    A position of -1 names no frame, and counts as kept.
    """
    (oldest, era), (now, current) = state, self.state
    age = (position - oldest) % self.capacity
    return (position < 0) | ((oldest + age >= now) & (era == current))

  def copy(self) -> 'Store':
    """Returns a store with the same frames, which no one else writes to."""
    other = copy.copy(self)
    other.columns, other.infos = nest.map(np.copy, (self.columns, self.infos))
    other.parts, other._firsts = [other.columns.frames], Store._firsts
    return other

  def ids(self, position: np.ndarray) -> np.ndarray:
    """Returns the ids of the stored frames at these positions."""
    ids = position + (self.oldest - self.oldest % self.capacity)
    ids += self.capacity * (ids < self.oldest)
    return ids

  def positions(self, since: int = 0) -> np.ndarray:
    """Returns those of the stored frames from an id on, oldest first."""
    position = np.arange(max(self.oldest, since), self.end) % self.capacity
    time, to_end = self.columns.time, self.columns.steps_to_end
    return position[(time[position] | to_end[position]) > 0]

  def first_ids(self) -> np.ndarray:
    """Returns the id of each stored episode's first frame."""
    found, count, end = self._firsts
    if end != self.end:
      new = self.positions(end)
      new = self.ids(new[self.columns.time[new] == 0])
      if count + len(new) > len(found):
        live = found[:count][found[:count] >= self.oldest]
        found, count = np.resize(live, 2 * (len(live) + len(new))), len(live)
      found[count : count + len(new)] = new
      self._firsts = found, count, end = found, count + len(new), self.end
    return found[found[:count].searchsorted(self.oldest) : count]

  def slices(self, first: int, end: int) -> list[slice]:
    """Returns the positions of a range of ids, in one or two parts."""
    start = first % self.capacity
    over = start + min(end - first, self.capacity) - self.capacity
    head = slice(start, self.capacity + min(over, 0))
    return [head, slice(0, over)] if over > 0 else [head]

  def draw(
    self,
    key: int,
    plan: plans.Plan | None,
    probability: float,
    windows: np.ndarray,
    chances: np.ndarray,
    has_steps: object = False,
  ) -> None:
    """Does `kernels.draw` on this store. With no plan, no step gets a goal."""
    if not self.num_steps:
      self.require_steps()
    if plan is None:
      plan, probability = _NO_GOALS, 0.0
    _, index, time, to_end, filler = self.columns
    kernels().draw(
      key,
      self.oldest,
      self.end,
      time,
      to_end,
      filler,
      index.get('unsafe'),
      index.get('rank'),
      index.get('select'),
      self.first_ids() if plan.has_desired else None,
      plan.table,
      probability,
      0 if has_steps else self.num_steps,
      windows,
      chances,
    )

  def draw_steps(self, rng: np.random.Generator, count: int) -> np.ndarray:
    """Returns the positions [count] of uniformly drawn steps."""
    windows, chances = (
      np.empty((4, count), np.int64),
      np.empty((2, count), 'f4'),
    )
    self.draw(rng.bit_generator.random_raw() >> 1, None, 0.0, windows, chances)
    return windows[0]

  def require_steps(self) -> None:
    if not self.num_steps:
      raise errors.InputError(
        'There is nothing to sample: an episode is stored only when it has '
        'ended. Collect a whole episode first.'
      )

  def episodes(self, frames: int | None = None) -> Episodes:
    """Returns a copy of all episodes, or of those with the newest `frames`."""
    since = max(self.end - frames, self.oldest) if frames else self.oldest
    since -= int(self.columns.time[since % self.capacity]) * (since < self.end)
    position = self.positions(since)
    rows = nest.take(self.columns, position)
    first = rows.time == 0
    if self.infos:
      rows.extras['infos'] = nest.take(self.infos, position)
    facts = {'filler': rows.filler[first]}
    if self.tasks is not None:
      facts['task'] = self.tasks[position[first]]
    lengths = rows.steps_to_end[first] + 1
    return Episodes(rows.frames, lengths, extras=rows.extras, facts=facts)

  def _evict(self, before: int) -> None:
    """Drops each episode that has a frame with an id below `before`."""
    if before <= self.oldest:
      return
    time, to_end = self.columns.time, self.columns.steps_to_end
    stop = before + to_end.item((before - 1) % self.capacity)
    steps, frames = self.num_steps, self.num_frames
    for part in self.slices(self.oldest, stop):
      steps -= int(np.count_nonzero(to_end[part]))
      frames -= int(np.count_nonzero(time[part] | to_end[part]))
    self.set_counts(stop, self.end, steps, frames)


def blank_index(count: int) -> list[np.ndarray]:
  """Returns zeros for the last three columns of `Rows`."""
  index: Any = np.ndarray(count, _INDEX, _zeros((count, _INDEX.itemsize)))
  return [index['f0'], index['f1'], index['f2']]


def _zeros(shape: tuple[int, int]) -> np.ndarray:
  """Returns bytes on huge pages, where a random row is much quicker to find."""
  if math.prod(shape) < 2 << 20 or not hasattr(mmap, 'MADV_HUGEPAGE'):
    return np.zeros(shape, np.uint8)
  memory = mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE)
  with contextlib.suppress(OSError):  # The system may have none.
    memory.madvise(mmap.MADV_HUGEPAGE)
  return np.ndarray(shape, np.uint8, memory)


def _blank(like: np.ndarray, count: int) -> np.ndarray:
  if like.dtype.kind in 'OSU':
    return np.full((count, *like.shape[1:]), b'', object)
  return np.zeros((count, *like.shape[1:]), like.dtype)
