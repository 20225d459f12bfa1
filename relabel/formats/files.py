"""`load` and `save`, and the table of formats behind them."""

import collections
import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import (
  Generator,
  Iterable,
  Iterator,
  Mapping,
  Sequence,
)
from typing import Any

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import (
  alike,
  atomic,
  base,
  episode_files,
  globs,
  names,
  support,
)
from relabel.formats import columns as columns_lib
from relabel.formats.arrays import (
  baselines,
  d3rlpy,
  d4rl,
  dreamer,
  episodic,
  experts,
  mat,
  ogbench,
  trajectories,
  transitions,
)
from relabel.formats.datasets import minari, rlds
from relabel.formats.robots import (
  aloha,
  diffusion_policy,
  isaac_lab,
  lerobot,
  libero,
  maniskill,
  robomimic,
)
from relabel.formats.tfagents import checkpoint, tfrecord

Path = str | os.PathLike[str]

# The first that detects a source reads it.
FORMATS = (
  tfrecord.FORMAT,
  checkpoint.FORMAT,
  experts.IMITATION_FOLDER,
  rlds.FORMAT,
  minari.FORMAT,
  lerobot.FORMAT,
  diffusion_policy.FORMAT,
  libero.FORMAT,
  isaac_lab.FORMAT,
  robomimic.FORMAT,
  maniskill.FORMAT,
  trajectories.FORMAT,
  mat.FORMAT,
  d3rlpy.FORMAT,
  experts.STABLE_BASELINES,
  experts.IMITATION,
  dreamer.FORMAT,
  ogbench.FORMAT,
  transitions.FORMAT,
  aloha.FORMAT,
  aloha.PLAIN,
  d4rl.FORMAT,
  baselines.FORMAT,
  episodic.FORMAT,
)
_ENDINGS = ('.h5', '.hdf5', '.mat', '.npz', '.pkl', '.tfrecord', '.zip')
WRITABLE = {
  known.name: known
  for known in sorted(FORMATS, key=lambda known: known.name != 'npz')
  if known.write
}


def load(
  path: Path | Iterable[Path],
  *,
  columns: Mapping[str, str] | None = None,
  salvage: bool = False,
  boundary_terminates: bool = False,
  split: str | None = None,
  videos: bool = False,
  autoreset: str | None = None,
  episode_rows: int | None = None,
  previous_actions: bool | None = None,
) -> Episodes:
  """Reads episodes, in a format that is told from the content.

  Args:
    path: A file, a folder or a glob, or a list of them. The matches of a glob,
      or a folder's files of one episode each, are read in natural order, 2
      before 10. Episodes from several sources get new ids. No code in a file is
      ever run.
    columns: For names that the format expects, the names that the file uses, as
      in `{'observations': 'states'}`.
    salvage: Keeps the whole episodes before any damage, with a warning, where
      the format shows that they are sound.
    boundary_terminates: Reads discount 0 on a boundary frame as a termination
      of the step before it.
    split: The split to read, such as `train`, in a format that has splits.
    videos: Decodes a LeRobot dataset's videos into the observations.
    autoreset: How the environment that a log of arrays came from was reset:
      `next_step`, `same_step` or `disabled`. By default the rows tell. With it,
      arrays may be [time, environments, ...].
    episode_rows: A time limit that a log of arrays doesn't mark, in rows.
    previous_actions: Reads each row of plain arrays as holding the action and
      the reward that led into its observation, not those that leave it. False
      says that they leave it, even if the arrays are named like DrQ's.

  Returns:
    The episodes. Their `fragments` count what was not a whole episode.

  Raises:
    InputError: A source is missing, damaged or in no known format.
  """
  options = base.Options(
    boundary_terminates,
    columns={} if columns is None else columns,
    salvage=salvage,
    split=split,
    videos=videos,
    autoreset=autoreset,
    episode_rows=episode_rows,
    previous_actions=previous_actions,
    chunk_bytes=2 << 20,  # A reader holds a few, on top of what is loaded.
  )
  chunks = read_all(expand(path), options)
  return episodes_lib.join(chunk.episodes for chunk in chunks)


def save(
  episodes: Episodes | Iterable[Episodes],
  path: Path,
  *,
  format: str | None = None,
  overwrite: bool | None = None,
) -> None:
  """Writes episodes. If that fails, `path` is left as it was.

  Args:
    episodes: `Episodes`, or chunks of them such as `stream` yields. Chunks are
      written as they come, so together they may be larger than memory.
    path: The file or folder to create.
    format: `npz`, `mat`, `tfrecord`, `checkpoint`, `rlds` or `minari`. By
      default, the ending of `path` tells. A warning names what it can't hold.
    overwrite: True replaces any file, and False none. By default, only what
      relabel wrote is replaced. A folder is never replaced if it holds anything
      besides a dataset in that format.

  Raises:
    InputError: The episodes can't be stored, or not under that name.
    OSError: Writing failed, as on a full disk.
  """
  path = os.fspath(path)
  kind = writer_for(path, overwrite, format)
  with atomic.replacing(path, overwrite, kind) as draft:
    assert kind.write
    kind.write(alike.checked_chunks(episodes), draft)


def writer_for(
  path: str, overwrite: bool | None, name: str | None = None
) -> base.Format:
  """Chooses the format for `path`, and checks that it may be written."""
  if name is not None and name not in WRITABLE:
    raise errors.InputError(
      f'{name!r} is no format that can be written. Choose from '
      f'{", ".join(WRITABLE)}.'
    )
  suffixes = {k.suffix: k for k in WRITABLE.values() if k.suffix}
  ending = os.path.splitext(path)[1].lower()
  kind = WRITABLE[name] if name else suffixes.get(ending)
  if suffixes.get(ending, kind) is not kind:
    raise errors.InputError(
      f'{path} ends in {ending}, which contradicts '
      f'{errors.option("format=")}{name}. Change one.'
    )
  if kind is None:
    raise errors.InputError(
      f'{path} names no format that can be written. End the name in '
      f'{" or ".join(suffixes)}, or pass '
      f'{errors.option("format=")}{"|".join(WRITABLE)}.'
    )
  atomic.check(path, overwrite, kind)
  return kind


def expand(paths: Any, output: str | None = None) -> list[str]:
  """Returns the sources that paths and globs name, having found each.

  Args:
    paths: As in `load`.
    output: What the job will write. No glob matches it, or anything in it.
  """
  is_list = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
  sidecars = [ending for known in FORMATS for ending in known.sidecars]
  result = []
  for path in paths if is_list else [paths]:
    if not isinstance(path, str | bytes | os.PathLike):
      raise errors.InputError(f'{path!r:.80} is no path. Name a file.')
    path = os.fsdecode(path)
    if os.path.exists(path) or not re.search(r'[*?[]', path):
      with naming(path):
        os.stat(path)  # A mistyped name should not wait for those before it.
        result += _episode_files(path, output) or [path]
      continue
    found = set(glob.glob(globs.pattern(path), recursive=True))
    found -= {name + ending for name in found for ending in sidecars}
    if not found:
      raise errors.InputError(f'{path} matches nothing. Check the pattern.')
    if own := {
      name for name in found if output and globs.lies_in(name, output)
    }:
      if own == found:
        raise errors.InputError(
          f'{path} matches only the output. To read that, name it in full.'
        )
      errors.warn(
        f'{path} matches the output {output}, which is not read. To read it, '
        'name it in full.'
      )
    result += globs.in_order(found - own)
  if not result:
    raise errors.InputError('The list of paths is empty. Name a file.')
  return result


def _episode_files(folder: str, output: str | None) -> list[str]:
  """Returns the files of a folder that holds an episode a file, or none."""
  if not os.path.isdir(folder):
    return []
  with contextlib.ExitStack() as stack:
    if any(known.detect(base.Input(folder, stack)) for known in FORMATS):
      return []
  paths = [
    path
    for path in glob.glob(os.path.join(glob.escape(folder), '*'))
    if path.endswith(('.h5', '.hdf5', '.npz'))
    and not (output and globs.lies_in(path, output))
  ]
  paths.sort(key=globs.natural)
  for path in paths:
    # A damaged file is reported, or salvaged, when its turn comes.
    with (
      contextlib.suppress(errors.InputError, support.DamageError),
      contextlib.ExitStack() as stack,
    ):
      if not detect(base.Input(path, stack)).file_per_episode:
        return []
      ending = os.path.splitext(path)[1]
      return [other for other in paths if other.endswith(ending)]
  return []


def read_all(
  paths: Sequence[str], options: base.Options
) -> Generator[base.Chunk, None, None]:
  """Yields the chunks of the sources that `expand` gave, as if of one."""
  return (chunk for _, chunk in read_shards(paths, options))


def read_shards(
  paths: Sequence[str], options: base.Options
) -> Generator[tuple[int, base.Chunk], None, None]:
  """Does `read_all`, and gives with each chunk the number of its source."""
  first: tuple[str, dict[str, str]] | None = None
  survey = functools.partial(episode_files.paid_only_last, paths, options)
  dataset = base.Dataset(paths, functools.cache(survey))
  if len(paths) > 1:
    options = dataclasses.replace(options, dataset=dataset)
  for shard, path in enumerate(paths):
    for episodes, done in read(path, options, optional=len(paths) > 1):
      first = first or (path, alike.field_types(episodes))
      alike.check_alike(path, episodes, *first)
      if len(paths) > 1:
        episodes = episodes_lib.in_shard(episodes, shard)
      yield shard, base.Chunk(episodes, (shard + done) / len(paths))
  if dataset.empty == len(paths):
    raise errors.InputError('None of the files has any steps. Name others.')
  if first is None:
    raise errors.InputError('Nothing can be salvaged. Copy the files again.')
  if dataset.empty:
    episodes = episodes[:0]
    episodes.fragments = collections.Counter(lone_boundary=dataset.empty)
    yield len(paths) - 1, base.Chunk(episodes, 1.0)


def read(
  path: str, options: base.Options, *, optional: bool = False
) -> Generator[base.Chunk, None, None]:
  """Yields a source's episodes in one or more chunks.

  Args:
    path: A file or a folder.
    options: How to read.
    optional: Whether salvaging nothing is only a warning, and gives no chunk.
      A file of one episode with no steps then gives none either.
  """
  count = 0
  with naming(path), contextlib.ExitStack() as stack:
    source = base.Input(path, stack, options.columns)
    try:
      kind = detect(source)
      if options.split is not None and not kind.has_splits:
        raise errors.InputError(
          f'It is {kind.description}, which has no splits. Leave '
          f'{errors.option("split")} out.'
        )
      if (options.autoreset or options.episode_rows) and not kind.finds_ends:
        errors.warn(names.ends_are_given())
      if options.previous_actions and not kind.convention_is_open:
        raise errors.InputError(
          f'It is {kind.description}, whose rows have a known meaning. Leave '
          f'{errors.option("previous_actions")} out.'
        )
      if not kind.file_per_episode:
        options = dataclasses.replace(options, dataset=None)
      if kind.names:
        names.warn_of_targets(options.columns, kind.names)
      for chunk in kind.read(source, options):
        if options.columns and not source.was_renamed:
          raise errors.InputError(
            f"The columns of {kind.description} can't be mapped. Leave the "
            'mapping out.'
          )
        count += len(chunk.episodes)
        yield chunk
    except support.NoStepsError:
      if not optional:
        raise
      if options.dataset:
        options.dataset.empty += 1
    except support.DamageError as error:
      if options.salvage and (count or optional):
        errors.warn(f'{path}: {error} Kept the {count:,} episodes before it.')
        return
      remedy = 'No whole episode can be salvaged: copy or write it again.'
      if count:
        remedy = (
          f'Copy it again, or pass {errors.option("salvage=True")} for the '
          'whole episodes before the damage.'
        )
      raise errors.InputError(f'{error} {remedy}') from error


def detect(source: base.Input) -> base.Format:
  """Returns the format of a source, or says what it holds instead."""
  if not source.is_folder and not os.path.isfile(source.path):
    os.stat(source.path)
    raise errors.InputError('It is not a regular file. Save it to one first.')
  support.refuse_pointer('It', source.head)
  for known in FORMATS:
    if known.detect(source):
      return known
  if source.is_folder:
    raise errors.InputError(
      'It is a folder, but no checkpoint, RLDS, Minari, LeRobot or zarr '
      f'dataset. {_what_to_name(source)}'
    )
  if not source.head:
    raise errors.InputError('The file is empty. Copy or write it again.')
  if held := ', '.join(sorted(columns_lib.roots(source.table))[:12]):
    raise errors.InputError(
      f'Its format is unknown (it holds {held}). Map its names with '
      f'{errors.option("columns=")}, to those of a Trajectory (step_type, '
      'observation, ...), of transitions (observations, actions, terminals, '
      '...) or of episodes (obs, acs, done).'
    )
  raise errors.InputError(
    'Its format is unknown. Pass '
    f'{", ".join(known.description for known in FORMATS)}.'
  )


def _what_to_name(source: base.Input) -> str:
  """Suggests the nearest dataset, or glob of files, under a folder."""
  for depth in range(3):
    pattern = os.path.join(glob.escape(source.path), *'*' * (depth + 1))
    for path in sorted(itertools.islice(glob.iglob(pattern), 1000)):
      folder, ending = os.path.dirname(path), os.path.splitext(path)[1]
      inner = base.Input(path, source.stack)
      if inner.is_folder and any(known.detect(inner) for known in FORMATS):
        return f'Name one that it holds, such as {path}.'
      if not inner.is_folder and ending in _ENDINGS:
        files = os.path.join(folder, f'*{ending}')
        return f'Name a file in it, or pass a glob such as {files}.'
  return 'Name a file in it, or pass a glob.'


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
  """Puts `path` before the message of what goes wrong in reading it."""
  try:
    yield
  except errors.InputError as error:
    raise errors.InputError(f'{path}: {error}') from error.__cause__
  except OSError as error:
    raise errors.InputError(
      f'{path}: {error.strerror or error}. Name a file that can be read.'
    ) from error
  except RecursionError as error:
    raise errors.InputError(
      f'{path}: Its data is nested too deeply. Save plain arrays.'
    ) from error
