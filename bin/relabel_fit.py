"""Fits a reward for relabel-rescore, or dynamics for relabel-plan.

relabel-fit --model=goal_classifier --input=runs.npz --examples=successes.npy \\
  --model_dir=model
relabel-fit --model=discriminator --input=runs.npz --expert=demos.npz \\
  --model_dir=model
relabel-fit --model=dynamics --input=flights.mat --model_dir=model
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from absl import flags

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import goal_files
from relabel.jobs import cli, goal_flags
from relabel.transforms import runner

_DYNAMICS = ('history', 'latent_size', 'kl_weight')
# The flags that not every model takes.
_OWN_FLAGS = {
  'goal_classifier': (
    *('examples', 'negatives', 'goal_conditioned', 'keys', 'entries'),
    *('threshold', 'mixup_alpha', 'reward', 'use_action', *goal_flags.LAYOUT),
  ),
  'discriminator': ('expert', 'use_time', 'reward', 'use_action'),
  'dynamics': (*_DYNAMICS, *goal_flags.LAYOUT),
}
# The endings of files that are taken for observations, never for episodes.
_TABLES = ('.npy', '.csv', '.json', '.txt')
# A model, and its `fit` with the data in place.
_Job = tuple[Any, Callable[..., dict[str, float]]]


def _define(values: cli.Flags) -> None:
  text = functools.partial(values.add, flags.DEFINE_string)
  switch = functools.partial(values.add, flags.DEFINE_bool)
  integer = functools.partial(values.add, flags.DEFINE_integer)
  number = functools.partial(values.add, flags.DEFINE_float)
  listing = functools.partial(values.add, flags.DEFINE_list)
  choice = functools.partial(values.add, flags.DEFINE_enum)
  choice('model', None, list(_OWN_FLAGS), 'What to fit. Required.')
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
  number('threshold', 0.5, 'For a classifier: the probability of a success.')
  number('mixup_alpha', 1.0, "For a classifier: mixup's alpha; 0 for none.")
  switch(
    'goal_conditioned',
    False,
    'The classifier compares achieved and desired goals, and needs no '
    'examples. Any of the next four flags implies this. With dynamics, they '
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


def _work(values: cli.Flags) -> None:
  for name, example in (('model', 'goal_classifier'), ('model_dir', 'FOLDER')):
    if not getattr(values, name):
      raise errors.InputError(f'Pass --{name}={example}. See --help.')
  values.refuse_others(_OWN_FLAGS, 'model')
  episodes = cli.load(values, cli.inputs(values))
  seed = runner.resolve_seed(values.seed)
  options = _given(
    seed=seed,
    use_action=values.use_action or None,
    output=values.reward,
    batch_size=values.batch_size,
    learning_rate=values.learning_rate,
  )
  make = {
    'goal_classifier': _classifier,
    'discriminator': _discriminator,
    'dynamics': _dynamics,
  }[values.model]
  model, fit = make(values, episodes, options)

  from relabel.learned import storage

  model_dir = cli.resolve(values.model_dir)
  storage.check(model_dir, values.overwrite)
  metrics = fit(
    held_out=values.held_out, progress=_tenths(), **_given(steps=values.steps)
  )
  model.save(model_dir, overwrite=values.overwrite)
  print(f'Wrote {values.model_dir}, with --seed={seed}')
  print(f'Held out: {_figures(metrics) or "too little for any metrics"}')
  if values.model == 'dynamics':
    for task, (mean, _) in model.latents.items():
      print(f'Task {task}: latent {" ".join(f"{x:.3f}" for x in mean)}')
  elif metrics and _goal_conditioned(values):
    print(
      'The positives are exact (goal, goal) pairs, so these figures do not '
      'show that it accepts states near a goal. Relabel data with few goals '
      'first.'
    )


def _goal_conditioned(values: cli.Flags) -> bool:
  return bool(values.goal_conditioned or values.given(*goal_flags.LAYOUT))


def _classifier(
  values: cli.Flags, episodes: Episodes, options: dict[str, Any]
) -> _Job:
  layout = None
  if _goal_conditioned(values):
    layout = goal_flags.layout(values, episodes)
  elif not values.examples:
    raise errors.InputError(
      'Pass --examples=FILE with observations of success, or '
      '--goal_conditioned.'
    )
  columns = values.numbers('entries', int)
  examples, negatives = [
    _pool(values, cli.resolve(path), episodes) if path else None
    for path in (values.examples, values.negatives)
  ]

  from relabel import learned  # Loads TensorFlow.

  model = learned.GoalClassifier(
    layout=layout,
    keys=values.keys,
    columns=columns,
    threshold=values.threshold,
    mixup_alpha=values.mixup_alpha,
    **options,
  )
  return model, functools.partial(
    model.fit, episodes, examples, negatives=negatives
  )


def _discriminator(
  values: cli.Flags, episodes: Episodes, options: dict[str, Any]
) -> _Job:
  paths = cli.paths_in(values.expert or '')
  if not paths:
    raise errors.InputError('Pass --expert=FILE with the demonstrations.')
  expert = cli.load(values, paths)

  from relabel import learned  # Loads TensorFlow.

  model = learned.Discriminator(use_time=values.use_time, **options)
  return model, functools.partial(model.fit, episodes, expert)


def _dynamics(
  values: cli.Flags, episodes: Episodes, options: dict[str, Any]
) -> _Job:
  layout = goal_flags.optional_layout(values, episodes)

  from relabel import planning  # Loads TensorFlow.

  own = {name: getattr(values, name) for name in _DYNAMICS}
  model = planning.Dynamics(layout=layout, **own, **options)
  return model, functools.partial(model.fit, episodes)


def _pool(values: cli.Flags, path: str, episodes: Episodes) -> Any:
  """Reads observations, or takes the last step of each episode in a file."""
  like = episodes.observation
  problem = None
  if isinstance(like, np.ndarray) and not values.use_action:
    try:
      return goal_files.read(path, like.shape[1:])
    except errors.InputError as error:
      text = str(error).replace(', or correct goal_size', '')
      problem = f'{text} Here a goal is a whole observation.'
  if path.endswith(_TABLES):
    raise errors.InputError(
      problem
      or f'{path} can hold neither actions nor the fields of an observation. '
      'Name a file of episodes, whose last steps are then used.'
    )
  try:
    ends = cli.load(values, [path])
  except errors.InputError as error:
    if problem is None:
      raise
    raise errors.InputError(f'{problem} Read as episodes: {error}') from error
  last = ends.boundaries[~ends.facts['filler']]
  observation = nest.take(ends.observation, last)
  if not values.use_action:
    return observation
  return observation, nest.take(ends.action, last - 1)


def _tenths() -> Callable[[float, Mapping[str, float]], None]:
  """Returns a function that prints a line for each tenth of a fit."""
  shown = 0

  def report(done: float, metrics: Mapping[str, float]) -> None:
    nonlocal shown
    if int(10 * done) > shown:
      shown = int(10 * done)
      print(f'{done:.0%} done, {_figures(metrics)}', file=sys.stderr)

  return report


def _figures(metrics: Mapping[str, float]) -> str:
  return ', '.join(f'{name} {value:.4f}' for name, value in metrics.items())


def _given(**options: Any) -> dict[str, Any]:
  return {name: value for name, value in options.items() if value is not None}


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-fit', __doc__ or '', _define, _work, argv)


if __name__ == '__main__':
  sys.exit(run())
