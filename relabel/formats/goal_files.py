"""Reads a list of goals from `.npy`, `.npz`, JSON, CSV or plain text."""

import contextlib
import io
import json
import math
import re
from typing import Any

import charset_normalizer
import numpy as np

from relabel.episodes import errors, nest
from relabel.formats import columns, files, number_tables
from relabel.formats.containers import npz

_ENCODINGS = ['utf_8', 'utf_16', 'utf_16_le', 'utf_16_be', 'utf_32', 'cp1252']
_REMEDY = 'Save one goal a row, as .npy, JSON, CSV or text.'
# Both by the name of a part. A goal of one array has the one name ''.
_Shapes = dict[str, tuple[int, ...]]
_Arrays = dict[str, np.ndarray]


def read(path: str, like: nest.Nest) -> nest.Nest:
  """Returns the goals in a file, whose format is told from its content.

  Args:
    path: The file.
    like: Stored goals, a nest of arrays [N, ...]; N may be 0. Their shapes
      settle what a flat list means, and whether `1,5` is one number or two.

  Returns:
    The same nest of arrays [goals, ...], of finite numbers in the file's dtype.
  """
  shapes = {name: part.shape[1:] for name, part in nest.named(like).items()}
  with files.naming(path):
    with open(path, 'rb') as file:
      data = file.read()
    if data.startswith((np.lib.format.MAGIC_PREFIX, b'PK\3\4')):
      arrays = _from_numpy(data)
    else:
      arrays = _from_text(data, shapes)
    return nest.pack(like, _parts(arrays, shapes))


def _from_numpy(data: bytes) -> _Arrays:
  with contextlib.ExitStack() as stack:
    if not data.startswith(b'PK'):
      table = npz.open_array('goals', io.BytesIO(data), len(data))
    elif b'.npy' in data[:512]:
      table = npz.open_table(io.BytesIO(data), stack)
    else:
      raise errors.InputError(f'It is a spreadsheet or a zip file. {_REMEDY}')
    arrays = {name: column.read_all() for name, column in table.items()}
  return arrays


def _from_text(data: bytes, shapes: _Shapes) -> _Arrays:
  readings = charset_normalizer.from_bytes(
    data, threshold=math.inf, cp_isolation=_ENCODINGS
  )
  # Its own ranking is made for prose, and garbles short tables of numbers.
  text = max(map(str, readings), key=_share_of_digits, default='\0')
  if '\0' in text:
    raise errors.InputError(f'It is neither an .npy nor text. {_REMEDY}')
  text = text.replace('\ufeff', '').rstrip('\x1a')
  text = re.sub(r'(?m)^[ \t]*(```|//|# ).*?(?=\r|$)', '', text)
  if _is_printed_array(text):
    text = text.replace('[', '').replace(']', '')
  elif text.lstrip().startswith(('[', '{')):
    return _from_json(_json_values(text), shapes)
  size = sum(map(math.prod, shapes.values()))
  header, table = number_tables.parse(text, size)
  return {'': table} if '' in shapes else _by_header(header, table, shapes)


def _share_of_digits(text: str) -> float:
  return sum(map(text.count, '0123456789')) / (len(text) + 1)


def _is_printed_array(text: str) -> bool:
  """Tells NumPy's print from JSON, by no commas or by a number like `2.`."""
  return bool(
    re.match(r'\s*\[[\s\[]*[-.\d]', text)
    and text.count('[') == text.count(']')
    and (',' not in text or re.search(r'\d\.(?!\d)', text))
  )


def _json_values(text: str) -> Any:
  """Returns the JSON value in `text`, or the list of them if it has several."""
  text = re.sub(r'(?<=[\d\]}]),(?=\s*[\]}])', '', text)  # Trailing commas.
  decoder = json.JSONDecoder(object_pairs_hook=_record)
  values, end, start = [], 0, re.compile(r'\S')
  try:
    while match := start.search(text, end):
      value, end = decoder.raw_decode(text, match.start())
      values.append(value)
  except json.JSONDecodeError as error:
    raise errors.InputError(
      f'Line {error.lineno} is not valid JSON ({error.msg}). Correct it, or '
      'write the file again.'
    ) from None
  return values[0] if len(values) == 1 else values


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
  if len(dict(pairs)) != len(pairs):
    raise errors.InputError('A JSON object has a key twice. Remove one.')
  return dict(pairs)


def _from_json(value: Any, shapes: _Shapes) -> _Arrays:
  single = '' in shapes
  if isinstance(value, dict) and not columns.roots(shapes) & value.keys():
    if 'goals' in value or (single and len(value) == 1):
      value = value.get('goals', next(iter(value.values())))
    elif single:
      raise errors.InputError(
        f'Its keys are {", ".join(list(value)[:8])}, which may name goals or '
        'coordinates. Save a list of goals, or put it under the key "goals".'
      )
  if single and _is_records(value):
    value = [[row[key] for key in value[0]] for row in value]
  return {'': _numbers(value)} if single else _leaves(value)


def _is_records(value: Any) -> bool:
  """Says whether it is a list of objects, whose keys must then be equal."""
  if not (isinstance(value, list) and value and isinstance(value[0], dict)):
    return False
  keys = value[0].keys()
  if not all(isinstance(row, dict) and row.keys() == keys for row in value):
    raise errors.InputError('Its goals differ in their keys. Make them equal.')
  return True


def _leaves(value: Any, path: str = '', by_goal: bool = False) -> _Arrays:
  """Returns the arrays in nested objects, or in lists of them, by path."""
  if _is_records(value):
    value, by_goal = {k: [row[k] for row in value] for k in value[0]}, True
  if isinstance(value, dict):
    each = [_leaves(x, f'{path}/{key}', by_goal) for key, x in value.items()]
    return _record([pair for leaves in each for pair in leaves.items()])
  array = _numbers(value)
  # Numbers from several goals must never pass for the entries of one.
  return {path[1:]: array[:, None] if by_goal and array.ndim == 1 else array}


def _numbers(value: Any) -> np.ndarray:
  try:
    goals = np.array(value)
    return goals.astype(float) if goals.dtype.kind == 'U' else goals
  except ValueError:
    return np.array(None)


def _by_header(
  header: list[str], table: np.ndarray, shapes: _Shapes
) -> _Arrays:
  """Gives each part the columns that begin with its name, as `arm_0` does."""

  def words(name: str) -> list[str]:
    return re.findall(r'\d+|[^\W\d_]+', name.casefold())

  remedy = (
    f'Begin the heading of each column with one of {", ".join(shapes)}, as in '
    f'{next(iter(shapes))}_0.'
  )
  if len(header) < table.shape[1]:
    raise errors.InputError(f'No header names all its columns. {remedy}')
  keys = {name: words(name) for name in shapes}
  found: dict[str, list[tuple[list[str], int]]] = {}
  for column, heading in enumerate(header[: table.shape[1]]):
    given = words(heading)
    fits = [name for name, key in keys.items() if given[: len(key)] == key]
    longest = max((len(keys[name]) for name in fits), default=0)
    fits = [name for name in fits if len(keys[name]) == longest]
    if len(fits) != 1:
      raise errors.InputError(
        f'The heading {heading[:40]!r} names no one part of a goal. {remedy}'
      )
    found.setdefault(fits[0], []).append((given[longest:], column))
  for name, entries in found.items():
    suffixes = [tuple(index) for index, _ in entries]
    odd = len(set(suffixes)) < len(suffixes)
    if all(word.isdecimal() for index in suffixes for word in index):
      entries.sort(key=lambda entry: list(map(int, entry[0])))
      numbers = [int(index[0]) for index, _ in entries if len(index) == 1]
      odd |= bool(numbers) and numbers[-1] - numbers[0] >= len(entries)
    elif len(entries) == 1:
      odd = True
    if odd:
      listed = ', '.join(header[column][:40] for _, column in entries[:8])
      raise errors.InputError(
        f"The headings {listed} don't number the columns of {name} once each. "
        + remedy
      )
  return {k: table[:, [column for _, column in v]] for k, v in found.items()}


def _parts(arrays: _Arrays, shapes: _Shapes) -> list[np.ndarray]:
  """Returns the checked arrays, in the order of `shapes`."""
  if '' in shapes:
    if len(arrays) != 1:
      raise errors.InputError(
        f'It holds {len(arrays)} arrays, not one. {_REMEDY}'
      )
    return [_check('', next(iter(arrays.values())), shapes[''])]
  if arrays.keys() != shapes.keys():
    raise errors.InputError(
      f'A goal has the parts {", ".join(shapes)}, but the file names '
      f'{", ".join(list(arrays)[:30]) or "none"}. Save just those parts by '
      'name, in an .npz, in JSON objects or under a header.'
    )
  parts = {k: _check(f' for {k}', arrays[k], shapes[k]) for k in shapes}
  if len(set(map(len, parts.values()))) > 1:
    counts = ', '.join(f'{len(x)} for {name}' for name, x in parts.items())
    raise errors.InputError(
      f'Its parts differ in their number of goals: {counts}. Give each as many.'
    )
  return list(parts.values())


def _check(part: str, goals: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
  if goals.dtype.kind not in 'biuf':
    raise errors.InputError(
      f'Its goals{part} are not all numbers, or not all of one size. {_REMEDY}'
    )
  if not goals.size:
    raise errors.InputError(f'It holds no goals{part}. {_REMEDY}')
  size = math.prod(shape)
  fits = (
    goals.shape == shape
    or goals.shape[1:] in (shape, (1, *shape), (size,))
    or (size == 1 and goals.ndim <= 1)
  )
  if not fits:
    raise errors.InputError(
      f'It holds an array of shape {list(goals.shape)}{part}, but a goal in '
      f'the observations has shape {list(shape)}. Save one such goal a row, or '
      f'correct {errors.option("goal_size")}.'
    )
  goals = goals.reshape(-1, *shape)
  if (bad := ~np.isfinite(goals)).any():
    raise errors.InputError(
      f'Goal {bad.nonzero()[0][0] + 1} holds {goals[bad][0]}{part}. Correct or '
      'remove it.'
    )
  return goals
