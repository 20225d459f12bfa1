"""Where the rows of offline batches lie: their steps, and their goals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import plans, strategies, values
from relabel.goals.source import Places
from relabel.offline import columns, fixed_store, streams
from relabel.sampling import store as store_lib
from relabel.sampling import store_source
from relabel.sampling.windows import GOAL, START

_NO_ROWS = np.arange(0)
_NO_DESIRED = (
  "A GoalSampler's goals are whole frames, and a desired goal is none. "
  'Use AnyEpisode, or as_dataset with a Hindsight.'
)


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
    frame: [B], the frame that each goal is, or -1 if that isn't known.
    offset: [B], as in the batch.
    subgoal: [B], the frames of the subgoals.
    row: [B], the goals' frames, or their rows in the strategy's own table.
  """

  frame: np.ndarray
  offset: np.ndarray
  subgoal: np.ndarray
  row: np.ndarray


class Rows(NamedTuple):
  """The positions of B rows.

  Attributes:
    step: [B], frame t.
    goals: Those of each name.
    tables: For each name, any goals that are no stored frames.
    into_filler: The rows of terminal steps whose next frame is unknown.
      No strategy draws for such a step. Its goals are its own frame.
  """

  step: np.ndarray
  goals: dict[str, GoalRows]
  tables: dict[str, values.Goals]
  into_filler: np.ndarray


class _Frames(store_source.StoreSource):
  """Frames as goals. One from anywhere is named a whole store further on."""

  def achieved(self, frame: np.ndarray) -> values.Goals:
    return super().achieved(frame % self.store.capacity)

  def drawn(self, goal: np.ndarray) -> tuple[np.ndarray, Places]:
    if (goal < -1).any():
      raise errors.InputError(_NO_DESIRED)
    return super().drawn(goal)


def check(strategy: Any) -> None:
  """Raises unless a strategy can draw whole observations as goals."""
  errors.instance('strategy', strategy)
  strategies.check_draws(strategy)
  if (plan := strategies.plan_of(strategy)) and plan.has_desired:
    raise errors.InputError(_NO_DESIRED)


class Drawer:
  """Draws rows, with the strategies and the draws that buffers use."""

  def __init__(
    self,
    store: fixed_store.FixedStore,
    goals: Mapping[str, Any],
    subgoal_steps: int | None,
  ) -> None:
    self._store, self._source = store, _Frames(store, WholeFrames())
    self._source.elsewhere = store.capacity
    self._goals = goals
    self._subgoal_steps = min(subgoal_steps or 0, store.capacity)
    self._states: dict[str, Any] = {name: {} for name in goals}
    self._has_filler = bool(store.columns.filler.any())
    self._is_loaded = False

  def __call__(self, key: int, count: int) -> Rows:
    """Returns the rows that `key` fixes."""
    if not self._is_loaded:
      self._load()
    size = count
    if self._has_filler or self._source.unsafe is not None:
      size += count // 16 + 8  # Some steps will probably get no goal.
    for attempt in range(8):
      rows = self._try(
        streams.key(key, attempt) if attempt else key, size, count
      )
      if len(rows.step) == count:
        return rows
      size = min(
        2 * size * count // (len(rows.step) + 1) + 64, 64 * count + 4096
      )
    raise errors.InputError(
      'Hardly any step has a known next frame and gets a goal from every '
      'strategy. Pass episodes with their final observations, and strategies '
      'that give nearly every step a goal.'
    )

  def _load(self) -> None:
    """Loads Numba and the compiled loops, while any fork waits."""
    with store_lib.LOADING:
      step = self._store.draw_steps(np.random.default_rng(0), 1)
      self._locate(step, step)
      columns.Columns(step, [step]).take(step[:0])
    self._is_loaded = True

  def _try(self, key: int, size: int, count: int) -> Rows:
    """Draws `size` steps, and keeps up to `count` that have all their goals."""
    store, windows = self._store, np.empty((4, size), np.int64)
    chances, step = np.empty((2, size), np.float32), windows[START]
    tables: dict[str, Any] = {}
    goals, missing, has_steps = {}, 0, False
    if not self._goals:
      store.draw(key, None, 0.0, windows, chances)
    for number, (name, strategy) in enumerate(self._goals.items()):
      plan, tables[name] = strategies.plan_of(strategy), None
      if plan is not None:
        if plan.has_desired:  # A mixture's weights may have been edited.
          raise errors.InputError(_NO_DESIRED)
        plan = plans.marking(plan, store.capacity)
      own = streams.key(key, 'goal', number) if number else key
      store.draw(own, plan, 1.0, windows, chances, has_steps)
      has_steps = True
      if plan is None:
        goals[name], tables[name] = self._ask(name, own, step)
        missing += 1
      else:
        goals[name], lacking = self._locate(step, windows[GOAL])
        missing += lacking
    if not missing and size == count:
      return Rows(step, goals, tables, _NO_ROWS)

    complete = self._source.usable_steps(step) > 0
    into_filler = ~complete
    ends = step[into_filler]
    terminal = nest.take(store.columns.frames.discount, ends) == 0
    if self._source.unsafe is not None:  # Its frame serves as its goal.
      terminal &= ~self._source.unsafe[ends]
    into_filler[~complete] = terminal
    ends = ends[terminal]
    for goal in goals.values():
      complete &= goal.row >= 0
      if len(ends):
        goal.frame[into_filler] = goal.subgoal[into_filler] = ends
        goal.offset[into_filler] = 0
    kept = (complete | into_filler).nonzero()[0][:count]
    step, goals = nest.take((step, goals), kept)
    return Rows(step, goals, tables, into_filler[kept].nonzero()[0])

  def _ask(
    self, name: str, key: int, step: np.ndarray
  ) -> tuple[GoalRows, values.Goals]:
    """Calls a strategy's `draw`. Also returns its table of goals, if any."""
    rng, wanted = np.random.default_rng(key), np.ones(len(step), bool)
    found, places = self._source.ask(
      self._goals[name], self._states[name], rng, step, wanted
    )
    frame, row = np.full((2, len(step)), -1, np.int64)
    frame[found], row[found] = places.frames(), places.row
    goal, _ = self._locate(step, frame)
    if places.table is None or not len(found):
      return goal, None
    return goal._replace(row=row), places.table

  def _locate(self, step: np.ndarray, goal: np.ndarray) -> tuple[GoalRows, int]:
    """Also returns how many of the goals are no frames."""
    index, out = self._store.columns, np.empty((3, len(step)), np.int64)
    missing = columns.kernels().locate(
      step, goal, index.steps_to_end, index.filler, self._subgoal_steps, out
    )
    frame = out[0]
    return GoalRows(frame, out[1], out[2], frame), missing
