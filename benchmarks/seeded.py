"""The command line and the pictures of benchmarks that run for some seeds."""

import argparse
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib import figure

_IMAGES = pathlib.Path(__file__).parent.parent / 'docs' / 'images'


def panels(count: int) -> tuple[Any, list[Any]]:
  """Returns a figure, and its axes in a row."""
  picture = figure.Figure(figsize=(9.6, 3.4), layout='constrained')
  row = list(picture.subplots(1, count, squeeze=False)[0])
  for axes in row:
    axes.spines[['top', 'right']].set_visible(False)
    axes.grid(alpha=0.3)
  return picture, row


def main(
  about: str | None,
  benchmarks: Mapping[str, Callable[[Sequence[int]], Any]],
  prefix: str = '',
) -> None:
  """Runs the named benchmarks on one core, and saves the figure of each."""
  import tensorflow as tf

  parser = argparse.ArgumentParser(description=about)
  parser.add_argument('names', nargs='+', choices=benchmarks)
  parser.add_argument('--seeds', nargs='+', type=int, default=[0, 1, 2])
  parser.add_argument('--images', type=pathlib.Path, default=_IMAGES)
  options = parser.parse_args()
  options.images.mkdir(parents=True, exist_ok=True)
  tf.config.threading.set_intra_op_parallelism_threads(1)
  tf.config.threading.set_inter_op_parallelism_threads(1)
  for name in options.names:
    picture = benchmarks[name](options.seeds)
    lines = {
      label: line
      for axes in picture.axes
      for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    picture.legend(
      lines.values(),
      lines.keys(),
      loc='outside lower center',
      ncols=len(lines),
      frameon=False,
    )
    picture.savefig(options.images / f'{prefix}{name}.png', dpi=100)
