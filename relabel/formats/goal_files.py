"""Reads a list of goals from `.npy`, `.npz`, JSON, CSV or plain text."""

import contextlib
import io
import itertools
import json
import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.formats import columns, files, number_tables
from relabel.formats.containers import npz

# A table may begin with a bracket too, as in the name `[left]`.
_JSON_START = re.compile(r'\s*(\{\s*["\'}]|\[\s*([-\d\[\]{"]|true|false|$))')
_REMEDY = 'Save one goal a row, as .npy, JSON, CSV or text.'
# The keys name the parts of a goal. A goal of one array has the one key ''.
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
  # Numbers are ASCII in every code page, so only names lose their letters.
  text = data.decode(json.detect_encoding(data), errors='replace')
  if '\0' in text:
    raise errors.InputError(f'It is neither an .npy nor text. {_REMEDY}')
  if _JSON_START.match(text):
    return _from_json(_json_values(text), shapes)
  size = sum(map(math.prod, shapes.values()))
  header, table = number_tables.parse(text, size, shapes.keys() - {''})
  return {'': table} if '' in shapes else _by_header(header, table, shapes)


def _json_values(text: str) -> Any:
  """Returns the JSON value in `text`, or the list of them if it has several."""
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
  value = _without_names(value, columns.roots(shapes))
  if single and _is_records(value):
    value = [[row[key] for key in value[0]] for row in value]
  return {'': _numbers(value)} if single else _leaves(value)


def _without_names(value: Any, parts: Collection[str]) -> Any:
  """Drops the fields, or the places in lists, that only name the goals."""

  def is_name(key: str, values: Any) -> bool:
    values = values if isinstance(values, list) else [values]
    is_part = key.split('/')[0] in parts
    return not is_part and number_tables.holds_names(key, values)

  if isinstance(value, dict):
    return {key: x for key, x in value.items() if not is_name(key, x)}
  if not (isinstance(value, list) and value):
    return value
  if all(isinstance(row, dict) for row in value):
    keys = dict.fromkeys(key for row in value for key in row)
    names = {
      key
      for key in keys
      if len(keys) > 1 and is_name(key, [x[key] for x in value if key in x])
    }
    return [{k: x for k, x in row.items() if k not in names} for row in value]
  if all(isinstance(row, list) and len(row) == len(value[0]) for row in value):
    kept = [
      not number_tables.holds_names('', place)
      for place in zip(*value, strict=True)
    ]
    return [list(itertools.compress(row, kept)) for row in value]
  return value


def _is_records(value: Any) -> bool:
  """Says whether it is a list of objects, whose keys must then be equal."""
  if not (isinstance(value, list) and value and isinstance(value[0], dict)):
    return False
  for number, row in enumerate(value, 1):
    if not isinstance(row, dict) or row.keys() != value[0].keys():
      raise errors.InputError(
        f'Goal {number} has other keys than goal 1. Give every goal the same '
        'keys.'
      )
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
  """Returns JSON's nested lists as an array, or names the goal at fault."""
  if (goals := _array(value)) is not None:
    return goals
  rows = value if isinstance(value, list) else [value]
  arrays = [_array(row) for row in rows]
  number = next(
    i
    for i, array in enumerate(arrays)
    if array is None or array.shape != np.shape(rows[0])
  )
  fault = (
    'not all numbers' if arrays[number] is None else 'unlike goal 1 in size'
  )
  raise errors.InputError(
    f'Goal {number + 1} holds {json.dumps(rows[number])[:60]}, which is '
    f'{fault}. Correct or remove it.'
  )


def _array(value: Any) -> np.ndarray | None:
  try:
    goals = np.array(value)
    goals = goals.astype(float) if goals.dtype.kind == 'U' else goals
  except ValueError:
    return None
  return None if goals.dtype.hasobject else goals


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
  if '\ufffd' in ''.join(header):
    remedy += ' Save the file as UTF-8.'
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
        f'The heading {heading[:40]!r} does not name exactly one part of a '
        f'goal. {remedy}'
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
