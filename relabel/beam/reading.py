"""`Read`: files to a collection of chunks of episodes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam

from relabel.beam import pickling, storage
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes
from relabel.formats import alike, base, files
from relabel.jobs import file_job

pickling.register()


class Read(beam.PTransform):
  """Reads `Episodes` in chunks, with the ids that `load` would give them.

  The arguments are those of `load`, and paths may lie on any of Beam's file
  systems. Globs are matched at once. One worker reads each file or folder.
  """

  def __init__(
    self,
    path: files.Path | Iterable[files.Path],
    *,
    columns: Mapping[str, str] | None = None,
    salvage: bool = False,
    boundary_terminates: bool = False,
    split: str | None = None,
    videos: bool = False,
    autoreset: str | None = None,
    episode_rows: int | None = None,
    previous_actions: bool | None = None,
  ) -> None:
    super().__init__()
    self._paths = storage.expand(path)
    self._options = base.Options(
      boundary_terminates,
      columns=dict(columns or {}),
      salvage=salvage,
      split=split,
      videos=videos,
      autoreset=autoreset,
      episode_rows=episode_rows,
      previous_actions=previous_actions,
    )

  def expand(self, pipeline: Any) -> Any:
    return pipeline | Shards(self._paths, self._options)


class Shards(beam.PTransform):
  """`Read`, for sources that were found. A binary also checks each chunk."""

  def __init__(
    self,
    paths: list[str],
    options: base.Options,
    refuse_nan: bool = False,
    like: Episodes | None = None,
  ) -> None:
    super().__init__()
    self._paths = paths
    first = None if like is None else alike.field_types(like)
    self._arguments = (options, len(paths) > 1, refuse_nan, first)

  def expand(self, pipeline: Any) -> Any:
    return (
      pipeline
      | beam.Create(list(enumerate(self._paths)))
      | 'Chunks' >> beam.FlatMap(chunks, *self._arguments)
    )


def chunks(
  source: tuple[int, str],
  options: base.Options,
  among_others: bool,
  refuse_nan: bool,
  first: dict[str, str] | None = None,
) -> Iterator[Episodes]:
  """Yields the episodes of a numbered source, as `files.read_shards` does."""
  shard, path = source
  count = 0
  with storage.fetched(path) as local:
    for episodes, _ in files.read(local, options, optional=among_others):
      if first is not None:
        alike.check_alike(local, episodes, 'the first input', first)
      if refuse_nan:
        with files.naming(local):
          file_job.refuse_nan(episodes, count)
      count += len(episodes)
      yield episodes_lib.in_shard(episodes, shard) if among_others else episodes
