"""Works out from the input the part of a set-up that the flags don't give."""

import shlex
import warnings
from collections.abc import Iterator
from typing import Any

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, rewards
from relabel.jobs import cli, goal_flags
from relabel.jobs import head as head_lib
from relabel.setups import flags as setup_flags
from relabel.setups import setup as setup_lib
from relabel.setups import stored
from relabel.transforms import add_goal, goal_changes, hindsight, runner

# The bytes of input that are looked at: the second size only if the first
# leaves something open, as when no episode in it has succeeded.
SIZES = (8 << 20, 64 << 20)
# The flags of a set-up that can only be given, and are never worked out.
_NAMED = ('achieved_from', 'desired_from', 'reward_fn', 'success_fn')


class Inference:
  """Checks the flags of the layout and the reward, and completes them.

  Attributes:
    reward: The reward that the flags give in full, or None.
    add_goal: The transform that `--achieved_from` asks for, or None.
  """

  def __init__(self, values: cli.Flags) -> None:
    self._values = values
    self.add_goal = goal_flags.added_goal(values)
    self.reward: rewards.Reward | None = None
    if values.given('tolerance', 'reward_fn', 'success_fn'):
      self.reward = goal_flags.reward(values)
    self._dims = values.numbers('goal_dims', int)
    self._pays = None
    if values.given('success_reward', 'failure_reward'):
      self._pays = values.success_reward, values.failure_reward

  def require_reward_of_added_goal(self) -> None:
    if self.add_goal and self.reward is None:
      raise errors.InputError(
        'Stored rewards say nothing of a goal that --achieved_from adds. Say '
        'when it is reached: pass --tolerance=DISTANCE, or '
        '--reward_fn=module:name.'
      )

  def sample(self, head: head_lib.Head[Any], size: int = SIZES[0]) -> Episodes:
    """Returns the first episodes of the input, with any added goal."""
    episodes = head.first(size)
    return runner.apply(self.add_goal, episodes) if self.add_goal else episodes

  def find(
    self,
    head: head_lib.Head[Any],
    *,
    terminate: bool | None = None,
    split: bool = False,
    late: bool = False,
  ) -> setup_lib.Setup:
    """Returns the set-up, or raises with the candidates or what is missing.

    Args:
      head: The input.
      terminate: Whether a success ends an episode, if that is known.
      split: Whether episodes will be cut where their goal changes.
      late: As in `SplitOnGoalChange`.
    """
    self.require_reward_of_added_goal()
    outcome: setup_lib.Setup | errors.InputError
    for episodes in self._samples(head):
      try:
        outcome = self._find(episodes, split, late)
      except errors.InputError as error:
        outcome = error
        continue
      if terminate is not None:
        return outcome._replace(terminate=terminate)
      if outcome.terminate is not None:
        return outcome
    if isinstance(outcome, errors.InputError):
      raise outcome
    return outcome

  def from_env(self, head: head_lib.Head[Any]) -> setup_lib.Setup:
    """Returns the set-up of `--env`, except for what other flags give."""
    values, layout = self._values, None
    module, colon, name = values.env.rpartition(':')
    if module:
      _, module = goal_flags.importable(module)
    if values.given(*goal_flags.LAYOUT):
      episodes = self.sample(head)
      layout = goal_flags.layout(values, episodes)
      layout = _with_offsets(episodes, layout)
    keep = values.given('keep_other_rewards')
    found = hindsight.Hindsight.from_env(
      module + colon + name,
      layout=layout,
      reward=self.reward,
      terminate=values.terminate,
      keep_other_rewards=values.keep_other_rewards if keep else None,
    )
    return setup_lib.Setup(
      found.layout,
      found.reward,
      found.terminate,
      found.keep_other_rewards,
      found.tolerance_range,
    )

  def suggest(
    self, head: head_lib.Head[Any]
  ) -> tuple[setup_lib.Setup | None, dict[str, Any]]:
    """Returns the set-up or None, and the `setup` of a report. Never raises."""
    try:
      with warnings.catch_warnings():
        warnings.simplefilter('ignore', RuntimeWarning)  # NaN is reported.
        setup = self.find(head)
    except Exception as error:  # Damaged data must still get its report.
      problem = str(error)
      if not isinstance(error, errors.InputError):
        problem = f'The search failed with {type(error).__name__}: {problem}'
      return None, {
        'flags': None,
        'tolerance_range': None,
        'notes': [],
        'problem': problem,
      }
    setup = setup._replace(keep_other_rewards=self._values.keep_other_rewards)
    return setup, {
      'flags': self._flags(setup),
      'tolerance_range': setup.tolerance_range and list(setup.tolerance_range),
      'notes': self._notes(setup),
      'problem': None,
    }

  def describe(self, setup: setup_lib.Setup) -> list[str]:
    """Returns the lines in which relabel-goals says what set-up it uses."""
    flags = self._flags(setup)
    if self._values.env is not None:
      flags.insert(0, f'--env={self._values.env}')
    lines = [f'Set-up: {shlex.join(flags)}', *self._notes(setup)]
    return [errors.plain(line) for line in lines]

  def _flags(self, setup: setup_lib.Setup) -> list[str]:
    values = self._values
    named = [f'--{x}={getattr(values, x)}' for x in values.given(*_NAMED)]
    if self._dims and not _has_flags(setup.reward):
      named.append(f'--goal_dims={",".join(map(str, self._dims))}')
    return named + setup_flags.of(setup)

  def _notes(self, setup: setup_lib.Setup) -> list[str]:
    """Words what the flags of a set-up don't show."""
    notes = []
    if setup.tolerance_range is not None:
      low, high = setup.tolerance_range
      notes.append(f'The tolerance lies between {low:.4g} and {high:.4g}.')
    if self.reward is None and not _has_flags(setup.reward):
      notes.append(f'The reward has no flag. It is {setup.reward!r}.')
    if setup_flags.has_offsets(setup.layout):
      notes.append(
        'Some entries are an offset to the goal, and follow the new goal with '
        f'no flag: {setup.layout!r}.'
      )
    if setup.terminate is None:
      notes.append(
        'The first episodes do not show whether a success ends an episode. '
        'Copies end at their first success, unless you pass --noterminate.'
      )
    return notes

  def _samples(self, head: head_lib.Head[Any]) -> Iterator[Episodes]:
    seen = -1
    for size in SIZES:
      episodes = self.sample(head, size)
      if len(episodes) > seen:
        seen = len(episodes)
        yield episodes

  def _find(
    self, episodes: Episodes, split: bool, late: bool
  ) -> setup_lib.Setup:
    usual = goal_flags.optional_layout(self._values, episodes)
    if not self.add_goal and not self._values.given(*goal_flags.LAYOUT):
      try:
        setup = self._fit(episodes, None)
      except errors.InputError:
        if usual is None:  # Else the keys' names say where the goals are.
          raise
      else:
        if not split:
          return setup
        usual = setup.layout
    assert usual is not None
    layout = usual if self.add_goal else _with_offsets(episodes, usual)
    if split:
      cut = goal_changes.SplitOnGoalChange(layout, late=late)
      episodes = runner.apply(cut, episodes)
    setup = self._fit(episodes, layout)
    if add_goal.INVENTED in episodes.facts:
      # The environment knew nothing of this goal, so it had no cause to stop.
      return setup._replace(terminate=True)
    return setup

  def _fit(
    self, episodes: Episodes, layout: layouts.Layout | None
  ) -> setup_lib.Setup:
    return stored.find(
      episodes,
      layout=layout,
      reward=self.reward,
      dims=self._dims,
      pays=self._pays,
    )


def _with_offsets(episodes: Episodes, layout: layouts.Layout) -> layouts.Layout:
  """Adds offsets. Entries that can't follow the goal are left to the audit."""
  try:
    return stored.with_offsets(episodes, layout)
  except errors.InputError:
    return layout


def _has_flags(reward: rewards.Reward) -> bool:
  """Says whether `--tolerance` and the flags beside it describe a reward."""
  return hasattr(reward, 'tolerance') and hasattr(reward, 'success_reward')
