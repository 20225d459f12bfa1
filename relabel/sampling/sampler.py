"""Samples windows of a `Store`: first where, ahead of time, and then what."""

import copy
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.frames import Frames
from relabel.goals import purity, strategies
from relabel.goals.source import Places
from relabel.sampling import block as block_lib
from relabel.sampling import goals, store_source, windows
from relabel.sampling import priorities as priorities_lib
from relabel.sampling import store as store_lib
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import rules as rules_lib

# The most that is drawn ahead at once. More would fall out of the caches.
_AHEAD_WINDOWS = 8192
_AHEAD_BYTES = 4 << 20

Batch = tuple[Frames, windows.SampleInfo]


class WindowSampler:
  """Relabels some windows, and may rescore the others. It takes no lock.

  NumPy's overhead is spread by working ahead, as far as that calls no code of
  the user's, which might change between two batches: positions and rows if the
  strategy is pure, and rewards if the rest is too. At any change that work is
  thrown away, so each batch is a fair draw when it is asked for.
  """

  def __init__(
    self,
    store: store_lib.Store,
    priorities: priorities_lib.Priorities | None,
    hindsight: hindsight_lib.Hindsight | None,
    rescore: rescore_lib.Rescore | None,
    gamma: float | None,
    rng: np.random.Generator,
    like: Frames,
  ) -> None:
    if hindsight:
      strategies.check_draws(hindsight.strategy)
    self._store, self._priorities = store, priorities
    self._hindsight, self._rescore = hindsight, rescore
    self._gamma, self._rng = gamma, rng
    self._source = store_source.StoreSource(
      store, hindsight and hindsight.layout
    )
    self._stored = store_source.StoreSource(store, rescore and rescore.layout)
    self._goals = goals.GoalDraws(
      self._source, self._source.safe, rng, self._any_frames
    )
    self._pack = nest.packer((like, windows.SampleInfo(0, 0, 0, 0)))
    self._settings: Any = None  # Those under which the work ahead was done.
    self.restart()

  def restart(self) -> None:
    """Forgets the rhythm of changes too: the random state says it all."""
    # How many batches were served since the last change, and before it.
    self._served = self._served_before = 0
    self.changed()

  def changed(self) -> None:
    """Throws away the work ahead."""
    self._batches: list[Batch] = []  # Those of `_block` to come, last first.
    if self._served:
      self._served_before, self._served = self._served, 0

  def sample(self, count: int, size: int, probability: float) -> Batch:
    """Returns windows [count, size, ...]. Their weights await an exponent."""
    strategy, pure = self._purity()
    settings = (count, size, probability, strategy, pure)
    if settings != self._settings:
      errors.whole_number('The batch size', count)
      self._discount = windows.boundary_discount(size, self._gamma)
      self.changed()
      self._settings = copy.deepcopy(settings)
      if self._hindsight:
        self._rules = hindsight_lib.rules_of(self._hindsight)
    if not self._batches:
      # As many as were used between the last two changes, or ever more.
      wanted = abs(self._served_before - self._served) * (strategy is not None)
      most = min(_AHEAD_WINDOWS, _AHEAD_BYTES // (size * self._store.row_bytes))
      self._draw(
        max(min(wanted, most // count), 1), count, size, probability, pure
      )
    self._served += 1
    batch = self._batches.pop()
    if pure is None:
      first = len(self._batches) * count
      self._finish(slice(first, first + count))
    return batch

  def _purity(self) -> tuple[Any, Any]:
    """Returns the settings of the strategy and of all else; None if impure."""
    hindsight: Any = self._hindsight
    if hindsight is None:
      return (), None if self._rescore else ()
    strategy = purity.settings(hindsight.strategy.draw)
    reward = purity.settings(hindsight.reward.__call__)
    if self._rescore or not self._source.has_pure_layout:
      reward = None
    if hindsight.only_failed or hindsight.skip_trivial:
      # The reward then has a say in which windows get a goal.
      reward = reward and (
        reward,
        hindsight.only_failed,
        hindsight.skip_trivial,
      )
      self._settings = reward and self._settings
      strategy = reward and strategy
    return strategy if strategy is None else (
      id(hindsight.strategy),
      strategy,
    ), reward

  def _draw(
    self, batches: int, count: int, size: int, probability: float, pure: Any
  ) -> None:
    store, rng, total = self._store, self._rng, batches * count
    store.require_steps()
    if self._priorities:
      start, probabilities, weights = self._priorities.draw(rng, total)
    else:
      start = store.draw(rng, total)
      probabilities = np.full(total, 1 / store.num_steps, np.float32)
      weights = np.ones(total, np.float32)
    goal = self._draw_goals(start, probability)
    self._block = block = block_lib.Block(self._source, start, size, goal)
    if pure is not None:
      self._finish(slice(0, total))
    elif batches > 1:
      block.gather_goals()
    parts = [
      leaf.reshape((batches, count, size, *leaf.shape[1:]))
      for leaf in nest.flatten(block.frames)
    ]
    info = store.ids(start), probabilities, weights, block.mask
    parts += [x.reshape((batches, count, *x.shape[1:])) for x in info]
    self._batches = list(map(self._pack, zip(*parts, strict=True)))

  def _draw_goals(self, start: np.ndarray, probability: float) -> Places:
    """Returns where the new goals are, with a row of -1 for none."""
    row = np.full(len(start), -1)
    if not self._hindsight:
      return Places(row)
    usable = self._source.usable_steps(start)
    wanted = self._rng.random(len(start), np.float32) < probability
    wanted = (wanted & (usable > 0)).nonzero()[0]
    found, goal = self._goals(
      self._hindsight.strategy, start.take(wanted), usable.take(wanted)
    )
    chosen = wanted.take(found)
    keep = self._rules.keeps(self._source, start.take(chosen), goal)
    row[chosen[keep]] = goal.row[keep]
    return Places(row, goal.table)

  def _finish(self, part: slice) -> None:
    if self._hindsight:
      self._block.relabel(self._rules, part)
    if self._rescore:
      rules = rules_lib.Rules(self._rescore.reward)
      self._block.rescore(rules, self._stored, part)
    self._block.pad(part, self._discount)

  def _any_frames(self, count: int | None) -> np.ndarray:
    if count is None:
      return self._store.positions()
    return self._store.draw_frames(self._rng, count)
