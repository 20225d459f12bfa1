"""Compares a layout and a reward with what the environment really did."""

import collections
import weakref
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
  *,
  rescoring: bool = False,
) -> None:
  """Audits the first episodes of a run, and warns at most once.

  Args:
    rules: Those of the relabeling.
    source: Its input.
    run: Keeps the evidence, in its counts.
    originals: Whether the stored rewards go on to the agent, too.
    owner: The transform. All its runs with these settings share one audit.
    rescoring: Whether rewards are only replaced, which only a late goal harms.
  """
  key = rules.terminate, rules.keep_other_rewards, run.path, originals
  earlier = _evidence(owner)[key]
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
  episodes = source.episodes
  jumps = (episodes.reward[1:-1] != episodes.reward[:-2]).nonzero()[0]
  if not (first or len(jumps)):
    return  # The usual case in an observer, and a quick one.
  before, within = jumps.searchsorted(
    [episodes.starts, episodes.boundaries - 1]
  )
  varied = within > before
  chosen = np.arange(min(first, len(varied)))
  chosen = np.union1d(chosen, np.flatnonzero(varied)[:more])
  if not len(chosen):
    return
  # A reward that raises leaves no evidence, since the batch may come again.
  sample = Sample(rules, source, chosen, seen.copy())
  if seen['audited'] >= _EPISODES and not more and not sample.differs.any():
    return
  # An earlier `Rescore` has spoken of a late goal already.
  late = not (run.path and 'true_reward' in source.extras) or sample.learned
  found = _findings(sample, originals, late=late, rescoring=rescoring)
  sample.seen['audited'] += len(chosen)
  sample.add('varied', varied[chosen].sum())
  sample.add('warned', any(found))
  for name, count in sample.seen.items():
    if count and name.startswith('audit'):
      seen[name] = earlier[name] = count
  if any(found):
    errors.warn(' '.join(filter(None, found)))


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
  return list(filter(None, _findings(sample, originals, guesses)))


def _findings(
  sample: Sample,
  originals: bool,
  guesses: bool = True,
  late: bool = True,
  rescoring: bool = False,
) -> list[str]:
  """Words the causes of what is wrong, and none of their consequences."""
  if not len(sample.frame):
    return []
  moving = audit_goals.keeps_moving(sample)
  if rescoring:
    return [] if moving else [audit_goals.changes_late(sample)]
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


def _evidence(owner: object) -> dict[Any, collections.Counter[str]]:
  """Returns what earlier runs of `owner` saw, by settings and place."""
  fresh: Any = collections.defaultdict(collections.Counter)
  if owner is None:
    return fresh
  if id(owner) not in _EVIDENCE:
    weakref.finalize(owner, _EVIDENCE.pop, id(owner), None)
  return _EVIDENCE.setdefault(id(owner), fresh)
