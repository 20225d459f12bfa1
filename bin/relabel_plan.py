"""Predicts, plans or imagines with a model from relabel-fit --model=dynamics.

relabel-plan --mode=predict --input=runs.npz --model_dir=model --output=p.npz
relabel-plan --mode=plan --input=runs.npz --model_dir=model --output=plans.mat
relabel-plan --mode=imagine --input=runs.npz --model_dir=model \\
  --output=imagined.npz
"""

import functools
import sys
from collections.abc import Sequence

from absl import flags

from relabel.jobs import cli, goal_flags, plan_job


def _define(values: cli.Flags) -> None:
  text = functools.partial(values.add, flags.DEFINE_string)
  switch = functools.partial(values.add, flags.DEFINE_bool)
  integer = functools.partial(values.add, flags.DEFINE_integer, lower_bound=1)
  listing = functools.partial(values.add, flags.DEFINE_list)
  choice = functools.partial(values.add, flags.DEFINE_enum)
  choice('mode', None, list(plan_job.MODES), 'What to do. Required.')
  cli.define_input_flags(values)
  text('model_dir', None, 'The folder that the model was saved in. Required.')
  text(
    'output',
    None,
    'The .npz or .mat file to write; for imagine, also a .tfrecord. Required.',
  )
  switch('overwrite', False, 'Replace an existing output.')
  integer('horizon', 5, 'The steps ahead.')
  integer(
    'count',
    None,
    'How many stored states to start from. Default: 1000; or for predict all, '
    'up to 100000.',
  )
  integer(
    'task',
    None,
    "The task of all the input, or -1 to infer it. Default: the input's own.",
    lower_bound=-1,
  )
  integer('seed', None, 'Fixes the draws. Default: a new one.', lower_bound=0)
  text(
    'plot', None, "For predict: the .png. Default: the output's name + .png."
  )
  choice(
    'goals',
    'own',
    ['own', 'random'],
    'For plan: the stored goals, or the stored path if observations hold no '
    'goal; or goals that were achieved anywhere in the input.',
  )
  choice(
    'planner',
    None,
    ['cem', 'random_shooting'],
    'Default: cem for plan; for imagine none, but random stored actions.',
  )
  integer('population', 50, 'The sequences that a planner tries at a time.')
  integer('elites', 10, 'For cem: how many of them it refits to.')
  integer('iterations', 3, 'For cem: how often.')
  for name, which in (('action_min', 'least'), ('action_max', 'greatest')):
    listing(
      name,
      None,
      f"A planner's {which} action: one number, or one for each entry. "
      f'Default: the {which} in the input.',
    )
  goal_flags.define(values)
  switch('terminate', False, 'For imagine: a success ends an episode.')
  switch('noise', False, "For imagine: draw from the model's variance.")


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-plan', __doc__ or '', _define, plan_job.run, argv)


if __name__ == '__main__':
  sys.exit(run())
