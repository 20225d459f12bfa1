"""Gathers the frames that a driver delivers, one call a step, into episodes."""

import operator
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, matching, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.replay import infos as infos_lib

# With no stated limit, open episodes are cut when they reach either of these.
_MAX_STEPS = 100_000
_MAX_BYTES = 1 << 30
_TYPE = operator.attrgetter('dtype', 'shape')
# A row; a range of the history; whether to make its last frame a boundary.
_Span = tuple[int, int, int, bool]


class Collector:
  """Keeps a copy of the open episode of each environment.

  All rows advance together, so frames go into one history, a record a call. The
  open episode of a row is the history from that row's start on.

  Args:
    max_steps: Cuts an episode after this many steps; the rest is a new one.
    like: Frames in whose dtypes to keep those fields that can be cast to them,
      as a buffer's `add_batch` would.
    rows: The number of environments, if it is known.
    infos: Reads the infos to keep beside each frame, as `extras['infos']`.
    splitter: A `SplitOnGoalChange`, by which to end episodes early.

  Attributes:
    conforms: Whether the episodes have the nests and types of `like`.
    interrupted: Set it if a frame may be missing, to end the open episodes.
  """

  interrupted: bool
  _columns: list[np.ndarray]
  _starts: list[int]
  _end: int  # How much of the history is in use.
  _as_bytes: bool  # Whether a frame's bytes are a record of the history.
  _raw: bytes  # The bytes of the latest frame, if they were copied as such.
  _types: Any  # Those of the latest frame, which were checked.
  _match: matching.Matcher  # Knows frames with those types, and is quick.
  _expected: Any  # Its next step types, as a list.
  _all_mid: Any  # What those are in the middle of all episodes.
  _next_type: int  # Their position among the leaves.
  _first_cut: int  # Until the history is longer, no episode is cut.

  _before: Any

  def __init__(
    self,
    max_steps: int | None,
    like: Frames | None,
    rows: int | None = None,
    infos: infos_lib.Reader | None = None,
    splitter: Any = None,
  ) -> None:
    self._infos, self._splitter, self._rows = infos, splitter, rows
    if infos and like:  # Inside, infos travel as a part of the policy info.
      like = like._replace(policy_info=(like.policy_info,))
    self._like = like or ()
    self._stated = max_steps is not None
    self._limit = _MAX_STEPS
    if max_steps is not None:
      self._limit = errors.whole_number('max_episode_steps', max_steps)
    self._facts = episodes_lib.complete_facts({}, 1)
    self._reused: set[int] = set()  # Leaves that were changed in place.
    self.restore({})

  def observe(self, frame: Any, leaves: Any = None) -> Episodes | None:
    """Takes one frame of each row, and returns the episodes that it ends.

    Args:
      frame: A `Trajectory` of arrays or tensors, with or without a batch axis.
      leaves: If given, they take the place of the frame's own leaves.
    """
    if self.interrupted:
      cut = self.reset()
      self.observe(frame, leaves)  # Alone, it is no step.
      return cut
    if self._infos:
      frame = frames_lib.as_frames(
        nest.pack(frame, leaves) if leaves else frame
      )
      if (infos := self._infos(frame)) is None:
        return None
      frame = frame._replace(policy_info=(frame.policy_info, infos))
      leaves = None
    if leaves or (arrays := self._match(frame)) is None:
      arrays = tuple(map(np.asarray, leaves or nest.flatten(frame)))
      if (types := list(map(_TYPE, arrays))) != self._types:
        self._check(frame, arrays)
        self._types, self._match = types, matching.matcher(frame)
    # Usually the last frame's arrays are as they were, which is quick to see.
    if self._reused or not self._raw or b''.join(self._before) != self._raw:
      self._refuse_reuse(arrays)
    if self._end == len(self._history):
      self._make_room()
    end = self._end
    try:
      raw = b''.join(arrays) if self._as_bytes else b''  # type: ignore[arg-type]
    except TypeError:  # An array is not contiguous.
      raw = b''
    self._before, self._raw = arrays, raw
    if raw:  # Several times as fast as NumPy's assignment.
      at = end * len(raw)
      self._bytes[at : at + len(raw)] = raw
    else:
      self._history[end] = arrays
    kinds, expected = arrays[0].tolist(), self._expected
    self._expected = arrays[self._next_type].tolist()
    self._end = end + 1
    if kinds == expected == self._all_mid and end < self._first_cut:
      return None
    kinds = kinds if arrays[0].ndim else [kinds]
    return self._end_episodes(kinds) if end or LAST in kinds else None

  def ends_nothing(self, step_type: np.ndarray) -> bool:
    """Says whether a next frame of these types is sure to end no episode."""
    return (
      not self.interrupted
      and step_type.tolist() == self._expected
      and self._expected == self._all_mid
      and self._end < self._first_cut
    )

  def reset(self, last_step: Any = None) -> Episodes | None:
    """Ends all open episodes, with `last_step` or else as fragments."""
    episodes = None
    if min(self._starts) < self._end:
      if self.interrupted:
        last_step = None  # It may not follow the newest frame.
      if self._reused and self._end == 1:
        last_step = None  # No later frame has shown that this one is sound.
      if hasattr(last_step, '_replace'):
        observation = nest.to_numpy(last_step.observation)
        cast = self._cast({'observation': observation})
        last_step = last_step._replace(observation=nest.pack(observation, cast))
      spans = [(i, at, self._end, False) for i, at in enumerate(self._starts)]
      episodes = self._episodes(spans, last_step)
    self.restore({})  # Another batch size may follow.
    return episodes

  def snapshot(self) -> dict[str, Any]:
    """Returns the open episodes, as frames [rows, longest, ...] and sizes."""
    starts = np.array(self._starts)
    if not (longest := self._end - starts.min()):
      return {}
    time = np.minimum(starts[:, None] + np.arange(longest), self._end - 1)
    frames = self._frames(time, np.arange(len(starts))[:, None])
    cut = {'interrupted': True} if self.interrupted else {}
    return {'frames': frames, 'sizes': self._end - starts, **cut}

  def restore(self, snapshot: dict[str, Any]) -> None:
    """Takes what `snapshot` returned; with {}, drops the open episodes."""
    self.interrupted = True  # Until the last line.
    self._history, self._end, self._starts = np.zeros(0), 0, [0]
    self._types, self._expected, self._first_cut = None, None, 0
    self._raw, self._match = b'', matching.nothing
    self._before = ()  # The arrays of the latest frame, not copies.
    if snapshot:
      frames, sizes = Frames(*snapshot['frames']), snapshot['sizes']
      self._allocate(nest.map(lambda x: x[:, 0], frames), int(sizes.max()))
      end = len(self._history)
      starts = end - sizes
      time = np.maximum(np.arange(end)[:, None] - starts, 0)
      for column, x in zip(self._columns, nest.flatten(frames), strict=True):
        column[...] = x[np.arange(len(sizes)), time]
      self._end, self._starts = end, starts.tolist()
    self.interrupted = 'interrupted' in snapshot

  def _end_episodes(self, kinds: list[int]) -> Episodes | None:
    """Takes out the episodes that the newest frame ends or doesn't continue."""
    end, starts = self._end, self._starts.copy()
    expected = self._columns[self._next_type][end - 2].tolist()
    spans: list[_Span] = []
    whole, resets = True, 0
    for row, (kind, start) in enumerate(zip(kinds, starts, strict=True)):
      broken = start < end - 1 and (kind != expected[row] or kind == FIRST)
      if kind == LAST:
        spans.append((row, start, end, False))
        starts[row], whole = end, whole and not broken
      elif broken or end - start > self._limit:
        spans.append((row, start, end - broken, not broken))
        starts[row], whole = end - 1, False
        resets += broken and kind == FIRST and expected[row] != LAST
    if not self._stated and not whole and any(cut for *_, cut in spans):
      errors.warn(
        f'An episode has lasted {self._limit:,} steps, and was cut there. If '
        f'the task never resets, pass {errors.option("max_episode_steps")}.'
      )
    if self._splitter and end > 1:
      lag = int(self._splitter.late)
      before, after = (self._frames(end - back).observation for back in (2, 1))
      for row in self._splitter.ends_between(before, after).nonzero()[0]:
        if end - starts[row] > 1 + lag:
          spans.append((row, starts[row], end - lag, True))
          starts[row], whole = end - 1 - lag, False
    episodes = None
    if spans:
      episodes = self._episodes(spans, plain=whole and len(spans) == 1)
      if resets:
        episodes.fragments['reset'] += resets
    if min(starts) == end:
      end, starts = 0, [0] * len(starts)
    self._end, self._starts = end, starts
    self._first_cut = 0 if self._splitter else min(starts) + self._limit
    return episodes

  def _frames(self, *index: Any) -> Frames:
    return self._pack([column[index] for column in self._columns])

  def _episodes(
    self, spans: list[_Span], last_step: Any = None, plain: bool = False
  ) -> Episodes:
    """Copies spans out. A `plain` one is alone, unbroken and ends with LAST."""
    if plain:
      row, start, end, _ = spans[0]
      frames = self._pack([x[start:end, row].copy() for x in self._columns])
    if plain and fragments.is_plain_episode(frames):  # Usual, and quick.
      sizes = np.array([end - start])
      episodes = episodes_lib.unchecked(frames, sizes, {}, self._facts)
    else:
      rows, starts, ends, cut = map(np.array, zip(*spans, strict=True))
      sizes = ends - starts
      frames = self._frames(ranges.spans(starts, sizes), rows.repeat(sizes))
      if cut.any():
        every, boundaries = np.arange(sizes.sum()), sizes.cumsum()[cut] - 1
        frames = frames_lib.gather_episodes(frames, every, boundaries)
      split = fragments.split(frames, sizes, last_step=last_step)
      episodes = episodes_lib.from_split(split)
    if not self._infos:
      return episodes
    policy_info, infos = episodes.policy_info
    return episodes.replace(policy_info=policy_info, extras={'infos': infos})

  def _check(self, frame: Any, arrays: Any) -> None:
    """Checks a frame whose types are new; the first one sets them."""
    mid = np.full(arrays[0].shape, MID).tolist()
    arrays = arrays if arrays[0].ndim else [array[None] for array in arrays]
    if not len(self._history):
      self._allocate(frames_lib.as_frames(nest.pack(frame, arrays)), 1)
    elif len(arrays) != len(self._columns) or not all(
      array.shape == column.shape[1:]
      and np.can_cast(array.dtype, column.dtype, 'same_kind')
      for array, column in zip(arrays, self._columns, strict=True)
    ):
      now = ', '.join(nest.type_name(x.dtype, x.shape) for x in arrays)
      raise errors.InputError(
        f'This frame, {now}, differs from the earlier ones: '
        f'{len(self._starts)} rows of {nest.row_types(self._frames(0))}. Give '
        'each environment an observer of its own, or call reset() between them.'
      )
    self._all_mid = mid
    self._as_bytes = not self._history.dtype.hasobject and all(
      a.dtype == b.dtype for a, b in zip(arrays, self._columns, strict=True)
    )

  def _cast(self, fields: nest.Nest) -> list[np.ndarray]:
    """Returns the leaves of some fields, in the types in which to keep them."""
    like, leaves = nest.named(self._like), []
    for name, array in nest.named(fields).items():
      dtype = like.get(name, array).dtype
      if not np.can_cast(array.dtype, dtype, 'same_kind'):
        dtype = array.dtype  # The sink will name the mismatch.
      leaves.append(array.astype(object if dtype.kind in 'SU' else dtype))
    return leaves

  def _allocate(self, frame: Frames, room: int) -> None:
    rows = len(frame.step_type)
    frames_lib.check_columns(frame, (rows,), 'environment')
    if frame.step_type.ndim != 1:
      raise errors.InputError(
        f'An observer takes one frame of each environment, not step types of '
        f'shape {frame.step_type.shape}. Pass whole episodes to `add`.'
      )
    if self._rows not in (None, rows):
      raise errors.InputError(
        f'Got frames of {rows} environments for a buffer with batch_size '
        f"{self._rows}. Make it with the environment's batch size."
      )
    leaves = self._cast(frame)
    self._pack, self._starts = nest.packer(frame), [0] * rows
    self._observations = range(1, 1 + len(nest.flatten(frame.observation)))
    self._next_type = len(nest.flatten(frame[:4]))
    ours = nest.map(lambda x: x[:0], self._pack(leaves))
    a, b = [(nest.map(_TYPE, x), [*nest.named(x)]) for x in (ours, self._like)]
    self.conforms = a == b
    record = np.dtype([('', x.dtype, x.shape) for x in leaves])
    if not self._stated:
      self._limit = max(min(_MAX_STEPS, _MAX_BYTES // record.itemsize), 1)
    self._use(np.zeros(room, record), 0, self._starts)

  def _make_room(self) -> None:
    """Drops the frames that no open episode needs, and grows if need be."""
    first = min(self._starts)
    kept = self._history[first:]
    room = len(kept) + min(len(kept), self._limit // 4) + 1
    history = np.zeros(max(room, self._end), kept.dtype)
    history[: len(kept)] = kept
    self._use(history, len(kept), [start - first for start in self._starts])
    self._first_cut -= first

  def _use(self, history: np.ndarray, end: int, starts: list[int]) -> None:
    columns = [history[name] for name in history.dtype.names or ()]
    if not history.dtype.hasobject:
      self._bytes = history.view(np.uint8).data
    # One statement, so that no interrupt comes between these.
    new = history, columns, end, starts
    self._history, self._columns, self._end, self._starts = new

  def _refuse_reuse(self, arrays: Any) -> None:
    """Raises if the environment has overwritten the last frame's observation.

    A driver makes a frame after the step, so that frame was spoilt already.
    """
    before = self._before
    for i in self._observations if before else ():
      if np.may_share_memory(before[i], arrays[i]) and (
        (i in self._reused or self._has_changed(i, before[i]))
        and np.shares_memory(before[i], arrays[i])
      ):
        name = list(nest.named(self._frames(0)))[i]
        self.restore({})
        self._before = arrays
        self._reused.add(i)
        raise errors.InputError(
          f'The environment changes its {name} in place: consecutive frames '
          'share memory, so a frame holds the next state instead of its own. '
          'The open episodes were dropped. Make `_reset` and `_step` return '
          'copy.deepcopy(observation). In a loop of your own, give each frame '
          'new arrays.'
        )

  def _has_changed(self, leaf: int, array: np.ndarray) -> bool:
    """Says whether the last frame's array differs from the copy made of it."""
    if not self._end or array.dtype.kind not in 'biuf':
      return False
    kept = self._columns[leaf][self._end - 1]
    return array.astype(kept.dtype, copy=False).tobytes() != kept.tobytes()
