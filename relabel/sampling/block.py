"""A block of windows, gathered at once and relabeled a part at a time."""

from typing import Any

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.frames import LAST
from relabel.goals import steps as steps_lib
from relabel.goals.source import Places
from relabel.sampling import store_source, windows
from relabel.transforms import rules as rules_lib


class Block:
  """B windows of `size` frames. Making one calls no code of the user's.

  A window with a new goal is the beginning of a copy from its first step.

  Args:
    source: The stored frames.
    start: [B], the position of each one's first step.
    size: The frames in a window.
    goal: Where their new goals are; a row of -1 keeps the stored goal.

  Attributes:
    frames: [B * size, ...], end to end.
    mask: [B, size - 1], as in `SampleInfo`, once `pad` has run.
  """

  def __init__(
    self,
    source: store_source.StoreSource,
    start: np.ndarray,
    size: int,
    goal: Places,
  ) -> None:
    self._source, self._size, self._goal = source, size, goal
    store, chosen = source.store, goal.row >= 0
    to_end = store.columns.steps_to_end.take(start).astype(np.int64)
    filler = store.columns.filler.take(start)
    self._usable = to_end - filler
    self._num_steps = np.minimum(to_end - (filler & chosen), size)
    # What lies beyond a window's end is overwritten by its padding.
    self._index = index = ranges.runs(start, size)
    np.minimum(index, store.capacity - 1, out=index)

    self._shown = shown = ranges.runs(goal.row, size, 0)
    self._spliced = not chosen.any() or (
      goal.table is None and source.goal_bytes is not None
    )
    splice = source.goal_bytes if self._spliced and chosen.any() else None
    self.frames = store.take(index, splice, shown)
    self.mask = np.empty((len(start), size - 1), np.float32)
    if filler.any():  # A copy ends a step before the filler.
      ended = (chosen & (self._usable == size)).nonzero()[0]
      self.frames.next_step_type[ended * size + size - 1] = LAST

    # The M steps to score: their places in `frames`, and in their windows.
    self._at = at = windows.real_frames(self._num_steps * chosen, size)
    self._window = at // size
    self._length = at - self._window * size + 1
    self._discount = self.frames.discount[at]
    places = Places(shown.take(at), goal.table)
    self._steps = steps_lib.Steps(source, index.take(at), places)
    self._padded = (
      nest.flatten(self.frames.observation),
      nest.flatten((self.frames.action, self.frames.policy_info)),
    )

  def gather_goals(self) -> None:
    """Fetches ahead what most rewards read, if that is only a few bytes."""
    if self._source.has_small_goals and len(self._at):
      _ = self._steps.achieved_goal, self._steps.desired_goal

  def relabel(self, rules: rules_lib.Rules, part: slice) -> None:
    """Applies the rules to a range of windows."""
    frames, size = self.frames, self._size
    span = (part.start * size, part.stop * size)
    scored = slice(*self._at.searchsorted(span).tolist())
    if not self._spliced:
      rows = (self._shown[slice(*span)] >= 0).nonzero()[0] + span[0]
      goal = Places(self._shown[rows], self._goal.table)
      rules_lib.write_goals(frames.observation, rows, self._source, goal)
    at, discount = self._at[scored], self._discount[scored]
    reward, success = rules.judge(
      steps_lib.select(self._steps, scored), discount
    )
    frames.reward[at], frames.discount[at] = reward, discount
    rules.cut(
      self._num_steps, success, self._window[scored], self._length[scored]
    )
    if rules.terminate:  # Those past the first become padding.
      frames.next_step_type[at[success]] = LAST

  def rescore(self, rules: rules_lib.Rules, source: Any, part: slice) -> None:
    """Scores anew those of a range of windows that keep their goal."""
    kept = np.minimum(self._usable[part], self._size) * (
      self._goal.row[part] < 0
    )
    at = windows.real_frames(kept, self._size) + part.start * self._size
    self.frames.reward[at], _ = rules.score(source, self._index[at])

  def pad(self, part: slice, discount: float) -> None:
    """Ends a range of windows after their real steps."""
    steps, size = self._num_steps[part], self._size
    windows.pad(self.frames, steps, size, discount, part.start, self._padded)
    self.mask[part] = windows.mask(steps, size)
