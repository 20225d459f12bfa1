"""`AddGoal`: gives a goal to observations that have none."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import labels, success_flags
from relabel.transforms import run as run_lib

_KEYS = ('achieved_goal', 'desired_goal')
# The fact that marks episodes whose goal is only where they happened to end.
INVENTED = 'invented_goal'


class AddGoal:
  """Adds `achieved_goal` and `desired_goal`, as `DictLayout()` reads them.

  A dictionary keeps its keys; any other observation moves to `observation`.
  Rewards and ends stay, so chain `Rescore` next unless they fit the new goal.

  Args:
    key: The array of the observation that tells what has been achieved; None
      for a flat observation.
    dims: The entries on its last axis that do; by default all.
    desired: The extra or fact that holds the desired goal, like `infos/goal`.
      By default it is what the episode achieves in the end. A termination is
      then a crash, unless a flag such as `is_success` marks it a success: its
      final frame is treated as unsafe, so the step into it is never paid.
  """

  def __init__(
    self,
    key: str | None = None,
    dims: Iterable[int] | None = None,
    *,
    desired: str | None = None,
  ) -> None:
    if not isinstance(key, str | None) or not isinstance(dims, Iterable | None):
      raise errors.InputError(
        "AddGoal takes a key and a list of dims, as in AddGoal('state', [0, "
        '1]), or AddGoal(dims=[0, 1]) for a flat observation.'
      )
    self.key, self.desired = key, desired
    self.dims = None
    if dims is not None:
      self.dims = [errors.whole_number('A dimension', dim, 0) for dim in dims]

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    observation = episodes.observation
    achieved = self._achieved(observation)
    if not isinstance(observation, Mapping):
      observation = {'observation': observation}
    if taken := [key for key in _KEYS if key in observation]:
      raise errors.InputError(
        f'The observation has {taken[0]} already. Relabel it as it is.'
      )
    goals = achieved, self._desired(episodes, achieved)
    extras, facts = episodes.extras, episodes.facts
    if self.desired is None:
      extras = {**extras, labels.CRASH: _crashes(episodes)}
      facts = {**facts, INVENTED: np.ones(len(episodes), bool)}
    yield episodes.replace(
      observation={**observation, **dict(zip(_KEYS, goals, strict=True))},
      extras=extras,
      facts=facts,
    )

  def _achieved(self, observation: nest.Nest) -> np.ndarray:
    if self.key is None and not isinstance(observation, np.ndarray):
      raise errors.InputError(
        f'The observation has the arrays {list(nest.named(observation))}. Name '
        'the one that tells what has been achieved.'
      )
    column = (
      observation if self.key is None else nest.field(observation, self.key)
    )
    if column.dtype.kind not in 'biuf':
      raise errors.InputError(
        f'A goal must be numbers, not {column.dtype}. Name another array.'
      )
    if column.ndim == 1:
      column = column[:, None]
    if self.dims is None:
      return column.copy()
    if not self.dims or max(self.dims) >= column.shape[-1]:
      raise errors.InputError(
        f'The achieved goal is to be the entries {self.dims} of '
        f'{column.shape[-1]}. Name one or more that exist, counted from 0.'
      )
    return column.take(self.dims, axis=-1)

  def _desired(self, episodes: Episodes, achieved: np.ndarray) -> np.ndarray:
    extras = nest.named(episodes.extras)
    if self.desired is None:
      goal = achieved[episodes.boundaries].repeat(episodes.lengths, axis=0)
    elif self.desired in extras:
      goal = extras[self.desired]
    elif self.desired in episodes.facts:
      goal = episodes.facts[self.desired].repeat(episodes.lengths, axis=0)
    else:
      raise errors.InputError(
        f'There is no extra or fact {self.desired!r} to take the desired goal '
        f'from. Name one of {[*extras, *episodes.facts]}.'
      )
    if goal.ndim == 1:
      goal = goal[:, None]
    if goal.shape != achieved.shape or not np.can_cast(
      goal.dtype, achieved.dtype, 'same_kind'
    ):
      raise errors.InputError(
        f'{self.desired} holds {nest.type_name(goal.dtype, goal.shape[1:])}, '
        'but the achieved goal is '
        f'{nest.type_name(achieved.dtype, achieved.shape[1:])}. Choose entries '
        'of the observation that match it.'
      )
    return goal.astype(achieved.dtype)


def _crashes(episodes: Episodes) -> np.ndarray:
  """Marks the final frame of each termination that is no known success."""
  terminated = episodes.discount[episodes.boundaries - 1] == 0
  result = np.zeros(episodes.num_frames, bool)
  result[episodes.boundaries] = terminated & ~success_flags.at_end(episodes)
  return result
