"""A buffer's core with a second store beside it, for demonstrations."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import scored, values
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import sampler


class CoreWithDemonstrations(buffer_lib.BufferCore):
  """Takes a share of each batch from demonstrations, whose ids are negative."""

  _shown: tuple[buffer_lib.BufferCore, float] | None = None  # With their share.

  def add_demonstrations(
    self, chunks: Iterable[Episodes], share: float
  ) -> None:
    share = errors.number('share', share, 0, 1)
    with self.lock:
      parts = [self._shown[0].episodes()] if self._shown else []
      self._shown = self._core_of([*parts, *chunks]), share

  def sample(self, count: int, num_steps: int | None) -> sampler.Batch:
    if self._shown is None:
      return super().sample(count, num_steps)
    count = errors.whole_number('The batch size', count)
    with self.lock:
      core, share = self._shown
      core.probability, parts = self.probability, []
      shown = self._rows_shown(count, share)
      if shown:
        frames, info = core.sample(shown, num_steps)
        parts.append((frames, info._replace(ids=-1 - info.ids)))
      if shown < count:
        parts.append(super().sample(count - shown, num_steps))
      order = self._rng.permutation(count)
    for _, info in parts:
      info.probabilities[:] *= len(info.ids) / count
    return nest.take(nest.concatenate(parts), order)

  def choose_goals(self, strategy: Any, observation: nest.Nest) -> values.Goals:
    """Picks a goal for each observation, from candidates of both stores."""
    if not (isinstance(strategy, scored.Scored) and self._hindsight):
      raise errors.InputError(
        "choose_goals takes a Scored, and needs the buffer's hindsight."
      )
    observation = nest.to_numpy(observation)
    like = self._store.columns.frames.observation
    if values.shapes(observation) != values.shapes(like):
      raise errors.InputError(
        f'The observations have rows {values.shapes(observation)}, but the '
        f'stored ones {values.shapes(like)}. Pass a batch, even of one.'
      )
    count = values.count(observation)
    total = count * strategy.num_candidates
    with self.lock:
      shown = self._rows_shown(total, self._shown[1]) if self._shown else 0
      parts = [self._shown[0].any_goals(shown)] if self._shown and shown else []
      parts += [self.any_goals(total - shown)] if shown < total else []
      goals = nest.take(nest.concatenate(parts), self._rng.permutation(total))
      uniform = self._rng.random(count)
    return nest.take(
      goals, strategy.best(observation, nest.map(np.copy, goals), uniform)
    )

  def snapshot(self) -> dict[str, Any]:
    state = super().snapshot()
    if self._shown:
      core, share = self._shown
      core._sampler.restart()
      shown = core.episodes()
      fields = shown.frames, shown.lengths, shown.extras, shown.facts
      state['demonstrations'] = (*fields, share)
    return state

  def restore(self, state: dict[str, Any], pieces: Any = None) -> int:
    """Without demonstrations in the snapshot, any that are here stay."""
    with self.lock:
      lost = super().restore(state, pieces)
      if 'demonstrations' in state:
        frames, lengths, extras, facts, share = state['demonstrations']
        shown = Episodes(frames, lengths, extras=extras, facts=facts)
        self._shown = self._core_of([shown], audit=False), float(share)
      return lost

  def _rows_shown(self, count: int, share: float) -> int:
    """Until an episode is collected, all rows are demonstrations."""
    return round(count * share) if self.num_frames else count

  def _core_of(
    self, parts: list[Episodes], audit: bool = True
  ) -> buffer_lib.BufferCore:
    if not (frames := sum(part.num_frames for part in parts)):
      raise errors.InputError(
        'There are no demonstrations. Pass some episodes.'
      )
    core = buffer_lib.BufferCore(
      self._like,
      frames,
      self._hindsight,
      self.probability,
      self.gamma,
      None,
      self._rng,
      self._rescore,
      self._infos,
    )
    core._rules = core._rules if audit else None
    core.add(parts)
    return core

  def _reseed(self) -> None:
    super()._reseed()
    if self._shown:
      self._shown[0]._sampler.restart()
