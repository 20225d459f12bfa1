"""The one sampler: it makes a batch of windows when it is asked for one.

A batch takes four steps, and nothing but the random state outlasts it:

    draw     picks the steps, and the positions of their goals     kernels.py
    gather   copies rows, puts the goals in, lists steps to score  kernels.py
    reward   scores those steps                                    rules.py
    finish   writes the rewards, cuts at a success, and pads       kernels.py

Only `draw` holds the store's lock, so no code of the user's runs under it. A
writer may therefore evict an episode while a batch is being made. It says so
before it overwrites anything, and the windows concerned are drawn again.
"""

from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.frames import Frames
from relabel.goals import layouts, strategies
from relabel.goals.source import Places
from relabel.goals.steps import Steps
from relabel.sampling import forks, store_source
from relabel.sampling import priorities as priorities_lib
from relabel.sampling import store as store_lib
from relabel.sampling import windows as windows_lib
from relabel.sampling.windows import GOAL, ID, LEFT, START, SampleInfo
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import rules as rules_lib

Batch = tuple[Frames, SampleInfo]
# After so many attempts that a writer has spoilt, a copy of the store is read.
_ATTEMPTS = 6
_NO_BYTES, _NO_FLAGS = np.zeros(0, np.uint8), np.zeros(0, bool)


class Sampler:
  """Draws windows from a store, and relabels some of them.

  Any thread may sample. For the arguments see `HindsightReplayBuffer`.

  Attributes:
    goes_on: Whether the stored episodes have shown that the task goes on after
      a success. That decides an unset `terminate`.
  """

  importance_exponent = 0.0
  goes_on = False
  priorities: priorities_lib.Priorities | None = None

  def __init__(
    self,
    store: store_lib.Store,
    hindsight: hindsight_lib.Hindsight | None = None,
    relabel_probability: float = 0.0,
    gamma: float | None = None,
    seed: Any = None,
    rescore: rescore_lib.Rescore | None = None,
  ) -> None:
    if hindsight:
      strategies.check_draws(hindsight.strategy)
    self.store, self.hindsight, self.rescore = store, hindsight, rescore
    self.relabel_probability = errors.number(
      'relabel_probability', relabel_probability, 0, 1
    )
    self.gamma = windows_lib.check_gamma(gamma)
    is_shared = isinstance(seed, np.random.Generator)
    self.rng = seed if is_shared else forks.generator(seed, self)
    self._random_bits = self.rng.bit_generator.random_raw
    self._state: dict[str, Any] = {}  # The strategy's.
    self._source = store_source.StoreSource(store, None)

  def sample(
    self, count: int, num_steps: int | None = 2, judge_last: bool = True
  ) -> Batch:
    """Returns windows [count, num_steps, ...], which may be strided views.

    Args:
      count: How many windows.
      num_steps: The frames in each; None for single steps with no time axis.
      judge_last: Whether the step that begins at a window's last frame is
        scored too. If not, that frame's reward and marks mean nothing.
    """
    if type(count) is not int or count < 1:  # Quicker than the check itself.
      count = errors.whole_number('The batch size', count)
    if type(num_steps) is int and num_steps > 1:
      return self._sample(count, num_steps, num_steps - (not judge_last))
    size = windows_lib.size_of(num_steps)
    frames, info = self._sample(count, size, size - (not judge_last))
    return windows_lib.shorten(frames, num_steps), info

  def _sample(
    self, count: int, size: int, judged: int, attempts: int = _ATTEMPTS
  ) -> Batch:
    """Makes a batch, and replaces any windows that a writer may have torn."""
    hindsight, store, source = self.hindsight, self.store, self._source
    layout, plan = None, None
    if hindsight:
      layout, plan = hindsight.layout, strategies.plan_of(hindsight.strategy)
    if source.layout is not layout or source.edits != layouts.Editable.edits:
      source = self._source = store_source.StoreSource(store, layout)
    windows = np.empty((4, count), np.int64)
    chances = np.empty((2, count), np.float32)
    key = self._random_bits() >> 1
    with store.lock:
      if self.priorities:
        self.priorities.draw(~key, self.importance_exponent, windows, chances)
      store.draw(
        key, plan, self.relabel_probability, windows, chances, self.priorities
      )
      before = store.state
      if not attempts:
        source = store_source.StoreSource(store.copy(), layout)
    try:
      batch, goal = self._make(source, plan, size, judged, windows, chances)
    except Exception:
      if not attempts or store.kept(before, windows[: GOAL + 1]).all():
        raise  # No torn frame can be the cause.
      return self._sample(count, size, judged, attempts - 1)
    if not attempts or store.state is before:
      return batch
    whole = store.kept(before, windows[START]) & store.kept(
      before, goal.frames()
    )
    if whole.all():
      return batch
    rest = self._sample(int((~whole).sum()), size, judged, attempts - 1)
    for column, new in zip(*map(nest.flatten, (batch, rest)), strict=True):
      column[~whole] = new
    return batch

  def _make(
    self,
    source: store_source.StoreSource,
    plan: Any,
    size: int,
    judged: int,
    windows: np.ndarray,
    chances: np.ndarray,
  ) -> tuple[Batch, Places]:
    """Gathers, scores and finishes the windows. Also returns their goals."""
    kernels, hindsight = store_lib.kernels(), self.hindsight
    reader = source.reader(size, self.gamma)
    goal, rules = Places(windows[GOAL]), None
    if hindsight:
      rules = hindsight._rules(self.goes_on)
      if plan is None or plan.has_desired or rules.filters:
        goal = self._choose(source, rules, plan, windows)

    count, index = len(goal.row), source.store.columns
    room = count * judged + 16 & -16  # Each part of the goals stays aligned.
    runs, goal_bytes = reader.runs, reader.goal_bytes
    if goal.table is not None:
      runs, goal_bytes = reader.plain, 0
    rows = np.empty((count, size, reader.width), np.uint8)
    listed = np.empty((3, room), np.int64)
    goals = np.empty((2, room * goal_bytes), np.uint8)
    total, ended, shown = kernels.gather(
      index.steps_to_end,
      index.filler,
      runs,
      reader.starts,
      judged,
      windows,
      rows,
      listed,
      goals,
    )

    reward, success, terminate = _NO_BYTES, _NO_FLAGS, False
    if total and rules:
      pair = reader.goals(goals, room, total) if goal_bytes else None
      scored = pair and reader.few_floats and rules.score_goals(source, *pair)
      if not scored:
        new = Places(listed[1, :total], goal.table)
        steps = Steps(source, listed[0, :total], new)
        if pair:
          steps.achieved_goal, steps.desired_goal = pair
        scored = rules.score_steps(steps)
      reward, success = scored
      reward, terminate = reward.view(np.uint8), rules.cuts()
      if ended:
        which = listed[2, :ended]
        last = windows[LEFT, which] - 1
        discount = rules.final_discount(source, windows[START, which] + last)
        reader.discount(rows)[which, last] = discount

    mask = np.empty((count, size - 1), np.float32)
    kernels.finish(
      reader.fields,
      reader.marks,
      judged,
      terminate,
      reward,
      success,
      windows,
      rows,
      mask,
    )
    frames = reader.frames(rows)
    if total and not shown:
      _show_goals(source, frames, goal)
    if self.rescore:
      self._rescore(source.store, frames, windows, judged)
    info = windows[ID], chances[0], chances[1], mask
    return (frames, tuple.__new__(SampleInfo, info)), goal

  def _choose(
    self,
    source: store_source.StoreSource,
    rules: rules_lib.Rules,
    plan: Any,
    windows: np.ndarray,
  ) -> Places:
    """Does the part of a draw that takes Python: a strategy, or a filter."""
    start, row = windows[START], windows[GOAL]
    if plan is None:
      wanted = self.rng.random(len(start)) < self.relabel_probability
      strategy = self.hindsight.strategy  # type: ignore[union-attr]
      chosen, goal = source.ask(strategy, self._state, self.rng, start, wanted)
    else:
      chosen, goal = source.drawn(row)
    if rules.filters:
      keep = rules.keeps(source, start[chosen], goal)
      chosen, goal = chosen[keep], goal[keep]
    row[:] = -1
    row[chosen] = goal.row
    return Places(row, goal.table, goal.origin)

  def _rescore(
    self, store: store_lib.Store, frames: Frames, windows: Any, judged: int
  ) -> None:
    """Scores the windows that keep their stored goal."""
    rescore: Any = self.rescore
    source = store_source.StoreSource(store, rescore.layout)
    start = windows[START]
    real = source.usable_steps(start).clip(0, judged) * (windows[GOAL] < 0)
    window, time = ranges.owners(real), ranges.spans(0, real)
    rules = rules_lib.Rules(rescore.reward)
    frames.reward[window, time], _ = rules.score(source, start[window] + time)


def _show_goals(
  source: store_source.StoreSource, frames: Frames, goal: Places
) -> None:
  """Has the layout write the new goals, where copying bytes wouldn't do."""
  size = frames.step_type.shape[1]
  chosen = (goal.row >= 0).nonzero()[0]
  observation = nest.map(_end_to_end, frames.observation)
  rules_lib.write_goals(
    frames._replace(observation=observation),
    ranges.runs(chosen * size, size),
    source,
    goal[chosen.repeat(size)],
  )


def _end_to_end(column: np.ndarray) -> np.ndarray:
  """Returns a view [B * size, ...] of windows [B, size, ...]."""
  return column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
