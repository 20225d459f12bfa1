"""Decodes the HDF5 columns whose rows are JPEG or PNG files."""

import io
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import columns, support

_SIGNATURES = (b'\xff\xd8\xff', b'\x89PNG\r\n')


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
  library = support.require('PIL.Image', 'hdf5')

  def pixels(row: int) -> np.ndarray:
    file = io.BytesIO(_file(column, row))
    with (
      support.reading(f'image {row:,} of {name}'),
      library.open(file, formats=('JPEG', 'PNG')) as image,
    ):
      size = column.rows * image.width * image.height * len(image.getbands())
      support.check_limit(f'bytes in the images of {name}', size, limit)
      return _as_opencv(image)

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

  return columns.Column((column.rows, *first.shape), first.dtype, fetch)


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
