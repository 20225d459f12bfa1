"""Measures checkpoints: `python -m benchmarks.checkpoints [--gigabytes=3]`.

Memory is the process's peak resident size, which it reads from Linux.
"""

import functools
import pathlib
import re
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

import relabel
from benchmarks import measure
from relabel import multitask
from relabel.testing import buffers

_GIGABYTES = flags.DEFINE_multi_float(
  'gigabytes', [0.3, 3], 'Sizes of the buffer of images.'
)
_TASKS = flags.DEFINE_multi_integer('tasks', [100, 1000], 'Numbers of tasks.')
_IMAGE = (84, 84, 3)


def _resident(name: str) -> int:
  status = pathlib.Path('/proc/self/status').read_text()
  return 1024 * int(re.findall(rf'{name}:\s*(\d+)', status)[0])


def _cost(call: Callable[[], Any]) -> tuple[float, int]:
  """Returns the seconds of a call, and how far it raised the memory in use."""
  pathlib.Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
  before, start = _resident('VmRSS'), time.perf_counter()
  call()
  return time.perf_counter() - start, _resident('VmHWM') - before


def images(gigabytes: float) -> None:
  pixels = np.random.default_rng(0).integers(0, 256, (1, 50, *_IMAGE), np.uint8)
  episode = measure.truncated(pixels, np.zeros((1, 50), np.float32))
  count = round(gigabytes * 1e9 / pixels.nbytes)
  spec, size = buffers.spec_of(episode.frames), count * pixels.nbytes
  buffer = relabel.HindsightReplayBuffer(spec, 1, 50 * count, hindsight=None)
  for _ in range(count):
    buffer.add_episodes(episode)
  checkpoint = tf.train.Checkpoint(buffer=buffer)
  with tempfile.TemporaryDirectory() as folder:
    costs = {'save': _cost(lambda: checkpoint.write(f'{folder}/ckpt'))}
    buffer.clear()  # Its memory stays resident, so only the extra counts.
    costs['restore'] = _cost(lambda: checkpoint.read(f'{folder}/ckpt'))
  assert buffer.num_frames() == 50 * count
  windows, info = buffer.sample(256, None)
  np.testing.assert_array_equal(windows.observation, pixels[0, info.ids % 50])
  for name, (seconds, extra) in costs.items():
    print(
      f'{name} {size / 1e9:.1f} GB: {seconds:.1f} s, '
      f'{extra / size:.2f} times its size in extra memory'
    )


def tasks(counts: list[int]) -> None:
  calls, episode = {}, measure.walks(1, 20)
  for count in counts:
    buffer = multitask.TaskBuffer(100)
    for task in range(count):
      buffer.add(episode, task)
    calls[str(count)] = functools.partial(
      buffer.deserialize, buffer.serialize()
    )
  for name, seconds in measure.interleaved(calls, rounds=1).items():
    each = 1e3 * seconds / int(name)
    print(f'deserialize {name} tasks: {seconds:.2f} s, {each:.2f} ms a task')


def main(_: list[str]) -> None:
  for gigabytes in _GIGABYTES.value:
    images(gigabytes)
  tasks(_TASKS.value)


if __name__ == '__main__':
  app.run(main)
