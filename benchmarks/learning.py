"""Learning curves with and without relabeling.

  python -m benchmarks.learning bits30 fetch_reach
  python -m benchmarks.learning bits50 --seeds=0
  python -m benchmarks.learning fetch_push fetch_pick
  python -m benchmarks.learning panda_push panda_pick point_maze parking

A run stops once it reaches its target. Pictures go to docs/images.
"""

import dataclasses
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import app, flags

from examples import fetch_demonstrations
from relabel.formats import files
from relabel.training import curves, tasks, trainer
from relabel.training import settings as settings_lib

_SEEDS = flags.DEFINE_list('seeds', '0,1,2', 'Each variant runs once a seed.')
_IMAGES = flags.DEFINE_string(
  'images',
  os.path.join(os.path.dirname(__file__), '..', 'docs', 'images'),
  'The folder for the pictures.',
)
_WITH_AND_WITHOUT = {
  'with relabeling': {'relabel': 'copies'},
  'without': {'relabel': 'none'},
}


class Benchmark(NamedTuple):
  """What to run, and when to stop.

  Attributes:
    make_task: Returns the task.
    target: The success to reach.
    settings: What differs from the task's own settings.
    variants: Further differences, by their label in the picture.
    hold: How many evaluations in a row must reach the target.
    minutes: A run that has taken this long ends at its next evaluation.
  """

  make_task: Callable[[], tasks.Task]
  target: float
  settings: Mapping[str, Any]
  variants: Mapping[str, Mapping[str, Any]] = _WITH_AND_WITHOUT
  hold: int = 1
  minutes: float = 30


def _as_shipped(name: str) -> Benchmark:
  """Trains to 90% with the recipe that `relabel-train` chooses."""
  return Benchmark(
    lambda: tasks.gymnasium(name), 0.9, {}, {'relabel-train': {}}
  )


_BENCHMARKS = {
  'bits30': Benchmark(
    lambda: tasks.bit_flipping(30),
    0.9,
    {'steps': 150_000, 'eval_every': 10_000},
  ),
  'bits50': Benchmark(
    lambda: tasks.bit_flipping(50),
    0.9,
    {'steps': 5_000_000, 'eval_episodes': 500},
    {'relabeled at sample time': {'relabel': 'samples'}},
    hold=3,
  ),
  'fetch_reach': Benchmark(
    lambda: tasks.gymnasium('FetchReach-v4'),
    0.95,
    {'steps': 20_000, 'eval_every': 1_000},
  ),
  'tabletop': Benchmark(tasks.tabletop, 0.9, {}),
  'fetch_push': _as_shipped('FetchPush-v4'),
  'fetch_pick': Benchmark(
    lambda: tasks.gymnasium('FetchPickAndPlace-v4'),
    0.9,
    {},
    {'without': {}, 'with demonstrations': {'demonstrations': 'scripted.npz'}},
  ),
  'fetch_slide': Benchmark(
    lambda: tasks.gymnasium('FetchSlide-v4'),
    math.inf,
    {},
    {'relabel-train': {}},
    minutes=math.inf,
  ),
  'panda_push': _as_shipped('PandaPush-v3'),
  'panda_pick': _as_shipped('PandaPickAndPlace-v3'),
  'point_maze': _as_shipped('PointMaze_UMaze-v3'),
  'parking': _as_shipped('parking-v0'),
}


def learn(
  task: tasks.Task, settings: settings_lib.Settings, benchmark: Benchmark
) -> curves.Curve:
  """Trains until enough evaluations in a row reach the target, if they do."""
  curve, target, hold = [], benchmark.target, benchmark.hold
  start = time.perf_counter()
  for point in trainer.Trainer(task, settings).run():
    curve.append(point)
    seconds = time.perf_counter() - start
    print(
      f'{point.steps:>11,} steps  {point.success:6.1%}  {seconds:4.0f} s',
      file=sys.stderr,
    )
    held = sum(each.success >= target for each in curve[-hold:])
    if held == hold or seconds >= 60 * benchmark.minutes:
      break
  return curve


def compare(
  name: str, benchmark: Benchmark, seeds: Sequence[int], images: str
) -> None:
  """Prints a line for each run, and draws them all in `images`/`name`.png."""
  task = benchmark.make_task()
  groups: dict[str, list[curves.Curve]] = {}
  for seed in seeds:
    for label, variant in benchmark.variants.items():
      changes = {**benchmark.settings, **variant, 'seed': seed}
      with tempfile.TemporaryDirectory() as folder:
        if file := changes.get('demonstrations'):
          changes['demonstrations'] = path = os.path.join(folder, file)
          files.save(fetch_demonstrations.record(100, seed), path)
        settings = dataclasses.replace(task.settings, **changes)
        start = time.perf_counter()
        curve = learn(task, settings, benchmark)
      print(
        f'{task.name}, {label}, seed {seed}: {curve[-1].success:.1%} at '
        f'{curve[-1].steps:,} steps, best {max(p.success for p in curve):.1%}, '
        f'{time.perf_counter() - start:.0f} s',
        flush=True,
      )
      groups.setdefault(label, []).append(curve)
      curves.plot(groups, task.name, os.path.join(images, f'{name}.png'))


def main(argv: Sequence[str]) -> None:
  if unknown := set(argv[1:]) - set(_BENCHMARKS):
    raise app.UsageError(f'{unknown} is not among {", ".join(_BENCHMARKS)}.')
  if not all(seed.isdecimal() for seed in _SEEDS.value):
    raise app.UsageError('--seeds must be whole numbers, as in 0,1,2.')
  seeds = [int(seed) for seed in _SEEDS.value]
  os.makedirs(_IMAGES.value, exist_ok=True)
  tf.config.threading.set_intra_op_parallelism_threads(1)
  tf.config.threading.set_inter_op_parallelism_threads(1)
  for name in argv[1:] or _BENCHMARKS:
    compare(name, _BENCHMARKS[name], seeds, _IMAGES.value)


if __name__ == '__main__':
  app.run(main)
