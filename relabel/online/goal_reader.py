"""Reads a `GoalBuffer` as windows of frames, in place of transitions."""

from collections.abc import Callable
from typing import Any

from relabel.episodes import errors
from relabel.episodes.frames import LAST
from relabel.sampling import reading, sampler
from relabel.sampling import windows as windows_lib


class GoalReader(reading.CoreReader):
  """Pads windows for the agent's gamma; the buffer's core pads them for 1."""

  def __init__(self, core: Callable[[], Any], gamma: float | None) -> None:
    super().__init__(core)
    self._gamma = gamma

  def windows(
    self,
    count: int,
    num_steps: int | None,
    gamma: float | None,
    seed: int | None,
  ) -> reading.Windows:
    if seed is not None:
      raise errors.InputError(
        'A GoalBuffer samples with its own seed. Pass it when you make the '
        'buffer.'
      )
    padding = windows_lib.boundary_discount(
      windows_lib.size_of(num_steps), self._gamma if gamma is None else gamma
    )

    def sample() -> sampler.Batch:
      frames, info = self._core().sample(count, num_steps)
      frames.discount[frames.step_type == LAST] = padding
      return frames, info

    return reading.Windows(sample, self._core().store.like)
