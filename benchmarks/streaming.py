"""Whether file-to-file jobs stream: `python -m benchmarks.streaming`.

Runs `relabel-goals` on an input of each format, and on ten times as much. Then
it writes over 4 GB with 1 GB of address space. Needs Linux, and 10 GB of disk.
"""

import argparse
import contextlib
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import relabel
from benchmarks import measure
from relabel.formats import base, files
from relabel.formats.containers import npz

_STEPS = 499
_WIDTH = 128
_BLOCK = 20  # Episodes that are made at a time: 5 MB.
_CAP = 10**9
_TASK = ('--goal_size=6', '--tolerance=0.2')
# Runs the binary and prints its peak. The kernel's `ru_maxrss` would count in
# the process that started it.
_CHILD = """
import resource, sys
if cap := int(sys.argv[1]):
  resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
from bin import relabel_goals
status = relabel_goals.run(sys.argv[2:])
print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
sys.exit(status)
"""
# Formats that are only read, with the names of their arrays. They become .npz.
_TABLES = {
  'transitions': 'observations next_observations actions rewards terminals',
  'd4rl': 'observations actions rewards terminals timeouts',
  'ogbench': 'observations actions terminals',
  'episodic': 'obs acs reward done',
}
_FORMATS = ('npz', 'tfrecord', 'rlds', 'minari', *_TABLES)


class _Cost(NamedTuple):
  seconds: float
  peak: int  # Resident bytes.


def _blocks(count: int) -> Iterator[relabel.Episodes]:
  rng = np.random.default_rng(0)
  observation = rng.random((_BLOCK, _STEPS + 1, _WIDTH), np.float32)
  observation[..., -6:] = 1e3
  block = measure.truncated(observation, observation[..., :3])
  return (block.renumbered(i * _BLOCK) for i in range(count))


def _table(name: str, block: relabel.Episodes) -> dict[str, np.ndarray]:
  ends = block.step_type == 2
  arrays = {
    **dict.fromkeys(['observations', 'obs'], block.observation),
    **dict.fromkeys(['actions', 'acs'], block.action),
    **dict.fromkeys(['rewards', 'reward'], block.reward),
    **dict.fromkeys(['timeouts', 'done'], ends),
    'terminals': ends & (name != 'd4rl'),
    'next_observations': np.roll(block.observation, -1, axis=0),
  }
  return {key: arrays[key] for key in _TABLES[name].split()}


def _write_input(name: str, count: int, path: pathlib.Path) -> None:
  if name not in _TABLES:
    relabel.save(_blocks(count), path, format=name)
    return
  table = _table(name, next(_blocks(1)))
  if name == 'd4rl':
    import h5py

    with h5py.File(path, 'w') as file:
      for key, array in table.items():
        rows = len(array)
        shape = (count * rows, *array.shape[1:])
        column = file.create_dataset(key, shape, array.dtype)
        for start in range(0, shape[0], rows):
          column[start : start + rows] = array
    return
  with npz.Writer(str(path)) as writer:
    for _ in range(count):
      for key, array in table.items():
        writer.append(key, array)
    writer.finish({})


def _size(path: pathlib.Path) -> int:
  return sum(p.stat().st_size for p in [path, *path.rglob('*')] if p.is_file())


def _run(*flags: str, cap: int = 0) -> _Cost:
  start = time.perf_counter()
  result = subprocess.run(
    [sys.executable, '-c', _CHILD, str(cap), *_TASK, *flags],
    capture_output=True,
    text=True,
    # Each of these threads would reserve address space, and none is needed.
    env={**os.environ, 'OPENBLAS_NUM_THREADS': '1'},
  )
  if result.returncode:
    sys.exit(result.stderr)
  peak = 1024 * int(result.stdout.split()[-1])
  return _Cost(time.perf_counter() - start, peak)


def _tenfold(name: str, count: int, folder: pathlib.Path) -> bool:
  """Prints a row of the table, and says whether it meets the targets."""
  written = 'npz' if name in _TABLES else name
  sizes, costs = [], []
  for blocks in (count, 10 * count):
    folder.mkdir()
    source, target = folder / 'in-v0', folder / 'out-v0'
    _write_input(name, blocks, source)
    with contextlib.ExitStack() as stack:
      if files.detect(base.Input(str(source), stack)).name != name:
        sys.exit(f'The input is not read as {name}.')
    sizes.append(f'{_size(source) / 1e6:,.0f}')
    costs.append(
      _run(f'--input={source}', f'--output={target}', f'--format={written}')
    )
    shutil.rmtree(folder)
  small, large = costs
  memory, seconds = large.peak / small.peak, large.seconds / small.seconds
  print(
    f'| {name} to {written} | {" → ".join(sizes)} '
    f'| {small.peak / 1e6:.0f} → {large.peak / 1e6:.0f} | {memory:.2f} '
    f'| {small.seconds:.1f} → {large.seconds:.1f} | {seconds:.1f} |',
    flush=True,
  )
  return memory <= 1.3 and seconds <= 12


def _capped(folder: pathlib.Path) -> bool:
  source, target = folder / 'in.npz', folder / 'out.npz'
  count = 200
  relabel.save(_blocks(count), source)
  cost = _run(
    f'--input={source}',
    f'--output={target}',
    '--strategy=visited',
    '--num_goals=6',
    '--seed=0',
    cap=_CAP,
  )
  chunks = files.read(str(target), base.Options())
  read_back = sum(len(chunk.episodes) for chunk in chunks)
  print(
    f'With {_CAP / 1e9:g} GB of address space: {_size(source) / 1e9:.2f} GB '
    f'in, {_size(target) / 1e9:.2f} GB out, {cost.seconds:.0f} s, peak '
    f'{cost.peak / 1e6:.0f} MB; {read_back:,} episodes read back'
  )
  return _size(target) >= 4e9 and read_back == 7 * count * _BLOCK


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  every = [*_FORMATS, 'capped']
  parser.add_argument('--jobs', nargs='+', choices=every, default=every)
  parser.add_argument('--blocks', type=int, default=8, help='Of 5 MB each.')
  options = parser.parse_args()
  print(f'{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}')
  print('| job | input, MB | peak, MB | ratio | seconds | ratio |')
  print('|---' * 6 + '|')
  missed = []
  for name in options.jobs:
    with tempfile.TemporaryDirectory() as scratch:
      folder = pathlib.Path(scratch)
      if not (
        _capped(folder)
        if name == 'capped'
        else _tenfold(name, options.blocks, folder / name)
      ):
        missed.append(name)
  if missed:
    sys.exit(f'Missed: {", ".join(missed)}')


if __name__ == '__main__':
  main()
