"""Plans of originals and copies, and the one gather that carries them out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import hashing, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, mark_boundaries
from relabel.goals import layouts
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.transforms import rules as rules_lib


class Plan(NamedTuple):
  """The C episodes to put out, in order. Every field is [C, ...].

  Attributes:
    episode: The source episode of each, never decreasing.
    first: The position of its first frame in the source.
    num_steps: The steps that it covers, before any cut.
    goal: Its new goal. An original has its own here.
    id: Its id.
    is_copy: False for an original, which comes out as it is.
  """

  episode: np.ndarray
  first: np.ndarray
  num_steps: np.ndarray
  goal: np.ndarray
  id: np.ndarray
  is_copy: np.ndarray

  def select(self, key: slice | np.ndarray) -> Plan:
    return Plan(*[column[key] for column in self])


def from_copies(
  copies: pool_lib.Copies,
  source: source_lib.EpisodeSource,
  keys: np.ndarray,
) -> Plan:
  """Puts what a strategy proposed in order, and gives each copy an id.

  Args:
    copies: The proposal, from `pool.checked`.
    source: The episodes that it was made for.
    keys: [episodes], from which the ids of each one's copies derive.

  Returns:
    A plan without the copies that cover no step.
  """
  episodes = source.episodes
  episode, goal, start, stop = copies
  assert start is not None and stop is not None
  first = episodes.starts[episode] + start
  plan = Plan(
    episode, first, stop - start, goal, episode, np.ones(len(goal), bool)
  )
  if (episode[1:] < episode[:-1]).any():
    plan = plan.select(episode.argsort(kind='stable'))
  number = ranges.spans(0, np.bincount(episode))
  plan = plan._replace(id=hashing.mix(keys[plan.episode], number))
  return plan if plan.num_steps.all() else plan.select(plan.num_steps > 0)


def with_originals(plan: Plan, source: source_lib.EpisodeSource) -> Plan:
  """Puts each episode of `source` before its copies."""
  episodes = source.episodes
  originals = Plan(
    np.arange(len(episodes)),
    episodes.starts,
    episodes.lengths - 1,
    source.desired(episodes.starts),
    episodes.facts['id'],
    np.zeros(len(episodes), bool),
  )
  both = Plan(*map(np.concatenate, zip(originals, plan, strict=True)))
  return Plan(*nest.take(tuple(both), both.episode.argsort(kind='stable')))


def carry_out(
  plan: Plan, rules: rules_lib.Rules, source: source_lib.EpisodeSource
) -> tuple[Episodes, int]:
  """Returns the planned episodes, and how many copies end in success."""
  assert source.layout is not None
  episodes, is_copy = source.episodes, plan.is_copy
  copy = is_copy.nonzero()[0]
  goals = plan.goal.take(copy, axis=0)
  outcome = rules.relabel(source, plan.first[copy], plan.num_steps[copy], goals)
  lengths = plan.num_steps + 1
  lengths[copy] = outcome.num_steps + 1
  begin = ranges.starts(lengths)[copy]
  boundary = begin + outcome.num_steps

  index = ranges.spans(plan.first, lengths)
  stored = episodes.frames
  frames = nest.take(stored._replace(action=(), policy_info=()), index)
  extras = nest.take(episodes.extras, index)
  goal = goals.repeat(lengths[copy], axis=0)
  rows = ranges.spans(begin, lengths[copy])
  layouts.put_goals(source.layout, frames.observation, rows, goal)
  index[boundary] -= 1  # A boundary repeats the action of the step before it.
  action, info = nest.take((stored.action, stored.policy_info), index)
  frames = frames._replace(action=action, policy_info=info)
  frames.reward[ranges.spans(begin, outcome.num_steps)] = outcome.reward
  frames.step_type[begin] = FIRST
  frames.next_step_type[boundary - 1] = LAST
  frames.discount[boundary - 1] = outcome.discount
  mark_boundaries(frames, boundary)

  facts = nest.take(episodes.facts, plan.episode)
  facts['id'] = plan.id
  facts['filler'] &= ~is_copy
  facts['headless'] |= plan.first != episodes.starts[plan.episode]
  result = episodes_lib.unchecked(frames, lengths, extras, facts)
  return result, int(outcome.success.sum())
