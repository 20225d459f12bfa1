"""Writes the tabletop samples: `python -m tools.make_testdata [FOLDER]`."""

import os
import pathlib
import pickle

import numpy as np
from absl import app
from tf_agents.drivers import py_driver

from relabel import envs
from relabel.episodes.episodes import Episodes
from relabel.formats import files

_EPISODES = 20
# Enough that some episodes fail.
_NOISE = 2.5


def demonstrations() -> Episodes:
  env = envs.Tabletop(seed=0)
  policy = envs.TabletopDemonstrator(noise=_NOISE, seed=1)
  frames: list[object] = []
  py_driver.PyDriver(env, policy, [frames.append], max_episodes=_EPISODES).run(
    env.reset()
  )
  return Episodes.from_trajectory(frames)


def transitions(episodes: Episodes) -> dict[str, object]:
  """Returns one row a step, with the keys and shapes of EARL's files."""
  steps = np.delete(np.arange(episodes.num_frames), episodes.boundaries)
  return {
    'observations': episodes.observation[steps],
    'actions': episodes.action[steps],
    'rewards': episodes.reward[steps, None],
    'terminals': episodes.discount[steps, None] == 0,
    'next_observations': episodes.observation[steps + 1],
    'infos': [],
  }


def goals() -> np.ndarray:
  """Returns [10, 2], points on a circle around the table's centre."""
  angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
  return 0.5 * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def write(folder: pathlib.Path) -> None:
  episodes = demonstrations()
  files.save(episodes, folder / 'tabletop.npz')
  (folder / 'tabletop_transitions.pkl').write_bytes(
    pickle.dumps(transitions(episodes), protocol=4)
  )
  np.savetxt(folder / 'tabletop_goals.csv', goals(), '%.2f', delimiter=',')


def main(argv: list[str]) -> None:
  if len(argv) > 2:
    raise app.UsageError('Give one folder at most.')
  folder = argv[1] if len(argv) == 2 else 'testdata'
  write(pathlib.Path(os.environ.get('BUILD_WORKING_DIRECTORY', ''), folder))


if __name__ == '__main__':
  app.run(main)
