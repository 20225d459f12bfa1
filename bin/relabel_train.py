"""Trains DQN (discrete actions), SAC or DDPG (continuous) on a goal task.

relabel-train --task=bits --num_bits=15 --output=runs/bits
relabel-train --task=FetchReach-v4 --relabel=none --output=runs/plain
relabel-train --task=FetchPush-v4 --output=runs/push

Where no default is shown, the task has its own.
"""

import dataclasses
import functools
import logging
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
  (_INTEGER, 'steps', 'The environment steps to train for, in all.'),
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
    'bits, tabletop, or the id of a Gymnasium goal environment. Required.',
  )
  add(flags.DEFINE_string, 'output', None, "The run's folder. Required.")
  add(flags.DEFINE_bool, 'resume', False, 'Go on with the run in that folder.')
  add(
    flags.DEFINE_enum,
    'relabel',
    'copies',
    settings_lib.MODES,
    'With copies, each step is also stored under four future goals. With '
    'samples, it is stored once, and four in five samples get a new goal. '
    "Fetch's tasks with an object take samples unless this is given.",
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


def _work(values: cli.Flags) -> None:
  for name in ('task', 'output'):
    if not getattr(values, name):
      raise errors.InputError(f'Pass --{name}. See --help.')
  if values.task != 'bits':
    values.refuse(['num_bits'], 'without --task=bits')
  else:
    values.refuse(['agent'], 'with --task=bits, which DQN learns')
  if values.task in ('bits', 'tabletop'):
    values.refuse(['terminate', 'max_episode_steps'], 'without a Gymnasium id')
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
    task = tasks.bit_flipping(values.num_bits)
  elif values.task == 'tabletop':
    task = tasks.tabletop()
  else:
    task = tasks.gymnasium(
      values.task,
      terminate=values.terminate if values.given('terminate') else None,
      max_episode_steps=values.max_episode_steps,
    )
  output = cli.resolve(values.output)
  curve = folder.train(
    task,
    dataclasses.replace(folder.defaults(task, output), **changes),
    output,
    resume=values.resume,
    say=functools.partial(print, file=sys.stderr, flush=True),
  )
  last = curve[-1]
  print(
    f'Wrote {values.output}\n'
    f'Success after {last.steps:,} steps: {last.success:.0%}'
  )


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-train', __doc__ or '', _define, _work, argv)


if __name__ == '__main__':
  sys.exit(run())
