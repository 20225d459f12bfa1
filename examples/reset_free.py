"""Learns the tabletop with no resets, with and without VaPRL's curriculum.

    python -m examples.reset_free

The mug stays wherever an episode leaves it, but the test begins at START. With
the curriculum (Sharma et al. 2021), every other episode aims at a stored place
that is near START, yet within the agent's power to reach and to go on from. The
same agent also runs with only the task's goals, and with START in between.
"""

import relabel  # isort: skip (It must come before TensorFlow.)

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.drivers import py_driver
from tf_agents.policies import greedy_policy, py_tf_eager_policy
from tf_agents.trajectories import time_step

from examples import sac
from relabel import envs

START = np.array([0.8, -0.8, 0.8, -0.7], 'f4')  # The mug, and the hand on it.
GOALS = np.array([[-0.8, 0.8], [-0.8, 0.3], [-0.3, 0.8], [-0.4, 0.4]], 'f4')
HINDSIGHT = relabel.Hindsight(
  relabel.ConcatLayout(2),
  relabel.SparseReward(envs.Tabletop.tolerance),
  relabel.Mixture({relabel.Future(): 0.75, relabel.Preset(GOALS): 0.25}),
)


def episode(policy: Any, state: np.ndarray, goal: Any) -> relabel.Episodes:
  env, frames = envs.Tabletop(), list[Any]()
  py_driver.PyDriver(env, policy, [frames.append], max_episodes=1).run(
    env.reset_to(np.append(state, goal))
  )
  return relabel.Episodes.from_trajectory(frames)


def curriculum(value: Callable[[Any], Any], task: Any) -> relabel.Scored:
  def score(now: np.ndarray, place: np.ndarray) -> np.ndarray:
    there = value(np.hstack([now[:, :4], place]))
    hand = place + now[:, 2:4] - now[:, :2]
    onward = value(np.hstack([place, hand, np.tile(task, (len(now), 1))]))
    distance = np.linalg.norm(place - START[:2], axis=1)
    return 3 * np.minimum(there, onward) - distance

  return relabel.Scored(score, num_candidates=1000)


def run(
  seed: int, between: str, steps: int = 3000, every: int = 500
) -> list[float]:
  """Returns the share of test episodes that succeed, after `every` steps."""
  tf.keras.utils.set_random_seed(seed)
  random, env = np.random.default_rng(seed), envs.Tabletop()
  inputs = envs.GoalInputs(
    env.observation_spec(),
    layout=HINDSIGHT.layout,
    running=True,
    difference=True,
  )
  agent, critic = sac.build(
    env, inputs, gamma=0.9, initial_log_alpha=math.log(0.01)
  )
  greedy = greedy_policy.GreedyPolicy(agent.policy)
  explore, exploit = (
    py_tf_eager_policy.PyTFEagerPolicy(policy, use_tf_function=True)
    for policy in (agent.collect_policy, greedy)
  )
  buffer = relabel.HindsightReplayBuffer(
    agent.collect_data_spec, 1, 2 * steps, hindsight=HINDSIGHT, seed=seed
  )
  teacher = envs.TabletopDemonstrator(noise=0.5, seed=seed)
  buffer.add_demonstrations([episode(teacher, START, x) for x in GOALS], 0.125)
  batches = iter(buffer.as_dataset(256, 2))

  @tf.function
  def value(observation: tf.Tensor) -> tf.Tensor:
    now = time_step.restart(observation, len(observation))
    return critic((observation, greedy.action(now).action))[0]

  @tf.function
  def update(count: tf.Tensor) -> None:
    for _ in tf.range(count):
      windows, _ = next(batches)
      inputs.update(windows.observation)
      agent.train(windows)

  state, done, curve = START, 0, list[float]()
  while done < steps:
    task = random.choice(GOALS)
    goals = [task]
    if between == 'start':
      goals.insert(0, START[:2])
    elif between == 'curriculum':
      now = np.append(state, task)[None]
      goals.insert(0, buffer.choose_goals(curriculum(value, task), now)[0])
    for goal in goals:
      made = episode(explore, state, goal)
      buffer.add_episodes(made)
      state, done = made.observation[-1, :4], done + made.num_frames - 1
      update(tf.constant(made.num_frames // 2))
    if done >= every * (len(curve) + 1):
      tests = [
        episode(exploit, START + np.tile(shift, 2), goal).reward.max()
        for goal in GOALS
        for shift in random.uniform(-0.1, 0.1, (5, 2))
      ]
      curve.append(float(np.mean(tests)))
  return curve


def main() -> None:
  print('Success on 20 test episodes, after each 500 steps')
  for seed in range(3):
    for between in ('curriculum', 'start', 'nothing'):
      curve = [f'{share:4.0%}' for share in run(seed, between)]
      print(f'seed {seed}, {between:>10} between tasks:', *curve, flush=True)


if __name__ == '__main__':
  main()
