"""Measures how often a policy reaches its goal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relabel.envs import success
from relabel.episodes import errors
from relabel.episodes.frames import LAST
from relabel.training import acting

_LONGEST_EPISODE = 10_000


def evaluate(
  policy: Any, envs: Sequence[Any], episodes: int
) -> tuple[float, float]:
  """Returns the share of episodes that end in success, and their mean return.

  Every episode that is begun is finished, so short ones don't count for more.

  Args:
    policy: A policy without state that takes batches of `len(envs)`.
    envs: Unbatched environments, which are run side by side.
    episodes: How many to run in all.
  """
  successes = total = 0.0
  for done in range(0, episodes, len(envs)):
    now = [env.reset() for env in envs]
    running = list(range(min(len(envs), episodes - done)))
    for _ in range(_LONGEST_EPISODE):
      actions = policy.action(acting.stack(now)).action
      for row in list(running):
        now[row] = envs[row].step(np.asarray(actions[row]))
        total += float(now[row].reward)
        if now[row].step_type == LAST:
          successes += float(success.read(envs[row])[0])
          running.remove(row)
      if not running:
        break
    else:
      raise errors.InputError(
        f'An episode did not end in {_LONGEST_EPISODE:,} steps. Give the '
        f'environment a time limit, with {errors.option("max_episode_steps")}.'
      )
  return successes / episodes, total / episodes
