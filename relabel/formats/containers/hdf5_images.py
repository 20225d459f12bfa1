"""Reads the HDF5 columns whose rows are images, as pixels, JPEG or PNG."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import columns, support
from relabel.formats.containers import hdf5

_SIGNATURES = (b'\xff\xd8\xff', b'\x89PNG\r\n')
_CHUNK_CACHE_BYTES = 16 << 20  # Rows of one chunk then unpack it only once.


def decoded(name: str, column: columns.Column, limit: int) -> columns.Column:
  """Returns a column of image files as one of pixels, and others unchanged.

  Only the first row is decoded at once, and the others when they are fetched.

  Args:
    name: What messages call it.
    column: From `hdf5`. Files may be padded with zeros to one length.
    limit: How many bytes all of its pixels may take.

  Returns:
    The column. Colors are in the order of OpenCV, so that the pixels are the
    array that the writer gave to `cv2.imencode`.
  """
  is_padded = column.dtype == np.uint8 and len(column.shape) == 2
  is_string = column.dtype.kind in 'OS' and len(column.shape) == 1
  if not (is_padded or is_string) or not column.rows:
    return column
  if not _file(column, 0).startswith(_SIGNATURES):
    return column

  def pixels(row: int) -> np.ndarray:
    return _pixels(name, row, _file(column, row), column.rows, limit)

  first = pixels(0)

  def fetch(start: int, stop: int) -> np.ndarray:
    result = np.empty((stop - start, *first.shape), first.dtype)
    for row in range(start, stop):
      image = pixels(row)
      if (image.shape, image.dtype) != (first.shape, first.dtype):
        raise errors.InputError(
          f'Image {row:,} of {name} is {image.dtype}{list(image.shape)}, but '
          f'the first is {first.dtype}{list(first.shape)}. Save all images of '
          'a camera alike.'
        )
      result[row - start] = image
    return result

  result = columns.Column((column.rows, *first.shape), first.dtype, fetch)
  result.place, result.is_decoded = column.place, True
  return result


@dataclasses.dataclass(eq=False)
class Reel:
  """A dataset of images as a `cameras.Reel`. It is open only during a call.

  Attributes:
    path: The file.
    name: The dataset's full name in it.
    is_encoded: Whether each row is a JPEG or PNG file.
  """

  path: str
  name: str
  is_encoded: bool

  @contextlib.contextmanager
  def opened(self) -> Iterator[Any]:
    h5py = support.require('h5py', 'hdf5')
    with hdf5.reading('its index'):
      file = h5py.File(self.path, 'r', rdcc_nbytes=_CHUNK_CACHE_BYTES)
    with file:
      yield file

  def read(self, file: Any, rows: list[int]) -> Iterator[np.ndarray]:
    with hdf5.reading(self.name):
      dataset = file[self.name]
    for row in rows:
      with hdf5.reading(f'row {row:,} of {self.name}'):
        item = dataset[row]
      if self.is_encoded:
        yield _pixels(self.name, row, bytes(item), 1, support.MAX_WHOLE_BYTES)
      else:
        yield item.astype(item.dtype.newbyteorder('='), copy=False)


def _pixels(
  name: str, row: int, data: bytes, rows: int, limit: int
) -> np.ndarray:
  """Decodes an image, if `rows` of its size take at most `limit` bytes."""
  library = support.require('PIL.Image', 'hdf5')
  with (
    support.reading(f'image {row:,} of {name}'),
    library.open(io.BytesIO(data), formats=('JPEG', 'PNG')) as image,
  ):
    size = rows * image.width * image.height * len(image.getbands())
    support.check_limit(f'bytes in the images of {name}', size, limit)
    return _as_opencv(image)


def _file(column: columns.Column, row: int) -> bytes:
  column.position = row
  try:
    return bytes(column.read(1)[0])
  finally:
    column.position = 0


def _as_opencv(image: Any) -> np.ndarray:
  array = np.asarray(image.convert('RGB') if image.mode == 'P' else image)
  if array.ndim == 3 and array.shape[2] >= 3:
    return array[..., [2, 1, 0, *range(3, array.shape[2])]]
  return array
