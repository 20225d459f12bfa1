"""Tells the images among the parts of an observation, and resizes them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from relabel.formats import support

_LABELS = re.compile(r'depth|mask|segmentation|seg\b', re.IGNORECASE)
_COLORS = re.compile('image|img|rgb|pixel', re.IGNORECASE)
_MAX_CHANNELS = 4


def height_axis(name: str, shape: tuple[int, ...], dtype: Any) -> int | None:
  """Returns the axis of an image's height, or None if the array is no image.

  An image is [height, width], with up to 4 channels after or before those. It
  holds uint8 or uint16, or has a name like `depth`, or has channels and either
  a name like `rgb` or sides of 16 or more. No side is shorter than 5.

  Args:
    name: The name of the part.
    shape: The shape of one frame of it.
    dtype: Its type.
  """
  if dtype.kind not in 'biuf' or len(shape) not in (2, 3) or 0 in shape:
    return None
  axis = int(len(shape) == 3 and shape[2] > _MAX_CHANNELS)
  side = min(shape[axis : axis + 2])
  if side <= _MAX_CHANNELS or (axis and shape[0] > _MAX_CHANNELS):
    return None
  is_color = len(shape) == 3 and (side >= 16 or _COLORS.search(name))
  is_image = dtype in ('u1', 'u2') or _LABELS.search(name) or is_color
  return axis if is_image else None


def resizer(
  name: str, shape: tuple[int, ...], dtype: Any, size: tuple[int, int] | None
) -> tuple[tuple[int, ...], Callable[[np.ndarray], np.ndarray]]:
  """Returns the shape of a resized frame, and the function that resizes one.

  Colors get Pillow's bilinear filter. Depths and labels get the nearest pixel,
  since a blend of two depths is a point in the air. Other arrays stay the same.

  Args:
    name: The name of the part.
    shape: The shape of one frame of it.
    dtype: Its type.
    size: The new height and width, or None to keep them.
  """
  axis = height_axis(name, shape, dtype)
  if size is None or axis is None or shape[axis : axis + 2] == size:
    return shape, np.asarray
  library = support.require('PIL.Image', 'hdf5')
  resized = (*shape[:axis], *size, *shape[axis + 2 :])
  channels = shape[0 if axis else 2] if len(shape) == 3 else 1
  is_color = dtype == 'u1' or (dtype.kind == 'f' and channels >= 3)
  if is_color and not _LABELS.search(name):
    return resized, functools.partial(_bilinear, axis=axis, size=size)
  # Resizing the pixels' numbers finds the nearest pixels for any dtype.
  numbers = np.arange(shape[axis] * shape[axis + 1], dtype=np.int32)
  grid = library.fromarray(numbers.reshape(shape[axis : axis + 2]))
  nearest = np.asarray(grid.resize(size[::-1], library.Resampling.NEAREST))
  index = (slice(None),) * axis + np.divmod(nearest, shape[axis + 1])
  return resized, functools.partial(_take, index=index)


def _take(image: np.ndarray, index: Any) -> np.ndarray:
  return image[index]


def _bilinear(
  image: np.ndarray, axis: int, size: tuple[int, int]
) -> np.ndarray:
  if image.ndim == 3 and (image.shape[2] != 3 or image.dtype != np.uint8):
    # Pillow would take a fourth channel for opacity, and has no float colors.
    channel = 0 if axis else 2
    planes = np.moveaxis(image, channel, 0)
    return np.stack([_bilinear(x, 0, size) for x in planes], channel)
  library = support.require('PIL.Image', 'hdf5')
  pixels = image if image.dtype == np.uint8 else image.astype(np.float32)
  small = library.fromarray(pixels).resize(
    size[::-1], library.Resampling.BILINEAR
  )
  return np.asarray(small, image.dtype)
