"""What a LeRobot dataset's `meta` folder says, in versions 2 and 3."""

import glob
import json
import os
import re
from typing import Any

from relabel.episodes import errors
from relabel.formats import support
from relabel.formats.datasets import rlds_minari
from relabel.formats.support import reading

INFO = 'meta/info.json'
_LAYOUT = r'^total_|_(path|size|size_in_mb|version)$'
Record = dict[str, Any]


class Meta:
  """A dataset's description.

  Attributes:
    fps: Rows in a second.
    episodes: The record of each episode, by its index, in order.
    tasks: The text of each task, by its index.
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
    with reading('its metadata'):
      if self._is_v2:
        episodes = self._lines('meta/episodes.jsonl')
        tasks = self._lines('meta/tasks.jsonl')
      else:
        names = self._glob('meta/episodes')
        episodes = [row for name in names for row in self._rows(name)]
        tasks = self._rows('meta/tasks.parquet')
      episodes.sort(key=lambda row: row['episode_index'])
      self.episodes = {int(row['episode_index']): row for row in episodes}
      # In version 3 the text is pandas' index, which may have no name.
      self.tasks = {
        row['task_index']: str(
          row['task' if 'task' in row or self._is_v2 else '__index_level_0__']
        )
        for row in tasks
      }
      self.fps = float(info['fps'])
      self.videos = [
        k for k, v in info['features'].items() if v['dtype'] == 'video'
      ]
      if len(self.episodes) < (total := info.get('total_episodes', 0)):
        errors.warn(
          f'Its metadata lists only {len(self.episodes):,} of its {total:,} '
          'episodes. The others are left out.'
        )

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
    library = support.require('pyarrow.parquet', 'lerobot')
    path = self.file(name)
    file = library.ParquetFile(os.path.abspath(path))
    about, size = file.metadata, 0
    support.check_limit('arrays', about.num_columns, support.MAX_COLUMNS)
    for group in map(about.row_group, range(about.num_row_groups)):
      for column in map(group.column, range(group.num_columns)):
        size += max(column.total_uncompressed_size, 4 * column.num_values)
    limit = support.expansion_limit(os.path.getsize(path))
    support.check_limit(f'bytes in {name}', size, limit)
    return file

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
    if not self._is_v2:
      return self._glob('data')  # As LeRobot finds them.
    with reading(INFO):
      return [self._fill('data_path', index) for index in episodes]

  def video(self, index: int, key: str) -> tuple[str, float]:
    """Returns an episode's video, and the second at which it starts there."""
    with reading('its metadata'):
      if self._is_v2:
        return self._fill('video_path', index, video_key=key), 0
      chunk, file, start = (
        self.episodes[index][f'videos/{key}/{name}']
        for name in ('chunk_index', 'file_index', 'from_timestamp')
      )
      values = {'video_key': key, 'chunk_index': chunk, 'file_index': file}
      return self._fill('video_path', index, **values), float(start)

  def _fill(self, template: str, index: int, **values: Any) -> str:
    """Fills in a path. `str.format` would let it reach into objects."""
    values['episode_index'] = index
    values['episode_chunk'] = index // self._info.get('chunks_size', 1000)
    return re.sub(
      r'\{(\w+)(?::(\d{0,2}d))?\}',
      lambda match: format(values[match[1]], match[2] or ''),
      self._info[template],
    )

  def _glob(self, folder: str) -> list[str]:
    pattern = f'{folder}/**/*.parquet'
    names = glob.glob(pattern, root_dir=self._folder, recursive=True)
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
      return file.read(keys).to_pylist()


def _padded(number: re.Match[str]) -> str:
  return number[0].zfill(20)
