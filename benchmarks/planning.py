"""Dynamics and planners: on `envs.Payload`, and on EARL's tabletop data.

  python -m benchmarks.planning payload planners
  RELABEL_DATA=... python -m benchmarks.planning earl

Pictures go to docs/images.
"""

import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import relabel
from benchmarks import measure, seeded
from relabel import envs, learned, planning
from relabel.learned import fitting
from relabel.planning import reports

# isort: split
import tensorflow as tf
from tf_agents.policies import random_py_policy
from tf_agents.trajectories import time_step

_LENGTHS = (0.2, 0.3, 0.45, 0.7, 1.0, 1.5)
_UNSEEN = (0.25, 0.55, 1.25)
_EPISODES, _STEPS, _HORIZON = 10, 100, 5
_SPECS = envs.Payload().time_step_spec(), envs.Payload().action_spec()
# A figure of eight, 1.2 by 0.6 metres, flown in 40 steps.
_ANGLES = np.arange(_STEPS + _HORIZON + 1)[:, None] * np.pi / 20
_PATH = (np.sin(_ANGLES * [1, 2]) * [0.6, 0.3]).astype(np.float32)
# The uses of a seed.
_TRAINING, _TRACKING, _PLANNING = range(3)


def _fly(policy: Any, length: float, *seed: int) -> relabel.Episodes:
  seeds = np.random.default_rng(seed).integers(2**31, size=_EPISODES).tolist()
  drones = [envs.Payload(length=length, seed=each) for each in seeds]
  return learned.collect(policy, drones, _EPISODES)


def _random_flights(seed: int, use: int) -> relabel.Episodes:
  policy = random_py_policy.RandomPyPolicy(*_SPECS, seed=10 * seed + use)
  return relabel.Episodes.concatenate(
    _fly(policy, length, seed, use, task).replace(
      facts={'task': np.full(_EPISODES, task)}
    )
    for task, length in enumerate(_LENGTHS)
  ).renumbered()


@functools.cache
def _model(seed: int, history: int, latent_size: int) -> planning.Dynamics:
  model = planning.Dynamics(
    layout=relabel.ConcatLayout(2),
    history=history,
    latent_size=latent_size,
    seed=seed,
  )
  model.fit(_random_flights(seed, _TRAINING), held_out=0)
  return model


def _ahead(_: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
  return tf.gather(_PATH, time[:, None] + 1 + tf.range(_HORIZON))


def _track(policy: Any, seed: int) -> tuple[np.ndarray, list[relabel.Episodes]]:
  """Returns the mean distance from the path, and flights, for each length."""
  flights = [
    _fly(policy, length, seed, _TRACKING, index)
    for index, length in enumerate(_UNSEEN)
  ]
  places = np.reshape(
    [each.observation[:, :2] for each in flights],
    (len(_UNSEEN), _EPISODES, _STEPS + 1, 2),
  )
  gaps = places[:, :, 1:] - _PATH[1 : _STEPS + 1]
  return np.linalg.norm(gaps, axis=-1).mean(axis=(1, 2)), flights


def payload(seeds: Sequence[int]) -> Any:
  picture, (order, *panels) = seeded.panels(3)
  for panel, history in zip(panels, (10, 0), strict=True):
    for seed in seeds:
      errors = []
      for size in (1, 0):
        model = _model(seed, history, size)
        policy = planning.CrossEntropyMethod(
          model, *_SPECS, goal=_ahead, seed=seed
        )
        error, flights = _track(policy, seed)
        errors.append(error)
        label = ('inferred latent', 'no latent')[1 - size]
        panel.plot(_UNSEEN, 100 * error, f'C{1 - size}.-', label=label)
        if size:
          _show_latents(order, model, flights, history)
      ours, plain = errors
      print(
        f'history {history}, seed {seed}: error {ours.mean():.4f} against '
        f'{plain.mean():.4f}, {1 - ours.mean() / plain.mean():.1%} less; by '
        f'length {(100 * (1 - ours / plain)).round(1)}',
        flush=True,
      )
    panel.set(
      title=f'Tracking error, history {history}',
      xlabel='Unseen length (m)',
      ylabel='cm',
      ylim=(0, None),
      xticks=_UNSEEN,
    )
  order.set(title='Latents, history 10', xlabel='Length (m)')
  return picture


def _show_latents(
  axes: Any,
  model: planning.Dynamics,
  flights: list[relabel.Episodes],
  history: int,
) -> None:
  known = np.array([latent.mean[0] for latent in model.latents.values()])
  inferred = np.array(
    [
      model.infer(planning.Windows(each)[_STEPS - 1 :: _STEPS]).mean.mean()
      for each in flights
    ]
  )
  sign = np.sign(known[-1] - known[0])  # A latent's sign is arbitrary.
  both = np.r_[known, inferred][np.argsort([*_LENGTHS, *_UNSEEN])]
  print(
    f'latents {known.round(2)}, in order: {all(sign * np.diff(known) > 0)}; '
    f'with the inferred {inferred.round(2)}: {all(sign * np.diff(both) > 0)}'
  )
  if history:
    axes.plot(_LENGTHS, sign * known, 'C2.-', label='learned')
    axes.plot(_UNSEEN, sign * inferred, 'C0x', label='inferred')


def planners(seeds: Sequence[int]) -> Any:
  picture, (costs, speed) = seeded.panels(2)
  budgets = (60, 150, 600)
  for seed in seeds:
    model = _model(seed, 10, 1)
    flights = _random_flights(seed, _PLANNING)
    starts = planning.Windows(flights, _HORIZON).sample(500, seed=seed)
    path = starts.next_observations[..., :2]  # So each goal can be reached.
    curves: dict[str, list[float]] = {}
    for budget in budgets:
      policies = {
        'cross-entropy method': planning.CrossEntropyMethod(
          model, *_SPECS, population=budget // 3, elites=budget // 15, seed=seed
        ),
        'random shooting': planning.RandomShooting(
          model, *_SPECS, population=budget, seed=seed
        ),
      }
      for name, policy in policies.items():
        cost = policy.plan(starts, path).cost.mean()
        curves.setdefault(name, []).append(cost)
    for colour, (name, curve) in enumerate(curves.items()):
      print(f'seed {seed}, {name}, {budgets}: costs {np.round(curve, 3)}')
      costs.plot(budgets, curve, f'C{colour}.-', label=name)
    for index, make in enumerate(
      (planning.CrossEntropyMethod, planning.RandomShooting)
    ):
      compiled, eager = _milliseconds(make(model, *_SPECS, seed=seed))
      print(
        f'seed {seed}, {make.__name__}: {compiled:.2f} ms against {eager:.1f} '
        f'eagerly, a share of {compiled / eager:.3f}',
        flush=True,
      )
      speed.plot(['eager', 'compiled'], [eager, compiled], f'C{index}.-')
  costs.set(
    title='Mean cost of a plan', xlabel='Sequences tried', ylim=(0, None)
  )
  speed.set(title='Milliseconds for one action', ylim=(0, None))
  return picture


def _milliseconds(policy: Any) -> tuple[float, float]:
  """Times `action` for one state, as it is and with no graph."""
  now = time_step.transition(tf.zeros((1, 8)), tf.zeros(1))
  state = policy.action(now, policy.get_initial_state(1)).state

  def act(eagerly: bool) -> None:
    tf.config.run_functions_eagerly(eagerly)
    policy.action(now, state).action.numpy()
    tf.config.run_functions_eagerly(False)

  seconds = measure.interleaved(
    {'compiled': lambda: act(False), 'eager': lambda: act(True)}, rounds=25
  )
  return 1000 * seconds['compiled'], 1000 * seconds['eager']


def earl(seeds: Sequence[int]) -> Any:
  folder = pathlib.Path(os.environ.get('RELABEL_DATA', '')) / 'earl'
  if not (paths := sorted(folder.glob('*.pkl'))):
    raise SystemExit('Set RELABEL_DATA to the folder that holds earl/.')
  picture, panels = seeded.panels(len(paths))
  ahead = range(1, _HORIZON + 1)
  for panel, path in zip(panels, paths, strict=True):
    episodes = relabel.load(path)
    for seed in seeds:
      train, held = fitting.split(episodes, 0.25, np.random.default_rng(seed))
      model = planning.Dynamics(seed=seed)
      model.fit(train, held_out=0)
      result = reports.predictions(model, planning.Windows(held, _HORIZON))
      error, still = result['error'], result['no_change_error']
      print(
        f'{path.name}, seed {seed}: {error[-1] / still[-1]:.3f}', flush=True
      )
      panel.plot(ahead, error, 'C0.-', label='model')
      panel.plot(ahead, still, 'C1.-', label='no change')
    panel.set(
      title=path.stem, xlabel='Steps ahead', xticks=ahead, ylim=(0, None)
    )
  panels[0].set(ylabel='Mean Euclidean error')
  return picture


if __name__ == '__main__':
  seeded.main(
    __doc__,
    {'payload': payload, 'planners': planners, 'earl': earl},
    'planning_',
  )
