"""What an inspection finds, and where."""

import dataclasses
from typing import NamedTuple

import numpy as np

from relabel.episodes.episodes import Episodes

# The most places that a finding lists.
MAX_PLACES = 100


class Place(NamedTuple):
  """A frame of an episode of a file, both counted from 0."""

  file: str
  episode: int
  frame: int


class Part(NamedTuple):
  """A chunk of a file, and how many of that file's episodes lie before it."""

  episodes: Episodes
  file: str
  before: int

  def places(self, frames: np.ndarray) -> list[Place]:
    """Returns the places of frames [K] of this chunk."""
    episode = self.episodes.boundaries.searchsorted(frames)
    time = frames - self.episodes.starts[episode]
    return [
      Place(self.file, self.before + i, t)
      for i, t in zip(episode.tolist(), time.tolist(), strict=True)
    ]


@dataclasses.dataclass
class Finding:
  """One kind of fault or hint.

  Attributes:
    kind: Its name, for scripts.
    message: What it means, and what to do.
    field: The array that it concerns, if it is about one.
    count: How often it was met; None if it can't be counted.
    places: The first of those times.
  """

  kind: str
  message: str
  field: str | None = None
  count: int | None = None
  places: list[Place] = dataclasses.field(default_factory=list)

  def add(self, part: Part, frames: np.ndarray) -> None:
    """Counts the frames [K] of a chunk."""
    self.count = (self.count or 0) + len(frames)
    self.places += part.places(frames[: MAX_PLACES - len(self.places)])


def is_real(column: np.ndarray) -> bool:
  """Says whether a column holds real numbers; bfloat16 and booleans count."""
  return np.can_cast(column.dtype, np.longdouble)
