"""LeRobot datasets of versions 2 and 3: Parquet rows, with videos beside."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors
from relabel.formats import base, columns, conventions, support
from relabel.formats.arrays import ends
from relabel.formats.containers import arrow, videos
from relabel.formats.robots import lerobot_meta, steps
from relabel.formats.robots.lerobot_meta import Meta
from relabel.formats.support import reading

_REWARDS = ('next.reward', 'reward', 'rewards')
_DONE, _TRUNCATED, _SUCCESS = 'next.done', 'next.truncated', 'next.success'


def _detect(source: base.Input) -> bool:
  return os.path.isfile(os.path.join(source.path, lerobot_meta.INFO))


def _images(meta: Meta, column: Any) -> Iterator[np.ndarray]:
  library = support.require('PIL.Image', 'lerobot')
  for cell in column.to_pylist():
    data = cell['bytes']
    file = io.BytesIO(data) if data else meta.file(cell['path'])
    with library.open(file, formats=('PNG', 'JPEG', 'TIFF', 'WEBP')) as image:
      yield np.asarray(image.convert('RGB') if image.mode == 'P' else image)


class _Stills:
  """An episode's images in Parquet as a `cameras.Reel`, held still encoded."""

  path = ''

  def __init__(self, meta: Meta, name: str, column: Any) -> None:
    self.name, self._meta, self._column = name, meta, column

  def opened(self) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()

  def read(self, file: Any, rows: list[int]) -> Iterator[np.ndarray]:
    with reading(self.name):
      for row in rows:
        yield from _images(self._meta, self._column.slice(row, 1))


def _cameras(meta: Meta, chosen: list[int], options: base.Options) -> list[str]:
  """Returns the videos to decode, and warns of the others."""
  if options.catalog and options.catalog.keys is not None:
    return meta.videos  # Only those that the keys name are opened.
  absent: dict[str, str] = {}
  for key in meta.videos:
    for index in chosen:
      if not os.path.isfile(meta.path(name := meta.video_name(index, key))):
        absent[key] = f'{name}, the video of {key} for episode {index},'
        break
  if absent and options.videos and not options.salvage:
    raise errors.InputError(
      f'{next(iter(absent.values()))} is missing. Fetch it, or pass '
      f'{errors.option("salvage=True")} to leave {", ".join(absent)} out of '
      'every episode.'
    )
  if absent:
    errors.warn(f'Left out {", ".join(absent)}: video files are absent.')
  present = [key for key in meta.videos if key not in absent]
  if present and not options.videos:
    errors.warn(
      f'Left out the videos {", ".join(present)}. To decode them, pass '
      f'{errors.option("videos=True")}.'
    )
  return present if options.videos else []


def _runs(
  meta: Meta, chosen: list[int], files: list[str], keys: list[str] | None
) -> Iterator[tuple[int, Any]]:
  """Yields runs of rows that belong to one chosen episode, with its index."""
  wanted, has_warned = set(chosen), keys is not None
  for name in files:
    with reading(name), meta.parquet(name) as file:
      for batch in arrow.batches(file, keys):
        if 'episode_index' not in batch.schema.names:
          raise errors.InputError(
            f'{name} should have the column episode_index. Add it.'
          )
        indices = arrow.array('episode_index', batch['episode_index']).ravel()
        start = 0
        for size in ends.from_indices('episode_index', indices).tolist():
          index = int(indices[start])
          if index in wanted:
            yield index, batch.slice(start, size)
          elif index not in meta.episodes and not has_warned:
            has_warned = True
            errors.warn(f'Left out rows of {name} that its metadata lacks.')
          start += size


def _tables(
  meta: Meta, chosen: list[int], files: list[str], keys: list[str] | None = None
) -> Iterator[tuple[int, Any]]:
  """Yields each episode's rows, which must be as many as the metadata says.

  Args:
    meta: The dataset.
    chosen: The indices of the episodes.
    files: The Parquet files that hold them.
    keys: The columns of a second reading, which repeats no warning.
  """
  library = support.require('pyarrow', 'lerobot')
  runs, left = _runs(meta, chosen, files, keys), set(chosen)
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
  steps.warn_of_marks(source, named, ['episode_index', _DONE, _TRUNCATED])
  return named


def _marks(source: base.Input, arrays: steps.Arrays) -> steps.Arrays:
  """Returns the `terminals` and `timeouts` that LeRobot's columns imply."""
  flags = {
    key: ends.flags(key, assembly.numbers(key, arrays[key]))
    for key in (_DONE, _TRUNCATED)
    if key in arrays and key not in source.mapping.values()
  }
  marks = {'timeouts': flags[_TRUNCATED]} if _TRUNCATED in flags else {}
  # LeRobot sets next.done at a time limit too, so alone it proves nothing.
  if (done := flags.get(_DONE)) is None:
    return marks
  if _TRUNCATED in flags:
    marks['terminals'] = done & ~flags[_TRUNCATED]
  elif _SUCCESS in arrays:
    success = assembly.numbers(_SUCCESS, arrays[_SUCCESS]) == 1
    # A row after the first done one only holds the final observation.
    marks['terminals'] = done & success & ~np.append(False, done[:-1])
  return marks


def _episodes(
  source: base.Input,
  meta: Meta,
  tables: Iterator[tuple[int, Any]],
  cameras: list[str],
  named: dict[str, str],
  options: base.Options,
) -> Iterator[tuple[steps.Arrays, dict[str, Any]]]:
  """Yields each episode's arrays and facts. The first one fills in `named`."""
  roles: dict[str, str | None] = {}
  catalog = options.catalog
  listed: dict[str, str] = {}
  for index, table in tables:
    if is_first := not roles:
      keys = [key for key in table.column_names if key not in meta.videos]
      roles = {key: arrow.role(table[key].type) for key in keys}
      support.left_out(
        'An array', (k for k in keys if not roles[k]), 'Store them as numbers.'
      )
      roles = {key: role for key, role in roles.items() if role}
      roles.update(dict.fromkeys(cameras, 'video'))
      is_worded = meta.has_tasks and 'task' not in roles
      named |= _naming(source, roles | ({'task': 'array'} if is_worded else {}))
      if catalog:
        listed = _listed(named, roles, options.videos)
        cameras = [key for key in cameras if key in named.values()]
    rows = len(table)
    # A camera that is not wanted keeps its name, for a message to list.
    arrays = {
      key: np.zeros(rows, np.int64)
      for key, field in listed.items()
      if catalog and not catalog.wants(field)
    }
    for key, role in roles.items():
      with reading(place := f'{key} of episode {index}'):
        if role == 'array':
          arrays[key] = arrow.array(key, table[key].combine_chunks())
        elif key in arrays:
          continue
        elif role == 'image' and catalog and key in listed:
          stills = _Stills(meta, place, table[key])
          (first,) = stills.read(None, [0])
          arrays[key] = catalog.add(
            listed[key], stills, np.arange(rows), first.shape, first.dtype
          )
        elif role == 'image':
          arrays[key] = videos.stacked(key, _images(meta, table[key]), rows)
    times = arrays.get('timestamp')
    if times is not None:
      is_time = times.dtype.kind in 'iuf' and times.size == rows
      times = times.ravel().astype(float) if is_time else None
    for key in cameras:
      if key in arrays:
        continue
      clip = meta.clip(index, key, times)
      if catalog and key in listed:
        video = clip.video
        arrays[key] = catalog.add(
          listed[key], video, video.rows(clip.ticks), *video.frame_type
        )
      else:
        arrays[key] = clip.read()
      if is_first and clip.video.depth and not clip.video.has_depths:
        errors.warn(
          f"{key} is marked as a depth map, but lacks LeRobot's 12-bit codes. "
          'It holds the pixels of the video, which are not millimeters.'
        )
    if is_worded:
      arrays['task'] = meta.tasks(index, arrays.get('task_index'))
    if 'frame_index' in arrays and 'frame_index' not in source.mapping.values():
      _check_order(index, arrays['frame_index'])
    facts = meta.facts(index)
    if _SUCCESS in arrays:  # The last row may become a boundary, and no step.
      facts.setdefault('success', arrays[_SUCCESS].reshape(rows, -1)[-1:, 0])
    fields = {name: arrays[key] for name, key in named.items()}
    yield _marks(source, arrays) | fields, facts


def _listed(
  named: dict[str, str], roles: dict[str, str | None], all_videos: bool
) -> dict[str, str]:
  """Returns the field of each camera that a `cameras.Catalog` can hold.

  Args:
    named: The column of each field. Videos among the extras are removed from
      it, unless `all_videos`.
    roles: What each column holds.
    all_videos: `Options.videos`.
  """
  for field, key in list(named.items()):
    is_extra = field.startswith('extras/')
    if is_extra and roles.get(key) == 'video' and not all_videos:
      del named[field]
  roots = ['extras']
  if 'next_observations' not in columns.roots(named):  # Those compare pixels.
    roots.append('observations')
  return {
    key: field
    for field, key in named.items()
    if roles.get(key) in ('image', 'video') and field.split('/')[0] in roots
  }


def _check_order(index: int, frame_index: np.ndarray) -> None:
  if (np.diff(frame_index.reshape(-1)) != 1).any():
    raise errors.InputError(
      f'frame_index does not count up by 1 in episode {index}, so rows are '
      'missing or out of order. If each row does follow the one before, map it '
      f'to extras/frame_index with {errors.option("columns=")}.'
    )


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  meta = Meta(os.path.abspath(source.path))
  if not (chosen := meta.chosen(options.split)):
    raise errors.InputError(
      'Its metadata lists no episodes to read. Copy its meta folder again, or '
      'choose another split.'
    )
  if options.converting:
    meta.warn_of_rest()
  cameras, files = _cameras(meta, chosen, options), meta.data_files(chosen)
  named: dict[str, str] = {}

  def rewards() -> Iterator[np.ndarray]:
    key = named['rewards']
    for _, table in _tables(meta, chosen, files, ['episode_index', key]):
      yield arrow.array(key, table[key].combine_chunks())

  tables = _tables(meta, chosen, files)
  episodes = _episodes(source, meta, tables, cameras, named, options)
  return steps.chunks(
    episodes, len(chosen), options, conventions.LEAVES, rewards
  )


FORMAT = base.Format(
  'lerobot',
  'a LeRobot dataset',
  _detect,
  _read,
  names=steps.NAMES,
  has_splits=True,
  lists_cameras=True,
)
