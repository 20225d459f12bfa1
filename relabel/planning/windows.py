"""`Windows`: the past and the future around a step, within its episode.

past_observations  observation  next_observations
s(t-h) ... s(t-1)  s(t)         s(t+1) ... s(t+H)
a(t-h) ... a(t-1)  a(t) ... a(t+H-1)
past_actions       actions
"""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import source as source_lib
from relabel.planning import vectors
from relabel.sampling import around
from relabel.transforms import runner

UNKNOWN = -1


class Statistics(NamedTuple):
  """Nests like one observation, in float64. A constant has deviation 1.

  Attributes:
    observation_mean: The mean of the observations.
    observation_deviation: Their standard deviation.
    change_mean: The mean of their changes in one step.
    change_deviation: The standard deviation of those.
  """

  observation_mean: nest.Nest
  observation_deviation: nest.Nest
  change_mean: nest.Nest
  change_deviation: nest.Nest


class Spread(NamedTuple):
  """The means and deviations [D] of columns; 0 where one is constant."""

  mean: np.ndarray
  deviation: np.ndarray


class Table(source_lib.EpisodeSource):
  """The columns that all windows on the same episodes share."""

  @functools.cached_property
  def observations(self) -> np.ndarray:
    """float64 [frames, D]."""
    return self._numbers('observation', self.frames.observation)

  @functools.cached_property
  def actions(self) -> np.ndarray:
    """float64 [frames, A]."""
    return self._numbers('action', self.frames.action)

  @functools.cached_property
  def tasks(self) -> np.ndarray:
    """int64 [frames]: the fact `task`, or else the `latent` of flight data."""
    episodes = self.episodes
    tasks = episodes.facts['task'].repeat(episodes.lengths)
    unknown = tasks == UNKNOWN
    if not unknown.any():
      return tasks
    if 'latent' in episodes.facts:
      latent = episodes.facts['latent'].repeat(episodes.lengths, axis=0)
    else:
      latent = episodes.extras.get('latent', tasks)
    if not (
      isinstance(latent, np.ndarray)
      and latent.dtype.kind in 'biuf'
      and latent.size == len(tasks)
      and (np.isfinite(latent) & (latent >= UNKNOWN)).all()
      and (latent % 1 == 0).all()
    ):
      raise errors.InputError(
        'The column `latent` must number the tasks: one whole number a row, '
        'from 0, or -1 for unknown. If it holds something else, rename it on '
        f'loading, or fit with {errors.option("latent_size=0")}.'
      )
    return np.where(unknown, latent.reshape(-1).astype(np.int64), tasks)

  def changes(self, frame: np.ndarray) -> np.ndarray:
    """Returns float64 [..., D], what the steps at these frames added."""
    return self.observations[frame + 1] - self.observations[frame]

  def past(
    self, frame: np.ndarray, count: int
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frames [N, count] before these, and which of them exist.

    They are oldest first. The episode's first stands in for those that don't.
    """
    return around.before(frame, self.time(frame), range(-count, 0))

  def spreads(self, frame: np.ndarray) -> tuple[Spread, Spread, Spread]:
    """Returns those of these steps' observations, changes and actions."""
    now = self.observations[frame]
    leaves = nest.flatten(self.frames.observation)
    rounding = np.repeat(
      [np.finfo(x.dtype).eps if x.dtype.kind == 'f' else 0 for x in leaves],
      [vectors.size(x) for x in leaves],
    )
    # A network sees float32, but changes are taken before that conversion.
    single = np.finfo(np.float32).eps
    change = self.changes(frame)
    action = self.actions[frame]
    return (
      _spread(now, single * np.abs(now).max(axis=0)),
      _spread(change, rounding * np.abs(now).max(axis=0) / 2),
      _spread(action, single * np.abs(action).max(axis=0)),
    )

  def _numbers(self, name: str, column: nest.Nest) -> np.ndarray:
    vectors.sizes(name, column)
    flat = vectors.flatten(column)
    bad = ~np.isfinite(flat).all(axis=1)
    if name == 'action':
      bad[self.episodes.boundaries] = False  # Those are never used.
    if bad.any():
      frame = bad.argmax()
      episode = self.episodes.boundaries.searchsorted(frame)
      raise errors.InputError(
        f'The {name} is NaN or infinite at frame {self.time(frame)} of the '
        f'episode with id {self.episodes.facts["id"][episode]}. Mend or drop '
        'that episode.'
      )
    return flat


def _spread(rows: np.ndarray, noise: np.ndarray) -> Spread:
  """Columns that vary by no more than `noise` [D] count as constant."""
  varies = np.ptp(rows, axis=0) > 4 * noise
  return Spread(rows.mean(axis=0), np.where(varies, rows.std(axis=0), 0))


class Windows:
  """One window for each step t that has `horizon` real steps from t on.

  They are in the order of their steps. `len`, indexing and `sample` select
  windows; the fields are gathered on use, as arrays or nests [N, ...].

  Args:
    episodes: Any episodes.
    horizon: H, the steps ahead.
    history: h, the steps back.
  """

  def __init__(
    self, episodes: Episodes, horizon: int = 1, history: int = 10
  ) -> None:
    if not isinstance(episodes, Episodes):
      raise errors.InputError(
        f'Expected Episodes, but got a {type(episodes).__name__}. Get them '
        'from `load`, `read_episodes` or `Episodes.from_trajectory`.'
      )
    self.horizon = errors.whole_number('horizon', horizon)
    self.history = errors.whole_number('history', history, 0)
    self._table = Table(episodes, None)
    steps = self._table.real_steps()
    self._frame = steps[self._table.usable_steps(steps) >= self.horizon]
    if not len(self._frame):
      most = self._table.num_steps.max(initial=0)
      raise errors.InputError(
        f'No episode has {horizon} steps with a real next observation; the '
        f'longest has {most}. Pass longer episodes, or a shorter horizon.'
      )

  def __len__(self) -> int:
    return len(self._frame)

  def __getitem__(self, rows: Any) -> 'Windows':
    """Selects windows by an integer, a slice, integers or a mask."""
    result = copy.copy(self)
    result._frame = self._frame[rows].reshape(-1)
    return result

  def __repr__(self) -> str:
    return (
      f'<{len(self):,} windows; horizon {self.horizon}, history {self.history}>'
    )

  def sample(self, count: int, *, seed: int | None = None) -> 'Windows':
    """Draws uniformly, with replacement."""
    errors.whole_number('count', count)
    random = np.random.default_rng(runner.resolve_seed(seed))
    return self[random.integers(len(self), size=count)]

  @property
  def observation(self) -> nest.Nest:
    """[N, ...], that of frame t."""
    return nest.take(self._table.frames.observation, self._frame)

  @property
  def past_observations(self) -> nest.Nest:
    """[N, h, ...]. Before an episode's start, its first is repeated."""
    frames, _ = self._table.past(self._frame, self.history)
    return nest.take(self._table.frames.observation, frames)

  @property
  def past_actions(self) -> nest.Nest:
    """[N, h, ...]. Before an episode's start they are 0."""
    frames, real = self._table.past(self._frame, self.history)
    result = nest.take(self._table.frames.action, frames)
    for column in nest.flatten(result):
      column[~real] = 0
    return result

  @property
  def past_mask(self) -> np.ndarray:
    """bool [N, h], False for that padding."""
    return self._table.past(self._frame, self.history)[1]

  @property
  def actions(self) -> nest.Nest:
    """[N, H, ...]."""
    return nest.take(self._table.frames.action, self._ahead())

  @property
  def next_observations(self) -> nest.Nest:
    """[N, H, ...]; entry k follows from `actions[:, k]`."""
    return nest.take(self._table.frames.observation, self._ahead(1))

  @property
  def task(self) -> np.ndarray:
    """[N], -1 where it is unknown."""
    return self._table.tasks[self._frame]

  @property
  def episode(self) -> np.ndarray:
    """[N], the position of each window's episode."""
    return self._table.episodes.boundaries.searchsorted(self._frame)

  @property
  def time(self) -> np.ndarray:
    """[N], t, counted from the episode's first stored frame."""
    return self._table.time(self._frame)

  def _ahead(self, first: int = 0) -> np.ndarray:
    """Returns the H frames [N, H] from t + `first` on."""
    left = self._table.usable_steps(self._frame)
    offsets = range(first, first + self.horizon)
    return around.ahead(self._frame, left, offsets)[0]

  def statistics(self) -> Statistics:
    """Returns those of the steps ahead, each counted once."""
    if not len(self):
      raise errors.InputError('No window is selected. Select at least one.')
    like = self._table.frames.observation
    return Statistics(
      *(
        vectors.unflatten(values, like, float)
        for mean, deviation in self._table.spreads(np.unique(self._ahead()))[:2]
        for values in (mean, np.where(deviation > 0, deviation, 1))
      )
    )


def of_real(episodes: Episodes) -> Windows:
  """Returns the windows of those episodes that were not imagined."""
  windows = Windows(episodes)
  imagined = episodes.facts['imagined']
  real = windows[~imagined[windows.episode]]
  if not len(real):
    raise errors.InputError(
      'All these episodes are imagined. Pass some from the environment.'
    )
  if len(real) < len(windows):
    errors.warn(f'{imagined.sum():,} imagined episodes are left out.')
  return real
