"""Gives windows of a `Store` new goals, by the rules for stored copies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.frames import LAST, Frames
from relabel.goals import layouts, strategies
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.sampling import compiled
from relabel.sampling import store as store_lib
from relabel.sampling import windows as windows_lib
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import rules as rules_lib


class StoreSource:
  """A `Source` over a `Store`, whose extras are those of `index_columns`."""

  def __init__(
    self, store: store_lib.Store, layout: layouts.Layout | None
  ) -> None:
    self._rows, self._infos = store.columns, store.infos
    self.frames = store.columns.frames
    self.layout: layouts.Layout | None = layout
    self.unsafe: np.ndarray | None = store.columns.extras.get('unsafe')
    # These layouts give views, from which the goals alone can be fetched.
    self._views = type(layout) in (layouts.ConcatLayout, layouts.DictLayout)

  @property
  def extras(self) -> Mapping[str, nest.Nest]:
    if not self._infos:
      raise errors.InputError(
        "The reward reads extras, which this buffer doesn't store. Name the "
        "infos that it needs, as in HindsightReplayBuffer(infos=['effort']), "
        'or store copies with a RelabelObserver.'
      )
    return {'infos': self._infos}

  def achieved(self, frame: np.ndarray) -> np.ndarray:
    return self._goals(source_lib.required(self.layout).achieved, frame)

  def desired(self, frame: np.ndarray) -> np.ndarray:
    return self._goals(source_lib.required(self.layout).desired, frame)

  def time(self, frame: np.ndarray) -> np.ndarray:
    return self._rows.time[frame]

  def left(self, frame: np.ndarray) -> np.ndarray:
    return self._rows.rest[frame] - self._rows.filler[frame]

  def _goals(self, find: layouts.Finder, frame: np.ndarray) -> np.ndarray:
    if self._views:
      return nest.take_rows(find(self.frames.observation), frame)
    return np.asarray(find(nest.take(self.frames.observation, frame)))


def index_columns(source: source_lib.EpisodeSource) -> dict[str, np.ndarray]:
  """Returns the columns that a store needs in order to avoid unsafe goals."""
  if source.unsafe is None:
    return {}
  safe = pool_lib.safe_frames(source.unsafe, source.episodes.lengths)
  rank, select = [column.astype(np.int32) for column in safe]
  return {'unsafe': source.unsafe, 'rank': rank, 'select': select}


class Cutter:
  """Cuts windows out of a store; may relabel some, and rescore the others."""

  def __init__(
    self,
    store: store_lib.Store,
    hindsight: hindsight_lib.Hindsight | None,
    rescore: rescore_lib.Rescore | None,
    rng: np.random.Generator,
  ) -> None:
    self._store = store
    self._rescore = rescore
    self._rng = rng
    self._source = StoreSource(store, rescore.layout if rescore else None)
    self._relabeler = _Relabeler(store, hindsight, rng) if hindsight else None
    self._kernel = None
    if hindsight and not rescore:
      self._kernel = compiled.find(store, hindsight)

  def windows(
    self, start: np.ndarray, size: int, discount: float, probability: float
  ) -> tuple[Frames, np.ndarray]:
    """Returns windows [B, size, ...], and how many real steps each has.

    Args:
      start: [B], the positions of their first steps.
      size: The frames in a window.
      discount: That of padding.
      probability: The chance that a window gets a new goal.
    """
    chances = self._rng.random((2, len(start)))
    if self._kernel:
      return self._kernel(start, size, discount, probability, chances)
    store = self._store
    steps = np.minimum(store.columns.rest[start], size).astype(np.int64)
    left = self._source.left(start).astype(np.int64)
    # What lies beyond a window's end is overwritten by its padding.
    index = np.minimum(_runs(start, size), store.capacity - 1)
    windows = store.take(index).frames
    chosen = start[:0]
    if self._relabeler:
      wanted = ((chances[0] < probability) & (left > 0)).nonzero()[0]
      chosen, kept = self._relabeler.relabel(
        windows, size, start, left, wanted, chances[1]
      )
      steps[chosen] = kept
    if self._rescore:
      scored = np.minimum(left, size)
      scored[chosen] = 0
      at = ranges.spans(np.arange(len(start)) * size, scored)
      rules = rules_lib.Rules(self._rescore.reward)
      windows.reward[at], _ = rules.score(self._source, index[at], None)
    windows = nest.map(
      lambda column: column.reshape(len(start), size, *column.shape[1:]),
      windows,
    )
    windows_lib.pad(windows, steps, discount)
    return windows, steps


class _Relabeler:
  """Makes windows the beginnings of copies that start at their first steps."""

  def __init__(
    self,
    store: store_lib.Store,
    hindsight: hindsight_lib.Hindsight,
    rng: np.random.Generator,
  ) -> None:
    strategies.check_draws(hindsight.strategy)
    self._store = store
    self._hindsight = hindsight
    self._rng = rng
    self._rules = hindsight_lib.rules_of(hindsight)
    self._source = StoreSource(store, hindsight.layout)
    extras = store.columns.extras
    self._safe = (
      pool_lib.SafeFrames(extras['rank'], extras['select']) if extras else None
    )
    self._state: dict[str, np.ndarray] = {}

  def relabel(
    self,
    windows: Frames,
    size: int,
    start: np.ndarray,
    left: np.ndarray,
    wanted: np.ndarray,
    chance: np.ndarray,
  ) -> tuple[np.ndarray, np.ndarray]:
    """Relabels windows in place.

    Args:
      windows: [B * size, ...].
      size: The frames in each.
      start: [B], their positions in the store.
      left: [B], the usable steps of their episodes from there on.
      wanted: The windows that are to get a new goal.
      chance: [B], the strategy's first random number for each.

    Returns:
      The windows that got one, and how many real steps each of them has.
    """
    chosen, goal = self._goals(start, left, wanted, chance)
    left = left[chosen]
    span = np.minimum(left, size)
    outcome = self._rules.relabel(self._source, start[chosen], span, goal)
    kept = outcome.num_steps
    last = chosen * size + kept - 1
    windows.reward[ranges.spans(chosen * size, kept)] = outcome.reward
    windows.discount[last] = outcome.discount
    ends = (kept == left) | (outcome.success & self._rules.terminate)
    windows.next_step_type[last[ends]] = LAST
    layouts.put_goals(
      self._hindsight.layout,
      windows.observation,
      _runs(chosen * size, size),
      goal.repeat(size, axis=0),
    )
    return chosen, kept

  def _goals(
    self,
    start: np.ndarray,
    left: np.ndarray,
    wanted: np.ndarray,
    chance: np.ndarray,
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of the `wanted` windows get a new goal, and those goals."""
    source, hindsight = self._source, self._hindsight
    if hindsight.only_failed:
      last = (start + left - 1)[wanted]
      wanted = wanted[~self._rules.succeeded(source, last)]
    if not len(wanted):
      return wanted, source.desired(wanted)
    frame = start[wanted]
    time = source.time(frame).astype(np.int64)

    def uniform(episode: np.ndarray, draw: np.ndarray | int) -> np.ndarray:
      if isinstance(draw, int) and draw == 0:  # The one that the kernel shares.
        return chance[wanted[episode]]
      return self._rng.random(np.broadcast(episode, draw).shape)

    pool = pool_lib.GoalPool(
      source,
      frame - time,
      time + left[wanted],
      self._safe,
      uniform,
      self._state,
      self._anywhere,
    )
    strategy: Any = hindsight.strategy
    name = type(strategy).__name__
    found, goal, _, _ = pool_lib.checked(strategy.draw(pool, time), pool, name)
    if (found[1:] <= found[:-1]).any() and np.bincount(found).max() > 1:
      raise errors.InputError(
        f'{name}.draw gave one window several goals. Give each at most one.'
      )
    chosen = wanted[found]
    if hindsight.skip_trivial:
      needed = ~self._rules.already_met(source, start[chosen], goal)
      chosen, goal = chosen[needed], goal[needed]
    return chosen, goal

  def _anywhere(self, count: int) -> np.ndarray:
    """Returns goals from all stored candidates; none if there is none."""
    store, found = self._store, np.zeros(0, np.int64)
    for _ in range(4):
      trials = store.draw_frames(self._rng, 2 * count + 16)
      found = np.append(found, self._candidates(trials))
      if len(found) >= count:
        return self._source.achieved(found[:count])
    found = self._candidates(store.positions())
    if len(found):
      found = self._rng.choice(found, count)
    return self._source.achieved(found)

  def _candidates(self, frame: np.ndarray) -> np.ndarray:
    source = self._source
    frame = frame[(source.time(frame) > 0) & (source.left(frame) >= 0)]
    return frame if source.unsafe is None else frame[~source.unsafe[frame]]


def _runs(first: np.ndarray, size: int) -> np.ndarray:
  """As `ranges.spans` for runs of one size, and quicker."""
  index = np.empty((len(first), size), np.int64)
  np.add(first, np.arange(size)[:, None], out=index.T, order='C')
  return index.ravel()
