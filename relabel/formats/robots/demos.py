"""Reads HDF5 files in which a group holds the datasets of one episode.

A format describes each group as a `Demo`, which says what field each dataset
is and reads no rows. `chunks` then reads the rows.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors
from relabel.formats import base, columns, conventions, support
from relabel.formats.containers import hdf5
from relabel.formats.robots import demo_cameras, steps

_LANGUAGE = ('language_instruction', 'instruction', 'language_raw', 'task')


class Demo(NamedTuple):
  """One episode, whose rows are not read yet.

  Attributes:
    name: What messages call it.
    fields: Its columns by the names from `steps.naming`, actions first.
    facts: One value each.
  """

  name: str
  fields: columns.Table
  facts: dict[str, Any]

  @property
  def rows(self) -> int:
    return next(iter(self.fields.values())).rows


class File:
  """An open HDF5 file, and what has been said about it in warnings."""

  def __init__(
    self, source: base.Input, dataset: base.Dataset | None = None
  ) -> None:
    self.source = source
    self.root = hdf5.open_file(source)
    self.index = hdf5.Index(source.path)
    self._said = (dataset or base.Dataset()).said

  def table(self, name: str, group: Any) -> columns.Table:
    with hdf5.reading(name):
      return self.index.table(group)

  def value(self, group: Any, *names: str) -> Any:
    """Returns the first of the named single values that a group has."""
    with hdf5.reading(f'the attributes of {group.name}'):
      values = (self.index.value(group, name) for name in names)
      return next((value for value in values if value is not None), None)

  def language(self, group: Any) -> str | None:
    """Returns the instruction that a group has under a usual name."""
    values = (self.value(group, name) for name in _LANGUAGE)
    return next((text for text in values if isinstance(text, str)), None)

  def success(self, group: Any) -> bool | None:
    """Returns a group's flag `success`, if it is one value."""
    flag = self.value(group, 'success', 'is_success')
    return bool(flag) if flag in (0, 1) else None

  def demo(
    self,
    name: str,
    table: columns.Table,
    roots: Mapping[str, str],
    *,
    task: str | None = None,
    known: Sequence[str] = (),
  ) -> Demo:
    """Maps an episode's datasets to fields, and checks their numbers of rows.

    Args:
      name: What messages call the episode.
      table: Its datasets.
      roots: The field that each dataset or group is. Others are extras.
      task: Its instruction, which becomes the extra `task`.
      known: Extras that look like marks of ends, but need no warning.

    Returns:
      The episode, with no facts.
    """

    def usual(key: str) -> str | None:
      root, slash, rest = key.partition('/')
      return roots[root] + slash + rest if root in roots else None

    named = steps.naming(self.source, table, usual)
    if '' not in self._said:  # It is the first episode.
      steps.warn_of_marks(self.source, named, known)
    order = sorted(named, key=lambda field: not field.startswith('actions'))
    fields = {field: table[named[field]] for field in order}
    found = columns.nested(fields)
    rows = columns.first(found['actions']).rows
    seen = columns.first(found['observations']).rows
    has_final = seen == rows + 1 and 'next_observations' not in found
    odd = []
    for field, column in list(fields.items()):
      count = rows + (has_final and field.startswith('observations'))
      if not field.startswith('extras/'):
        place = {f'{named[field]} in {name}': column}
        columns.check_rows(
          place, (count,), 'actions' if count == rows else 'obs'
        )
      elif column.shape[:1] not in ((rows,), (rows + 1,)):
        del fields[field]
        is_kept = named[field] in (*_LANGUAGE, 'success', 'is_success')
        if not (is_kept and column.rows == 1):
          odd.append(named[field])
    columns.warn_irregular([key for key in odd if key not in self._said])
    self._said.update(odd, [''])
    if task is not None and 'extras/task' not in fields:
      text = np.broadcast_to(np.array(task, object), rows)
      fields['extras/task'] = columns.Column.of(text)
    return Demo(name, fields, {})


def numbered(group: Any, prefix: str) -> list[str]:
  """Returns a group's names like `demo_7`, in the order of their numbers."""
  pattern = re.compile(rf'{prefix}_?(\d{{1,18}})')
  numbers = {n: int(m[1]) for n in group if (m := pattern.fullmatch(str(n)))}
  return sorted(numbers, key=numbers.__getitem__)


def group(parent: Any, name: str) -> Any:
  """Returns the group of an episode."""
  with hdf5.reading(name):
    item = hdf5.member(parent, name, name)
    if not hasattr(item, 'keys'):
      raise errors.InputError(
        f'{name} should be a group with the arrays of an episode, but is a '
        'single array. Delete or rename it.'
      )
    return item


def _is_empty(file: File, parent: Any, name: str) -> bool:
  key = file.source.mapping.get('actions', 'actions')
  episode = group(parent, name)
  with hdf5.reading(name):
    if key.split('/')[0] in list(episode):
      item = hdf5.member(episode, key.split('/')[0], f'{key} in {name}')
      return (getattr(item, 'shape', None) or ())[:1] == (0,)
    has_nothing = set(episode) <= {'initial_state'}
    return has_nothing or file.value(episode, 'num_samples') == 0


def read_groups(
  file: File,
  parent: Any,
  names: Sequence[str],
  describe: Callable[[str, Any], Demo],
  options: base.Options,
  convention: conventions.Convention = conventions.LEAVES,
) -> Iterator[base.Chunk]:
  """Reads the named groups, and counts those with no steps as fragments.

  Args:
    file: The file.
    parent: The group that holds the episodes.
    names: Their names, in order.
    describe: Takes an episode's name and its group.
    options: How to read.
    convention: What a row means.

  Yields:
    The chunks, with the facts `demo` and, if the groups have it, `success`.
  """
  flags: dict[str, bool | None] = {}
  for name in names:
    flags[name] = None
    with contextlib.suppress(support.DamageError):  # The reading meets it.
      if _is_empty(file, parent, name):
        del flags[name]
      else:
        flags[name] = file.success(group(parent, name))
  if not flags:
    raise errors.InputError(
      f'None of its {len(names):,} episodes has any actions. If they have '
      f'another name, map it to actions with {errors.option("columns=")}.'
    )
  unflagged = [name for name, flag in flags.items() if flag is None]
  has_flags = len(unflagged) < len(flags)
  if has_flags and unflagged:
    errors.warn(
      f'{len(unflagged):,} of its episodes, first {unflagged[0]}, lack the '
      'attribute success that the others have. Their fact success is False.'
    )

  def described() -> Iterator[Demo]:
    for name, flag in flags.items():
      demo = describe(name, group(parent, name))
      demo.facts['demo'] = name
      if has_flags:
        demo.facts['success'] = bool(flag)
      yield demo

  def rewards() -> Iterator[np.ndarray]:
    key = file.source.mapping.get('rewards', 'rewards')
    index = hdf5.Index(file.source.path)  # A second listing is no link.
    for name in flags:
      with hdf5.reading(name):
        column = index.table(group(parent, name)).get(key)
      if column is not None and column.shape:
        yield column.read_all()

  empty = collections.Counter(lone_boundary=len(names) - len(flags))
  demos = described()
  for chunk in chunks(file, demos, len(flags), options, convention, rewards):
    chunk.episodes.fragments += empty
    empty.clear()
    yield chunk


def chunks(
  file: File,
  demos: Iterator[Demo],
  total: int,
  options: base.Options,
  convention: conventions.Convention = conventions.LEAVES,
  rewards: Callable[[], Iterator[np.ndarray]] | None = None,
) -> Iterator[base.Chunk]:
  """Reads the rows of `total` episodes. See `steps.chunks`."""

  def read(demo: Demo) -> tuple[steps.Arrays, dict[str, Any]]:
    if catalog := options.catalog:
      fields = demo_cameras.numbered(demo.fields, file.source.path, catalog)
      demo = demo._replace(fields=fields)
    return _read(demo)

  return steps.chunks(map(read, demos), total, options, convention, rewards)


def _read(demo: Demo) -> tuple[steps.Arrays, dict[str, Any]]:
  size = sum(column.rows * column.row_bytes for column in demo.fields.values())
  support.check_limit(f'bytes in {demo.name}', size, support.MAX_WHOLE_BYTES)
  arrays = {name: column.read_all() for name, column in demo.fields.items()}
  facts = {
    name: np.array([value], object if isinstance(value, str) else None)
    for name, value in demo.facts.items()
  }
  flags = arrays.get('extras/success', np.zeros(0))
  if flags.dtype.kind in 'biuf' and 0 < flags.size == len(flags):
    facts.setdefault('success', flags.ravel()[-1:] != 0)
  return arrays, facts
