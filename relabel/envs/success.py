"""How an environment reports a success, and the metric that reads it."""

from typing import Any

import numpy as np
from tf_agents.metrics import py_metrics

from relabel.episodes import errors
from relabel.episodes.frames import LAST


def info(reached: Any) -> dict[str, np.float32]:
  """Returns what `get_info` gives: `is_success` is 1, 0, or NaN for None.

  The structure is the same at every step, so that batches can stack it.
  """
  return {'is_success': np.float32(np.nan if reached is None else reached)}


def read(env: Any, rows: Any = slice(None)) -> np.ndarray:
  """Returns 1 or 0 for the latest step of those rows of an environment."""
  try:
    values = _flags(env)[rows]
  except (NotImplementedError, KeyError, TypeError):
    values = np.array([np.nan])
  if np.isnan(values).any():
    raise errors.InputError(
      "The environment doesn't report success. Put `is_success` or `success` "
      "into the info of an episode's last step."
    )
  return values


def _flags(env: Any) -> np.ndarray:
  try:
    return np.atleast_1d(env.get_info()['is_success'])
  except NotImplementedError:
    # A ParallelPyEnvironment has no get_info, but its workers take calls.
    workers = getattr(env, 'envs', ())
    if not workers or not hasattr(type(workers[0]), 'wait_start'):
      raise
  promises = [worker.call('get_info') for worker in workers]
  # All answers are taken first, or one would be left in a worker's pipe.
  infos = [promise() for promise in promises]
  return np.array([each['is_success'] for each in infos])


class SuccessRate(py_metrics.StreamingMetric):
  """The share of recent episodes whose last step was a success.

  Give it to a `PyDriver` or a `train.Actor` as an observer.

  Args:
    env: The environment that is being driven: one of `relabel.envs`, or a
      `BatchedPyEnvironment` or `ParallelPyEnvironment` of them.
    buffer_size: How many episodes count.
    name: The metric's name in summaries.
  """

  def __init__(
    self, env: Any, buffer_size: int = 100, name: str = 'SuccessRate'
  ) -> None:
    errors.instance('env', env, 'get_info')
    self._env = env
    super().__init__(name, errors.whole_number('buffer_size', buffer_size))

  def _reset(self, batch_size: int) -> None:
    """Nothing is kept between the steps of an episode."""

  def _batched_call(self, trajectory: Any) -> None:
    ended = np.asarray(trajectory.next_step_type) == LAST
    if ended.any():
      self.add_to_buffer(read(self._env, ended))
