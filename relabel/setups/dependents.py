"""Entries of an observation that depend on the goal, besides the goal's own."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from relabel.episodes import errors
from relabel.goals import layouts, offsets


@dataclasses.dataclass(frozen=True, eq=False)
class Dependent:
  """An entry that a new goal changes, but that a layout leaves stale.

  Attributes:
    key: The path of its array; None if the observation is one array.
    column: Its place on the last axis. For a stack, that is within one frame.
    weights: [goal size], what to add to it for a unit change of each entry of
      the flattened goal. None if it is no affine function of the goal.
    certain: False while the evidence could be a coincidence, as under one goal.
    kind: What it holds, in words for a message.
    whole: Whether it stands for its whole array, a copy of a goal too large to
      list by entry. `weights` is then [1].
  """

  key: str | None
  column: int
  weights: np.ndarray | None
  certain: bool = True
  kind: str = 'a function of the goal'
  whole: bool = False


def describe(dependents: Iterable[Dependent]) -> str:
  """Names entries, as in `observation[2:4] (an offset to the goal)`."""
  dependents, names = list(dependents), []
  for kind in dict.fromkeys(x.kind for x in dependents):
    for run in _runs(x for x in dependents if x.kind == kind):
      first, stop = run[0], run[-1].column + 1
      name = 'observation' + ('' if first.key is None else f'/{first.key}')
      if not first.whole:
        name += f'[{first.column}:{stop}]' if run[1:] else f'[{first.column}]'
      names.append(f'{name} ({kind})')
  if len(names) > 6:
    names[5:] = [f'{len(names) - 5} more']
  return ' and '.join(filter(None, [', '.join(names[:-1]), *names[-1:]]))


def following(
  layout: layouts.Layout, dependents: Sequence[Dependent]
) -> layouts.Layout:
  """Returns `layout` with an `OffsetLayout` for each run of the entries.

  Raises:
    InputError: If an entry is no affine function of the goal.
  """
  if others := [x for x in dependents if x.weights is None]:
    raise errors.InputError(
      f"A new goal would change {describe(others)}, which relabel can't work "
      'out. Pass a layout whose set_goal rewrites these entries: see "A layout" '
      'in the manual (docs/extending.md).'
    )
  if dependents and isinstance(layout, layouts.StackedLayout):
    stacked = copy.copy(layout)
    stacked.layout = following(layout.layout, dependents)
    return stacked
  for run in _runs(dependents):
    matrix = np.array([x.weights for x in run], float)
    matrix[np.abs(matrix) < 1e-6 * np.abs(matrix).max(1, keepdims=True)] = 0
    matrix = np.vectorize(rounded)(matrix)
    plain = np.array_equal(matrix, matrix[0, 0] * np.eye(matrix.shape[1]))
    layout = offsets.OffsetLayout(
      layout,
      run[0].column,
      key=run[0].key,
      scale=matrix[0, 0] if plain else matrix,
    )
  return layout


def rounded(scale: float) -> float:
  """Returns the short decimal that a measured scale stands for, if any."""
  short = float(f'{scale:.3g}')
  close = abs(short - scale) <= 2e-5 * abs(scale)
  return short if close else float(f'{scale:.7g}')


def _runs(dependents: Iterable[Dependent]) -> list[list[Dependent]]:
  """Groups the entries that lie side by side in one array."""
  ordered = sorted(dependents, key=lambda x: (x.key or '', x.column))
  groups = itertools.groupby(
    enumerate(ordered), lambda pair: (pair[1].key, pair[1].column - pair[0])
  )
  return [[x for _, x in group] for _, group in groups]
