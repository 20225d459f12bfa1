"""Checks, scores and audits episodes on their way into a buffer."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import rewards
from relabel.goals import source as source_lib
from relabel.sampling import store as store_lib
from relabel.transforms import audit
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib
from relabel.transforms import run as run_lib


class Part(NamedTuple):
  """A chunk of episodes that is ready to be stored.

  Attributes:
    source: The episodes, with rewards.
    infos: The columns of the infos to store.
    priorities: The first priority of each frame, if there is a `priority_fn`.
    failure: What the user's reward raised in the audit, if anything.
  """

  source: source_lib.EpisodeSource
  infos: dict[str, np.ndarray]
  priorities: np.ndarray | None
  failure: Exception | None


class Intake:
  """Runs all of the user's code that storing takes, and holds no lock.

  For the arguments see `HindsightReplayBuffer`.

  Attributes:
    goes_on: Whether the audit has seen the task go on after a success.
  """

  def __init__(
    self,
    hindsight: hindsight_lib.Hindsight | None,
    rescore: rescore_lib.Rescore | None,
    infos: tuple[str, ...],
    priority_fn: Callable[[Episodes], Any] | None,
  ) -> None:
    if priority_fn is not None:
      errors.instance('priority_fn', priority_fn, '__call__')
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
    self._hindsight, self._rescore = hindsight, rescore
    self.infos, self._priority_fn = infos, priority_fn
    self.unsafe_key = hindsight.unsafe_key if hindsight else None
    self._run = run_lib.Run(0)  # The audit's.
    self.goes_on = False

  def restart_audit(self) -> None:
    """Audits the next episodes as if they were the first."""
    self._run = run_lib.Run(0)
    if self._hindsight:
      audit.restart(self._hindsight)

  def prepare(
    self, chunks: Iterable[Episodes], store: store_lib.Store | None
  ) -> list[Part]:
    """Returns the parts, or raises if any is refused or won't fit `store`."""
    parts, given, total = [], [], 0
    for chunk in filter(len, chunks):
      source = self.source_of(chunk)
      given.append(source)
      if hindsight := self._hindsight:
        chunk = rescore_lib.unscored(chunk, hindsight.reward, hindsight.layout)
      if later := self._rescore:  # It pays a crash no more than is stored.
        chunk = rescore_lib.unpaid_crashes(chunk, later.reward, later.layout)
      if chunk is not source.episodes:
        source = self.source_of(chunk)
      infos = self.infos_of(chunk)
      parts.append((source, infos, self._first_priorities(chunk)))
      if store:
        store.check(chunk, infos)
      total += len(chunk.frames.step_type)
    if store:
      errors.check_fit(total, store.capacity, 'frames')
    pairs = zip(parts, given, strict=True)
    return [Part(*part, self._audit(raw)) for part, raw in pairs]

  def _first_priorities(self, episodes: Episodes) -> np.ndarray | None:
    if self._priority_fn is None:
      return None
    given = np.asarray(self._priority_fn(episodes))
    if given.shape != (episodes.num_frames,) or given.dtype.kind not in 'biuf':
      raise errors.InputError(
        f'priority_fn returned {given.dtype}{list(given.shape)}. Return a '
        f'number for each of the {episodes.num_frames:,} frames.'
      )
    return check_priorities(given.astype(float), 'Mend the priority_fn.')

  def infos_of(self, episodes: Episodes) -> dict[str, np.ndarray]:
    found = nest.named(episodes.extras.get('infos', {})) if self.infos else {}
    if missing := [name for name in self.infos if name not in found]:
      raise errors.InputError(
        f"These episodes have no {missing[0]!r} in extras['infos']. Under a "
        'driver, give its environment as env= to whatever takes its frames: '
        'this buffer, or with infos= the RelabelObserver.'
      )
    return {name: found[name] for name in self.infos}

  def source_of(self, episodes: Episodes) -> source_lib.EpisodeSource:
    layout = self._hindsight.layout if self._hindsight else None
    source = source_lib.EpisodeSource(episodes, layout, self.unsafe_key)
    if layout is not None:
      source.check_goals()
    return source

  def _audit(self, source: source_lib.EpisodeSource) -> Exception | None:
    """Raises for a wrong set-up; returns the error of a reward that fails."""
    hindsight, counts = self._hindsight, self._run.counts
    facts = source.episodes.facts
    if not hindsight:
      return None
    if facts['id'].tolist() != facts['source_id'].tolist():
      counts['copies'] += 1
      if counts['copies'] == 1:
        errors.warn(
          'These episodes are relabeled copies, which this buffer will relabel '
          'again. Give it the episodes as they were collected.'
        )
    if self._rescore:  # Rewards that are all replaced need not agree.
      if hindsight.keep_other_rewards:
        return None  # Then the audit would need them after all.
      facts = {**facts, UNSCORED: np.ones(len(facts['id']), bool)}
      source = self.source_of(source.episodes.replace(facts=facts))
    try:
      rules = audit.check(hindsight, source, self._run, cuts=False)
    except audit.Refusal:
      raise
    except Exception as error:
      return error
    self.goes_on |= hindsight.terminate and not rules.terminate
    return None


def check_priorities(given: np.ndarray, remedy: str) -> np.ndarray:
  if len(given) and not 0 <= given.min() <= given.max() < 1e30:
    raise errors.InputError(
      f'Priorities range from {given.min()} to {given.max()}, but must be '
      f'finite and not negative. {remedy}'
    )
  return given
