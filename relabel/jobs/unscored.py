"""Gives rewards to episodes whose file held none."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import assembly
from relabel.episodes.episodes import Episodes
from relabel.transforms import rescore
from relabel.transforms import run as run_lib


def scorer(inner: rescore.Rescore) -> run_lib.Transform:
  """Returns `inner` for only the episodes that are `unscored` and all zeros."""

  def score(episodes: Episodes, run: run_lib.Run) -> Iterator[Episodes]:
    facts = dict(episodes.facts)
    unscored = facts.pop(assembly.UNSCORED).astype(bool)
    unscored &= ~np.logical_or.reduceat(episodes.reward != 0, episodes.starts)
    (scored,) = inner(episodes, run)
    reward = np.where(
      unscored.repeat(episodes.lengths), scored.reward, episodes.reward
    )
    yield episodes.replace(reward=reward, facts=facts)

  return score
