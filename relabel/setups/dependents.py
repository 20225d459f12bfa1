"""Entries of an observation that depend on the goal, besides the goal's own."""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, offsets, values
from relabel.setups import evidence, monotone, relations


@dataclasses.dataclass(frozen=True, eq=False)
class Dependent:
  """An entry that a new goal changes, but that a layout leaves stale.

  Attributes:
    key: The path of its array; None if the observation is one array.
    column: Its place on the last axis. For a stack, that is within one frame.
    weights: [goal size], what to add to it for a unit change of each entry of
      the flattened goal. None if it is no affine function of the goal.
    certain: False while the evidence could be a coincidence, as under one goal.
    kind: What it holds, in words for a message.
    whole: Whether it stands for its whole array, a copy of a goal too large to
      list by entry. `weights` is then [1].
  """

  key: str | None
  column: int
  weights: np.ndarray | None
  certain: bool = True
  kind: str = 'a function of the goal'
  whole: bool = False


def find(
  episodes: Episodes,
  layout: layouts.Layout,
  seen: collections.Counter[str] | None = None,
) -> list[Dependent]:
  """Finds the entries that depend on the goal, and that `layout` leaves stale.

  It looks for a few exact relations, in some frames of the first 32 episodes.
  In a batch with eight goals or more, it also looks for monotone functions of
  an offset, a distance or a bearing to the goal.
  It would rather miss an entry than name one that only resembles the goal.

  Args:
    episodes: As the environment showed them.
    layout: Where the goals are.
    seen: Pass the same counter with each batch of a stream. Evidence then adds
      up, and a relation that one batch refutes stays refuted.

  Returns:
    The entries in order, for which this batch adds to enough evidence.
  """
  if not len(episodes):
    return []
  tally = evidence.Tally(collections.Counter() if seen is None else seen)
  with np.errstate(all='ignore'):  # Observations may hold NaN or infinities.
    batch = relations.Batch(episodes, layout)
    found = [*_whole_copies(batch, tally), *_entries(batch, tally)]
    found += _monotone(batch, tally, found)
  return sorted(found, key=lambda x: (x.key or '', x.column))


def _monotone(
  batch: relations.Batch, tally: evidence.Tally, found: list[Dependent]
) -> list[Dependent]:
  """Returns the other entries that rise or fall with the gap to the goal."""
  named = {(x.key, x.column) for x in found}
  known = [i for i, place in enumerate(batch.places) if place in named]
  others = monotone.find(batch, tally.within('monotone'), known)
  return [
    Dependent(*batch.places[column], None, certain, kind)
    for column, kind, certain in others
  ]


def _whole_copies(
  batch: relations.Batch, tally: evidence.Tally
) -> Iterator[Dependent]:
  """Yields the copies of a goal among arrays too large for the tables."""
  listed = {key for key, _ in batch.places if batch.parts}
  rewritten = relations.fields(batch.rewritten)
  for part, goal in enumerate(batch.goals):
    in_tables = goal[0].size in map(len, batch.parts)
    for key, array in relations.fields(batch.observation).items():
      if (
        array.shape != goal.shape
        or (in_tables and key in listed)
        or np.may_share_memory(array, goal)
      ):
        continue
      group = tally.within('whole', part, key)
      telling = values.flat((goal != batch.reached[part]) & (goal != 0))
      group.add('refuted', not np.array_equal(array, goal))
      if group.add('refuted') or not telling.any():
        continue
      rows = _one_each(batch, telling)
      evidence.note_goals(group, values.flat(goal[rows]), telling[rows])
      certain = evidence.verdict(group, group.add('bits'))
      if certain is not None and np.array_equal(rewritten[key], array):
        weights = np.ones(1) if len(batch.goals) == 1 else None
        yield Dependent(key, 0, weights, certain, 'a copy of the goal', True)


def _one_each(batch: relations.Batch, telling: np.ndarray) -> np.ndarray:
  """Returns the first frame of each episode that has a telling goal."""
  rows = np.flatnonzero(telling.any(axis=1))
  return rows[np.unique(batch.episode[rows], return_index=True)[1]]


def _survivors(
  batch: relations.Batch, tally: evidence.Tally
) -> Iterator[tuple[relations.Relation, evidence.Tally]]:
  """Yields the relations that have held in every batch that could show them."""
  for entries in batch.groups():
    telling = batch.old.telling[:, entries]
    if not telling.any():
      continue
    group = tally.within(entries.start, entries.stop)
    batches = group.add('batches', 1)
    if batches > 1 and group.add('alive') < batches - 1:
      continue
    alive = [
      x
      for x in batch.relations(entries)
      if evidence.tally_of(group, x).survives(batches)
    ]
    if alive:
      group.add('alive', 1)
      rows = _one_each(batch, telling)
      goals = batch.old.goal[rows]
      evidence.note_goals(group, goals[:, entries], telling[rows])
      tally.novel('goals', goals, 2)
    yield from ((x, group) for x in alive)


def _entries(batch: relations.Batch, tally: evidence.Tally) -> list[Dependent]:
  alive = list(_survivors(batch, tally))
  if not alive:
    return []
  support = {x: evidence.support(batch, group, x) for x, group in alive}
  explained = [c for x, _ in alive if _is_plain(batch, x) for c in x.columns]
  rivals = evidence.has_rivals(batch, tally, explained)
  # The layout takes care of a relation that still holds under the new goals.
  kept = {x: batch.kept(x) for x, _ in alive}
  done = {c for x, fits in kept.items() if fits.all() for c in x.columns}
  found: dict[int, Dependent] = {}
  for relation, group in alive:
    certain = evidence.verdict(group, support[relation], rivals)
    if certain is None and not rivals and _is_long_offset(batch, relation):
      certain = False
    # One entry of a goal may be a constant of the task, like a table's height.
    if not (certain or batch.is_part(relation.entries)) and (
      relation.kind == relations.COPY or tally.add('goals') > 1
    ):
      certain = None
    known: bool | None = True
    if relation.origin is not None and relation.scale > 0:
      own = evidence.tally_of(group, relation)
      known = evidence.is_offset(batch, own, relation)
      if known is False:  # These columns are the position.
        done.update(relation.columns)
    if certain is None or known is False or kept[relation].all():
      continue
    for i, column in enumerate(relation.columns):
      unchanged = batch.new.columns[:, column] == batch.old.columns[:, column]
      if column in done or (kept[relation][i] and not unchanged.all()):
        continue
      key, place = batch.places[column]
      array = values.flat(relations.fields(batch.observation)[key])[:, place]
      if any(np.shares_memory(array, x) for x in batch.reached + batch.goals):
        continue
      new = Dependent(
        key,
        place,
        _weights(batch, relation, i) if known else None,
        certain and bool(known),
        relation.kind if known else 'a position or its offset to the goal',
      )
      old = found.setdefault(column, new)
      if new.certain and not old.certain:
        found[column] = new
      elif old.weights is not None and relation.kind == relations.DISTANCE:
        # On one side of a goal, the distance to it equals the offset.
        found[column] = dataclasses.replace(old, certain=False)
  return list(found.values())


def _is_long_offset(
  batch: relations.Batch, relation: relations.Relation
) -> bool:
  """Says whether the offset to a whole goal took many different values."""
  kind, entries, _, _, origin = relation
  if kind != relations.OFFSET or origin is not None:
    return False
  gap, _ = batch.old.function(kind, entries)
  return batch.is_part(entries) and len(np.unique(gap, axis=0)) >= 12


def _is_plain(batch: relations.Batch, relation: relations.Relation) -> bool:
  """Says whether a relation is more than the ratio of two constants."""
  single = len(relation.entries) == 1 and relation.kind == relations.COPY
  goal = batch.old.goal[:, relation.entries.start]
  return not single or abs(relation.scale) == 1 or (goal != goal[0]).any()


def _weights(
  batch: relations.Batch, relation: relations.Relation, index: int
) -> np.ndarray | None:
  """Returns what to add to one column, on top of what the layout adds."""
  if relation.kind not in (relations.COPY, relations.OFFSET):
    return None
  column, entry = relation.columns[index], relation.entries[index]
  moved = batch.new.columns[:, column] - batch.old.columns[:, column]
  change = batch.new.goal[:, entry] - batch.old.goal[:, entry]
  done = moved @ change / (change @ change) if moved.any() else 0.0
  if not np.allclose(moved, done * change, 0, 1e-3 * np.abs(moved).max()):
    return None
  weights = np.zeros(batch.goal_size)
  weights[batch.entry[entry]] = relation.scale - done
  return weights


def describe(dependents: Iterable[Dependent]) -> str:
  """Names entries, as in `observation[2:4] (an offset to the goal)`."""
  dependents, names = list(dependents), []
  for kind in dict.fromkeys(x.kind for x in dependents):
    for run in _runs(x for x in dependents if x.kind == kind):
      first, stop = run[0], run[-1].column + 1
      name = 'observation' + ('' if first.key is None else f'/{first.key}')
      if not first.whole:
        name += f'[{first.column}:{stop}]' if run[1:] else f'[{first.column}]'
      names.append(f'{name} ({kind})')
  if len(names) > 6:
    names[5:] = [f'{len(names) - 5} more']
  return ' and '.join(filter(None, [', '.join(names[:-1]), *names[-1:]]))


def following(
  layout: layouts.Layout, dependents: Sequence[Dependent]
) -> layouts.Layout:
  """Returns `layout` with an `OffsetLayout` for each run of the entries.

  Raises:
    InputError: If an entry is no affine function of the goal.
  """
  if others := [x for x in dependents if x.weights is None]:
    raise errors.InputError(
      f"A new goal would change {describe(others)}, which relabel can't work "
      'out. Pass a layout whose set_goal rewrites these entries: see '
      '"A layout" in the manual (docs/extending.md).'
    )
  if dependents and isinstance(layout, layouts.StackedLayout):
    stacked = copy.copy(layout)
    stacked.layout = following(layout.layout, dependents)
    return stacked
  for run in _runs(dependents):
    matrix = np.array([x.weights for x in run], float)
    matrix[np.abs(matrix) < 1e-6 * np.abs(matrix).max(1, keepdims=True)] = 0
    matrix = np.vectorize(_rounded)(matrix)
    plain = np.array_equal(matrix, matrix[0, 0] * np.eye(matrix.shape[1]))
    layout = offsets.OffsetLayout(
      layout,
      run[0].column,
      key=run[0].key,
      scale=matrix[0, 0] if plain else matrix,
    )
  return layout


def _rounded(scale: float) -> float:
  """Returns the short decimal that a measured scale stands for, if any."""
  short = float(f'{scale:.3g}')
  close = abs(short - scale) <= 2e-5 * abs(scale)
  return short if close else float(f'{scale:.7g}')


def _runs(dependents: Iterable[Dependent]) -> list[list[Dependent]]:
  """Groups the entries that lie side by side in one array."""
  ordered = sorted(dependents, key=lambda x: (x.key or '', x.column))
  groups = itertools.groupby(
    enumerate(ordered), lambda pair: (pair[1].key, pair[1].column - pair[0])
  )
  return [[x for _, x in group] for _, group in groups]
