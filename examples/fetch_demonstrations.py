"""Records a scripted controller on FetchPickAndPlace, for relabel-train.

python -m examples.fetch_demonstrations demo.npz
relabel-train --task=FetchPickAndPlace-v4 --demonstrations=demo.npz --output=run
"""

import relabel  # isort: skip (It must come before TensorFlow.)

import sys

import numpy as np
from tf_agents.drivers import py_driver
from tf_agents.policies import py_policy
from tf_agents.trajectories import policy_step, time_step

from relabel import envs


class Controller(py_policy.PyPolicy):
  """Moves over the block, comes down, grips it, and carries it to the goal."""

  def __init__(self, env: envs.GymnasiumEnv, seed: int) -> None:
    super().__init__(env.time_step_spec(), env.action_spec())
    self._random = np.random.default_rng(seed)

  def _action(
    self, now: time_step.TimeStep, state: tuple[()]
  ) -> policy_step.PolicyStep:
    seen = now.observation
    way, opening = seen['observation'][6:9], seen['observation'][9:11].sum()
    grip = 1
    if np.linalg.norm(way[:2]) > 0.02:
      way = way + np.array([0, 0, 0.06])
    elif np.linalg.norm(way) < 0.02:
      grip = -1
      if opening < 0.055:
        way = seen['desired_goal'] - seen['achieved_goal']
    # Some noise shows the critic what other actions lead to.
    action = np.append((12 * way).clip(-1, 1), grip)
    action += self._random.normal(0, 0.1, 4)
    return policy_step.PolicyStep(action.clip(-1, 1).astype(np.float32), state)


def record(episodes: int, seed: int) -> relabel.Episodes:
  env = envs.GymnasiumEnv('FetchPickAndPlace-v4', seed=seed)
  frames: list[object] = []
  py_driver.PyDriver(
    env, Controller(env, seed), [frames.append], max_episodes=episodes
  ).run(env.reset())
  return relabel.Episodes.from_trajectory(frames)


if __name__ == '__main__':
  if len(sys.argv) != 2:
    sys.exit('Name the file to write, such as demo.npz.')
  relabel.save(record(100, seed=0), sys.argv[1])
