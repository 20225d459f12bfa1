"""Stored frames as rewards and strategies read them, and where goals lie."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.goals import labels, layouts, values


@dataclasses.dataclass(slots=True)
class Places:
  """Where N goals are.

  Attributes:
    row: [N], the frames that achieved them, or rows of `table`.
    table: Goals in the stored types, if these come from no frame.
    origin: For each row of `table`, the frame that it stems from, or -1.
  """

  row: np.ndarray
  table: values.Goals = None
  origin: np.ndarray | None = None

  @classmethod
  def of(cls, goals: values.Goals) -> 'Places':
    return cls(np.arange(values.count(goals)), goals)

  def frames(self) -> np.ndarray:
    """Returns the frame that each goal stems from, or -1."""
    if self.origin is not None:
      return np.append(self.origin, -1)[self.row]
    return self.row if self.table is None else np.full(len(self.row), -1)

  def __getitem__(self, key: Any) -> 'Places':
    return Places(self.row[key], self.table, self.origin)


class Source(abc.ABC):
  """Whole episodes in columns. `frame` is an array of positions in them.

  Attributes:
    unsafe: [N], whether each frame is labelled unsafe or marked as a crash.
      None if there is neither a label nor a crash.
  """

  frames: Frames
  extras: Mapping[str, nest.Nest]
  layout: layouts.Layout | None
  unsafe: np.ndarray | None

  @abc.abstractmethod
  def achieved(self, frame: np.ndarray) -> values.Goals:
    """Returns the achieved goals."""

  @abc.abstractmethod
  def desired(self, frame: np.ndarray) -> values.Goals:
    """Returns the stored desired goals."""

  @abc.abstractmethod
  def time(self, frame: np.ndarray) -> np.ndarray:
    """Returns how many steps of its episode lie before each frame."""

  @abc.abstractmethod
  def usable_steps(self, frame: np.ndarray) -> np.ndarray:
    """Returns how many steps with a real next observation begin at or after."""

  @property
  def achieved_column(self) -> values.Goals | None:
    """The achieved goals of all frames, if they take no work to find."""
    return None

  @functools.cached_property
  def no_goals(self) -> values.Goals:
    """No goals, in the nest and the types of the desired ones."""
    return self.desired(np.arange(0))

  def table(self, goals: values.Goals) -> Places:
    """Returns goals that come from no frame, in the stored types."""
    return Places.of(values.cast(goals, self.no_goals))

  def goals(self, places: Places) -> values.Goals:
    """Gathers goals, as new arrays in the types of the desired ones."""
    if places.table is not None:
      return nest.take(places.table, places.row)
    goals = self.achieved(places.row)
    return goals if self.same_types else values.cast(goals, self.no_goals)

  @functools.cached_property
  def same_types(self) -> bool:
    """Whether an achieved goal is a desired one, byte for byte."""
    return values.same_types(self.achieved(np.arange(0)), self.no_goals)


class EpisodeSource(Source):
  """A `Source` over `Episodes`."""

  def __init__(
    self,
    episodes: Episodes,
    layout: layouts.Layout | None,
    unsafe_key: labels.Key | None = None,
  ) -> None:
    reward = episodes.reward
    if not isinstance(reward, np.ndarray) or reward.ndim != 1:
      raise errors.InputError(
        'Rewards must be one number for each frame, not '
        f'{nest.row_types({"reward": reward})}. Keep one with '
        '`episodes.replace(reward=...)`, and the others as extras.'
      )
    self.episodes = episodes
    self.frames = episodes.frames
    self.extras = episodes.extras
    self.layout = layout
    self.unsafe = crashes = labels.crashes(episodes.extras)
    if unsafe_key is not None:
      raw = labels.raw(episodes.observation, episodes.extras, unsafe_key)
      labels.check_values(raw, unsafe_key)
      self.unsafe = raw == 1 if crashes is None else (raw == 1) | crashes

  @functools.cached_property
  def num_steps(self) -> np.ndarray:
    """[episodes], their steps but for one that leads to a filler boundary."""
    return self.episodes.lengths - 1 - self.episodes.facts['filler']

  def real_steps(self) -> np.ndarray:
    """Returns the frames at which the steps of `num_steps` begin."""
    return ranges.spans(self.episodes.starts, self.num_steps)

  def achieved(self, frame: np.ndarray) -> values.Goals:
    return nest.take(self._goals[0], frame)

  def desired(self, frame: np.ndarray) -> values.Goals:
    return nest.take(self._goals[1], frame)

  def time(self, frame: np.ndarray) -> np.ndarray:
    return self._time[frame]

  def usable_steps(self, frame: np.ndarray) -> np.ndarray:
    return self._usable_steps[frame]

  @property
  def achieved_column(self) -> values.Goals:
    return self._goals[0]

  def check_goals(self) -> None:
    """Raises unless the layout finds usable goals in every frame."""
    _ = self._goals

  @functools.cached_property
  def _time(self) -> np.ndarray:
    return ranges.spans(0, self.episodes.lengths)

  @functools.cached_property
  def _usable_steps(self) -> np.ndarray:
    return self.num_steps.repeat(self.episodes.lengths) - self._time

  @functools.cached_property
  def _goals(self) -> tuple[values.Goals, values.Goals]:
    layout, count = required(self.layout), len(self.frames.step_type)
    achieved = values.convert(layout.achieved(self.frames.observation))
    desired = values.convert(layout.desired(self.frames.observation))
    every = values.parts(achieved) + values.parts(desired)
    if values.shapes(achieved) != values.shapes(desired) or any(
      part.shape[:1] != (count,) for part in every
    ):
      shapes = [nest.map(np.shape, goals) for goals in (achieved, desired)]
      raise errors.InputError(
        f'For {count} frames the layout gives achieved goals {shapes[0]} and '
        f'desired goals {shapes[1]}. Each must have a row for each frame, and '
        'both the same parts and shapes. Put parts in a dictionary, not a list.'
      )
    achieved = nest.map(nest.contiguous, achieved)
    desired = nest.map(nest.contiguous, desired)
    for name, goals in (('achieved', achieved), ('desired', desired)):
      if (frame := values.first_not_finite(goals)) is not None:
        episode = self.episodes.boundaries.searchsorted(frame)
        raise errors.InputError(
          f"The observation's {name} goal is NaN or infinite at frame "
          f'{self._time[frame]} of the episode with id '
          f'{self.episodes.facts["id"][episode]}. Mend or drop that episode.'
        )
    return achieved, desired


def required(layout: layouts.Layout | None) -> layouts.Layout:
  if layout is None:
    raise errors.InputError(
      'This reward reads goals, so it needs to know where they are. Pass '
      'layout=ConcatLayout(...) or layout=DictLayout().'
    )
  return layout
