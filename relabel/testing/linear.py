"""Episodes of a linear system, for tests of dynamics and planners."""

import functools

import numpy as np

import relabel
from relabel.episodes import assembly

LAYOUT = relabel.ConcatLayout(2)
# For each task, how far an action moves the state.
GAINS = {4: 0.1, 7: 0.2, 9: 0.4}


def episodes(gains=GAINS, count=8, steps=20, seed=0):
  """Returns random walks with observations [x, y | goal], for each task."""
  random = np.random.default_rng(seed)
  total = count * len(gains)
  gain = np.repeat(list(gains.values()), count)[:, None, None]
  action = random.uniform(-1, 1, (total, steps, 2))
  moves = gain * action + random.normal(0, 0.002, action.shape)
  start, goal = random.uniform(-1, 1, (2, total, 1, 2))
  state = np.concatenate([start, moves], axis=1).cumsum(axis=1)
  observation = np.concatenate([state, goal.repeat(steps + 1, 1)], axis=-1)
  result = assembly.from_steps(
    np.full(total, steps),
    observation=observation.reshape(-1, 4).astype(np.float32),
    action=action.reshape(-1, 2).astype(np.float32),
    reward=np.zeros(total * steps, np.float32),
  )
  return result.replace(facts={'task': np.repeat(list(gains), count)})


@functools.cache
def model():
  """Returns dynamics that were fitted to `episodes()`. Don't change them."""
  result = relabel.planning.Dynamics(
    layout=LAYOUT, history=2, recent=6, learning_rate=3e-3, seed=0
  )
  result.fit(episodes(count=50), steps=1000, held_out=0)
  return result
