"""A run in a folder: its record, checkpoint, TensorBoard logs and picture."""

import contextlib
import dataclasses
import json
import os
import shutil
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.utils import common

from relabel.episodes import errors, versions
from relabel.formats import atomic, guards, support
from relabel.training import curves, tasks
from relabel.training import settings as settings_lib
from relabel.training import trainer as trainer_lib

# Of run.json, and of the checkpoint beside it.
_FORMAT_VERSION = 2
_RECORD = 'run.json'
# The settings that may differ when a run is resumed.
_CHANGEABLE = ('steps', 'eval_every', 'eval_episodes')
_SECONDS_BETWEEN_CHECKPOINTS = 30


def defaults(task: tasks.Task, folder: str) -> settings_lib.Settings:
  """Returns those of the folder's run, which outlast a change of the task's."""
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
  resume: bool = False,
  say: Callable[[str], object] = print,
) -> curves.Curve:
  """Trains, keeping the run in `folder`, and returns its whole curve.

  Args:
    task: What to learn.
    settings: How.
    folder: A new or empty folder, unless it is resumed.
    resume: Goes on from the folder's checkpoint, if it has one.
    say: Gets the lines of progress.
  """
  record = {
    'format_version': _FORMAT_VERSION,
    'task': task.name,
    'settings': json.loads(json.dumps(dataclasses.asdict(settings))),
  }
  curve = _earlier_curve(folder, record, resume)
  path = os.path.join(folder, 'checkpoint')
  if curve and settings.demonstrations and _has_checkpoint(path):
    # It holds them, so their file may be gone.
    settings = dataclasses.replace(settings, demonstrations='')
  trainer = trainer_lib.Trainer(task, settings)
  try:
    with atomic.making(folder):
      _write(folder, record, curve)
    os.makedirs(path, exist_ok=True)
    with support.tensorflow_writing(), guards.no_pattern(path) as alias:
      checkpointer = _restore(path, alias, trainer)
      return _run(trainer, checkpointer, settings, folder, record, curve, say)
  except OSError as error:
    raise errors.InputError(
      f"{folder} can't be written: {error.strerror or error}. Make room and "
      f'pass {errors.option("resume=True")}, or choose another folder.'
    ) from error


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
  # The record is written first, so it may be ahead of the checkpoint.
  curve = [point for point in curve if point.steps <= start]
  title = f'{trainer.algorithm} on {record["task"]}'
  say(f'{title}, from step {start:,} of {settings.steps:,}')
  if not curves.can_plot():
    errors.warn('No picture is drawn without: pip install ".[plot]"')

  writer = tf.summary.create_file_writer(os.path.join(folder, 'tensorboard'))
  began = saved = time.monotonic()
  for point in trainer.run():
    curve.append(point)
    _write(folder, record, curve)
    with writer.as_default():
      tf.summary.scalar('eval/success', point.success, point.steps)
      tf.summary.scalar('eval/return', point.episode_return, point.steps)
      tf.summary.scalar('train/loss', trainer.loss, point.steps)
      trainer.observer.tf_summaries(trainer.steps)
    writer.flush()
    is_due = time.monotonic() - saved >= _SECONDS_BETWEEN_CHECKPOINTS
    if is_due or len(curve) == 1 or point.steps >= settings.steps:
      _save(checkpointer, point.steps)
      saved = time.monotonic()
    if curves.can_plot():
      label = f'relabel={settings.relabel}'
      curves.plot({label: [curve]}, title, os.path.join(folder, 'curve.png'))
    say(
      f'{point.steps:>9,} steps  success {point.success:4.0%}  return '
      f'{point.episode_return:7.2f}  {time.monotonic() - began:4.0f} s'
    )
  writer.close()
  return curve


def _save(checkpointer: common.Checkpointer, steps: int) -> None:
  """Saves, and removes what TensorFlow leaves of a checkpoint that failed."""
  folder = checkpointer.manager.directory
  before = set(os.listdir(folder))
  with guards.signals_held():
    try:
      checkpointer.save(steps)
    except tf.errors.OpError:
      for name in set(os.listdir(folder)) - before:
        shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
          os.remove(os.path.join(folder, name))
      raise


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
  path = os.path.join(folder, _RECORD)
  if not resume or not os.path.exists(path):
    raise errors.InputError(
      f'{folder} is not empty. Choose a new folder'
      + (
        f', or pass {errors.option("resume=True")}.'
        if os.path.exists(path)
        else '.'
      )
    )
  try:
    with open(path) as file:
      stored = json.load(file)
    versions.check(path, stored['format_version'], _FORMAT_VERSION)
    # A setting that is newer than the record had its default then.
    old = {**dataclasses.asdict(settings_lib.Settings()), **stored['settings']}
    old['task'] = stored['task']
    curve = [curves.Point(**point) for point in stored['curve']]
  except errors.InputError:
    raise
  except (OSError, ValueError, KeyError, TypeError) as error:
    raise errors.InputError(
      f'{path} is no record of a run ({error!r}). Choose a new folder.'
    ) from None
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
