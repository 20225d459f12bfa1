"""Runs the audit over sound files, of which it should have nothing to say.

The files are those under $RELABEL_DATA. `benchmarks.environments` does the same
for environments. The exit status is 1 after a finding.
"""

import os
import pathlib
import sys
import warnings
from collections.abc import Iterator

import numpy as np

import relabel
from relabel.episodes import nest
from relabel.testing import data

_NOT_DATA = ('', '.md', '.csv', '.spec', '.txt', '.json')


def _files(folder: pathlib.Path) -> Iterator[pathlib.Path]:
  for path in sorted(folder.glob('*/*')):
    if path.parent.name == 'minari':
      yield from path.glob('*')
    elif path.is_dir() or path.suffix not in _NOT_DATA:
      yield path


def _findings(path: pathlib.Path) -> list[str]:
  """Returns the findings for all episodes at once, and for one at a time."""
  episodes = relabel.load(path)[:64]
  layout: relabel.Layout = relabel.DictLayout()
  reward, terminate = relabel.SparseReward(0.05), None
  stages: list[relabel.Transform] = []
  if path.parent.name == 'earl':
    layout, reward = (
      relabel.ConcatLayout(6),
      relabel.SparseReward(0.2, range(4)),
    )
  elif path.parent.name == 'fetch':
    terminate = False
  else:  # The others hold no goal.
    key = None
    if not isinstance(episodes.observation, np.ndarray):
      arrays = nest.named(episodes.observation).items()
      key = next(name for name, x in arrays if x.dtype.kind == 'f')
    stages = [relabel.AddGoal(key), relabel.Rescore(reward, layout=layout)]
  with data.caught() as warned:
    for source in ([episodes], list(episodes)):
      hindsight = relabel.Hindsight(
        layout, reward, relabel.Final(), terminate=terminate, audit='warn'
      )
      relabel.apply(relabel.Chain(*stages, hindsight), source)
  return warned


def main() -> int:
  warnings.simplefilter('ignore')
  silent = loud = 0
  for path in _files(pathlib.Path(os.environ['RELABEL_DATA'])):
    try:
      warned = _findings(path)
    except relabel.InputError as error:
      print(f'{path}: not run: {error!s:.120}', flush=True)
      continue
    print(f'{path}: {warned[0] if warned else "silent"}', flush=True)
    silent, loud = silent + (not warned), loud + bool(warned)
  print(f'{silent} files were silent, and {loud} were not.')
  return int(loud > 0)


if __name__ == '__main__':
  sys.exit(main())
