"""What the benchmark asks of a buffer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.peers import check, workloads

PRIORITY_EXPONENT = 0.6
IMPORTANCE_EXPONENT = 0.4


class Contender:
  """A buffer that its constructor fills to the brim with `data`.

  A subclass has the methods that its jobs need. It imports its library when it
  is made, because no environment has them all.
  """

  def __init__(self, data: workloads.Data) -> None:
    self.data = data

  def steps(self, episode: int) -> list[Any]:
    """Returns an argument of `add` for each step. This is never timed."""
    raise NotImplementedError

  def add(self, step: Any) -> None:
    raise NotImplementedError

  def sample(self, size: int) -> Any:
    """Returns a batch in the library's own form."""
    raise NotImplementedError

  def update(self, batch: Any, priorities: np.ndarray) -> None:
    raise NotImplementedError

  def dataset(self, size: int) -> Iterator[Any]:
    raise NotImplementedError

  def transitions(self, batch: Any) -> check.Transitions:
    """Converts a batch for the check. This is never timed."""
    raise NotImplementedError

  def problems(self, batches: list[Any]) -> list[str]:
    found = [self.transitions(batch) for batch in batches]
    return check.problems(self.data, found, workloads.RELABELED)
