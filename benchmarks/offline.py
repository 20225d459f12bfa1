"""`GoalSampler` against the same draw in plain NumPy, and its memory."""

import functools
import multiprocessing
import os
import resource
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app

import relabel
from benchmarks import measure
from relabel.formats import base, in_place

_ROWS, _GAMMA, _STEPS = 1024, 0.99, 200
_GOALS: Any = {
  'value': relabel.Mixture(
    {
      relabel.Current(): 0.2,
      relabel.Future(gamma=_GAMMA): 0.5,
      relabel.AnyEpisode(): 0.3,
    }
  ),
  'actor': relabel.Future(),
}


def _episodes(count: int, images: bool) -> relabel.Episodes:
  rng, outer = np.random.default_rng(0), (count, _STEPS + 1)
  observation: Any = (
    rng.integers(256, size=(*outer, 64, 64, 3), dtype=np.uint8)
    if images
    else rng.random((*outer, 29), np.float32)
  )
  return measure.truncated(observation, rng.random((*outer, 8), np.float32))


def _plain(episodes: relabel.Episodes) -> Callable[[], Any]:
  """What an offline project writes: indices, and then fancy indexing."""
  rng, ends, frames = (
    np.random.default_rng(0),
    episodes.boundaries,
    episodes.frames,
  )
  valid = np.setdiff1d(np.arange(episodes.num_frames), ends)

  def sample() -> Any:
    step, other = valid[rng.integers(len(valid), size=(2, _ROWS))]
    last, kind = ends[ends.searchsorted(step)], rng.random(_ROWS)
    later = np.minimum(step + rng.geometric(1 - _GAMMA, _ROWS), last)
    value = np.where(kind < 0.2, step, np.where(kind < 0.7, later, other))
    actor = step + 1 + (rng.random(_ROWS) * (last - step)).astype(int)
    masks = [(goal != step).astype(np.float32) for goal in (value, actor)]
    seen = [frames.observation[x] for x in (step, step + 1, value, actor)]
    return seen, frames.action[step], masks, [-mask for mask in masks]

  return sample


def _speed(episodes: relabel.Episodes, path: str, calls: int) -> None:
  """Prints medians of processor time, which counts page faults too."""
  timer, timers = functools.partial(timeit.Timer, timer=time.process_time), {}
  for place, source, arrays in (
    ('memory', episodes, episodes),
    ('mapped', path, in_place.open_all(path, base.Options())[0]),
  ):
    sampler = relabel.GoalSampler(
      source, _GOALS, batch_size=_ROWS, reward='ogbench', seed=0
    )
    timers[place, 'plain'] = timer(_plain(arrays))
    timers[place, 'ours'] = timer(sampler.sample)
  rounds = [[x.timeit(calls) for x in timers.values()] for _ in range(8)]
  medians = np.median(rounds[1:], axis=0) * 1e6 / calls
  taken = dict(zip(timers, medians, strict=True))
  for place in ('memory', 'mapped'):
    plain, ours = taken[place, 'plain'], taken[place, 'ours']
    print(
      f'  {place}: plain NumPy {plain:,.0f} us, GoalSampler {ours:,.0f} us, '
      f'ratio {ours / plain:.2f}'
    )


def _megabytes(name: str) -> float:
  with open('/proc/self/status') as status:
    return next(int(x.split()[1]) / 1000 for x in status if x.startswith(name))


def _capped(path: str) -> None:
  resource.setrlimit(resource.RLIMIT_DATA, (500_000_000, 500_000_000))
  before, start = _megabytes('RssFile'), time.perf_counter()
  sampler = relabel.GoalSampler(path, _GOALS)
  print(
    f'  opening: {time.perf_counter() - start:.2f} s, and '
    f'{_megabytes("RssFile") - before:.0f} MB of files mapped in'
  )
  rows = sum(len(sampler.sample(_ROWS).ids) for _ in range(100))
  print(f'  {rows:,} rows sampled under a cap of 500 MB on the data segment')


def _loaded(path: str) -> None:
  load, before = relabel.load, _megabytes('VmRSS')
  load(path)
  ratio = 1e6 * (_megabytes('VmHWM') - before) / os.path.getsize(path)
  print(f'  loading it takes {ratio:.2f} times its size, at the peak')


def main(argv: Sequence[str]) -> None:
  del argv
  with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, 'data.npz')
    for title, count, images in (
      ('states', 5000, False),
      ('images', 410, True),
    ):
      episodes = _episodes(count, images)
      relabel.save(episodes, path)
      print(f'{title}: {os.path.getsize(path) / 1e9:.2f} GB')
      _speed(episodes, path, 16 if images else 160)
      for job in (_capped, _loaded):
        child = multiprocessing.get_context('spawn').Process(
          target=job, args=(path,)
        )
        child.start()
        child.join()


if __name__ == '__main__':
  app.run(main)
