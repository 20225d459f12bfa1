"""The NumPy core of `HindsightReplayBuffer`."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.episodes.frames import Frames
from relabel.goals import labels, rewards, scored, values
from relabel.goals import source as source_lib
from relabel.sampling import priorities as priorities_lib
from relabel.sampling import sampler, snapshots, store_source
from relabel.sampling import store as store_lib
from relabel.transforms import audit
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import run as run_lib

# The settings that may change while a buffer is in use.
DEFAULTS = {'relabel_probability': 0.8, 'importance_exponent': 0.4}
# For each chunk: its episodes, infos and first priorities, and any exception
# that the reward raised in the audit.
_Parts = list[tuple[source_lib.EpisodeSource, dict[str, np.ndarray], Any, Any]]


class BufferCore(sampler.WindowSampler):
  """Stores episodes once, and relabels windows as they are sampled.

  Any thread may call any method. For the arguments see `HindsightReplayBuffer`.
  """

  # The demonstrations, whose ids are negative, and their share of each batch.
  _shown: 'tuple[BufferCore, float] | None' = None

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
    self._like, self._infos, self._priority_fn = like, infos, priority_fn
    if priority_fn is not None:
      errors.instance('priority_fn', priority_fn, '__call__')
      priority_exponent = 1 if priority_exponent is None else priority_exponent
    if not isinstance(hindsight, hindsight_lib.Hindsight | None):
      raise errors.InputError(
        f'hindsight must be a Hindsight, not a {type(hindsight).__name__}. To '
        'run other transforms first, fill the buffer through a RelabelObserver.'
      )
    if not isinstance(rescore, rescore_lib.Rescore | None):
      raise errors.InputError(
        f'rescore must be a Rescore, not a {type(rescore).__name__}. Pass '
        'relabel.Rescore(reward).'
      )
    scorers: Any = filter(None, (hindsight, rescore))
    if len({rewards.is_learned(each.reward) for each in scorers}) > 1:
      errors.warn(
        'Only one of hindsight and rescore has a learned reward, so a batch '
        'mixes two scales. Give both the same reward.'
      )
    self._hindsight = hindsight
    self._unsafe_key = hindsight.unsafe_key if hindsight else None
    self._audited = hindsight
    if rescore and hindsight and hindsight.keep_other_rewards:
      self._audited = None  # It needs stored rewards, which `_audit` hides.
    self._run = run_lib.Run(0)  # The audit's.
    index = store_source.index_columns(self._source_of(Episodes(like, [])))
    store = store_lib.Store(Frames(*like), capacity, index)
    super().__init__(
      store, like, hindsight, relabel_probability, gamma, seed, rescore
    )
    if priority_exponent is not None:
      exponent = errors.number('priority_exponent', priority_exponent, 0, 1)
      self._priorities = priorities_lib.Priorities(store, exponent)

  @property
  def num_frames(self) -> int:
    return self._store.num_frames

  def add(self, chunks: Iterable[Episodes]) -> None:
    """Stores episodes in the nests of `like`; if any is refused, none."""
    self.write(self.prepare(chunks))

  def prepare(self, chunks: Iterable[Episodes]) -> _Parts:
    """Checks and audits episodes, and stores nothing."""
    parts, given, total = [], [], 0
    for chunk in filter(len, chunks):
      source = self._source_of(chunk)
      given.append(source)
      if hindsight := self._hindsight:
        chunk = rescore_lib.unscored(chunk, hindsight.reward, hindsight.layout)
      if later := self._rescore:  # It pays a crash no more than is stored.
        chunk = rescore_lib.unpaid_crashes(chunk, later.reward, later.layout)
      if chunk is not source.episodes:
        source = self._source_of(chunk)
      infos = self._infos_of(chunk)
      parts.append((source, infos, self._first_priorities(chunk)))
      self._store.check(chunk, infos)
      total += len(chunk.frames.step_type)
    errors.check_fit(total, self._store.capacity, 'frames')
    return [(*x, self._audit(raw)) for x, raw in zip(parts, given, strict=True)]

  def write(self, parts: _Parts, *, only_copy: bool = False) -> None:
    """Stores what `prepare` returned.

    Args:
      parts: The episodes.
      only_copy: Whether no one else has them. They are then stored even if the
        audit finds that the reward function raises.
    """
    failure = next((part[-1] for part in parts if part[-1]), None)
    if failure and not only_copy:
      raise failure
    with self.lock:
      for source, infos, first, _ in parts:
        self._ahead.discard()
        if source.unsafe is not None:
          self._keep_index(True)
        end, always = self._store.end, bool(self._store.columns.extras)
        index = store_source.index_columns(source, always)
        self._store.add(source.episodes, index, infos)
        if self._priorities:
          self._priorities.follow()
          if first is not None:
            new = self._store.positions(end)
            self._priorities.update(new, first[len(first) - len(new) :])
    if failure:
      raise failure

  def add_demonstrations(
    self, chunks: Iterable[Episodes], share: float
  ) -> None:
    share = errors.number('share', share, 0, 1)
    with self.lock:
      parts = [self._shown[0].episodes()] if self._shown else []
      self._shown = self._core_of([*parts, *chunks]), share
      self.set_goes_on(self._goes_on or self._shown[0]._goes_on)

  def sample(self, count: int, num_steps: int | None) -> sampler.Batch:
    if self._shown is None:
      return super().sample(count, num_steps)
    count = errors.whole_number('The batch size', count)
    with self.lock:
      core, shown, parts = self._shown[0], self._rows_shown(count), []
      core.relabel_probability = self.relabel_probability
      core.set_goes_on(self._goes_on)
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
      shown = self._rows_shown(total)
      cores = self._shown[0] if self._shown else self, self
      sizes = zip(cores, (shown, total - shown), strict=True)
      parts = [core._any_goals(size) for core, size in sizes if size]
      goals = nest.take(nest.concatenate(parts), self._rng.permutation(total))
      uniform = self._rng.random(count)
    best = strategy.best(observation, nest.map(np.copy, goals), uniform)
    return nest.take(goals, best)

  def stored_pairs(
    self, rng: np.random.Generator, count: int, gap: int
  ) -> Frames:
    """Draws steps t uniformly, as they are stored.

    Returns:
      [count, 2, ...]: frames t and t + `gap`, clipped to the episode.
    """
    with self.lock:
      start = self._store.draw(rng, count)
      later = start + np.minimum(self._store.columns.steps_to_end[start], gap)
      pairs = np.stack([start, later], axis=1)
      return nest.map(lambda x: x[pairs], self._store.columns.frames)

  def update_priorities(self, ids: Any, priorities: Any) -> None:
    if not self._priorities:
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
    _check_priorities(given, 'Pass absolute errors.')
    with self.lock:
      self._ahead.discard()
      store = self._store
      stored = (ids >= store.oldest) & (ids < store.end)
      self._priorities.update(ids[stored] % store.capacity, given[stored])

  def clear(self) -> None:
    with self.lock:
      self._ahead.discard()
      self._store.clear()
      if self._priorities:
        self._priorities.highest = 1.0

  def episodes(self) -> Episodes:
    """Returns a copy of the stored episodes, oldest first."""
    with self.lock:
      episodes = self._store.episodes()
    key = self._unsafe_key
    extras = {k: x for k, x in episodes.extras.items() if k == 'infos'}
    if key is not None:
      like = labels.view(episodes.observation, key)
      name = labels.raw_name(episodes.observation, key)
      extras[name] = episodes.extras['unsafe'].astype(like.dtype)
    elif 'unsafe' in episodes.extras:
      extras[labels.CRASH] = episodes.extras['unsafe']
    return episodes.replace(extras=extras)

  def snapshot(self) -> dict[str, Any]:
    """Returns a nest for `restore`. Hold `lock` while it is in use."""
    # From here on, a restored buffer and this one draw the same batches.
    self._restart()
    ours = self._priorities
    state: dict[str, Any] = {
      'store': snapshots.take(self._store, ours.mass if ours else None),
      'rng': json.dumps(self._rng.bit_generator.state),
      **{name: getattr(self, name) for name in DEFAULTS},
    }
    if self._goes_on:
      state['goes_on'] = True
    if self._unsafe_key is None and self._store.columns.extras:
      state['crashes'] = True
    if ours:
      state.update(exponent=ours.exponent, highest=ours.highest)
      ours.follow()
    if self._shown:
      shown = self._shown[0].episodes()
      fields = shown.frames, shown.lengths, shown.extras, shown.facts
      state['demonstrations'] = (*fields, self._shown[1])
    return state

  def restore(
    self,
    state: dict[str, Any],
    pieces: Iterable[snapshots.Snapshot] | None = None,
  ) -> int:
    """Takes a snapshot. A refusal changes nothing; a failure leaves it empty.

    Args:
      state: The snapshot. Without priorities in it, all steps start anew.
        Without demonstrations, any that are here stay.
      pieces: Those of its store, if `state` holds only the head.

    Returns:
      How many of the oldest frames found no room.
    """
    stored, ours = state['store'], self._priorities
    if 'mass' in state:  # Version 1.
      stored = {**stored, 'mass': state['mass']}
    names = sorted(stored.get('infos', {}))
    if ours and state.get('exponent', ours.exponent) != ours.exponent:
      raise snapshots.mismatch(
        f'has priority_exponent {state["exponent"]}, not {ours.exponent}'
      )
    if (names or stored['counts'][3]) and names != sorted(self._infos):
      raise snapshots.mismatch(
        f'holds the infos {names}, not {sorted(self._infos)}'
      )
    indexed = self._unsafe_key is not None or 'crashes' in state
    index = store_source.all_safe(np.arange(0)) if indexed else {}
    snapshots.check(store_lib.Store(Frames(*self._like), 2, index), stored)
    if pieces is None:
      pieces = snapshots.pieces(stored)
    with self.lock:
      self.clear()
      self._keep_index(indexed)
      self.set_goes_on('goes_on' in state)
      self._restart()
      self._rng.bit_generator.state = json.loads(str(state['rng']))
      for name in DEFAULTS.keys() & state.keys():
        setattr(self, name, float(state[name]))
      if ours:
        ours.highest = float(state.get('highest', 1))
        ours.trust(0)
      snapshots.restore(
        self._store, stored, pieces, ours.mass if ours else None
      )
      if ours and 'mass' in stored:
        ours.trust(self._store.end)
      if 'demonstrations' in state:
        frames, lengths, extras, facts, share = state['demonstrations']
        shown = Episodes(frames, lengths, extras=extras, facts=facts)
        self._shown = self._core_of([shown], audited=False), float(share)
      return int(stored['counts'][3]) - self.num_frames

  def _restart(self) -> None:
    super()._restart()
    if self._shown:
      self._shown[0]._restart()

  def _keep_index(self, wanted: bool) -> None:
    """Adds or drops the index of unsafe frames, which a crash also needs."""
    store = self._store
    if wanted != bool(store.columns.extras):
      index = store_source.all_safe(store.columns.time) if wanted else {}
      store.declare(index)
      for name, column in index.items():
        store.columns.extras[name][:] = column
      self._settings = None

  def _any_goals(self, count: int) -> Any:
    """Returns goals that were achieved anywhere."""
    self._store.require_steps()
    source = store_source.StoreSource(self._store, self._hindsight.layout)  # type: ignore[union-attr]
    if len(found := source.anywhere(self._rng, count)) < count:
      raise errors.InputError('No stored frame can be a goal. Collect more.')
    return source.goals(source_lib.Places(found))

  def _rows_shown(self, count: int) -> int:
    """Until an episode is collected, all rows are demonstrations."""
    if not self._shown or not self.num_frames:
      return count if self._shown else 0
    if 1 <= (rows := count * self._shown[1]) <= count - 1:
      return round(rows)
    return self._rng.binomial(count, self._shown[1])  # Rounding would starve.

  def _core_of(
    self, parts: list[Episodes], audited: bool = True
  ) -> 'BufferCore':
    """Returns a core like this one, with no priorities, full of `parts`."""
    if not (frames := sum(part.num_frames for part in parts)):
      raise errors.InputError(
        'There are no demonstrations. Pass some episodes.'
      )
    draws = self.relabel_probability, self.gamma, None, self._rng, self._rescore
    core = BufferCore(self._like, frames, self._hindsight, *draws, self._infos)
    core._audited = core._audited if audited else None
    core.add(parts)
    return core

  def _first_priorities(self, episodes: Episodes) -> np.ndarray | None:
    if self._priority_fn is None:
      return None
    given = np.asarray(self._priority_fn(episodes))
    if given.shape != (episodes.num_frames,) or given.dtype.kind not in 'biuf':
      raise errors.InputError(
        f'priority_fn returned {given.dtype}{list(given.shape)}. Return a '
        f'number for each of the {episodes.num_frames:,} frames.'
      )
    return _check_priorities(given.astype(float), 'Mend the priority_fn.')

  def _infos_of(self, episodes: Episodes) -> dict[str, np.ndarray]:
    found = nest.named(episodes.extras.get('infos', {})) if self._infos else {}
    if missing := [name for name in self._infos if name not in found]:
      raise errors.InputError(
        f"These episodes have no {missing[0]!r} in extras['infos']. Under a "
        'driver, give its environment as env= to whatever takes its frames: '
        'this buffer, or with infos= the RelabelObserver.'
      )
    return {name: found[name] for name in self._infos}

  def _source_of(self, episodes: Episodes) -> source_lib.EpisodeSource:
    layout = self._hindsight.layout if self._hindsight else None
    source = source_lib.EpisodeSource(episodes, layout, self._unsafe_key)
    if layout is not None:
      source.check_goals()
    return source

  def _audit(self, source: source_lib.EpisodeSource) -> Exception | None:
    """Raises for a wrong set-up; returns the error of a reward that fails."""
    facts, counts = source.episodes.facts, self._run.counts
    copies = facts['id'].tolist() != facts['source_id'].tolist()
    with self.lock:
      if copies and self._hindsight and not counts['copies']:
        counts['copies'] += 1
        errors.warn(
          'These episodes are relabeled copies, which this buffer will relabel '
          'again. Give it the episodes as they were collected.'
        )
      if hindsight := self._audited:
        if self._rescore:  # Rewards that are all replaced need not agree.
          facts = {**facts, UNSCORED: np.ones(len(facts['id']), bool)}
          source = self._source_of(source.episodes.replace(facts=facts))
        try:
          rules = audit.check(hindsight, source, self._run, cuts=False)
        except audit.Refusal:
          raise
        except Exception as error:
          return error
        if hindsight.terminate and not rules.terminate:
          self.set_goes_on(True)
    return None


def _check_priorities(given: np.ndarray, remedy: str) -> np.ndarray:
  if len(given) and not 0 <= given.min() <= given.max() < 1e30:
    raise errors.InputError(
      f'Priorities range from {given.min()} to {given.max()}, but must be '
      f'finite and not negative. {remedy}'
    )
  return given
