"""`Checked`: holds a fitted tolerance against the whole of an input."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import source as source_lib
from relabel.goals import success_flags
from relabel.setups import payments
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import run as run_lib


class Checked:
  """Relabels, unless a stored step contradicts the reward that was fitted.

  The fit and the audit see only the first episodes, and a later step may fall
  on the other side of the tolerance that was chosen.
  """

  def __init__(self, hindsight: hindsight_lib.Hindsight) -> None:
    self._hindsight = hindsight

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    chunks = self._hindsight(episodes, run)
    first = next(chunks)  # The audit speaks first, since it names more causes.
    if len(episodes) and self._contradicts(episodes):
      message = (
        'The reward that was fitted to the first episodes does not explain a '
        "later step. Pass the task's own --tolerance, or --env=ID."
      )
      if self._hindsight.audit == 'error':
        raise errors.InputError(message)
      errors.warn(message)
    yield first
    yield from chunks

  def _contradicts(self, episodes: Episodes) -> bool:
    hindsight = self._hindsight
    source = source_lib.EpisodeSource(episodes, hindsight.layout)
    frame = source.real_steps()
    reward, success = hindsight_lib.rules_of(hindsight).score(source, frame)
    if hindsight.keep_other_rewards or np.any(episodes.facts.get(UNSCORED, 0)):
      marked = success_flags.of(episodes)
      return marked is not None and bool((marked[frame] != success).any())
    return bool(payments.unequal(reward, episodes.reward[frame]).any())
