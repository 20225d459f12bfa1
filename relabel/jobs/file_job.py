"""Reads files, transforms the episodes and writes a file, chunk by chunk."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import base, files
from relabel.jobs import head as head_lib
from relabel.jobs import progress
from relabel.transforms import run as run_lib
from relabel.transforms import runner as runner_lib
from relabel.transforms import summary

MakeTransform = Callable[[head_lib.Head[Any]], run_lib.Transform]


def run(
  inputs: Sequence[str],
  output: str,
  make_transform: MakeTransform | None = None,
  *,
  options: base.Options,
  format: str | None = None,
  overwrite: bool = False,
  seed: int | None = None,
) -> tuple[summary.Summary, int]:
  """Does the job. If it fails, `output` is left as it was.

  Args:
    inputs: Files, folders or globs with the same fields.
    output: The file to write, which may be one of `inputs`, though no glob
      matches it. It is checked before anything is read.
    make_transform: Fits a transform to the start of the input. None copies.
    options: How to read.
    format: As in `save`.
    overwrite: Whether to replace a file that exists.
    seed: Fixes the random draws. None draws a seed.

  Returns:
    What was done, and the seed.
  """
  files.writer_for(output, overwrite, format)
  paths = files.expand(inputs, output)
  options = dataclasses.replace(options, converting=True)
  with contextlib.closing(_read(paths, options)) as chunks:
    head = head_lib.Head(chunks, lambda chunk: chunk.episodes)
    transform = make_transform(head) if make_transform else None
    runner = runner_lib.Runner(transform, seed)
    results = _feed(runner, head)
    try:
      with contextlib.closing(results):
        files.save(results, output, format=format, overwrite=overwrite)
    except OSError as error:
      raise errors.InputError(
        f'{output} was not written: {error.strerror or error}. Make room for '
        'twice its size, or write it elsewhere.'
      ) from error
  return runner.summary(), runner.seed


def _feed(
  runner: runner_lib.Runner, chunks: Iterable[base.Chunk]
) -> Generator[Episodes, None, None]:
  """Yields the results, and shows how far through the input they have come."""
  frames, before = 0, 0.0
  with progress.meter() as report:
    for episodes, done in chunks:
      passed = 0
      for result in runner.feed(episodes):
        yield result
        frames += result.num_frames
        is_source = np.isin(
          episodes.facts['id'], result.facts['source_id'][-1:]
        )
        passed = is_source.nonzero()[0].max(initial=passed)
        report(
          before + (done - before) * passed / max(len(episodes), 1), frames
        )
      report(done, frames)
      before = done


def _read(
  paths: Sequence[str], options: base.Options
) -> Generator[base.Chunk, None, None]:
  """Yields the checked chunks of all the files, as if they were one."""
  counts = [0] * len(paths)
  for shard, chunk in files.read_shards(paths, options):
    with files.naming(paths[shard]):
      refuse_nan(chunk.episodes, counts[shard])
    counts[shard] += len(chunk.episodes)
    yield chunk
  for path, count in zip(paths, counts, strict=True):
    if not count:
      errors.warn(f'{path} holds no episodes.')


def refuse_nan(episodes: Episodes, before: int) -> None:
  names = ('observation', 'action', 'reward', 'discount')
  fields = {name: getattr(episodes, name) for name in names}
  for name, column in nest.named(fields).items():
    if column.dtype.kind in 'fc' and (bad := np.isnan(column)).any():
      frame = bad.nonzero()[0][0]
      episode = episodes.boundaries.searchsorted(frame)
      raise errors.InputError(
        f'{name} is NaN in episode {before + episode}, frame '
        f'{frame - episodes.starts[episode]} (both counted from 0). Repair or '
        'drop that episode; `relabel.load` reads the file as it is.'
      )
