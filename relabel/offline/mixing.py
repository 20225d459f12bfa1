"""Mixes the batches of several sources by weight."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.offline import batches, sources, streams


def weighted(
  source: Any, boundary_terminates: bool = False
) -> tuple[list[sources.Source], np.ndarray]:
  """Returns the sources that a sampler was given, and their shares of rows."""
  pairs = list(source.items()) if isinstance(source, Mapping) else source
  if not (isinstance(pairs, list | tuple) and pairs and _are_pairs(pairs)):
    pairs = [(source, 1)]
  weights = [weight for _, weight in pairs]
  if not (
    all(
      isinstance(x, numbers.Real) and 0 <= float(x) < math.inf for x in weights
    )
    and any(weights)
  ):
    raise errors.InputError(
      'The weights of the sources must be finite numbers, none negative and '
      f'at least one above 0; got {weights!r:.80}.'
    )
  shares = np.array(weights, np.float64)
  found = [sources.resolve(each, boundary_terminates) for each, _ in pairs]
  return found, shares / shares.sum()


def _are_pairs(items: Sequence[Any]) -> bool:
  return all(isinstance(x, list | tuple) and len(x) == 2 for x in items)


def check_alike(batchers: Sequence[batches.Batcher]) -> None:
  """Raises unless the rows of all sources fit into one batch."""
  first = batchers[0].types()
  for number, batcher in enumerate(batchers[1:], 1):
    types = batcher.types()
    if not (problem := nest.differences(types, first)):
      continue
    fields = {name.split('/')[0] for name, _ in types.items() ^ first.items()}
    advice = ''
    if 'observation' in fields:
      advice = (
        ' Pass keys=[...] to pick the parts of the observation that all '
        'sources have, and image_size=(height, width) to give their images '
        'one size.'
      )
    raise errors.InputError(
      f"Source {number} can't be mixed with source 0: {problem}.{advice} To "
      'change the name, shape or dtype of a field, load the source and call '
      '`replace` on its episodes.'
    )


def sample(
  batchers: Sequence[batches.Batcher], shares: np.ndarray, key: int, count: int
) -> batches.GoalBatch:
  """Returns a batch, each row of which picks its source independently."""
  if len(batchers) == 1:
    return batchers[0](key, count)
  source = np.random.default_rng(key).choice(len(batchers), count, p=shares)
  places, drawn = [], []
  for number, batcher in enumerate(batchers):
    if len(rows := (source == number).nonzero()[0]):
      places.append(rows)
      drawn.append(batcher(streams.key(key, 'source', number), len(rows)))

  def interleaved(pieces: tuple[Any, ...]) -> np.ndarray | None:
    if pieces[0] is None:
      return None
    whole = np.empty((count, *pieces[0].shape[1:]), np.result_type(*pieces))
    for rows, piece in zip(places, pieces, strict=True):
      whole[rows] = piece
    return whole

  leaves = zip(*map(nest.flatten, drawn), strict=True)
  batch = nest.pack(drawn[0], list(map(interleaved, leaves)))
  return batch._replace(source=source)
