"""What a strategy chooses from, and what it answers with."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relabel.episodes import errors, ranges
from relabel.goals import source as source_lib

# Bounds the scratch array of `GoalPool.distinct`.
_SHUFFLE_ENTRIES = 1 << 22


class Copies(NamedTuple):
  """C copies to make. Those of one episode are made in the order given.

  Attributes:
    episode: [C], positions in the pool.
    goal: [C, ...].
    start: [C], the first step that each covers; by default 0.
    stop: [C], one past the last step; by default all are covered.
  """

  episode: np.ndarray
  goal: np.ndarray
  start: np.ndarray | None = None
  stop: np.ndarray | None = None


class SafeFrames(NamedTuple):
  """Columns [N] that number the safe frames of each episode, from frame 1 on.

  Attributes:
    rank: At frame t, how many of frames 1..t are safe.
    select: At the episode's k-th position, its k-th safe frame.
  """

  rank: np.ndarray
  select: np.ndarray


def safe_frames(unsafe: np.ndarray, lengths: np.ndarray) -> SafeFrames:
  """Indexes the safe frames of episodes that lie end to end."""
  first = ranges.starts(lengths)
  safe = ~unsafe
  safe[first] = False
  rank = safe.cumsum()
  rank -= rank[first].repeat(lengths)
  frame = safe.nonzero()[0]
  begin = first.repeat(lengths)[frame]
  select = np.zeros(len(safe), np.int64)
  select[begin + rank[frame] - 1] = frame - begin
  return SafeFrames(rank, select)


class GoalPool:
  """E episodes, and the frames in them that may serve as goals.

  Those candidates are the frames from 1 to `num_steps` that aren't unsafe. In
  every method, `episode` holds positions in the pool, frames are counted from
  their episode's start, and the arguments broadcast.

  Attributes:
    episodes: [E], the positions 0 to E - 1.
    num_steps: [E], the steps of each episode that a copy may cover.
    state: Arrays that a strategy keeps from one pool to the next.
  """

  def __init__(
    self,
    source: source_lib.Source,
    first: np.ndarray,
    num_steps: np.ndarray,
    safe: SafeFrames | None,
    uniform: Callable[[np.ndarray, np.ndarray | int], np.ndarray],
    state: dict[str, np.ndarray],
    anywhere: Callable[[int], np.ndarray] | None = None,
  ) -> None:
    self._anywhere = anywhere
    self._source = source
    self._first = first
    self._safe = safe
    self._uniform = uniform
    self.episodes = np.arange(len(first))
    self.num_steps = num_steps.view()
    self.episodes.flags.writeable = self.num_steps.flags.writeable = False
    self.state = state

  @functools.cached_property
  def own_goal(self) -> np.ndarray:
    """[E, ...], the desired goal of each episode's last step."""
    return self._source.desired(self._first + np.maximum(self.num_steps - 1, 0))

  def count(
    self, episode: np.ndarray, after: np.ndarray | int = 0
  ) -> np.ndarray:
    """Returns the number of candidates that come later than frame `after`."""
    steps = self.num_steps[episode]
    _check_range('count', 'after', after, steps + 1)
    if self._safe is None:
      return steps - after
    first, rank = self._first[episode], self._safe.rank
    return rank[first + steps] - rank[first + after]

  def frame(
    self, episode: np.ndarray, k: np.ndarray, after: np.ndarray | int = 0
  ) -> np.ndarray:
    """Returns the k-th of those candidates, for 0 <= k < `count`."""
    _check_range('frame', 'k', k, self.count(episode, after))
    if self._safe is None:
      return k + after + 1
    first = self._first[episode]
    return self._safe.select[first + self._safe.rank[first + after] + k]

  def achieved(self, episode: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Returns the goals that those frames have reached."""
    _check_range('achieved', 'frame', frame, self.num_steps[episode] + 1)
    return self._source.achieved(self._first[episode] + frame)

  def is_safe(self, episode: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Says which of those frames, frame 0 too, aren't labelled unsafe."""
    _check_range('is_safe', 'frame', frame, self.num_steps[episode] + 1)
    position, unsafe = self._first[episode] + frame, self._source.unsafe
    return (
      np.ones(position.shape, bool) if unsafe is None else ~unsafe[position]
    )

  def anywhere(self, count: int) -> np.ndarray:
    """Draws goals from all of a buffer's candidates; none if there is none."""
    if self._anywhere is None:
      raise errors.InputError(
        'pool.anywhere draws from a HindsightReplayBuffer. Call it only in '
        "a strategy's `draw`."
      )
    return self._anywhere(count)

  def uniform(self, episode: np.ndarray, draw: np.ndarray | int) -> np.ndarray:
    """Returns numbers in [0, 1). Number an episode's draws apart."""
    return self._uniform(episode, draw)

  def integers(
    self, episode: np.ndarray, draw: np.ndarray | int, high: np.ndarray | int
  ) -> np.ndarray:
    """Returns uniform integers from 0 to `high` - 1, drawn like `uniform`."""
    return (self._uniform(episode, draw) * high).astype(np.int64)

  def distinct(
    self, sizes: np.ndarray, limit: int
  ) -> tuple[np.ndarray, np.ndarray]:
    """Draws without replacement, using the draws numbered below `limit`.

    Args:
      sizes: [E]. Episode e draws from 0 to `sizes[e]` - 1.
      limit: How many each episode draws, if it has that many to draw from.

    Returns:
      The episode of each draw, in order, and the integers drawn.
    """
    taken = np.minimum(sizes, limit)
    episode, draw = ranges.owners(taken), ranges.spans(0, taken)
    partner = draw + self.integers(episode, draw, sizes[episode] - draw)
    offsets = ranges.starts(taken)
    values = np.empty(len(episode), np.int64)
    # The first steps of a Fisher-Yates shuffle, in many episodes at once.
    for group in ranges.groups(sizes, _SHUFFLE_ENTRIES):
      deck, top = ranges.spans(0, sizes[group]), ranges.starts(sizes[group])
      for i in range(taken[group].max()):
        active = taken[group] > i
        out = offsets[group][active] + i
        other = top[active] + partner[out]
        values[out] = deck[other]
        deck[other] = deck[top[active] + i]
    return episode, values


def checked(copies: Copies, pool: GoalPool, strategy: str) -> Copies:
  """Checks the answer of the named strategy, and fills in its defaults."""
  if not isinstance(copies, Copies):
    raise errors.InputError(
      f'{strategy} returned a {type(copies).__name__}. Return '
      '`relabel.Copies(episode, goal)`.'
    )
  like = pool._source.desired(pool.episodes[:0])
  goal = np.asarray(copies.goal) if np.size(copies.goal) else like

  def integers(name: str, high: np.ndarray | int) -> np.ndarray:
    values = np.asarray(getattr(copies, name))
    if (
      values.shape != goal.shape[:1]
      or (values.size and values.dtype.kind not in 'iu')
      or ((values < 0) | (values > high)).any()
    ):
      raise errors.InputError(
        f'{strategy} gave a wrong `{name}` for goals {goal.shape}: '
        f'{values!r:.80}. Give one integer for each goal: an episode of the '
        'pool, and 0 <= start <= stop <= pool.num_steps[episode].'
      )
    return values.astype(np.int64, copy=False)

  episode = integers('episode', len(pool.episodes) - 1)
  stop = pool.num_steps[episode]
  if copies.stop is not None:
    stop = integers('stop', stop)
  start = (
    np.zeros_like(stop) if copies.start is None else integers('start', stop)
  )
  goal = cast_goals(goal, like)
  if goal.dtype.kind == 'f' and not np.isfinite(goal).all():
    raise errors.InputError(
      f'{strategy} gave a goal that is NaN or infinite as {goal.dtype}. Give '
      'finite goals.'
    )
  return Copies(episode, goal, start, stop)


def _check_range(
  method: str, name: str, values: np.ndarray | int, stop: np.ndarray
) -> None:
  """Keeps a strategy from reading past its episode, into another."""
  outside = (values >= stop) | (values < 0)
  if outside.any():
    value, limit = [
      np.broadcast_to(x, outside.shape)[outside][0] for x in (values, stop)
    ]
    raise errors.InputError(
      f'pool.{method} got {name}={value} for an episode that allows only '
      f'0 <= {name} < {limit}. Bound it by pool.num_steps or pool.count.'
    )


def cast_goals(goals: np.ndarray, like: np.ndarray) -> np.ndarray:
  """Returns goals [N, ...] in the dtype of the stored goals `like`."""
  if goals.shape[1:] != like.shape[1:]:
    raise errors.InputError(
      f'Each new goal has shape {goals.shape[1:]}, but the goals in the '
      f'observation have {like.shape[1:]}. Give one goal a row, or correct '
      'the layout (goal_size).'
    )
  if goals.dtype == like.dtype:
    return goals
  with np.errstate(invalid='ignore'):
    cast = goals.astype(like.dtype)
  if like.dtype.kind != 'f' and (cast != goals).any():
    raise errors.InputError(
      f"The observation's desired goal is {like.dtype}, which can't hold the "
      f'goal value {goals[cast != goals][0]}. Give goals of that type.'
    )
  return cast
