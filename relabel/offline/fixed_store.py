"""A `Store` over episodes that stay where they are, in memory or in files."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.goals import labels
from relabel.goals import source as source_lib
from relabel.sampling import store as store_lib
from relabel.sampling import store_source


def index(parts: list[Episodes], unsafe_key: labels.Key | None = None) -> Any:
  """Returns the `index_columns` of all parts; none if no frame is unsafe."""
  if unsafe_key is None and all(
    labels.crashes(part.extras) is None for part in parts
  ):
    return {}
  sources = (source_lib.EpisodeSource(x, None, unsafe_key) for x in parts)
  return nest.concatenate(
    [store_source.index_columns(source, always=True) for source in sources]
  )


class Joined:
  """Columns end to end, which are read by positions and never copied whole."""

  def __init__(self, parts: Iterable[np.ndarray]) -> None:
    self._parts = list(parts)
    sizes = np.array([part.shape[0] for part in self._parts])
    self._starts = ranges.starts(sizes)
    self.dtype = np.result_type(*{part.dtype for part in self._parts})
    self.shape = (int(sizes.sum()), *self._parts[0].shape[1:])

  def __getitem__(self, index: np.ndarray) -> np.ndarray:
    flat = index.ravel() % self.shape[0]
    result = np.empty((len(flat), *self.shape[1:]), self.dtype)
    owner = self._starts.searchsorted(flat, side='right') - 1
    order = owner.argsort()
    used, begin = np.unique(owner[order], return_index=True)
    for part, rows in zip(used, np.split(order, begin[1:]), strict=False):
      local = flat[rows] - self._starts[part]
      result[rows] = nest.take_rows(self._parts[part], local)
    return result.reshape(index.shape + self.shape[1:])


def join(parts: list[nest.Nest]) -> nest.Nest:
  """Joins nests of columns with the same names, without reading them."""
  if len(parts) == 1:
    return parts[0]
  named = list(map(nest.named, parts))
  columns = [Joined(each[name] for each in named) for name in named[0]]
  return nest.pack(parts[0], columns)


class FixedStore(store_lib.Store):
  """Is always full, and can only be read. It takes 12 bytes a frame.

  Args:
    parts: Episodes with the same fields.
    index: Their `store_source.index_columns`, if any.

  Attributes:
    like: No frames, in their nests and types.
    lengths: Those of all the episodes.
  """

  def __init__(self, parts: list[Episodes], index: Any = None) -> None:
    self.lengths = lengths = np.concatenate([part.lengths for part in parts])
    filler = np.concatenate([part.facts['filler'] for part in parts])
    self.capacity = self.num_frames = self.end = int(lengths.sum())
    self.oldest, self.num_steps = 0, self.end - len(lengths)
    # Both count by one within an episode. No temporary is larger than they are.
    time, to_end, is_filler = store_lib.blank_index(self.end)
    time[:], is_filler[:] = 1, filler.repeat(lengths)
    starts = ranges.starts(lengths)
    time[starts] = 1 - np.append(1, lengths[:-1])
    to_end[:], to_end[starts] = -1, lengths - 1
    for column in (time, to_end):
      column.cumsum(out=column)
    self.parts = [part.frames for part in parts]
    self.lock = contextlib.nullcontext()  # Nothing ever writes to it.
    self._starts, frames = starts, join(self.parts)
    self.columns = store_lib.Rows(frames, index or {}, time, to_end, is_filler)
    infos = [part.extras.get('infos') for part in parts]
    self.infos = join(infos) if isinstance(infos[0], dict) else {}
    self.like = nest.take(frames, np.arange(0))
    self.row_bytes = sum(
      math.prod(leaf.shape[1:]) * leaf.dtype.itemsize
      for leaf in nest.flatten(self.like)
    )

  def first_ids(self) -> np.ndarray:
    return self._starts
