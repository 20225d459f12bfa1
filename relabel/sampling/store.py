"""A ring of whole episodes, in which each frame is stored once."""

import contextlib
import math
import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.sampling import optional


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
  arrays of their own, which stay in a cache. The store takes no lock.

  Rows are written only where nothing is stored, and the counts change together
  in `set_counts`, so an interrupt leaves whole episodes.

  Attributes:
    capacity: The most frames that it holds.
    row_bytes: The memory that one takes.
    packed: uint8 [capacity, row_bytes], the rows.
    columns: Views [capacity, ...] of the rows.
    infos: Columns [capacity, ...] beside the rows, made at the first `add`.
    oldest: The id of the oldest stored frame.
    end: The id that the next frame gets.
    num_steps: How many steps are stored.
    num_frames: How many frames are stored.
  """

  # The ids of first frames, as they were when last asked for, after `end` then.
  first_ids = 0, np.arange(0)

  def __init__(
    self,
    like: Frames,
    capacity: int,
    extras: Mapping[str, nest.Nest] | None = None,
  ) -> None:
    """Makes room for frames and extras with the types of these [N, ...]."""
    self.capacity = errors.whole_number('capacity', capacity, 2)
    leaves = nest.flatten(like)
    # Text can't be packed, and gets arrays of its own.
    self._text = {
      i: _blank(leaf, capacity)
      for i, leaf in enumerate(leaves)
      if leaf.dtype.kind in 'OSU'
    }
    packed = sorted(
      set(range(len(leaves))) - set(self._text),
      key=lambda i: (-leaves[i].dtype.alignment, i),
    )
    self._row = np.dtype(
      [(str(i), leaves[i].dtype, leaves[i].shape[1:]) for i in packed],
      align=True,
    )
    self.is_packed = not self._text  # Whether `packed` holds every field.
    self.row_bytes = self._row.itemsize
    self._names = [str(i) for i in sorted(packed)]
    self._pack = nest.packer(like)
    self.packed = _zeros((self.capacity, self.row_bytes))
    self.columns = Rows(
      self.unpack(self.packed, self._text),
      {},
      *[np.zeros(capacity, dtype) for dtype in (np.int32, np.int32, bool)],
    )
    self.declare(extras or {})
    self.infos: dict[str, np.ndarray] = {}
    self.oldest = self.end = self.num_steps = self.num_frames = 0

  def declare(self, extras: Mapping[str, nest.Nest]) -> None:
    """Replaces the further columns by blank ones, with the types of these."""
    blank = nest.map(lambda leaf: _blank(leaf, self.capacity), dict(extras))
    columns = self.columns._replace(extras=blank)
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

  def set_counts(self, *counts: int) -> None:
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
    self.set_counts(self.end, self.end, 0, 0)

  def take(self, position: np.ndarray) -> Frames:
    """Returns a copy of the frames at `position` [N]."""
    text = {i: column[position] for i, column in self._text.items()}
    return self.unpack(self.packed.take(position, axis=0), text)

  def bytes_of(self, view: np.ndarray) -> tuple[int, int] | None:
    """Returns the start and size of a view in each row, if it is one run."""
    start = view.ctypes.data - self.packed.ctypes.data
    if not view.size:
      return 0, 0
    inside = 0 <= start < self.row_bytes and view.strides[0] == self.row_bytes
    if inside and view[0, ...].flags.c_contiguous:
      return start, view[:1].nbytes
    return None

  def unpack(self, block: np.ndarray, text: Any = None) -> Frames:
    """Returns views of packed rows, beside any text."""
    leaves = self.leaves(block, block.shape[:1])
    for i, column in (text or {}).items():
      leaves.insert(i, column)
    return self._pack(leaves)

  def leaves(
    self, block: np.ndarray, outer: tuple[int, ...]
  ) -> list[np.ndarray]:
    """Returns views [*outer, ...] of the fields in packed rows."""
    return list(
      map(np.ndarray(outer, self._row, block).__getitem__, self._names)
    )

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

  def first_frames(self) -> np.ndarray:
    """Returns the position at which each stored episode begins."""
    oldest, (end, found) = self.oldest, self.first_ids
    if end != self.end:
      new = self.positions(end)
      new = self.ids(new[self.columns.time[new] == 0])
      self.first_ids = self.end, np.append(found[found >= oldest], new)
    found = self.first_ids[1]
    return found[found.searchsorted(oldest) :] % self.capacity

  def slices(self, first: int, end: int) -> list[slice]:
    """Returns the positions of a range of ids, in one or two parts."""
    start = first % self.capacity
    over = start + min(end - first, self.capacity) - self.capacity
    head = slice(start, self.capacity + min(over, 0))
    return [head, slice(0, over)] if over > 0 else [head]

  def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
    """Returns the positions [count] of uniformly drawn steps."""
    self.require_steps()
    offset, size = self.oldest % self.capacity, self.end - self.oldest
    uniform = rng.random(math.ceil(1.02 * count * size / self.num_steps) + 16)
    if kernels := optional.kernels():
      found = kernels.steps(uniform, self.columns.steps_to_end, offset, size)
    else:
      found = (uniform * size).astype(np.int64) + offset
      found -= self.capacity * (found >= self.capacity)
      found = found[self.columns.steps_to_end.take(found) > 0]
    if len(found) < count:
      return np.append(found, self.draw(rng, count - len(found)))
    return found[:count]

  def episodes_of(self, start: np.ndarray, wanted: np.ndarray) -> Any:
    """Describes the `wanted` steps that have a real next observation.

    Returns:
      Four arrays [E]: which of `start` they are; the first frame of their
      episode; its usable steps; and their time in it.
    """
    _, _, time, to_end, filler = self.columns
    if kernels := optional.kernels():
      return kernels.episodes(start, wanted, time, to_end, filler)
    usable = to_end.take(start) - filler.take(start)
    which = (wanted & (usable > 0)).nonzero()[0]
    start = start.take(which)
    time = time.take(start).astype(np.int64)
    return which, start - time, time + usable.take(which), time

  def require_steps(self) -> None:
    if not self.num_steps:
      raise errors.InputError(
        'There is nothing to sample: an episode is stored only when it has '
        'ended. Collect a whole episode first.'
      )

  def episodes(self) -> Episodes:
    """Returns a copy of all that is stored, oldest first."""
    rows = nest.take(self.columns, self.positions())
    first = rows.time == 0
    if self.infos:
      rows.extras['infos'] = nest.take(self.infos, self.positions())
    return Episodes(
      rows.frames,
      rows.steps_to_end[first] + 1,
      extras=rows.extras,
      facts={'filler': rows.filler[first]},
    )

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


def _zeros(shape: tuple[int, int]) -> np.ndarray:
  """Returns bytes on huge pages, where a random row is much quicker to find."""
  if math.prod(shape) < 4 << 20 or not hasattr(mmap, 'MADV_HUGEPAGE'):
    return np.zeros(shape, np.uint8)
  memory = mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE)
  with contextlib.suppress(OSError):  # The system may have none.
    memory.madvise(mmap.MADV_HUGEPAGE)
  return np.ndarray(shape, np.uint8, memory)


def _blank(like: np.ndarray, count: int) -> np.ndarray:
  if like.dtype.kind in 'OSU':
    return np.full((count, *like.shape[1:]), b'', object)
  return np.zeros((count, *like.shape[1:]), like.dtype)
