"""`BufferCore`: the NumPy hindsight buffer that the public buffers share."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.goals import scored, values
from relabel.sampling import facts as facts_lib
from relabel.sampling import ids as ids_lib
from relabel.sampling import intake as intake_lib
from relabel.sampling import priorities as priorities_lib
from relabel.sampling import reading, sampler, store_source
from relabel.sampling import store as store_lib
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib

# The settings that may change while a buffer is in use.
DEFAULTS = {'relabel_probability': 0.8, 'importance_exponent': 0.4}


class BufferCore(sampler.Sampler):
  """A sampler on a ring, which takes episodes, priorities and demonstrations.

  Any thread may call any method. For the arguments see `HindsightReplayBuffer`.

  Attributes:
    shown: A sampler of the demonstrations, and their share of each batch.
  """

  store: facts_lib.FactStore
  shown: tuple[sampler.Sampler, float] | None = None

  def __init__(
    self,
    like: Frames,
    capacity: int,
    hindsight: hindsight_lib.Hindsight | None,
    relabel_probability: float,
    gamma: float | None,
    priority_exponent: float | None,
    seed: int | np.random.Generator | None,
    rescore: rescore_lib.Rescore | None = None,
    infos: tuple[str, ...] = (),
    priority_fn: Callable[[Episodes], Any] | None = None,
  ) -> None:
    self.intake = intake_lib.Intake(hindsight, rescore, infos, priority_fn)
    index = store_source.index_columns(
      self.intake.source_of(Episodes(like, []))
    )
    store = facts_lib.FactStore(like, capacity, index)
    super().__init__(
      store, hindsight, relabel_probability, gamma, seed, rescore
    )
    self.lock, self.ids = store.lock, ids_lib.Ids()
    if priority_exponent is None and priority_fn is not None:
      priority_exponent = 1
    if priority_exponent is not None:
      exponent = errors.number('priority_exponent', priority_exponent, 0, 1)
      self.priorities = priorities_lib.Priorities(store, exponent)

  @property
  def num_frames(self) -> int:
    return self.store.num_frames

  def add(self, chunks: Iterable[Episodes]) -> None:
    """Stores episodes in the nests of `like`; if any is refused, none."""
    self.write(self.prepare(chunks))

  def prepare(self, chunks: Iterable[Episodes]) -> list[intake_lib.Part]:
    """Checks and audits episodes, and stores nothing."""
    return self.intake.prepare(chunks, self.store)

  def write(
    self, parts: list[intake_lib.Part], *, only_copy: bool = False
  ) -> None:
    """Stores what `prepare` returned.

    Args:
      parts: The episodes.
      only_copy: Whether no one else has them. They are then stored even if the
        audit finds that the reward function raises.
    """
    failure = next((part.failure for part in parts if part.failure), None)
    if failure and not only_copy:
      raise failure
    with self.lock:
      self.goes_on |= self.intake.goes_on
      for part in parts:
        end, first = self.store.end, part.priorities
        _store(self.store, part)
        if self.priorities:
          self.priorities.follow()
          if first is not None:
            new = self.store.ids(self.store.positions(end))
            self.priorities.update(new, first[len(first) - len(new) :])
    if failure:
      raise failure

  def add_demonstrations(
    self, chunks: Iterable[Episodes], share: float
  ) -> None:
    """Takes `share` of each batch from these episodes, and any given before."""
    share = errors.number('share', share, 0, 1)
    parts = self.intake.prepare(chunks, None)
    if not (parts or self.shown):
      raise errors.InputError(
        'There are no demonstrations. Pass some episodes.'
      )
    for part in parts:
      if part.failure:
        raise part.failure
    with self.lock:
      self.goes_on |= self.intake.goes_on
      self.shown = self.with_demonstrations(self.shown, parts), share

  def with_demonstrations(
    self, shown: tuple[sampler.Sampler, float] | None, parts: list[Any]
  ) -> sampler.Sampler:
    """Returns a sampler of the demonstrations `shown`, and of more."""
    result = shown[0] if shown else None
    needed = sum(part.source.episodes.num_frames for part in parts)
    needed += result.store.end if result else 0
    if result is None or needed > result.store.capacity:
      # Doubling keeps the cost linear if they come one at a time.
      store = facts_lib.FactStore(self.store.like, needed * (1 + bool(result)))
      if result:
        old = result.store
        store.declare(old.columns.extras)
        kept = old.episodes()
        index = {name: kept.extras[name] for name in old.columns.extras}
        store.keep_tasks(kept)
        store.add(kept, index, kept.extras.get('infos'))
      settings = self.relabel_probability, self.gamma, self.rng, self.rescore
      result = sampler.Sampler(store, self.hindsight, *settings)
    for part in parts:
      result.store.check(part.source.episodes, part.infos)
    with result.store.lock:
      for part in parts:
        _store(result.store, part)
    return result

  def sample(
    self, count: int, num_steps: int | None = 2, judge_last: bool = True
  ) -> sampler.Batch:
    """As `Sampler.sample`. The ids of demonstrations are negative."""
    if self.shown is None:
      batch = sampler.Sampler.sample(self, count, num_steps, judge_last)
      if self.ids.shift:
        self.ids.show(batch[1].ids)
      return batch
    count = errors.whole_number('The batch size', count)
    other, shown, parts = self.shown[0], self._rows_shown(count), []
    other.relabel_probability = self.relabel_probability
    other.goes_on = self.goes_on
    if shown < count:
      parts.append(super().sample(count - shown, num_steps, judge_last))
      self.ids.show(parts[0][1].ids)
    if shown:
      frames, info = other.sample(shown, num_steps, judge_last)
      if parts:  # They carry the same share of the weight as of the rows.
        info.weights[:] = parts[0][1].weights.mean()
      parts.append((frames, info._replace(ids=-1 - info.ids)))
    for _, info in parts:
      info.probabilities[:] *= len(info.ids) / count
    return nest.take(nest.concatenate(parts), self.rng.permutation(count))

  def choose_goals(self, strategy: Any, observation: nest.Nest) -> values.Goals:
    """Picks a goal for each observation, from candidates of both stores."""
    if not (isinstance(strategy, scored.Scored) and self.hindsight):
      raise errors.InputError(
        "choose_goals takes a Scored, and needs the buffer's hindsight."
      )
    observation = nest.to_numpy(observation)
    like = self.store.like.observation
    if values.shapes(observation) != values.shapes(like):
      raise errors.InputError(
        f'The observations have rows {values.shapes(observation)}, but the '
        f'stored ones {values.shapes(like)}. Pass a batch, even of one.'
      )
    count = values.count(observation)
    total = count * strategy.num_candidates
    shown, parts = self._rows_shown(total), []
    stores = self.shown[0].store if self.shown else self.store, self.store
    for store, size in zip(stores, (shown, total - shown), strict=True):
      if size:
        source = store_source.StoreSource(store, self.hindsight.layout)
        found = store_source.Draws(source, self.rng).goals(size)
        if values.count(found) < size:
          raise errors.InputError(
            'No stored frame can be a goal. Collect more.'
          )
        parts.append(values.cast(found, source.no_goals))
    goals = nest.take(nest.concatenate(parts), self.rng.permutation(total))
    uniform = self.rng.random(count)
    best = strategy.best(observation, nest.map(np.copy, goals), uniform)
    return nest.take(goals, best)

  def update_priorities(self, ids: Any, priorities: Any) -> None:
    """Sets the priorities of the steps `ids`, unless they are gone."""
    if not self.priorities:
      raise errors.InputError(
        'This buffer samples uniformly. Make it with priority_exponent, such '
        'as 0.6.'
      )
    ids, given = np.asarray(ids), np.asarray(priorities, np.float64)
    if ids.ndim != 1 or ids.dtype.kind not in 'iu' or given.shape != ids.shape:
      raise errors.InputError(
        f'Got ids {ids.dtype}{list(ids.shape)} and priorities '
        f'{list(given.shape)}. Pass `info.ids`, and one priority for each.'
      )
    intake_lib.check_priorities(given, 'Pass absolute errors.')
    with self.lock:
      self.priorities.update(self.ids.read(ids), given)

  def clear(self) -> None:
    with self.lock:
      self.store.clear()
      if self.priorities:
        self.priorities.highest = 1.0

  def episodes(
    self, store: store_lib.Store | None = None, frames: int | None = None
  ) -> Episodes:
    """Does `Store.episodes` on the ring or `store`, with the usual extras."""
    with self.lock:
      episodes = (store or self.store).episodes(frames)
    return reading.without_index(episodes, self.intake.unsafe_key)

  def _rows_shown(self, count: int) -> int:
    """Until an episode is collected, all rows are demonstrations."""
    if not self.shown or not self.num_frames:
      return count if self.shown else 0
    if 1 <= (rows := count * self.shown[1]) <= count - 1:
      return round(rows)
    return self.rng.binomial(count, self.shown[1])  # Rounding would starve.


def _store(store: store_lib.Store, part: intake_lib.Part) -> None:
  if part.source.unsafe is not None:
    store_source.keep_index(store, True)
  index = store_source.index_columns(part.source, bool(store.columns.extras))
  store.keep_tasks(part.source.episodes)
  store.add(part.source.episodes, index, part.infos)
