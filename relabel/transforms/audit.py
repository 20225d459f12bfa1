"""Compares a user's settings with the set-up that the episodes show.

`relabel.setups` reads the episodes. `audit_goals`, `audit_rewards` and
`audit_ends` word each difference as a `Finding`, and this module decides when
to look and what a finding does.
"""

import collections
import weakref
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.goals import source as source_lib
from relabel.transforms import (
  audit_ends,
  audit_goals,
  audit_rewards,
  policy_infos,
)
from relabel.transforms import rules as rules_lib
from relabel.transforms import run as run_lib
from relabel.transforms.audit_sample import Finding, Sample

MODES = ('error', 'warn', 'off')
# So many first episodes are audited.
_EPISODES = 32
# So are this many whose rewards vary, however late they come: some faults show
# only once something has succeeded.
_VARIED = 4
Counts = collections.Counter[str]
# For the id of each living transform, the evidence of its audits. It is kept
# apart, so that a transform stays free of state, and a copy of it starts anew.
_EVIDENCE: dict[int, dict[Any, Counts]] = {}


class Refusal(errors.InputError):
  """A certain finding. It is about the settings, not about one episode."""


def check(
  hindsight: Any,
  source: source_lib.EpisodeSource,
  run: run_lib.Run,
  cuts: bool = True,
) -> rules_lib.Rules:
  """Audits the first episodes of a run, and returns the rules to relabel by.

  An error leaves no trace in the evidence, so the same episodes raise again.

  Args:
    hindsight: A `Hindsight`. All its runs with the same settings share one
      audit.
    source: Its input.
    run: Keeps the evidence, in its counts.
    cuts: Whether the copies are stored. If they are, an unset `terminate` can't
      be turned off once some have been cut.
  """
  rules: rules_lib.Rules = hindsight._rules()
  if hindsight.audit == 'off':
    return rules
  originals = hindsight.keep_original or not cuts
  is_open = hindsight._terminate is None
  key = rules.terminate, is_open, rules.keep_other_rewards, run.path, originals
  earlier = _evidence(hindsight)[key]
  sample = _sample(rules, source, run.counts, earlier)
  if sample is not None:
    sample.may_go_on = is_open and not (cuts and sample.seen['audit_cut'])
    if is_open and sample.seen['audit_goes_on']:
      sample.rules = hindsight._rules(goes_on=True)
    # An earlier `Rescore` has spoken of a late goal already.
    late = not (run.path and 'true_reward' in source.extras) or sample.learned
    found = _findings(sample, originals, late=late)
    certain = ' '.join(text for text, sure in found if sure)
    if certain and hindsight.audit == 'error':
      way_out = errors.option("audit='warn'", '--audit=warn')
      raise Refusal(f'{certain} ({way_out} goes on regardless.)')
    if not sample.add('goes_on', 0):
      sample.add('cut', cuts)
    _conclude(sample, found, run.counts, earlier)
  return hindsight._rules(bool(run.counts['audit_goes_on']))


def check_rescoring(
  owner: object,
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  run: run_lib.Run,
) -> None:
  """Warns of a goal that shows late, the one fault that harms `Rescore`."""
  earlier = _evidence(owner)[run.path]
  sample = _sample(rules, source, run.counts, earlier)
  if sample is not None:
    skip = not len(sample.frame) or audit_goals.keeps_moving(sample)
    found = None if skip else audit_goals.changes_late(sample)
    _conclude(sample, [found] if found else [], run.counts, earlier)


def restart(owner: object) -> None:
  """Forgets what a transform's audits have seen, since other data is coming."""
  _evidence(owner).clear()


def findings(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  count: int,
  originals: bool = True,
  *,
  guesses: bool = True,
) -> list[Finding]:
  """Scores the first `count` episodes as stored, and words the faults.

  Args:
    rules: Those of the relabeling.
    source: Its input.
    count: How many episodes to look at.
    originals: Whether the stored rewards go on to the agent, too.
    guesses: Whether to name time limits and changes of goal, which are faults
      only once the episodes are relabeled.
  """
  chosen = np.arange(len(source.episodes))[:count]
  sample = Sample(rules, source, chosen, collections.Counter())
  return _findings(sample, originals, guesses)


def _sample(
  rules: rules_lib.Rules,
  source: source_lib.EpisodeSource,
  seen: Counts,
  earlier: Counts,
) -> Sample | None:
  """Chooses the episodes to audit; None if there is nothing new to learn."""
  recheck = False
  if earlier['audited'] > seen['audited']:
    if not seen['audited']:  # A new run, which may bring other data.
      runs = earlier['audit_runs'] = earlier['audit_runs'] + 1
      recheck = len(source.episodes) > 1 or runs.bit_count() == 1
    seen |= earlier
  first = _EPISODES if recheck else max(_EPISODES - seen['audited'], 0)
  more = max(_VARIED - seen['audit_varied'], 0)
  if not (first or more):
    return None
  episodes = source.episodes
  jumps = (episodes.reward[1:-1] != episodes.reward[:-2]).nonzero()[0]
  if not (first or len(jumps)):
    return None  # The usual case in an observer, and a quick one.
  before, within = jumps.searchsorted(
    [episodes.starts, episodes.boundaries - 1]
  )
  varied = within > before
  chosen = np.arange(min(first, len(varied)))
  chosen = np.union1d(chosen, np.flatnonzero(varied)[:more])
  if not len(chosen):
    return None
  sample = Sample(rules, source, chosen, seen.copy())
  if seen['audited'] >= _EPISODES and not more and not sample.differs.any():
    return None
  sample.seen['audited'] += len(chosen)
  sample.add('varied', varied[chosen].sum())
  return sample


def _conclude(
  sample: Sample, found: list[Finding], seen: Counts, earlier: Counts
) -> None:
  """Keeps the evidence, and warns once of a doubt and once of a certainty."""
  certain = any(finding.certain for finding in found)
  is_news = (
    bool(found) and not seen['audit_sure' if certain else 'audit_warned']
  )
  sample.add('warned', bool(found))
  sample.add('sure', certain)
  for name, count in sample.seen.items():
    if count and name.startswith('audit'):
      seen[name] = earlier[name] = count
  if is_news:
    errors.warn(' '.join(finding.text for finding in found))


def _findings(
  sample: Sample, originals: bool, guesses: bool = True, late: bool = True
) -> list[Finding]:
  """Words the causes of what is wrong, and none of their consequences."""
  if not len(sample.frame):
    return []
  if guesses and (on_policy := policy_infos.check(sample.episodes)):
    return [Finding(on_policy)]
  moving = audit_goals.keeps_moving(sample)
  cause = audit_goals.stacked(sample) or audit_goals.misplaced(sample)
  cause = cause or audit_goals.unwritten(sample)
  doubts = []
  if cause:
    if cause.certain:
      return [cause]
    doubts.append(cause)
  if cause := audit_goals.stale(sample):
    if cause.certain:
      return [cause]
    doubts.append(cause)
  if not moving:
    if cause := audit_goals.changes_late(sample):
      return [cause] * late  # The rewards differ at each change, as expected.
    if guesses and (cause := audit_goals.changes(sample)):
      doubts.append(cause)
  if cause := audit_rewards.miscut(sample):
    return [cause]
  # A wrong scale leaves the successes right; other differences may not.
  scale = None if sample.learned else audit_rewards.scaled(sample)
  other = None if scale else audit_rewards.other_rewards(sample, originals)
  found = [*doubts, scale, other]
  if not (other and other.certain):
    limit = audit_ends.time_limit(sample) if guesses else None
    found.append(limit)
    # A success at the very limit looks like a reason to stop.
    if not sample.learned and (sample.rules.terminate or not limit):
      found.append(audit_ends.endings(sample, originals))
  return list(filter(None, [*found, audit_ends.unused_labels(sample)]))


def _evidence(owner: object) -> dict[Any, Counts]:
  """Returns what earlier runs of `owner` saw, by settings and place."""
  if id(owner) not in _EVIDENCE:
    weakref.finalize(owner, _EVIDENCE.pop, id(owner), None)
    _EVIDENCE[id(owner)] = collections.defaultdict(collections.Counter)
  return _EVIDENCE[id(owner)]
