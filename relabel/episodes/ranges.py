"""Index arithmetic on runs of different lengths that lie end to end."""

from collections.abc import Iterator

import numpy as np

# Long enough for a chunk of small frames, which then needs no new range.
_COUNTING = np.arange(1 << 17)


def starts(lengths: np.ndarray) -> np.ndarray:
  """Returns where each run begins: [2, 3, 1] gives [0, 2, 5]."""
  return lengths.cumsum() - lengths


def spans(first: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
  """Joins ranges: first [4, 0] and lengths [2, 3] give [4, 5, 0, 1, 2]."""
  index = (first - starts(lengths)).repeat(lengths)
  count = len(index)
  index += _COUNTING[:count] if count <= len(_COUNTING) else np.arange(count)
  return index


def runs(first: np.ndarray, size: int) -> np.ndarray:
  """As `spans` for runs of one size, and quicker."""
  index = np.empty((len(first), size), np.int64)
  if size > 4:
    np.add(first[:, None], np.arange(size), out=index)
  for time in range(size if size <= 4 else 0):
    index[:, time] = first + time if time else first
  return index.ravel()


def owners(lengths: np.ndarray) -> np.ndarray:
  """Returns the run of each element: [2, 3] gives [0, 0, 1, 1, 1]."""
  return np.arange(len(lengths)).repeat(lengths)


def until_first(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
  """Returns each run's length when it is cut after its first true flag."""
  begin = starts(lengths)
  hits = np.append(flags.nonzero()[0], len(flags))
  return np.minimum(hits[hits.searchsorted(begin)] - begin + 1, lengths)


def groups(lengths: np.ndarray, limit: int) -> Iterator[slice]:
  """Yields slices of runs that total at most `limit`, or are a single run."""
  ends = lengths.cumsum()
  start = 0
  while start < len(lengths):
    room = ends[start] - lengths[start] + limit
    stop = max(int(ends.searchsorted(room, side='right')), start + 1)
    yield slice(start, stop)
    start = stop
