"""Samples windows of a `Store`: first where, ahead of time, and then what."""

import copy
import itertools
import threading
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.frames import Frames
from relabel.goals import purity, strategies
from relabel.goals import steps as steps_lib
from relabel.goals.source import Places
from relabel.sampling import ahead, seeds, store_source, windows
from relabel.sampling import block as block_lib
from relabel.sampling import priorities as priorities_lib
from relabel.sampling import store as store_lib
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import rules as rules_lib
from relabel.transforms import runner

Batch = tuple[Frames, windows.SampleInfo]


class WindowSampler:
  """Relabels some windows, and may rescore the others.

  NumPy's overhead is spread by working ahead, as far as that calls no code of
  the user's, which might change between two batches: positions and rows if the
  strategy is pure, and rewards if the rest is too. At any change that work is
  thrown away, so each batch is a fair draw when it is asked for.

  Any thread may sample. For the arguments see `HindsightReplayBuffer`.
  """

  importance_exponent = 0.0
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
    self.set_probability(relabel_probability)
    self.gamma, self.lock = windows.check_gamma(gamma), threading.RLock()
    shared = isinstance(seed, np.random.Generator)
    self._rng = (
      seed if shared else np.random.default_rng(runner.resolve_seed(seed))
    )
    self._state: dict[str, Any] = {}  # The strategy's.
    self._pack = nest.packer((like, windows.SampleInfo(0, 0, 0, 0)))
    self._settings: Any = None  # Those under which the work ahead was done.
    self._restart()
    if seed is None:
      seeds.after_fork(self, type(self)._reseed)

  def set_probability(self, value: float) -> None:
    self.probability = errors.number('relabel_probability', value, 0, 1)

  def sample(self, count: int, num_steps: int | None) -> Batch:
    """Returns windows [count, num_steps, ...], which may be strided views."""
    size = windows.size_of(num_steps)
    settings: Any = (count, size, self.probability)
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
        self._ahead.batches = self._draw(*settings[:3])
      batch = self._ahead.pop()
      if self._unfinished:
        self._finish(*self._unfinished[len(self._ahead.batches)])
    if self._priorities:
      weights = batch[1].weights
      np.power(weights, np.float32(-self.importance_exponent), out=weights)
    if size == num_steps:
      return batch
    return windows.shorten(batch[0], num_steps), batch[1]

  def _restart(self) -> None:
    """Forgets the rhythm of changes too: the random state says it all."""
    self._ahead = ahead.Ahead()

  def _reseed(self) -> None:
    seeds.reseed(self._rng)
    self._restart()

  def _prepare(self, count: int, size: int, _: float, *pure: Any) -> None:
    """Starts afresh, given the settings of the strategy and of the reward."""
    errors.whole_number('The batch size', count)
    self._discount = windows.boundary_discount(size, self.gamma)
    self._ahead.discard()
    store, rescore = self._store, self._rescore
    # The copy also keeps the ids in the settings from being used again.
    self._prepared = hindsight = copy.copy(self._hindsight)
    layout = hindsight and hindsight.layout
    self._source = source = store_source.StoreSource(store, layout)
    self._stored = store_source.StoreSource(store, rescore and rescore.layout)
    self._pure = not rescore
    self._most = ahead.most(count, size * store.row_bytes)
    if hindsight:
      self._rules = hindsight_lib.rules_of(hindsight)
      self._pure &= pure[1] is not None and source.slots is not None
      # With a filter, the reward has a say in which windows get a goal.
      waits = self._rules.filters and not self._pure
      self._most *= pure[0] is not None and not waits

  def _draw(self, count: int, size: int, share: float) -> list[Batch]:
    batches = self._ahead.wanted(self._most)
    store, rng, total = self._store, self._rng, batches * count
    self._block: Any = None  # Frees its memory for the next one.
    if self._priorities:
      start, probabilities, weights = self._priorities.draw(rng, total)
    else:
      start = store.draw(rng, total)
      probabilities, weights = np.empty((2, total), np.float32)
      probabilities[:], weights[:] = 1 / store.num_steps, 1
    goal = self._draw_goals(start, share)
    make = block_lib.CompiledBlock if self._source.runs else block_lib.Block
    self._block = block = make(self._source, start, size, goal, self._discount)
    self._unfinished: list[Any] = []
    if self._pure or batches == 1:
      self._finish(slice(0, total), block.steps, block.discount)
    else:
      cuts = itertools.pairwise(block.offsets[: total + 1 : count].tolist())
      rows = list(itertools.starmap(slice, cuts))
      self._unfinished = [
        (slice(i * count, (i + 1) * count), steps, block.discount[rows[i]])
        for i, steps in enumerate(steps_lib.select_each(block.steps, rows))
      ]
    outer = (batches, count) if batches > 1 else (count,)
    leaves = block.leaves((*outer, size))
    info = store.ids(start), probabilities, weights, block.mask
    if batches == 1:
      return [self._pack([*leaves, *info])]
    leaves += [x.reshape(outer + x.shape[1:]) for x in info]
    return list(map(self._pack, zip(*leaves, strict=True)))

  def _draw_goals(self, start: np.ndarray, probability: float) -> Places:
    """Returns where the new goals are, with a row of -1 for none."""
    row = np.empty(len(start), np.int64)
    row[:] = -1
    if not self._hindsight:
      return Places(row)
    wanted = self._rng.random(len(start), np.float32) < probability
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

  def _finish(
    self, part: slice, steps: steps_lib.Steps, discount: np.ndarray
  ) -> None:
    """Applies the rules to a range of the block's windows."""
    block, reward = self._block, discount
    if len(discount):
      if not block.shows_goals:
        chosen = (block.goal.row[part] >= 0).nonzero()[0] + part.start
        rows = ranges.runs(chosen * block.size, block.size)
        goal = block.goal[ranges.runs(chosen, block.size, 0)]
        rules_lib.write_goals(block.frames, rows, self._source, goal)
      reward, _, ends = self._rules.judge(steps, discount)
    else:
      ends = np.zeros(0, bool)
    block.finish(part, reward, discount, ends)
    if self._rescore:  # The windows that keep their goal.
      start = block.start[part]
      real = np.minimum(self._stored.usable_steps(start), block.size)
      at = windows.real_frames(real * (block.goal.row[part] < 0), block.size)
      frame = ranges.runs(start, block.size)[at]
      rules, at = (
        rules_lib.Rules(self._rescore.reward),
        at + part.start * block.size,
      )
      block.frames.reward[at], _ = rules.score(self._stored, frame)
