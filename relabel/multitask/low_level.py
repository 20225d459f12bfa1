"""Samples the steps of a hierarchy's low level, scored under their subgoals."""

import copy
from typing import Any

import numpy as np

from relabel.episodes import nest
from relabel.goals import layouts, values
from relabel.goals.source import Places
from relabel.multitask import stores
from relabel.sampling import sampler, store_source
from relabel.sampling import store as store_lib
from relabel.sampling.windows import GOAL, START
from relabel.transforms import rules as rules_lib


def put_goals(goals: values.Goals, rows: np.ndarray, new: values.Goals) -> None:
  """Does `goals[rows] = new` on each array of the goals."""
  for part, other in zip(values.parts(goals), values.parts(new), strict=True):
    part[rows] = other


class LowLevelSampler(sampler.Sampler):
  """Makes one task's `Transitions` of the steps that `Sampler` draws.

  The layout and the reward run with no lock held. `Sampler` draws again any
  step that a writer has evicted meanwhile. The store has `extras['subgoal']`;
  for the other arguments see `HierarchyBuffer`.
  """

  def __init__(
    self,
    store: store_lib.Store,
    layout: layouts.Layout,
    rules: rules_lib.Rules,
    period: int,
    rng: np.random.Generator,
  ) -> None:
    super().__init__(store, seed=rng)
    self._layout, self._rules, self._period = layout, rules, period
    self._with_layout = store_source.StoreSource(store, layout)

  def transitions(
    self, count: int, relabel_probability: float
  ) -> stores.Transitions:
    """Returns uniform steps [count, ...]."""
    own = copy.copy(self)  # Another thread may ask with another probability.
    own.relabel_probability = relabel_probability
    batch: Any = own.sample(count)
    return batch

  def _make(
    self,
    source: store_source.StoreSource,
    plan: Any,
    size: int,
    judged: int,
    windows: np.ndarray,
    chances: np.ndarray,
  ) -> tuple[Any, Places]:
    store, layout, frame = source.store, self._layout, windows[START]
    source = self._with_layout
    if store is not self.store:  # `Sampler` has made a copy to read.
      source = store_source.StoreSource(store, layout)
    goal = nest.take(store.columns.extras['subgoal'], frame)
    swap = (self.rng.random(len(frame)) < self.relabel_probability).nonzero()[0]
    if len(at := frame[swap]):
      left = self._period - source.time(at).astype(np.int64) % self._period
      end = at + np.minimum(left, source.usable_steps(at))
      put_goals(goal, swap, values.cast(source.achieved(end), goal))
    # Rule 4 is left out: this reward can't tell whether the task was solved.
    reward, success = self._rules.score(source, frame, Places.of(goal))
    step = stores.transitions(store, frame)
    step.discount[success & self._rules.cuts()] = 0
    step = stores.Transitions(
      layouts.set_goal(layout, step.observation, goal),
      step.action,
      reward,
      step.discount,
      layouts.set_goal(layout, step.next_observation, goal),
    )
    return step, Places(windows[GOAL])  # No goal comes from another episode.
