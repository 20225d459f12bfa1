"""Holds the open episodes of environments that step together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames

_MAX_STEPS = 100_000
_FIRST_SIZE = 16
_FACTS = episodes_lib.complete_facts({}, 1)


def as_array(value: Any) -> np.ndarray:
  """Converts a number, a list, or an array of NumPy, PyTorch or JAX."""
  if hasattr(value, 'detach'):  # It may have a gradient, or be on a GPU.
    value = value.detach().cpu()
  elif isinstance(value, list) and value and hasattr(value[0], 'detach'):
    value = [as_array(part) for part in value]
  return np.asarray(value)


def _template(name: str, space: Any) -> nest.Nest:
  """Returns a nest with a [0, ...] array for each leaf of a space."""
  parts = getattr(space, 'spaces', None)
  if isinstance(space, Mapping):
    return {key: _template(f'{name}/{key}', x) for key, x in space.items()}
  if isinstance(space, Sequence) and parts is not None:
    return tuple(_template(f'{name}/{i}', x) for i, x in enumerate(parts))
  if space.shape is None or space.dtype is None:
    raise errors.InputError(
      f"The {name} can't be stored, because its space, {space}, has no fixed "
      'shape. Wrap the environment to remove it, or to make it an array.'
    )
  return np.zeros((0, *space.shape), space.dtype)


def _paths(template: nest.Nest) -> Iterator[tuple[Any, ...]]:
  """Yields the keys that lead to each leaf, in the order of `nest.flatten`."""
  if isinstance(template, np.ndarray):
    yield ()
    return
  keys = (
    sorted(template) if isinstance(template, dict) else range(len(template))
  )
  for key in keys:
    yield from ((key, *path) for path in _paths(template[key]))


class Field:
  """The history of one nest, as an array [time, rows, ...] for each leaf.

  Args:
    name: What messages call the field.
    template: A nest of arrays [0, ...], which gives dtypes and shapes.
    outer: The batch shape of values: () for a single environment, or (rows,).
  """

  def __init__(
    self, name: str, template: nest.Nest, outer: tuple[int, ...]
  ) -> None:
    self._name = name
    self._paths = list(_paths(template))
    numbers = [np.array(i) for i in range(len(self._paths))]
    self._numbers = nest.pack(template, numbers)
    self.columns: list[np.ndarray] = [
      np.zeros((0, *(outer or (1,)), *leaf.shape[1:]), leaf.dtype)
      for leaf in nest.flatten(template)
    ]
    shapes = [outer + column.shape[2:] for column in self.columns]
    self._places = list(zip(self._paths, shapes, strict=True))

  def put(self, time: int, value: Any) -> None:
    """Copies in the value of every row."""
    columns = self.columns
    for i, (path, shape) in enumerate(self._places):
      leaf = value
      for key in path:
        leaf = leaf[key]
      if not isinstance(leaf, np.ndarray) or leaf.shape != shape:
        leaf = self._shaped(leaf, path, shape)
      columns[i][time] = leaf

  def stack(self, values: Sequence[Any]) -> list[np.ndarray]:
    """Returns new leaves [len(values), ...] from the values of single rows."""
    result = []
    for path, column in zip(self._paths, self.columns, strict=True):
      shape = column.shape[2:]
      result.append(np.empty((len(values), *shape), column.dtype))
      for i, leaf in enumerate(values):
        for key in path:
          leaf = leaf[key]
        if not isinstance(leaf, np.ndarray) or leaf.shape != shape:
          leaf = self._shaped(leaf, path, shape)
        result[-1][i] = leaf
    return result

  def take(self, index: np.ndarray) -> list[np.ndarray]:
    """Returns new leaves, at positions `time * rows + row`."""
    return [
      x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]).take(index, axis=0)
      for x in self.columns
    ]

  def pack(self, leaves: list[np.ndarray]) -> nest.Nest:
    """Returns the leaves in the field's nest."""
    return nest.map(lambda number: leaves[number.item()], self._numbers)

  def move(self, start: int, stop: int, size: int) -> None:
    """Keeps only the times from start to stop, at the front of `size` times."""
    for i, old in enumerate(self.columns):
      if len(old) != size:
        self.columns[i] = np.zeros((size, *old.shape[1:]), old.dtype)
      kept = old[start:stop]
      self.columns[i][: len(kept)] = kept

  def _shaped(self, leaf: Any, path: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = as_array(leaf)
    if array.shape == shape:
      return array
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
      name = '/'.join(map(str, (self._name, *path)))
      raise errors.InputError(
        f'The {name} has shape {array.shape}, but {shape} was expected. Make '
        "it agree with the environment's spaces, at every step."
      )
    return array.reshape(shape)


class History:
  """The steps of each row since its episode began.

  All rows share one clock. A step writes its action, reward and infos at `now`
  and its observation at `now + 1`. The open episode of a row is the history
  from that row's start to `now`.

  Args:
    observation_space: The observation space of one environment.
    action_space: The action space of one environment.
    outer: () for a single environment, or (rows,).
    add: Gets the episodes that have ended.
    max_steps: Cuts an episode after this many steps; the rest is a new one.
  """

  def __init__(
    self,
    observation_space: Any,
    action_space: Any,
    outer: tuple[int, ...],
    add: Callable[[Episodes], Any],
    max_steps: int | None,
  ) -> None:
    self.observation, self.action = (
      Field(name, _template(name, space), outer)
      for name, space in [
        ('observation', observation_space),
        ('action', action_space),
      ]
    )
    self.reward = Field('reward', np.zeros(0, np.float32), outer)
    self._infos: dict[str, Field] = {}
    self._outer, self._add = outer, add
    self._stated = max_steps is not None
    self._limit = _MAX_STEPS
    if max_steps is not None:
      self._limit = errors.whole_number('max_episode_steps', max_steps)
    self.rows = np.arange(outer[0] if outer else 1)
    self.starts = np.zeros(len(self.rows), np.int64)
    self.now = 0
    self.due = 0  # Until `now` gets here, `tidy` has nothing to do.
    self.ended: list[Episodes] = []  # They are waiting for `deliver`.
    self._size = self._next_id = 0
    self.tidy()

  def put_info(self, name: str, rows: Any, value: Any) -> None:
    """Copies in one info of some rows, from an array [len(rows), ...]."""
    array = as_array(value)
    if array.dtype.hasobject:  # As a vector environment batches np.bool_.
      array = np.array(array.tolist())
    if array.dtype.kind not in 'biuf':
      raise errors.InputError(
        f'The info {name!r} is {value!r:.80}. Name numbers or arrays of them.'
      )
    if name not in self._infos:
      # A 0 may well be followed by a 0.5.
      is_whole = array.dtype.kind in 'iu' and array.ndim == 1
      like = array[:0].astype(float if is_whole else array.dtype)
      self._infos[name] = Field(name, like, self._outer)
      self._infos[name].move(0, 0, self._size)
    column = self._infos[name].columns[0]
    if array.shape[1:] != column.shape[2:] or (
      array.dtype != column.dtype
      and column.dtype.kind != 'f'
      and (array.astype(column.dtype) != array).any()
    ):
      raise errors.InputError(
        f'The info {name!r} began as {column.dtype}{list(column.shape[2:])}, '
        f'but is now {array}. Return floats of one shape at every step.'
      )
    column[self.now, rows] = array

  def end(
    self,
    rows: np.ndarray,
    terminated: np.ndarray | None = None,
    final: list[np.ndarray] | None = None,
    *,
    back: int = 0,
  ) -> None:
    """Ends the open episodes of some rows, and starts their next ones now.

    Args:
      rows: The rows' numbers. A row with no step gives no episode.
      terminated: For each of the rows, whether its last step gets discount 0.
      final: Leaves [len(rows), ...] to take the place of the last observation.
      back: How many of the latest steps to leave out.
    """
    starts, stop = self.starts[rows], self.now - back
    self.starts[rows] = self.now
    if not len(rows):
      return
    if max(starts.tolist()) >= stop:
      kept = starts < stop
      if not kept.any():
        return
      rows, starts = rows[kept], starts[kept]
      terminated = None if terminated is None else terminated[kept]
      final = final and [leaf[kept] for leaf in final]
    width, count, lengths = len(self.rows), len(rows), stop + 1 - starts
    first: Any
    last: Any
    if count == 1:  # Usual, and integers index more quickly than arrays do.
      begin = starts.item() * width + rows.item()
      index = np.arange(begin, (stop + 1) * width, width)
      first, last = 0, len(index) - 1
    else:
      index = ranges.spans(starts, lengths) * width + rows.repeat(lengths)
      last = lengths.cumsum() - 1
      first = last + 1 - lengths
    observation = self.observation.take(index)
    for column, leaf in zip(observation, final or (), strict=False):
      column[last] = leaf[0] if count == 1 else leaf
    index[last] -= width  # A boundary frame repeats the step before it.
    kinds = np.full(len(index), MID, np.int32)
    next_kinds = kinds.copy()
    kinds[first], kinds[last] = FIRST, LAST
    next_kinds[last - 1], next_kinds[last] = LAST, FIRST
    (reward,) = self.reward.take(index)
    reward[last] = 0
    discount = np.ones(len(index), np.float32)
    if terminated is not None:
      discount[last - 1] = not terminated[0] if count == 1 else ~terminated
    frames = Frames(
      kinds,
      self.observation.pack(observation),
      self.action.pack(self.action.take(index)),
      (),
      next_kinds,
      reward,
      discount,
    )
    infos = {name: x.take(index)[0] for name, x in self._infos.items()}
    ids = np.arange(self._next_id, self._next_id + count)
    self._next_id += count
    facts = {name: column.repeat(count) for name, column in _FACTS.items()}
    facts['id'] = facts['source_id'] = ids
    extras = {'infos': infos} if infos else {}
    self.ended.append(episodes_lib.unchecked(frames, lengths, extras, facts))

  def tidy(self) -> None:
    """Cuts the episodes that are too long, and makes room for another step."""
    (long,) = (self.now - self.starts >= self._limit).nonzero()
    self.end(long)
    oldest = int(self.starts.min())
    if self.now + 1 >= self._size:
      used = self.now + 1 - oldest
      self._size = max(self._size, _FIRST_SIZE, 3 * used)
      fields = (self.observation, self.action, self.reward)
      for field in (*fields, *self._infos.values()):
        field.move(oldest, self.now + 1, self._size)
      self.starts -= oldest
      self.now, oldest = self.now - oldest, 0
    self.due = min(self._size - 1, oldest + self._limit)
    if len(long) and not self._stated:
      errors.warn(
        f'An episode has lasted {self._limit:,} steps, and was cut there. If '
        f'the task never resets, pass {errors.option("max_episode_steps")}.'
      )

  def deliver(self) -> None:
    """Hands over the episodes that have ended, in one call."""
    if self.ended:
      episodes, self.ended = Episodes.concatenate(self.ended), []
      self._add(episodes)
