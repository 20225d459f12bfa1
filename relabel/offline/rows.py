"""Where the rows of offline batches lie: their steps, and their goals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import values
from relabel.offline import fixed_store
from relabel.sampling import store_source


class WholeFrames:
  """The layout under which a goal is a whole observation."""

  def achieved(self, observation: nest.Nest) -> nest.Nest:
    return observation

  desired = achieved

  def set_goal(self, observation: nest.Nest, goal: nest.Nest) -> nest.Nest:
    return observation


class GoalRows(NamedTuple):
  """Where the goals of one name are.

  Attributes:
    row: [B], their frames, or rows of the strategy's own table.
    offset: [B], as in the batch.
    subgoal: [B], the frames of the subgoals, if there are any.
  """

  row: np.ndarray
  offset: np.ndarray
  subgoal: Any = ()


class Rows(NamedTuple):
  """The positions of B rows.

  Attributes:
    step: [B], frame t.
    time: [B], t.
    steps_left: [B], the steps of its episode from t on.
    into_filler: [B], whether the step is terminal and its next frame unknown.
      No strategy draws for such a step, and its `goals` mean nothing.
    goals: Those of each name.
  """

  step: np.ndarray
  time: np.ndarray
  steps_left: np.ndarray
  into_filler: np.ndarray
  goals: dict[str, GoalRows]


class _Frames(store_source.StoreSource):
  """Frames as goals. One from anywhere is named a whole store further on."""

  def achieved(self, frame: np.ndarray) -> values.Goals:
    return super().achieved(frame % self.store.capacity)


class Drawer:
  """Draws rows, with the strategies and the draws that buffers use."""

  def __init__(
    self,
    store: fixed_store.FixedStore,
    strategies: Mapping[str, Any],
    subgoal_steps: int | None,
  ) -> None:
    self._source = _Frames(store, WholeFrames())
    self._source.elsewhere = store.capacity
    self._strategies, self._subgoal_steps = strategies, subgoal_steps
    self._states: dict[str, Any] = {name: {} for name in strategies}

  def __call__(
    self, rng: np.random.Generator, count: int
  ) -> tuple[Rows, dict[str, values.Goals]]:
    """Returns rows, and the tables of any goals that are no stored frames."""
    size = count
    for _ in range(8):
      rows, tables = self._try(rng, size)
      if len(rows.step) >= count:
        return nest.map(lambda column: column[:count], rows), tables
      size = min(
        2 * size * count // (len(rows.step) + 1) + 64, 64 * count + 4096
      )
    raise errors.InputError(
      'Hardly any step has a known next frame and gets a goal from every '
      'strategy. Pass episodes with their final observations, and strategies '
      'that give nearly every step a goal.'
    )

  def _try(self, rng: np.random.Generator, count: int) -> tuple[Rows, Any]:
    """Draws steps, and leaves out those that lack a goal."""
    store, ahead = self._source.store, self._subgoal_steps
    drawn = store.draw_steps(rng, count)
    kept = (self._source.usable_steps(drawn) > 0).nonzero()[0]
    step = drawn.take(kept)
    time, left = self._source.time(step), self._source.usable_steps(step)
    goals, tables, complete = {}, {}, np.ones(len(step), bool)
    for name, strategy in self._strategies.items():
      state = self._states[name]
      found, places = self._source.ask(strategy, state, rng, step, step >= 0)
      row = np.full(len(step), -1)
      row[found], tables[name] = places.row, places.table
      complete &= row >= 0
      frame = np.full(len(step), -1)
      frame[found] = places.frames()
      if places.table is None:
        row -= store.capacity * (row >= store.capacity)
      offset = frame - step
      offset[(offset < 0) | (offset > left)] = -1
      goals[name] = GoalRows(row, offset)
      if ahead:
        reach = np.minimum(np.where(offset < 0, left, offset), ahead)
        goals[name] = GoalRows(row, offset, step + reach)
    into_filler = np.zeros(count, bool)
    if len(kept) < count:
      into_filler = nest.take(store.columns.frames.discount, drawn) == 0
      into_filler[kept] = False
      if self._source.unsafe is not None:  # Its frame serves as its goal.
        into_filler &= ~self._source.unsafe[drawn]
      goals = nest.map(lambda x: _spread(x, kept, count), goals)
      complete = _spread(complete, kept, count) | into_filler
      time = _spread(time, kept, count)
      time[into_filler] = self._source.time(drawn[into_filler])
    to_end = store.columns.steps_to_end.take(drawn)
    rows = Rows(drawn, time, to_end, into_filler, goals)
    if not complete.all():
      rows = nest.take(rows, complete.nonzero()[0])
    return rows, tables


def _spread(column: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
  """Returns [count], with `column` at `rows` and zeros elsewhere."""
  result = np.zeros(count, column.dtype)
  result[rows] = column
  return result
