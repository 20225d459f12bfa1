"""Agents that learn `envs.Homing` from demonstrations alone.

  python -m benchmarks.imitation gail third_person

Pictures go to docs/images.
"""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import relabel
from benchmarks import seeded
from relabel import envs, learned
from relabel.learned import fitting
from relabel.training import agents, settings

# isort: split
import tensorflow as tf

_DEMONSTRATIONS = 64
_TEST_EPISODES = 96
_GAP = 'True return: 0 is random, 1 the expert'
_AGENT = dataclasses.replace(
  settings.bit_flipping(15), hidden=(64, 64), gamma=0.9, epsilon=0.2, updates=50
)
# The uses of a seed.
_EXPERT, _FAILURES, _GOOD, _BAD, _TRAINING, _TEST = range(6)


class _Panel(NamedTuple):
  """A plot of a measure, with a line for each run and a colour a group."""

  title: str
  groups: Mapping[str, Sequence[Mapping[str, Sequence[float]]]]
  y: str
  target: float | None = None


def _image(env: Any) -> dict[str, np.ndarray]:
  return {'image': env.render()}


def _envs(seed: int, use: int, domain: str = 'novice') -> list[Any]:
  first = 1000 * seed + 100 * use
  return [envs.Homing(domain=domain, seed=first + row) for row in range(32)]


def _scripted(
  seed: int, use: int, domain: str, noise: float, count: int
) -> relabel.Episodes:
  policy = envs.HomingDemonstrator(noise=noise, seed=10 * seed + use)
  return learned.collect(policy, _envs(seed, use, domain), count, extras=_image)


def _returns(episodes: relabel.Episodes) -> np.ndarray:
  return np.add.reduceat(episodes.reward, episodes.starts)


def _true_return(policy: Any, seed: int) -> float:
  """Every policy meets the same starts, none of which it was trained on."""
  episodes = learned.collect(policy, _envs(seed, _TEST), _TEST_EPISODES)
  return float(_returns(episodes).mean())


def _train(
  seed: int, model: Any, fit: Any, judge: Any = dict, **options: Any
) -> dict[str, list[float]]:
  """Trains DQN, prints the outcome, and returns what each round measured."""
  start = time.perf_counter()
  low, high = (
    _true_return(envs.HomingDemonstrator(noise=noise, seed=seed), seed)
    for noise in (1, 0)
  )
  tf.keras.utils.set_random_seed(seed)
  novices = _envs(seed, _TRAINING)
  inputs = envs.GoalInputs(novices[0].observation_spec())
  agent = agents.build(novices[0], inputs, _AGENT)
  rows = []
  for result in learned.imitate(
    agent, novices, model, fit, seed=seed, **options
  ):
    true = _true_return(agent.policy, seed)
    rows.append(
      {
        'steps': result.steps,
        'learned': result.learned_return,
        'true': true,
        'gap': (true - low) / (high - low),
        **judge(),
      }
    )
  last = ', '.join(f'{name} {value:.5g}' for name, value in rows[-1].items())
  print(
    f'seed {seed}: random {low:.2f}, expert {high:.2f}, {last}, '
    f'{time.perf_counter() - start:.0f} s',
    flush=True,
  )
  return {name: [row[name] for row in rows] for name in rows[0]}


def gail(seeds: Sequence[int]) -> Any:
  runs = []
  for seed in seeds:
    expert = _scripted(seed, _EXPERT, 'novice', 0, _DEMONSTRATIONS)
    model = learned.Discriminator(seed=seed)
    fit = functools.partial(model.fit, expert=expert, steps=50, held_out=0)
    print('GAIL', end=', ')
    runs.append(_train(seed, model, fit, rounds=30, keep=1000))
  return _plot(
    _Panel(_GAP, {'GAIL': runs}, 'gap', 0.8),
    _Panel('Learned return', {'GAIL': runs}, 'learned'),
  )


def third_person(seeds: Sequence[int]) -> Any:
  """Trains agents, and has each round's reward rank unseen episodes."""
  runs = []
  for seed in seeds:
    expert = _scripted(seed, _EXPERT, 'expert', 0, _DEMONSTRATIONS)
    failures = _scripted(seed, _FAILURES, 'expert', 1, _DEMONSTRATIONS)
    good = _scripted(seed, _GOOD, 'novice', 0, _TEST_EPISODES)
    bad = _scripted(seed, _BAD, 'novice', 1, _TEST_EPISODES)
    model = learned.ThirdPersonDiscriminator(seed=seed)
    fit = functools.partial(
      model.fit, expert=expert, failures=failures, held_out=0
    )
    judge = functools.partial(_ranking, model, good, bad)
    print('Third person', end=', ')
    run = _train(
      seed,
      model,
      fit,
      judge,
      rounds=30,
      keep=1000,
      extras=_image,
      standardize=True,
    )
    runs.append(run)
    last = run['true'][-10:]
    print(
      f'  auc: mean {np.mean(run["auc"]):.3f}, least {min(run["auc"]):.3f}; '
      f'true in the last 10 rounds: mean {np.mean(last):.2f}, '
      f'least {min(last):.2f}',
      flush=True,
    )
  groups = {'Third person': runs}
  return _plot(
    _Panel(_GAP, groups, 'gap', 0.75),
    _Panel("Area under ROC, in the novice's domain", groups, 'auc'),
  )


def _ranking(
  model: Any, good: relabel.Episodes, bad: relabel.Episodes
) -> dict[str, float]:
  scored = [relabel.apply(relabel.Rescore(model), each) for each in (good, bad)]
  return {'auc': fitting.area_under_roc(*map(_returns, scored))}


def _plot(*panels: _Panel) -> Any:
  picture, row = seeded.panels(len(panels))
  for axes, panel in zip(row, panels, strict=True):
    for colour, (label, runs) in enumerate(panel.groups.items()):
      for index, run in enumerate(runs):
        axes.plot(
          run['steps'],
          run[panel.y],
          f'C{colour}.-',
          alpha=0.7,
          label=None if index else label,
        )
    if panel.target is not None:
      axes.axhline(panel.target, color='gray', linestyle='--', label='target')
    axes.set_title(panel.title, fontsize=10)
    axes.set(xlabel='Steps', xlim=(0, None))
    if panel.y != 'learned':
      axes.set_ylim(-0.05, 1.05)
  return picture


if __name__ == '__main__':
  seeded.main(__doc__, {'gail': gail, 'third_person': third_person})
