"""Audits the episodes of a sampler, and scores those that have no rewards."""

from relabel.episodes.episodes import Episodes
from relabel.goals import source as source_lib
from relabel.transforms import audit, rescore
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import run as run_lib

# The audit sees no more than so many chunks, so a large file isn't read whole.
_CHUNKS = 8


def prepare(
  parts: list[Episodes], hindsight: hindsight_lib.Hindsight
) -> tuple[list[Episodes], bool]:
  """Returns the parts with rewards, and whether a success ends a window."""
  run, terminate = run_lib.Run(0), hindsight.terminate
  room = _CHUNKS * run.chunk_frames(parts[0])
  for part in parts:
    some = part[: max(int(part.lengths.cumsum().searchsorted(room)), 1)]
    source = source_lib.EpisodeSource(
      some, hindsight.layout, hindsight.unsafe_key
    )
    source.check_goals()
    terminate = audit.check(hindsight, source, run, cuts=False).terminate
    if (room := room - some.num_frames) <= 0 or len(some) < len(part):
      break
  reward, layout = hindsight.reward, hindsight.layout
  return [rescore.unscored(part, reward, layout) for part in parts], terminate
