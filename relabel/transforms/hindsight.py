"""`Hindsight`: chooses the copies of each episode, and makes them in chunks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, hashing, ranges
from relabel.episodes.episodes import Episodes
from relabel.goals import labels, layouts, reprs, rewards, strategies, values
from relabel.goals import pool as pool_lib
from relabel.goals import source as source_lib
from relabel.setups import stored
from relabel.setups.setup import Setup
from relabel.transforms import audit as audit_lib
from relabel.transforms import copies, rescore
from relabel.transforms import rules as rules_lib
from relabel.transforms import run as run_lib

# The options that a `repr` leaves out while they have these values.
_DEFAULTS = {
  'only_failed': False,
  'keep_original': True,
  'skip_trivial': False,
  'keep_other_rewards': False,
  'unsafe_key': None,
  'audit': 'error',
}


class Hindsight:
  """Follows each episode with copies of it under other goals.

  `Hindsight.from_env` and `Hindsight.from_episodes` work these arguments out.
  Printing the result shows what they found, as code.

  Args:
    layout: Where the observation keeps its goals.
    reward: Scores a step under a goal, as the environment does.
    strategy: Chooses the goals, and the steps that each copy covers.
    terminate: Whether a success ends the episode. By default it is what the
      reward's environment does. With no environment it is true, unless the
      stored episodes go on after a success.
    only_failed: Relabels only episodes whose last step is no success.
    keep_original: Whether each episode itself comes out, before its copies.
    skip_trivial: Drops copies whose goal is met at their first frame.
    keep_other_rewards: Adds to each new reward what the stored one holds beyond
      `reward` under the stored goal, such as a collision penalty.
    unsafe_key: The key or column of a label that is 1 in unsafe states. Those
      are never goals or successes, and reaching one never earns more than it
      did.
    audit: What happens when the episodes show that these settings would give
      wrong data: 'error' raises before anything is written, and 'warn' goes on
      with a warning. 'off' doesn't look at the episodes at all.

  Attributes:
    tolerance_range: If the tolerance was fitted to steps, the distances of the
      farthest success and of the nearest failure; otherwise None.
  """

  tolerance_range: tuple[float, float] | None = None

  def __init__(
    self,
    layout: layouts.Layout,
    reward: rewards.Reward,
    strategy: strategies.Strategy,
    *,
    terminate: bool | None = None,
    only_failed: bool = False,
    keep_original: bool = True,
    skip_trivial: bool = False,
    keep_other_rewards: bool = False,
    unsafe_key: labels.Key | None = None,
    audit: str = 'error',
  ) -> None:
    if audit not in audit_lib.MODES:
      raise errors.InputError(
        f"audit must be 'error', 'warn' or 'off'; got {audit!r}."
      )
    layouts.check(layout)
    errors.instance('reward', reward, '__call__')
    errors.instance('strategy', strategy, 'propose')
    self.layout = layout
    self.reward = reward
    self.strategy = strategy
    self._set_terminate(terminate)
    self.only_failed = only_failed
    self.keep_original = keep_original
    self.skip_trivial = skip_trivial
    self.keep_other_rewards = keep_other_rewards
    self._unsafe_key = (
      None if unsafe_key is None else labels.check_key('unsafe_key', unsafe_key)
    )
    self.audit = audit

  @classmethod
  def from_env(
    cls, env: Any, strategy: strategies.Strategy | None = None, **options: Any
  ) -> 'Hindsight':
    """Works out the layout, the reward and `terminate` from an environment.

    It experiments on a copy or a fresh instance, and never steps `env` itself.

    Args:
      env: A Gymnasium goal environment, its id, a vector environment or an
        `envs.GymnasiumEnv`.
      strategy: Chooses the goals; by default `Future()`.
      **options: Arguments of `Hindsight`, which win over what is found.
    """
    from relabel.setups import environment  # Most programs never need it.

    known = ('layout', 'reward', 'terminate', 'keep_other_rewards')
    setup = environment.find(env, **{key: options.get(key) for key in known})
    return cls._from_setup(setup, strategy, options)

  @classmethod
  def from_episodes(
    cls,
    episodes: Episodes,
    strategy: strategies.Strategy | None = None,
    **options: Any,
  ) -> 'Hindsight':
    """Works out the layout, the reward and `terminate` from stored episodes.

    It looks for two goals whose distance explains every stored reward or
    success flag. If there are several such pairs, or no step has succeeded, the
    error lists the candidates.

    Args:
      episodes: Episodes with at least one success and one failure.
      strategy: Chooses the goals; by default `Future()`.
      **options: Arguments of `Hindsight`, which win over what is found.
    """
    layouts.check(options.get('layout'))
    setup = stored.find(
      episodes, layout=options.get('layout'), reward=options.get('reward')
    )
    return cls._from_setup(setup, strategy, options)

  @classmethod
  def _from_setup(
    cls,
    setup: Setup,
    strategy: strategies.Strategy | None,
    options: dict[str, Any],
  ) -> 'Hindsight':
    arguments = setup._asdict()
    arguments |= {key: x for key, x in options.items() if x is not None}
    del arguments['tolerance_range']
    result = cls(strategy=strategy or strategies.Future(), **arguments)
    result.tolerance_range = setup.tolerance_range
    return result

  @property
  def unsafe_key(self) -> labels.Key | None:
    """As given. It can't be changed, since buffers index their frames by it."""
    return self._unsafe_key

  @property
  def terminate(self) -> bool:
    """Whether a success ends a copy, before any episode has been seen."""
    return self._terminate is not False

  @terminate.setter
  def terminate(self, value: bool) -> None:
    self._set_terminate(value)

  def _set_terminate(self, value: bool | None) -> None:
    if value is None:
      value = getattr(self.reward, 'terminates', None)
    self._terminate = None if value is None else bool(value)

  def __repr__(self) -> str:
    given = {
      'layout': self.layout,
      'reward': self.reward,
      'strategy': self.strategy,
      'terminate': self._terminate,
    }
    for name, default in _DEFAULTS.items():
      if getattr(self, name) != default:
        given[name] = getattr(self, name)
    lines = [
      f'  {name}={reprs.code(value)},'
      for name, value in given.items()
      if value is not None
    ]
    if self.tolerance_range is not None:
      low, high = self.tolerance_range
      lines.insert(
        1, f'  # The tolerance lies between {low:.4g} and {high:.4g}.'
      )
    return '\n'.join(['relabel.Hindsight(', *lines, ')'])

  def _rules(self, goes_on: bool = False) -> rules_lib.Rules:
    """`goes_on` says whether stored episodes went on after a success."""
    return rules_lib.Rules(
      self.reward,
      not goes_on if self._terminate is None else self._terminate,
      self.keep_other_rewards,
      self.only_failed,
      self.skip_trivial,
    )

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    if not len(episodes):
      yield episodes
      return
    source = source_lib.EpisodeSource(episodes, self.layout, self.unsafe_key)
    source.check_goals()
    rules = audit_lib.check(self, source, run)
    scored = rescore.unscored(episodes, self.reward, self.layout)
    if scored is not episodes:
      episodes = scored
      source = source_lib.EpisodeSource(episodes, self.layout, self.unsafe_key)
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
  return hindsight._rules()


def ended_in_success(
  rules: rules_lib.Rules, source: source_lib.EpisodeSource
) -> np.ndarray:
  """Says for each episode whether its last real step reached its own goal."""
  result = source.num_steps > 0
  last = (source.episodes.starts + source.num_steps - 1)[result]
  result[result] = rules.score(source, last)[1]
  return result
