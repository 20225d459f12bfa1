"""Trains DQN (discrete actions), SAC or DDPG (continuous) on a goal task.

relabel-train --task=my_env.py:MyEnv --max_episode_steps=50 --output=runs/mine
relabel-train --task=bits --num_bits=15 --output=runs/bits
relabel-train --task=FetchReach-v4 --relabel=none --output=runs/plain
relabel-train --task=FetchPush-v4 --seeds=0,1,2 --output=runs/push

Where no default is shown, the task has its own. For a Gymnasium environment it
is chosen from what random actions do there.
"""

import dataclasses
import functools
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from absl import flags

from relabel.episodes import errors
from relabel.jobs import cli
from relabel.training import settings as settings_lib

_INTEGER, _FLOAT = flags.DEFINE_integer, flags.DEFINE_float
# Flags that override the setting of the same name.
_SETTINGS: tuple[tuple[Any, str, str], ...] = (
  (
    _INTEGER,
    'steps',
    'The environment steps to train for, in all. Without it, training ends '
    "once success stays over 95%, or at the task's budget.",
  ),
  (_INTEGER, 'num_envs', 'How many environments are stepped side by side.'),
  (_INTEGER, 'n_step', "The steps in DQN's return."),
  (_INTEGER, 'batch_size', 'The samples of an update.'),
  (_INTEGER, 'capacity', 'The frames that the replay buffer holds.'),
  (_FLOAT, 'learning_rate', "Adam's learning rate."),
  (_FLOAT, 'gamma', 'The discount.'),
  (_INTEGER, 'eval_every', 'The steps between evaluations.'),
  (_INTEGER, 'eval_episodes', 'The episodes of an evaluation.'),
)


def _define(values: cli.Flags) -> None:
  add = values.add
  add(
    flags.DEFINE_string,
    'task',
    None,
    'A Gymnasium goal environment, as Id, module:Id or file.py:Class; or bits '
    'or tabletop. A module is looked for in the current folder first. '
    'Required.',
  )
  add(
    flags.DEFINE_string,
    'env_kwargs',
    None,
    "The arguments of a Gymnasium environment's constructor, as a JSON object.",
  )
  add(
    flags.DEFINE_enum,
    'strategy',
    'future',
    ('future', 'final', 'same_episode', 'any_episode'),
    'Where the new goals come from.',
  )
  add(flags.DEFINE_string, 'output', None, "The run's folder. Required.")
  add(flags.DEFINE_bool, 'resume', False, 'Go on with the run in that folder.')
  add(
    flags.DEFINE_enum,
    'relabel',
    None,
    settings_lib.MODES,
    'With copies, each step is also stored under four future goals. With '
    'samples, it is stored once, and four in five samples get a new goal.',
  )
  add(
    flags.DEFINE_enum,
    'agent',
    None,
    settings_lib.AGENTS,
    'What learns continuous actions.',
  )
  add(
    flags.DEFINE_string,
    'demonstrations',
    None,
    'A file or glob of episodes, from which a quarter of each batch is drawn. '
    'It implies --relabel=samples.',
  )
  add(_INTEGER, 'seed', 0, 'Fixes the run.')
  add(
    flags.DEFINE_list,
    'seeds',
    None,
    'Trains once for each, as in 0,1,2, and draws their mean and range.',
  )
  add(_INTEGER, 'num_bits', 15, 'The length of the strings of --task=bits.')
  add(
    flags.DEFINE_bool,
    'terminate',
    True,
    "Whether a success ends a Gymnasium environment's episode. Unless this is "
    'given, the environment is tried to find out.',
  )
  add(
    _INTEGER,
    'max_episode_steps',
    None,
    "A time limit in place of a Gymnasium environment's own.",
  )
  add(flags.DEFINE_list, 'hidden', None, 'The widths of layers, as in 64,64.')
  for define, name, about in _SETTINGS:
    add(define, name, None, about)


def _seeds(values: cli.Flags) -> list[int]:
  if values.seeds is None:
    return []
  values.refuse(['seed'], 'beside --seeds')
  seeds = [int(x) for x in values.seeds if x.isdecimal()]
  if not seeds or len(set(seeds)) < len(values.seeds):
    raise errors.InputError(
      '--seeds must be different whole numbers, as in --seeds=0,1,2.'
    )
  return seeds


def _env_kwargs(values: cli.Flags) -> dict[str, Any]:
  try:
    found = json.loads('{}' if values.env_kwargs is None else values.env_kwargs)
  except ValueError:
    found = None
  if not isinstance(found, dict):
    raise errors.InputError(
      f'--env_kwargs must be a JSON object; got {values.env_kwargs}. Write it '
      """as in --env_kwargs='{"size": 5, "walls": true}'."""
    )
  return found


def _work(values: cli.Flags) -> None:
  for name in ('task', 'output'):
    if not getattr(values, name):
      raise errors.InputError(f'Pass --{name}. See --help.')
  if values.task != 'bits':
    values.refuse(['num_bits'], 'without --task=bits')
  else:
    values.refuse(['agent'], 'with --task=bits, which DQN learns')
  if values.task in ('bits', 'tabletop'):
    values.refuse(
      ['terminate', 'max_episode_steps', 'env_kwargs'],
      'without a Gymnasium environment',
    )
  if values.relabel == 'none':
    values.refuse(['strategy'], 'with --relabel=none')
  seeds, env_kwargs = _seeds(values), _env_kwargs(values)
  names = ('relabel', 'agent', 'seed', *(name for _, name, _ in _SETTINGS))
  changes = {name: getattr(values, name) for name in values.given(*names)}
  if values.demonstrations:
    changes['demonstrations'] = cli.resolve(values.demonstrations)
    changes.setdefault('relabel', 'samples')
  if values.hidden is not None:
    widths = (int(x) if x.isdecimal() else x for x in values.hidden)
    changes['hidden'] = tuple(widths)
  settings_lib.Settings(**changes)  # Fails before TensorFlow's slow import.

  # Notices about TF-Agents' own code, on which a user can't act.
  warnings.filterwarnings('ignore', module='.*tf_agents')
  logging.getLogger('tensorflow').addFilter(
    lambda record: 'deprecated' not in record.getMessage()
  )
  from relabel.training import folder, tasks

  if values.task == 'bits':
    task = tasks.bit_flipping(values.num_bits, strategy=values.strategy)
  elif values.task == 'tabletop':
    task = tasks.tabletop(strategy=values.strategy)
  else:
    task = tasks.gymnasium(
      values.task,
      terminate=values.terminate if values.given('terminate') else None,
      max_episode_steps=values.max_episode_steps,
      env_kwargs=env_kwargs,
      strategy=values.strategy,
      folder=cli.resolve('.'),
    )
  output = cli.resolve(values.output)
  say = functools.partial(print, file=sys.stderr, flush=True)
  settings = dataclasses.replace(folder.defaults(task, output), **changes)
  if (
    values.resume
    and os.path.isdir(output)
    and (folder.has_record(output) or folder.seed_folders(output))
  ):
    say('The run keeps the settings that it was started with.')
  elif task.reason:
    say(f'{task.reason}\n{_describe(settings)}')
  options: dict[str, Any] = {
    'source': task.source,
    'until_solved': values.steps is None,
    'resume': values.resume,
    'say': say,
  }
  if seeds:
    curves = folder.train_seeds(task, settings, output, seeds, **options)
  else:
    curves = [folder.train(task, settings, output, **options)]
  print(f'Wrote {values.output}')
  labels = [f' with seed {seed}' for seed in seeds] or ['']
  for label, (*_, last) in zip(labels, curves, strict=True):
    print(f'Success{label} after {last.steps:,} steps: {last.success:.0%}')


def _describe(settings: settings_lib.Settings) -> str:
  return (
    f'Training with --relabel={settings.relabel} --gamma={settings.gamma} '
    f'--hidden={",".join(map(str, settings.hidden))} '
    f'--num_envs={settings.num_envs}, for at most {settings.steps:,} steps.'
  )


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-train', __doc__ or '', _define, _work, argv)


if __name__ == '__main__':
  sys.exit(run())
