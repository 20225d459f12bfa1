"""Stored frames, as rewards and strategies read them."""

import functools
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.goals import labels, layouts


class Source(Protocol):
  """Whole episodes in columns. `frame` is an array of positions in them."""

  frames: Frames
  layout: layouts.Layout | None
  # [N], whether each frame is unsafe; None if there is no such label.
  unsafe: np.ndarray | None

  @property
  def extras(self) -> Mapping[str, nest.Nest]:
    """The extras [N, ...]."""

  def achieved(self, frame: np.ndarray) -> np.ndarray:
    """Returns the achieved goals."""

  def desired(self, frame: np.ndarray) -> np.ndarray:
    """Returns the stored desired goals."""

  def time(self, frame: np.ndarray) -> np.ndarray:
    """Returns how many steps of its episode lie before each frame."""

  def left(self, frame: np.ndarray) -> np.ndarray:
    """Returns how many steps with a real next observation begin at or after."""


class EpisodeSource:
  """A `Source` over `Episodes`.

  Attributes:
    num_steps: [episodes], the steps whose next observation is real. That leaves
      out the last one where the boundary is filler.
  """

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
    self.extras: Mapping[str, nest.Nest] = episodes.extras
    self.layout = layout
    self.num_steps = episodes.lengths - 1 - episodes.facts['filler']
    self.unsafe: np.ndarray | None = None
    if unsafe_key is not None:
      raw = labels.raw(episodes.observation, episodes.extras, unsafe_key)
      labels.check_values(raw, unsafe_key)
      self.unsafe = raw == 1

  def real_steps(self) -> np.ndarray:
    """Returns the frames at which the steps of `num_steps` begin."""
    return ranges.spans(self.episodes.starts, self.num_steps)

  def achieved(self, frame: np.ndarray) -> np.ndarray:
    return self._goals[0].take(frame, axis=0)

  def desired(self, frame: np.ndarray) -> np.ndarray:
    return self._goals[1].take(frame, axis=0)

  def time(self, frame: np.ndarray) -> np.ndarray:
    return self._time[frame]

  def left(self, frame: np.ndarray) -> np.ndarray:
    return self._left[frame]

  def check_goals(self) -> None:
    """Raises unless the layout finds usable goals in every frame."""
    _ = self._goals

  @functools.cached_property
  def _time(self) -> np.ndarray:
    return ranges.spans(0, self.episodes.lengths)

  @functools.cached_property
  def _left(self) -> np.ndarray:
    return self.num_steps.repeat(self.episodes.lengths) - self._time

  @functools.cached_property
  def _goals(self) -> tuple[np.ndarray, np.ndarray]:
    layout = required(self.layout)
    achieved = np.asarray(layout.achieved(self.frames.observation))
    desired = np.asarray(layout.desired(self.frames.observation))
    count = self.episodes.num_frames
    if achieved.shape != desired.shape or achieved.shape[:1] != (count,):
      raise errors.InputError(
        f'For {count} frames the layout gives achieved goals {achieved.shape} '
        f'and desired goals {desired.shape}. Each must be one array with a '
        'row for each frame, and both of the same shape.'
      )
    return (
      self._finite('achieved', nest.contiguous(achieved)),
      self._finite('desired', nest.contiguous(desired)),
    )

  def _finite(self, name: str, goals: np.ndarray) -> np.ndarray:
    if goals.dtype.kind == 'f' and not np.isfinite(goals).all():
      frame = np.argwhere(~np.isfinite(goals))[0, 0]
      episode = self.episodes.boundaries.searchsorted(frame)
      raise errors.InputError(
        f"The observation's {name} goal is NaN or infinite at frame "
        f'{self._time[frame]} of the episode with id '
        f'{self.episodes.facts["id"][episode]}. Mend or drop that episode.'
      )
    return goals


def required(layout: layouts.Layout | None) -> layouts.Layout:
  if layout is None:
    raise errors.InputError(
      'This reward reads goals, so it needs to know where they are. Pass '
      'layout=ConcatLayout(...) or layout=DictLayout().'
    )
  return layout
