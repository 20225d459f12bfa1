"""Opens episodes for sampling, and leaves in their files what it can."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import base, cameras, files, images, mapped, support

_Size = tuple[int, int]


def open_all(
  paths: Any,
  options: base.Options,
  keys: Iterable[str] | None = None,
  image_size: Sequence[int] | None = None,
  checksums: list[int] | None = None,
) -> list[Episodes]:
  """Returns the episodes that `load` gives, in one or more parts.

  An `.npz` that relabel wrote is mapped into memory. The cameras of LeRobot
  datasets and of robots' HDF5 files are `cameras.Camera` columns, which read
  only the frames that are indexed. Everything else is loaded.

  Args:
    paths: A path, a glob, or a list of them.
    options: How to read.
    keys: The parts of a dictionary observation to keep, by names like `state`,
      `images/top` or `images`. A video that is named needs no `options.videos`.
    image_size: The height and width to give each image in the observation.
    checksums: If given, it is extended by numbers that depend on the data. The
      pixels of cameras are not read for them.
  """
  names, size = _checked_keys(keys), _checked_size(image_size)
  paths = files.expand(paths)
  # Only these options can change what an .npz of ours is read as.
  is_plain = options == base.Options(
    chunk_bytes=options.chunk_bytes,
    salvage=options.salvage,
    videos=options.videos,
  )
  if is_plain and (parts := mapped.map_all(paths, checksums)):
    return [view(part, names, size) for part in parts]
  catalog = cameras.Catalog(names)
  if all(_lists_cameras(path, options) for path in paths):
    options = dataclasses.replace(options, catalog=catalog)

  def reduced(chunk: Episodes) -> Episodes:
    """Picks and resizes what is loaded, before the chunks add up."""
    chunk = _resized(_picked(chunk, names), size)
    return _with(chunk, nest.map(lambda x: x[:], chunk.observation))

  episodes = mapped.load(paths, options, reduced)
  if checksums is not None:
    checksums += mapped.checksums_of(episodes)
    checksums += [stamp[0] for stamp in catalog.stamps.values()]

  def lazy(root: str, fields: nest.Nest, size: _Size | None) -> nest.Nest:
    leaves = []
    for name, leaf in nest.named(fields).items():
      field = f'{root}/{name}' if name else root
      is_camera = field in catalog.kinds
      leaves.append(
        cameras.Camera(catalog, field, leaf, size) if is_camera else leaf
      )
    return nest.pack(fields, leaves)

  episodes = _with(episodes, lazy('observations', episodes.observation, size))
  episodes.extras = lazy('extras', episodes.extras, None)
  _check_has_images(episodes, size)
  return [episodes]


def view(
  episodes: Episodes,
  keys: Iterable[str] | None = None,
  image_size: Sequence[int] | None = None,
) -> Episodes:
  """Applies `keys` and `image_size` to open episodes, and copies no pixels."""
  episodes = _picked(episodes, _checked_keys(keys))
  _check_has_images(episodes, size := _checked_size(image_size))
  return _resized(episodes, size)


def _checked_keys(keys: Any) -> list[str] | None:
  if keys is None:
    return None
  is_list = isinstance(keys, Iterable) and not isinstance(keys, str)
  names = list(keys) if is_list else [keys]
  if not names or not all(isinstance(name, str) and name for name in names):
    raise errors.InputError(
      "keys must name parts of the observation, as in ['state', 'images.top']; "
      f'got {keys!r:.80}.'
    )
  return names


def _checked_size(size: Any) -> _Size | None:
  if size is None:
    return None
  with contextlib.suppress(TypeError, ValueError):
    height, width = map(operator.index, size)
    if min(height, width) > 0:
      return height, width
  raise errors.InputError(
    'image_size must be a height and a width in pixels, as in (96, 128); got '
    f'{size!r:.80}.'
  )


def _lists_cameras(path: str, options: base.Options) -> bool:
  # A file that can't be read is reported, or salvaged, when its turn comes.
  with (
    contextlib.suppress(errors.InputError, support.DamageError, OSError),
    contextlib.ExitStack() as stack,
  ):
    return files.detect(base.Input(path, stack, options.columns)).lists_cameras
  return True


def _with(episodes: Episodes, observation: nest.Nest) -> Episodes:
  return episodes_lib.unchecked(
    episodes.frames._replace(observation=observation),
    episodes.lengths,
    episodes.extras,
    episodes.facts,
    episodes.fragments,
  )


def _picked(episodes: Episodes, keys: list[str] | None) -> Episodes:
  if keys is None:
    return episodes
  if not isinstance(episodes.observation, Mapping):
    raise errors.InputError(
      'keys picks parts of a dictionary, but the observation is no dictionary. '
      'Leave keys out.'
    )
  unknown = dict.fromkeys(keys)

  def pick(node: Mapping[str, Any], prefix: str, is_kept: bool) -> Any:
    result = {}
    for key, value in node.items():
      unknown.pop(name := f'{prefix}{key}', None)
      keeps = is_kept or name in keys
      if isinstance(value, Mapping):
        if value := pick(value, f'{name}/', keeps):
          result[key] = value
      elif keeps:
        result[key] = value
    return result

  observation = pick(episodes.observation, '', False)
  if unknown:
    raise errors.InputError(
      f'The observation has no part {", ".join(map(repr, unknown))}. Choose '
      f'keys from {", ".join(nest.named(episodes.observation))}.'
    )
  return _with(episodes, observation)


def _is_image(name: str, leaf: Any) -> bool:
  return images.height_axis(name, leaf.shape[1:], leaf.dtype) is not None


def _check_has_images(episodes: Episodes, size: _Size | None) -> None:
  parts = nest.named(episodes.observation)
  # An image that is resized to a few pixels no longer looks like one.
  if size and not any(
    _is_image(name, leaf) or size in (leaf.shape[1:3], leaf.shape[2:4])
    for name, leaf in parts.items()
  ):
    kinds = nest.row_types({'observation': episodes.observation})
    raise errors.InputError(
      'image_size is given, but the observation has no image: it holds '
      f'{", ".join(f"{name} {kind}" for name, kind in kinds.items())}. Name a '
      'camera in keys, or leave image_size out.'
    )


def _resized(episodes: Episodes, size: _Size | None) -> Episodes:
  """Makes the arrays of images into columns that resize as they are read."""
  if size is None:
    return episodes
  catalog, leaves = cameras.Catalog(), []
  for name, leaf in nest.named(episodes.observation).items():
    if _is_image(name, leaf):
      reel, rows = cameras.ArrayReel(name, leaf), np.arange(len(leaf))
      numbers = catalog.add(name, reel, rows, leaf.shape[1:], leaf.dtype)
      leaves.append(cameras.Camera(catalog, name, numbers, size))
    else:
      leaves.append(leaf)
  return _with(episodes, nest.pack(episodes.observation, leaves))
