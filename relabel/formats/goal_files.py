"""Reads a list of goals from `.npy`, JSON, CSV or plain text."""

import codecs
import contextlib
import io
import json
import math
import re
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import columns, files, number_tables
from relabel.formats.containers import npz

_MARKS = (
  (codecs.BOM_UTF32_LE, 'utf-32'),
  (codecs.BOM_UTF32_BE, 'utf-32'),
  (codecs.BOM_UTF16_LE, 'utf-16'),
  (codecs.BOM_UTF16_BE, 'utf-16'),
)
_REMEDY = 'Save one goal a row, as .npy, JSON, CSV or text.'


def read(path: str, shape: tuple[int, ...]) -> np.ndarray:
  """Returns the goals in a file, whose format is told from its content.

  Args:
    path: The file.
    shape: The shape of one goal. It settles what a flat list means, and whether
      `1,5` is one number or two.

  Returns:
    [goals, *shape], finite numbers.
  """
  with files.naming(path):
    with open(path, 'rb') as file:
      data = file.read()
    if data.startswith(np.lib.format.MAGIC_PREFIX):
      goals = _only(npz.open_array('goals', io.BytesIO(data), len(data)))
    elif data.startswith(b'PK\3\4'):
      with contextlib.ExitStack() as stack:
        goals = _only(_archive(data, stack))
    else:
      goals = _from_text(_decode(data), math.prod(shape))
    return _check(goals, shape)


def _archive(data: bytes, stack: contextlib.ExitStack) -> columns.Table:
  if b'.npy' not in data[:512]:
    raise errors.InputError(f'It is a spreadsheet or a zip file. {_REMEDY}')
  return npz.open_table(io.BytesIO(data), stack)


def _only(table: columns.Table) -> np.ndarray:
  if len(table) != 1:
    raise errors.InputError(f'It holds {len(table)} arrays, not one. {_REMEDY}')
  return next(iter(table.values())).read_all()


def _decode(data: bytes) -> str:
  encoding = next((e for mark, e in _MARKS if data.startswith(mark)), None)
  if encoding is None and b'\0' in data[:64]:
    high_first = data[::2].count(0) > data[1::2].count(0)
    encoding = 'utf-16-be' if high_first else 'utf-16-le'
  try:
    text = data.decode(encoding or 'utf-8')
  except UnicodeDecodeError:
    text = data.decode('cp1252', errors='replace')
  if '\0' in text:
    raise errors.InputError(f'It is neither an .npy nor text. {_REMEDY}')
  return text.replace('\ufeff', '').rstrip('\x1a')


def _from_text(text: str, size: int) -> np.ndarray:
  text = re.sub(r'(?m)^[ \t]*(```|//|# ).*?(?=\r|$)', '', text)
  if not text.lstrip().startswith(('[', '{')):
    return number_tables.parse(text, size)
  text = re.sub(r'(?<=[\d\]}]),(?=\s*[\]}])', '', text)  # Trailing commas.
  try:
    return _from_json(json.loads(text, object_pairs_hook=_record))
  except json.JSONDecodeError as error:
    problem = f'Line {error.lineno} is not valid JSON ({error.msg})'
  with contextlib.suppress(json.JSONDecodeError):
    lines = filter(str.strip, text.splitlines())
    return _from_json([json.loads(s, object_pairs_hook=_record) for s in lines])
  if text.count('[') == text.count(']') and '{' not in text:
    with contextlib.suppress(errors.InputError):  # As NumPy prints an array.
      return number_tables.parse(text.replace('[', '').replace(']', ''), size)
  raise errors.InputError(f'{problem}. Correct it, or write the file again.')


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
  if len(dict(pairs)) != len(pairs):
    raise errors.InputError('A JSON object has a key twice. Remove one.')
  return dict(pairs)


def _from_json(value: Any) -> np.ndarray:
  if isinstance(value, dict):
    if 'goals' not in value and len(value) != 1:
      raise errors.InputError(
        f'Its keys are {", ".join(list(value)[:8])}, which may name goals or '
        'coordinates. Save a list of goals, or put it under the key "goals".'
      )
    value = value.get('goals', next(iter(value.values())))
  if isinstance(value, list) and value and isinstance(value[0], dict):
    keys = value[0].keys()
    if not all(isinstance(row, dict) and row.keys() == keys for row in value):
      raise errors.InputError(
        'Its goals differ in their keys. Make them equal.'
      )
    value = [[row[key] for key in keys] for row in value]
  try:
    goals = np.array(value)
    return goals.astype(float) if goals.dtype.kind == 'U' else goals
  except ValueError:
    return np.array(None)


def _check(goals: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
  if goals.dtype.kind not in 'biuf':
    raise errors.InputError(
      f'Its goals are not all numbers, or not all of one size. {_REMEDY}'
    )
  if not goals.size:
    raise errors.InputError(f'It holds no goals. {_REMEDY}')
  size = math.prod(shape)
  fits = (
    goals.shape == shape
    or goals.shape[1:] in (shape, (1, *shape), (size,))
    or (size == 1 and goals.ndim <= 1)
  )
  if not fits:
    raise errors.InputError(
      f'It holds an array of shape {list(goals.shape)}, but a goal in the '
      f'observations has shape {list(shape)}. Save one such goal a row, or '
      'correct goal_size.'
    )
  goals = goals.reshape(-1, *shape)
  if (bad := ~np.isfinite(goals)).any():
    raise errors.InputError(
      f'Goal {bad.nonzero()[0][0] + 1} holds {goals[bad][0]}. Correct or '
      'remove it.'
    )
  return goals
