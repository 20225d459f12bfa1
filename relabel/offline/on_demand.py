"""Columns that stay in their files until they are read, such as videos."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import nest
from relabel.episodes.episodes import Episodes

# While a thread makes a batch, this holds the rows that each `ReadOnce` has
# read for the batch, by their positions.
_ROWS_READ: contextvars.ContextVar[dict[Any, dict[int, Any]] | None] = (
  contextvars.ContextVar('rows_read', default=None)
)


class Batch:
  """Within this context, a `ReadOnce` keeps the rows that it has read."""

  def __enter__(self) -> None:
    self._before = _ROWS_READ.set({})

  def __exit__(self, *error: object) -> None:
    _ROWS_READ.reset(self._before)


def is_costly(column: Any) -> bool:
  """Says whether a column decodes its rows as they are read. Text is cheap."""
  return not hasattr(column, 'flags') and not column.dtype.hasobject


class ReadOnce:
  """A column that computes each distinct row only once for a batch.

  Args:
    read: Returns the rows at ascending, distinct positions.
    like: Has the column's `shape` and `dtype`.
  """

  def __init__(self, read: Callable[[np.ndarray], Any], like: Any) -> None:
    self._read, self.shape, self.dtype = read, like.shape, like.dtype

  def __getitem__(self, index: Any) -> np.ndarray:
    if isinstance(index, slice):
      index = np.arange(*index.indices(self.shape[0]))
    batch = _ROWS_READ.get()
    known = {} if batch is None else batch.setdefault(self, {})
    positions = np.ravel(index).tolist()
    if new := sorted(set(positions) - known.keys()):
      known.update(zip(new, self._read(np.array(new)), strict=True))
    result = np.empty((len(positions), *self.shape[1:]), self.dtype)
    for row, position in enumerate(positions):
      result[row] = known[position]
    return result.reshape(np.shape(index) + self.shape[1:])


def read_once(episodes: Episodes) -> Episodes:
  """Returns the episodes with each costly column as a `ReadOnce`."""

  def wrapped(column: Any) -> Any:
    return ReadOnce(column.__getitem__, column) if is_costly(column) else column

  return _edited(episodes, lambda field: nest.map(wrapped, field))


def has_costly(episodes: Episodes) -> bool:
  columns = nest.flatten((episodes.observation, episodes.extras))
  return any(map(is_costly, columns))


def without_costly(episodes: Episodes) -> Episodes:
  """Leaves the costly columns out of the observation and the extras."""

  def cheap(field: nest.Nest) -> nest.Nest:
    if isinstance(field, Mapping):
      kept = {key: cheap(value) for key, value in field.items()}
      return {key: value for key, value in kept.items() if value is not None}
    return None if any(map(is_costly, nest.flatten(field))) else field

  return _edited(episodes, cheap)


def _edited(episodes: Episodes, edit: Callable[[Any], Any]) -> Episodes:
  frames = episodes.frames._replace(observation=edit(episodes.observation))
  return episodes_lib.unchecked(
    frames, episodes.lengths, edit(episodes.extras), episodes.facts
  )
