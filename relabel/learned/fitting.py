"""What every fit needs: held-out episodes, metrics and progress."""

from collections.abc import Callable, Mapping

import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes

Metrics = dict[str, float]
# Takes the share of a fit that is done, and the metrics so far.
Progress = Callable[[float, Mapping[str, float]], None]


def held_out(
  groups: np.ndarray, share: float, random: np.random.Generator
) -> np.ndarray:
  """Marks the rows [N] of about `share` of the distinct `groups` [N].

  That is at least one group and never all; so none, if there is only one.
  """
  errors.number('held_out', share, 0, 0.9)
  distinct = np.unique(groups)
  count = min(max(round(share * len(distinct)), share > 0), len(distinct) - 1)
  return np.isin(groups, random.permutation(distinct)[: max(count, 0)])


def split(
  episodes: Episodes, share: float, random: np.random.Generator
) -> tuple[Episodes, Episodes]:
  """Returns episodes to train on and held-out ones, which may be empty.

  Relabeled copies stay on the side of their source.
  """
  held = held_out(episodes.facts['source_id'], share, random)
  return (episodes[~held] if held.any() else episodes), episodes[held]


def area_under_roc(positive: np.ndarray, negative: np.ndarray) -> float:
  """Returns how often a positive score beats a negative one; a tie is half."""
  ordered = np.sort(negative)
  below = ordered.searchsorted(positive) + ordered.searchsorted(
    positive, 'right'
  )
  return float(below.mean() / (2 * len(ordered)))


def metrics(positive: np.ndarray, negative: np.ndarray) -> Metrics:
  """Judges the logits of two classes, which weigh the same.

  Returns:
    `loss`, `accuracy` and `auc`; or nothing, if a class is empty.
  """
  if not len(positive) or not len(negative):
    return {}
  loss = np.logaddexp(0, -positive).mean() + np.logaddexp(0, negative).mean()
  return {
    'loss': float(loss / 2),
    'accuracy': float(((positive >= 0).mean() + (negative < 0).mean()) / 2),
    'auc': area_under_roc(positive, negative),
  }
