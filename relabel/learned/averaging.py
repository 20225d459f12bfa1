"""Lets a network answer with the average of its recent weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

# In the long run, each update makes up this share of the average.
_SHARE = 1 / 500


class Average:
  """Keeps variables at their moving average, except while they are trained.

  Update n makes up 4 / (n + 3) of the average, but at least `_SHARE`, so the
  first weights are soon forgotten.

  Args:
    variables: A network's. Only those that hold floats are averaged.
  """

  def __init__(self, variables: Sequence[Any]) -> None:
    self._variables = [x for x in variables if x.dtype.is_floating]
    self._count = 0
    self._means = self._read()
    # The trained weights minus their average. Keeping the difference lets
    # training go on from any weights that were assigned in the meantime.
    self._leads = [np.zeros_like(mean) for mean in self._means]

  @contextlib.contextmanager
  def training(self) -> Iterator[None]:
    """Gives the variables their trained values, and afterwards the average."""
    self._means = self._read()
    for variable, lead in zip(self._variables, self._leads, strict=True):
      variable.assign_add(lead)
    try:
      yield
    finally:
      for index, value in enumerate(self._read()):
        self._leads[index] = value - self._means[index]
        self._variables[index].assign(self._means[index])

  def add(self) -> None:
    """Counts the present weights in. Call it after each update."""
    self._count += 1
    share = max(_SHARE, 4 / (self._count + 3))
    for mean, value in zip(self._means, self._read(), strict=True):
      mean += share * (value - mean)

  def _read(self) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in self._variables]
