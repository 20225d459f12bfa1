"""Measures, films and compares the policies that relabel-train left.

relabel-eval --run=runs/push --episodes=200 --video=push.gif
relabel-eval --run=runs/push --output=episodes.npz
relabel-eval --run=runs/push,runs/plain --plot=curves.png
"""

import logging
import statistics
import sys
import warnings
from collections.abc import Sequence

from absl import flags

from relabel.episodes import errors
from relabel.formats import atomic, files
from relabel.jobs import cli
from relabel.training import curves, films


def _define(values: cli.Flags) -> None:
  add, text, number = values.add, flags.DEFINE_string, flags.DEFINE_integer
  add(
    flags.DEFINE_multi_string,
    'run',
    None,
    'The folders of runs or of seeds, separated by commas. Required.',
  )
  add(number, 'episodes', 100, 'The episodes to run with each policy.')
  add(number, 'seed', 0, 'Fixes the episodes.')
  add(
    flags.DEFINE_multi_string,
    'task',
    None,
    "The run's --task again. It is needed if that names a file or a module, "
    'or had --env_kwargs, because a folder must not choose what code runs. '
    'Repeat it for runs of different tasks.',
  )
  add(text, 'video', None, 'A .gif or .mp4 file to film episodes into.')
  add(number, 'video_episodes', 4, 'The episodes to film, up to 500 pictures.')
  add(text, 'output', None, 'A file or folder to save the episodes in.')
  add(
    flags.DEFINE_enum,
    'format',
    None,
    list(files.WRITABLE),
    "The output's format, where the ending of its name doesn't tell.",
  )
  add(
    text,
    'plot',
    None,
    'A .png file for the learning curves. With several runs it is curves.png, '
    'unless that exists.',
  )
  add(flags.DEFINE_bool, 'overwrite', False, 'Replace files that exist.')


def _check(values: cli.Flags) -> None:
  """Finds mistakes before TensorFlow's slow import and the episodes."""
  errors.whole_number('episodes', values.episodes)
  errors.whole_number('video_episodes', values.video_episodes)
  errors.whole_number('seed', values.seed, 0)
  if values.output:
    files.writer_for(cli.output(values), values.overwrite, values.format)
  else:
    values.refuse(['format'], 'without --output')
  if values.video:
    films.prepare(values.video)
    atomic.check(cli.resolve(values.video), values.overwrite)
  else:
    values.refuse(['video_episodes'], 'without --video')
  if values.plot:
    if not values.plot.lower().endswith('.png'):
      raise errors.InputError('--plot writes a PNG. End its name in .png.')
    atomic.check(cli.resolve(values.plot), values.overwrite)


def _work(values: cli.Flags) -> None:
  paths = [path for value in values.run or () for path in cli.paths_in(value)]
  if not paths:
    raise errors.InputError('Pass --run=FOLDER. See --help.')
  _check(values)

  # Notices about TF-Agents' own code, on which a user can't act.
  warnings.filterwarnings('ignore', module='.*tf_agents')
  logging.getLogger('tensorflow').addFilter(
    lambda record: 'deprecated' not in record.getMessage()
  )
  from relabel.training import policies, runs

  found = {path: runs.find(path) for path in paths}
  is_single = sum(map(len, found.values())) == 1
  if not is_single:
    values.refuse(['video', 'output'], 'with several runs')
  count, here = values.episodes, cli.resolve('')
  given = values.task or ()
  opened = {
    member: runs.Run(member, given, here or '.')
    for members in found.values()
    for member in members
  }
  for task in given:
    if not any(task in run.matches for run in opened.values()):
      raise errors.InputError(
        f'No run was trained on {task}. Remove that --task.'
      )
  rows = [('run', 'task', 'steps', 'success', '95% interval', 'return')]
  groups: dict[str, list[curves.Curve]] = {}
  names = set()
  for path, members in found.items():
    label, shares = path.removeprefix(here), []
    for member in members:
      run = opened[member]
      score = run.score(count, values.seed, keep=bool(values.output))
      low, high = policies.interval(score.success, count)
      cells = (
        f'{run.steps:,}',
        f'{score.success:.1%}',
        f'{low:.1%} to {high:.1%}',
        f'{score.episode_return:.2f}',
      )
      rows.append((member.removeprefix(here), run.name, *cells))
      groups.setdefault(label, []).append(run.curve)
      names.add(run.name)
      shares.append(score.success)
    if len(shares) > 1:
      mean = f'{statistics.mean(shares):.1%}'
      rows.append((label, f'mean of {len(shares)} seeds', '', mean, '', ''))

  if is_single:
    print(
      f'Success: {cells[1]} of {count:,} episodes (95% interval: {cells[2]})\n'
      f'Mean return: {cells[3]}\n'
      f'Policy: {run.name}, after {cells[0]} steps',
      flush=True,
    )
  else:
    print(f'{_table(rows)}\nEach policy ran {count:,} episodes.', flush=True)
  if score.episodes is not None:
    files.save(
      score.episodes,
      cli.output(values),
      format=values.format,
      overwrite=values.overwrite,
    )
    print(f'Wrote {values.output}')
  if plot := values.plot or (not is_single and _usual_plot(values.overwrite)):
    curves.plot(groups, '; '.join(sorted(names)), cli.resolve(plot), mean=True)
    print(f'Wrote {plot}')
  if values.video:
    film = cli.resolve(values.video)
    run.film(film, values.video_episodes, values.seed, values.overwrite)
    print(f'Wrote {values.video}')


def _usual_plot(overwrite: bool) -> str:
  """Returns the name of the plot that nobody asked for, if it can be drawn."""
  try:
    atomic.check(cli.resolve('curves.png'), overwrite)
  except errors.InputError as error:
    errors.warn(f'No plot is drawn without --plot: {error}')
    return ''
  if not curves.can_plot():
    errors.warn('No plot is drawn without: pip install ".[plot]"')
    return ''
  return 'curves.png'


def _table(rows: Sequence[Sequence[str]]) -> str:
  """Aligns two columns of names to the left, and the others to the right."""
  widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
  return '\n'.join(
    '  '.join(
      cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at])
      for at, cell in enumerate(row)
    ).rstrip()
    for row in rows
  )


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-eval', __doc__ or '', _define, _work, argv)


if __name__ == '__main__':
  sys.exit(run())
