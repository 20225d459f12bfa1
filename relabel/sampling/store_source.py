"""A `Store` as a `Source`, from which strategies draw and rewards read."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.goals import layouts, purity, values
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.sampling import store as store_lib


class StoreSource(source_lib.Source):
  """Reads a store whose extras, if any, are those of `index_columns`."""

  def __init__(self, store: store_lib.Store, layout: Any) -> None:
    self.store, self.frames, self.layout = store, store.columns.frames, layout
    index = store.columns.extras
    self.unsafe, self.safe = index.get('unsafe'), None
    if self.unsafe is not None:
      self.safe = pool_lib.SafeFrames(index['rank'], index['select'])
    self._makes_views = functools.cache(self._probe)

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
    return self.store.columns.time.take(frame)

  def usable_steps(self, frame: np.ndarray) -> np.ndarray:
    rows = self.store.columns
    return rows.steps_to_end.take(frame) - rows.filler.take(frame)

  @property
  def achieved_column(self) -> values.Goals | None:
    views = self._makes_views('achieved')
    return self._find('achieved', self.frames.observation) if views else None

  def draw_goals(
    self,
    strategy: Any,
    state: dict[str, Any],
    rng: np.random.Generator,
    episodes: tuple[np.ndarray, ...],
  ) -> tuple[np.ndarray, source_lib.Places]:
    """Returns which of `Store.episodes_of` get a goal, and where it is.

    `state` is what the strategy keeps from one draw to the next.
    """
    _, first, num_steps, time = episodes
    if not len(first):
      return first, source_lib.Places(first)

    def uniform(episode: np.ndarray, draw: np.ndarray | int) -> np.ndarray:
      return rng.random(np.broadcast(episode, draw).shape)

    draws = uniform, state, functools.partial(self.anywhere, rng)
    pool = pool_lib.GoalPool(self, first, num_steps, self.safe, *draws)
    return pool_lib.ask(strategy.draw, pool, time, single=True)[:2]

  def anywhere(
    self, rng: np.random.Generator, count: int, last_steps: bool = False
  ) -> np.ndarray:
    """Returns uniform candidates, if any; or uniform episodes' last steps."""
    store, found = self.store, np.arange(0)
    if last_steps:
      first = rng.choice(store.first_frames(), count)
      return first + np.maximum(self.usable_steps(first) - 1, 0)
    for attempt in range(4):
      trials = rng.random(((count + count // 8) << attempt) + 16)
      ids = store.oldest + (trials * (store.end - store.oldest)).astype(int)
      found = np.append(found, self._candidates(ids % store.capacity))
      if len(found) >= count:
        return found[:count]
    found = self._candidates(store.positions())
    return rng.choice(found, count) if len(found) else found

  def _candidates(self, frame: np.ndarray) -> np.ndarray:
    frame = frame[(self.time(frame) > 0) & (self.usable_steps(frame) >= 0)]
    return frame if self.unsafe is None else frame[~self.unsafe[frame]]

  @functools.cached_property
  def slots(self) -> layouts.Slots | None:
    """The layout's, if all that it does is pure."""
    layout: Any = self.layout
    if layout is None or None in map(
      purity.settings, (layout.achieved, layout.desired)
    ):
      return None
    views = self._makes_views('achieved')
    return layouts.slots(layout, self.frames.observation) if views else None

  def _find(self, name: str, observation: nest.Nest) -> values.Goals:
    find = getattr(source_lib.required(self.layout), name)
    return values.convert(find(observation))

  def _probe(self, name: str) -> bool:
    """Says whether a method of the layout only makes views."""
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
