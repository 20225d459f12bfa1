"""A run in a folder: its record, policy, checkpoint, logs and picture."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tf_agents.utils import common

from relabel.episodes import errors, versions
from relabel.formats import atomic, guards, support
from relabel.training import curves, policies, tasks
from relabel.training import settings as settings_lib
from relabel.training import trainer as trainer_lib

# Of run.json, and of the checkpoint beside it.
_FORMAT_VERSION = 3
_RECORD = 'run.json'
# The settings that may differ when a run is resumed.
_CHANGEABLE = ('steps', 'eval_every', 'eval_episodes')
_SECONDS_BETWEEN_CHECKPOINTS = 30
# A task is solved when this many evaluations in a row are over this success.
_SOLVED_EVALUATIONS, _SOLVED_SUCCESS = 3, 0.95


def defaults(task: tasks.Task, folder: str) -> settings_lib.Settings:
  """Returns those of the folder's run, which outlast a change of the task's."""
  if os.path.isdir(folder):
    folder = next(iter(seed_folders(folder)), folder)
  # `train` reports a record that can't be read.
  with (
    contextlib.suppress(OSError, ValueError, KeyError, TypeError),
    open(os.path.join(folder, _RECORD)) as file,
  ):
    stored = json.load(file)['settings']
    stored.update({name: getattr(task.settings, name) for name in _CHANGEABLE})
    return settings_lib.Settings(**stored | {'hidden': tuple(stored['hidden'])})
  return task.settings


def train(
  task: tasks.Task,
  settings: settings_lib.Settings,
  folder: str,
  *,
  source: dict[str, Any] | None = None,
  until_solved: bool = False,
  resume: bool = False,
  say: Callable[[str], object] = print,
) -> curves.Curve:
  """Trains, keeping the run in `folder`, and returns its whole curve.

  Args:
    task: What to learn.
    settings: How.
    folder: A new or empty folder, unless it is resumed.
    source: What the record keeps to make the task again; `task.source` if None.
    until_solved: Stops before `settings.steps` once success has stayed over 95%
      for three evaluations.
    resume: Goes on from the folder's checkpoint, if it has one.
    say: Gets the lines of progress.
  """
  record = {
    'format_version': _FORMAT_VERSION,
    'task': task.name,
    'source': task.source if source is None else source,
    'settings': json.loads(json.dumps(dataclasses.asdict(settings))),
    'until_solved': until_solved,
    'ended': None,
  }
  curve = _earlier_curve(folder, record, resume)
  path = os.path.join(folder, 'checkpoint')
  if curve and settings.demonstrations and _has_checkpoint(path):
    # It holds them, so their file may be gone.
    settings = dataclasses.replace(settings, demonstrations='')
  trainer = trainer_lib.Trainer(task, settings)
  try:
    if not curve:  # An earlier record stands until there is a new evaluation.
      with atomic.making(folder):
        _write(folder, record, curve)
    os.makedirs(path, exist_ok=True)
    with support.tensorflow_writing(), guards.no_pattern(path) as alias:
      checkpointer = _restore(path, alias, trainer)
      _remove_leftovers(checkpointer)
      return _run(trainer, checkpointer, settings, folder, record, curve, say)
  except OSError as error:
    raise errors.InputError(
      f"{folder} can't be written: {error.strerror or error}. Make room and "
      f'pass {errors.option("resume=True")}, or choose another folder.'
    ) from error


def train_seeds(
  task: tasks.Task,
  settings: settings_lib.Settings,
  folder: str,
  seeds: Sequence[int],
  *,
  source: dict[str, Any] | None = None,
  until_solved: bool = False,
  resume: bool = False,
  say: Callable[[str], object] = print,
) -> list[curves.Curve]:
  """Trains each seed in `folder/seed_N`, and draws their mean and range.

  The other arguments are those of `train`. Returns a curve for each seed.
  """
  if not seeds or len(set(seeds)) < len(seeds):
    raise errors.InputError(
      f'{errors.option("seeds")} is {list(seeds)}. Name each seed once.'
    )
  each = [dataclasses.replace(settings, seed=seed) for seed in seeds]
  if os.path.isdir(folder) and atomic.entries(folder):
    has_seeds = bool(seed_folders(folder))
    if not (resume and has_seeds):
      raise _not_empty(folder, can_resume=has_seeds)
  group = []
  for how in each:
    say(f'Seed {how.seed}')
    curve = train(
      task,
      how,
      os.path.join(folder, f'seed_{how.seed}'),
      source=source,
      until_solved=until_solved,
      resume=resume,
      say=say,
    )
    group.append(curve)
    if curves.can_plot():
      label = f'seeds {", ".join(map(str, seeds[: len(group)]))}'
      picture = os.path.join(folder, 'curve.png')
      curves.plot({label: group}, task.name, picture, mean=True)
  return group


def seed_folders(folder: str) -> list[str]:
  """Returns the runs that `train_seeds` left in a folder, by rising seed."""
  names = [name for name in os.listdir(folder) if name.startswith('seed_')]
  names.sort(key=lambda name: (len(name), name))
  paths = [os.path.join(folder, name) for name in names]
  return [path for path in paths if has_record(path)]


def has_record(folder: str) -> bool:
  return os.path.exists(os.path.join(folder, _RECORD))


def read(folder: str) -> tuple[dict[str, Any], curves.Curve]:
  """Returns a run's record, of any version, and the curve in it."""
  path = os.path.join(folder, _RECORD)
  try:
    with open(path) as file:
      record = json.load(file)
    versions.check(path, record['format_version'], _FORMAT_VERSION)
    # A setting that is newer than the record had its default then.
    first = dataclasses.asdict(settings_lib.Settings())
    record.update(task=str(record['task']), settings=first | record['settings'])
    return record, [curves.Point(**point) for point in record['curve']]
  except errors.InputError:
    raise
  except (OSError, ValueError, KeyError, TypeError) as error:
    raise errors.InputError(
      f'{path} is no record of a run ({error!r}). Choose a new folder.'
    ) from None


def _run(
  trainer: trainer_lib.Trainer,
  checkpointer: common.Checkpointer,
  settings: settings_lib.Settings,
  folder: str,
  record: dict[str, Any],
  curve: curves.Curve,
  say: Callable[[str], object],
) -> curves.Curve:
  start = int(trainer.steps.numpy())
  # A resumed run may change this number, which is that of `curve[-1]`.
  episodes = read(folder)[0]['settings']['eval_episodes']
  is_current = bool(curve) and curve[-1].steps == start
  # The record is written first, so it may be ahead of the checkpoint.
  curve = [point for point in curve if point.steps <= start]
  title = f'{trainer.algorithm} on {record["task"]}'
  say(f'{title}, from step {start:,} of {settings.steps:,}')
  if not curves.can_plot():
    errors.warn('No picture is drawn without: pip install ".[plot]"')

  keeper = policies.Keeper(trainer.agent, folder, episodes)
  if keeper.best and not start:
    say(
      'The run starts again, since it has no checkpoint. Its earlier policy '
      f'and record are now in {_set_aside(keeper, folder)}'
    )
  if curve and curve[-1].steps == start:
    # Runs of versions 1 and 2 have no policy yet.
    if is_current or not keeper.best:
      keeper.offer(curve[-1], episodes)
    if _ending(record, curve):
      say(
        'The run has ended, so nothing is trained or evaluated. To measure its '
        f'policy, run: relabel-eval --run={folder}'
      )
      return curve

  writer = tf.summary.create_file_writer(os.path.join(folder, 'tensorboard'))
  began = saved = time.monotonic()
  points: Any = trainer.run()
  with contextlib.closing(writer), contextlib.closing(points):
    before, then = start, began
    for point in points:
      curve.append(point)
      record['ended'] = _ending(record, curve)
      _write(folder, record, curve)
      with writer.as_default():
        tf.summary.scalar('eval/success', point.success, point.steps)
        tf.summary.scalar('eval/return', point.episode_return, point.steps)
        tf.summary.scalar('train/loss', trainer.loss, point.steps)
        trainer.observer.tf_summaries(trainer.steps)
      writer.flush()
      is_due = time.monotonic() - saved >= _SECONDS_BETWEEN_CHECKPOINTS
      if is_due or len(curve) == 1 or record['ended']:
        _save(checkpointer, point.steps)
        saved = time.monotonic()
      keeper.offer(point, settings.eval_episodes)
      if curves.can_plot():
        label = f'relabel={settings.relabel}'
        curves.plot({label: [curve]}, title, os.path.join(folder, 'curve.png'))
      now = time.monotonic()
      line = (
        f'{point.steps:>9,} steps  success {point.success:4.0%}  return '
        f'{point.episode_return:7.2f}  {now - began:4.0f} s'
      )
      if record['ended']:
        say(line)
        break
      # The pace counts only once the first updates have been traced.
      if before > start and before >= settings.initial_steps:
        pace = (now - then) / (point.steps - before)
        seconds = round(pace * (settings.steps - point.steps))
        bound = 'at most ' if record['until_solved'] else ''
        line += f'  {bound}{datetime.timedelta(seconds=seconds)} left'
      say(line)
      before, then = point.steps, now
  if record['until_solved']:
    rule = f'over {_SOLVED_SUCCESS:.0%} for {_SOLVED_EVALUATIONS} evaluations'
    say(
      f'Solved: success stayed {rule}.'
      if record['ended'] == 'solved'
      else f'The budget of {settings.steps:,} steps ended before success '
      f'stayed {rule}.'
    )
  if best := keeper.best:
    say(
      f'The best policy, from step {best.steps:,}, is in '
      f'{os.path.join(folder, policies.FOLDER)}'
    )
  return curve


def _set_aside(keeper: policies.Keeper, folder: str) -> str:
  """Returns a new folder with the policy and a copy of the record."""
  paths = (os.path.join(folder, f'earlier_{n}') for n in itertools.count(1))
  path = next(path for path in paths if not os.path.lexists(path))
  os.mkdir(path)
  shutil.copy(os.path.join(folder, _RECORD), path)
  keeper.move_to(path)
  return path


def _ending(record: dict[str, Any], curve: curves.Curve) -> str | None:
  """Returns why the run ends here, 'solved' or 'steps', or else None."""
  latest = curve[-_SOLVED_EVALUATIONS:]
  high = sum(point.success > _SOLVED_SUCCESS for point in latest)
  if record['until_solved'] and high == _SOLVED_EVALUATIONS:
    return 'solved'
  return 'steps' if curve[-1].steps >= record['settings']['steps'] else None


def _save(checkpointer: common.Checkpointer, steps: int) -> None:
  with guards.signals_held():
    try:
      checkpointer.save(steps)
    finally:
      _remove_leftovers(checkpointer)


def _remove_leftovers(checkpointer: common.Checkpointer) -> None:
  """Removes what TensorFlow leaves of a failed or killed checkpoint."""
  folder = checkpointer.manager.directory
  latest = tf.train.latest_checkpoint(folder)
  for name in os.listdir(folder):
    path = os.path.join(folder, name)
    if re.fullmatch(r'ckpt-\d+_temp.*', name):
      shutil.rmtree(path, ignore_errors=True)
    elif name.startswith('checkpoint.tmp') or (
      latest
      and re.fullmatch(r'ckpt-\d+\.(index|data-.*)', name)
      and not name.startswith(f'{os.path.basename(latest)}.')
    ):
      os.remove(path)


def _write(folder: str, record: dict[str, Any], curve: curves.Curve) -> None:
  points = [point._asdict() for point in curve]
  with (
    atomic.replacing(os.path.join(folder, _RECORD), overwrite=True) as draft,
    open(draft, 'w') as file,
  ):
    json.dump({**record, 'curve': points}, file, indent=1)


def _earlier_curve(
  folder: str, record: dict[str, Any], resume: bool
) -> curves.Curve:
  """Returns the curve that the folder holds, if it is of this same run."""
  if not os.path.isdir(folder) or not atomic.entries(folder):
    return []
  if not resume or not has_record(folder):
    raise _not_empty(folder, can_resume=has_record(folder))
  stored, curve = read(folder)
  old = {'task': stored['task'], **stored['settings']}
  for name, value in {'task': record['task'], **record['settings']}.items():
    if name not in _CHANGEABLE and old[name] != value:
      raise errors.InputError(
        f'The run in {folder} has {errors.option(name)} {old[name]!r}, not '
        f'{value!r}. Resume it as it was started, or choose a new folder.'
      )
  steps = record['settings']['steps']
  if curve and steps < min(old['steps'], curve[-1].steps):
    raise errors.InputError(
      f'The run in {folder} has already taken {curve[-1].steps:,} steps. Ask '
      f'for more than that, not {steps:,}.'
    )
  return curve


def _not_empty(folder: str, can_resume: bool) -> errors.InputError:
  other = f', or pass {errors.option("resume=True")}' if can_resume else ''
  return errors.InputError(
    f'{folder} is not empty. Choose a new folder{other}.'
  )


def _has_checkpoint(path: str) -> bool:
  # `_restore` reports one that can't be read.
  with contextlib.suppress(ValueError), guards.no_pattern(path) as alias:
    return tf.train.latest_checkpoint(alias) is not None
  return False


def _restore(
  path: str, alias: str, trainer: trainer_lib.Trainer
) -> common.Checkpointer:
  try:
    checkpointer = common.Checkpointer(alias, max_to_keep=1, **trainer.state())
  except (tf.errors.OpError, ValueError, IndexError) as error:
    raise errors.InputError(
      f"The checkpoint in {path} can't be read ({error!s:.200}). Delete it to "
      'start again.'
    ) from None
  # An optimizer's variables are restored at its first update, if there is one.
  checkpointer.initialize_or_restore().expect_partial()
  return checkpointer
