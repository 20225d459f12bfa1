"""The batches of a `GoalSampler`, and how one source's frames fill them."""

import copy
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, strategies, values
from relabel.goals import rewards as rewards_lib
from relabel.goals.source import Places
from relabel.goals.steps import Steps
from relabel.offline import columns, fixed_store, intake, on_demand
from relabel.offline import rows as rows_lib
from relabel.sampling import around, store_source
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rules as rules_lib


class Goal(NamedTuple):
  """The goals of one name, for B steps t. What wasn't asked for is None.

  Attributes:
    observation: The whole observation of each goal's frame.
    offset: int64 [B], how many frames after t that is; -1 for a goal from
      anywhere or from the past, and for one that a strategy gave as an array.
    subgoal: The observation min(`subgoal_steps`, offset) frames after t. For an
      offset of -1 it is `subgoal_steps` after t, clipped to the episode.
    reward: [B], that of step t under the goal.
    discount: [B], the same; 0 where the step terminates.
    extras: The extras of each goal's frame that were asked for. They are zeros
      or empty text for a goal that a strategy gave as an array.
  """

  observation: Any
  offset: np.ndarray
  subgoal: Any = None
  reward: Any = None
  discount: Any = None
  extras: Any = None


class GoalBatch(NamedTuple):
  """B steps t, with their goals. What wasn't asked for is None or empty.

  Attributes:
    observation: Frame t. With `history` it is [B, history, ...], newest last,
      and repeats the episode's first frame where needed.
    next_observation: Frame t + 1, in the same form.
    action: That of step t. With `chunk` it is [B, chunk, ...], and repeats the
      episode's last action where needed.
    reward: [B], as stored for step t. If the data has no rewards, a sampler's
      `reward` and `layout` score the step under its stored goal.
    discount: [B], as stored.
    goals: A `Goal` for each name.
    history_mask: bool [B, history], false for the repeats in `observation`.
    action_mask: bool [B, chunk], false for the repeats in `action`.
    facts: Those of each step's episode that were asked for.
    extras: Those of frame t that were asked for.
    ids: int64 [B], the position of frame t among all frames of its source.
    source: int64 [B], the position of each row's source in a weighted mix. It
      is 0 if there is only one source.
  """

  observation: Any
  next_observation: Any
  action: Any
  reward: Any
  discount: np.ndarray
  goals: dict[str, Goal]
  history_mask: Any
  action_mask: Any
  facts: dict[str, np.ndarray]
  extras: dict[str, Any]
  ids: np.ndarray
  source: np.ndarray


class Settings(NamedTuple):
  """What a batch holds: the checked arguments of a `GoalSampler`."""

  goals: Mapping[str, strategies.Strategy]
  history: int | None
  chunk: int | None
  subgoal_steps: int | None
  reward: rewards_lib.Reward | str | None
  layout: layouts.Layout | None
  terminate: bool | None
  audit: str
  facts: list[str]
  extras: list[str]


class Batcher:
  """Makes batches from the episodes of one source.

  Attributes:
    store: The episodes.
    terminate: Whether a success has discount 0.
  """

  def __init__(self, parts: list[Episodes], settings: Settings) -> None:
    self._goals, self._subgoal_steps = settings.goals, settings.subgoal_steps
    self._history, self._chunk = settings.history, settings.chunk
    self._reward, self._layout = settings.reward, settings.layout
    self.terminate = settings.terminate is None or bool(settings.terminate)
    self._has_costly = any(map(on_demand.has_costly, parts))
    index = fixed_store.index(parts)
    if callable(self._reward) and self._layout is not None:
      hindsight = hindsight_lib.Hindsight(
        self._layout,
        self._reward,
        strategies.Final(),
        terminate=settings.terminate,
        audit=settings.audit,
      )
      parts, self.terminate = intake.prepare(parts, hindsight)
    self.store = store = fixed_store.FixedStore(parts, index)
    self._facts = nest.concatenate(
      [_pick('fact', part.facts, settings.facts) for part in parts]
    )
    self._extras = fixed_store.join(
      [_pick('extra', part.extras, settings.extras) for part in parts]
    )
    self._scored = store_source.StoreSource(
      store, self._layout or rows_lib.WholeFrames()
    )
    self._draw = rows_lib.Drawer(store, self._goals, self._subgoal_steps)
    self._observation, self._action, self._outcome = [
      columns.Columns(
        field(store.columns.frames), list(map(field, store.parts))
      )
      for field in (
        operator.attrgetter('observation'),
        operator.attrgetter('action'),
        operator.attrgetter('reward', 'discount'),
      )
    ]

  def types(self) -> dict[str, str]:
    """Returns the `nest.row_types` of the stored fields that a batch shows."""
    frames = self.store.columns.frames
    names = 'observation', 'action', 'reward', 'discount'
    fields = {name: getattr(frames, name) for name in names}
    return nest.row_types(
      {**fields, 'facts': self._facts, 'extras': self._extras}
    )

  def anew(self) -> 'Batcher':
    """Returns a batcher of the same data, whose strategies have no state."""
    other = copy.copy(self)
    other._draw = rows_lib.Drawer(self.store, self._goals, self._subgoal_steps)
    return other

  def __call__(self, key: int, count: int) -> GoalBatch:
    """Returns the `count` rows that `key` fixes."""
    if not self._has_costly:
      return self._fill(self._draw(key, count), count)
    with on_demand.Batch():
      return self._fill(self._draw(key, count), count)

  def _fill(self, rows: rows_lib.Rows, count: int) -> GoalBatch:
    step = rows.step
    before, after, acted = step, step + 1, step
    history_mask = action_mask = None
    index = self.store.columns
    if self._history:
      back, time = range(1 - self._history, 1), index.time[step]
      before, history_mask = around.before(step, time, back)
      after, _ = around.before(after, time + 1, back)
    if self._chunk:
      left = index.steps_to_end[step] - 1
      acted, action_mask = around.ahead(step, left, range(self._chunk))
    facts = {}
    if self._facts:
      episode = self.store.first_ids().searchsorted(step, side='right') - 1
      facts = nest.take(self._facts, episode)

    # A column that is decoded on demand is asked only once for all of these.
    wanted = [before, after]
    for name, goal in rows.goals.items():
      if rows.tables[name] is None:
        wanted.append(goal.frame)
      if self._subgoal_steps:
        wanted.append(goal.subgoal)
    observation, next_observation, *others = self._observation.take(*wanted)
    shown = iter(others)
    ((reward, discount),) = self._outcome.take(step)
    return GoalBatch(
      observation,
      next_observation,
      self._action.take(acted)[0],
      reward,
      discount,
      {name: self._goal(rows, name, shown, discount) for name in rows.goals},
      history_mask,
      action_mask,
      facts,
      nest.take(self._extras, step) if self._extras else {},
      step,
      np.zeros(count, np.int64),
    )

  def _goal(
    self,
    rows: rows_lib.Rows,
    name: str,
    shown: Iterator[Any],
    stored: np.ndarray,
  ) -> Goal:
    """Returns the goals of one name.

    Args:
      rows: What was drawn.
      name: The name.
      shown: Gives the goals, unless they are in a table, and then any subgoals.
      stored: The stored discounts of the steps.
    """
    step, ends = rows.step, rows.into_filler
    goal, table = rows.goals[name], rows.tables[name]
    if table is None:
      observation = next(shown)
    else:
      observation = nest.take(table, goal.row)
      if len(ends):
        _put(observation, ends, self._observation.take(step[ends])[0])
    subgoal = next(shown) if self._subgoal_steps else None
    reward = discount = None
    if isinstance(self._reward, str):
      success = goal.frame == step
      if table is not None:  # A goal from no known frame is compared by value.
        same = _equal_rows(observation, self._observation.take(step)[0])
        success |= same & (goal.frame < 0)
      miss = (~success).astype(np.float32)
      reward, discount = 0 - miss, miss if self.terminate else miss + success
      if len(ends):
        discount[ends] = 0
    elif self._reward is not None:
      places = Places(goal.frame)
      if table is not None:
        found = self._scored.layout.achieved(observation)  # type: ignore[union-attr]
        places = self._scored.table(values.convert(found))
      reward, discount = self._score(step, places, ends, stored.copy())
      if len(ends) and self._layout is not None:
        ends = _show_stored_goals(self._layout, observation, ends)
        goal.offset[ends] = -1
        reward[ends] = self._outcome.take(step[ends])[0][0]
    extras = _extras_at(self._extras, goal.frame) if self._extras else {}
    return Goal(observation, goal.offset, subgoal, reward, discount, extras)

  def _score(
    self, step: np.ndarray, goal: Places, ends: np.ndarray, discount: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns rewards and discounts. The steps at `ends` lead into filler."""
    rules = rules_lib.Rules(self._reward, self.terminate)  # type: ignore[arg-type]
    after = step + 1
    after[ends] -= 1  # No reward reads filler: such a step stays in frame t.
    steps = Steps(self._scored, step, goal, next_frame=after)
    if self._layout is None:  # With no stored goal, every termination stands.
      reward, success = rules.score_steps(steps)
      discount[success & rules.cuts()] = 0
    else:
      discount[ends] = 1  # Or `judge` would read filler to see why they ended.
      reward, _ = rules.judge(steps, discount)
      discount[ends] = 0
    return reward, discount


def _show_stored_goals(
  layout: layouts.Layout, observation: nest.Nest, rows: np.ndarray
) -> np.ndarray:
  """Makes rows achieve their desired goal. Returns those where that worked."""
  edited = nest.take(observation, rows)
  desired = nest.map(np.copy, values.convert(layout.desired(edited)))
  achieved = values.convert(layout.achieved(edited))
  for slot, part in zip(*map(values.parts, (achieved, desired)), strict=True):
    if slot.flags.writeable:  # This has no effect on a goal that is computed.
      slot[...] = part
  achieved = values.convert(layout.achieved(edited))
  done = _equal_rows(achieved, desired).nonzero()[0]
  _put(observation, rows[done], nest.take(edited, done))
  return rows[done]


def _extras_at(extras: dict[str, Any], frame: np.ndarray) -> dict[str, Any]:
  """Returns the extras of frames, and blanks where a frame is -1."""
  result = nest.take(extras, frame.clip(0))
  if (unknown := frame < 0).any():
    for column in nest.flatten(result):
      kind = type(column.flat[0]) if column.dtype.hasobject else None
      column[unknown] = kind() if kind else np.zeros((), column.dtype)
  return result


def _equal_rows(one: nest.Nest, other: nest.Nest) -> np.ndarray:
  pairs = zip(nest.flatten(one), nest.flatten(other), strict=True)
  return np.all([(a == b).all(tuple(range(1, a.ndim))) for a, b in pairs], 0)


def _put(whole: nest.Nest, rows: np.ndarray, new: nest.Nest) -> None:
  for column, part in zip(nest.flatten(whole), nest.flatten(new), strict=True):
    column[rows] = part


def _pick(kind: str, found: dict[str, Any], names: list[str]) -> dict[str, Any]:
  found = {**nest.named(found), **found}
  if missing := [name for name in names if name not in found]:
    raise errors.InputError(
      f'The episodes have no {kind} {missing[0]!r}. Name some of {list(found)}.'
    )
  return {name: found[name] for name in names}
