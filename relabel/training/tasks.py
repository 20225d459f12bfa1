"""What is trained on: environments, and the transform that relabels them."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from relabel import envs
from relabel.episodes import errors
from relabel.goals import env_wrappers, layouts, rewards, strategies
from relabel.setups import env_layouts
from relabel.training import env_names, judged_env, recipes
from relabel.training import settings as settings_lib
from relabel.transforms import hindsight

STRATEGIES: dict[str, Callable[[], strategies.Strategy]] = {
  'future': functools.partial(strategies.Future, 4),
  'final': strategies.Final,
  'same_episode': functools.partial(strategies.SameEpisode, 4),
  'any_episode': functools.partial(strategies.AnyEpisode, 4),
}


@dataclasses.dataclass(frozen=True)
class Task:
  """A task. Discrete actions are learned by DQN, and others by SAC or DDPG.

  Attributes:
    name: Tells it from other tasks, in pictures and when a run is resumed.
    make_env: Is called with `seed=`, and returns an unbatched `PyEnvironment`
      whose `get_info()` holds `is_success`.
    transform: Relabels its episodes; None if they can't be relabeled.
    layout: Where its goals are, for the scaling of inputs.
    settings: Those that learn it.
    refusal: Why there is no `transform`. It stops any run that relabels.
    source: What `from_record` makes the task again from. JSON can hold it.
    reason: A sentence on why `settings` were chosen; empty if they are fixed.
  """

  name: str
  make_env: Callable[..., Any]
  transform: hindsight.Hindsight | None
  layout: layouts.Layout | None
  settings: settings_lib.Settings
  refusal: str = ''
  source: dict[str, Any] = dataclasses.field(default_factory=dict)
  reason: str = ''


def bit_flipping(num_bits: int = 15, *, strategy: str = 'future') -> Task:
  errors.whole_number('num_bits', num_bits, 2)
  layout = layouts.ConcatLayout(num_bits)
  reward = rewards.SparseReward(0, success_reward=0, failure_reward=-1)
  given = _given(strategy=strategy)
  return Task(
    _title(f'{num_bits} bits', given),
    functools.partial(envs.BitFlipping, num_bits),
    hindsight.Hindsight(layout, reward, _strategy(strategy)),
    layout,
    settings_lib.bit_flipping(num_bits),
    source={'task': 'bits', 'num_bits': num_bits, **given},
  )


def tabletop(*, strategy: str = 'future') -> Task:
  layout = layouts.ConcatLayout(envs.Tabletop.goal_size)
  reward = rewards.SparseReward(envs.Tabletop.tolerance)
  # A mug that nobody touches meets all its goals, and teaches nothing.
  transform = hindsight.Hindsight(
    layout, reward, _strategy(strategy), skip_trivial=True
  )
  given = _given(strategy=strategy)
  return Task(
    _title('tabletop', given),
    envs.Tabletop,
    transform,
    layout,
    settings_lib.TABLETOP,
    source={'task': 'tabletop', **given},
  )


def gymnasium(
  name: str,
  *,
  terminate: bool | None = None,
  max_episode_steps: int | None = None,
  env_kwargs: Mapping[str, Any] | None = None,
  strategy: str = 'future',
  folder: str = '.',
  probe: bool = True,
  render_mode: str | None = None,
) -> Task:
  """Returns the task of a Gymnasium goal environment.

  Its layout, reward and endings are those that `Hindsight.from_env` finds, and
  its settings are those that `recipes` chooses.

  Args:
    name: Its id, `module:Name` or `file.py:Name`, where `Name` is an id, a
      class or a function.
    terminate: Whether a success ends an episode. By default what the
      environment does.
    max_episode_steps: A time limit in place of its own.
    env_kwargs: Arguments of its constructor, which JSON can hold.
    strategy: A key of `STRATEGIES`.
    folder: Where a file or a module is looked for first.
    probe: Whether to experiment on the environment. Without that, the task has
      no transform, layout or recipe, but its environments can be run.
    render_mode: Goes to the environments that `make_env` returns.
  """
  if max_episode_steps is not None:
    errors.whole_number('max_episode_steps', max_episode_steps)
  limit = _given(max_episode_steps=max_episode_steps)
  options = {**(env_kwargs or {}), **limit}
  given = limit | _given(
    terminate=terminate,
    env_kwargs=dict(sorted(env_kwargs.items())) if env_kwargs else None,
    strategy=strategy,
  )
  folder, chooser = os.path.abspath(folder), _strategy(strategy)
  source = {'task': name, **given}
  if env_names.is_local(name, folder):
    source['folder'] = folder

  @functools.cache
  def find() -> tuple[hindsight.Hindsight | None, str]:
    """Returns the transform, or why there is none."""
    # It stays open, because the reward calls its functions.
    env = envs.GymnasiumEnv(env_names.make(name, folder, options))
    if env_wrappers.find_method(env, 'compute_reward') is None:
      raise errors.InputError(
        f'{name} has no compute_reward, so it is no goal environment. Choose '
        'one that has, such as FetchReach-v4.'
      )
    try:
      return hindsight.Hindsight.from_env(env, chooser, terminate=terminate), ''
    except errors.InputError as error:
      return None, str(error)  # It can still be learned without relabeling.

  def make_env(*, seed: int | None = None) -> judged_env.JudgedEnv:
    env = env_names.make(
      name, folder, options | _given(render_mode=render_mode)
    )
    return judged_env.JudgedEnv(env, lambda: find()[0], seed=seed)

  title = _title(name, given)
  if not probe:
    refusal = 'This task was made with probe=False, so it has no transform.'
    settings = settings_lib.GYMNASIUM
    return Task(title, make_env, None, None, settings, refusal, source)
  transform, refusal = find()
  with contextlib.closing(env_names.make(name, folder, options)) as env:
    layout = transform.layout if transform else _layout(env)
    settings, reason = recipes.choose(recipes.observe(env, layout))
  return Task(
    title, make_env, transform, layout, settings, refusal, source, reason
  )


def from_record(
  record: Mapping[str, Any],
  *,
  probe: bool = True,
  render_mode: str | None = None,
) -> Task:
  """Returns the task of a run. It imports the code that the record names.

  Args:
    record: The content of the run's run.json.
    probe: As for `gymnasium`.
    render_mode: As for `gymnasium`. The built-in tasks have no use for it.
  """
  try:
    options = dict(record.get('source') or _source_of(record['task']))
    name = options.pop('task')
    make: Any = {'bits': bit_flipping, 'tabletop': tabletop}.get(name)
    make = make or functools.partial(
      gymnasium, name, probe=probe, render_mode=render_mode
    )
    inspect.signature(make).bind(**options)
  except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as why:
    raise errors.InputError(
      f"The run's record does not say what its task is ({why!r}). Pass a "
      'folder that relabel-train wrote.'
    ) from None
  return make(**options)


def _source_of(title: str) -> dict[str, Any]:
  """Reads the title of a record that has no source."""
  name, *options = title.split(', ')
  if bits := re.fullmatch(r'(\d+) bits', name):
    return {'task': 'bits', 'num_bits': int(bits[1])}
  pairs = (option.split('=') for option in options)
  return {'task': name, **{key: ast.literal_eval(x) for key, x in pairs}}


def _layout(env: Any) -> layouts.Layout | None:
  """Finds the goals of an environment that can't be relabeled, if it can."""
  with contextlib.suppress(errors.InputError):
    return env_layouts.find(env)
  return None


def _strategy(name: str) -> strategies.Strategy:
  if name not in STRATEGIES:
    raise errors.InputError(
      f'strategy must be one of {", ".join(STRATEGIES)}; got {name!r}.'
    )
  return STRATEGIES[name]()


def _given(**options: Any) -> dict[str, Any]:
  """Leaves out the options that have their defaults."""
  return {key: x for key, x in options.items() if x not in (None, 'future')}


def _title(name: str, given: Mapping[str, Any]) -> str:
  return ', '.join([name, *(f'{key}={x}' for key, x in given.items())])
