"""Samples windows of a `Store`: first where, ahead of time, and then what."""

import copy
import dataclasses
import threading
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.frames import Frames
from relabel.goals import purity, strategies
from relabel.goals.source import Places
from relabel.sampling import ahead, seeds, store_source, windows
from relabel.sampling import block as block_lib
from relabel.sampling import priorities as priorities_lib
from relabel.sampling import store as store_lib
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import rules as rules_lib

Batch = tuple[Frames, windows.SampleInfo]
# The most windows that are made at once, which then stay in a near cache.
_BLOCK = 2048


class WindowSampler:
  """Relabels some windows, and may rescore the others.

  NumPy's overhead is spread by working ahead, as far as that calls no code of
  the user's, which might change between two batches: positions if the strategy
  is pure, and a few batches if the rest is too. At any change that work is
  thrown away, so each batch is a fair draw when it is asked for.

  Any thread may sample. For the arguments see `HindsightReplayBuffer`.
  """

  importance_exponent = 0.0
  _goes_on = False
  _priorities: priorities_lib.Priorities | None = None

  def __init__(
    self,
    store: store_lib.Store,
    like: Frames,
    hindsight: hindsight_lib.Hindsight | None,
    relabel_probability: float,
    gamma: float | None,
    seed: Any,
    rescore: rescore_lib.Rescore | None = None,
  ) -> None:
    if hindsight:
      strategies.check_draws(hindsight.strategy)
    self._store, self._hindsight, self._rescore = store, hindsight, rescore
    self.relabel_probability = errors.number(
      'relabel_probability', relabel_probability, 0, 1
    )
    self.gamma, self.lock = windows.check_gamma(gamma), threading.RLock()
    if not isinstance(seed, np.random.Generator):
      seed = seeds.generator(seed, self, type(self)._restart)
    self._rng = seed
    self._state: dict[str, Any] = {}  # The strategy's.
    self._pack = nest.packer((like, windows.SampleInfo(0, 0, 0, 0)))
    self._settings: Any = None  # Those under which the work ahead was done.
    self._restart()

  def sample(self, count: int, num_steps: int | None) -> Batch:
    """Returns windows [count, num_steps, ...], which may be strided views."""
    count = errors.whole_number('The batch size', count)
    size = windows.size_of(num_steps)
    settings: Any = (count, size, self.relabel_probability)
    if hindsight := self._hindsight:
      settings += (
        purity.settings(hindsight.strategy.draw),  # type: ignore[attr-defined]
        purity.settings(hindsight.reward.__call__),
        purity.settings(hindsight.layout.achieved),
        *map(id, vars(hindsight).values()),
      )
    with self.lock:
      if settings != self._settings:
        self._settings = None
        self._prepare(*settings[:5])
        self._settings = copy.deepcopy(settings)
      if not self._ahead.batches:
        self._ahead.batches = self._draw(count)
      waiting, batch = self._ahead.batches, self._ahead.pop()
      if isinstance(batch, list):
        *others, batch = self._make(count, *batch)
        waiting += others
    if self._priorities:
      weights = batch[1].weights
      np.power(weights, np.float32(-self.importance_exponent), out=weights)
    return windows.shorten(batch[0], num_steps), batch[1]

  def set_goes_on(self, goes_on: bool) -> None:
    """Says whether the task goes on after a success, for an unset terminate."""
    if goes_on != self._goes_on:
      with self.lock:
        self._goes_on, self._settings = goes_on, None

  def _restart(self) -> None:
    """Forgets the rhythm of changes too: the random state says it all."""
    self._ahead = ahead.Ahead()

  def _prepare(self, count: int, size: int, _: float, *pure: Any) -> None:
    """Starts afresh, given the settings of the strategy and of the reward."""
    self._size, padding = size, windows.boundary_discount(size, self.gamma)
    self._ahead.discard()
    store, rescore = self._store, self._rescore
    # The copy also keeps the ids in the settings from being used again.
    self._prepared = hindsight = copy.copy(self._hindsight)
    layout = hindsight and hindsight.layout
    self._source = source = store_source.StoreSource(store, layout)
    self._stored = store_source.StoreSource(store, rescore and rescore.layout)
    self._make_block = block_lib.maker(source, size, padding)
    self._pure = not rescore
    self._most = ahead.most(count, size * store.row_bytes)
    if hindsight:
      self._rules = hindsight_lib.rules_of(hindsight)
      if self._goes_on and hindsight._terminate is None:
        self._rules = dataclasses.replace(self._rules, terminate=False)
      self._pure &= pure[1] is not None and source.slots is not None
      # With a filter, the reward has a say in which windows get a goal.
      waits = self._rules.filters and not self._pure
      self._most *= pure[0] is not None and not waits

  def _draw(self, count: int) -> list[Any]:
    """Returns lists from which `_make` will make a block of batches each."""
    batches = self._ahead.wanted(self._most)
    store, rng, total = self._store, self._rng, batches * count
    if self._priorities:
      start, probabilities, weights = self._priorities.draw(rng, total)
    else:
      start = store.draw(rng, total)
      probabilities, weights = np.empty((2, total), np.float32)
      probabilities[:], weights[:] = 1 / store.num_steps, 1
    goal = self._draw_goals(start)
    columns: list[Any] = [start, goal, store.ids(start), probabilities, weights]
    step = max(_BLOCK // count * self._pure, 1) * count
    cuts = range(0, total, step)
    return [[x[i : i + step] for x in columns] for i in cuts]

  def _draw_goals(self, start: np.ndarray) -> Places:
    """Returns where the new goals are, with a row of -1 for none."""
    row = np.empty(len(start), np.int64)
    row[:] = -1
    if not self._hindsight:
      return Places(row)
    wanted = self._rng.random(len(start), np.float32) < self.relabel_probability
    episodes = self._store.episodes_of(start, wanted)
    found, goal = self._source.draw_goals(
      self._hindsight.strategy, self._state, self._rng, episodes
    )
    chosen = episodes[0].take(found)
    if self._rules.filters:
      keep = self._rules.keeps(self._source, start[chosen], goal)
      chosen, goal = chosen[keep], goal[keep]
    row[chosen] = goal.row
    return Places(row, goal.table)

  def _make(
    self, count: int, start: np.ndarray, goal: Places, *info: np.ndarray
  ) -> list[Batch]:
    """Gathers windows, applies the rules, and returns batches of `count`."""
    row, size = goal.row, self._size
    block = self._make_block(start, goal)
    reward, ends = block.discount, np.zeros(0, bool)
    if len(reward):
      if not block.shows_goals:
        real = np.minimum(block.left + 1, size) * (row >= 0)
        rows = windows.real_frames(real, size)
        goal = goal[rows // size]
        rules_lib.write_goals(block.frames, rows, self._source, goal)
      reward, _, ends = self._rules.judge(block.steps, block.discount)
    mask = block.finish(reward, block.discount, ends)
    if self._rescore:  # The windows that keep their goal.
      real = np.minimum(self._stored.usable_steps(start), size)
      at = windows.real_frames(real * (row < 0), size)
      frame = ranges.runs(start, size)[at]
      rules = rules_lib.Rules(self._rescore.reward)
      block.frames.reward[at], _ = rules.score(self._stored, frame)
    leaves = [*block.leaves((len(start), size)), *info, mask]
    return ahead.split(self._pack, leaves, count)
