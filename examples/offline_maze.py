"""Goal-conditioned behavioural cloning on PointMaze, from undirected play.

python -m examples.offline_maze
"""

import relabel  # isort: skip (It must come before TensorFlow.)

import tempfile
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

MAZE = 'gymnasium_robotics:PointMaze_UMaze-v3'


def record(path: str, episodes: int, seed: int) -> None:
  """Saves play in which each action is random, and is held for ten steps."""
  env, random = gymnasium.make(MAZE), np.random.default_rng(seed)
  rows = []
  for episode in range(episodes):
    seen, _ = env.reset(seed=1000 * seed + episode)
    for turn in range(30):
      action = random.choice([-1.0, 1.0], 2)
      rows.append((seen['observation'], action, turn == 29))
      for _ in range(10):
        seen, *_ = env.step(action)
  observations, actions, timeouts = zip(*rows, strict=True)
  np.savez(path, observations=observations, actions=actions, timeouts=timeouts)


def clone(path: str, updates: int, seed: int) -> Any:
  """Returns a network from [state | goal position] to the action."""
  tf.keras.utils.set_random_seed(seed)
  hidden = [tf.keras.layers.Dense(128, 'relu') for _ in range(2)]
  network = tf.keras.Sequential([*hidden, tf.keras.layers.Dense(2)])
  network.compile('adam', 'mse')
  goals = {'actor': relabel.Future(gamma=0.9)}
  sampler = relabel.GoalSampler(path, goals, batch_size=1024, seed=seed)
  pairs = (
    (np.hstack([x.observation, x.goals['actor'].observation[:, :2]]), x.action)
    for x in sampler
  )
  network.fit(pairs, steps_per_epoch=updates, verbose=0)
  return network


def success(network: Any, episodes: int) -> float:
  """Returns the share of new goals that are reached within 300 steps."""
  env, act = gymnasium.make(MAZE), tf.function(network)
  reached = 0
  for episode in range(episodes):
    seen, _ = env.reset(seed=10**6 + episode)
    for _ in range(300):
      x = np.append(seen['observation'], seen['desired_goal'])[None]
      # The mean of undirected actions is small, so only its direction counts.
      action = act(x).numpy()[0]
      seen, reward, *_ = env.step(action / np.abs(action).max())
      if reward:
        reached += 1
        break
  return reached / episodes


def run(
  seed: int, episodes: int = 300, updates: int = 1500, tests: int = 100
) -> float:
  with tempfile.TemporaryDirectory() as folder:
    record(f'{folder}/play.npz', episodes, seed)
    return success(clone(f'{folder}/play.npz', updates, seed), tests)


if __name__ == '__main__':
  for seed in range(3):
    print(f'seed {seed}: {run(seed):.0%} of 100 new goals', flush=True)
