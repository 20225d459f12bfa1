"""A `Store` as a `Source`, from which strategies draw and rewards read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.goals import layouts, plans, values
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.sampling import rows as rows_lib
from relabel.sampling import store as store_lib
from relabel.sampling import windows as windows_lib
from relabel.sampling.windows import GOAL, START

_NO_CHANCES = np.zeros((2, 0), np.float32)


class StoreSource(source_lib.Source):
  """Reads a store whose extras, if any, are those of `index_columns`.

  Attributes:
    edits: How often built-in layouts had been edited when this was made.
    elsewhere: Is added to the position of a goal from anywhere, to mark it.
  """

  elsewhere = 0

  def __init__(self, store: store_lib.Store, layout: Any) -> None:
    self.store, self.frames, self.layout = store, store.columns.frames, layout
    self.edits = layouts.Editable.edits
    self._readers: dict[tuple[int, float | None], rows_lib.Reader] = {}
    self._views: dict[str, bool] = {}

  def reader(self, size: int, gamma: float | None) -> rows_lib.Reader:
    """Returns the way to copy windows of `size` frames."""
    if (reader := self._readers.get((size, gamma))) is None:
      store, padding = self.store, windows_lib.boundary_discount(size, gamma)
      reader = self._readers[size, gamma] = rows_lib.Reader(
        store.like, self.frames, store.parts, self.layout, padding
      )
    return reader

  @property
  def unsafe(self) -> np.ndarray | None:  # type: ignore[override]
    return self.store.columns.extras.get('unsafe')

  @property
  def extras(self) -> Mapping[str, nest.Nest]:  # type: ignore[override]
    if not self.store.infos:
      raise errors.InputError(
        "The reward reads extras, but a sampler has only extras['infos']. Put "
        'them there, and name them to a buffer as in HindsightReplayBuffer('
        "infos=['effort']); or store copies with a RelabelObserver."
      )
    return {'infos': self.store.infos}

  def achieved(self, frame: np.ndarray) -> values.Goals:
    return self._read('achieved', frame)

  def desired(self, frame: np.ndarray) -> values.Goals:
    return self._read('desired', frame)

  def time(self, frame: np.ndarray) -> np.ndarray:
    return self.store.columns.time[frame]

  def usable_steps(self, frame: np.ndarray) -> np.ndarray:
    rows = self.store.columns
    return rows.steps_to_end[frame] - rows.filler[frame]

  @property
  def achieved_column(self) -> values.Goals | None:
    views = self._makes_views('achieved')
    return self._find('achieved', self.frames.observation) if views else None

  def ask(
    self,
    strategy: Any,
    state: dict[str, Any],
    rng: np.random.Generator,
    start: np.ndarray,
    wanted: np.ndarray,
  ) -> tuple[np.ndarray, source_lib.Places]:
    """Calls a strategy's `draw` for the `wanted` steps that can have a goal.

    Args:
      strategy: Any strategy with a `draw`.
      state: What it keeps from one draw to the next.
      rng: The source of its random numbers.
      start: [B], the positions of steps.
      wanted: [B], which of them should get a goal.

    Returns:
      Which of the steps got a goal, and where their goals are.
    """
    with self.store.lock:
      time, usable = self.time(start), self.usable_steps(start)
    which = (wanted & (usable > 0)).nonzero()[0]
    if not len(which):
      return which, source_lib.Places(which)

    def uniform(episode: np.ndarray, draw: np.ndarray | int) -> np.ndarray:
      return rng.random(np.broadcast(episode, draw).shape)

    time, index = time[which].astype(np.int64), self.store.columns.extras
    safe = None
    if 'rank' in index:
      safe = pool_lib.SafeFrames(index['rank'], index['select'])
    episodes = start[which] - time, time + usable[which]
    pool = pool_lib.GoalPool(
      self, *episodes, safe, uniform, state, Draws(self, rng)
    )
    found, goal = pool_lib.ask(strategy.draw, pool, time, single=True)[:2]
    return which[found], goal

  def drawn(self, goal: np.ndarray) -> tuple[np.ndarray, source_lib.Places]:
    """Reads the goals of a compiled draw: which steps have one, and where."""
    which = (goal != -1).nonzero()[0]
    goal = goal[which]
    if not len(desired := (goal < 0).nonzero()[0]):
      return which, source_lib.Places(goal)
    goal[desired] = -2 - goal[desired]
    table = self.goals(source_lib.Places(goal))
    own = nest.named(self.desired(goal[desired]))
    for name, part in nest.named(table).items():
      part[desired] = own[name]
    return which, source_lib.Places(np.arange(len(goal)), table, goal)

  def _find(self, name: str, observation: nest.Nest) -> values.Goals:
    find = getattr(source_lib.required(self.layout), name)
    return values.convert(find(observation))

  def _makes_views(self, name: str) -> bool:
    """Says whether a method of the layout only makes views."""
    if name not in self._views:
      self._views[name] = self._probe(name)
    return self._views[name]

  def _probe(self, name: str) -> bool:
    columns = nest.flatten(self.frames.observation)
    if not all(isinstance(column, np.ndarray) for column in columns):
      return False
    with np.errstate(all='ignore'):  # The rows may still be blank.
      two = self._find(name, nest.map(lambda x: x[:2], self.frames.observation))
    return all(
      any(np.may_share_memory(part, column) for column in columns)
      for part in values.parts(two)
    )

  def _read(self, name: str, frame: np.ndarray) -> values.Goals:
    if self._makes_views(name):
      return nest.take(self._find(name, self.frames.observation), frame)
    return self._find(name, nest.take(self.frames.observation, frame))


class Draws:
  """Compiled draws for Python code, such as a strategy that builds on ours."""

  def __init__(self, source: StoreSource, rng: np.random.Generator) -> None:
    self._source, self._rng = source, rng

  def draw(
    self, plan: plans.Plan, step: np.ndarray
  ) -> tuple[np.ndarray, source_lib.Places]:
    """Returns which of the steps at these positions get a goal, and where."""
    plan = plans.marking(plan, self._source.elsewhere)
    with self._source.store.lock:
      goal = self._positions(plan, step)
    return self._source.drawn(goal)

  def goals(self, count: int) -> values.Goals:
    """Returns goals that were achieved anywhere; none if there is none."""
    source, store = self._source, self._source.store
    with store.lock:
      frame = np.arange(0)
      for _ in range(8):  # A step with no next frame draws no goal.
        step = store.draw_steps(self._rng, count + 16)
        found = self._positions(plans.of(plans.ANYWHERE), step)
        frame = np.append(frame, found[found >= 0])
        if len(frame) >= count:
          break
      frame = np.resize(frame, count) if len(frame) else frame
      observation = nest.take(source.frames.observation, frame)
    return source._find('achieved', observation)

  def _positions(self, plan: plans.Plan, step: np.ndarray) -> np.ndarray:
    windows = np.empty((4, len(step)), np.int64)
    windows[START] = step
    key = self._rng.bit_generator.random_raw() >> 1
    self._source.store.draw(key, plan, 1.0, windows, _NO_CHANCES, True)
    return windows[GOAL]


def index_columns(
  source: source_lib.EpisodeSource, always: bool = False
) -> dict[str, Any]:
  """Returns the columns that a store needs in order to avoid unsafe goals.

  There are none for a source without such a label, unless `always` is set.
  """
  if (safe := pool_lib.safe_frames(source)) is None:
    return all_safe(ranges.spans(0, source.episodes.lengths)) if always else {}
  rank, select = [column.astype(np.int32) for column in safe]
  return {'unsafe': source.unsafe, 'rank': rank, 'select': select}


def all_safe(time: np.ndarray) -> dict[str, Any]:
  """Returns the `index_columns` of safe frames, given their `Rows.time`."""
  rank = time.astype(np.int32)
  return {'unsafe': np.zeros(len(time), bool), 'rank': rank, 'select': rank + 1}


def keep_index(store: store_lib.Store, wanted: bool) -> None:
  """Adds or drops the index of unsafe frames, which a crash also needs."""
  if wanted != bool(store.columns.extras):
    store.declare(all_safe(store.columns.time) if wanted else {}, filled=True)
