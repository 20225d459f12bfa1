"""A `Store` as a `Source`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, values
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.sampling import store as store_lib


class StoreSource(source_lib.Source):
  """Reads a store whose extras, if any, are those of `index_columns`."""

  def __init__(
    self, store: store_lib.Store, layout: layouts.Layout | None
  ) -> None:
    self.store, self._rows = store, store.columns
    self.frames = store.columns.frames
    self.layout = layout
    index = store.columns.extras
    self.unsafe = index.get('unsafe')
    self.safe = None
    if self.unsafe is not None:
      self.safe = pool_lib.SafeFrames(index['rank'], index['select'])

  @property
  def extras(self) -> Mapping[str, nest.Nest]:  # type: ignore[override]
    if not self.store.infos:
      raise errors.InputError(
        "The reward reads extras, which this buffer doesn't store. Name the "
        "infos that it needs, as in HindsightReplayBuffer(infos=['effort']), "
        'or store copies with a RelabelObserver.'
      )
    return {'infos': self.store.infos}

  def achieved(self, frame: np.ndarray) -> values.Goals:
    return self._read_achieved(frame)

  def desired(self, frame: np.ndarray) -> values.Goals:
    return self._read_desired(frame)

  def time(self, frame: np.ndarray) -> np.ndarray:
    return self._rows.time.take(frame)

  def usable_steps(self, frame: np.ndarray) -> np.ndarray:
    return self._rows.steps_to_end.take(frame) - self._rows.filler.take(frame)

  @functools.cached_property
  def achieved_column(self) -> values.Goals | None:
    return self._views(source_lib.required(self.layout).achieved)

  def slots(self) -> layouts.Slots | None:
    return layouts.slots(
      source_lib.required(self.layout), self.frames.observation
    )

  @functools.cached_property
  def _read_achieved(self) -> Callable[[np.ndarray], values.Goals]:
    return self._reader(source_lib.required(self.layout).achieved)

  @functools.cached_property
  def _read_desired(self) -> Callable[[np.ndarray], values.Goals]:
    return self._reader(source_lib.required(self.layout).desired)

  def _views(self, find: Callable[[nest.Nest], Any]) -> values.Goals | None:
    """Returns the goals of all frames, if `find` only makes views."""
    two = nest.map(lambda column: column[:2], self.frames.observation)
    with np.errstate(all='ignore'):  # The rows may still be blank.
      parts = values.parts(values.convert(find(two)))
    if not all(np.may_share_memory(x, self.store.packed) for x in parts):
      return None
    return values.convert(find(self.frames.observation))

  def _reader(
    self, find: Callable[[nest.Nest], Any]
  ) -> Callable[[np.ndarray], values.Goals]:
    observation, views = self.frames.observation, self._views(find)
    if views is None:
      return lambda frame: values.convert(find(nest.take(observation, frame)))
    return functools.partial(nest.take, views)


def index_columns(source: source_lib.EpisodeSource) -> dict[str, Any]:
  """Returns the columns that a store needs in order to avoid unsafe goals."""
  if (safe := pool_lib.safe_frames(source)) is None:
    return {}
  rank, select = [column.astype(np.int32) for column in safe]
  return {'unsafe': source.unsafe, 'rank': rank, 'select': select}
