"""`SplitOnGoalChange`: episodes of one goal each, from a task that goes on."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import hashing, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, success_flags, values
from relabel.goals import source as source_lib
from relabel.transforms import copies
from relabel.transforms import run as run_lib


class SplitOnGoalChange:
  """Cuts an episode wherever its desired goal changes.

      states  0 1 2 3 4          0 1 2    2 3 4
      goals   2 2 4 4 4    ->    2 2 2    4 4 4

  A step belongs to the goal that its action was chosen for. A piece ends as a
  truncation, in a boundary frame that keeps its goal, and the next piece starts
  from the same state. No step and no reward is lost. As the first transform of
  an observer, it has each piece written as soon as the goal changes.

  Args:
    layout: Where the observation keeps its goals.
    late: Whether the environment shows a new goal one frame after it took
      effect, as PointMaze does. A step then belongs to its next frame's goal.
  """

  def __init__(self, layout: layouts.Layout, *, late: bool = False) -> None:
    layouts.check(layout, required=True)
    self.layout = layout
    self.late = bool(late)

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    source = source_lib.EpisodeSource(episodes, self.layout)
    frame = np.arange(1, episodes.num_frames)
    changed = values.differ(source.desired(frame - 1), source.desired(frame))
    frame = frame[changed & (source.time(frame) > 0)]
    if not len(frame):
      yield episodes
      return
    # A cut at either end of an episode leaves one piece.
    cuts = np.setdiff1d(frame - self.late, episodes.boundaries)
    first = np.union1d(episodes.starts, cuts)
    owner = episodes.boundaries.searchsorted(first)
    end = episodes.boundaries[owner]
    last = np.minimum(np.append(first[1:], end[-1]), end)
    result = copies.cut(episodes, owner, first, last - first + 1, last < end)
    # Only one frame of a piece can show another goal.
    odd = result.starts if self.late else result.boundaries
    wrong = values.differ(source.desired(first), source.desired(last))
    goal = source.desired((first + self.late)[wrong])
    layouts.put_goals(self.layout, result.observation, odd[wrong], goal)
    if (flags := success_flags.of(episodes)) is not None:
      split = np.bincount(owner)[owner] > 1
      steps = ranges.spans(first[split], (last - first)[split])
      success_flags.write(result, split, flags[steps])
    facts, time = result.facts, source.time(first)
    for name in ('id', 'source_id'):
      facts[name] = np.where(time, hashing.mix(facts[name], time), facts[name])
    yield result

  def ends_between(self, before: nest.Nest, after: nest.Nest) -> np.ndarray:
    """Says which pairs of consecutive observations show different goals."""
    goals = [values.convert(self.layout.desired(x)) for x in (before, after)]
    return values.differ(*goals)
