"""The job of relabel-plan: predicts, plans or imagines, as the flags say."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import atomic, files, results
from relabel.goals import layouts, rewards
from relabel.inspection import picture, predictions
from relabel.jobs import cli, goal_flags
from relabel.transforms import runner

_SEARCH = ('population', 'elites', 'iterations')
_PLANNER = (*_SEARCH, 'action_min', 'action_max')
_SCORING = tuple(name for name in goal_flags.REWARD if name != 'goal_dims')
_GOALS = ('planner', 'goal_dims', *_PLANNER, *goal_flags.LAYOUT)
# Each mode, with its flags that not every mode takes.
MODES = {
  'predict': ('plot',),
  'plan': ('goals', *_GOALS),
  'imagine': ('terminate', 'noise', *_SCORING, *_GOALS),
}
_COUNTS = {'predict': 100_000, 'plan': 1000, 'imagine': 1000}


def run(values: cli.Flags) -> None:
  """Does the job. Flags and paths are checked before TensorFlow loads."""
  for name, example in (('mode', 'predict'), ('model_dir', 'FOLDER')):
    if not getattr(values, name):
      raise errors.InputError(f'Pass --{name}={example}. See --help.')
  mode, output = values.mode, cli.output(values)
  values.refuse_others(MODES, 'mode')
  if values.planner == 'random_shooting':
    values.refuse(_SEARCH[1:], 'with --planner=random_shooting')
  if mode == 'imagine':
    files.writer_for(output, values.overwrite)
  else:
    results.check(output, values.overwrite)
  plot = _plot_path(values, output) if mode == 'predict' else None
  episodes = cli.load(values, cli.inputs(values))
  seed = runner.resolve_seed(values.seed)
  count = values.count or _COUNTS[mode]

  from relabel import learned, planning  # Loads TensorFlow.

  model = learned.load(cli.resolve(values.model_dir))
  if not isinstance(model, planning.Dynamics):
    raise errors.InputError(
      f'{values.model_dir} holds a {model.kind} model, which predicts nothing. '
      'Fit one with relabel-fit --model=dynamics.'
    )
  episodes = _with_tasks(values, model, episodes)
  try:
    if mode == 'imagine':
      summary = _imagine(values, model, episodes, count, seed)
    elif mode == 'plan':
      summary = _plan(values, model, episodes, count, seed)
    else:
      summary = _predict(values, model, episodes, count, seed, plot)
  except OSError as error:
    raise errors.InputError(
      f'{output} was not written: {error.strerror or error}. Write it '
      'elsewhere.'
    ) from error
  print(f'Wrote {values.output}, with --seed={seed}\n{summary}')


def _with_tasks(values: cli.Flags, model: Any, episodes: Episodes) -> Episodes:
  """Applies --task, and says how the model's latents will be found."""
  from relabel import planning

  known = list(model.latents)
  if not known:
    values.refuse(['task'], 'with a model that has no latent')
    return episodes
  if values.task not in (None, -1, *known):
    raise errors.InputError(
      f'The model knows the tasks {known}. Pass one of them, or --task=-1.'
    )
  if values.task is not None:
    facts, extras = (
      {name: column for name, column in columns.items() if name != 'latent'}
      for columns in (episodes.facts, episodes.extras)
    )
    facts['task'] = np.full(len(episodes), values.task)
    episodes = episodes.replace(facts=facts, extras=extras)
  is_known = np.isin(planning.Windows(episodes).task, known)
  print(
    f'{is_known.sum():,} steps take the latent of a known task; for '
    f'{(~is_known).sum():,} it is inferred'
  )
  return episodes


def _plot_path(values: cli.Flags, output: str) -> str | None:
  path = cli.resolve(values.plot) if values.plot else f'{output}.png'
  atomic.check(path, values.overwrite)
  try:
    picture.check(path)
  except errors.InputError as error:
    if values.plot:
      raise
    errors.warn(f'There will be no plot. {error}')
    return None
  return path


def _predict(
  values: cli.Flags,
  model: Any,
  episodes: Episodes,
  count: int,
  seed: int,
  plot: str | None,
) -> str:
  from relabel import planning
  from relabel.planning import reports

  windows = planning.Windows(episodes, values.horizon)
  arrays = reports.predictions(model, _some(windows, count, seed))
  results.write(cli.output(values), arrays, values.overwrite)
  lines = [
    f'Mean Euclidean error of {len(arrays["start"]):,} windows:',
    'steps ahead       model   no change',
  ]
  for step, pair in enumerate(
    zip(arrays['error'], arrays['no_change_error'], strict=True), 1
  ):
    lines.append('{:11d} {:11.4g} {:11.4g}'.format(step, *pair))
  if plot:
    picture.save(predictions.draw(arrays), plot)
    lines.append(f'Drew {values.plot or values.output + ".png"}')
  return '\n'.join(lines)


def _plan(
  values: cli.Flags, model: Any, episodes: Episodes, count: int, seed: int
) -> str:
  from relabel import planning
  from relabel.planning import reports

  layout = goal_flags.optional_layout(values, episodes, model.layout)
  windows = planning.Windows(episodes, values.horizon)
  starts = _some(windows, count, seed)
  if values.goals == 'own':
    goals = reports.own_goals(starts, layout)
  else:
    others = windows.sample(len(starts), seed=seed ^ 1)
    goals = reports.achieved_goals(others, layout)
  policy = _policy(values, model, windows, layout, seed)
  arrays = reports.plans(policy, starts, goals)
  results.write(cli.output(values), arrays, values.overwrite)
  aim = f'{values.goals} goals'
  if layout is None:
    aim = 'the stored path' if values.goals == 'own' else 'random observations'
  return (
    f'{len(starts):,} plans for {aim}, with a mean cost of '
    f'{arrays["costs"].mean():.4g}'
  )


def _imagine(
  values: cli.Flags, model: Any, episodes: Episodes, count: int, seed: int
) -> str:
  from relabel import planning

  layout = goal_flags.optional_layout(values, episodes, model.layout)
  reward = policy = None
  if values.given(*_SCORING) or values.terminate:
    reward = goal_flags.reward(values)
  if layout is None and (values.planner or (reward and not values.reward_fn)):
    layout = goal_flags.layout(values, episodes)  # Says which flags it needs.
  if values.planner:
    policy = _policy(values, model, planning.Windows(episodes), layout, seed)
  else:
    values.refuse(_PLANNER, 'without --planner')
    if reward is None:
      values.refuse(_GOALS, 'without --planner or --tolerance')
  imagined = planning.imagine(
    model,
    episodes,
    count,
    horizon=values.horizon,
    policy=policy,
    reward=reward,
    layout=layout,
    terminate=values.terminate,
    noise=values.noise,
    seed=seed,
  )
  files.save(imagined, cli.output(values), overwrite=values.overwrite)
  scored = '' if reward else ', with no rewards: relabel-goals gives them some'
  return f'{count:,} episodes, {imagined.num_frames:,} frames{scored}'


def _some(windows: Any, count: int, seed: int) -> Any:
  """Returns at most `count` distinct windows, in their order."""
  rows = np.random.default_rng(seed).permutation(len(windows))[:count]
  return windows[np.sort(rows)]


def _policy(
  values: cli.Flags,
  model: Any,
  windows: Any,
  layout: layouts.Layout | None,
  seed: int,
) -> Any:
  from relabel import planning
  from relabel.planning import reports

  make: Any = planning.CrossEntropyMethod
  names: Sequence[str] = _SEARCH
  if values.planner == 'random_shooting':
    make, names = planning.RandomShooting, _SEARCH[:1]
  bounds = (values.numbers(f'action_{end}', float) for end in ('min', 'max'))
  return make(
    model,
    *reports.specs(windows, *bounds),
    reward=rewards.DistanceReward(values.numbers('goal_dims', int)),
    layout=layout,
    horizon=values.horizon,
    seed=seed,
    **{name: getattr(values, name) for name in names},
  )
