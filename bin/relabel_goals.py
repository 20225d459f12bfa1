"""Writes copies of episodes under other goals, with their rewards recomputed.

relabel-goals --input=demos.pkl --output=out.npz --goal_size=6 --tolerance=0.2
"""

import functools
import sys
from collections.abc import Sequence

from absl import flags

from relabel.episodes import assembly, errors
from relabel.episodes.episodes import Episodes
from relabel.formats import goal_files
from relabel.goals import strategies
from relabel.jobs import cli, goal_flags, unscored
from relabel.transforms import (
  goal_changes,
  hindsight,
  rescore,
  runner,
  time_limits,
)
from relabel.transforms import run as run_lib

_STRATEGIES = {
  'final': strategies.Final,
  'preset': strategies.Preset,
  'every_state': strategies.EveryState,
  'visited': strategies.Visited,
  'future': strategies.Future,
  'same_episode': strategies.SameEpisode,
  'any_episode': strategies.AnyEpisode,
}
# The options of `Hindsight` that are on or off, with their defaults.
_SWITCHES = {
  'terminate': (True, 'End a copy at its first success.'),
  'only_failed': (False, 'Relabel only episodes that missed their own goal.'),
  'keep_original': (True, 'Write each episode before its copies.'),
  'skip_trivial': (False, 'Drop copies that begin at their goal.'),
  'keep_other_rewards': (
    False,
    'Keep what the stored reward holds beyond the reward for the goal.',
  ),
}


def _define(values: cli.Flags) -> None:
  integer = functools.partial(values.add, flags.DEFINE_integer)
  text = functools.partial(values.add, flags.DEFINE_string)
  cli.define_file_flags(values)
  goal_flags.define(values)
  goal_flags.define_added_goal(values)
  values.add(
    flags.DEFINE_enum,
    'strategy',
    'final',
    list(_STRATEGIES),
    'Where the new goals come from.',
  )
  integer(
    'num_goals',
    None,
    'Goals for each episode, or with future for each step. Default: 5 with '
    'preset, else 4.',
    lower_bound=1,
  )
  text('goals', None, 'For preset: an .npy, JSON, CSV or text file of goals.')
  for name, (default, about) in _SWITCHES.items():
    values.add(flags.DEFINE_bool, name, default, about)
  text(
    'unsafe_key',
    None,
    'The key, or the column of a flat observation, that is 1 in unsafe states. '
    'They never become goals.',
  )
  integer(
    'time_limit',
    None,
    'Read a termination after exactly this many steps as a truncation, unless '
    'it is a success.',
    lower_bound=1,
  )
  values.add(
    flags.DEFINE_bool,
    'split_on_goal_change',
    False,
    'Cut episodes wherever their desired goal changes.',
  )
  values.add(
    flags.DEFINE_bool,
    'late_goal',
    False,
    'With --split_on_goal_change: a new goal shows one frame after it took '
    'effect, as in PointMaze.',
  )
  integer('seed', None, 'Fixes the output, byte for byte.', lower_bound=0)
  text(
    'runner',
    None,
    'Run on Apache Beam, as with DirectRunner, and write the output in shards. '
    'Flags that are not listed here then go to Beam as pipeline options.',
  )


def _work(values: cli.Flags) -> None:
  with_strategy = f'with --strategy={values.strategy}'
  if values.strategy != 'preset':
    values.refuse(['goals'], f'{with_strategy}, only with --strategy=preset')
  elif not values.goals:
    raise errors.InputError('--strategy=preset needs goals. Pass --goals=FILE.')
  is_random = values.strategy not in ('final', 'every_state')
  if not is_random:
    values.refuse(['num_goals'], with_strategy)
  if not values.split_on_goal_change:
    values.refuse(['late_goal'], 'without --split_on_goal_change')
  reward = goal_flags.reward(values)
  add_goal = goal_flags.added_goal(values)

  def make_transform(first: Episodes) -> run_lib.Transform:
    stages: list[run_lib.Transform] = []
    if add_goal:
      stages.append(add_goal)
      first = runner.apply(add_goal, first[:1])
    layout = goal_flags.layout(values, first)
    score = rescore.Rescore(reward, layout=layout)
    scores: list[run_lib.Transform] = []
    if assembly.UNSCORED in first.facts:
      scores = [unscored.scorer(score)]
    elif add_goal:  # Stored rewards can't be for a goal that was not there.
      scores = [score]
    options = {'num_goals': values.num_goals} if values.num_goals else {}
    if values.goals:
      like = layout.desired(first.observation)
      options['goals'] = goal_files.read(cli.resolve(values.goals), like)
    key = values.unsafe_key
    transform = hindsight.Hindsight(
      layout,
      reward,
      _STRATEGIES[values.strategy](**options),
      unsafe_key=None if key is None else goal_flags.label_key(key),
      **{name: getattr(values, name) for name in _SWITCHES},
    )
    limits = []
    if values.time_limit is not None:
      # Where a success ends nothing, it doesn't explain a termination.
      judge = reward if values.terminate else None
      limits = [time_limits.TimeLimits(values.time_limit, judge, layout=layout)]
    if values.split_on_goal_change:
      # A time limit is judged on whole episodes, and rewards on the pieces.
      split = goal_changes.SplitOnGoalChange(layout, late=values.late_goal)
      stages += [*limits, split, *scores]
    else:
      stages += [*scores, *limits]
    if not stages:
      return transform
    return runner.Chain(*stages, transform)

  # Even with no draws, the ids of copies depend on the seed.
  seed = values.seed if is_random else values.seed or 0
  if values.runner is None:
    drawn = cli.run_file_job(values, make_transform, seed)
  else:
    from relabel.beam import job  # Beam is optional, and slow to import.

    drawn = job.run(values, make_transform, seed)
  if seed is None:
    print(f'To repeat this output, pass --seed={drawn}')


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-goals', __doc__ or '', _define, _work, argv)


if __name__ == '__main__':
  sys.exit(run())
