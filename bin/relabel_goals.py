"""Writes copies of episodes under other goals, with their rewards recomputed.

relabel-goals --input=demos.npz --output=out.npz

The layout, the reward and whether a success ends an episode are worked out from
the input, or from --env, unless flags give them. The choice is printed.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

from relabel.episodes import errors
from relabel.formats import goal_files
from relabel.goals import strategies
from relabel.jobs import cli, fitted, goal_flags, inference
from relabel.jobs import head as head_lib
from relabel.setups import setup as setup_lib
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
  text(
    'env',
    None,
    'The Gymnasium environment that made the data, as ID or module:ID. It '
    'gives the part of the set-up that no flag does.',
  )
  values.add(
    flags.DEFINE_bool,
    'terminate',
    None,
    'End a copy at its first success. Default: as the task does.',
  )
  values.add(
    flags.DEFINE_enum,
    'audit',
    'error',
    ['error', 'warn', 'off'],
    'What to do if the set-up certainly does not fit the data.',
  )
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


def _transform(
  values: cli.Flags,
  infer: inference.Inference,
  setup: setup_lib.Setup,
  head: head_lib.Head[Any],
) -> run_lib.Transform:
  """Returns `Hindsight`, after the stages that prepare episodes for it."""
  layout, reward, key = setup.layout, setup.reward, values.unsafe_key
  options = {'num_goals': values.num_goals} if values.num_goals else {}
  if values.goals:
    like = layout.desired(infer.sample(head, 1).observation)
    options['goals'] = goal_files.read(cli.resolve(values.goals), like)
  switches = {name: getattr(values, name) for name in _SWITCHES}
  if not values.given('keep_other_rewards'):
    switches['keep_other_rewards'] = setup.keep_other_rewards
  transform = hindsight.Hindsight(
    layout,
    reward,
    _STRATEGIES[values.strategy](**options),
    terminate=setup.terminate,
    audit=values.audit,
    unsafe_key=None if key is None else goal_flags.label_key(key),
    **switches,
  )
  stages: list[run_lib.Transform] = []
  scores: list[run_lib.Transform] = []
  limits: list[run_lib.Transform] = []
  if infer.add_goal:  # Stored rewards can't be for a goal that was not there.
    stages, scores = [infer.add_goal], [rescore.Rescore(reward, layout=layout)]
  if values.time_limit is not None:
    # Where a success ends nothing, it doesn't explain a termination.
    judge = reward if transform.terminate else None
    limits = [time_limits.TimeLimits(values.time_limit, judge, layout=layout)]
  if values.split_on_goal_change:
    # A time limit is judged on whole episodes, and rewards on the pieces.
    split = goal_changes.SplitOnGoalChange(layout, late=values.late_goal)
    stages += [*limits, split, *scores]
  else:
    stages += [*scores, *limits]
  last: run_lib.Transform = transform
  if setup.tolerance_range and values.audit != 'off':
    last = fitted.Checked(transform)
  return runner.Chain(*stages, last) if stages else last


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
  infer = inference.Inference(values)
  infer.require_reward_of_added_goal()
  if values.env is not None:
    values.refuse(['achieved_from'], 'beside --env')
    if infer.reward is None:
      values.refuse(goal_flags.REWARD, 'beside --env, without --tolerance')

  def make_transform(head: head_lib.Head[Any]) -> run_lib.Transform:
    if values.env is not None:
      setup = infer.from_env(head)
    else:
      setup = infer.find(
        head,
        terminate=values.terminate,
        split=values.split_on_goal_change,
        late=values.late_goal,
      )
    if values.runner is not None and setup.terminate is None:
      setup = setup._replace(terminate=True)  # Every shard must end alike.
    transform = _transform(values, infer, setup, head)
    for line in infer.describe(setup):
      print(line, flush=True)
    return transform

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
