"""Short episodes of a spare environment, under its own goals or chosen ones."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.goals import layouts, rewards, values
from relabel.goals import source as source_lib
from relabel.goals.steps import Steps
from relabel.setups import env_goals


@dataclasses.dataclass
class Rollout:
  """One episode of T steps. Goals are flattened, as by `rows`.

  Attributes:
    observation: [T + 1, ...]. The first shows the environment's own goal.
    action: [T, ...].
    reward: [T].
    terminated: [T].
    flag: [T], what `info` says of success: 1, 0, or NaN for nothing.
    infos: Each step's `info`.
    achieved: [T + 1, goal size].
    shown: [T + 1, goal size], the desired goal that each frame shows.
    goal: [T, goal size], the goal under which each step was taken.
  """

  observation: nest.Nest
  action: nest.Nest
  reward: np.ndarray
  terminated: np.ndarray
  flag: np.ndarray
  infos: list[Mapping[str, Any]]
  achieved: np.ndarray
  shown: np.ndarray
  goal: np.ndarray

  def __len__(self) -> int:
    return len(self.reward)


class Lab:
  """Runs a spare environment.

  Attributes:
    holders: The attributes that hold the goal; None if it can't be set.
  """

  def __init__(self, env: Any, layout: layouts.Layout) -> None:
    self.env, self.layout = env, layout
    self._asked: list[Any] = []  # What `score` was last asked for.
    snapshots, goals = [], []
    for seed in range(6):
      run = self.run(seed, 3)  # A goal at the start may be drawn again.
      snapshots.append(env_goals.numbers(env))
      goals.append(run.shown[-1])
    self._model = layout.desired(run.observation)
    self.sizes = [x[0].size for x in values.parts(self._model)]
    self.holders = env_goals.holders(snapshots, np.array(goals), self.sizes)
    if self.holders and not self._obeys():
      self.holders = None

  def _obeys(self) -> bool:
    """Says whether the observation shows a goal that was set."""
    for seed in range(3):
      run = self.run(seed, 1)
      for goal in (run.achieved[0], self.run(seed + 1, 1).shown[0]):
        if not np.allclose(goal, run.shown[0]):
          try:
            if np.allclose(self.run(seed, 1, goal).shown[1], goal):
              return True
          except Exception:  # The attributes only looked like the goal.
            return False
    return False

  def run(
    self, seed: int, steps: int, goal: np.ndarray | str | None = None
  ) -> Rollout:
    """Takes the start and the actions that belong to a seed.

    Args:
      seed: Seeds the reset, the global random states and the actions.
      steps: The most steps to take.
      goal: A flattened goal to set after the reset, or 'here' to move the goal
        to the agent before every step.
    """
    np.random.seed(seed)
    random.seed(seed)
    frames = [copy.deepcopy(self.env.reset(seed=seed)[0])]
    results, goals = [], []
    planned = actions(self.env.action_space, seed, steps)
    with contextlib.ExitStack() as undo:
      for time, action in enumerate(planned):
        if isinstance(goal, str):
          goals.append(rows(self.layout.achieved(stack(frames[-1:])))[0])
        elif goal is not None and not time:
          goals.append(goal)
        if len(goals) > time:
          assert self.holders
          undo.enter_context(env_goals.put(self.env, self.holders, goals[-1]))
        frame, *result, info = self.env.step(copy.deepcopy(action))
        frames.append(copy.deepcopy(frame))
        results.append((*result, _arrays_copied(info)))
        if result[1] or result[2]:
          break
    observation = stack(frames)
    shown = rows(self.layout.desired(observation))
    reward, terminated, _, infos = zip(*results, strict=True)
    paid = np.array([_number(x) for x in reward])
    flag = np.array([_flag(info) for info in infos])
    # A goal that is drawn after a success may show only a frame later.
    late = np.where(np.isnan(flag[:-1]), paid[:-1] > paid[1:], flag[:-1] == 1)
    under = shown[np.arange(len(paid)) + np.append(False, late)]
    return Rollout(
      observation,
      stack(planned[: len(results)]),
      paid,
      np.array(terminated, bool).ravel(),
      flag,
      list(infos),
      rows(self.layout.achieved(observation)),
      shown,
      np.array([*goals, *under[len(goals) :]]),
    )

  def goals(self, flat: np.ndarray) -> values.Goals:
    """Undoes `rows`."""
    pieces = np.split(flat, np.cumsum(self.sizes)[:-1], axis=1)
    parts = [
      piece.reshape(-1, *like.shape[1:]).astype(like.dtype)
      for piece, like in zip(pieces, values.parts(self._model), strict=True)
    ]
    return nest.pack(self._model, parts)

  def score(
    self, reward: rewards.Reward, runs: Sequence[Rollout]
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rewards and successes of all steps, as a copy gets them."""
    asked = [reward, *runs]
    if list(map(id, asked)) != list(map(id, self._asked)):
      stored = episodes(runs)
      frame = np.delete(np.arange(stored.num_frames), stored.boundaries)
      goals = source_lib.Places.of(self.goals(joined(runs, 'goal')))
      steps = Steps(source_lib.EpisodeSource(stored, self.layout), frame, goals)
      self._scores = rewards.score(reward, steps, np.dtype(float))
      self._asked = asked
    return self._scores


def each(runs: Sequence[Rollout], column: np.ndarray) -> dict[int, np.ndarray]:
  """Splits a value for each step among the rollouts, by their `id`."""
  stops = np.cumsum([len(run) for run in runs])
  return dict(zip(map(id, runs), np.split(column, stops[:-1]), strict=True))


def actions(space: Any, seed: int, count: int) -> list[Any]:
  """Returns random actions. Odd seeds hold each one, so as to travel far."""
  space = copy.deepcopy(space)
  space.seed(seed)
  hold = (1, 4, 1, 64)[seed % 4]
  drawn = [space.sample() for _ in range(0, count, hold)]
  return [drawn[time // hold] for time in range(count)]


def stack(frames: Sequence[Any]) -> nest.Nest:
  """Returns nests as one nest of arrays [N, ...]."""
  first = frames[0]
  if isinstance(first, Mapping):
    return {key: stack([x[key] for x in frames]) for key in first}
  if isinstance(first, tuple):
    return tuple(map(stack, zip(*frames, strict=True)))
  return np.array(frames)


def rows(value: nest.Nest) -> np.ndarray:
  """Returns a nest [N, ...] as one matrix [N, size] of floats."""
  parts = [values.flat(x) for x in values.parts(value)]
  return np.concatenate(parts, axis=1).astype(float)


def joined(runs: Sequence[Rollout], field: str) -> np.ndarray:
  return np.concatenate([getattr(run, field) for run in runs])


def distances(runs: Sequence[Rollout]) -> np.ndarray:
  """Returns how far each step ends from its goal."""
  gaps = np.concatenate([run.achieved[1:] - run.goal for run in runs])
  return np.linalg.norm(gaps, axis=1)


def episodes(runs: Sequence[Rollout]) -> Episodes:
  """Returns rollouts as a collector would have stored them."""
  parts, infos = [], []
  for run in runs:
    kinds = np.array([FIRST, *[MID] * (len(run) - 1), LAST], np.int32)
    parts.append(
      Frames(
        kinds,
        run.observation,
        nest.take(run.action, np.r_[: len(run), 0]),
        (),
        np.roll(kinds, -1),
        np.append(run.reward, 0).astype(np.float32),
        np.append(~run.terminated, 1).astype(np.float32),
      )
    )
    infos += [*run.infos, run.infos[-1]]
  columns = {}
  for name in infos[0]:
    with contextlib.suppress(KeyError, TypeError, ValueError):  # It is ragged.
      column = np.array([info[name] for info in infos])
      if isinstance(name, str) and column.dtype.kind in 'biuf':
        columns[name] = column
  return Episodes(
    nest.concatenate(parts),
    [len(run) + 1 for run in runs],
    extras={'infos': columns} if columns else None,
  )


@contextlib.contextmanager
def replaced(owner: Any, **methods: Any) -> Iterator[None]:
  """Gives one object other methods for a while."""
  own = vars(owner)
  before = {name: own[name] for name in methods if name in own}
  own.update(methods)
  try:
    yield
  finally:
    for name in methods:
      del own[name]
    own.update(before)


def _arrays_copied(info: Mapping[str, Any]) -> dict[str, Any]:
  return {
    name: value.copy() if isinstance(value, np.ndarray) else value
    for name, value in info.items()
  }


def _number(reward: Any) -> float:
  if np.size(reward) != 1:
    raise errors.InputError(
      f"The environment's reward is {reward!r:.80}, but relabeling needs one "
      'number for each step. Combine its parts with a wrapper.'
    )
  return float(np.ravel(reward)[0])


def _flag(info: Mapping[str, Any]) -> float:
  flag = info.get('is_success', info.get('success'))
  return np.nan if flag is None else float(np.all(flag))
