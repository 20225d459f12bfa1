"""Finds the columns in which data says that a step or an episode succeeded.

As with rewards, row t of such a column belongs to the step that begins at frame
t, so it describes frame t + 1. A boundary frame's row belongs to no step.
"""

import re
from collections.abc import Mapping

import numpy as np

from relabel.episodes import nest, ranges
from relabel.episodes.episodes import Episodes

# The end of a name like `infos/is_success`, or LeRobot's `next.success`.
_NAME = re.compile(
  r'(^|[/.])(next_)?(is_?)?(success(es|ful)?|succeeded)$', re.IGNORECASE
)


def columns(named: Mapping[str, nest.Nest]) -> dict[str, np.ndarray]:
  """Returns the success flags among extras or facts, as views [rows]."""
  return {
    name: column.squeeze(tuple(range(1, column.ndim)))
    for name, column in nest.named(named).items()
    if _NAME.search(name)
    and column.dtype.kind in 'biuf'
    and all(size == 1 for size in column.shape[1:])
  }


def of(episodes: Episodes) -> np.ndarray | None:
  """Says whether the data marks the step at each frame a success.

  Returns:
    Booleans [frames], false at boundary frames. None if no extra holds flags:
    ones and zeros, with NaN where the environment didn't say.
  """
  result = None
  for column in columns(episodes.extras).values():
    yes, no = column == 1, column == 0
    yes[episodes.boundaries] = no[episodes.boundaries] = False
    known = yes | no
    other = ~known & (column == column)
    other[episodes.boundaries] = False
    if known.any() and not other.any():
      result = yes if result is None else result | yes
  return result


def at_end(episodes: Episodes) -> np.ndarray:
  """Says for each episode whether a fact or its last step marks a success."""
  result = np.zeros(len(episodes), bool)
  if (flags := of(episodes)) is not None:
    result |= flags[episodes.boundaries - 1]
  for column in columns(episodes.facts).values():
    result |= column == 1
  return result


def write(episodes: Episodes, which: np.ndarray, success: np.ndarray) -> None:
  """Overwrites the flags of some episodes, in place.

  A boundary frame and an episode's fact get the flag of the last step.

  Args:
    episodes: In arrays that nothing else shares.
    which: [episodes], true for those whose flags are replaced.
    success: The new flags of their steps, end to end.
  """
  steps = episodes.lengths[which] - 1
  last = success[steps.cumsum() - 1]
  for column in columns(episodes.extras).values():
    column[ranges.spans(episodes.starts[which], steps)] = success
    column[episodes.boundaries[which]] = last
  for column in columns(episodes.facts).values():
    column[which] = last
