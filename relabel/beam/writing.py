"""`Write`: each bundle drafts a shard, and one last step names them all.

Only an attempt that succeeds hands on its draft, so the drafts of failed and
repeated attempts are deleted unseen.
"""

import os
import pickle
import re
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.transforms import window

from relabel.beam import claims, pickling, storage
from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import alike, files

pickling.register()


class _Output(NamedTuple):
  stem: str
  suffix: str
  format: str
  overwrite: bool
  scratch: str

  def endings(self) -> tuple[str, ...]:
    """The files of a shard, with the data last."""
    return (*files.WRITABLE[self.format].sidecars, '')

  def existing(self) -> list[str]:
    """The files of the shards that are there, of any run."""
    endings = '|'.join(re.escape(self.suffix + e) for e in self.endings())
    shard = re.compile(rf'-\d{{5,}}-of-\d{{5,}}({endings})')
    found = sorted(storage.starting_with(f'{self.stem}-'))
    return [path for path in found if shard.fullmatch(path, len(self.stem))]

  def check(self, old: list[str]) -> None:
    if old and not self.overwrite:
      raise errors.InputError(
        f'{old[0]} exists. Pass {errors.option("overwrite=True")} to replace '
        'all those shards, or choose another name.'
      )


class Write(beam.PTransform):
  """Writes a bounded collection of `Episodes`, and gives the shards' paths.

  Args:
    path: On any of Beam's file systems. For `out.npz`, the shards are named
      like `out-00000-of-00003.npz`. The runner decides how many there are.
    format: As in `save`, but none that is a folder.
    overwrite: Whether to replace the shards of an earlier run, all of them.
  """

  def __init__(
    self,
    path: files.Path,
    *,
    format: str | None = None,
    overwrite: bool = False,
  ) -> None:
    super().__init__()
    path = storage.absolute(os.fspath(path))
    folder, name = FileSystems.split(path)
    with tempfile.TemporaryDirectory() as empty:
      try:
        kind = files.writer_for(os.path.join(empty, name), True, format)
      except errors.InputError as error:
        raise errors.InputError(
          str(error).replace(empty + os.sep, '')
        ) from None
    if kind.folder:
      raise errors.InputError(
        f"{kind.name} is a folder, which can't be written in shards. Write "
        '.npz files, and convert them with relabel-copy.'
      )
    if storage.is_local(path) and not os.path.isdir(folder):
      raise errors.InputError(
        f"{path} can't be written: there is no folder {folder}. Create it "
        'first.'
      )
    scratch = FileSystems.join(folder, f'.relabel-{uuid.uuid4().hex}.partial')
    stem, suffix = split_suffix(path)
    self._output = _Output(stem, suffix, kind.name, overwrite, scratch)
    self._output.check(self._output.existing())
    if FileSystems.exists(path):
      errors.warn(
        f'{path} stays as it is, beside the new shards. Remove it if it is '
        'from an earlier run.'
      )

  def expand(self, episodes: Any) -> Any:
    path = self._output.stem + self._output.suffix
    claims.claim(episodes.pipeline, f'the output {path}')
    return (
      episodes
      | 'Draft' >> beam.ParDo(_Draft(self._output))
      | 'Gather' >> beam.combiners.ToList()
      | 'Publish' >> beam.FlatMap(_publish, self._output)
    )


def split_suffix(path: str) -> tuple[str, str]:
  """Splits a path where a shard's number goes, before what names a format."""
  stem, suffix = os.path.splitext(path)
  stem = re.sub(r'(?i)\.transitions$', '', stem) if suffix else stem
  return stem, path[len(stem) :]


def check_inputs(write: Write, inputs: list[str]) -> None:
  """Lets a job replace shards that it reads only if they are all it reads."""
  output = write._output
  old = {path for path in output.existing() if path.endswith(output.suffix)}
  if (both := old.intersection(inputs)) and old != set(inputs):
    raise errors.InputError(
      f'{min(both)} is both an input and a shard of the output, all of which '
      'would be replaced. Choose another output, or read just those shards.'
    )


def discard_drafts(write: Write) -> None:
  """Deletes what a pipeline that failed has left."""
  storage.delete_folder(write._output.scratch)


class _Draft(beam.DoFn):
  """Spools a bundle to disk, since Beam pushes chunks and formats pull them."""

  def __init__(self, output: _Output) -> None:
    super().__init__()
    self._output = output
    self._spool: Any = None

  def start_bundle(self) -> None:
    self.teardown()  # An attempt that failed may have left a spool.
    self._count = 0

  def process(self, element: Episodes) -> list[Any]:
    for episodes in episodes_lib.chunks_of(element):
      if self._spool is None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._types = alike.field_types(episodes)
      _check_alike(alike.field_types(episodes), self._types)
      pickle.dump(episodes, self._spool, pickle.HIGHEST_PROTOCOL)
      self._count += 1
    return []

  def finish_bundle(self) -> Iterator[Any]:
    if self._spool is None:
      return
    output, name = self._output, uuid.uuid4().hex + self._output.suffix
    draft = FileSystems.join(output.scratch, name)
    self._spool.seek(0)
    chunks = (pickle.load(self._spool) for _ in range(self._count))
    if storage.is_local(draft):
      os.makedirs(output.scratch, exist_ok=True)
      files.save(chunks, draft, format=output.format)
    else:
      with tempfile.TemporaryDirectory(prefix='relabel-') as folder:
        files.save(chunks, os.path.join(folder, name), format=output.format)
        for ending in output.endings():
          storage.copy(os.path.join(folder, name + ending), draft + ending)
    self.teardown()
    yield window.GlobalWindows.windowed_value((draft, self._types))

  def teardown(self) -> None:
    if self._spool is not None:
      self._spool.close()
      self._spool = None


def _check_alike(types: dict[str, str], first: dict[str, str]) -> None:
  if problem := nest.differences(types, first):
    raise errors.InputError(
      f'The episodes differ in their fields: {problem}. Only those with the '
      'same fields and dtypes can be written together.'
    )


def _publish(
  drafts: list[tuple[str, dict[str, str]]], output: _Output
) -> list[str]:
  """Names the drafts. Run again after a failure, it does what is left."""
  if not drafts:
    raise errors.InputError('There is nothing to save: pass some Episodes.')
  shards = {}
  for index, (draft, types) in enumerate(sorted(drafts, key=lambda d: d[0])):
    _check_alike(types, drafts[0][1])
    place = f'{index:05}-of-{len(drafts):05}'
    shards[draft] = f'{output.stem}-{place}{output.suffix}'
  moves = {d + e: s + e for d, s in shards.items() for e in output.endings()}
  waiting = set(storage.starting_with(FileSystems.join(output.scratch, '')))
  moved = {shard for draft, shard in moves.items() if draft not in waiting}
  existing = output.existing()
  if lost := moved.difference(existing):
    raise errors.InputError(
      f'The draft of {min(lost)} is gone. Write to a place that all workers '
      'share.'
    )
  # An object store renames by copying and then deleting, so a shard may be ours
  # though its draft still waits. This file says that no old shard is left.
  cleared = FileSystems.join(output.scratch, 'cleared')
  if rest := [draft for draft in moves if draft in waiting]:
    if cleared not in waiting:
      # The old shards leave first, so that they are never seen beside new ones.
      if old := [path for path in existing if path not in moved]:
        output.check(old)
        storage.delete(old)
      FileSystems.create(cleared).close()
    FileSystems.rename(rest, [moves[draft] for draft in rest])
  storage.delete_folder(output.scratch)
  return list(shards.values())
