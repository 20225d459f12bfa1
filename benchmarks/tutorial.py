"""Draws the tutorial's curves by running the page's own code with three seeds.

python -m benchmarks.tutorial
"""

import math
import pathlib
import re
from typing import Any

from relabel.training import curves

_DOCS = pathlib.Path(__file__).absolute().parent.parent / 'docs'


def main() -> None:
  text = (_DOCS / 'tutorial.md').read_text('utf-8')
  page: dict[str, Any] = {}
  for block in re.findall(r'^```python\n(.*?)^```$', text, re.M | re.S):
    exec(block, page)  # This trains with seed 0.

  groups: dict[str, list[curves.Curve]] = {}
  for label, connect, first in [
    ('with relabeling', page['relabeled'], page['after']),
    ('without', page['stock'], page['before']),
  ]:
    runs = [first, *(page['train'](connect, seed) for seed in (1, 2))]
    groups[label] = [
      [curves.Point(steps, success, math.nan) for steps, success in run.items()]
      for run in runs
    ]
  for label, group in groups.items():
    for seed, curve in enumerate(group):
      print(
        f'{label}, seed {seed}: {curve[-1].success:.0%} at {curve[-1].steps:,} '
        f'steps, best {max(point.success for point in curve):.0%}'
      )
  curves.plot(groups, '15 bits, DQN', str(_DOCS / 'images' / 'tutorial.png'))


if __name__ == '__main__':
  main()
