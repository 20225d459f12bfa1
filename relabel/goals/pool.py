"""What a strategy chooses from, and what it answers with."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.goals import plans, reprs, values
from relabel.goals import source as source_lib
from relabel.goals.source import Places


class Copies(NamedTuple):
  """C copies to make. Those of one episode are made in the order given.

  Attributes:
    episode: [C], positions in the pool.
    goal: Goals [C, ...], or where they are, from `pool.at`.
    start: [C], the first step that each covers; by default 0.
    stop: [C], one past the last step; by default all are covered.
  """

  episode: np.ndarray
  goal: Any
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


def safe_frames(source: source_lib.EpisodeSource) -> SafeFrames | None:
  """Indexes the safe frames, if any can be unsafe."""
  if source.unsafe is None:
    return None
  first, lengths = source.episodes.starts, source.episodes.lengths
  safe = ~source.unsafe
  safe[first] = False
  rank = safe.cumsum()
  rank -= rank[first].repeat(lengths)
  frame = safe.nonzero()[0]
  begin = first.repeat(lengths)[frame]
  select = np.zeros(len(safe), np.int64)
  select[begin + rank[frame] - 1] = frame - begin
  return SafeFrames(rank, select)


class Sampled(Protocol):
  """What a pool can do besides, when its episodes lie in a sampler's store."""

  def draw(
    self, plan: plans.Plan, step: np.ndarray
  ) -> tuple[np.ndarray, Places]:
    """Returns which of the steps at these positions get a goal, and where."""

  def goals(self, count: int) -> values.Goals:
    """Returns goals that were achieved anywhere; none if there is none."""


@dataclasses.dataclass(eq=False, repr=False)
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

  _source: source_lib.Source
  _first: np.ndarray
  num_steps: np.ndarray
  _safe: SafeFrames | None
  _uniform: Callable[[np.ndarray, np.ndarray | int], np.ndarray]
  state: dict[str, Any]
  _sampled: 'Sampled | None' = None

  def __post_init__(self) -> None:
    self._checks = True  # Whether to keep a strategy within its episodes.
    self.episodes = np.arange(len(self._first))
    self.num_steps = self.num_steps.view()
    self.episodes.flags.writeable = self.num_steps.flags.writeable = False

  @functools.cached_property
  def own_goal(self) -> Any:
    """[E, ...], the desired goal of each episode's last step."""
    return self._source.desired(self._first + np.maximum(self.num_steps - 1, 0))

  def count(
    self, episode: np.ndarray, after: np.ndarray | int = 0
  ) -> np.ndarray:
    """Returns the number of candidates that come later than frame `after`."""
    self._check('count', 'after', after, episode)
    steps = self._of(self.num_steps, episode)
    if self._safe is None:
      return steps - after
    first, rank = self._first[episode], self._safe.rank
    return rank[first + steps] - rank[first + after]

  def frame(
    self, episode: np.ndarray, k: np.ndarray, after: np.ndarray | int = 0
  ) -> np.ndarray:
    """Returns the k-th of those candidates, for 0 <= k < `count`."""
    if self._checks:
      self._check('frame', 'k', k, episode, self.count(episode, after))
    if self._safe is None:
      return k + after + 1
    first = self._first[episode]
    return self._safe.select[first + self._safe.rank[first + after] + k]

  def at(self, episode: np.ndarray, frame: np.ndarray) -> Any:
    """Names the goals of `achieved` for `Copies`, without gathering them."""
    self._check('achieved', 'frame', frame, episode)
    return Places(self._of(self._first, episode) + frame)

  def achieved(self, episode: np.ndarray, frame: np.ndarray) -> Any:
    """Returns the goals that those frames have reached."""
    return self._source.achieved(self.at(episode, frame).row)

  def is_safe(self, episode: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Says which of those frames, frame 0 too, aren't labelled unsafe."""
    self._check('is_safe', 'frame', frame, episode)
    position, unsafe = self._first[episode] + frame, self._source.unsafe
    return (
      np.ones(position.shape, bool) if unsafe is None else ~unsafe[position]
    )

  def anywhere(self, count: int) -> Any:
    """Draws goals from all of a buffer's candidates; none if there is none."""
    return _sampled(self).goals(count)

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
    taken = np.minimum(sizes, min(limit, 1 << 62))
    episode, draw = ranges.owners(taken), ranges.spans(0, taken)
    partner = draw + self.integers(episode, draw, sizes[episode] - draw)
    # The first steps of a Fisher-Yates shuffle, in all episodes at once. The
    # deck holds only the cards that are touched: the top ones, and partners.
    offsets, far = ranges.starts(taken), partner >= taken[episode]
    most = sizes.max(initial=1)
    cards, card = np.unique(
      (episode * most + partner)[far], return_inverse=True
    )
    other = offsets[episode] + partner
    other[far] = len(draw) + card
    deck, drawn = np.append(draw, cards % most), np.empty_like(draw)
    for i in range(taken.max(initial=0)):
      top = offsets[taken > i] + i
      drawn[top] = deck[other[top]]
      deck[other[top]] = deck[top]
    return episode, drawn

  def _of(self, column: np.ndarray, episode: np.ndarray) -> np.ndarray:
    return column if episode is self.episodes else column[episode]

  def _check(
    self, method: str, name: str, given: Any, episode: Any, stop: Any = None
  ) -> None:
    """Keeps a strategy from reading past its episode, into another."""
    if not self._checks:
      return
    stop = self.num_steps[episode] + 1 if stop is None else stop
    if (outside := (given >= stop) | (given < 0)).any():
      value, limit = [x[outside][0] for x in np.broadcast_arrays(given, stop)]
      raise errors.InputError(
        f'pool.{method} got {name}={value} for an episode that allows only '
        f'0 <= {name} < {limit}. Bound it by pool.num_steps or pool.count.'
      )


def _sampled(pool: GoalPool) -> Sampled:
  if pool._sampled is None:
    raise errors.InputError(
      'pool.anywhere and the built-in `draw` methods need a buffer to draw '
      "from. Call them only in a strategy's `draw`."
    )
  return pool._sampled


def draw(
  pool: GoalPool, plan: plans.Plan, step: np.ndarray, times: int = 1
) -> Copies:
  """Draws `times` goals by a plan for each episode, from its step `step`."""
  which, goal = _sampled(pool).draw(plan, (pool._first + step).repeat(times))
  return Copies(which // times, goal)


def subset(pool: GoalPool, rows: np.ndarray) -> GoalPool:
  """Returns a pool of some of the episodes, which keep their random numbers."""
  return dataclasses.replace(
    pool,
    _first=pool._first[rows],
    num_steps=pool.num_steps[rows],
    _uniform=lambda episode, draw: pool._uniform(rows[episode], draw),
  )


def join(pool: GoalPool, parts: list[Any]) -> Copies:
  """Joins the fields of several answers, whose goals are `Places`."""
  episode, goals, *spans = zip(*parts, strict=True)
  goal = Places(np.concatenate([part.frames() for part in goals]))
  if any(part.table is not None for part in goals):
    table = nest.concatenate(list(map(pool._source.goals, goals)))
    goal = Places(np.arange(len(goal.row)), table, goal.row)
  return Copies(np.concatenate(episode), goal, *map(np.concatenate, spans))


class Placing(reprs.AsCode):
  """A built-in strategy. It says where its goals are, and gathers none.

  relabel asks `_propose` and `_draw`, whose goals are `Places`. The public
  methods give the goals themselves, for a user's strategy to build on.
  """

  def propose(self, pool: GoalPool) -> Copies:
    """Returns the copies to store of the pool's episodes."""
    return _gathered(pool, self._propose(pool))

  def draw(self, pool: GoalPool, step: np.ndarray) -> Copies:
    """Returns at most one goal for each episode, from its step `step` on."""
    return _gathered(pool, self._draw(pool, step))

  def _propose(self, pool: GoalPool) -> Copies:
    raise NotImplementedError

  def _draw(self, pool: GoalPool, step: np.ndarray) -> Copies:
    plan = self._plan()
    assert plan is not None
    return draw(pool, plan, step)

  def _plan(self) -> plans.Plan | None:
    """Returns what `_draw` does, as data; None if only Python can do it."""
    return None


def _gathered(pool: GoalPool, copies: Copies) -> Copies:
  source, places = pool._source, copies.goal
  own = places.table is None
  goals = source.achieved(places.row) if own else source.goals(places)
  return copies._replace(goal=goals)


def is_built_in(method: Any) -> bool:
  """Says whether a strategy's method is that of `Placing`, not an override."""
  return getattr(method, '__func__', None) in _BUILT_IN


_BUILT_IN = Placing.draw, Placing.propose


def ask(
  method: Any, pool: GoalPool, *args: Any, single: bool = False
) -> Copies:
  """Calls a strategy's `propose` or `draw`. The goals come as `Places`."""
  checks, pool._checks = pool._checks, not is_built_in(method)
  try:
    if pool._checks:
      name = type(getattr(method, '__self__', method)).__name__
      return _checked(method(pool, *args), pool, name, single)
    return getattr(method.__self__, f'_{method.__name__}')(pool, *args)
  finally:
    pool._checks = checks


def propose(strategy: Any, pool: GoalPool) -> tuple[Any, ...]:
  """Asks for stored copies, and fills in the defaults of `start` and `stop`."""
  episode, goal, start, stop = ask(strategy.propose, pool)
  stop = pool.num_steps[episode] if stop is None else stop
  start = np.zeros_like(stop) if start is None else start
  return episode, goal, start, stop


def _checked(copies: Any, pool: GoalPool, name: str, single: bool) -> Copies:
  """Checks a user's answer, which if `single` has at most a goal an episode."""
  if not isinstance(copies, Copies):
    raise errors.InputError(
      f'{name} returned a {type(copies).__name__}. Return '
      '`relabel.Copies(episode, goal)`.'
    )
  goal = copies.goal
  if not isinstance(goal, Places):
    goal = values.convert(goal)
    empty = not any(part.size for part in values.parts(goal))
    goal = pool._source.table(pool._source.no_goals if empty else goal)
    if values.first_not_finite(goal.table) is not None:
      raise errors.InputError(
        f'{name} gave a goal that is NaN or infinite. Give finite goals.'
      )
    if len({len(part) for part in values.parts(goal.table)}) > 1:
      raise errors.InputError(
        f"The parts of {name}'s goals differ in length. Give each a row for "
        'each copy.'
      )
  elif goal.row.ndim != 1 or goal.row.dtype.kind not in 'iu':
    raise errors.InputError(
      f'{name} must give pool.at whole frames, one a copy.'
    )

  def integers(field: str, high: np.ndarray | int) -> np.ndarray:
    given = np.asarray(getattr(copies, field))
    if given.shape != (len(goal.row),) or (
      given.size
      and (given.dtype.kind not in 'iu' or ((given < 0) | (given > high)).any())
    ):
      raise errors.InputError(
        f'{name} gave a wrong `{field}` for {len(goal.row)} goals: '
        f'{given!r:.80}. Give one integer for each goal: an episode of the '
        'pool, and 0 <= start <= stop <= pool.num_steps[episode].'
      )
    return given.astype(np.int64, copy=False)

  episode = integers('episode', len(pool.episodes) - 1)
  stop = pool.num_steps[episode]
  if copies.stop is not None:
    stop = integers('stop', stop)
  start = None if copies.start is None else integers('start', stop)
  if single and len(episode) and np.bincount(episode).max() > 1:
    raise errors.InputError(
      f'{name}.draw gave one window several goals. Give each at most one.'
    )
  return Copies(episode, goal, start, stop)
