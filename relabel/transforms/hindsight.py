"""`Hindsight`: chooses the copies of each episode, and makes them in chunks."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import errors, hashing, ranges
from relabel.episodes.episodes import Episodes
from relabel.goals import labels, layouts, rewards, strategies, values
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.transforms import audit, copies
from relabel.transforms import rules as rules_lib
from relabel.transforms import run as run_lib


class Hindsight:
  """Follows each episode with copies of it under other goals.

  Args:
    layout: Where the observation keeps its goals.
    reward: Scores a step under a goal, as the environment does.
    strategy: Chooses the goals, and the steps that each copy covers.
    terminate: Whether a success ends the episode. Match the environment.
    only_failed: Relabels only episodes whose last step is no success.
    keep_original: Whether each episode itself comes out, before its copies.
    skip_trivial: Drops copies whose goal is met at their first frame.
    keep_other_rewards: Adds to each new reward what the stored one holds beyond
      `reward` under the stored goal, such as a collision penalty.
    unsafe_key: The key or column of a label that is 1 in unsafe states. Those
      are never goals or successes, and reaching one never earns more than it
      did.
  """

  def __init__(
    self,
    layout: layouts.Layout,
    reward: rewards.Reward,
    strategy: strategies.Strategy,
    *,
    terminate: bool = True,
    only_failed: bool = False,
    keep_original: bool = True,
    skip_trivial: bool = False,
    keep_other_rewards: bool = False,
    unsafe_key: labels.Key | None = None,
  ) -> None:
    layouts.check(layout)
    errors.instance('reward', reward, '__call__')
    errors.instance('strategy', strategy, 'propose')
    self.layout = layout
    self.reward = reward
    self.strategy = strategy
    self.terminate = bool(terminate)
    self.only_failed = only_failed
    self.keep_original = keep_original
    self.skip_trivial = skip_trivial
    self.keep_other_rewards = keep_other_rewards
    self.unsafe_key = (
      None if unsafe_key is None else labels.check_key('unsafe_key', unsafe_key)
    )

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    if not len(episodes):
      yield episodes
      return
    rules = rules_of(self)
    source = source_lib.EpisodeSource(episodes, self.layout, self.unsafe_key)
    source.check_goals()
    audit.check(rules, source, run, self.keep_original, self)
    successes = int(ended_in_success(rules, source).sum())

    spans, table = self._propose(source, run)
    if rules.filters:
      goal = source_lib.Places(spans.goal, table)
      spans = spans.select(rules.keeps(source, spans.first, goal))
    run.counts['in'] += len(episodes)
    run.counts['success_in'] += successes
    run.counts['copies'] += len(spans.episode)
    if self.keep_original:
      spans = copies.with_originals(spans, episodes)
      run.counts['success_out'] += successes
    run.counts['out'] += len(spans.episode)

    if not len(spans.episode):
      yield episodes[:0]
    for group in ranges.groups(spans.num_steps + 1, run.chunk_frames(episodes)):
      chunk, won = copies.gather(spans.select(group), table, rules, source)
      run.counts['success_out'] += won
      yield chunk

  def _propose(
    self, source: source_lib.EpisodeSource, run: run_lib.Run
  ) -> tuple[copies.Spans, values.Goals]:
    """Returns the copies, and the table of their goals if they have one."""
    keys = hashing.mix(run.seed, source.episodes.facts['id'])
    pool = pool_lib.GoalPool(
      source,
      source.episodes.starts,
      source.num_steps,
      pool_lib.safe_frames(source),
      lambda episode, draw: hashing.uniform(keys[episode], draw),
      run.state,
    )
    episode, goal, start, stop = pool_lib.propose(self.strategy, pool)
    first = source.episodes.starts[episode] + start
    spans = copies.Spans(episode, first, stop - start, goal.row, episode)
    if (episode[1:] < episode[:-1]).any():
      spans = spans.select(episode.argsort(kind='stable'))
    # Two stages of a chain must not give their copies the same ids.
    keys = hashing.mix(keys, len(run.path), *run.path)
    number = ranges.spans(0, np.bincount(episode))
    spans = spans._replace(id=hashing.mix(keys[spans.episode], number))
    if not spans.num_steps.all():
      spans = spans.select(spans.num_steps > 0)
    return spans, goal.table


def rules_of(hindsight: Hindsight) -> rules_lib.Rules:
  return rules_lib.Rules(
    hindsight.reward,
    hindsight.terminate,
    hindsight.keep_other_rewards,
    hindsight.only_failed,
    hindsight.skip_trivial,
  )


def ended_in_success(
  rules: rules_lib.Rules, source: source_lib.EpisodeSource
) -> np.ndarray:
  """Says for each episode whether its last real step reached its own goal."""
  result = source.num_steps > 0
  last = (source.episodes.starts + source.num_steps - 1)[result]
  result[result] = rules.score(source, last)[1]
  return result
