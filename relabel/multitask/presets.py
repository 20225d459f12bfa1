"""`PresetTasks`: one episode becomes an episode of every task."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.goals import labels, layouts, rewards, strategies, values
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import run as run_lib


class PresetTasks:
  """A transform that puts out each episode once for each goal, as its task.

  Row i of `goals` is task i, in `facts['task']`. An episode whose steps all had
  that goal comes out as it is; for any other goal, `Hindsight` makes a copy.

  Args:
    layout: As for `Hindsight`.
    reward: The same.
    goals: [tasks, ...], distinct goals, in any form that `Preset` takes.
    terminate: As for `Hindsight`.
    keep_other_rewards: The same.
    unsafe_key: The same.
    audit: The same.
  """

  def __init__(
    self,
    layout: layouts.Layout,
    reward: rewards.Reward,
    goals: Any,
    *,
    terminate: bool | None = None,
    keep_other_rewards: bool = False,
    unsafe_key: labels.Key | None = None,
    audit: str = 'error',
  ) -> None:
    self.strategy = preset = strategies.Preset(goals)
    self._goals = preset.goals
    self._options: dict[str, Any] = {
      'terminate': terminate,
      'keep_other_rewards': keep_other_rewards,
      'unsafe_key': unsafe_key,
      'audit': audit,
      # Stated, so that no gin binding for `Hindsight` reaches them.
      'only_failed': False,
      'keep_original': True,
      'skip_trivial': False,
    }
    self._model = hindsight_lib.Hindsight(
      layout, reward, preset, **self._options
    )

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    if not len(episodes):
      yield episodes
      return
    model = self._model
    source = source_lib.EpisodeSource(episodes, model.layout, model.unsafe_key)
    goals, own = self._own_tasks(source)
    # For each episode, `Hindsight` puts out the original and then the copies.
    tasks = np.column_stack(
      [own, np.tile(np.arange(values.count(goals)), (len(own), 1))]
    )
    made = (tasks != own[:, None]) & (source.num_steps > 0)[:, None]
    episode, task = made[:, 1:].nonzero()
    made[:, 0] = True
    tasks = tasks[made]

    strategy = _Given(pool_lib.Copies(episode, nest.take(goals, task)))
    hindsight = hindsight_lib.Hindsight(
      model.layout, model.reward, strategy, **self._options
    )
    for chunk in hindsight(episodes, run):
      task, tasks = np.split(tasks, [len(chunk)])
      chunk = chunk.replace(facts={**chunk.facts, 'task': task})
      yield chunk if task.min() >= 0 else chunk[task >= 0]
    won = hindsight_lib.ended_in_success(hindsight_lib.rules_of(model), source)
    run.counts['out'] -= int((own < 0).sum())
    run.counts['success_out'] -= int(won[own < 0].sum())

  def _own_tasks(
    self, source: source_lib.EpisodeSource
  ) -> tuple[values.Goals, np.ndarray]:
    """Returns the goals as stored, and each episode's row in them, or -1."""
    episodes = source.episodes
    first = source.desired(episodes.starts)
    goals = strategies.as_table(self._goals, first)
    keys = values.keys(goals).tolist()
    rows = {key: task for task, key in enumerate(keys)}
    if len(rows) < len(keys):
      raise errors.InputError(
        f'Only {len(rows)} of the {len(keys)} goals are distinct as '
        f'{values.parts(goals)[0].dtype}. Give each task a goal of its own.'
      )
    first = values.keys(first)
    own = np.array([rows.get(key, -1) for key in first.tolist()])
    owner = ranges.owners(episodes.lengths - 1)
    frame = ranges.spans(episodes.starts, episodes.lengths - 1)
    own[owner[values.keys(source.desired(frame)) != first[owner]]] = -1
    return goals, own


class _Given:
  """A strategy whose copies are already decided."""

  def __init__(self, copies: pool_lib.Copies) -> None:
    self._copies = copies

  def propose(self, pool: pool_lib.GoalPool) -> pool_lib.Copies:
    return self._copies
