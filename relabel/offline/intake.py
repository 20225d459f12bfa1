"""Audits the episodes of a sampler, and scores those that have no rewards."""

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import rewards
from relabel.goals import source as source_lib
from relabel.goals.steps import Steps
from relabel.offline import fixed_store, on_demand
from relabel.sampling import store_source
from relabel.transforms import audit, rescore
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import run as run_lib

# The audit sees no more than so many chunks, so a large file isn't read whole.
_CHUNKS = 8
# No more than so many frames are decoded at a time to audit or to score them.
_DECODED_FRAMES = 64


def prepare(
  parts: list[Episodes], hindsight: hindsight_lib.Hindsight
) -> tuple[list[Episodes], bool]:
  """Returns the parts with rewards, and whether a success ends a window."""
  if not any(map(on_demand.has_costly, parts)):
    terminate = _audit(parts, hindsight)
    reward, layout = hindsight.reward, hindsight.layout
    return [rescore.unscored(x, reward, layout) for x in parts], terminate
  cheap = list(map(on_demand.without_costly, parts))
  if _scores_alike(parts[0], cheap[0], hindsight):
    terminate = _audit(cheap, hindsight)
  else:
    terminate = _audit_decoded(parts[0], hindsight)
  return [_scored_on_demand(x, hindsight) for x in parts], terminate


def with_stored_rewards(part: Episodes) -> Episodes:
  """Scores at once the steps that `prepare` left to be scored on demand."""
  if not on_demand.is_costly(part.reward):
    return part
  starts = range(0, part.num_frames, _DECODED_FRAMES)
  reward = np.concatenate(
    [part.reward[i : i + _DECODED_FRAMES] for i in starts]
  )
  frames = part.frames._replace(reward=reward)
  return episodes_lib.unchecked(frames, part.lengths, part.extras, part.facts)


def _audit(parts: list[Episodes], hindsight: hindsight_lib.Hindsight) -> bool:
  """Audits the first episodes, and returns whether a success terminates."""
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
  return terminate


def _scores_alike(
  part: Episodes, cheap: Episodes, hindsight: hindsight_lib.Hindsight
) -> bool:
  """Says whether the first step scores alike without its costly columns."""

  def first_step(episodes: Episodes) -> tuple[object, ...]:
    steps = Steps(_source(episodes, hindsight), np.arange(1))
    paid, _ = rewards.score(hindsight.reward, steps, part.reward.dtype)
    goals = steps.achieved_goal, steps.desired_goal
    return paid.tolist(), nest.row_types(goals)

  with on_demand.Batch():
    expected = first_step(part)
  try:
    return cheap.observation is not None and first_step(cheap) == expected
  except (errors.InputError, LookupError):  # It asked for a missing column.
    return False


def _audit_decoded(part: Episodes, hindsight: hindsight_lib.Hindsight) -> bool:
  """Audits those of the first episodes that take little time to decode."""
  count = int(part.lengths.cumsum().searchsorted(_DECODED_FRAMES, 'right'))
  if count and hindsight.audit != 'off':
    return _audit([part[:count]], hindsight)
  if hindsight.audit != 'off':
    errors.warn(
      'The goals or the reward need images that are decoded on demand, so the '
      "episodes were not audited, and they don't decide terminate. Pass "
      "terminate=True or terminate=False, and audit='off'."
    )
  return hindsight.terminate


def _scored_on_demand(
  part: Episodes, hindsight: hindsight_lib.Hindsight
) -> Episodes:
  """Does `rescore.unscored`, but scores each step only when it is read."""
  if UNSCORED not in part.facts:
    return part
  missing = part.facts[UNSCORED].astype(bool)
  missing &= ~np.logical_or.reduceat(part.reward != 0, part.starts)
  source = _source(part, hindsight)

  def read(frame: np.ndarray) -> np.ndarray:
    paid = part.reward[frame]
    which = missing[part.boundaries.searchsorted(frame)]
    which &= source.usable_steps(frame) > 0
    if which.any():
      steps = Steps(source, frame[which])
      paid[which], _ = rewards.score(hindsight.reward, steps, paid.dtype)
    return paid

  facts = {name: x for name, x in part.facts.items() if name != UNSCORED}
  frames = part.frames._replace(reward=on_demand.ReadOnce(read, part.reward))
  return episodes_lib.unchecked(frames, part.lengths, part.extras, facts)


def _source(
  part: Episodes, hindsight: hindsight_lib.Hindsight
) -> store_source.StoreSource:
  store = fixed_store.FixedStore([part])
  return store_source.StoreSource(store, hindsight.layout)
