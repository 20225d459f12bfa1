"""Decides whether the compiled kernel applies, and prepares its arguments."""

import numpy as np

from relabel.episodes import nest
from relabel.episodes.frames import Frames
from relabel.goals import layouts, rewards, strategies
from relabel.sampling import optional
from relabel.sampling import store as store_lib
from relabel.transforms import hindsight as hindsight_lib

_FUTURE = (strategies.Future, strategies.Visited, strategies.EveryState)


class Kernel:
  """Calls `kernel.windows` on a store. Make it with `find`."""

  def __init__(
    self,
    store: store_lib.Store,
    hindsight: hindsight_lib.Hindsight,
    reward: rewards.SparseReward,
    dims: list[int],
  ) -> None:
    self._windows = optional.kernels().windows
    self._store = store
    self._words = store.packed.view(np.int32)
    rows, layout = store.columns, hindsight.layout
    frames = rows.frames
    desired = layout.desired(frames.observation)
    fields = (
      frames.step_type,
      frames.next_step_type,
      frames.reward,
      frames.discount,
      rows.time,
      rows.rest,
    )
    self._places = np.array(
      [
        *[self._byte(column) // 4 for column in fields],
        self._byte(rows.filler),
        self._byte(layout.achieved(frames.observation)),
        self._byte(desired),
        desired[:1].nbytes,
      ]
    )
    self._dims = np.array(dims, np.int64)
    self._actions = np.array(
      [
        (self._byte(column) + offset) // 4
        for column in nest.flatten((frames.action, frames.policy_info))
        for offset in range(0, column[:1].nbytes, 4)
      ],
      np.int64,
    )
    self._reward = reward
    self._terminate = hindsight.terminate

  def __call__(
    self,
    start: np.ndarray,
    size: int,
    discount: float,
    probability: float,
    chances: np.ndarray,
  ) -> tuple[Frames, np.ndarray]:
    """Returns what `Cutter.windows` does."""
    out = np.empty((len(start), size, self._words.shape[1]), np.int32)
    steps = np.empty(len(start), np.int64)
    reward = self._reward
    numbers = (reward.tolerance, reward.failure_reward, reward.success_reward)
    self._windows(
      self._words,
      out,
      steps,
      start,
      chances,
      self._places,
      self._dims,
      self._actions,
      np.array([*numbers, discount]),
      probability,
      self._terminate,
    )
    return self._store.unpack(out.view(np.uint8)).frames, steps

  def _byte(self, column: np.ndarray) -> int:
    """Returns where in a row a view of the store begins."""
    return column.ctypes.data - self._words.ctypes.data


def find(
  store: store_lib.Store, hindsight: hindsight_lib.Hindsight
) -> Kernel | None:
  """Returns a kernel if Numba is there and it covers these settings."""
  layout, reward = hindsight.layout, hindsight.reward
  if (
    type(hindsight.strategy) not in _FUTURE
    or getattr(hindsight.strategy, 'gamma', None)
    or type(reward) is not rewards.SparseReward
    or type(layout) not in (layouts.ConcatLayout, layouts.DictLayout)
    or not isinstance(getattr(layout, 'desired_key', ''), str)
    or hindsight.only_failed
    or hindsight.skip_trivial
    or hindsight.keep_other_rewards
    or hindsight.unsafe_key is not None
  ):
    return None
  frames = store.columns.frames
  goals = (
    layout.achieved(frames.observation),
    layout.desired(frames.observation),
  )
  floats = (frames.reward, frames.discount)
  actions = nest.flatten((frames.action, frames.policy_info))
  if (
    any(column.dtype.hasobject for column in nest.flatten(frames))
    or any(column.dtype != np.float32 for column in floats)
    or frames.step_type.dtype != np.int32
    or frames.next_step_type.dtype != np.int32
    or any(column.itemsize % 4 for column in actions)
    or goals[0].dtype != goals[1].dtype
    or not all(goal[0, ...].flags.c_contiguous for goal in goals)
  ):
    return None
  dims = []
  if goals[0].dtype == np.float32 and goals[0].ndim == 2:
    dims = rewards.columns_of(reward.dims, goals[0].shape)
  elif goals[0].dtype != np.uint8 or reward.dims is not None:
    return None
  if len(dims) > rewards.SUMMED_IN_ORDER or not optional.kernels():
    return None
  return Kernel(store, hindsight, reward, dims)
