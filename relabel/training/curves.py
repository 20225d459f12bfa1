"""Learning curves, and their picture. Imports matplotlib on use."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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


def plot(groups: Mapping[str, Sequence[Curve]], title: str, path: str) -> None:
  """Writes a PNG with a line for each curve, and a colour for each group."""
  if not can_plot():
    raise errors.InputError(
      'Pictures need matplotlib. In a clone, run: pip install ".[plot]"'
    )
  from matplotlib import figure, ticker

  picture = figure.Figure(figsize=(6.4, 3.4), layout='constrained')
  axes = picture.subplots()
  for colour, (label, group) in enumerate(groups.items()):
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
