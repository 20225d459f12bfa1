"""Takes a `Store` apart and fills it again, a small piece at a time.

A snapshot holds `capacity`, `counts`, and columns by position: `rows`, `infos`,
and perhaps `tasks` and the `mass` of priorities. A piece holds a run of those
columns.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.sampling import store as store_lib

Snapshot = dict[str, Any]

# The names under which checkpoints hold `Rows`.
_Stored = collections.namedtuple('Rows', 'frames extras time rest filler')  # type: ignore[name-match]
_COLUMNS = ('rows', 'infos', 'tasks', 'mass')
# A piece is copied a few times on its way, and each becomes a file.
_MOST_PIECES = 32
_LEAST_BYTES = 1 << 20


def take(store: store_lib.Store, mass: np.ndarray | None = None) -> Snapshot:
  """Returns a nest for `restore`, which shares memory with the store."""
  counts = (store.oldest, store.end, store.num_steps, store.num_frames)
  columns = _columns(store, mass)
  return {
    'capacity': store.capacity,
    'counts': np.array(counts),
    **nest.map(lambda column: column[: store.end], columns),
  }


def head(snapshot: Snapshot) -> Snapshot:
  """Returns what `restore` needs beside the pieces."""
  return {**snapshot, **_cut(snapshot, slice(0))}


def pieces(snapshot: Snapshot) -> Iterator[Snapshot]:
  """Yields views of what is stored, oldest first."""
  first, end = snapshot['counts'][:2].tolist()
  capacity = int(snapshot['capacity'])
  row = nest.flatten(_cut(snapshot, slice(1)))
  # The size of text is unknown.
  size = sum(_LEAST_BYTES if x.dtype.hasobject else x.nbytes for x in row)
  while first < end:
    at = first % capacity
    most = max(int(snapshot['counts'][3]) // _MOST_PIECES, _LEAST_BYTES // size)
    count = min(most + 1, end - first, capacity - at)
    yield _cut(snapshot, slice(at, at + count))
    first += count


def check(store: store_lib.Store, snapshot: Snapshot) -> None:
  """Raises unless the store's rows are of the snapshot's type."""
  theirs = nest.row_types(store_lib.Rows(*snapshot['rows']))
  if problem := nest.differences(theirs, nest.row_types(store.columns)):
    raise mismatch(f"doesn't match this buffer: {problem}")


def restore(
  store: store_lib.Store,
  snapshot: Snapshot,
  parts: Iterable[Snapshot],
  mass: np.ndarray | None = None,
) -> None:
  """Fills a store from a checked head and pieces. A failure leaves it empty.

  In a store of another capacity the newest episodes that fit get new ids, so
  that an id from before names no other step.
  """
  first, end, _, num_frames = snapshot['counts'].tolist()
  if moves := snapshot['capacity'] != store.capacity:
    first = -(-max(end, store.end) // store.capacity) * store.capacity
  store.clear()
  store.infos.clear()
  store.tasks = None
  if 'tasks' in snapshot:
    store.tasks = np.full(store.capacity, -1, snapshot['tasks'].dtype)
  store.add_infos(snapshot.get('infos', {}))
  columns = _columns(store, mass if 'mass' in snapshot else None)
  end, steps, frames, excess = first, 0, 0, num_frames - store.capacity
  for part in parts:
    rows = _Stored(*part['rows'])
    used = (rows.time | rows.rest) > 0
    keep: Any = slice(None)
    if moves:
      keep = used & (used.cumsum() - rows.time > excess)
      excess -= int(np.count_nonzero(used))
    at, count = end % store.capacity, len(used[keep])
    stored = nest.named({**part, 'rows': rows})
    for name, column in nest.named(columns).items():
      column[at : at + count] = stored[name][keep]
    steps += int(np.count_nonzero(rows.time[keep]))
    frames += int(np.count_nonzero(used[keep]))
    end += count
  store.set_counts(first, end, steps, frames)


def mismatch(problem: str) -> errors.InputError:
  return errors.InputError(
    f'The checkpoint {problem}. Restore into a buffer made with the same '
    'arguments.'
  )


def _columns(store: store_lib.Store, mass: np.ndarray | None) -> Snapshot:
  columns: Snapshot = {'rows': _Stored(*store.columns), 'infos': store.infos}
  if store.tasks is not None:
    columns['tasks'] = store.tasks
  return columns if mass is None else {**columns, 'mass': mass}


def _cut(snapshot: Snapshot, part: slice) -> Snapshot:
  columns = {name: snapshot[name] for name in _COLUMNS if name in snapshot}
  return nest.map(lambda column: column[part], columns)
