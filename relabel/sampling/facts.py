"""`FactStore`: a `Store` that also keeps whole numbers for each episode."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import nest
from relabel.episodes.episodes import Episodes
from relabel.sampling import store as store_lib


class FactStore(store_lib.Store):
  """Gives back the facts that `defaults` names, with the episodes.

  An episode whose facts all have their default values takes no memory.
  """

  defaults: Mapping[str, int] = {'imagined': 0}

  def __init__(self, *arguments: Any) -> None:
    super().__init__(*arguments)
    # By the id of the episode's first frame, oldest first.
    self._facts = collections.OrderedDict[int, tuple[int, ...]]()
    self._usual = tuple(self.defaults.values())

  def add(
    self,
    episodes: Episodes,
    extras: Mapping[str, nest.Nest] | None = None,
    infos: Mapping[str, np.ndarray] | None = None,
  ) -> None:
    super().add(episodes, extras, infos)
    while self._facts and next(iter(self._facts)) < self.oldest:
      self._facts.popitem(last=False)
    self.set_facts(episodes.facts)

  def set_facts(self, facts: Mapping[str, np.ndarray]) -> None:
    """Takes the facts of the newest episodes, of which some may be gone."""
    columns = [facts[name].tolist() for name in self.defaults]
    rows = list(zip(*columns, strict=True))
    if rows.count(self._usual) == len(rows):
      return
    firsts = self.first_ids()[-len(rows) :].tolist()
    pairs = zip(firsts, rows[len(rows) - len(firsts) :], strict=True)
    self._facts.update(pair for pair in pairs if pair[1] != self._usual)

  def facts(self) -> dict[str, np.ndarray]:
    """Returns a column for all episodes; none if all have the defaults."""
    if not self._facts:
      return {}
    rows = [self._facts.get(x, self._usual) for x in self.first_ids().tolist()]
    table = np.array(rows, np.int64).reshape(len(rows), len(self._usual))
    return dict(zip(self.defaults, table.T.copy(), strict=True))

  def episodes(self, frames: int | None = None) -> Episodes:
    episodes = super().episodes(frames)
    if not (facts := self.facts()):
      return episodes
    newest = {k: x[len(x) - len(episodes) :] for k, x in facts.items()}
    return episodes.replace(facts=newest)

  def clear(self) -> None:
    super().clear()
    self._facts.clear()

  def copy(self) -> store_lib.Store:
    other: Any = super().copy()
    other._facts = self._facts.copy()
    return other
