"""Records the steps of a Gymnasium environment as whole episodes."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes


def check(env: Any, recorders: Iterable[Any], process: int) -> None:
  """Looks for a recording whose steps would be stored twice, or elsewhere.

  Args:
    env: The environment to record.
    recorders: The buffer's wrappers so far.
    process: The id of the process that made the buffer.
  """
  while (env := getattr(env, 'env', None)) is not None:
    if any(env is recorder for recorder in recorders):
      raise errors.InputError(
        'This buffer already records the environment, beneath other wrappers, '
        'so each step would be stored twice. Call record once, last.'
      )
  if process != os.getpid() and multiprocessing.parent_process():
    errors.warn(
      "This is a worker's copy of the buffer, so the main process will not see "
      'these steps. For a vector environment, call record on the vector '
      'environment itself, not in the functions that make its members.'
    )


def wrap(
  env: Any,
  add: Callable[[Episodes], Any],
  *,
  infos: Iterable[str] = (),
  max_episode_steps: int | None = None,
) -> Any:
  """Returns `env` in a Gymnasium wrapper that records every step.

  Args:
    env: A Gymnasium environment: a single one, or a vector one in any autoreset
      mode.
    add: Gets the episodes as they end, in arrays of their own. Each is offered
      once, so an `add` that refuses one should keep the others, as
      `Unwritten.store` does. Its error goes on to the caller.
    infos: The keys of each step's info to keep, in `extras['infos']`.
    max_episode_steps: Cuts longer episodes into truncated ones of this many
      steps. By default the cut comes after 100,000 steps, with a warning.
  """
  import gymnasium

  from relabel.online import recording_wrappers as wrappers

  names = (infos,) if isinstance(infos, str) else tuple(infos)
  if isinstance(env, gymnasium.vector.VectorEnv):
    return wrappers.RecordVectorSteps(env, add, names, max_episode_steps)
  if isinstance(env, gymnasium.Env):
    return wrappers.RecordSteps(env, add, names, max_episode_steps)
  raise errors.InputError(
    f'Expected a Gymnasium environment, but got a {type(env).__name__}. Pass '
    'the result of gymnasium.make or gymnasium.make_vec.'
  )
