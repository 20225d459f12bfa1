"""A Gymnasium environment that reports success even if its info does not."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tf_agents.trajectories import time_step

from relabel.envs import gymnasium_env, success
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, Frames
from relabel.goals import rewards, source
from relabel.goals.steps import Steps
from relabel.setups import env_rollouts
from relabel.transforms import hindsight


class JudgedEnv(gymnasium_env.GymnasiumEnv):
  """Asks a reward whether a step succeeded, where the info has no flag.

  Args:
    env: A Gymnasium environment.
    find_transform: Returns the transform whose reward and layout are asked, or
      None. It is called only when a flag is missing.
    seed: Seeds the first reset.
  """

  def __init__(
    self,
    env: Any,
    find_transform: Callable[[], hindsight.Hindsight | None],
    *,
    seed: int | None = None,
  ) -> None:
    super().__init__(env, seed=seed)
    self._find_transform = find_transform
    self._latest: tuple[Any, Any, Any] | None = None

  def get_info(self) -> dict[str, np.float32]:
    info = super().get_info()
    if not np.isnan(info['is_success']) or self._latest is None:
      return info
    if (transform := self._find_transform()) is None:
      return info
    before, action, after = self._latest
    observation = env_rollouts.stack([before.observation, after.observation])
    frames = Frames(
      np.array([FIRST, LAST], np.int32),
      observation,
      env_rollouts.stack([action, action]),
      (),
      np.array([LAST, FIRST], np.int32),
      np.array([after.reward, 0], np.float32),
      np.array([after.discount, 1], np.float32),
    )
    # The goal is the one that was shown before the step.
    goal = transform.layout.desired(env_rollouts.stack([before.observation]))
    steps = Steps(
      source.EpisodeSource(Episodes(frames, [2]), transform.layout),
      np.arange(1),
      source.Places.of(goal),
    )
    reached = rewards.score(transform.reward, steps, np.dtype(float))[1][0]
    unknown = getattr(transform.reward, 'unknown_success', '')
    return success.info(None if unknown else reached)

  def _reset(self) -> time_step.TimeStep:
    self._latest = None
    return super()._reset()

  def _step(self, action: Any) -> time_step.TimeStep:
    before, after = self.current_time_step(), super()._step(action)
    self._latest = before, action, after
    return after
