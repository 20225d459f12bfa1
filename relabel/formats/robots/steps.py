"""Builds episodes from a row for each step, once their ends are known."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors, nest
from relabel.episodes.episodes import Episodes
from relabel.formats import base, columns, conventions, names, support
from relabel.formats.arrays import autoreset, ends, rows

NAMES = names.STEPS
Arrays = dict[str, np.ndarray]


def naming(
  source: base.Input,
  keys: Iterable[str],
  usual: Callable[[str], str | None],
) -> dict[str, str]:
  """Returns the file's column for each name in `NAMES` or under `extras/`.

  Args:
    source: Its `mapping` comes first. A field that it names holds no more.
    keys: The names of the file's columns.
    usual: Gives a column's name in `NAMES`, or None for an extra.
  """
  mapped = {ours.split('/')[0] for ours in source.mapping}
  result: dict[str, str] = {}
  for name, key in source.renamed({key: key for key in keys}).items():
    root = name.split('/')[0]
    if root not in mapped:
      name = usual(key) or ''
      if not name or name.split('/')[0] in mapped:
        name = f'extras/{key.removeprefix("extras/")}'
    elif root not in (*NAMES, 'extras'):
      name = f'extras/{name}'
    if name in result:
      raise errors.InputError(
        f'It has both {result[name]} and {key}. Map one to extras/NAME with '
        f'{errors.option("columns=")}.'
      )
    result[name] = key
  for field in ('observations', 'actions'):
    if field not in columns.roots(result):
      raise errors.InputError(
        f'It has no {field}, only {", ".join(list(result.values())[:20])}. Map '
        f'a column to {field} with {errors.option("columns=")}.'
      )
  return result


def warn_of_marks(
  source: base.Input, named: Mapping[str, str], known: Iterable[str] = ()
) -> None:
  """Names the extras that look like marks, unless their meaning is settled."""
  settled = {*known, *source.mapping.values()}
  extras = [key for name, key in named.items() if name.startswith('extras/')]
  if marks := [k for k in extras if k not in settled and names.is_mark(k)]:
    errors.warn(
      f'{", ".join(marks)} may mark how episodes end, but played no part in '
      f'that. With {errors.option("columns=")}, map it to terminals if it is 1 '
      'in the last row of those that terminated, or else to extras/NAME.'
    )


def build(
  arrays: Arrays,
  sizes: np.ndarray,
  facts: Arrays,
  first_id: int,
  assembler: conventions.Assembler | None = None,
) -> Episodes:
  """Builds the episodes that have `sizes` rows each.

  Args:
    arrays: By the names from `naming`. `terminals` and `timeouts` are read in
      last rows.
    sizes: [E], each 1 or more.
    facts: Arrays [E, ...].
    first_id: As in `assembly.from_steps`.
    assembler: The same one for all chunks of a file. By default the arrays are
      the whole file, and a row's action leaves its observation.

  Returns:
    The episodes. With no next observations, the last row of one that is
    truncated becomes its boundary, and keeps its own action.
  """
  block = columns.nested(arrays)
  extras = block.get('extras', {})
  assembler = assembler or conventions.Assembler()
  final, jumps = None, 0
  if 'next_observations' in block:
    rows.refuse_leading_in(assembler.convention)
    rows.check_types(block)
    is_last = np.append(autoreset.jumps(block), True)
    stops = sizes.cumsum()
    is_last[stops - 1] = True
    sizes = ends.from_ends('next_observations', is_last[: sizes.sum()])
    jumps = len(sizes) - len(stops)
    facts = nest.take(facts, stops.searchsorted(sizes.cumsum()))
    final = nest.take(block['next_observations'], sizes.cumsum() - 1)
  last = sizes.cumsum() - 1
  marks = {}
  for name in ('timeouts', 'terminals'):
    if name in block:
      marks[name] = ends.flags(name, assembly.numbers(name, block[name]))[last]
      extras = {name: block[name], **extras}
  episodes = assembler.episodes(
    sizes,
    observation=block['observations'],
    final_observation=final,
    action=block['actions'],
    reward=block.get('rewards'),
    terminated=marks.get('terminals'),
    truncated=marks.get('timeouts'),
    extras=extras,
    facts=facts,
    first_id=first_id,
    keeps_actions=final is None,
  )
  episodes.fragments += collections.Counter(jump=jumps)
  return episodes


def chunks(
  episodes: Iterator[tuple[Arrays, dict[str, Any]]],
  total: int,
  options: base.Options,
  convention: conventions.Convention = conventions.LEAVES,
  rewards: Callable[[], Iterable[np.ndarray]] | None = None,
) -> Iterator[base.Chunk]:
  """Joins the rows and facts of a file's episodes into chunks.

  Args:
    episodes: The arrays and the facts of each, as `build` takes them.
    total: How many there are, 1 or more.
    options: How to read.
    convention: What a row means.
    rewards: Reads the rewards of each episode once more. It is called only if a
      last row's reward depends on the rest of the file. Without it, episodes
      are then read ahead, and held in memory, until that is settled.

  Yields:
    The chunks.
  """
  ahead: collections.deque[Any] = collections.deque()
  has_inner_reward = False

  def fetch() -> Any:
    nonlocal has_inner_reward
    try:
      item = next(episodes)
    except support.DamageError as error:
      return error
    if isinstance(paid := item[0].get('rewards'), np.ndarray):
      has_inner_reward |= not conventions.paid_only_last(paid)
    return item

  def survey() -> bool:
    if rewards and not has_inner_reward:
      with contextlib.suppress(support.DamageError):  # The reading meets it.
        return all(map(conventions.paid_only_last, rewards()))
      return True
    while not (has_inner_reward or damage or taken + len(ahead) == total):
      ahead.append(fetch())
      if isinstance(ahead[-1], support.DamageError):
        break
    return not has_inner_reward

  assembler = conventions.Assembler(convention, survey, options.dataset)
  held: list[tuple[Arrays, dict[str, Any]]] = []
  size = taken = count = 0
  first, damage = None, None
  while damage is None and taken < total:
    item = ahead.popleft() if ahead else fetch()
    if isinstance(item, support.DamageError):
      damage = item
    else:
      arrays, facts = item
      types = nest.row_types(arrays)
      first = first or types
      if problem := nest.differences(types, first):
        raise errors.InputError(
          f'In episode {taken:,}, {problem} in the first. Save all episodes '
          'with the same columns, shapes and dtypes.'
        )
      held.append((arrays, facts))
      size += sum(array.nbytes for array in arrays.values())
      taken += 1
    if held and (damage or taken == total or size >= options.chunk_bytes):
      parts, about = zip(*held, strict=True)
      made = build(
        nest.concatenate(parts),
        np.array([len(columns.first(part)) for part in parts]),
        nest.concatenate(about),
        count,
        assembler,
      )
      held, size, count = [], 0, count + len(made)
      yield base.Chunk(made, taken / total)
  if damage:
    raise damage
