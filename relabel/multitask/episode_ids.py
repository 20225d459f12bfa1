"""Gives the episodes of all tasks ids that are unique and never change.

An episode keeps the `id` and the `source_id` that it came with. Many collectors
number each run from 0, so an id may come again. The n-th repeat is taken to be
from another run, and both its ids are hashed with n.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from relabel.episodes import hashing
from relabel.episodes.episodes import Episodes
from relabel.sampling import facts as facts_lib

_IDS = ('id', 'source_id')


class TaskStore(facts_lib.FactStore):
  """Keeps the ids as they came. `repeat` is -1 if a checkpoint had none."""

  defaults: Mapping[str, int] = {
    **facts_lib.FactStore.defaults,
    **dict.fromkeys((*_IDS, 'repeat'), -1),
  }

  def of_task(self, task: int) -> Episodes:
    """Returns a copy of the episodes, with their task and their unique ids."""
    with self.lock:
      episodes, firsts = self.episodes(), self.first_ids().copy()
    repeat = episodes.facts.get('repeat', np.full(len(episodes), -1))
    facts = {'task': np.full(len(episodes), task)}
    for name in _IDS:
      given = episodes.facts[name]
      ids = np.where(repeat, hashing.mix(repeat, given), given)
      facts[name] = np.where(repeat < 0, hashing.mix(-1, task, firsts), ids)
    return episodes.replace(facts=facts)


class Repeats:
  """Counts how often each id has come."""

  def __init__(self) -> None:
    self._counts: dict[int, int] = {}
    self._most = -1

  def mark(self, episodes: Episodes, stores: Iterable[TaskStore]) -> Episodes:
    """Adds the fact `repeat` to episodes that are about to join `stores`."""
    if len(self._counts) > self._most:
      self._recount(stores)
    repeats = []
    for key in episodes.facts['id'].tolist():
      repeats.append(self._counts.get(key, 0))
      self._counts[key] = repeats[-1] + 1
    return episodes.replace(facts={'repeat': np.array(repeats)})

  def _recount(self, stores: Iterable[TaskStore]) -> None:
    """Forgets the ids that are no longer stored, which bounds the memory."""
    counts: dict[int, int] = {}
    for store in stores:
      with store.lock:
        facts = store.facts()
      if facts:
        pairs = zip(facts['id'].tolist(), facts['repeat'].tolist(), strict=True)
        for key, repeat in pairs:
          counts[key] = max(counts.get(key, 0), repeat + 1)
    self._counts, self._most = counts, 2 * len(counts) + 4096
