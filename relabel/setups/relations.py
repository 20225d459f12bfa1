"""Exact relations between the goal and columns, in one batch of episodes."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import nest
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, values

COPY = 'a copy or a multiple of the goal'
PADDED = 'a copy of the goal that starts as zeros'
OFFSET = 'an offset to the goal'
DISTANCE = 'the distance to the goal'
SQUARED = 'the squared distance to the goal'
DIRECTION = 'the direction to the goal'

# These limits bound the work on one batch.
_EPISODES, _FRAMES, _BYTES = 32, 384, 2**22
_COLUMNS, _PAIRED_COLUMNS, _CANDIDATES = 4096, 256, 16
_PART_SIZE, _SINGLE_ENTRIES = 1024, 16
# So many frames at the start of an episode may be a stack's padding.
_PADDING = 16


class Relation(NamedTuple):
  """Says that the columns from `start` on are `scale` times a `kind`.

  Attributes:
    kind: A function of the goal, such as `OFFSET`.
    entries: The entries of the goal that it reads.
    start: The first column.
    scale: The factor.
    origin: For an offset that is not from the achieved goal, the first column
      of the position that it is from.
  """

  kind: str
  entries: range
  start: int
  scale: float
  origin: int | None = None

  @property
  def columns(self) -> range:
    size = 1 if self.kind in (DISTANCE, SQUARED) else len(self.entries)
    return range(self.start, self.start + size)


@dataclasses.dataclass
class Table:
  """N frames as float64: the goals [N, G], and all vector fields [N, W]."""

  goal: np.ndarray
  achieved: np.ndarray
  columns: np.ndarray
  rounding: float

  @functools.cached_property
  def telling(self) -> np.ndarray:
    """[N, G], where a goal's entry is neither zero nor about achieved."""
    size = np.abs(self.goal)
    apart = np.abs(self.goal - self.achieved) > 5e-3 * size
    return apart & (size > 1e-6)

  def function(
    self, kind: str, entries: range, origin: int | None = None
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns a function's values, and the size that their rounding goes by."""
    goal = self.goal[:, entries.start : entries.stop]
    if kind in (COPY, PADDED):
      return goal, np.abs(goal)
    other = self.achieved[:, entries.start : entries.stop]
    if origin is not None:
      other = self.columns[:, origin : origin + len(entries)]
    gap, size = goal - other, np.abs(goal) + np.abs(other)
    if kind == OFFSET:
      return gap, size
    length = np.linalg.norm(gap, axis=1, keepdims=True)
    size = np.linalg.norm(size, axis=1, keepdims=True)
    if kind == DISTANCE:
      return length, size
    if kind == SQUARED:
      return length**2, 2 * size * (length + self.rounding * size)
    length = np.maximum(length, 1e-30)
    return gap / length, 2 * (size + 1) / length

  def fits(self, relation: Relation, slack: Any = 0) -> np.ndarray:
    """Says where each column obeys a relation, to within rounding and slack."""
    kind, entries, start, scale, origin = relation
    value, size = self.function(kind, entries, origin)
    error = self.columns[:, start : start + value.shape[1]] - scale * value
    return np.abs(error) <= self.rounding * abs(scale) * size + slack


class Batch:
  """Some frames of each episode, as stored and under another goal.

  Attributes:
    observation: The frames; of a stack, the newest.
    rewritten: The same after `set_goal`, with other goals.
    episode: [N], which episode each frame is from.
    time: [N], its place in that episode.
    goals: The desired goals, as a list of their parts.
    reached: The same for the achieved goals.
    parts: For each small part of the goal, its entries in the tables.
    entry: For each entry in the tables, its place in the flattened goal.
    places: For each column in the tables, its key and its place there.
    old: The table of `observation`.
    new: The table of `rewritten`.
  """

  def __init__(self, episodes: Episodes, layout: layouts.Layout) -> None:
    observation = episodes.observation
    while isinstance(layout, layouts.StackedLayout):
      observation, layout = layout.newest(observation), layout.layout
    self._choose(episodes, observation, layout)
    self.goals = _parts(layout.desired(self.observation))
    self.reached = _parts(layout.achieved(self.observation))
    # Each frame gets the goal that it or the frame before it achieved.
    donor = np.arange(len(self.time)) // 2 * 2
    pairs = zip(self.reached, self.goals, strict=True)
    new = [reached[donor].astype(goal.dtype) for reached, goal in pairs]
    self.rewritten = layouts.set_goal(
      layout,
      nest.map(np.copy, self.observation),
      nest.pack(values.convert(layout.desired(self.observation)), new),
    )
    self.parts: list[range] = []
    self.entry: list[int] = []
    self.goal_size = 0
    for size in map(_size, self.goals):
      if 0 < size <= _PART_SIZE:
        self.parts.append(range(len(self.entry), len(self.entry) + size))
        self.entry += range(self.goal_size, self.goal_size + size)
      self.goal_size += size
    self.places: list[tuple[str | None, int]] = []
    arrays = fields(self.observation)
    for key, x in sorted(arrays.items(), key=lambda item: _size(item[1])):
      if x.ndim <= 2 and len(self.places) + _size(x) <= _COLUMNS:
        self.places += [(key, column) for column in range(_size(x))]
    self.old = self._table(self.observation, self.goals)
    self.new = self._table(self.rewritten, new)

  def _choose(
    self, episodes: Episodes, observation: nest.Nest, layout: layouts.Layout
  ) -> None:
    size = sum(x[:1].nbytes for x in nest.flatten(observation))
    most = max(min(_FRAMES, _BYTES // max(size, 1)), 8)
    lengths = episodes.lengths[: min(_EPISODES, most // 4)]
    count = np.minimum(lengths, most // len(lengths))
    episode = np.arange(len(lengths)).repeat(count)
    rank = np.arange(len(episode)) - (count.cumsum() - count)[episode]
    time = rank * (lengths - 1)[episode] // (count - 1)[episode]
    observation = nest.take(observation, episodes.starts[episode] + time)
    # A goal of zeros that a real goal follows is the padding of a stack.
    goals = _parts(layout.desired(observation))
    real = np.any([values.flat(x).any(axis=1) for x in goals], axis=0)
    real |= ~real[count.cumsum() - 1][episode] | (time >= _PADDING)
    self.observation = nest.take(observation, np.flatnonzero(real))
    self.episode, self.time = episode[real], time[real]

  def _table(self, observation: nest.Nest, goals: list[np.ndarray]) -> Table:
    arrays = fields(observation)
    vectors = [arrays[key] for key, column in self.places if not column]
    floats = [x.dtype for x in vectors + goals if x.dtype.kind == 'f']
    rounding = max(np.finfo(x).eps for x in [np.dtype(np.float32), *floats])
    goal, achieved = (
      self._joined([x for x in each if _size(x) <= _PART_SIZE])
      for each in (goals, self.reached)
    )
    return Table(goal, achieved, self._joined(vectors), 4 * float(rounding))

  def _joined(self, arrays: list[np.ndarray]) -> np.ndarray:
    nothing = np.empty((len(self.time), 0))
    return np.concatenate([nothing, *map(values.flat, arrays)], 1, dtype=float)

  def groups(self) -> list[range]:
    """Returns the sets of the goal's entries that a relation may read."""
    every = range(len(self.entry))
    singles = [range(i, i + 1) for i in every[: _SINGLE_ENTRIES + 1]]
    singles *= len(every) <= _SINGLE_ENTRIES
    return [x for x in dict.fromkeys([every, *self.parts, *singles]) if x]

  def is_part(self, entries: range) -> bool:
    """Says whether `entries` are the whole goal, or a whole array of it."""
    return entries in self.parts or len(entries) == len(self.entry)

  @functools.cached_property
  def first(self) -> np.ndarray:
    """[N], the position of the first frame of each frame's episode."""
    return self.episode.searchsorted(self.episode)

  @functools.cached_property
  def achieved_columns(self) -> np.ndarray:
    """[W], which columns always equal one entry of the achieved goal."""
    return self._equal(self.old.columns, self.old.achieved)

  @functools.cached_property
  def goal_columns(self) -> np.ndarray:
    """[W], the columns that the layout copies an entry of the goal to."""
    return self._equal(
      np.vstack([self.old.columns, self.new.columns]),
      np.vstack([self.old.goal, self.new.goal]),
    )

  def _equal(self, columns: np.ndarray, others: np.ndarray) -> np.ndarray:
    known = {x.tobytes() for x in _single(others.T)}
    return np.array([x.tobytes() in known for x in _single(columns.T)], bool)

  def relations(self, entries: range) -> Iterator[Relation]:
    """Yields the relations to `entries` of the goal that every frame obeys."""
    kinds = [COPY, OFFSET]
    if self.is_part(entries):
      kinds += [PADDED, DISTANCE, SQUARED] + [DIRECTION] * (len(entries) > 1)
    for kind in kinds:
      yield from filter(self._holds, self._candidates(kind, entries))
    yield from filter(self._holds, self._pairs(entries))

  def _candidates(self, kind: str, entries: range) -> list[Relation]:
    """Fits a scale at the clearest frame, and screens by a few more frames."""
    table = self.old
    value, size = table.function(kind, entries)
    count = table.columns.shape[1] - value.shape[1] + 1
    clear = np.abs(value) / (size + 1e-30) + self.time[:, None] * 1e-9
    telling = table.telling[:, entries.start : entries.stop]
    if kind in (DISTANCE, SQUARED):
      telling = telling.any(axis=1, keepdims=True)
    row, entry = np.unravel_index((clear * telling).argmax(), value.shape)
    if count < 1 or not value[row, entry]:
      return []
    scale = table.columns[row, entry : entry + count] / value[row, entry]
    start = np.flatnonzero(np.abs(scale) > 1e-6)
    for i in [row] if kind == PADDED else [0, -1, len(value) // 2, row]:
      stored = table.columns[i, start[:, None] + np.arange(value.shape[1])]
      error = np.abs(stored / scale[start, None] - value[i])
      start = start[(error <= 50 * table.rounding * size[i]).all(axis=1)]
    start = start[np.argsort(np.abs(np.log(np.abs(scale[start]))))]
    found = []
    for first in start[:_CANDIDATES].tolist():
      best = scale[first]
      if kind != PADDED:
        stored = table.columns[:, first : first + value.shape[1]]
        weight = value / (size + 1e-30) ** 2
        best = (weight * stored).sum() / (weight * value).sum()
      if abs(abs(best) - 1) < 50 * table.rounding:
        best = np.sign(best)
      if best and np.isfinite(best) and (kind != PADDED or best == 1):
        found.append(Relation(kind, entries, first, float(best)))
    return found

  def _pairs(self, entries: range) -> list[Relation]:
    """Screens for two runs of columns whose sum or difference is the goal."""
    table, size = self.old, len(entries)
    entry = table.telling[:, entries.start : entries.stop].sum(axis=0).argmax()
    free = self._movers[self._movers >= entry]
    free = free[free - entry + size <= table.columns.shape[1]]
    found = []
    for scale in (1.0, -1.0):
      offset, origin = (x.ravel() for x in np.meshgrid(free, free))
      for i in (-1, len(self.time) // 2, 0):
        row, goal = table.columns[i], table.goal[i, entries.start + entry]
        error = np.abs(row[origin] + scale * row[offset] - goal)
        near = error <= table.rounding * (np.abs(row[origin]) + abs(goal))
        offset, origin = offset[near], origin[near]
      pairs = np.stack([offset, origin], 1)[:_CANDIDATES] - entry
      found += [
        Relation(OFFSET, entries, a, scale, b)
        for a, b in pairs.tolist()
        if abs(a - b) >= size
      ]
    return found

  @functools.cached_property
  def _movers(self) -> np.ndarray:
    """The columns that change within an episode, and hold neither goal."""
    columns = self.old.columns
    moves = (columns != columns[self.first]).any(axis=0)
    moves &= ~self.achieved_columns & ~self.goal_columns
    return np.flatnonzero(moves)[:_PAIRED_COLUMNS]

  def kept(self, relation: Relation) -> np.ndarray:
    """Says which of a relation's columns obey it under the new goals too."""
    _, size = self.old.function(
      relation.kind, relation.entries, relation.origin
    )
    slack = 1e-4 * abs(relation.scale) * np.median(size, axis=0)
    slack = slack + self.old.rounding * abs(relation.scale) * size
    return self.new.fits(relation, slack).all(axis=0)

  def _holds(self, relation: Relation) -> bool:
    kind, entries, columns = relation.kind, relation.entries, relation.columns
    telling = self.old.telling[:, entries.start : entries.stop].any(axis=0)
    taken = self.achieved_columns[columns] | self.goal_columns[columns]
    if (taken & telling).any():
      return False
    fits = self.old.fits(relation).all(axis=1)
    if kind != PADDED:
      return bool(fits.all())
    blank = ~self.old.columns[:, columns].any(axis=1) & (self.time < _PADDING)
    follows = np.r_[False, fits[:-1] & (np.diff(self.episode) == 0)]
    return bool((fits | blank & ~follows).all())


def fields(observation: nest.Nest) -> dict[str | None, np.ndarray]:
  """Returns the arrays of numbers, by the keys that `OffsetLayout` takes."""
  single = isinstance(observation, np.ndarray)
  arrays = nest.named(observation).items()
  return {None if single else k: x for k, x in arrays if x.dtype.kind in 'biuf'}


def _parts(goals: values.Goals) -> list[np.ndarray]:
  return values.parts(values.convert(goals))


def _size(array: np.ndarray) -> int:
  return math.prod(array.shape[1:])


def _single(array: np.ndarray) -> np.ndarray:
  return np.ascontiguousarray(array, np.float32)
