"""Infers the hidden goal of a point robot from context batches.

    python -m examples.point_robot

The task is after PEARL's (Rakelly et al. 2019): goals lie on a half circle, and
a context shows a reward only near the goal. One set of exploring episodes fills
the stores of all training tasks. An encoder that is linear in pooled features
learns from their contexts, and is tested on new episodes with unseen goals.
"""

import types
from collections.abc import Sequence

import numpy as np

import relabel
from relabel import multitask

STEPS = 20
SPEED = 0.1
LAYOUT = relabel.ConcatLayout(goal_size=2)  # [position | goal]
DENSE = relabel.DistanceReward()
SPARSE = relabel.SparseReward(tolerance=0.3)
SIZES = (4, 16, 64, 256)


def on_half_circle(rng: np.random.Generator, count: int) -> np.ndarray:
  angle = rng.uniform(0, np.pi, count)
  return np.stack([np.cos(angle), np.sin(angle)], axis=1).astype(np.float32)


def explore(rng: np.random.Generator, goals: np.ndarray) -> relabel.Episodes:
  """Returns an episode for each goal, of a robot that doesn't know it."""
  count, frames = len(goals), STEPS + 1
  guess = on_half_circle(rng, count)
  position = np.zeros((count, frames + 1, 2), np.float32)
  action = np.zeros((count, frames, 2), np.float32)
  for t in range(frames):
    move = guess - position[:, t] + rng.normal(0, SPEED, (count, 2))
    action[:, t] = move.clip(-SPEED, SPEED)
    position[:, t + 1] = position[:, t] + action[:, t]
  goal = goals[:, None].repeat(frames, axis=1)
  reward = -np.linalg.norm(position[:, 1:] - goal, axis=-1)
  reward[:, -1] = 0
  kinds = np.array([0] + [1] * (STEPS - 1) + [2], np.int32)  # FIRST, MID, LAST
  trajectory = types.SimpleNamespace(
    step_type=np.tile(kinds, (count, 1)),
    observation=np.concatenate([position[:, :-1], goal], axis=-1),
    action=action,
    policy_info=(),
    next_step_type=np.tile(np.roll(kinds, -1), (count, 1)),
    reward=reward,
    discount=np.ones_like(reward),
  )
  return relabel.Episodes.from_trajectory(trajectory)


def new_buffer(episodes: int, seed: int) -> multitask.TaskBuffer:
  return multitask.TaskBuffer(
    episodes * (STEPS + 1),
    context_reward=SPARSE,
    layout=LAYOUT,
    next_observation=True,
    visible=lambda observation: observation[:, :2],  # Hides the goal.
    seed=seed,
  )


def pooled(context: np.ndarray) -> np.ndarray:
  """Maps contexts [task, size, 7] to features that ignore the steps' order."""
  reward, reached = context[..., 4:5], context[..., 5:]
  hits = reward.sum(axis=1)
  where = (reward * reached).sum(axis=1) / np.maximum(hits, 1)
  # Without a hit, the places that were tried say where the goal is not.
  tried = (hits == 0) * reached.mean(axis=1)
  return np.concatenate([where, tried, hits == 0, np.ones_like(hits)], axis=1)


def run(
  seed: int, sizes: Sequence[int] = SIZES, tasks: int = 100, episodes: int = 50
) -> dict[int, float]:
  """Returns the mean distance to unseen goals by context size; 0 is none."""
  rng = np.random.default_rng(seed)
  goals, unseen = on_half_circle(rng, tasks), on_half_circle(rng, tasks)
  train, test = new_buffer(episodes, seed), new_buffer(episodes, seed + 1)
  presets = multitask.PresetTasks(LAYOUT, DENSE, goals, terminate=False)
  train.add(relabel.stream(presets, explore(rng, goals[[0] * episodes])))
  for task in range(tasks):
    test.add(explore(rng, unseen[[task] * episodes]), task, replay=False)

  # With no context, the same least-squares fit gives the mean training goal.
  guesses = {0: goals.mean(axis=0)}
  for size in sizes:
    batches = rng.integers(tasks, size=(40, 16))
    inputs = [pooled(train.sample_context(batch, size)) for batch in batches]
    weights, *_ = np.linalg.lstsq(
      np.concatenate(inputs), goals[batches.ravel()], rcond=1e-4
    )
    guesses[size] = pooled(test.sample_context(range(tasks), size)) @ weights
  return {
    size: float(np.linalg.norm(guess - unseen, axis=1).mean())
    for size, guess in guesses.items()
  }


def main() -> None:
  runs = [run(seed) for seed in range(5)]
  print(
    f'Distance to unseen goals: mean of {len(runs)} seeds (lowest, highest)'
  )
  for size in runs[0]:
    error = np.array([errors[size] for errors in runs])
    name = f'{size} steps' if size else 'no context'
    print(
      f'{name:>10}  {error.mean():.3f} ({error.min():.3f}, {error.max():.3f})'
    )


if __name__ == '__main__':
  main()
