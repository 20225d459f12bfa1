"""How the cost of `Preset` grows with its goals, for the same output."""

import functools
from collections.abc import Sequence

import numpy as np
from absl import app

import relabel
from benchmarks import measure

_GOALS = (2_000, 20_000, 100_000)


def _relabel(goals: np.ndarray, episodes: relabel.Episodes) -> None:
  """Includes making the strategy, which sorts its goals."""
  hindsight = relabel.Hindsight(
    relabel.ConcatLayout(6), relabel.SparseReward(0.2), relabel.Preset(goals)
  )
  assert len(relabel.apply(hindsight, episodes, seed=0)) == 6 * len(episodes)


def main(argv: Sequence[str]) -> None:
  del argv
  goals = np.random.default_rng(0).normal(size=(max(_GOALS), 6)) + 100
  for count in (2_000, 20_000):
    episodes = measure.walks(count, 50)
    seconds = measure.interleaved(
      {
        f'{n:,}': functools.partial(_relabel, goals[:n], episodes)
        for n in _GOALS
      }
    )
    for name, time in seconds.items():
      ratio = time / seconds[f'{_GOALS[0]:,}']
      print(f'{count:,} episodes, {name} goals: {time:.3f} s, {ratio:.2f} x')


if __name__ == '__main__':
  app.run(main)
