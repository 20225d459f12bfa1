"""Learning curves with and without relabeling, three seeds each.

  python -m benchmarks.learning bits30 fetch_reach

A run stops once it reaches its target. Pictures go to docs/images.
"""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import app

from relabel.training import curves, tasks, trainer
from relabel.training import settings as settings_lib

_IMAGES = os.path.join(os.path.dirname(__file__), '..', 'docs', 'images')
_WITH_AND_WITHOUT = {
  'with relabeling': {'relabel': 'copies'},
  'without': {'relabel': 'none'},
}


class Benchmark(NamedTuple):
  """A task, the success to reach, and the settings of each variant."""

  make_task: Callable[[], tasks.Task]
  target: float
  settings: Mapping[str, Any]
  variants: Mapping[str, Mapping[str, Any]] = _WITH_AND_WITHOUT


_BENCHMARKS = {
  'bits30': Benchmark(
    lambda: tasks.bit_flipping(30),
    0.9,
    {'steps': 150_000, 'eval_every': 10_000},
  ),
  'fetch_reach': Benchmark(
    lambda: tasks.gymnasium('FetchReach-v4'),
    0.95,
    {'steps': 10_000, 'eval_every': 1_000},
  ),
  'tabletop': Benchmark(tasks.tabletop, 0.9, {}),
}


def learn(
  task: tasks.Task, settings: settings_lib.Settings, target: float
) -> curves.Curve:
  """Trains until an evaluation reaches `target`, or the steps run out."""
  curve = []
  for point in trainer.Trainer(task, settings).run():
    curve.append(point)
    if point.success >= target:
      break
  return curve


def compare(
  name: str, benchmark: Benchmark, seeds: Sequence[int] = (0, 1, 2)
) -> None:
  """Prints a line for each run, and draws them all in `name`.png."""
  task = benchmark.make_task()
  groups: dict[str, list[curves.Curve]] = {}
  for seed in seeds:
    for label, variant in benchmark.variants.items():
      changes = {**benchmark.settings, **variant, 'seed': seed}
      start = time.perf_counter()
      curve = learn(
        task, dataclasses.replace(task.settings, **changes), benchmark.target
      )
      print(
        f'{task.name}, {label}, seed {seed}: {curve[-1].success:.1%} at '
        f'{curve[-1].steps:,} steps, best {max(p.success for p in curve):.1%}, '
        f'{time.perf_counter() - start:.0f} s',
        flush=True,
      )
      groups.setdefault(label, []).append(curve)
      curves.plot(groups, task.name, os.path.join(_IMAGES, f'{name}.png'))


def main(argv: Sequence[str]) -> None:
  if unknown := set(argv[1:]) - set(_BENCHMARKS):
    raise app.UsageError(f'{unknown} is not among {", ".join(_BENCHMARKS)}.')
  tf.config.threading.set_intra_op_parallelism_threads(1)
  tf.config.threading.set_inter_op_parallelism_threads(1)
  for name in argv[1:] or _BENCHMARKS:
    compare(name, _BENCHMARKS[name])


if __name__ == '__main__':
  app.run(main)
