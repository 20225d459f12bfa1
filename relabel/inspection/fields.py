"""The type and range of each array, and the numbers in it that are none."""

import math
from typing import Any

import numpy as np

from relabel.episodes import nest
from relabel.formats.arrays import trajectories
from relabel.inspection import findings

# An agent learns from these. In the others, NaN often means "does not apply".
LEARNED = ('observation', 'action', 'reward', 'discount')


class Range:
  """The least, mean and greatest of the finite numbers that it is given."""

  def __init__(self) -> None:
    self._count, self._total = 0, 0.0
    self._ends: list[Any] = []

  def add(self, values: np.ndarray) -> None:
    if values.dtype.kind not in 'biu':
      finite = np.isfinite(values)
      values = values if finite.all() else values[finite]
    if values.size:
      kind = int if values.dtype.kind in 'biu' else float
      ends = [*self._ends, kind(values.min()), kind(values.max())]
      self._ends = [min(ends), max(ends)]
      self._count += values.size
      self._total += float(values.sum(dtype=float))

  def result(self) -> dict[str, Any]:
    """Returns `min`, `mean` and `max`, each None unless it is a number."""
    low, high = self._ends or (math.nan, math.nan)
    mean = self._total / self._count if self._count else math.nan
    values = {'min': low, 'mean': mean, 'max': high}
    return {k: v if math.isfinite(v) else None for k, v in values.items()}


class Fields:
  """Describes the arrays of chunks that have the same fields."""

  def __init__(self) -> None:
    self._specs: dict[str, dict[str, Any]] = {}
    self._ranges: dict[str, Range] = {}
    self._found: dict[tuple[str, str], findings.Finding] = {}

  def add(self, part: findings.Part) -> np.ndarray:
    """Returns [episodes], whether all that an agent learns from is finite."""
    episodes = part.episodes
    finite = np.ones(len(episodes), bool)
    for name, column in nest.named(trajectories.as_fields(episodes)).items():
      dtype = nest.type_name(column.dtype, ()).removesuffix('[]')
      self._specs[name] = {'dtype': dtype, 'shape': list(column.shape[1:])}
      span = self._ranges.setdefault(name, Range())
      if findings.is_real(column):
        span.add(column)
      if not np.can_cast(column.dtype, np.clongdouble) or (
        column.dtype.kind in 'biu' or np.isfinite(column).all()
      ):
        continue
      root = name.partition('/')[0]
      for kind, bad in (
        ('nan', np.isnan(column)),
        ('infinity', np.isinf(column)),
      ):
        rows = bad.reshape(len(column), -1).any(axis=1).nonzero()[0]
        frames = episodes.starts[rows] if root == 'facts' else rows
        self._finding(kind, name).add(part, frames)
        if root in LEARNED:
          finite[episodes.boundaries.searchsorted(frames)] = False
    return finite

  def specs(self) -> dict[str, dict[str, Any]]:
    return {
      name: {**spec, **self._ranges[name].result()}
      for name, spec in self._specs.items()
    }

  def found(self, *, learned: bool) -> list[findings.Finding]:
    """Returns the findings in the fields of `LEARNED`, or in the others."""
    return [
      finding
      for (name, _), finding in sorted(self._found.items())
      if (name.partition('/')[0] in LEARNED) == learned
    ]

  def _finding(self, kind: str, name: str) -> findings.Finding:
    message = f'{name} is {"NaN" if kind == "nan" else "infinite"}.'
    if name.partition('/')[0] in LEARNED:
      message += ' Repair or drop those episodes.'
    return self._found.setdefault(
      (name, kind), findings.Finding(kind, message, name)
    )
