"""What is trained on: environments, and the transform that relabels them."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from relabel import envs
from relabel.episodes import errors
from relabel.goals import env_wrappers, layouts, rewards, strategies
from relabel.training import settings as settings_lib
from relabel.transforms import hindsight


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
  """

  name: str
  make_env: Callable[..., Any]
  transform: hindsight.Hindsight | None
  layout: layouts.Layout | None
  settings: settings_lib.Settings
  refusal: str = ''


def bit_flipping(num_bits: int = 15) -> Task:
  errors.whole_number('num_bits', num_bits, 2)
  layout = layouts.ConcatLayout(num_bits)
  reward = rewards.SparseReward(0, success_reward=0, failure_reward=-1)
  return Task(
    f'{num_bits} bits',
    functools.partial(envs.BitFlipping, num_bits),
    hindsight.Hindsight(layout, reward, strategies.Future(4)),
    layout,
    settings_lib.bit_flipping(num_bits),
  )


def tabletop() -> Task:
  layout = layouts.ConcatLayout(envs.Tabletop.goal_size)
  reward = rewards.SparseReward(envs.Tabletop.tolerance)
  # A mug that nobody touches meets all its goals, and teaches nothing.
  transform = hindsight.Hindsight(
    layout, reward, strategies.Future(4), skip_trivial=True
  )
  return Task(
    'tabletop', envs.Tabletop, transform, layout, settings_lib.TABLETOP
  )


def gymnasium(
  name: str,
  *,
  terminate: bool | None = None,
  max_episode_steps: int | None = None,
) -> Task:
  """Returns the task of a Gymnasium goal environment.

  Its layout, reward and endings are those that `Hindsight.from_env` finds.

  Args:
    name: Its id.
    terminate: Whether a success ends an episode. By default what the
      environment does.
    max_episode_steps: A time limit in place of its own.
  """
  options = {}
  if max_episode_steps is not None:
    errors.whole_number('max_episode_steps', max_episode_steps)
    options['max_episode_steps'] = max_episode_steps
  make_env = functools.partial(envs.GymnasiumEnv, name, **options)
  env = make_env(seed=0)
  if env_wrappers.find_method(env, 'compute_reward') is None:
    raise errors.InputError(
      f'{name} has no compute_reward, so it is no goal environment. Choose '
      'one that has, such as FetchReach-v4.'
    )
  transform, refusal = None, ''
  layout: layouts.Layout = layouts.DictLayout()
  try:
    transform = hindsight.Hindsight.from_env(
      env, strategies.Future(4), terminate=terminate
    )
    layout = transform.layout
  except errors.InputError as error:
    refusal = str(error)  # It can still be learned without relabeling.
  given = {**options, **({} if terminate is None else {'terminate': terminate})}
  title = ', '.join([name, *(f'{key}={value}' for key, value in given.items())])
  settings = settings_lib.GYMNASIUM
  if re.search(r'\bFetch(Push|PickAndPlace)-v', name):
    settings = settings_lib.RARE_MOVEMENT
  elif re.search(r'\bFetchSlide-v', name):
    settings = settings_lib.FETCH_SLIDE
  return Task(title, make_env, transform, layout, settings, refusal)
