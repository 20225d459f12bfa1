"""Whether imagined episodes help SAC on `envs.Tabletop`.

  python -m benchmarks.imagination tabletop

The picture goes to docs/images.
"""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import relabel
from benchmarks import seeded
from relabel import planning
from relabel.training import curves, tasks, trainer

# isort: split
import tensorflow as tf

_STEPS, _ROUND = 30_000, 2000
# What each round adds: updates of the model, and rollouts of 5 steps.
_UPDATES, _ROLLOUTS = 1000, 1000


def _exact(observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
  """The task's own dynamics, which show what a perfect model would bring."""
  mug, hand, goal = tf.split(observation, 3, axis=1)
  move = 0.15 * tf.clip_by_value(action, -1, 1)
  holds = tf.norm(mug - hand, axis=1, keepdims=True) <= 0.25
  after = [tf.where(holds, mug + move, mug), hand + move, goal]
  return tf.clip_by_value(tf.concat(after, axis=1), -1, 1)


def _train(seed: int, way: str) -> Iterator[curves.Point]:
  """Runs `relabel-train`'s loop. All ways have the same updates of SAC."""
  task, real = tasks.tabletop(), []
  hindsight: Any = task.transform

  def record(episodes: relabel.Episodes, _: Any) -> Iterator[relabel.Episodes]:
    real.append(episodes[~episodes.facts['imagined']])
    yield episodes

  transform: Any = relabel.Chain(record, hindsight)
  run = trainer.Trainer(
    dataclasses.replace(task, transform=transform),
    dataclasses.replace(
      task.settings, seed=seed, steps=_STEPS, eval_every=_ROUND
    ),
  )
  model = planning.Dynamics(layout=task.layout, history=0, seed=seed)
  for point in run.run():
    yield point
    if way != 'no imagination' and point.steps < _STEPS:
      episodes = relabel.Episodes.concatenate(real)
      if way == 'learned model':
        model.fit(episodes, steps=_UPDATES, held_out=0)
      imagined = planning.imagine(
        model if way == 'learned model' else _exact,
        episodes,
        _ROLLOUTS,
        policy=run.agent.collect_policy,
        reward=hindsight.reward,
        layout=task.layout,
        terminate=True,
        seed=seed * _STEPS + point.steps,
      )
      run.observer.add(imagined)


def tabletop(seeds: Sequence[int]) -> Any:
  picture, (axes,) = seeded.panels(1)
  for seed in seeds:
    for colour, label in enumerate(
      ('learned model', 'exact dynamics', 'no imagination')
    ):
      start = time.perf_counter()
      steps, success = np.transpose([x[:2] for x in _train(seed, label)])
      axes.plot(steps, success, f'C{colour}.-', alpha=0.7, label=label)
      print(
        f'seed {seed}, {label}: success {success.round(2).tolist()}, mean '
        f'{success.mean():.3f}, {time.perf_counter() - start:.0f} s',
        flush=True,
      )
  axes.set(title='Success of SAC', xlabel='Real steps', ylim=(-0.05, 1.05))
  return picture


if __name__ == '__main__':
  seeded.main(__doc__, {'tabletop': tabletop}, 'imagination_')
