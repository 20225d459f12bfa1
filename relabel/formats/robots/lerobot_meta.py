"""What a LeRobot dataset's `meta` folder says, in versions 2 and 3."""

import bisect
import collections
import contextlib
import glob
import json
import math
import os
import re
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import support
from relabel.formats.containers import arrow, videos
from relabel.formats.datasets import rlds_minari
from relabel.formats.support import reading

INFO = 'meta/info.json'
_LAYOUT = r'^total_|_(path|size|size_in_mb|version)$'
Record = dict[str, Any]


class Meta:
  """A dataset's description.

  Attributes:
    episodes: The record of each episode, by its index, in order.
    has_tasks: Whether it says in words what the episodes do.
    videos: The features that are stored as video.
  """

  def __init__(self, folder: str) -> None:
    self._folder = folder
    self._info = info = rlds_minari.read_json(folder, INFO)
    version = str(info.get('codebase_version'))
    if not (match := re.fullmatch(r'v?([23])\.\d+', version)):
      raise errors.InputError(
        f'It has version {version:.20} of the LeRobot format, and relabel '
        'reads 2 and 3. Convert it with LeRobot, or upgrade relabel.'
      )
    self._is_v2 = match[1] == '2'
    self._opened: dict[str, videos.Video] = {}
    self._starts: dict[str, dict[str, list[float]]] = {}
    with reading('its metadata'):
      if self._is_v2:
        episodes = self._lines('meta/episodes.jsonl')
      else:
        names = self._glob('meta/episodes')
        episodes = [row for name in names for row in self._rows(name)]
      for row in episodes:
        _expect(row, 'Each episode in meta', 'episode_index', 'length')
      episodes.sort(key=lambda row: row['episode_index'])
      self.episodes = {int(row['episode_index']): row for row in episodes}
      self._tasks = self._read_tasks()
      self.has_tasks = bool(self._tasks) or any(map(_own_tasks, episodes))
      self._flags = _success_flags(episodes)
      _expect(info, INFO, 'features')
      self.videos = [
        k for k, v in info['features'].items() if v.get('dtype') == 'video'
      ]
      if len(self.episodes) < (total := info.get('total_episodes', 0)):
        errors.warn(
          f'Its metadata lists only {len(self.episodes):,} of its {total:,} '
          'episodes. The others are left out.'
        )

  def _read_tasks(self) -> dict[int, str]:
    """Returns the text of each task by its index, if the dataset lists them."""
    tasks = {}
    for name, read in (
      ('meta/tasks.parquet', self._rows),
      ('meta/tasks.jsonl', self._lines),
    )[:: -1 if self._is_v2 else 1]:
      if os.path.lexists(self.path(name)):
        for row in read(name):
          if '__index_level_0__' in row:  # pandas' index, if it has no name.
            row.setdefault('task', row['__index_level_0__'])
          _expect(row, f'Each row of {name}', 'task_index', 'task')
          tasks[row['task_index']] = str(row['task'])
        break
    return tasks

  def tasks(self, index: int, numbers: np.ndarray | None) -> np.ndarray:
    """Returns the language of an episode's rows, given their `task_index`."""
    record = self.episodes[index]
    result = np.empty(record['length'], object)  # Its rows share their text.
    listed = [] if numbers is None else numbers.reshape(-1).tolist()
    unknown = set(listed) - self._tasks.keys()
    if len(listed) == len(result) and not unknown:
      result[:] = [self._tasks[number] for number in listed]
    elif (own := _own_tasks(record)) or not (unknown and self._tasks):
      result.fill('\n'.join(own))
    else:
      raise errors.InputError(
        f'Episode {index} has task_index {min(unknown)}, which the list of '
        'tasks in meta lacks. Add that task to the list.'
      )
    return result

  def facts(self, index: int) -> dict[str, np.ndarray]:
    """Returns an episode's id and its success flags, as arrays [1]."""
    record = self.episodes[index]
    flags: dict[str, np.ndarray] = {
      k: np.array([record.get(k)], v) for k, v in self._flags.items()
    }
    return {'id': np.array([index], np.int64), **flags}

  def warn_of_rest(self) -> None:
    """Names what the dataset says of itself, which episodes don't carry."""
    layout = [key for key in self._info if re.search(_LAYOUT, key)]
    rlds_minari.warn_of_metadata(self._info, layout)

  def path(self, name: str) -> str:
    """Finds a file of the dataset. Links are followed, as in a Hub's cache."""
    if re.match(r'[/\\]|\w:', name) or '..' in re.split(r'[/\\]', name):
      raise errors.InputError(
        f'Its metadata names {name:.200}, which lies outside of it. Make the '
        'path relative to its folder.'
      )
    return os.path.join(self._folder, name)

  def file(self, name: str) -> str:
    """Does `path`, for a file that must be there."""
    if not os.path.isfile(path := self.path(name)):
      raise support.DamageError(name, 'the file is missing')
    with open(path, 'rb') as file:
      support.refuse_pointer(name, file.read(64))
    return path

  def parquet(self, name: str) -> Any:
    """Opens a Parquet file, having checked the sizes that it states."""
    return arrow.parquet(self.file(name), name)

  def chosen(self, split: str | None) -> list[int]:
    """Returns the episodes of a split, which is written like `0:100`."""
    if split is None:
      return list(self.episodes)
    with reading(INFO):
      splits = self._info.get('splits') or {}
      support.check_split(split, splits)
      start, stop = map(int, splits[split].split(':'))
    return [index for index in self.episodes if start <= index < stop]

  def data_files(self, episodes: list[int]) -> list[str]:
    """Returns the files that hold these episodes, and perhaps others."""
    found = self._glob('data')
    listed = found  # LeRobot 3 reads every file, whatever the records say.
    if self._is_v2:
      with reading(INFO):
        listed = [self._fill('data_path', index) for index in self.episodes]
        wanted = [self._fill('data_path', index) for index in episodes]
    else:
      with contextlib.suppress(errors.InputError):
        listed = self._listed_files() or found
      wanted = listed
    if stray := sorted(set(found) - set(map(_plain, listed))):
      errors.warn(
        f'Left out {len(stray):,} of its data files, such as {stray[0]}, '
        'which its metadata does not list.'
      )
    return list(dict.fromkeys(wanted))

  def _listed_files(self) -> list[str]:
    """Returns the files that version 3 names, if they have rows enough."""
    with reading('its metadata'):
      names = dict.fromkeys(
        self._fill('data_path', index, 'data') for index in self.episodes
      )
      lacking = sum(record['length'] for record in self.episodes.values())
      for name in names:
        with self.parquet(name) as file:
          lacking -= file.metadata.num_rows
    return [] if lacking > 0 else list(names)

  def video_name(self, index: int, key: str) -> str:
    """Returns the file that holds a camera's view of an episode."""
    with reading('its metadata'):
      return self._fill('video_path', index, f'videos/{key}', video_key=key)

  def clip(self, index: int, key: str, times: np.ndarray | None) -> videos.Clip:
    """Returns a camera's view of an episode, given its rows' timestamps."""
    name = self.video_name(index, key)
    with reading('its metadata'):
      if name not in self._opened:
        depth = _depth(key, self._info['features'][key])
        self._opened[name] = videos.Video(self.file(name), name, depth)
      span = (0, math.inf) if self._is_v2 else self._span(index, key)
    rows = self.episodes[index]['length']
    return self._opened[name].clip(index, span, rows, times)

  def _span(self, index: int, key: str) -> tuple[float, float]:
    """Returns a clip's seconds, which end where the next clip starts."""
    field = f'videos/{key}/from_timestamp'
    if key not in self._starts:
      by_file = collections.defaultdict(list)
      for other, record in self.episodes.items():
        if record.get(field) is not None:
          by_file[self.video_name(other, key)].append(float(record[field]))
      self._starts[key] = {
        k: [*sorted(v), math.inf] for k, v in by_file.items()
      }
    record = self.episodes[index]
    _expect(record, f'Episode {index} in meta', field)
    starts = self._starts[key][self.video_name(index, key)]
    start = float(record[field])
    stop = record.get(f'videos/{key}/to_timestamp')
    following = starts[bisect.bisect_right(starts, start)]
    return start, following if stop is None else min(stop, following)

  def _fill(
    self, template: str, index: int, group: str = '', **values: Any
  ) -> str:
    """Fills in a path. `str.format` would let it reach into objects."""
    _expect(self._info, INFO, template)
    chunk = index // (self._info.get('chunks_size') or 1000)
    values.update(episode_index=index, episode_chunk=chunk)
    if self._is_v2:  # Other writers borrow the names of version 3.
      values.update(chunk_index=chunk, file_index=index)
    else:
      record = self.episodes[index]
      for name in ('chunk_index', 'file_index'):
        _expect(record, f'Episode {index} in meta', f'{group}/{name}')
        values[name] = int(record[f'{group}/{name}'])

    def filled(match: re.Match[str]) -> str:
      if match[1] not in values:
        raise errors.InputError(
          f'{template} in {INFO} holds {match[0]:.80}. Write it with '
          f'{", ".join(values)}.'
        )
      return format(values[match[1]], match[2] or '')

    return re.sub(r'\{(\w+)(?::(\d{0,2}d))?\}', filled, self._info[template])

  def _glob(self, folder: str) -> list[str]:
    pattern = f'{folder}/**/*.parquet'
    names = glob.glob(pattern, root_dir=self._folder, recursive=True)
    names = list(map(_plain, names))
    return sorted(names, key=lambda name: re.sub(r'\d+', _padded, name))

  def _lines(self, name: str) -> list[Record]:
    path = self.file(name)
    size = os.path.getsize(path)
    support.check_limit(f'bytes in {name}', size, support.MAX_RECORD_BYTES)
    records = []
    with open(path, 'rb') as file:
      for number, line in enumerate(file, 1):
        with reading(f'line {number} of {name}'):
          records += [json.loads(line)] if line.strip() else []
    return records

  def _rows(self, name: str) -> list[Record]:
    with reading(name), self.parquet(name) as file:
      keys = [k for k in file.schema_arrow.names if not k.startswith('stats/')]
      parts = map(arrow.records, arrow.batches(file, keys))
      return [record for part in parts for record in part]


def _expect(record: Record, place: str, *keys: str) -> None:
  if absent := [key for key in keys if record.get(key) is None]:
    raise errors.InputError(
      f'{place} should have {" and ".join(absent)}, as LeRobot writes. Add '
      'what is missing.'
    )


def _own_tasks(record: Record) -> list[str]:
  """Returns the texts that an episode's own record gives."""
  tasks = record.get('tasks') or record.get('task')
  tasks = tasks if isinstance(tasks, list) else [tasks]
  return list(dict.fromkeys(task for task in tasks if isinstance(task, str)))


def _success_flags(episodes: list[Record]) -> dict[str, type]:
  """Finds the records' flags, and their types. With gaps, a flag is a float."""
  flags: dict[str, type] = {}
  for key in sorted({key for record in episodes for key in record}):
    if re.search(r'success(ful)?$', key) and '/' not in key:
      kinds = {type(record.get(key)) for record in episodes}
      if kinds <= {bool, int, float, type(None)}:
        flags[key] = bool if kinds == {bool} else float
  return flags


def _depth(key: str, feature: Record) -> videos.Depth | None:
  """Returns how a camera encodes depths, or None if it films colors."""
  info = (feature.get('video_info') or {}) | (feature.get('info') or {})
  if not (info.get('is_depth_map') or info.get('video.is_depth_map')):
    return None
  given = {name: info.get(f'video.{name}') for name in videos.Depth._fields}
  depth = videos.Depth(**{k: v for k, v in given.items() if v is not None})
  if depth.depth_min >= depth.depth_max or (
    depth.use_log and depth.depth_min + depth.shift <= 0
  ):
    raise errors.InputError(
      f'{key} in {INFO} should have video.depth_min below video.depth_max, '
      'and above minus video.shift. Give the values that it was encoded with.'
    )
  return depth


def _plain(name: str) -> str:
  return os.path.normpath(name).replace(os.sep, '/')


def _padded(number: re.Match[str]) -> str:
  return number[0].zfill(20)
