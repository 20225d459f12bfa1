"""`Steps`, the batch that a reward scores."""

import copy
import functools
import operator
from typing import Any, NoReturn

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import distances, layouts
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
    goal: source_lib.Places | None = None,
    *,
    next_frame: np.ndarray | None = None,
  ) -> None:
    """Selects steps.

    Args:
      source: The stored frames.
      frame: [N], where each step begins.
      goal: Where their goals are; None for those stored in those frames.
      next_frame: [N], where each step ends, if not at `frame + 1`.
    """
    self._source = source
    self._frame = frame
    self._goal = goal
    if next_frame is not None:
      self._next = next_frame

  def __len__(self) -> int:
    return len(self._frame)

  def __getitem__(self, key: object) -> NoReturn:
    raise errors.InputError(
      'A reward gets a batch of Steps, not an observation. Wrap a function of '
      'the observation in ObservationReward.'
    )

  @functools.cached_property
  def achieved_goal(self) -> Any:
    """The goal that frame t + 1 has reached."""
    return self._source.achieved(self._next)

  @functools.cached_property
  def desired_goal(self) -> Any:
    """The goal under which the step is scored."""
    if self._goal is None:
      return self._source.desired(self._frame)
    return self._source.goals(self._goal)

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

  @functools.cached_property
  def _next(self) -> np.ndarray:
    return self._frame + 1

  def _at(self, offset: int) -> np.ndarray:
    if offset in (0, 1):
      return self._next if offset else self._frame
    if offset < 0:
      return self._frame - np.minimum(-offset, self.time)
    ahead = self._source.usable_steps(self._next)
    return self._next + np.minimum(offset - 1, ahead)


def select(steps: Steps, rows: Any) -> Steps:
  """Returns some of the steps, by a slice, integers or a mask."""
  result = copy.copy(steps)  # It keeps what is gathered already.
  for name, value in vars(steps).items():
    if name != '_source' and value is not None:
      setattr(result, name, nest.map(operator.itemgetter(rows), value))
  return result


def images(steps: Any) -> tuple[Any, ...] | None:
  """Returns (column, rows) of the achieved and the new goals, if images."""
  goal = getattr(steps, '_goal', None)
  if 'achieved_goal' in getattr(steps, '__dict__', ()):  # It is here already.
    return None
  if goal is None or not distances.is_image(a := steps._source.achieved_column):
    return None
  b = a if goal.table is None and steps._source.same_types else goal.table
  return (a, steps._next, b, goal.row) if distances.is_image(b) else None
