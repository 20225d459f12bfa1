"""Puts originals and their copies in order, and gathers their frames."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import hashing, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, mark_boundaries
from relabel.goals import pool as pool_lib
from relabel.goals import values
from relabel.goals.source import EpisodeSource, Places
from relabel.goals.steps import Steps
from relabel.transforms import rules as rules_lib


class Spans(NamedTuple):
  """The C episodes to put out, in order. Every field is [C].

  Attributes:
    episode: The source episode of each, never decreasing.
    first: The position of its first frame in the source.
    num_steps: The steps that it covers, before any cut.
    goal: The `row` of its new goal; -1 for an original, which stays as it is.
    id: Its id.
  """

  episode: np.ndarray
  first: np.ndarray
  num_steps: np.ndarray
  goal: np.ndarray
  id: np.ndarray

  def select(self, key: slice | np.ndarray) -> Spans:
    return Spans(*[column[key] for column in self])


def from_copies(
  copies: pool_lib.Copies,
  pool: pool_lib.GoalPool,
  source: EpisodeSource,
  keys: np.ndarray,
) -> Spans:
  """Sorts a strategy's copies; ids derive from `keys` [episodes]."""
  episode, (start, stop) = copies.episode, pool_lib.spans(copies, pool)
  first = source.episodes.starts[episode] + start
  spans = Spans(episode, first, stop - start, copies.goal.row, episode)
  if (episode[1:] < episode[:-1]).any():
    spans = spans.select(episode.argsort(kind='stable'))
  number = ranges.spans(0, np.bincount(episode))
  spans = spans._replace(id=hashing.mix(keys[spans.episode], number))
  return spans if spans.num_steps.all() else spans.select(spans.num_steps > 0)


def with_originals(spans: Spans, episodes: Episodes) -> Spans:
  """Puts each episode before its copies."""
  originals = Spans(
    np.arange(len(episodes)),
    episodes.starts,
    episodes.lengths - 1,
    np.full(len(episodes), -1),
    episodes.facts['id'],
  )
  both = Spans(*map(np.concatenate, zip(originals, spans, strict=True)))
  return both.select(both.episode.argsort(kind='stable'))


def relabel(
  rules: rules_lib.Rules,
  source: EpisodeSource,
  first: np.ndarray,
  num_steps: np.ndarray,
  goal: Places | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Applies the rules to C spans, and cuts their `num_steps` in place.

  Returns:
    The rewards of the steps that are kept, end to end; and the discount [C] and
    the success [C] of each one's last step.
  """
  begin, frame = ranges.starts(num_steps), ranges.spans(first, num_steps)
  goal = goal and Places(goal.row.repeat(num_steps), goal.table)
  discount = source.frames.discount.take(frame)
  reward, success, ends = rules.judge(Steps(source, frame, goal), discount)
  num_steps[:] = ranges.until_first(ends, num_steps)
  if num_steps.sum() < len(reward):
    reward = reward.take(ranges.spans(begin, num_steps))
  last = begin + num_steps - 1
  return reward, discount[last], success[last]


def gather(
  spans: Spans,
  table: values.Goals,
  rules: rules_lib.Rules,
  source: EpisodeSource,
) -> tuple[Episodes, int]:
  """Returns the episodes, and how many copies end in success."""
  episodes, is_copy = source.episodes, spans.goal >= 0
  copy = is_copy.nonzero()[0]
  goal = Places(spans.goal[copy], table)
  num_steps = spans.num_steps[copy]
  reward, discount, success = relabel(
    rules, source, spans.first[copy], num_steps, goal
  )
  lengths = spans.num_steps + 1
  lengths[copy] = sizes = num_steps + 1
  begin = ranges.starts(lengths)[copy]
  last = begin + num_steps - 1

  index, stored = ranges.spans(spans.first, lengths), episodes.frames
  frames = nest.take(stored._replace(action=(), policy_info=()), index)
  extras = nest.take(episodes.extras, index)
  every = Places(goal.row.repeat(sizes), table)
  rules_lib.write_goals(frames, ranges.spans(begin, sizes), source, every)
  frames.reward[ranges.spans(begin, num_steps)] = reward
  frames.discount[last] = discount
  index[last + 1] -= 1  # A boundary repeats the action of the step before it.
  action, info = nest.take((stored.action, stored.policy_info), index)
  frames = frames._replace(action=action, policy_info=info)
  frames.step_type[begin] = FIRST
  frames.next_step_type[last] = LAST
  mark_boundaries(frames, last + 1)

  facts = nest.take(episodes.facts, spans.episode)
  facts['id'] = spans.id
  facts['filler'] &= ~is_copy
  facts['headless'] |= spans.first != episodes.starts[spans.episode]
  result = episodes_lib.unchecked(frames, lengths, extras, facts)
  return result, int(success.sum())
