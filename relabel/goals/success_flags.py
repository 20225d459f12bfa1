"""Finds the columns in which data says that a step or an episode succeeded.

As with rewards, row t of such a column belongs to the step that begins at frame
t, so it describes frame t + 1. A boundary frame's row belongs to no step.
"""

import re
from collections.abc import Mapping

import numpy as np

from relabel.episodes import nest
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
