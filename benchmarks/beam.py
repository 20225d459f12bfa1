"""What a second Beam worker gains: `python -m benchmarks.beam`."""

import argparse
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import numpy as np

import relabel
from benchmarks import measure

_SHARDS = 4
_STEPS = 50
_WORKERS = ('--runner=DirectRunner', '--direct_running_mode=multi_processing')
_CONTENDERS = {
  'no Beam': (),
  '1 worker': (*_WORKERS, '--direct_num_workers=1'),
  '2 workers': (*_WORKERS, '--direct_num_workers=2'),
}
# A reward that is called for each step is the usual reason to want workers.
_REWARD = """
import numpy as np

def reward(obs):
  return float(np.linalg.norm(obs[:6] - obs[6:]) <= 0.2)
"""


def _run(folder: pathlib.Path, name: str, *flags: str) -> tuple[float, str]:
  """Returns the seconds that the binary took, and its summary."""
  command = [sys.executable, '-m', 'bin.relabel_goals', '--goal_size=6']
  command += ['--strategy=future', '--seed=0', '--overwrite']
  command += [f'--reward_fn={folder}/task.py:reward', *flags]
  start = time.perf_counter()
  result = subprocess.run(
    [*command, f'--output={folder}/{name}.npz'],
    check=True,
    stdout=subprocess.PIPE,
    stderr=subprocess.DEVNULL,
    text=True,
  )
  return time.perf_counter() - start, re.sub('Wrote.*\n', '', result.stdout)


def _in_order(pattern: str) -> np.ndarray:
  """Returns the observations of all shards, by the ids that they store."""
  paths = pathlib.Path(pattern).parent.glob(os.path.basename(pattern))
  episodes = relabel.Episodes.concatenate(map(relabel.load, paths))
  return episodes[np.argsort(episodes.facts['id'])].observation


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--episodes', type=int, default=1500, help='In a shard.')
  count = parser.parse_args().episodes
  print(f'{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start')
  with tempfile.TemporaryDirectory() as name:
    folder = pathlib.Path(name)
    (folder / 'task.py').write_text(_REWARD)
    episodes = measure.walks(count, _STEPS)
    for shard in range(_SHARDS):
      relabel.save(episodes, folder / f'in{shard}.npz')
      relabel.save(episodes[:1], folder / f'tiny{shard}.npz')
    seconds, summaries = {}, set()
    print('| job | seconds | of which start-up |\n|---|---|---|')
    for job, flags in _CONTENDERS.items():
      idle, _ = _run(folder, 'idle', f'--input={folder}/tiny*', *flags)
      total, summary = _run(folder, job, f'--input={folder}/in*', *flags)
      seconds[job] = np.array([total, total - idle])
      summaries.add(summary)
      print(f'| {job} | {total:.1f} | {idle:.1f} |', flush=True)
    local, *others = [_in_order(f'{folder}/{job}*') for job in _CONTENDERS]
    if len(summaries) > 1 or not all(np.array_equal(local, o) for o in others):
      sys.exit('The outputs differ.')
  gain, net = seconds['1 worker'] / seconds['2 workers']
  print(summaries.pop(), end='')
  print(f'A second worker gains {gain:.2f}x, or {net:.2f}x without start-up')
  print(f'Load {os.getloadavg()[0]:.1f} at the end')


if __name__ == '__main__':
  main()
