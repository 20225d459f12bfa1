"""Compares a layout and a reward with what the environment really did."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.goals import source as source_lib
from relabel.transforms import audit_goals, audit_outcomes
from relabel.transforms import rules as rules_lib
from relabel.transforms import run as run_lib
from relabel.transforms.audit_sample import Sample

# So many first episodes are audited.
_EPISODES = 32
# So are this many whose rewards vary, however late they come: some faults show
# only once something has succeeded.
_VARIED = 4
# For the id of each living transform, the evidence of its audits. It is kept
# apart, so that a transform stays free of state, and a copy of it starts anew.
_EVIDENCE: dict[int, dict[Any, collections.Counter[str]]] = {}


def check(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  run: run_lib.Run,
  originals: bool = True,
  owner: object = None,
) -> None:
  """Audits the first episodes of a run, and warns at most once.

  Args:
    rules: Those of the relabeling.
    source: Its input.
    run: Keeps the evidence, in its counts.
    originals: Whether the stored rewards go on to the agent, too.
    owner: The transform. All its runs with these settings share one audit.
  """

  def find(sample: Sample) -> list[str]:
    # An earlier `Rescore` has said so already.
    late = not (run.path and 'true_reward' in source.extras) or sample.learned
    return _findings(sample, originals, late=late)

  _audit(find, rules, source, run, _evidence(owner, rules, run, originals))


def check_rescoring(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  run: run_lib.Run,
  owner: object,
) -> None:
  """As `check`, where rewards are replaced: only a late goal harms those."""

  def find(sample: Sample) -> list[str]:
    moving = audit_goals.keeps_moving(sample)
    return [] if moving else [audit_goals.changes_late(sample)]

  _audit(find, rules, source, run, _evidence(owner, rules, run))


def findings(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  count: int,
  originals: bool = True,
  *,
  guesses: bool = True,
) -> list[str]:
  """Scores the first `count` episodes as stored, and words the faults.

  Args:
    rules: As for `check`.
    source: The same.
    count: How many episodes to look at.
    originals: As for `check`.
    guesses: Whether to name time limits and changes of goal, which are faults
      only once the episodes are relabeled.
  """
  chosen = np.arange(len(source.episodes))[:count]
  sample = Sample(rules, source, chosen, collections.Counter())
  found = _findings(sample, originals, guesses) if len(sample.frame) else []
  return [finding for finding in found if finding]


def _findings(
  sample: Sample, originals: bool, guesses: bool = True, late: bool = True
) -> list[str]:
  """Words the causes of what is wrong, and none of their consequences."""
  moving = audit_goals.keeps_moving(sample)
  cause = audit_goals.stacked(sample) or audit_goals.misplaced(sample)
  cause = cause or audit_goals.stale(sample)
  if not cause and not moving:
    cause = audit_goals.changes_late(sample)
    if cause and not late:
      return []
    if not cause and guesses:
      cause = audit_goals.changes(sample)
  cause = cause or audit_outcomes.miscut(sample)
  if cause:
    return [cause]
  # A wrong scale leaves the successes right; other differences may not.
  scale = '' if sample.learned else audit_outcomes.scaled(sample)
  other = '' if scale else audit_outcomes.other_rewards(sample, originals)
  found = [scale, other]
  if sample.learned or not other:
    found.append(audit_outcomes.time_limit(sample) if guesses else '')
    # A success at the very limit looks like a reason to stop.
    if not sample.learned and (sample.rules.terminate or not found[-1]):
      found.append(audit_outcomes.endings(sample, originals))
  return [*found, audit_outcomes.unused_labels(sample)]


def _evidence(
  owner: object, rules: rules_lib.Rules, run: run_lib.Run, *settings: bool
) -> collections.Counter[str]:
  """Returns what earlier runs of `owner` saw, at this place in a chain."""
  if owner is None:
    return collections.Counter()
  if id(owner) not in _EVIDENCE:
    _EVIDENCE[id(owner)] = {}
    weakref.finalize(owner, _EVIDENCE.pop, id(owner), None)
  key = (rules.terminate, rules.keep_other_rewards, run.path, *settings)
  return _EVIDENCE[id(owner)].setdefault(key, collections.Counter())


def _audit(
  find: Callable[[Sample], list[str]],
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  run: run_lib.Run,
  earlier: collections.Counter[str],
) -> None:
  seen, recheck = run.counts, False
  if earlier['audited'] > seen['audited']:
    if not seen['audited']:  # A new run, which may bring other data.
      runs = earlier['audit_runs'] = earlier['audit_runs'] + 1
      recheck = len(source.episodes) > 1 or runs.bit_count() == 1
    seen |= earlier
  first = _EPISODES if recheck else max(_EPISODES - seen['audited'], 0)
  more = max(_VARIED - seen['audit_varied'], 0)
  if seen['audit_warned'] or not (first or more):
    return
  reward = source.frames.reward
  if not first and not np.count_nonzero(reward[1:-1] != reward[:-2]):
    return  # The usual case in an observer, and a quick one.
  varied = _varied(source)
  chosen = np.arange(min(first, len(varied)))
  chosen = np.union1d(chosen, np.flatnonzero(varied)[:more])
  if not len(chosen):
    return
  # A reward that raises leaves no evidence, since the batch may come again.
  sample = Sample(rules, source, chosen, seen.copy())
  complete = seen['audited'] >= _EPISODES and not more
  if complete and not (len(sample.frame) and sample.differs.any()):
    return
  found = ' '.join(filter(None, find(sample))) if len(sample.frame) else ''
  sample.seen['audited'] += len(chosen)
  sample.add('varied', varied[chosen].sum())
  sample.add('warned', bool(found))
  for name, count in sample.seen.items():
    if count and name.startswith('audit'):
      seen[name] = earlier[name] = count
  if found:
    errors.warn(found)


def _varied(source: source_lib.EpisodeSource) -> np.ndarray:
  """Says for each episode whether its steps' stored rewards differ."""
  episodes = source.episodes
  differs = np.zeros(episodes.num_frames, bool)
  differs[1:] = episodes.reward[1:] != episodes.reward[:-1]
  differs[episodes.starts] = differs[episodes.boundaries] = False
  result = np.zeros(len(episodes), bool)
  result[episodes.boundaries.searchsorted(np.flatnonzero(differs))] = True
  return result
