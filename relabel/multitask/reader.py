"""Reads the stores of all tasks as one buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.multitask import episode_ids, intake, stores
from relabel.sampling import forks, reading, sampler
from relabel.sampling import windows as windows_lib


class TasksReader:
  """A `Reader` whose steps are uniform over those of all tasks.

  Args:
    filled: Returns the store of each task that has a step, in their order.
    rng: The buffer's random generator.
    relabeling: How the buffer relabels, if it does.
  """

  def __init__(
    self,
    filled: Callable[[], dict[int, episode_ids.TaskStore]],
    rng: np.random.Generator,
    relabeling: intake.Relabeling | None = None,
  ) -> None:
    self._filled, self._rng = filled, rng
    self._relabeling = relabeling or intake.Relabeling()

  def episodes(self, last_step: Any, boundary_terminates: bool) -> Episodes:
    parts = [store.of_task(task) for task, store in self._stores().items()]
    return self._relabeling.without_index(Episodes.concatenate(parts))

  def windows(
    self,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> reading.Windows:
    windows_lib.boundary_discount(windows_lib.size_of(num_steps), gamma)
    rng = self._rng if seed is None else forks.generator(seed, self)
    relabeling = self._relabeling
    kept: dict[int, sampler.Sampler] = {}

    def sample() -> sampler.Batch:
      nonlocal kept
      filled = self._stores()
      # A task that was cleared or restored has a new store.
      kept = own = {t: x for t, x in kept.items() if x.store is filled.get(t)}
      counts, total = stores.share_out(filled, rng, count)
      parts = []
      for task, size in counts.items():
        if task not in own:
          own[task] = relabeling.sampler(filled[task], rng, gamma)
        parts.append(relabeling.updated(own[task]).sample(size, num_steps))
      frames, info = nest.take(nest.concatenate(parts), rng.permutation(count))
      info.probabilities[:] = 1 / total
      shown = relabeling.shown(frames.observation, frames.step_type.shape)
      return frames._replace(observation=shown), info

    # `visible` gets real observations, since it may fail on none.
    pair = self.pairs(np.random.default_rng(0), 1, 1)
    like = nest.map(lambda column: column[0], pair)
    like = like._replace(observation=relabeling.shown(like.observation, (2,)))
    return reading.Windows(sample, like)

  def pairs(self, rng: np.random.Generator, count: int, gap: int) -> Frames:
    filled = self._stores()
    parts = [
      reading.stored_pairs(filled[task], rng, size, gap)
      for task, size in stores.share_out(filled, rng, count)[0].items()
    ]
    return nest.take(nest.concatenate(parts), rng.permutation(count))

  def _stores(self) -> dict[int, episode_ids.TaskStore]:
    if not (filled := self._filled()):
      raise errors.InputError(
        'The buffer is empty for every task. Add a whole episode first.'
      )
    return filled
