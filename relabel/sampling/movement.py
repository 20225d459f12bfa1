"""`Movement`: priorities for the steps after which something still happens."""

import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, values
from relabel.goals import source as source_lib


class Movement:
  """A `priority_fn` that favours steps after which the achieved goal moves.

  Where an agent seldom touches its object, most hindsight goals are met already
  and teach nothing. Zhao and Tresp 2018 rank whole episodes for that reason.

  Args:
    layout: Where the observation keeps its goals.
    distance: A step gets priority 1 if, later in its episode, the achieved goal
      strays further than this from where it was, in any entry.
    floor: The priority of any other step.
  """

  def __init__(
    self, layout: layouts.Layout, distance: float = 0.02, floor: float = 0.01
  ) -> None:
    layouts.check(layout, required=True)
    self.layout = layout
    self.distance = errors.number('distance', distance, 0, 1e30)
    self.floor = errors.number('floor', floor, 0, 1)

  def __call__(self, episodes: Episodes) -> np.ndarray:
    """Returns a priority for each frame."""
    goals = source_lib.EpisodeSource(episodes, self.layout).achieved_column
    moves = np.zeros(episodes.num_frames, bool)
    for first, last in zip(episodes.starts, episodes.boundaries, strict=True):
      for part in values.parts(goals):
        back = values.flat(part[first : last + 1])[::-1].astype(float)
        high, low = np.maximum.accumulate(back), np.minimum.accumulate(back)
        far = np.maximum(high - back, back - low) > self.distance
        moves[first : last + 1] |= far.any(axis=1)[::-1]
    return np.where(moves, 1.0, self.floor)
