"""Weighs relations over many batches, in a `Counter` of bounded size."""

import collections
import math
import zlib

import numpy as np

from relabel.setups import relations
from relabel.setups.relations import Batch, Relation

# The bits of evidence in one number that is not round. As many are worth a
# warning, and twice as many rule out chance.
_BITS = 12
# Where the goal may be one of several landmarks, so many goals rule that out.
_GOALS = 12


class Tally:
  """The entries of a `Counter` whose keys start with one name."""

  def __init__(self, seen: collections.Counter[str], *names: object) -> None:
    self._seen, self._names = seen, names
    self._prefix = '_'.join(map(str, ('audit_dependent', *names)))

  def within(self, *names: object) -> 'Tally':
    return Tally(self._seen, *self._names, *names)

  def add(self, name: str, amount: int = 0) -> int:
    """Adds to a count, and returns it."""
    key = f'{self._prefix}_{name}'
    if amount:
      self._seen[key] += int(amount)
    return self._seen[key]

  def real(self, name: str, new: float | None = None) -> float:
    """Returns a float that is kept by its bits, and replaces it with `new`."""
    key = f'{self._prefix}_{name}'
    old = np.uint32(self._seen[key]).view(np.float32)
    if new is not None:
      self._seen[key] = int(np.float32(new).view(np.uint32))
    return float(old)

  def novel(self, name: str, rows: np.ndarray, most: int) -> list[int]:
    """Remembers up to `most` different rows, and returns which are new."""
    count, new = self.add(name), []
    known = {self.add(f'{name}{i}') for i in range(count)}
    for i, row in enumerate(rows):
      if len(known) < most and (mark := _mark(row)) not in known:
        self.add(f'{name}{len(known)}', mark)
        known.add(mark)
        new.append(i)
    self.add(name, len(new))
    return new

  def survives(self, batches: int) -> bool:
    """Notes that a relation holds; says whether it has in all `batches`."""
    unbroken = self.add('held') == batches - 1
    self.add('held', unbroken)
    return unbroken


def _mark(row: np.ndarray) -> int:
  """Returns a positive hash that a layout's rounding seldom changes."""
  fraction, exponent = np.frexp(row.astype(float).round(5) * 1.000137)
  coarse = np.array([fraction * 2**14, exponent]).astype(np.int32)
  return zlib.crc32(coarse.tobytes()) + 1


def bits(numbers: np.ndarray) -> int:
  """Says how unlikely it is that other columns hold `numbers` by chance."""
  numbers = np.abs(numbers[numbers != 0].astype(float))
  whole = numbers == np.rint(numbers)
  rest = np.unique(numbers[~whole]) * 100
  short = np.abs(rest - np.rint(rest)) < 1e-6 * rest
  small = np.minimum(1 + np.log2(numbers[whole]), 4).sum()
  return int(small + 4 * short.sum() + _BITS * (~short).sum())


def note_goals(tally: Tally, goal: np.ndarray, telling: np.ndarray) -> None:
  """Adds the goals [episodes, size] under which some relation has held."""
  for i in tally.novel('goals', goal, _GOALS):
    # A goal such as all ones is like any run of constant columns.
    plain = goal.shape[1] > 1 and (goal[i] == goal[i, 0]).all()
    tally.add('bits', bits(goal[i][telling[i]][: 1 if plain else 256]))


def verdict(group: Tally, total: int, rivals: bool = False) -> bool | None:
  """Returns whether a relation is certain; None if it isn't worth a word.

  Args:
    group: What `note_goals` was given.
    total: The bits of evidence for the relation.
    rivals: Whether other columns look like goals as well.
  """
  goals = group.add('goals')
  if total >= 2 * _BITS and goals >= (_GOALS if rivals else 2):
    return True
  if rivals and goals < _GOALS // 2:
    return None
  # An offset to a round goal may be one to a wall that the goal lies at.
  return False if min(total, group.add('bits')) >= _BITS else None


def tally_of(group: Tally, relation: Relation) -> Tally:
  scale = round(1000 * math.log(abs(relation.scale))), relation.scale > 0
  kind = zlib.crc32(relation.kind.encode())
  return group.within(kind, relation.start, *scale, relation.origin)


def support(batch: Batch, group: Tally, relation: Relation) -> int:
  """Adds a batch's evidence for a relation, and returns the bits of all."""
  kind, entries, _, scale, origin = relation
  # A free scale explains any one number.
  total = group.add('bits') - _BITS * (abs(scale) != 1)
  if kind in (relations.COPY, relations.PADDED):
    stored = batch.old.columns[:, relation.columns]
    shown = tally_of(group, relation).add('shown', bool(stored.any()))
    return total if shown else 0
  value, _ = batch.old.function(kind, entries, origin)
  rows = np.flatnonzero(batch.old.telling[:, entries].any(axis=1))
  moves = value[rows][(value[rows] != value[batch.first[rows]]).any(axis=1)]
  found = min(bits(np.unique(moves[:16])), 4 * _BITS)
  return total + tally_of(group, relation).add('bits', found)


def has_rivals(batch: Batch, tally: Tally, explained: list[int]) -> bool:
  """Says whether other columns look like landmarks, or like offsets to them.

  A goal that is drawn from a few landmarks often equals the same landmark in
  several episodes, and yet that landmark doesn't depend on the goal.
  """
  table, first = batch.old, batch.first
  free = ~batch.achieved_columns & ~batch.goal_columns
  free[explained] = False
  columns = table.columns[:, free][:, :256]
  reach = np.abs(table.goal).max()

  def steady(x: np.ndarray) -> np.ndarray:
    still = np.abs(x - x[first]).max(axis=0) <= 4 * table.rounding * reach
    size = np.abs(x).max(axis=0)
    return x[:, still & (size > reach / 100) & (size < 10 * reach)]

  found = [steady(columns)]
  if found[0].shape[1] < min(map(len, batch.parts)):
    found = [columns[:, :0]]
  for moving in table.achieved[:, :4].T[..., None]:
    if (moving != moving[first]).any():
      found += [steady(moving + columns), steady(moving - columns)]
  landmarks = np.hstack(found)[np.unique(first)]
  if landmarks.size:
    tally.novel('landmarks', landmarks.round(3), 2)
  # Columns that are the same under two goals are constants.
  return tally.add('landmarks') >= min(tally.add('goals'), 2)


def is_offset(batch: Batch, tally: Tally, relation: Relation) -> bool | None:
  """Of two runs that add up to the goal, says whether this one is the offset.

  The position at the start of an episode doesn't depend on the goal, so it
  varies less between episodes than the offset does. Returns None while the
  first frames don't show which is which.
  """
  assert relation.origin is not None
  size = min(len(relation.entries), 4)
  starts, spread = batch.old.columns[batch.time == 0], []
  for name, at in (('offset', relation.start), ('origin', relation.origin)):
    total = tally.real(name)
    for i, column in enumerate(starts[:, at : at + size].T):
      if len(column):
        last = [tally.real(f'{name}{i}', column[-1])] * (tally.add('n') > 0)
        total += np.square(np.diff([*last, *column.astype(np.float32)])).sum()
    tally.real(name, total)
    spread.append(total)
  freedom = (tally.add('n', len(starts)) - 1) * size
  ratio = min(spread) / max(spread) if max(spread) else 1.0
  if ratio > 0.7 or ratio ** (freedom / 2) > 1e-4:
    return None
  return bool(spread[0] > spread[1])
