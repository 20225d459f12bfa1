"""The file of a saved model: a JSON header and arrays, and never any code."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, versions
from relabel.formats import atomic, results

_NAME = 'model.npz'
# Version 2 tells a chosen threshold of 0.5 from the default, and can hold an
# OffsetLayout and the inputs for a goal of several arrays.
_VERSION = 2


def check(model_dir: str, overwrite: bool) -> None:
  """Raises unless a model may be saved in this folder, new or not."""
  if os.path.isdir(model_dir):
    atomic.check(os.path.join(model_dir, _NAME), overwrite)
  elif os.path.exists(model_dir):
    raise errors.InputError(
      f'{model_dir} is a file, but a model is saved in a folder. Choose '
      'another name.'
    )
  else:
    atomic.check(model_dir, overwrite)


def write(
  model_dir: str,
  header: Mapping[str, Any],
  arrays: Mapping[str, np.ndarray],
  overwrite: bool,
) -> None:
  """Writes the file whole or not at all, and leaves other files alone."""
  check(model_dir, overwrite)
  contents: dict[str, Any] = {
    'model_version': _VERSION,
    'header': json.dumps(header),
    **arrays,
  }
  try:
    with (
      atomic.making(model_dir),
      atomic.replacing(os.path.join(model_dir, _NAME), overwrite) as draft,
      open(draft, 'wb') as file,
    ):
      results.savez(file, contents)
  except OSError as error:
    raise errors.InputError(
      f'{model_dir} was not written: {error.strerror or error}. Save the model '
      'elsewhere.'
    ) from error


def read(model_dir: str) -> tuple[Any, dict[str, np.ndarray]]:
  """Returns the header, as the newest version has it, and the arrays."""
  path = os.path.join(model_dir, _NAME)
  if not os.path.isfile(path):
    raise errors.InputError(
      f'There is no {path}. Name the folder that a model was saved in.'
    )
  try:
    with (
      open(path, 'rb') as file,
      np.load(file, allow_pickle=False) as contents,
    ):
      arrays = {name: np.asarray(contents[name]) for name in contents.files}
    version = arrays.pop('model_version')
    versions.check(path, version, _VERSION)
    header = json.loads(arrays.pop('header').item())
    if version == 1 and header.get('settings', {}).get('threshold') == 0.5:
      header['settings']['threshold'] = 'default'
    return header, arrays
  except errors.InputError:
    raise
  except (
    AttributeError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
  ) as error:
    raise damaged(model_dir, error) from error


def damaged(model_dir: str, error: Exception) -> errors.InputError:
  return errors.InputError(
    f'{os.path.join(model_dir, _NAME)} is damaged, or is no model of '
    f"relabel's ({type(error).__name__}: {error!s:.120}). Fit it again."
  )
