"""`GoalSampler`: goal-conditioned NumPy batches, straight from files."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts, strategies, values
from relabel.goals import rewards as rewards_lib
from relabel.goals.source import Places
from relabel.goals.steps import Steps
from relabel.offline import columns, fixed_store, intake, streams
from relabel.offline import rows as rows_lib
from relabel.sampling import around, store_source
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rules as rules_lib
from relabel.transforms import runner

# What a sampler makes from its arguments, and a pickle leaves out.
_OPENED = (
  '_store',
  '_facts',
  '_extras',
  '_scored',
  '_draw',
  '_observation',
  '_action',
  '_outcome',
)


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
  """

  observation: Any
  offset: np.ndarray
  subgoal: Any = None
  reward: Any = None
  discount: Any = None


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
    ids: int64 [B], the position of frame t among all frames.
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


class GoalSampler:
  """Draws steps uniformly, each with named goals that are whole frames.

  It samples an `.npz` of ours in place, with no TensorFlow. Iterating it
  gives batches for ever. In a worker process it draws batches of its own.

  Args:
    source: A path, a glob, a list of them, or `Episodes`.
    goals: A strategy for each name, as in `{'actor': relabel.Future()}`.
    history: How many frames make an observation.
    chunk: How many steps' actions to give.
    subgoal_steps: How far ahead subgoals lie, at most.
    seed: Fixes the batches, given the same order of calls.
    batch_size: The size of a batch, unless `sample` is told another.
    reward: Gives each goal a reward and a discount, by the rules for copies.
      With 'ogbench' a step succeeds if the goal is its own frame, and gets
      reward 0 and discount 0; any other gets -1 and 1.
    layout: Picks the goals that `reward` compares; by default it gets whole
      observations.
    terminate: Whether a success by `reward` has discount 0. By default it
      does, unless the reward's environment or, with a `layout`, the stored
      episodes go on after a success.
    audit: As for `Hindsight`, if there is a `layout`.
    facts: The names of the episodes' facts to give.
    extras: The names, or paths like `infos/goal`, of the extras to give.
  """

  def __init__(
    self,
    source: Any,
    goals: Mapping[str, strategies.Strategy],
    *,
    history: int | None = None,
    chunk: int | None = None,
    subgoal_steps: int | None = None,
    seed: int | None = None,
    batch_size: int = 256,
    reward: rewards_lib.Reward | str | None = None,
    layout: layouts.Layout | None = None,
    terminate: bool | None = None,
    audit: str = 'error',
    facts: Iterable[str] = (),
    extras: Iterable[str] = (),
  ) -> None:
    if not isinstance(goals, Mapping) or not all(
      hasattr(x, 'draw') or hasattr(x, 'propose') for x in goals.values()
    ):
      raise errors.InputError(
        "goals must name its strategies, as in {'actor': relabel.Future()}."
      )
    for strategy in goals.values():
      rows_lib.check(strategy)
    sizes = {'history': history, 'chunk': chunk, 'subgoal_steps': subgoal_steps}
    self._history, self._chunk, self._subgoal_steps = [
      None if size is None else errors.whole_number(name, size)
      for name, size in sizes.items()
    ]
    if not (reward is None or reward == 'ogbench' or callable(reward)):
      raise errors.InputError(
        f"reward must be a reward such as SparseReward(...), or 'ogbench'; "
        f'got {reward!r:.80}.'
      )
    if callable(reward):
      errors.instance('reward', reward, '__call__')
    elif layout is not None:
      raise errors.InputError(
        'layout only picks the goals that a reward compares. Pass one, or '
        'leave the layout out.'
      )
    if isinstance(reward, rewards_lib.ObservationReward) and layout is None:
      raise errors.InputError(
        'An ObservationReward sees a goal only where a layout writes it into '
        'the observation. Pass layout.'
      )
    layouts.check(layout)
    self.batch_size = errors.whole_number('batch_size', batch_size)
    self._source = fixed_store.resolve(source)
    self._goals, self._layout = dict(goals), layout
    if terminate is None:
      terminate = getattr(reward, 'terminates', None)
    self._reward, self._terminate = reward, terminate is None or bool(terminate)
    self._hindsight = None
    if callable(reward) and layout is not None:
      self._hindsight = hindsight_lib.Hindsight(
        layout, reward, strategies.Final(), terminate=terminate, audit=audit
      )
    self._names = [
      [x] if isinstance(x, str) else list(x) for x in (facts, extras)
    ]
    seed = runner.resolve_seed(seed)
    self._stream = streams.Stream(seed, streams.torch_worker())
    self._checksums = self._open()
    self._num_frames = self._store.num_frames

  def sample(self, batch_size: int | None = None) -> GoalBatch:
    """Returns the next batch, in arrays of its own."""
    count = errors.whole_number(
      'batch_size', self.batch_size if batch_size is None else batch_size
    )
    rows = self._draw(self._stream.here().next_key(), count)
    step = rows.step
    before, after, acted = step, step + 1, step
    history_mask = action_mask = None
    index = self._store.columns
    if self._history:
      back, time = range(1 - self._history, 1), index.time[step]
      before, history_mask = around.before(step, time, back)
      after, _ = around.before(after, time + 1, back)
    if self._chunk:
      left = index.steps_to_end[step] - 1
      acted, action_mask = around.ahead(step, left, range(self._chunk))
    facts = {}
    if self._facts:
      episode = self._store.first_ids().searchsorted(step, side='right') - 1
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
      nest.take(self._extras, step),
      step,
    )

  def __iter__(self) -> Iterator[GoalBatch]:
    while True:
      yield self.sample()

  def for_worker(self, index: int) -> 'GoalSampler':
    """Returns a sampler whose batches are fixed by the seed and `index`.

    It shares this one's data. Workers of a PyTorch `DataLoader` that inherit it
    still draw batches of their own.
    """
    index = errors.whole_number('index', index, 0)
    seed = streams.key('worker', self._stream.seed, index)
    other = object.__new__(type(self))
    vars(other).update(vars(self))
    other._stream = streams.Stream(seed, is_chosen=True)
    other._draw = rows_lib.Drawer(self._store, self._goals, self._subgoal_steps)
    return other

  @property
  def state(self) -> dict[str, int]:
    """A few integers. Assign them to a like sampler to resume from here."""
    return self._stream.here().state(self._num_frames)

  @state.setter
  def state(self, state: Mapping[str, int]) -> None:
    self._stream = self._stream.resumed(state, self._num_frames)

  def __getstate__(self) -> dict[str, Any]:
    """Leaves out the data, unless it came as `Episodes`: files are reopened."""
    stream = self._stream.here().arguments()
    return {**vars(self), **dict.fromkeys(_OPENED), '_stream': stream}

  def __setstate__(self, state: dict[str, Any]) -> None:
    vars(self).update(state, _stream=streams.Stream(*state['_stream']))
    checksums = self._open()
    if self._store.num_frames != self._num_frames:
      raise errors.InputError(
        f'The files had {self._num_frames:,} frames when the sampler was made, '
        f'and now have {self._store.num_frames:,}. Make a new sampler.'
      )
    if checksums != self._checksums:
      raise errors.InputError(
        'The files hold other data than when the sampler was made. Make a new '
        'sampler.'
      )

  def _open(self) -> list[int]:
    """Opens the source, and returns the checksums of any files."""
    checksums: list[int] = []
    parts = fixed_store.open_parts(self._source, checksums)
    if self._hindsight:
      parts, self._terminate = intake.prepare(parts, self._hindsight)
    store = fixed_store.FixedStore(parts, fixed_store.index(parts))
    self._store = store
    facts, extras = self._names
    self._facts = nest.concatenate(
      [_pick('fact', p.facts, facts) for p in parts]
    )
    self._extras = fixed_store.join(
      [_pick('extra', p.extras, extras) for p in parts]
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
    return checksums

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
      reward, discount = 0 - miss, miss if self._terminate else miss + success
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
    return Goal(observation, goal.offset, subgoal, reward, discount)

  def _score(
    self, step: np.ndarray, goal: Places, ends: np.ndarray, discount: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns rewards and discounts. The steps at `ends` lead into filler."""
    rules = rules_lib.Rules(self._reward, self._terminate)  # type: ignore[arg-type]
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
