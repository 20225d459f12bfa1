"""Puts originals and their copies in order, and gathers their frames."""

from typing import NamedTuple

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, gather_episodes
from relabel.goals import success_flags, values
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

  def select(self, key: slice | np.ndarray) -> 'Spans':
    return Spans(*[column[key] for column in self])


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
    The rewards of the steps that are kept, end to end; the discount [C] of each
    span's last step; and the successes, in the order of the rewards.
  """
  begin, frame = ranges.starts(num_steps), ranges.spans(first, num_steps)
  goal = goal and Places(goal.row.repeat(num_steps), goal.table)
  discount = source.frames.discount.take(frame)
  reward, success = rules.judge(Steps(source, frame, goal), discount)
  if rules.terminate and len(frame) > len(num_steps) and success.any():
    from relabel.transforms import cut as cut_lib  # Loads Numba.

    cut_lib.cut(success, num_steps)
  if num_steps.sum() < len(reward):
    kept = ranges.spans(begin, num_steps)
    reward, success = reward.take(kept), success.take(kept)
  return reward, discount[begin + num_steps - 1], success


def gather(
  spans: Spans,
  table: values.Goals,
  rules: rules_lib.Rules,
  source: EpisodeSource,
) -> tuple[Episodes, int]:
  """Returns the episodes, and how many copies end in success."""
  is_copy = spans.goal >= 0
  row, num_steps = spans.goal[is_copy], spans.num_steps[is_copy]
  reward, discount, success = relabel(
    rules, source, spans.first[is_copy], num_steps, Places(row, table)
  )
  lengths = spans.num_steps + 1
  lengths[is_copy] = sizes = num_steps + 1
  result = cut(source.episodes, spans.episode, spans.first, lengths, is_copy)
  frames, begin = result.frames, result.starts[is_copy]
  every = Places(row.repeat(sizes), table)
  rules_lib.write_goals(frames, ranges.spans(begin, sizes), source, every)
  frames.reward[ranges.spans(begin, num_steps)] = reward
  frames.discount[begin + num_steps - 1] = discount
  result.facts['id'] = spans.id
  success_flags.write(result, is_copy, success)
  return result, int(success[num_steps.cumsum() - 1].sum())


def cut(
  episodes: Episodes,
  owner: np.ndarray,
  first: np.ndarray,
  lengths: np.ndarray,
  closed: np.ndarray,
) -> Episodes:
  """Copies runs of frames as episodes; those `closed` get a new boundary."""
  index, begin = ranges.spans(first, lengths), ranges.starts(lengths)
  frames = gather_episodes(
    episodes.frames, index, (begin + lengths - 1)[closed]
  )
  frames.step_type[begin] = FIRST
  facts = nest.take(episodes.facts, owner)
  facts['filler'] &= ~closed
  facts['headless'] |= first != episodes.starts[owner]
  extras = nest.take(episodes.extras, index)
  return episodes_lib.unchecked(frames, lengths, extras, facts)
