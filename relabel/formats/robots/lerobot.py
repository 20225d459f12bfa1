"""LeRobot datasets of versions 2 and 3: Parquet rows, with videos beside."""

import io
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, support
from relabel.formats.arrays import ends
from relabel.formats.containers import arrow
from relabel.formats.robots import lerobot_meta, steps
from relabel.formats.robots.lerobot_meta import Meta
from relabel.formats.support import reading

_REWARDS = ('next.reward', 'reward', 'rewards')


def _detect(source: base.Input) -> bool:
  return os.path.isfile(os.path.join(source.path, lerobot_meta.INFO))


def _stacked(key: str, images: Iterator[np.ndarray], rows: int) -> np.ndarray:
  """Stacks an episode's images, once the first shows that they fit."""
  first = next(images)
  size = rows * first.nbytes
  support.check_limit(
    f'bytes in an episode of {key}', size, support.MAX_WHOLE_BYTES
  )
  result = np.empty((rows, *first.shape), first.dtype)
  result[0] = first
  for row, image in zip(range(1, rows), images, strict=True):
    if (image.shape, image.dtype) != (first.shape, first.dtype):
      raise errors.InputError(f'The images of {key} differ. Give all one size.')
    result[row] = image
  return result


def _images(meta: Meta, column: Any) -> Iterator[np.ndarray]:
  library = support.require('PIL.Image', 'lerobot')
  for cell in column.to_pylist():
    data = cell['bytes']
    file = io.BytesIO(data) if data else meta.file(cell['path'])
    with library.open(file, formats=('PNG', 'JPEG', 'TIFF', 'WEBP')) as image:
      yield np.asarray(image.convert('RGB') if image.mode == 'P' else image)


def _frames(path: str, times: np.ndarray, fps: float) -> Iterator[np.ndarray]:
  """Yields the frame within half a period of each of the rising times."""
  av = support.require('av', 'lerobot')
  # With the format fixed, a playlist can't lead to other files or to hosts.
  with open(path, 'rb') as file, av.open(file, format='mp4') as video:
    stream = video.streams.video[0]
    stream.thread_type = 'AUTO'
    video.seek(int(times[0] / stream.time_base), stream=stream)
    frames, frame = video.decode(stream), None
    for time in times:
      while frame is None or frame.time < time - 0.5 / fps:
        if (frame := next(frames, None)) is None:
          break
      if frame is None or frame.time > time + 0.5 / fps:
        raise ValueError(f'it has no frame at {time:.3f} s')
      yield frame.to_ndarray(format='rgb24')


def _videos(meta: Meta, chosen: list[int], is_asked: bool) -> list[str]:
  """Returns the videos to decode, and warns of the others."""
  present = [
    key
    for key in meta.videos
    if all(os.path.isfile(meta.path(meta.video(i, key)[0])) for i in chosen)
  ]
  if absent := [key for key in meta.videos if key not in present]:
    errors.warn(f'Left out {", ".join(absent)}: video files are absent.')
  if present and not is_asked:
    errors.warn(
      f'Left out the videos {", ".join(present)}. To decode them, pass '
      f'{errors.option("videos=True")}.'
    )
  return present if is_asked else []


def _runs(meta: Meta, chosen: list[int]) -> Iterator[tuple[int, Any]]:
  """Yields runs of rows that belong to one chosen episode, with its index."""
  wanted, has_warned = set(chosen), False
  for name in meta.data_files(chosen):
    with reading(name), meta.parquet(name) as file:
      for batch in file.iter_batches(batch_size=512):
        indices = arrow.array('episode_index', batch['episode_index']).reshape(
          -1
        )
        start = 0
        for size in ends.from_indices('episode_index', indices).tolist():
          index = int(indices[start])
          if index in wanted:
            yield index, batch.slice(start, size)
          elif index not in meta.episodes and not has_warned:
            has_warned = True
            errors.warn(f'Left out rows of {name} that its metadata lacks.')
          start += size


def _tables(meta: Meta, chosen: list[int]) -> Iterator[tuple[int, Any]]:
  """Yields each episode's rows, which must be as many as the metadata says."""
  library = support.require('pyarrow', 'lerobot')
  runs, left = _runs(meta, chosen), set(chosen)
  run = next(runs, None)
  while left:
    if run is None:
      raise support.DamageError(f'episode {min(left)}', 'its rows are missing')
    index, held, damage = run[0], [], None
    while run and run[0] == index:
      held.append(run[1])
      try:
        run = next(runs, None)
      except support.DamageError as error:  # This episode may still be whole.
        run, damage = None, error
    with reading(f'episode {index}'):
      table = library.Table.from_batches(held)
      if index not in left:
        raise ValueError('it is stored twice')
      if len(table) != (length := meta.episodes[index]['length']):
        raise damage or ValueError(f'it has {len(table)} rows, not {length}')
    left.remove(index)
    yield index, table
    if damage:
      raise damage


def _naming(source: base.Input, roles: dict[str, Any]) -> dict[str, str]:
  has_action = bool({'action', 'actions'} & roles.keys())
  has_state = 'observation.state' in roles

  def usual(key: str) -> str | None:
    if match := re.fullmatch(r'observations?[./](.+)', key):
      return f'observations/{match[1]}'
    if key in ('action', 'actions'):
      return 'actions'
    if not has_action and (match := re.fullmatch(r'actions?[./](.+)', key)):
      return f'actions/{match[1]}'
    if roles[key] != 'array' or (key == 'state' and not has_state):
      return f'observations/{key}'
    if key in _REWARDS:
      return 'rewards'
    return 'terminals' if key == 'next.terminated' else None

  named = steps.naming(source, roles, usual)
  steps.warn_of_marks(source, named, ['episode_index'])
  return named


def _episodes(
  source: base.Input, meta: Meta, chosen: list[int], videos: list[str]
) -> Iterator[tuple[steps.Arrays, dict[str, Any]]]:
  roles: dict[str, str | None] = {}
  for index, table in _tables(meta, chosen):
    if not roles:
      keys = [key for key in table.column_names if key not in meta.videos]
      roles = {key: arrow.role(table[key].type) for key in keys}
      support.left_out(
        'An array', (k for k in keys if not roles[k]), 'Store them as numbers.'
      )
      roles = {key: role for key, role in roles.items() if role}
      roles.update(dict.fromkeys(videos, 'video'))
      is_worded = 'task_index' in roles and 'task' not in roles
      named = _naming(source, roles | ({'task': 'array'} if is_worded else {}))
    arrays, rows = {}, len(table)
    for key, role in roles.items():
      with reading(f'{key} of episode {index}'):
        if role == 'array':
          arrays[key] = arrow.array(key, table[key].combine_chunks())
        elif role == 'image':
          arrays[key] = _stacked(key, _images(meta, table[key]), rows)
    for key in videos:
      name, start = meta.video(index, key)
      with reading(name):
        times = start + arrays['timestamp'].reshape(-1).astype(float)
        frames = _frames(meta.file(name), times, meta.fps)
        arrays[key] = _stacked(key, frames, rows)
    if is_worded:
      with reading(f'the tasks of episode {index}'):
        texts = [meta.tasks[task] for task in arrays['task_index'].flat]
      arrays['task'] = np.array(texts, object)
    if 'frame_index' in arrays and 'frame_index' not in source.mapping.values():
      _check_order(index, arrays['frame_index'])
    yield (
      {name: arrays[key] for name, key in named.items()},
      {'id': np.array([index], np.int64)},
    )


def _check_order(index: int, frame_index: np.ndarray) -> None:
  if (np.diff(frame_index.reshape(-1)) != 1).any():
    raise errors.InputError(
      f'frame_index does not count up by 1 in episode {index}, so rows are '
      'missing or out of order. If each row does follow the one before, map it '
      f'to extras/frame_index with {errors.option("columns=")}.'
    )


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  meta = Meta(source.path)
  if not (chosen := meta.chosen(options.split)):
    raise errors.InputError(
      'Its metadata lists no episodes to read. Copy its meta folder again, or '
      'choose another split.'
    )
  if options.converting:
    meta.warn_of_rest()
  videos = _videos(meta, chosen, options.videos)
  episodes = _episodes(source, meta, chosen, videos)
  return steps.chunks(episodes, len(chosen), options)


FORMAT = base.Format(
  'lerobot',
  'a LeRobot dataset',
  _detect,
  _read,
  names=steps.NAMES,
  has_splits=True,
)
