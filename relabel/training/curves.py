"""Learning curves, and their picture. Imports matplotlib on use."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relabel.episodes import errors
from relabel.formats import atomic


class Point(NamedTuple):
  """One evaluation: after how many steps, and its means over episodes."""

  steps: int
  success: float
  episode_return: float


Curve = list[Point]


def can_plot() -> bool:
  return importlib.util.find_spec('matplotlib') is not None


def spread(group: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
  """Returns the steps [N] of all evaluations, and the success [curves, N].

  A curve is interpolated between its evaluations. One that ended early keeps
  its last success, so that the mean doesn't fall when a solved run stops.
  """
  steps = np.unique([point.steps for curve in group for point in curve])
  columns = (np.array(curve).T for curve in group)
  return steps, np.array([np.interp(steps, x, y) for x, y, _ in columns])


def plot(
  groups: Mapping[str, Sequence[Curve]],
  title: str,
  path: str,
  *,
  mean: bool = False,
) -> None:
  """Writes a PNG with a colour for each group of curves.

  Each curve gets a line, or with `mean`, each group gets its mean and range.
  """
  if not can_plot():
    raise errors.InputError(
      'Pictures need matplotlib. In a clone, run: pip install ".[plot]"'
    )
  from matplotlib import figure, ticker

  picture = figure.Figure(figsize=(6.4, 3.4), layout='constrained')
  axes = picture.subplots()
  for colour, (label, group) in enumerate(groups.items()):
    if mean:
      steps, success = spread(group)
      axes.plot(steps, success.mean(0), f'C{colour}.-', label=label)
      low, high = success.min(0), success.max(0)
      axes.fill_between(steps, low, high, color=f'C{colour}', alpha=0.2, lw=0)
      continue
    for index, curve in enumerate(group):
      axes.plot(
        [point.steps for point in curve],
        [point.success for point in curve],
        f'C{colour}.-',
        alpha=0.8,
        label=None if index else label,
      )
  axes.set(title=title, xlabel='Environment steps', ylabel='Success')
  axes.margins(x=0.1)  # Room for the last label.
  axes.set(xlim=(0, None), ylim=(-0.03, 1.03))
  axes.xaxis.set_major_formatter(ticker.StrMethodFormatter('{x:,.0f}'))
  axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
  axes.spines[['top', 'right']].set_visible(False)
  axes.grid(alpha=0.3)
  axes.legend(frameon=False)
  with atomic.replacing(path, overwrite=True) as draft:
    picture.savefig(draft, format='png', dpi=100)
