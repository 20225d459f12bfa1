"""The job of relabel-fit: fits and saves a model, as the flags say."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import goal_files
from relabel.jobs import cli, goal_flags
from relabel.transforms import runner

_DYNAMICS = ('history', 'latent_size', 'kl_weight')
# Each model, with its flags that not every model takes.
MODELS = {
  'goal_classifier': (
    *('examples', 'negatives', 'goal_conditioned', 'keys', 'entries'),
    *('threshold', 'precision', 'mixup_alpha', 'reward', 'use_action'),
    *goal_flags.LAYOUT,
  ),
  'discriminator': ('expert', 'use_time', 'reward', 'use_action'),
  'dynamics': (*_DYNAMICS, *goal_flags.LAYOUT),
}
# The endings of files that are taken for observations, never for episodes.
_TABLES = ('.npy', '.csv', '.json', '.txt')
# A model, and its `fit` with the data in place.
_Job = tuple[Any, Callable[..., dict[str, float]]]


def run(values: cli.Flags) -> None:
  """Does the job. The input is read before TensorFlow loads."""
  for name, example in (('model', 'goal_classifier'), ('model_dir', 'FOLDER')):
    if not getattr(values, name):
      raise errors.InputError(f'Pass --{name}={example}. See --help.')
  values.refuse_others(MODELS, 'model')
  if values.precision is not None:
    values.refuse(['threshold'], 'beside --precision, which chooses it')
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

  from relabel.learned import calibration, storage

  model_dir = cli.resolve(values.model_dir)
  storage.check(model_dir, values.overwrite)
  if values.precision is not None:
    calibration.outcomes(episodes)  # Refuses unusable data before the fit.
  metrics = fit(
    held_out=values.held_out, progress=_tenths(), **_given(steps=values.steps)
  )
  reached = None
  try:
    if values.precision is not None:
      reached = model.calibrate(episodes, precision=values.precision)
  except errors.InputError as error:
    model.save(model_dir, overwrite=values.overwrite)
    raise errors.InputError(
      f'{error} The model was saved in {values.model_dir} with the default '
      f'threshold; to replace it, add --overwrite --seed={seed}.'
    ) from error
  model.save(model_dir, overwrite=values.overwrite)
  print(f'Wrote {values.model_dir}, with --seed={seed}')
  print(f'Held out: {_figures(metrics) or "too little for any metrics"}')
  if reached:
    print(f'Calibrated on the input: {_figures(reached._asdict())}')
  if values.model == 'dynamics':
    for task, (mean, _) in model.latents.items():
      print(f'Task {task}: latent {" ".join(f"{x:.3f}" for x in mean)}')
  elif metrics and _goal_conditioned(values):
    print(
      'The positives are exact (goal, goal) pairs, so the held-out figures do '
      'not show that it accepts states near a goal. Relabel data with few '
      'goals first.'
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
    mixup_alpha=values.mixup_alpha,
    **_given(threshold=values.threshold),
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
      return goal_files.read(path, like)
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
