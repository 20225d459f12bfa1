"""`Transitions`, and how they are read from a sampler's windows."""

import operator
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.frames import Frames
from relabel.sampling import windows as windows_lib

_FIRST = np.s_[:, 0]
_first = operator.itemgetter(_FIRST)


class Transitions(NamedTuple):
  """A batch of B transitions, as NumPy arrays that belong to the caller.

  Attributes:
    observation: [B, ...], in the environment's own nest, with the goal in it.
    action: [B, ...], the action that was taken there.
    reward: float32 [B], the reward under that goal. With `n_step`, it is the
      discounted sum over the steps.
    discount: float32 [B]. Without `gamma`, it is 0 after a termination and
      otherwise 1. With `gamma`, it is the whole factor for bootstrapping: the
      target is `reward + discount * value(next_observation)`.
    next_observation: [B, ...], what was observed after the last of the steps,
      with the same goal.
    ids: int64 [B], which stored step each is, for `update_priorities`.
    weights: float32 [B], importance weights; 1 in uniform sampling.
  """

  observation: Any
  action: Any
  reward: np.ndarray
  discount: np.ndarray
  next_observation: Any
  ids: np.ndarray
  weights: np.ndarray


def check(n_step: int, gamma: float | None) -> tuple[int, float | None]:
  """Returns both settings, if they make sense together."""
  n_step = errors.whole_number('n_step', n_step)
  if n_step > 1 and gamma is None:
    raise errors.InputError(
      f'n_step={n_step} needs gamma, to sum the rewards. Pass the discount '
      'factor of your agent, such as gamma=0.98.'
    )
  return n_step, windows_lib.check_gamma(gamma)


def of_windows(
  frames: Frames, info: windows_lib.SampleInfo, n_step: int, gamma: float | None
) -> Transitions:
  """Reads windows of `n_step + 1` frames, whose padding has discount 1."""
  if n_step == 1:
    reward, discount = frames.reward[_FIRST], frames.discount[_FIRST]
    if gamma is not None:
      discount = discount * np.float32(gamma)
  else:
    reward, discount = _returns(frames, info.mask, gamma)
  observation, action = frames.observation, frames.action
  before, after = _ends(observation, (_FIRST[0], n_step))
  action = nest.map(_first, action)
  fields = before, action, reward, discount, after, info.ids, info.weights
  return tuple.__new__(Transitions, fields)


def _ends(windows: nest.Nest, last: Any) -> tuple[nest.Nest, nest.Nest]:
  """Returns the first and the last frames. One pass suits a flat dictionary."""
  if not isinstance(windows, dict):
    take = operator.itemgetter(last)
    return nest.map(_first, windows), nest.map(take, windows)
  before, after = {}, {}
  for key, part in windows.items():
    if isinstance(part, np.ndarray):
      before[key], after[key] = part[_FIRST], part[last]
    else:
      before[key], after[key] = _ends(part, last)
  return before, after


def _returns(
  frames: Frames, mask: np.ndarray, gamma: Any
) -> tuple[np.ndarray, np.ndarray]:
  """Returns the discounted sums of rewards, and the factors that remain."""
  # Time comes first, so that each operation runs over a whole batch.
  factors = np.where(mask.T, frames.discount.T[:-1] * np.float64(gamma), 1)
  rewards = frames.reward.T
  total, factor = rewards[..., 0, :].astype(np.float64), factors[0]
  for t in range(1, len(factors)):
    total += factor * rewards[..., t, :]
    factor = factor * factors[t]
  return total.T.astype(np.float32), factor.astype(np.float32)
