"""What a row of a file means, and the episodes that follow from that.

A format declares one of these conventions. With observations s0, s1, ... and
the action a0 and the reward r0 of the move from s0 to s1, the rows are:

  LEAVES            (s0 a0 r0) (s1 a1 r1) (s2 a2 r2)    D4RL, LeRobot, ALOHA
  BOUNDARY_LAST     (s0 a0 r0) (s1 a1 r1) (s2 -- --)    OGBench
  LEADS_IN          (s0 -- --) (s1 a0 r0) (s2 a1 r1)    DrQ, ExORL, DreamerV2
  LEADS_IN_NO_HEAD  (s1 a0 r0) (s2 a1 r1) (s3 a2 r2)    LIBERO
  REWARD_LEADS_IN   (s0 a0 --) (s1 a1 r0) (s2 -- r1)    DreamerV3

Plain arrays don't say which they follow. They are read as `LEAVES`, or as
`LEADS_IN` with `load(..., previous_actions=True)`, which is the flag
`--previous_actions` of the binaries.

Under `LEAVES`, the last row is a step only if the final observation is known or
the episode terminated. Robot recordings often have neither, and pay their only
reward there. So if a file's rewards lie only in last rows, each such row that
is paid, and not marked as truncated, is a terminal step. Any other reward that
can't be kept gives a warning. Files of one episode each are judged together.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import assembly, errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.formats import base, columns


@dataclasses.dataclass(frozen=True)
class Convention:
  """What the rows of an episode hold.

  Attributes:
    leads_in: Whether a row's action, reward and discount are those of the move
      into its observation, rather than out of it.
    has_dummy: Whether one row of each episode holds no reward of a step:
      the first row with `leads_in`, and otherwise the last.
    action_leaves: With `leads_in`, whether the action is an exception to it.
    with_action: With `leads_in`, the extras that belong to the row's action.
      All others stay with the row's observation.
  """

  leads_in: bool = False
  has_dummy: bool = False
  action_leaves: bool = False
  with_action: tuple[str, ...] = ()


LEAVES = Convention()
BOUNDARY_LAST = Convention(has_dummy=True)
LEADS_IN = Convention(leads_in=True, has_dummy=True)
LEADS_IN_NO_HEAD = Convention(leads_in=True)
REWARD_LEADS_IN = Convention(leads_in=True, has_dummy=True, action_leaves=True)


def paid_only_last(rewards: np.ndarray, sizes: Any = None) -> bool:
  """Says whether all rewards are 0 but in last rows; by default one episode."""
  stops = np.cumsum(len(rewards) if sizes is None else sizes)
  return bool(np.isin(np.flatnonzero(rewards), stops - 1).all())


class Assembler:
  """Builds the episodes of one file, a chunk at a time, under a convention."""

  def __init__(
    self,
    convention: Convention = LEAVES,
    survey: Callable[[], bool] | None = None,
    dataset: base.Dataset | None = None,
  ) -> None:
    """Starts on a file.

    Args:
      convention: What its rows mean.
      survey: Returns `paid_only_last` of the whole file. It is called at most
        once, and only if a reward depends on it. It may be left out if the
        whole file is one chunk.
      dataset: `Options.dataset`, whose other files count as part of this one.
    """
    self.convention = convention
    self._survey = functools.cache(survey) if survey else None
    self._dataset = dataset or base.Dataset()

  def episodes(
    self,
    sizes: np.ndarray,
    *,
    observation: nest.Nest,
    action: nest.Nest,
    reward: np.ndarray | None = None,
    discount: np.ndarray | None = None,
    terminated: np.ndarray | None = None,
    truncated: np.ndarray | None = None,
    final_observation: nest.Nest = None,
    unclosed: np.ndarray | None = None,
    extras: Mapping[str, nest.Nest] | None = None,
    facts: Mapping[str, Any] | None = None,
    first_id: int = 0,
    keeps_actions: bool = False,
  ) -> Episodes:
    """Builds E episodes from their rows, which lie end to end.

    Args:
      sizes: [E], the rows of each.
      observation: A nest of arrays. Under `LEAVES` it may have one more row in
        each episode, the final observation.
      action: A nest of arrays.
      reward: One number a row.
      discount: One number a row.
      terminated: [E], whether the file marks a termination.
      truncated: [E], whether the file marks a truncation.
      final_observation: Under `LEAVES`, a nest of arrays [E, ...].
      unclosed: [E], whose `final_observation` is unknown.
      extras: Nests of arrays.
      facts: Arrays [E, ...].
      first_id: As in `assembly.from_steps`.
      keeps_actions: Under `LEAVES`, whether a last row that becomes a boundary
        keeps its own action.

    Returns:
      The episodes.
    """
    how, count = self.convention, len(sizes)
    extras = dict(extras or {})
    ends = np.zeros(count, bool)
    if terminated is not None:
      ends |= np.asarray(terminated, bool)
    if reward is not None:
      reward = assembly.numbers('reward', reward)
    is_open = np.zeros(count, bool)
    if how.leads_in:
      moves = {'action': action, 'reward': reward, 'discount': discount}
      columns.check_rows(
        {name: x for name, x in moves.items() if x is not None},
        (int(sizes.sum()),),
        'the observation',
      )
      first = ranges.starts(sizes)[sizes > 0]
      if reward is not None and reward[first].any():
        self._warn(_lost_first)
      later = np.delete(np.arange(sizes.sum()), first)
      action = nest.take(action, later - how.action_leaves)
      reward = None if reward is None else reward[later]
      discount = None if discount is None else discount[later]
      for name in extras.keys() & how.with_action:
        extras[name] = nest.take(extras[name], later)
    elif not how.has_dummy:
      has_final = all(len(x) > sizes.sum() for x in nest.flatten(observation))
      is_open[:] = final_observation is None and not has_final
      if unclosed is not None:
        is_open |= unclosed
      if reward is not None and len(reward) == sizes.sum():
        ends |= self._paid_ends(reward, sizes, is_open & ~ends, truncated)
    is_shifted = how.leads_in or how.has_dummy
    episodes = assembly.from_steps(
      np.maximum(sizes - is_shifted, 0),
      observation=observation,
      action=action,
      final_observation=final_observation,
      unclosed=unclosed,
      reward=reward,
      terminated=ends,
      discount=discount,
      extras=extras,
      facts=facts,
      first_id=first_id,
    )
    if keeps_actions and not is_shifted:
      kept = (sizes > 0) & (ends | (sizes > 1) | ~is_open)
      keep_last_actions(episodes, action, sizes.cumsum()[kept] - 1)
    return episodes

  def _paid_ends(
    self,
    reward: np.ndarray,
    sizes: np.ndarray,
    is_cut: np.ndarray,
    truncated: np.ndarray | None,
  ) -> np.ndarray:
    """Returns [E], which last rows in `is_cut` are terminal steps after all."""
    paid = is_cut & (sizes > 0)
    paid[paid] = reward[sizes.cumsum()[paid] - 1] != 0
    ends = paid.copy() if truncated is None else paid & ~truncated
    if ends.any():
      ends &= (
        paid_only_last(reward, sizes)
        and (self._survey is None or self._survey())
        and self._dataset.paid_only_last()
      )
    if (paid & ~ends).any():
      self._warn(_lost_last)
    return ends

  def _warn(self, message: Callable[[], str]) -> None:
    if (text := message()) not in self._dataset.said:
      self._dataset.said.add(text)
      errors.warn(text)


def keep_last_actions(
  episodes: Episodes, actions: nest.Nest, last: np.ndarray
) -> None:
  """Gives each boundary the action of its episode's `last` row."""
  for ours, theirs in zip(
    nest.flatten(episodes.action), nest.flatten(actions), strict=True
  ):
    ours[episodes.boundaries] = theirs[last]


def _lost_last() -> str:
  return (
    "The reward in an episode's last row is left out, because no observation "
    'follows that row and the episode did not terminate. To keep it, save '
    'next_observations too. If such episodes did terminate, map a column that '
    f'is 1 in their last rows to terminals with {errors.option("columns=")}.'
  )


def _lost_first() -> str:
  return (
    "The reward in an episode's first row is left out, because it belongs to a "
    'move from an observation that the file lacks. To keep it, begin each '
    'episode with a row that holds its first observation and a reward of 0.'
  )
