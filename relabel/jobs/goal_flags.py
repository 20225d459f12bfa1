"""The flags that give a layout, a reward and an unsafe label."""

import functools
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.goals import labels, layouts, rewards
from relabel.jobs import cli
from relabel.transforms import add_goal

_CONCAT = ('goal_size', 'achieved_start', 'desired_start')
_DICT = ('achieved_key', 'desired_key')
_SPARSE = ('tolerance', 'goal_dims', 'success_reward', 'failure_reward')
# The names of the flags that `layout` and `reward` read.
LAYOUT = (*_CONCAT, *_DICT, 'stacked')
REWARD = (*_SPARSE, 'reward_fn', 'success_fn')


def define_layout(values: cli.Flags) -> None:
  """Adds the flags that `layout` reads."""
  integer = functools.partial(values.add, flags.DEFINE_integer)
  text = functools.partial(values.add, flags.DEFINE_string)
  integer(
    'goal_size',
    None,
    'For flat observations: how many numbers a goal has.',
    lower_bound=1,
  )
  integer(
    'achieved_start',
    0,
    'For flat observations: where the achieved goal begins.',
    lower_bound=0,
  )
  integer(
    'desired_start',
    None,
    'For flat observations: where the desired goal begins. Default: it ends '
    'the observation.',
    lower_bound=0,
  )
  text(
    'achieved_key',
    'achieved_goal',
    'For dictionaries: the achieved goal, an array or a dictionary of them; or '
    'its parts, with commas.',
  )
  text(
    'desired_key',
    'desired_goal',
    'For dictionaries: the desired goal; with commas, one for each achieved '
    'key, or each place where a single one is stored.',
  )
  values.add(
    flags.DEFINE_bool,
    'stacked',
    False,
    'Each observation is a stack of frames, the newest last.',
  )


def define(values: cli.Flags) -> None:
  """Adds the flags of the layout and of the reward."""
  define_layout(values)
  number = functools.partial(values.add, flags.DEFINE_float)
  text = functools.partial(values.add, flags.DEFINE_string)
  number(
    'tolerance',
    None,
    'A step succeeds within this Euclidean distance of the goal.',
    lower_bound=0,
  )
  values.add(
    flags.DEFINE_list,
    'goal_dims',
    None,
    'The coordinates of a goal that count, as in 0,1,2. Default: all.',
  )
  number('success_reward', 1.0, 'The reward of a step that succeeds.')
  number('failure_reward', 0.0, 'The reward of any other step.')
  text(
    'reward_fn',
    None,
    'In place of --tolerance: module:name of a function fn(obs) that gives the '
    'reward for one next observation.',
  )
  text(
    'success_fn',
    None,
    'module:name of a function fn(obs) that says whether that step succeeded. '
    'Needed unless --reward_fn gives only 0 and 1.',
  )


def define_added_goal(values: cli.Flags) -> None:
  text = functools.partial(values.add, flags.DEFINE_string)
  text(
    'achieved_from',
    None,
    'For observations with no goal: adds one, made of these entries (0,1), of '
    'this key (state), or of both (state:0,1). Stored rewards need not fit it.',
  )
  text(
    'desired_from',
    None,
    'With --achieved_from: the extra or fact that holds the desired goal, as '
    'in infos/goal. Default: what each episode achieves in the end.',
  )


def added_goal(values: cli.Flags) -> add_goal.AddGoal | None:
  """Returns the transform that the flags of `define_added_goal` ask for."""
  text = values.achieved_from
  if text is None:
    values.refuse(['desired_from'], 'without --achieved_from')
    return None
  values.refuse(LAYOUT, 'beside --achieved_from')
  key, dims = text, None
  if match := re.fullmatch(r'(?:(.+):)?(\d+(?:,\d+)*)', text):
    key, dims = match[1], [int(dim) for dim in match[2].split(',')]
  return add_goal.AddGoal(key, dims, desired=values.desired_from)


def layout(values: cli.Flags, episodes: Episodes) -> layouts.Layout:
  """Returns the layout that the flags give for these episodes."""
  plain = _frame_layout(values, episodes)
  return layouts.StackedLayout(plain) if values.stacked else plain


def _frame_layout(values: cli.Flags, episodes: Episodes) -> layouts.Layout:
  if isinstance(episodes.observation, Mapping):
    keys = ', '.join(map(str, episodes.observation))
    values.refuse(_CONCAT, f'where observations are dictionaries ({keys})')
    achieved = values.achieved_key
    if ',' in achieved and achieved not in episodes.observation:
      achieved = achieved.split(',')
    return layouts.DictLayout(achieved, values.desired_key.split(','))
  values.refuse(_DICT, 'where observations are not dictionaries')
  if values.goal_size is None:
    raise errors.InputError(
      'The observations are not dictionaries. Pass --goal_size: how many '
      'numbers at their end are the desired goal. If they hold no goal, '
      'relabel-goals adds one with --achieved_from.'
    )
  return layouts.ConcatLayout(
    values.goal_size, values.achieved_start, desired_start=values.desired_start
  )


def optional_layout(
  values: cli.Flags, episodes: Episodes, default: layouts.Layout | None = None
) -> layouts.Layout | None:
  """Returns the flags' layout; else `default`; else that of the usual keys."""
  if values.given(*LAYOUT):
    return layout(values, episodes)
  observation, keys = episodes.observation, {'achieved_goal', 'desired_goal'}
  has_goals = isinstance(observation, Mapping) and keys <= set(observation)
  return layouts.DictLayout() if default is None and has_goals else default


def reward(values: cli.Flags) -> rewards.Reward:
  """Returns the reward that the flags give."""
  if values.reward_fn is not None:
    values.refuse(_SPARSE, 'beside --reward_fn')
    success = None
    if values.success_fn is not None:
      success = _function('success_fn', values.success_fn)
    return rewards.ObservationReward(
      _function('reward_fn', values.reward_fn), success
    )
  values.refuse(['success_fn'], 'without --reward_fn')
  if values.tolerance is None:
    raise errors.InputError(
      'Say when a goal is reached: pass --tolerance=DISTANCE, or '
      '--reward_fn=module:name.'
    )
  dims = values.numbers('goal_dims', int)
  return rewards.SparseReward(
    values.tolerance, dims, values.success_reward, values.failure_reward
  )


def label_key(value: str) -> labels.Key:
  """Reads the flag for an unsafe label: a whole number names a column."""
  return int(value) if value.removeprefix('-').isdecimal() else value


def importable(path: str) -> tuple[str, str]:
  """Lets Python find a user's module, and returns its folder and its name."""
  folder, module = os.path.split(path.removesuffix('.py'))
  folder = os.path.abspath(cli.resolve(folder))
  if folder not in sys.path:
    sys.path.insert(0, folder)
  return folder, module


def _function(flag: str, value: str) -> Callable[..., Any]:
  """Imports `module:name`, looking in the user's folder first."""
  module, _, name = value.rpartition(':')
  if not module or not name:
    raise errors.InputError(
      f'--{flag}={value} names no function. Write module:name, as in '
      'my_task:reward for `reward` in my_task.py.'
    )
  folder, module = importable(module)
  try:
    found = functools.reduce(
      getattr, name.split('.'), importlib.import_module(module)
    )
  except Exception as error:  # Importing runs the user's code.
    raise errors.InputError(
      f"--{flag}={value} can't be loaded: {type(error).__name__}: {error}. The "
      f'module must be installed, or lie in {folder}.'
    ) from error
  if not callable(found):
    raise errors.InputError(
      f'--{flag}={value} is a {type(found).__name__}. Name a function.'
    )

  def call(obs: Any) -> Any:
    try:
      return found(obs=obs)
    except Exception as error:
      inner = traceback.extract_tb(error.__traceback__)[1:2]
      place = ''.join(f' at {f.filename}:{f.lineno}' for f in inner)
      raise errors.InputError(
        f'--{flag}={value} raised {type(error).__name__}{place}: {error}. It '
        'is called as fn(obs=...), with one observation in NumPy arrays.'
      ) from error

  return call
