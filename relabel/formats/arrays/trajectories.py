"""Our own format: an `.npz` with an array for each field of a `Trajectory`.

docs/files.md is its specification.
"""

import collections
import contextlib
import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, nest, structure, versions
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, Frames
from relabel.formats import base, columns, support
from relabel.formats.containers import npz, texts

VERSION = 2  # A file with no long text is written as version 1.
_FIELDS = (*Frames._fields, 'extras', 'facts')
_TEXT = {'bytes': bytes, 'str': str}


def _write(chunks: Iterable[Episodes], path: str) -> None:
  layout = None
  dtypes: dict[str, str] = {}
  recent: dict[str, texts.Recent] = collections.defaultdict(texts.Recent)
  with npz.Writer(path) as writer:
    for chunk in chunks:
      fields = as_fields(chunk)
      arrays = nest.named(fields)
      if layout is None:
        names = nest.pack(fields, list(arrays))
        layout = {key: structure.describe(names[key]) for key in _FIELDS}
      for name, array in arrays.items():
        if array.dtype.hasobject:
          _note_text(name, array, dtypes)
          store = functools.partial(writer.append, f'long/{name}')
          array, sizes = texts.pack(array, recent[name], store)
          writer.append(f'sizes/{name}', sizes)
        elif array.dtype.type.__module__ == 'ml_dtypes':
          dtypes[name] = array.dtype.name
          array = array.view(f'V{array.itemsize}')
        writer.append(name, array)
    text = json.dumps({'fields': layout, 'dtypes': dtypes}, sort_keys=True)
    has_long = any(column.items for column in recent.values())
    writer.finish(
      {
        'format_version': np.array(VERSION if has_long else 1, '<i8'),
        'structure': np.array(text.encode()),
      }
    )


def as_fields(episodes: Episodes) -> dict[str, nest.Nest]:
  """Returns all that is stored, in a nest whose leaves name the arrays."""
  return {
    **episodes.frames._asdict(),
    'extras': episodes.extras,
    'facts': dict(sorted(episodes.facts.items())),
  }


def _note_text(name: str, array: np.ndarray, dtypes: dict[str, str]) -> None:
  """Checks that objects are strings of one type, and notes the type."""
  items = array.ravel().tolist()
  if items:
    dtypes.setdefault(name, 'str' if isinstance(items[0], str) else 'bytes')
  kind = _TEXT[dtypes.get(name, 'bytes')]
  for item in items:
    if not isinstance(item, kind):
      raise errors.InputError(
        f"{name} holds a Python {type(item).__name__}, which can't be saved. "
        'Convert it to an array of numbers, of bytes or of text.'
      )


def decode_text(padded: np.ndarray, sizes: np.ndarray, kind: Any) -> np.ndarray:
  """Returns objects of `bytes` or `str` for padded strings and their sizes."""
  pairs = zip(padded.flat, sizes.flat, strict=True)
  items = [s.ljust(min(n, padded.itemsize), b'\0') for s, n in pairs]
  if kind == 'str':
    items = [item.decode(errors='surrogatepass') for item in items]
  return np.array(items, object).reshape(padded.shape)


def dtype_of(kind: str) -> np.dtype:
  import ml_dtypes  # Comes with TensorFlow, for types like bfloat16.

  return np.dtype(getattr(ml_dtypes, kind))


def _decode(table: columns.Table, name: str, kind: str | None) -> Any:
  """Takes a column out of `table`, with the type that it was saved in."""
  column = table.pop(name)
  if f'sizes/{name}' in table or kind in _TEXT:
    sizes = table.pop(f'sizes/{name}')
    if sizes.shape != column.shape or column.dtype.kind != 'S':
      raise ValueError(f'sizes/{name} does not fit')

    long, recent = table.pop(f'long/{name}', None), texts.Recent()

    def text(start: int, stop: int) -> np.ndarray:
      padded, counts = column.read(stop - start), sizes.read(stop - start)
      result = decode_text(padded, counts, kind)
      if long is not None:
        with support.reading(f'long/{name}'):
          texts.unpack_long(result, counts, recent, long, kind == 'str')
      return result

    # The width of the dtype decides how many rows are read at once.
    more = long.rows // max(math.prod(column.shape), 1) if long else 0
    width = min(column.dtype.itemsize + more, 1 << 30)
    return columns.Column(column.shape, np.dtype(f'S{width}'), text)
  if kind is None:
    return column
  dtype = dtype_of(kind)
  return columns.Column(
    column.shape, dtype, lambda i, j: column.read(j - i).view(dtype)
  )


def _stored_fields(table: columns.Table) -> dict[str, nest.Nest]:
  """Takes the columns that `structure` names out of `table`."""
  text = table.pop('structure').read_all()
  try:
    stored = json.loads(text.item())
    fields = {
      key: structure.build(
        stored['fields'][key],
        lambda name: _decode(table, name, stored['dtypes'].get(name)),
      )
      for key in _FIELDS
    }
  except (AttributeError, KeyError, TypeError, ValueError) as error:
    raise errors.InputError(
      f"The array structure doesn't match the other arrays ({error}). If you "
      'edited the file, save it without structure.'
    ) from error
  return fields


def _fields(table: columns.Table) -> dict[str, nest.Nest]:
  """Returns nests of columns for the fields, extras and facts."""
  if 'format_version' in table:
    versions.check('the file', table.pop('format_version').read_all(), VERSION)
  fields = _stored_fields(table) if 'structure' in table else {}
  if 'policy_info' in table and table['policy_info'].shape == (0,):
    del table['policy_info']  # What `np.savez` makes of an empty tuple.
  for name in ('extras', 'facts'):
    if name in table:
      raise errors.InputError(f'{name} needs a name: save it as {name}/NAME.')
  found = columns.nested(table)
  for name in ('extras', 'facts'):
    fields[name] = {**fields.get(name, {}), **found.get(name, {})}
  fields = {'policy_info': (), **found, **fields}
  if missing := [name for name in _FIELDS if name not in fields]:
    raise errors.InputError(
      f'It has no {", ".join(missing)}. Save an array for each field of a '
      'Trajectory; only policy_info is optional.'
    )
  outer = getattr(fields['step_type'], 'shape', ())
  if len(outer) not in (1, 2):
    raise errors.InputError(
      f'step_type has shape {outer}. Save frames of shape [time] or [rows, '
      'time].'
    )
  spare = columns.nested(columns.spare(table, set(_FIELDS), outer))
  if twice := sorted(spare.keys() & fields['extras'].keys()):
    raise errors.InputError(f'{twice[0]} is also under extras/. Rename one.')
  fields['extras'].update(spare)
  per_frame = {name: fields[name] for name in _FIELDS if name != 'facts'}
  columns.check_rows(per_frame, outer, 'step_type')
  return fields


def run_ends(block: tuple[Frames, Any]) -> np.ndarray:
  frames = block[0]
  fragments.split(columns.part(frames, slice(0)), np.zeros(1, int))  # Checks.
  before = columns.part(frames, slice(-1))
  return ~frames_lib.continues(before, frames.step_type[1:])


def read(table: columns.Table, options: base.Options) -> Iterator[base.Chunk]:
  """Yields the chunks of a table with the names of docs/files.md."""
  return read_fields(_fields(dict(table)), options)


def read_fields(
  fields: dict[str, nest.Nest], options: base.Options
) -> Iterator[base.Chunk]:
  """Yields the chunks of columns that are nested as in `as_fields`."""
  step_type, facts = fields['step_type'], fields['facts']
  per_frame = Frames(*[fields[name] for name in Frames._fields])
  in_rows = len(step_type.shape) == 2
  count = 0
  for block, (rest, _) in columns.blocks(
    (per_frame, fields['extras']),
    options.chunk_bytes,
    None if in_rows else run_ends,
  ):
    row_lengths = np.array([len(block[0].step_type)])
    if in_rows:
      row_lengths = np.full(row_lengths[0], step_type.shape[1])
      block = nest.map(_join_rows, block)
    frames, extras = block
    split = fragments.split(
      frames,
      row_lengths,
      extras=extras,
      boundary_terminates=options.boundary_terminates,
    )
    if reset_between(frames, rest):
      split.fragments['reset'] += 1
    if 'filler' in facts and np.array_equal(
      split.frames.step_type, frames.step_type
    ):  # Then a reward of minus zero is data, not the mark of a filler.
      split = split._replace(frames=split.frames._replace(reward=frames.reward))
    size = len(split.lengths)
    done = step_type.position == step_type.rows
    split.facts.update(_read_facts(facts, count + size, done))
    yield base.Chunk(
      episodes_lib.from_split(split, count),
      step_type.position / max(step_type.rows, 1),
    )
    count += size


def _join_rows(array: np.ndarray) -> np.ndarray:
  return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def reset_between(before: Frames, after: Frames) -> bool:
  """Finds the one kind of fragment that neither block shows by itself."""
  return (
    len(after.step_type) > 0
    and after.step_type[0] == FIRST
    and LAST not in (before.step_type[-1], before.next_step_type[-1])
  )


def _read_facts(facts: Any, stop: int, done: bool) -> dict[str, np.ndarray]:
  """Reads up to episode `stop`, which is the last one if `done`."""
  for name, column in facts.items():
    rows = (getattr(column, 'shape', ()) or (-1,))[0]
    if rows < stop or (done and rows > stop):
      raise errors.InputError(
        f'facts/{name} must be an array with a row for each episode; there are '
        f'{"" if done else "at least "}{stop:,}. Correct it, or leave it out.'
      )
  return {name: c.read(stop - c.position) for name, c in facts.items()}


def _is_ours(path: str) -> bool:
  """Says whether a file has the arrays that its `structure` names, no more."""
  if not npz.has_arrays(path, 'format_version', 'structure'):
    return False
  with contextlib.suppress(errors.InputError), contextlib.ExitStack() as stack:
    table = dict(base.Input(path, stack).table)
    _stored_fields(table)
    return table.keys() == {'format_version'}
  return False


FORMAT = base.Format(
  'npz',
  'an .npz of Trajectory fields',
  lambda source: bool({'format_version', 'step_type'} & source.table.keys()),
  lambda source, options: read(source.table, options),
  '.npz',
  _write,
  is_ours=_is_ours,
  names=_FIELDS,
)
