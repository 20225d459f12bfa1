"""`GoalSampler`: goal-conditioned NumPy batches, straight from files."""

import operator
import os
import secrets
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest, ranges, versions
from relabel.goals import layouts, strategies, values
from relabel.goals import rewards as rewards_lib
from relabel.goals.source import Places
from relabel.goals.steps import Steps
from relabel.offline import fixed_store, intake
from relabel.offline import rows as rows_lib
from relabel.sampling import store_source
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rules as rules_lib
from relabel.transforms import runner

# Positions are drawn for so many rows at a time.
_AHEAD = 16384
_STATE_VERSION = 1
_STATE = ('version', 'frames', 'seed', 'worker', 'block', 'size', 'used')
# What a sampler makes from its arguments.
_OPENED = ('_store', '_starts', '_facts', '_extras', '_scored')
_OWN = ('_draw', '_drawn', '_lock')  # No two samplers share these.


class Goal(NamedTuple):
  """The goals of one name, for B steps t. What wasn't asked for is None.

  Attributes:
    observation: The whole observation of each goal's frame.
    offset: int64 [B], how many frames after t that is; -1 for a goal from
      anywhere, from the past, or from no frame.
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

  _drawn: Any  # The block: its settings, its rows, its tables.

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
      errors.instance('strategy', strategy)
      strategies.check_draws(strategy)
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
    self._seed, self._worker = runner.resolve_seed(seed), _torch_worker()
    self._pid, self._is_chosen = os.getpid(), False  # By `for_worker`.
    # The number of the block of rows, its batches' size, and how many are used.
    self._block = self._size = self._used = 0
    self._open()
    self._num_frames = self._store.num_frames

  def sample(self, batch_size: int | None = None) -> GoalBatch:
    """Returns the next batch, in arrays of its own."""
    count = errors.whole_number(
      'batch_size', self.batch_size if batch_size is None else batch_size
    )
    with self._lock:
      rows, tables = self._next_rows(count)
    frames, step = self._store.columns.frames, rows.step
    before, after, acted = step, step + 1, step
    history_mask = action_mask = None
    if self._history:
      back, time = np.arange(self._history)[::-1], rows.time[:, None]
      history_mask = back <= time
      before = step[:, None] - np.minimum(back, time)
      after = after[:, None] - np.minimum(back, time + 1)
    if self._chunk:
      ahead, left = np.arange(self._chunk), rows.steps_left[:, None]
      action_mask = ahead < left
      acted = step[:, None] + np.minimum(ahead, left - 1)
    facts = {}
    if self._facts:
      episode = self._starts.searchsorted(step, side='right') - 1
      facts = nest.take(self._facts, episode)
    return GoalBatch(
      nest.take(frames.observation, before),
      nest.take(frames.observation, after),
      nest.take(frames.action, acted),
      nest.take(frames.reward, step),
      nest.take(frames.discount, step),
      {name: self._goal(rows, name, tables[name]) for name in rows.goals},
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
    key = [errors.whole_number('index', index, 0)]
    seeds = np.random.SeedSequence(self._seed, spawn_key=key)
    other = object.__new__(type(self))
    vars(other).update(vars(self))
    other._seed = int(seeds.generate_state(1, np.uint64)[0]) >> 1
    other._pid, other._is_chosen = os.getpid(), True
    other._worker = other._block = other._size = other._used = 0
    other._start()
    return other

  @property
  def state(self) -> dict[str, int]:
    """A few integers. Assign them to a like sampler to resume from here."""
    with self._lock:
      self._notice_worker()
      numbers = self._seed, self._worker, self._block, self._size, self._used
    head = _STATE_VERSION, self._num_frames
    return dict(zip(_STATE, head + numbers, strict=True))

  @state.setter
  def state(self, state: Mapping[str, int]) -> None:
    if not isinstance(state, Mapping) or 'version' not in state:
      raise errors.InputError("Assign what a sampler's `state` gave.")
    versions.check('the state', state['version'], _STATE_VERSION)
    _, frames, *numbers = [
      errors.whole_number(
        f"The state's {k}", np.array(state.get(k)).tolist(), 0
      )
      for k in _STATE
    ]
    if frames != self._num_frames:
      raise errors.InputError(
        f'The state is that of a sampler of {frames:,} frames, but this one '
        f'has {self._num_frames:,}. Resume on the same data.'
      )
    with self._lock:
      self._seed, self._worker, self._block, self._size, self._used = numbers
      self._pid, self._drawn = os.getpid(), None

  def __getstate__(self) -> dict[str, Any]:
    """Leaves out the data, unless it came as `Episodes`: files are reopened."""
    return {**vars(self), **dict.fromkeys(_OPENED + _OWN)}

  def __setstate__(self, state: dict[str, Any]) -> None:
    vars(self).update(state)
    self._open()
    if self._store.num_frames != self._num_frames:
      raise errors.InputError(
        f'The files had {self._num_frames:,} frames when the sampler was made, '
        f'and now have {self._store.num_frames:,}. Make a new sampler.'
      )

  def _open(self) -> None:
    parts = fixed_store.open_parts(self._source)
    if self._hindsight:
      parts, self._terminate = intake.prepare(parts, self._hindsight)
    store = fixed_store.FixedStore(parts, fixed_store.index(parts))
    self._store = store
    self._starts = ranges.starts(store.lengths)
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
    self._start()

  def _start(self) -> None:
    self._draw = rows_lib.Drawer(self._store, self._goals, self._subgoal_steps)
    self._lock, self._drawn = threading.Lock(), None

  def _notice_worker(self) -> None:
    """Gives a copy in another process draws of its own."""
    if self._pid != os.getpid():
      self._worker = _torch_worker() or (
        self._worker if self._is_chosen else secrets.randbits(63)
      )
      self._pid, self._drawn = os.getpid(), None

  def _next_rows(self, count: int) -> tuple[rows_lib.Rows, Any]:
    """A block's rows depend on the seed, the worker and its number alone."""
    self._notice_worker()
    settings = list(map(strategies.plan_of, self._goals.values()))
    batches = 1 if None in settings else max(_AHEAD // count, 1)
    if count != self._size or self._used >= batches:
      self._drawn = None
      self._block, self._size, self._used = self._block + 1, count, 0
    if self._drawn is None or self._drawn[0] != settings:
      rng = np.random.default_rng([self._seed, self._worker, self._block])
      self._drawn = settings, *self._draw(rng, batches * count)
    part = slice(self._used * count, (self._used + 1) * count)
    self._used += 1
    return nest.map(operator.itemgetter(part), self._drawn[1]), self._drawn[2]

  def _goal(self, rows: rows_lib.Rows, name: str, table: Any) -> Goal:
    if not rows.into_filler.any():
      return self._drawn_goal(rows.step, rows.goals[name], table)
    result = self._own_goal(rows.step)
    if len(rest := (~rows.into_filler).nonzero()[0]):
      places = nest.take(rows.goals[name], rest)
      drawn = self._drawn_goal(rows.step[rest], places, table)
      for whole, part in zip(result, drawn, strict=True):
        if whole is not None:
          for a, b in zip(nest.flatten(whole), nest.flatten(part), strict=True):
            a[rest] = b
    return result

  def _own_goal(self, step: np.ndarray) -> Goal:
    """Returns the goals of terminal steps whose next frame is unknown."""
    frames = self._store.columns.frames
    observation = nest.take(frames.observation, step)
    offset, subgoal = np.zeros(len(step), np.int64), None
    reward = discount = None
    if self._subgoal_steps:
      subgoal = nest.take(frames.observation, step)
    if isinstance(self._reward, str):
      reward, discount = np.zeros((2, len(step)), np.float32)
    elif self._reward is not None:
      reward, discount = nest.take((frames.reward, frames.discount), step)
    if self._layout is not None:  # The stored reward is for the stored goal.
      offset -= 1
      for achieved, desired in zip(
        nest.flatten(self._layout.achieved(observation)),
        nest.flatten(self._layout.desired(observation)),
        strict=True,
      ):
        achieved[...] = desired
    return Goal(observation, offset, subgoal, reward, discount)

  def _drawn_goal(
    self, step: np.ndarray, rows: rows_lib.GoalRows, table: Any
  ) -> Goal:
    frames = self._store.columns.frames
    observation = nest.take(
      frames.observation if table is None else table, rows.row
    )
    subgoal = reward = discount = None
    if self._subgoal_steps:
      subgoal = nest.take(frames.observation, rows.subgoal)
    if isinstance(self._reward, str):
      success = rows.row == step if table is None else rows.offset == 0
      reward = success.astype(np.float32) - 1
      discount = (~(success & self._terminate)).astype(np.float32)
    elif self._reward is not None:
      source, discount = self._scored, nest.take(frames.discount, step)
      goal = Places(rows.row)
      if table is not None:
        found = source.layout.achieved(observation)  # type: ignore[union-attr]
        goal = Places.of(values.cast(values.convert(found), source.no_goals))
      rules = rules_lib.Rules(self._reward, self._terminate)
      if self._layout is None:  # With no stored goal, every termination stands.
        reward, success = rules.score(source, step, goal)
        discount[success & rules.cuts()] = 0
      else:
        reward, _ = rules.judge(Steps(source, step, goal), discount)
    return Goal(observation, rows.offset, subgoal, reward, discount)


def _torch_worker() -> int:
  """Returns a number from a `DataLoader` worker's seed; elsewhere 0."""
  # PyTorch seeds its workers anew at each epoch, from its own seed.
  torch_data: Any = sys.modules.get('torch.utils.data')
  info = torch_data and torch_data.get_worker_info()
  return info.seed + 1 if info else 0


def _pick(kind: str, found: dict[str, Any], names: list[str]) -> dict[str, Any]:
  found = {**nest.named(found), **found}
  if missing := [name for name in names if name not in found]:
    raise errors.InputError(
      f'The episodes have no {kind} {missing[0]!r}. Name some of {list(found)}.'
    )
  return {name: found[name] for name in names}
