"""The NumPy core of `HindsightReplayBuffer`."""

import json
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.goals import labels, rewards
from relabel.goals import source as source_lib
from relabel.sampling import (
  goals,
  sampler,
  seeds,
  snapshots,
  store_source,
  windows,
)
from relabel.sampling import priorities as priorities_lib
from relabel.sampling import store as store_lib
from relabel.transforms import audit, runner
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import run as run_lib

_Parts = list[tuple[source_lib.EpisodeSource, dict[str, np.ndarray], Any]]


class BufferCore:
  """Stores episodes once, and relabels windows as they are sampled.

  Any thread may call any method. For the arguments see `HindsightReplayBuffer`.
  """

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
    self._like, self._rescore, self._infos = like, rescore, infos
    self._priority_fn = priority_fn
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
    # Rewards that are all replaced need not agree with the stored ones.
    self._rules = None
    if hindsight and not rescore:
      self._rules = hindsight_lib.rules_of(hindsight)
    self.gamma = windows.check_gamma(gamma)
    self._run = run_lib.Run(0)  # The audit's.
    shared = isinstance(seed, np.random.Generator)
    self._rng = np.random.default_rng(
      seed if shared else runner.resolve_seed(seed)
    )  # type: ignore[arg-type]
    index = store_source.index_columns(self._source(Episodes(like, [])))
    self._store = store_lib.Store(Frames(*like), capacity, index)
    self._priorities = None
    if priority_exponent is not None:
      exponent = errors.number('priority_exponent', priority_exponent, 0, 1)
      self._priorities = priorities_lib.Priorities(capacity, exponent)
    # While priorities change, the first id that still needs one. If that is
    # interrupted, the next call finds it set, and finishes the work.
    self._unweighed: int | None = None
    self.lock = threading.RLock()
    self._sampler = sampler.WindowSampler(
      self._store,
      self._priorities,
      hindsight,
      rescore,
      self.gamma,
      self._rng,
      like,
    )
    self.set_probability(relabel_probability)
    self.importance_exponent = 0.0
    if seed is None:
      seeds.after_fork(self, type(self)._reseed)

  @property
  def num_frames(self) -> int:
    return self._store.num_frames

  def set_probability(self, value: float) -> None:
    self.probability = errors.number('relabel_probability', value, 0, 1)

  def add(self, chunks: Iterable[Episodes]) -> None:
    """Stores episodes in the nests of `like`; if any is refused, none."""
    self.write(self.prepare(chunks))

  def prepare(self, chunks: Iterable[Episodes]) -> _Parts:
    """Checks episodes, and changes nothing."""
    parts, total = [], 0
    for chunk in filter(len, chunks):
      parts.append(
        (
          self._source(chunk),
          self._infos_of(chunk),
          self._first_priorities(chunk),
        )
      )
      self._store.check(chunk, parts[-1][1])
      total += len(chunk.frames.step_type)
    errors.check_fit(total, self._store.capacity, 'frames')
    return parts

  def write(self, parts: _Parts, *, only_copy: bool = False) -> None:
    """Stores what `prepare` returned.

    Args:
      parts: The episodes.
      only_copy: Whether no one else has them. They are then stored even if the
        audit finds that the reward function raises.
    """
    with self.lock:
      if not only_copy:
        self._audit(parts)
      if self._unweighed is not None:
        self._mend()
      for source, infos, first in parts:
        self._sampler.changed()
        oldest, end = self._store.oldest, self._store.end
        index = store_source.index_columns(source)
        self._unweighed = end
        self._store.add(source.episodes, index, infos)
        if self._priorities:
          self._reset_priorities(oldest, end)
          if first is not None:
            new = self._store.positions(end)
            self._priorities.update(new, first[len(first) - len(new) :])
        self._unweighed = None
      if only_copy:
        self._audit(parts)

  def sample(self, count: int, num_steps: int | None) -> sampler.Batch:
    """Returns windows [count, num_steps, ...], which may be strided views."""
    size = windows.size_of(num_steps)
    with self.lock:
      if self._unweighed is not None:
        self._mend()
      batch = self._sampler.sample(count, size, self.probability)
    if self._priorities:
      weights = batch[1].weights
      np.power(weights, np.float32(-self.importance_exponent), out=weights)
    if size == num_steps:
      return batch
    return windows.shorten(batch[0], num_steps), batch[1]

  def any_goals(self, count: int) -> Any:
    """Returns goals that were achieved anywhere. Hold `lock`."""
    self._store.require_steps()
    source = store_source.StoreSource(self._store, self._hindsight.layout)  # type: ignore[union-attr]
    found = goals.GoalDraws(source, self._rng, {}).anywhere(count)
    if len(found) < count:
      raise errors.InputError('No stored frame can be a goal. Collect more.')
    return source.goals(source_lib.Places(found))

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
    ids, values = np.asarray(ids), np.asarray(priorities, np.float64)
    if ids.ndim != 1 or ids.dtype.kind not in 'iu' or values.shape != ids.shape:
      raise errors.InputError(
        f'Got ids {ids.dtype}{list(ids.shape)} and priorities '
        f'{list(values.shape)}. Pass `info.ids`, and one priority for each.'
      )
    _check_priorities(values)
    with self.lock:
      self._mend()
      self._sampler.changed()
      store = self._store
      stored = (ids >= store.oldest) & (ids < store.end)
      self._unweighed = store.end
      self._priorities.update(ids[stored] % store.capacity, values[stored])
      self._unweighed = None

  def clear(self) -> None:
    with self.lock:
      self._mend()
      self._sampler.changed()
      self._unweighed = self._store.end
      self._store.clear()
      if self._priorities:
        self._priorities.highest = 1.0
      self._mend()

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
    return episodes.replace(extras=extras)

  def snapshot(self) -> dict[str, Any]:
    """Returns a nest for `restore`. Hold `lock` while it is in use."""
    # From here on, a restored buffer and this one draw the same batches.
    self._sampler.restart()
    self._mend()
    ours = self._priorities
    state: dict[str, Any] = {
      'store': snapshots.take(self._store, ours.mass if ours else None),
      'rng': json.dumps(self._rng.bit_generator.state),
      'relabel_probability': self.probability,
      'importance_exponent': self.importance_exponent,
    }
    if ours:
      state.update(exponent=ours.exponent, highest=ours.highest)
    return state

  def restore(
    self,
    state: dict[str, Any],
    pieces: Iterable[snapshots.Snapshot] | None = None,
  ) -> int:
    """Takes a snapshot. A refusal changes nothing; a failure leaves it empty.

    Args:
      state: The snapshot. Without priorities in it, all steps start anew.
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
    snapshots.check(self._store, stored)
    if pieces is None:
      pieces = snapshots.pieces(stored)
    with self.lock:
      self.clear()
      self._sampler.restart()
      self._rng.bit_generator.state = json.loads(str(state['rng']))
      self.probability = float(
        state.get('relabel_probability', self.probability)
      )
      self.importance_exponent = float(
        state.get('importance_exponent', self.importance_exponent)
      )
      if ours:
        ours.highest = float(state.get('highest', 1))
      self._unweighed = sys.maxsize if 'mass' in stored else 0
      mass = ours.mass if ours else None
      snapshots.restore(self._store, stored, pieces, mass)
      self._mend()
      return int(stored['counts'][3]) - self.num_frames

  def _mend(self) -> None:
    """Brings the priorities into line with the store, if they may not be."""
    if self._priorities and self._unweighed is not None:
      end = self._store.end
      free = end - self._store.capacity
      self._reset_priorities(free, min(self._unweighed, end))
      self._priorities.refresh()
    self._unweighed = None

  def _reseed(self) -> None:
    seeds.reseed(self._rng)
    self._sampler.restart()

  def _first_priorities(self, episodes: Episodes) -> np.ndarray | None:
    if self._priority_fn is None:
      return None
    given = np.asarray(self._priority_fn(episodes))
    if given.shape != (episodes.num_frames,) or given.dtype.kind not in 'biuf':
      raise errors.InputError(
        f'priority_fn returned {given.dtype}{list(given.shape)}. Return a '
        f'number for each of the {episodes.num_frames:,} frames.'
      )
    return _check_priorities(given.astype(float))

  def _infos_of(self, episodes: Episodes) -> dict[str, np.ndarray]:
    found = nest.named(episodes.extras.get('infos', {})) if self._infos else {}
    if missing := [name for name in self._infos if name not in found]:
      raise errors.InputError(
        f"These episodes have no {missing[0]!r} in extras['infos']. Under a "
        'driver, give its environment as env= to whatever takes its frames: '
        'this buffer, or with infos= the RelabelObserver.'
      )
    return {name: found[name] for name in self._infos}

  def _source(self, episodes: Episodes) -> source_lib.EpisodeSource:
    layout = self._hindsight.layout if self._hindsight else None
    source = source_lib.EpisodeSource(episodes, layout, self._unsafe_key)
    if layout is not None:
      source.check_goals()
    return source

  def _audit(self, parts: _Parts) -> None:
    for source, *_ in parts:
      facts, counts = source.episodes.facts, self._run.counts
      copies = facts['id'].tolist() != facts['source_id'].tolist()
      if copies and self._hindsight and not counts['copies']:
        counts['copies'] += 1
        errors.warn(
          'These episodes are relabeled copies, which this buffer will relabel '
          'again. Give it the episodes as they were collected.'
        )
      if self._rules:
        audit.check(self._rules, source, self._run)

  def _reset_priorities(self, evicted: int, new: int) -> None:
    """Zeroes the ids from `evicted` to the oldest; starts those from `new`."""
    store, priorities = self._store, self._priorities
    assert priorities is not None
    for part in store.slices(evicted, store.oldest):
      priorities.fill(part.start, np.zeros(part.stop - part.start))
    for part in store.slices(max(new, store.oldest), store.end):
      is_step = store.columns.steps_to_end[part] > 0
      priorities.fill(part.start, is_step * priorities.highest)


def _check_priorities(values: np.ndarray) -> np.ndarray:
  if len(values) and not 0 <= values.min() <= values.max() < 1e30:
    raise errors.InputError(
      f'Priorities range from {values.min()} to {values.max()}, but must be '
      'finite and not negative. Pass absolute errors.'
    )
  return values
