"""`Steps`, the batch that a reward scores."""

import functools
from typing import Any, NoReturn

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import layouts
from relabel.goals import source as source_lib


class Steps:
  """N steps, each a move from a frame t to frame t + 1 under some goal.

  Everything is gathered on first use, as arrays [N, ...]. relabel makes these
  batches; a reward only reads them.
  """

  def __init__(
    self,
    source: source_lib.Source,
    frame: np.ndarray,
    goal: np.ndarray | None = None,
    *,
    next_frame: np.ndarray | None = None,
  ) -> None:
    """Selects steps.

    Args:
      source: The stored frames.
      frame: [N], where each step begins.
      goal: [N, ...], or None for the goal that is stored in that frame.
      next_frame: [N], where each step ends, if not at `frame + 1`.
    """
    self._source = source
    self._frame = frame
    self._goal = goal
    self._next = frame + 1 if next_frame is None else next_frame

  def __len__(self) -> int:
    return len(self._frame)

  def __getitem__(self, key: object) -> NoReturn:
    raise errors.InputError(
      'A reward gets a batch of Steps, not an observation. Wrap a function of '
      'the observation in ObservationReward.'
    )

  @functools.cached_property
  def achieved_goal(self) -> np.ndarray:
    """The goal that frame t + 1 has reached."""
    return self._source.achieved(self._next)

  @functools.cached_property
  def desired_goal(self) -> np.ndarray:
    """The goal under which the step is scored."""
    if self._goal is None:
      return self._source.desired(self._frame)
    return self._goal

  @functools.cached_property
  def action(self) -> nest.Nest:
    """The action of frame t."""
    return nest.take(self._source.frames.action, self._frame)

  @functools.cached_property
  def time(self) -> np.ndarray:
    """t, counted from the first stored frame of the source episode."""
    return self._source.time(self._frame)

  def observation(self, offset: int = 1) -> nest.Nest:
    """Returns frame t + `offset`, clipped to the episode, under the goal."""
    result = nest.take(self._source.frames.observation, self._at(offset))
    if self._source.layout is None:
      return result
    return layouts.set_goal(self._source.layout, result, self.desired_goal)

  def extras(self, offset: int = 0) -> dict[str, nest.Nest]:
    """Returns the extras of frame t + `offset`, clipped to the episode."""
    return nest.take(dict(self._source.extras), self._at(offset))

  def _at(self, offset: int) -> np.ndarray:
    if offset in (0, 1):
      return self._next if offset else self._frame
    if offset < 0:
      return self._frame - np.minimum(-offset, self.time)
    return self._next + np.minimum(offset - 1, self._source.left(self._next))


def select(steps: Steps, rows: Any) -> Steps:
  """Returns some of the steps, by a slice, integers or a mask."""
  goal = None if steps._goal is None else steps._goal[rows]
  return Steps(
    steps._source, steps._frame[rows], goal, next_frame=steps._next[rows]
  )
