"""A small, uniform sample of the episodes, cut down to what a picture needs."""

from typing import NamedTuple

import numpy as np

from relabel.episodes import hashing, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import distances, values
from relabel.inspection import findings, outcomes

_TRACKS = 8
_RETURNS = 100_000
_POINTS = 1000  # Of a longer episode, evenly spaced frames are kept.
_WIDTH = 64  # A wider goal is kept as a distance, an observation as averages.


class Track(NamedTuple):
  """One episode.

  Attributes:
    start: Its first frame.
    time: [P], the frames that are kept, the first and the last among them.
    points: [P, D], achieved goals; or distances to the goal, or observations.
    goals: [P, D], the desired goals, if there is a layout.
    success: The frame of its first success, or 0.
    terminated: Whether it ends with discount 0.
  """

  start: findings.Place
  time: np.ndarray
  points: np.ndarray
  goals: np.ndarray | None
  success: int
  terminated: bool


class Sample:
  """Keeps the episodes whose positions have the lowest hashes.

  Attributes:
    space: What the points are: 'goal', 'distance' or 'observation'.
    columns: Which entries of a goal or an observation they hold.
    returns: [at most _RETURNS], the returns of a larger sample.
  """

  def __init__(self, task: outcomes.Task) -> None:
    self._task = task
    self._seen = 0
    self._tracks: dict[int, Track] = {}
    self._keys = np.zeros(0, np.int64)
    self.space = 'observation'
    self.columns: list[int] = []
    self.returns = np.zeros(0)

  @property
  def tracks(self) -> list[Track]:
    return sorted(self._tracks.values(), key=lambda track: track.start)

  def add(
    self, part: findings.Part, returns: np.ndarray, success: np.ndarray
  ) -> None:
    """Takes a chunk, with each episode's return and first success."""
    keys = hashing.mix(self._seen + np.arange(len(part.episodes)))
    self._seen += len(keys)
    self._keys = np.append(self._keys, keys)
    lowest = self._keys.argsort(kind='stable')[:_RETURNS]
    self._keys = self._keys[lowest]
    self.returns = np.append(self.returns, returns)[lowest]
    wanted = self._keys[:_TRACKS]
    for i in np.isin(keys, wanted).nonzero()[0].tolist():
      self._tracks[int(keys[i])] = self._track(part, i, int(success[i]))
    self._tracks = {key: self._tracks[key] for key in wanted.tolist()}

  def _track(self, part: findings.Part, index: int, success: int) -> Track:
    episode = part.episodes[index]
    last = episode.num_frames - 1
    time = np.linspace(0, last, min(last + 1, _POINTS)).round().astype(int)
    time = np.union1d(time, [success])
    return Track(
      findings.Place(part.file, part.before + index, 0),
      time,
      *self._points(episode, time),
      success,
      bool(episode.discount[-2] == 0),
    )

  def _points(
    self, episode: Episodes, time: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray | None]:
    layout, observation = self._task.layout, episode.observation
    if layout is not None:
      achieved = _joined(layout.achieved(observation))
      desired = _joined(layout.desired(observation))
      if findings.is_real(achieved) and findings.is_real(desired):
        return self._in_goal_space(achieved, desired, time)
    leaves = [c for c in nest.flatten(observation) if findings.is_real(c)]
    # Pixels would drown out any vector beside them.
    leaves = [c for c in leaves if c.ndim <= 2] or leaves
    points = np.array(
      [_pooled(np.hstack([[], *(c[t].ravel() for c in leaves)])) for t in time]
    )
    self.columns = list(range(points.shape[1]))
    return points, None

  def _in_goal_space(
    self, achieved: np.ndarray, desired: np.ndarray, time: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray]:
    dims = getattr(self._task.reward, 'dims', None)
    if achieved.ndim == 1:
      achieved, desired = achieved[:, None], desired[:, None]
    self.columns = columns = distances.columns_of(dims, achieved.shape)
    pairs = (
      [goal[t][..., columns].astype(float) for goal in (achieved, desired)]
      for t in time
    )
    if achieved.ndim == 2 and len(columns) <= _WIDTH:
      self.space = 'goal'
      points, goals = np.stack(list(pairs), axis=1)
      return points, goals
    self.space = 'distance'
    points = np.array([[np.linalg.norm(a - b)] for a, b in pairs])
    return points, np.zeros_like(points)


def _joined(goals: values.Goals) -> np.ndarray:
  """Returns goals as one array: any parts side by side, in order of name."""
  parts = values.parts(values.convert(goals))
  return parts[0] if len(parts) == 1 else np.hstack([*map(values.flat, parts)])


def _pooled(row: np.ndarray) -> np.ndarray:
  """Averages runs of numbers [D], to leave at most `_WIDTH`."""
  if len(row) <= _WIDTH:
    return row.astype(float)
  edges = np.arange(_WIDTH + 1) * len(row) // _WIDTH
  return np.add.reduceat(row, edges[:-1], dtype=float) / np.diff(edges)
