"""Reading videos in place against seeks by hand with PyAV, and its memory."""

import fractions
import functools
import multiprocessing
import os
import pathlib
import re
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
from absl import app

from benchmarks import measure
from relabel.formats import base, in_place
from relabel.testing import films

# As in LeRobot's ALOHA datasets: 50 episodes of 400 frames, 480 by 640.
_EPISODES, _ROWS, _HEIGHT, _WIDTH = 50, 400, 480, 640
_BATCH, _LOOP = 64, 40


def _encode(path: pathlib.Path, codec: str) -> None:
  """Writes one video of all episodes, by repeating a short clip's packets."""
  rng = np.random.default_rng(0)
  scene = rng.integers(256, size=(_HEIGHT // 16, _WIDTH // 8, 3), dtype='u1')
  scene = scene.repeat(16, axis=0).repeat(16, axis=1)
  clip = path.with_suffix('.clip.mp4')
  frames = [scene[:, 3 * i : 3 * i + _WIDTH] for i in range(_LOOP)]
  films.write(clip, frames, codec)
  with av.open(str(clip)) as source, av.open(str(path), 'w') as video:
    stream = video.add_stream_from_template(source.streams.video[0], True)
    packets: list[Any] = [x for x in source.demux() if x.size]
    for start in range(0, _EPISODES * _ROWS, _LOOP):
      shift = int(fractions.Fraction(start, 10) / packets[0].time_base)
      for packet in packets:
        copy = av.Packet(bytes(packet))
        copy.pts, copy.dts = packet.pts + shift, packet.dts + shift
        copy.time_base, copy.duration = packet.time_base, packet.duration
        copy.is_keyframe, copy.stream = packet.is_keyframe, stream
        video.mux(copy)


def _by_hand(videos: list[Any], rows: np.ndarray) -> np.ndarray:
  """Seeks each row in sorted order, in videos that are open already."""
  result = np.empty((len(rows), _HEIGHT, _WIDTH, 3), np.uint8)
  for place in rows.argsort():
    file, row = divmod(int(rows[place]), _EPISODES * _ROWS)
    stream = videos[file].streams.video[0]
    tick = int(fractions.Fraction(row, 10) / stream.time_base)
    videos[file].seek(tick, stream=stream)
    frame = next(x for x in videos[file].decode(stream) if x.pts >= tick)
    result[place] = frame.to_ndarray(format='rgb24')
  return result


def _run(folder: pathlib.Path, paths: list[pathlib.Path]) -> None:
  """Prints the figures of one dataset, in a process of its own."""
  start = time.perf_counter()
  (episodes,) = in_place.open_all(folder, base.Options(), ['top'])
  opening = time.perf_counter() - start
  column, rng = episodes.observation['top'], np.random.default_rng(0)
  draw = functools.partial(rng.integers, len(column), size=_BATCH)
  start, cpu = time.perf_counter(), time.process_time()
  for _ in range(6):
    column[draw()]
  cores = (time.process_time() - cpu) / (time.perf_counter() - start)
  # Unlike getrusage, this peak starts afresh in a new program.
  status = pathlib.Path('/proc/self/status').read_text()
  peak = int(re.findall(r'VmHWM:\s*(\d+)', status)[0]) / 1e3
  videos = [av.open(str(path)) for path in paths]
  some = np.asarray(draw())
  np.testing.assert_array_equal(column[some[:8]], _by_hand(videos, some[:8]))
  seconds = measure.interleaved(
    {'ours': lambda: column[some], 'hand': lambda: _by_hand(videos, some)}, 5
  )
  print(
    f'  {len(column):,} frames, {np.prod(column.shape) / 1e9:.0f} GB decoded: '
    f'opens in {opening:.1f} s, peak {peak:.0f} MB, {cores:.1f} cores busy; '
    f'{_BATCH} frames in {seconds["ours"] * 1e3:.0f} ms, '
    f'{seconds["hand"] / seconds["ours"]:.2f}x as fast as PyAV by hand',
    flush=True,
  )


def main(argv: Sequence[str]) -> None:
  del argv
  for codec in ('libsvtav1', 'libx264'):
    with tempfile.TemporaryDirectory() as name:
      _encode(video := pathlib.Path(name, 'video.mp4'), codec)
      print(f'{codec}: {video.stat().st_size / 1e6:.0f} MB a file', flush=True)
      for scale in (1, 10):
        folder = pathlib.Path(name, str(scale))
        sizes = [_ROWS] * _EPISODES * scale
        (paths,) = films.describe(folder, sizes, ['top'], _EPISODES)
        for path in paths:
          os.link(video, path)
        child = multiprocessing.get_context('spawn').Process(
          target=_run, args=(folder, paths)
        )
        child.start()
        child.join()
        if child.exitcode:
          raise SystemExit(child.exitcode)


if __name__ == '__main__':
  app.run(main)
