"""Rule 3, compiled: a copy stops at its first success."""

import numpy as np

from relabel.episodes import compiled


@compiled.inline
def until_success(success: np.ndarray, first: int, count: int) -> int:
  """Returns how many of the `count` steps from `first` on a copy keeps."""
  for step in range(count):
    if success[first + step]:
      return step + 1
  return count


@compiled.loop
def cut(success: np.ndarray, num_steps: np.ndarray) -> None:
  """Shortens `num_steps` [C] in place. The copies' steps lie end to end."""
  first = 0
  for copy in range(len(num_steps)):
    count = num_steps[copy]
    num_steps[copy] = until_success(success, first, count)
    first += count
