"""Fits a reward for relabel-rescore, or dynamics for relabel-plan.

relabel-fit --model=goal_classifier --input=runs.npz --examples=successes.npy \\
  --model_dir=model
relabel-fit --model=discriminator --input=runs.npz --expert=demos.npz \\
  --model_dir=model
relabel-fit --model=dynamics --input=flights.mat --model_dir=model
"""

import functools
import sys
from collections.abc import Sequence

from absl import flags

from relabel.jobs import cli, fit_job, goal_flags


def _define(values: cli.Flags) -> None:
  text = functools.partial(values.add, flags.DEFINE_string)
  switch = functools.partial(values.add, flags.DEFINE_bool)
  integer = functools.partial(values.add, flags.DEFINE_integer)
  number = functools.partial(values.add, flags.DEFINE_float)
  listing = functools.partial(values.add, flags.DEFINE_list)
  choice = functools.partial(values.add, flags.DEFINE_enum)
  choice('model', None, list(fit_job.MODELS), 'What to fit. Required.')
  cli.define_input_flags(values)
  text('model_dir', None, 'The folder to save the model in. Required.')
  switch('overwrite', False, 'Replace a model that is saved there.')
  integer('seed', None, 'Fixes the fit. Default: a new one.', lower_bound=0)
  integer(
    'steps',
    None,
    'How many updates. Default: 2000; 1000 for a discriminator, 5000 for '
    'dynamics.',
    lower_bound=1,
  )
  integer(
    'batch_size',
    None,
    'Rows in an update. Default: 128 of each class, or 256 for dynamics.',
    lower_bound=1,
  )
  number(
    'learning_rate',
    None,
    "Adam's. Default: 0.0001; 0.001 for a discriminator, 0.0005 for dynamics.",
  )
  number(
    'held_out',
    0.1,
    'The share of the episodes and examples that is kept for the metrics.',
    lower_bound=0,
    upper_bound=0.9,
  )
  choice(
    'reward',
    None,
    ['logit', 'probability', 'softplus'],
    'What the model gives as a reward. Default: logit, or softplus for a '
    'discriminator.',
  )
  switch('use_action', False, 'The model sees the action, too.')
  text(
    'examples',
    None,
    'For a classifier: observations of success, one a row, as .npy, JSON or '
    'CSV; or a file of episodes that all end in success, which dictionaries '
    'and --use_action need.',
  )
  text(
    'negatives',
    None,
    "For a classifier: failures in the same form, in place of the input's "
    'steps.',
  )
  listing('keys', None, 'For a classifier: the fields that it sees.')
  listing(
    'entries',
    None,
    'For a classifier: the entries of the last axis that it sees, as in 0,1.',
  )
  number(
    'threshold',
    None,
    'For a classifier: the least probability that is a success. Default: 0.5, '
    'at which a success ends no relabeled copy.',
  )
  number(
    'precision',
    None,
    'For a classifier: chooses the lowest threshold at which this share of the '
    'accepted steps are true successes, as in 0.9. The input must have success '
    'flags, or rewards of two values.',
    lower_bound=0,
    upper_bound=1,
  )
  number('mixup_alpha', 1.0, "For a classifier: mixup's alpha; 0 for none.")
  switch(
    'goal_conditioned',
    False,
    'The classifier compares achieved and desired goals, and needs no '
    'examples. Any of the next six flags implies this. With dynamics, they '
    'hide the desired goal from the model.',
  )
  goal_flags.define_layout(values)
  text(
    'expert',
    None,
    'For a discriminator: the files, folders or globs of demonstrations, '
    'separated by commas.',
  )
  switch('use_time', False, 'The discriminator sees the time index, too.')
  integer('history', 10, 'For dynamics: the past steps seen.', lower_bound=0)
  integer(
    'latent_size', 1, "For dynamics: a task's; 0 for none.", lower_bound=0
  )
  number('kl_weight', 0.1, "For dynamics: the weight of the latents' prior.")


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-fit', __doc__ or '', _define, fit_job.run, argv)


if __name__ == '__main__':
  sys.exit(run())
