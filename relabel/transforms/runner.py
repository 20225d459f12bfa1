"""Runs transforms: `Chain`, `stream` and `apply`."""

import collections
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, ranges
from relabel.episodes.episodes import Episodes
from relabel.goals import reservoir
from relabel.transforms import run as run_lib
from relabel.transforms import summary as summary_lib

_TOTALS = ('episodes_in', 'frames_in', 'episodes_out', 'frames_out')


class Chain:
  """Applies transforms one after the other, chunk by chunk.

  They may also be given as a list, `transforms`, which gin can bind.
  """

  def __init__(
    self,
    *stages: run_lib.Transform,
    transforms: Iterable[run_lib.Transform] = (),
  ) -> None:
    errors.instance('transforms', transforms, '__iter__')
    self.transforms = (*stages, *transforms)
    for transform in self.transforms:
      errors.instance('transform', transform, '__call__')

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    chunks = iter([episodes])
    for index, transform in enumerate(self.transforms):
      chunks = _through(transform, chunks, run.stage(index))
    return chunks


class Runner:
  """Feeds batches to a transform (None is a plain copy), and keeps count."""

  def __init__(
    self,
    transform: run_lib.Transform | None,
    seed: int | None = None,
    chunk_bytes: int = run_lib.CHUNK_BYTES,
  ) -> None:
    self._transform = Chain() if transform is None else transform
    errors.instance('transform', self._transform, '__call__')
    self.run = run_lib.Run(resolve_seed(seed), chunk_bytes)
    self.totals: collections.Counter[str] = collections.Counter()
    self.fragments: collections.Counter[str] = collections.Counter()

  @property
  def seed(self) -> int:
    return self.run.seed

  def feed(self, episodes: Episodes) -> Iterator[Episodes]:
    """Yields the result in chunks. If it is empty, that is one empty chunk."""
    self.fragments.update(episodes.fragments)
    limit = self.run.chunk_frames(episodes)
    empty, produced = None, False
    for group in list(ranges.groups(episodes.lengths, limit)) or [slice(0)]:
      whole = group == slice(0, len(episodes))
      piece = episodes if whole else episodes[group]
      self.totals['episodes_in'] += len(piece)
      self.totals['frames_in'] += piece.num_frames
      for chunk in _through(self._transform, [piece], self.run):
        self.totals['episodes_out'] += len(chunk)
        self.totals['frames_out'] += chunk.num_frames
        if len(chunk):
          produced = True
          yield chunk
        else:
          empty = chunk
    if not produced:
      yield episodes[:0] if empty is None else empty

  def reseed(self) -> None:
    """Goes on with a fresh seed."""
    self.restore({**self.snapshot(), 'seed': resolve_seed(None)})

  def snapshot(self) -> dict[str, Any]:
    """Returns a nest from which `restore` takes up the work again."""
    return {
      'seed': np.uint64(self.seed),
      'run': self.run.snapshot(),
      'totals': dict(self.totals),
      'fragments': dict(self.fragments),
    }

  def restore(self, snapshot: dict[str, Any]) -> None:
    """Goes back to a `snapshot`. Those taken after it are of no more use."""
    self.run = run_lib.Run(int(snapshot['seed']), self.run._chunk_bytes)
    self.run.restore(snapshot['run'])
    for run in self.run.walk():
      reservoir.rewind(run.state)
    self.totals = run_lib.counter(snapshot['totals'])
    self.fragments = run_lib.counter(snapshot['fragments'])

  def successes(self) -> collections.Counter[str]:
    """Counts the episodes into the first `Hindsight` and out of the last."""
    stages = [run.counts for run in self.run.walk() if run.counts['in']]
    result: collections.Counter[str] = collections.Counter()
    for side, stage in (('in', 0), ('out', -1)) if stages else ():
      for name in (side, f'success_{side}'):
        result[name] = stages[stage][name]
    return result

  def summary(self) -> summary_lib.Summary:
    """Returns the account of all that has been fed."""
    every = [run.counts for run in self.run.walk()]
    unjudged = collections.Counter(unjudged=sum(c['unjudged'] for c in every))
    limits = [counts['truncated'] for counts in every if 'truncated' in counts]
    counts = self.successes()
    before, after = [
      counts[f'success_{side}'] / counts[side] if counts[side] else None
      for side in ('in', 'out')
    ]
    return summary_lib.Summary(
      **{name: self.totals[name] for name in _TOTALS},
      copies=sum(counts['copies'] for counts in every),
      success_before=before,
      success_after=after,
      truncated=sum(limits) if limits else None,
      fragments=dict(self.fragments + unjudged),
    )


def stream(
  transform: run_lib.Transform,
  episodes: Episodes | Iterable[Episodes],
  *,
  seed: int | None = None,
) -> Iterator[Episodes]:
  """Applies a transform lazily.

  Args:
    transform: `Hindsight`, a `Chain`, or any other.
    episodes: The source, whole or in chunks. It is not changed.
    seed: With the episodes' ids, this fixes the result. None draws a new one.

  Returns:
    The result in order, in chunks of a few megabytes or of one episode.
  """
  runner = Runner(transform, seed)
  parts = episodes_lib.chunks_of(episodes)
  return (chunk for part in parts for chunk in runner.feed(part))


def apply(
  transform: run_lib.Transform,
  episodes: Episodes | Iterable[Episodes],
  *,
  seed: int | None = None,
) -> Episodes:
  """Returns the chunks of `stream`, joined."""
  chunks = list(stream(transform, episodes, seed=seed))
  return Episodes.concatenate([c for c in chunks if len(c)] or chunks[:1])


def resolve_seed(seed: int | None) -> int:
  """Returns a checked seed, or a fresh one for None."""
  if seed is None:
    return secrets.randbits(63)
  return errors.whole_number('seed', seed, 0) % 2**64


def _through(
  transform: run_lib.Transform, chunks: Iterable[Episodes], run: run_lib.Run
) -> Iterator[Episodes]:
  for chunk in chunks:
    yield from episodes_lib.chunks_of(transform(chunk, run))
