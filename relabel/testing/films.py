"""Writes small videos, with the settings that LeRobot uses."""

import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet


def write(
  path: os.PathLike[str],
  images: Sequence[np.ndarray],
  codec: str = 'libx264',
  keyframe_every: int = 2,
) -> None:
  """Encodes RGB images, or 12-bit codes without loss, at 10 frames a second."""
  is_depth = images[0].ndim == 2
  options = {'g': str(keyframe_every)}
  if codec == 'libx265':
    options['x265-params'] = 'log-level=none' + ':lossless=1' * is_depth
    # With fewer frames than it reorders, x265 may give any decoding times.
    options['x265-params'] += ':bframes=0' * (len(images) < 4)
  with av.open(os.fspath(path), 'w') as video:
    stream: Any = video.add_stream(codec, 10, options=options)
    stream.height, stream.width = images[0].shape[:2]
    stream.pix_fmt = 'gray12le' if is_depth else 'yuv420p'
    for image in images:
      layout = 'gray12le' if is_depth else 'rgb24'
      video.mux(stream.encode(av.VideoFrame.from_ndarray(image, layout)))
    video.mux(stream.encode())


def decode(path: os.PathLike[str]) -> np.ndarray:
  """Returns all frames as RGB, decoded from front to back with no seek."""
  with av.open(os.fspath(path)) as video:
    return np.stack(
      [x.to_ndarray(format='rgb24') for x in video.decode(video=0)]
    )


def describe(
  folder: pathlib.Path, sizes: Sequence[int], cameras: Sequence[str], each: int
) -> list[list[pathlib.Path]]:
  """Writes a LeRobot dataset of version 3, all but its videos.

  Args:
    folder: Where it goes.
    sizes: The rows of each episode. A row's `state` is its number among all.
    cameras: Their names, after `observation.`.
    each: How many episodes a video holds.

  Returns:
    For each camera, the videos to write, at 10 frames a second.
  """
  keys = [f'observation.{name}' for name in cameras]
  records, start = [], 0
  for index, size in enumerate(sizes):
    start = start if index % each else 0
    video = {'chunk_index': 0, 'file_index': index // each}
    span = {'from_timestamp': start / 10, 'to_timestamp': (start + size) / 10}
    record: dict[str, Any] = {'episode_index': index, 'length': size}
    record |= {'data/chunk_index': 0, 'data/file_index': 0}
    for key in keys:
      record |= {f'videos/{key}/{k}': v for k, v in (video | span).items()}
    records.append(record)
    start += size
  numbers = np.arange(sum(sizes))
  rows = {
    'observation.state': numbers,
    'action': numbers.astype(np.float32),
    'episode_index': np.arange(len(sizes)).repeat(sizes),
  }
  info = {
    'codebase_version': 'v3.0',
    'fps': 10,
    'data_path': 'data/chunk-000/file-{file_index:03d}.parquet',
    'video_path': 'videos/{video_key}/{file_index}.mp4',
    'features': {key: {'dtype': 'video'} for key in keys},
  }
  for key in keys:
    (folder / 'videos' / key).mkdir(parents=True)
  for name, table in {
    'data': pa.table(rows),
    'meta/episodes': pa.Table.from_pylist(records),
  }.items():
    (folder / name / 'chunk-000').mkdir(parents=True)
    parquet.write_table(table, folder / name / 'chunk-000/file-000.parquet')
  (folder / 'meta/info.json').write_text(json.dumps(info))
  files = range(-(-len(sizes) // each))
  return [[folder / f'videos/{key}/{i}.mp4' for i in files] for key in keys]
