"""Tells from stored episodes whether a success ends them."""

from typing import NamedTuple

import numpy as np

from relabel.episodes.episodes import Episodes


class Endings(NamedTuple):
  """What followed the successes. Each field holds the frames of some steps.

  Attributes:
    went_on: Successes after which a real episode had more steps.
    stopped: Successes at which a real episode terminated.
    imagined: Successes at which an imagined episode did not terminate.
  """

  went_on: np.ndarray
  stopped: np.ndarray
  imagined: np.ndarray

  @property
  def terminate(self) -> bool | None:
    """Whether a success ends an episode; None if the steps don't show it."""
    if len(self.went_on):
      return False
    return True if len(self.stopped) else None


def after(episodes: Episodes, won: np.ndarray) -> Endings:
  """Sorts the successful steps, which begin at the frames `won`."""
  episode = episodes.boundaries.searchsorted(won)
  imagined = episodes.facts['imagined'][episode]
  is_last = episodes.boundaries[episode] == won + 1
  ends = episodes.discount[won] == 0
  real = ~imagined
  return Endings(
    won[real & ~is_last], won[real & is_last & ends], won[imagined & ~ends]
  )
