"""`Episodes`, the one data type."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, growing, hashing, nest, ranges
from relabel.episodes import fragments as fragments_lib
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import FIRST, LAST, MID, Frames

# Facts that all episodes have, besides `id` and `source_id`, with defaults.
_DEFAULT_FACTS = {
  'task': np.int64(-1),
  'filler': np.False_,
  'headless': np.False_,
  'imagined': np.False_,
}
# The fact that marks episodes whose source held no rewards.
UNSCORED = 'unscored'
_STANDARD_FACTS = ('id', 'source_id', *_DEFAULT_FACTS)


def _field(name: str) -> Any:
  return property(
    lambda self: getattr(self.frames, name), doc=f'`frames.{name}`.'
  )


class Episodes:
  """Whole episodes, end to end in flat NumPy columns.

  An episode of T steps has T + 1 frames. The last is its boundary, which holds
  the final observation. Treat the arrays as read-only: slices and transforms
  share them. `len` counts episodes, and an integer, a slice, a list or a mask
  in brackets selects some.

  Attributes:
    frames: The fields of a `Trajectory`, each [num_frames, ...]. They are also
      attributes of their own, as in `episodes.reward`.
    lengths: [episodes], the number of frames in each episode.
    extras: Columns [num_frames, ...] that no policy sees.
    facts: Columns [episodes, ...]. Always there are `id`; `source_id`, that of
      the original that a copy stems from (else its own); `task`, -1 if
      unknown; `filler`, whether the final observation only repeats the one
      before; `headless`, whether earlier steps are missing; and `imagined`.
    fragments: How many fragments of each kind were met in the source.
  """

  step_type = _field('step_type')
  observation = _field('observation')
  action = _field('action')
  policy_info = _field('policy_info')
  next_step_type = _field('next_step_type')
  reward = _field('reward')
  discount = _field('discount')

  frames: Frames
  lengths: np.ndarray
  extras: dict[str, nest.Nest]
  facts: dict[str, np.ndarray]
  fragments: collections.Counter[str]

  def __init__(
    self,
    frames: Any,
    lengths: Any,
    *,
    extras: Mapping[str, nest.Nest] | None = None,
    facts: Mapping[str, Any] | None = None,
    fragments: Mapping[str, int] | None = None,
  ) -> None:
    """Checks and wraps whole episodes. For anything else, `from_trajectory`."""
    self.frames = frames_lib.as_frames(frames)
    self.lengths = _check_lengths(lengths)
    self.extras = nest.to_numpy(dict(extras or {}))
    self.facts = complete_facts(facts or {}, len(self.lengths))
    self.fragments = collections.Counter(fragments or {})
    frames_lib.check_columns(self.frames, (self.num_frames,), 'frame')
    frames_lib.check_columns(
      {'extras': self.extras}, (self.num_frames,), 'frame'
    )
    frames_lib.check_columns({'facts': self.facts}, (len(self),), 'episode')
    self._check_step_types()

  @classmethod
  def from_trajectory(
    cls,
    frames: Any,
    *,
    last_step: Any = None,
    extras: Mapping[str, nest.Nest] | None = None,
    boundary_terminates: bool = False,
  ) -> Episodes:
    """Cuts frames into episodes, by the rules for fragments.

    Args:
      frames: A `Trajectory` of arrays or tensors, [time, ...] or [rows, time,
        ...]; or a list of the frames that a driver gave to an observer.
      last_step: The `TimeStep` after the last frame. It closes open episodes.
      extras: More columns, with the same outer shape as the frames.
      boundary_terminates: Reads discount 0 on a boundary frame as a termination
        of the step before it.

    Returns:
      The episodes of each row in turn, in arrays of their own.
    """
    columns = (
      _stack(frames)
      if isinstance(frames, list)
      else frames_lib.as_frames(frames)
    )
    outer = columns.step_type.shape
    if len(outer) not in (1, 2):
      raise errors.InputError(
        f'step_type has shape {outer}. Pass frames of shape [time] or [rows, '
        'time], or a list of single frames.'
      )
    more = nest.to_numpy(dict(extras or {}))
    frames_lib.check_columns(columns, outer, 'frame')
    frames_lib.check_columns({'extras': more}, outer, 'frame')
    row_lengths = np.full(outer[0] if len(outer) == 2 else 1, outer[-1])
    total = int(row_lengths.sum())
    columns, more = nest.map(
      lambda leaf: leaf.reshape(total, *leaf.shape[len(outer) :]),
      (columns, more),
    )
    return from_split(
      fragments_lib.split(
        columns,
        row_lengths,
        extras=more,
        last_step=last_step,
        boundary_terminates=boundary_terminates,
      )
    )

  @classmethod
  def concatenate(cls, parts: Iterable[Episodes]) -> Episodes:
    """Joins episodes that have the same fields, extras and facts."""
    parts = list(parts)
    if not parts:
      raise errors.InputError('There is nothing to join: pass some Episodes.')
    if len(parts) == 1:
      return parts[0]
    joined = nest.concatenate(
      [
        {**part.frames._asdict(), 'extras': part.extras, 'facts': part.facts}
        for part in parts
      ]
    )
    return unchecked(
      Frames(*[joined[name] for name in Frames._fields]),
      np.concatenate([part.lengths for part in parts]),
      joined['extras'],
      joined['facts'],
      sum((part.fragments for part in parts), collections.Counter()),
    )

  def to_trajectory(self) -> Any:
    """Returns a `Trajectory` of arrays [num_frames, ...]. Loads TensorFlow."""
    return frames_lib.as_trajectory(self.frames)

  def replace(self, **changes: Any) -> Episodes:
    """Returns the episodes with other `Trajectory` fields, extras or facts.

    The standard facts, such as `id` and `filler`, stay unless they are given.
    """
    extras = changes.pop('extras', self.extras)
    facts = {name: self.facts[name] for name in _STANDARD_FACTS}
    facts.update(changes.pop('facts', self.facts))
    return Episodes(
      self.frames._replace(**changes),
      self.lengths,
      extras=extras,
      facts=facts,
      fragments=self.fragments,
    )

  def renumbered(self, first_id: int = 0) -> Episodes:
    """Returns the episodes as sources of their own, with ids that count up."""
    ids = np.arange(first_id, first_id + len(self))
    facts = {**self.facts, 'id': ids, 'source_id': ids}
    return unchecked(
      self.frames, self.lengths, self.extras, facts, self.fragments
    )

  @functools.cached_property
  def num_frames(self) -> int:
    """The frames of all episodes, boundaries included."""
    return int(self.lengths.sum())

  @functools.cached_property
  def starts(self) -> np.ndarray:
    """[episodes], the position of each episode's first frame."""
    return ranges.starts(self.lengths)

  @functools.cached_property
  def boundaries(self) -> np.ndarray:
    """[episodes], the position of each episode's boundary frame."""
    return self.starts + self.lengths - 1

  def __len__(self) -> int:
    return len(self.lengths)

  def __iter__(self) -> Iterator[Episodes]:
    return (self[i] for i in range(len(self)))

  def __getitem__(self, key: Any) -> Episodes:
    """Selects episodes by an integer, a slice, integers or a mask."""
    if isinstance(key, int | np.integer):
      position = range(len(self))[int(key)]
      key = slice(position, position + 1)
    elif not isinstance(key, slice):
      key = np.asarray(key) if len(key) else slice(0)
    lengths = self.lengths[key]
    columns = (self.frames, self.extras)
    if isinstance(key, slice) and key.step in (None, 1):
      start = self.starts[key.indices(len(self))[0]] if len(lengths) else 0
      rows = slice(start, start + lengths.sum())
      frames, extras = nest.map(lambda column: column[rows], columns)
    else:
      index = ranges.spans(self.starts[key], lengths)
      frames, extras = nest.take(columns, index)
    facts = nest.map(lambda column: column[key], self.facts)
    return unchecked(frames, lengths, extras, facts)

  def __repr__(self) -> str:
    types = nest.row_types(self.frames).items()
    fields = ', '.join(f'{name}: {kind}' for name, kind in types)
    return f'<{len(self):,} episodes, {self.num_frames:,} frames; {fields}>'

  def _check_step_types(self) -> None:
    expected = np.full(self.num_frames, MID)
    expected[self.starts] = FIRST
    expected[self.boundaries] = LAST
    if self.discount.ndim != 1 or not (
      np.array_equal(self.step_type, expected)
      and np.array_equal(
        np.delete(self.next_step_type, self.boundaries, axis=0),
        np.delete(expected, self.starts),
      )
    ):
      raise errors.InputError(
        'The step types must run FIRST, MID, ..., LAST within each of the '
        'given lengths, with one discount a frame. `Episodes.from_trajectory` '
        'takes frames that hold fragments.'
      )


def unchecked(
  frames: Frames,
  lengths: np.ndarray,
  extras: dict[str, nest.Nest],
  facts: dict[str, np.ndarray],
  fragments: Mapping[str, int] | None = None,
) -> Episodes:
  """Wraps arrays that are known to be whole episodes with complete facts."""
  result = Episodes.__new__(Episodes)
  result.frames, result.lengths = frames, lengths
  result.extras, result.facts = extras, facts
  result.fragments = collections.Counter(fragments)
  return result


def from_split(split: fragments_lib.Split, first_id: int = 0) -> Episodes:
  """Wraps the result of `fragments.split`, with ids from `first_id` on."""
  count = len(split.lengths)
  facts = {'id': np.arange(first_id, first_id + count), **split.facts}
  return unchecked(
    split.frames,
    split.lengths,
    split.extras,
    complete_facts(facts, count),
    split.fragments,
  )


def in_shard(episodes: Episodes, shard: int) -> Episodes:
  """Gives one of several inputs ids that differ from the others'."""
  facts = episodes.facts
  ids = {name: hashing.mix(shard, facts[name]) for name in ('id', 'source_id')}
  return unchecked(
    episodes.frames,
    episodes.lengths,
    episodes.extras,
    {**episodes.facts, **ids},
    episodes.fragments,
  )


def chunks_of(episodes: Any) -> Iterator[Episodes]:
  """Yields `episodes` itself if it is `Episodes`, or else the chunks in it."""
  single = isinstance(episodes, Episodes | str) or hasattr(episodes, '_fields')
  many = isinstance(episodes, Iterable) and not single
  for chunk in episodes if many else [episodes]:
    if not isinstance(chunk, Episodes):
      raise errors.InputError(
        f'Expected Episodes, but got a {type(chunk).__name__}. Get them from '
        '`load`, `read_episodes` or `Episodes.from_trajectory`.'
      )
    yield chunk


def join(chunks: Iterable[Episodes]) -> Episodes:
  """Does `Episodes.concatenate` on like chunks, without holding them all."""
  first, met = None, collections.Counter[str]()
  columns: dict[str, growing.Column] = {}
  for chunk in chunks:
    fields = (chunk.frames, chunk.lengths, chunk.extras, chunk.facts)
    first = first or nest.map(lambda column: column[:0].copy(), fields)
    met.update(chunk.fragments)
    for name, rows in nest.named(fields).items():
      columns.setdefault(name, growing.Column()).append(rows)
  arrays = [column.finish() for column in columns.values()]
  frames, lengths, extras, facts = nest.pack(first, arrays)
  return unchecked(frames, lengths, extras, facts, +met)


def frame_bytes(episodes: Episodes) -> int:
  """Returns the size of one frame with its extras."""
  columns = nest.flatten((episodes.frames, episodes.extras))
  return sum(column[:1].nbytes for column in columns)


def _check_lengths(lengths: Any) -> np.ndarray:
  result = np.asarray(lengths)
  if result.ndim != 1 or (
    result.size and (result.dtype.kind not in 'iu' or result.min() < 2)
  ):
    raise errors.InputError(
      'lengths must be whole numbers of frames, each 2 or more: a step and '
      'the boundary frame.'
    )
  return result.astype(np.int64)


def complete_facts(
  facts: Mapping[str, Any], count: int
) -> dict[str, np.ndarray]:
  """Adds the standard facts that are missing, and checks those that aren't."""
  result = {name: np.asarray(column) for name, column in facts.items()}
  ids = result.setdefault('id', np.arange(count))
  result.setdefault('source_id', ids)
  for name, default in _DEFAULT_FACTS.items():
    if name not in result:
      result[name] = np.full(count, default)
  for name in _STANDARD_FACTS:
    dtype = _DEFAULT_FACTS.get(name, np.int64(0)).dtype
    column = result[name]
    if column.ndim != 1 or (column.size and column.dtype.kind not in 'biu'):
      raise errors.InputError(
        f'The fact {name!r} must be one {dtype} for each episode, not '
        f'{column.dtype}{list(column.shape)}. Give yours another name.'
      )
    result[name] = column.astype(dtype, copy=False)
  return result


def _stack(frames: list[Any]) -> Frames:
  """Stacks the frames that a driver delivered along a time axis."""
  if not frames:
    raise errors.InputError('The list of frames is empty: run a driver first.')
  each = [frames_lib.as_frames(frame) for frame in frames]
  joined = nest.concatenate([nest.map(lambda x: x[None], f) for f in each])
  if each[0].step_type.ndim:
    return nest.map(lambda column: column.swapaxes(0, 1), joined)
  return joined
