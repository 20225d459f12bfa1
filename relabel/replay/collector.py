"""Gathers the frames that a driver delivers, one call a step, into episodes."""

import operator
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.replay import infos as infos_lib

# With no stated limit, open episodes are cut when they reach either of these.
_MAX_STEPS = 100_000
_MAX_BYTES = 1 << 30
_STAGE_FRAMES = 1000
_TYPE = operator.attrgetter('dtype', 'shape')
# The first frames all take the long way, which looks for shared memory.
_WATCHED_CALLS = 8


class Collector:
  """Keeps a copy of the open episode of each environment.

  Args:
    max_steps: Cuts an episode after this many steps; the rest is a new one.
    like: Frames in whose dtypes to keep those fields that can be cast to them,
      as a buffer's `add_batch` would.
    rows: The number of environments, if it is known.
    infos: Reads the infos to keep beside each frame, as `extras['infos']`.
    splitter: A `SplitOnGoalChange`, by which to end episodes early.
  """

  def __init__(
    self,
    max_steps: int | None,
    like: Frames | None,
    rows: int | None = None,
    infos: infos_lib.Reader | None = None,
    splitter: Any = None,
  ) -> None:
    self._infos, self._splitter = infos, splitter
    if infos and like:  # Inside, infos travel as a part of the policy info.
      like = like._replace(policy_info=(like.policy_info,))
    self._required_rows = rows
    self._stated = max_steps is not None
    self._limit = _MAX_STEPS
    if max_steps is not None:
      self._limit = errors.whole_number('max_episode_steps', max_steps)
    self._dtypes = {k: x.dtype for k, x in nest.named(like or ()).items()}
    self._frames: Frames | None = None  # [rows, room, ...]
    self._columns: list[np.ndarray] = []  # Its leaves.
    self._sizes = np.zeros(0, np.int64)
    self._rows = np.zeros(0, np.int64)
    self._previous: list[tuple[int, np.ndarray]] | None = []
    self._calls = 0
    self._facts = episodes_lib.complete_facts({}, 1)
    # In the middle of all episodes, frames are only noted down as bytes.
    self._staged: list[bytes] = []
    self._stage_room = 0  # How many more frames may be.
    self._stage_types: list[tuple[np.dtype, tuple[int, ...]]] = []
    self._all_mid = b''
    self._next_type = 0  # The position of next_step_type among the leaves.

  def observe(
    self, frame: Any, leaves: list[Any], watch: bool = True
  ) -> Episodes | None:
    """Takes one frame of each row, and returns the episodes that it ends.

    Args:
      frame: Anything with the frame's nests. Only the first one is read.
      leaves: Its leaves, arrays or tensors, with or without a batch axis.
      watch: False if the arrays are on loan, and must not be kept.
    """
    if self._infos:
      frame = frames_lib.as_frames(nest.pack(frame, leaves))
      if (infos := self._infos(frame)) is None:
        return None
      frame = frame._replace(policy_info=(frame.policy_info, infos))
      leaves = nest.flatten(frame)
    ended = self._take(frame, leaves, watch)
    if self._splitter and (pieces := self._split()) is not None:
      ended = Episodes.concatenate([ended, pieces] if ended else [pieces])
    return self._with_extras(ended)

  def _with_extras(self, episodes: Episodes | None) -> Episodes | None:
    if not self._infos or episodes is None:
      return episodes
    policy_info, infos = episodes.policy_info
    return episodes.replace(policy_info=policy_info, extras={'infos': infos})

  def _split(self) -> Episodes | None:
    """Ends the open episodes whose newest frame shows a new goal."""
    self._unstage()
    lag = int(self._splitter.late)
    (rows,) = (self._sizes > 1 + lag).nonzero()
    if not len(rows):
      return None
    assert self._frames is not None
    before, after = [
      nest.map(
        operator.itemgetter((rows, self._sizes[rows] - back)),
        self._frames.observation,
      )
      for back in (2, 1)
    ]
    rows = rows[self._splitter.ends_between(before, after)]
    if not len(rows):
      return None
    sizes = self._sizes[rows] - lag
    pieces = self._gather(rows, sizes, sizes.cumsum() - 1)
    self._keep(rows, 1 + lag)
    return episodes_lib.from_split(fragments.split(pieces, sizes))

  def _gather(
    self, rows: np.ndarray, sizes: np.ndarray, boundaries: np.ndarray
  ) -> Frames:
    """Joins the first frames of some rows, and makes boundaries of some."""
    room = self._columns[0].shape[1]
    flat = nest.map(
      lambda x: x.reshape(len(x) * room, *x.shape[2:]), self._frames
    )
    index = ranges.spans(rows * room, sizes)
    return frames_lib.gather_episodes(flat, index, boundaries)

  def _keep(self, rows: np.ndarray, count: int) -> None:
    """Drops all but the newest `count` frames of some rows."""
    newest = rows[:, None], self._sizes[rows, None] + np.arange(-count, 0)
    for column in self._columns:
      column[rows, :count] = column[newest]
    self._sizes[rows] = count

  def _take(
    self, frame: Any, leaves: list[Any], watch: bool
  ) -> Episodes | None:
    arrays = list(map(np.asarray, leaves))
    types = list(map(_TYPE, arrays))
    if self._stage_room and types == self._stage_types:
      parts = list(map(np.ndarray.tobytes, arrays))
      if parts[0] == self._all_mid:
        self._staged += parts
        goes_on = parts[self._next_type] == parts[0]
        self._stage_room = self._stage_room - 1 if goes_on else 0
        return None
    self._unstage()
    if arrays[0].ndim == 0:
      arrays = [array[None] for array in arrays]
    if self._frames is None:
      self._allocate(frames_lib.as_frames(nest.pack(frame, arrays)))
    assert self._frames is not None
    self._check(arrays)
    rows, sizes = self._rows, self._sizes
    longest = sizes.max()
    if longest == self._columns[0].shape[1]:
      self._resize(min(2 * longest, self._limit + 1))
    at = (rows, sizes) if len(rows) > 1 else np.s_[:, longest]
    for column, array in zip(self._columns, arrays, strict=True):
      column[at] = array
    if watch:
      self._watch_for_reuse(leaves, arrays)

    kind = arrays[0]
    expected = self._frames.next_step_type[rows, sizes - 1]
    broken = ((kind != expected) | (kind == FIRST)) & (sizes > 0)
    sizes += 1
    ended = kind == LAST
    if longest < self._limit and not (broken | ended).any():
      self._open_stage(arrays, types, self._limit - 1 - int(longest))
      return None
    cut = (sizes > self._limit) & ~broken & ~ended
    if cut.any() and not self._stated:
      errors.warn(
        f'An episode has lasted {self._limit:,} steps, and was cut there. If '
        'the task never resets, pass max_episode_steps.'
      )
    return self._finish(ended | broken | cut, broken & ~ended, cut)

  def reset(self, last_step: Any = None) -> Episodes | None:
    """Ends all open episodes, with `last_step` or else as fragments."""
    self._unstage()
    episodes = None
    if self._sizes.any():
      frames = self._gather(self._rows, self._sizes, self._rows[:0])
      if hasattr(last_step, '_replace'):
        named = nest.named(
          {'observation': nest.to_numpy(last_step.observation)}
        )
        leaves = [x.astype(self._dtype(name, x)) for name, x in named.items()]
        observation = nest.pack(last_step.observation, leaves)
        last_step = last_step._replace(observation=observation)
      episodes = episodes_lib.from_split(
        fragments.split(frames, self._sizes, last_step=last_step)
      )
    self.restore({})  # Another batch size may follow.
    return self._with_extras(episodes)

  def snapshot(self) -> dict[str, Any]:
    """Returns the open episodes as a nest that `restore` takes."""
    self._unstage()
    if not self._sizes.any():
      return {}
    frames = nest.map(lambda x: x[:, : self._sizes.max()], self._frames)
    return {'frames': frames, 'sizes': self._sizes}

  def restore(self, snapshot: dict[str, Any]) -> None:
    self._frames, self._sizes = None, np.zeros(0, np.int64)
    self._staged, self._stage_room = [], 0
    self._previous = None if self._previous is None else []
    if snapshot:
      frames = Frames(*snapshot['frames'])
      self._allocate(nest.map(lambda x: x[:, 0], frames))
      self._frames, self._columns = frames, nest.flatten(frames)
      self._sizes = snapshot['sizes']

  def check_rows(self, rows: int) -> None:
    if self._required_rows not in (None, rows):
      raise errors.InputError(
        f'Got frames of {rows} environments for a buffer with batch_size '
        f"{self._required_rows}. Make it with the environment's batch size."
      )

  def _allocate(self, frame: Frames) -> None:
    rows = len(frame.step_type)
    frames_lib.check_columns(frame, (rows,), 'environment')
    if frame.step_type.ndim != 1:
      raise errors.InputError(
        f'An observer takes one frame of each environment, not step types of '
        f'shape {frame.step_type.shape}. Pass whole episodes to `add`.'
      )
    self.check_rows(rows)
    self._columns, self._stage_types = [], []
    for name, array in nest.named(frame).items():
      dtype = self._dtype(name, array)
      self._columns.append(
        np.full((rows, 1, *array.shape[1:]), _blank(dtype), dtype)
      )
    self._pack = nest.packer(frame)
    self._frames = self._pack(self._columns)
    self._rows, self._sizes = np.arange(rows), np.zeros(rows, np.int64)
    self._observations = range(1, 1 + len(nest.flatten(frame.observation)))
    self._next_type = len(nest.flatten(frame[:4]))
    if not self._stated:
      size = sum(column.nbytes for column in self._columns)
      self._limit = max(min(_MAX_STEPS, _MAX_BYTES // size), 1)

  def _dtype(self, name: str, array: np.ndarray) -> np.dtype:
    """Returns the type in which to keep a field."""
    dtype = self._dtypes.get(name, array.dtype)
    if not np.can_cast(array.dtype, dtype, 'same_kind'):
      dtype = array.dtype  # The sink will name the mismatch.
    return np.dtype(object) if dtype.kind in 'SU' else dtype

  def _open_stage(
    self, arrays: list[np.ndarray], types: list[Any], room: int
  ) -> None:
    """Lets the frames that follow take the quick way, if they are like this."""
    self._calls += 1
    if types != self._stage_types:
      if any(dtype.kind in 'OSU' for dtype, _ in types):
        return
      self._stage_types = types
      self._record = np.dtype([('', x.dtype, x.shape) for x in arrays])
      self._all_mid = np.full_like(arrays[0], MID).tobytes()
    goes_on = arrays[self._next_type].tobytes() == self._all_mid
    if goes_on and self._calls > _WATCHED_CALLS:
      self._stage_room = min(room, _STAGE_FRAMES)

  def _unstage(self) -> None:
    """Moves the staged frames into the columns."""
    self._stage_room = 0
    if not self._staged:
      return
    records = np.frombuffer(b''.join(self._staged), self._record)
    self._staged = []
    self._previous = None if self._previous is None else []
    longest = int(self._sizes.max())
    if longest + len(records) > self._columns[0].shape[1]:
      self._resize(min(2 * (longest + len(records)), self._limit + 1))
    at: Any = np.s_[:, longest : longest + len(records)]
    if len(self._rows) > 1:
      at = self._rows[:, None], self._sizes[:, None] + np.arange(len(records))
    for column, name in zip(
      self._columns, self._record.names or (), strict=True
    ):
      column[at] = records[name].swapaxes(0, 1)
    self._sizes += len(records)

  def _resize(self, room: int) -> None:
    old = self._columns
    room = max(room, old[0].shape[1] + 1)
    self._columns = [
      np.full((len(x), room, *x.shape[2:]), _blank(x.dtype), x.dtype)
      for x in old
    ]
    for new, column in zip(self._columns, old, strict=True):
      new[:, : column.shape[1]] = column
    self._frames = self._pack(self._columns)

  def _check(self, arrays: list[np.ndarray]) -> None:
    if len(arrays) == len(self._columns) and all(
      array.shape[1:] == column.shape[2:]
      and array.shape[:1] == column.shape[:1]
      and (
        array.dtype == column.dtype
        or np.can_cast(array.dtype, column.dtype, 'same_kind')
      )
      for array, column in zip(arrays, self._columns, strict=True)
    ):
      return
    now = ', '.join(nest.type_name(x.dtype, x.shape) for x in arrays)
    before = nest.row_types(self._frames, outer_rank=2)
    raise errors.InputError(
      f'This frame, {now}, differs from the earlier ones: {len(self._rows)} '
      f'rows of {before}. Give each environment an observer of its own, or '
      'call reset() between them.'
    )

  def _watch_for_reuse(self, leaves: list[Any], arrays: list[Any]) -> None:
    """Warns if the environment has overwritten the last frame's observation."""
    if self._previous is None:
      return
    for i, before in self._previous:
      if np.may_share_memory(before, arrays[i]):
        kept = self._columns[i][self._rows, self._sizes - 1]
        now = before.astype(kept.dtype)
        if now[self._sizes > 0].tobytes() != kept[self._sizes > 0].tobytes():
          self._previous = None
          errors.warn(
            'Consecutive frames share memory: the environment changes its '
            'observation in place, so each frame holds the next state instead '
            'of its own. Make `_reset` and `_step` return copies.'
          )
          return
    self._previous = [
      (i, arrays[i])
      for i in self._observations
      if isinstance(leaves[i], np.ndarray)
    ]

  def _finish(
    self, done: np.ndarray, broken: np.ndarray, cut: np.ndarray
  ) -> Episodes:
    """Empties the rows `done`, in which the newest frame may begin the next.

    Args:
      done: [rows], a mask.
      broken: Those whose newest frame doesn't belong to the open episode.
      cut: Those whose newest frame is also the open episode's boundary.

    Returns:
      What those rows held.
    """
    (rows,) = done.nonzero()
    if len(rows) == 1 and not (broken[rows[0]] or cut[rows[0]]):
      at = rows[0], slice(self._sizes[rows[0]])
      frames = self._pack([column[at].copy() for column in self._columns])
      if fragments.is_plain_episode(frames):  # The usual case, and a quick one.
        lengths = self._sizes[rows]
        self._sizes[rows] = 0
        return episodes_lib.unchecked(frames, lengths, {}, self._facts)
    sizes = (self._sizes - broken)[done]
    frames = self._gather(rows, sizes, (sizes.cumsum() - 1)[cut[done]])
    split = fragments.split(frames, sizes)
    (again,) = broken.nonzero()
    assert self._frames is not None
    newest = self._sizes[again] - 1
    resets = self._frames.step_type[again, newest] == FIRST
    resets &= self._frames.next_step_type[again, newest - 1] != LAST
    split.fragments.update(['reset'] * int(resets.sum()))
    self._sizes[done & ~broken & ~cut] = 0
    self._keep((broken | cut).nonzero()[0], 1)
    return episodes_lib.from_split(split)


def _blank(dtype: np.dtype) -> Any:
  return b'' if dtype.hasobject else 0
