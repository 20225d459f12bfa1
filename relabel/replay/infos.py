"""Reads the infos of the latest step from the environment under a driver."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.episodes.frames import LAST, Frames


class Reader:
  """Gives the named infos of each row, for the frame just made.

  Args:
    env: The driver's environment: Python or TensorFlow, single or a batch.
    names: Keys of its info.
  """

  def __init__(self, env: Any, names: tuple[str, ...]) -> None:
    if not names or not hasattr(env, 'current_time_step'):
      raise errors.InputError(
        "To store infos under a driver, pass both the driver's environment "
        "and their names: env=env, infos=['effort']."
      )
    self._env = getattr(env, 'pyenv', env)
    self._names = names
    members = self._env.envs if self._env.batched else [self._env]
    self._readers = list(map(_reader, members))
    self._blank: dict[str, np.ndarray] = {}

  def __call__(self, frame: Frames) -> dict[str, np.ndarray] | None:
    """Returns arrays with the frame's outer shape; None before any step."""
    try:
      now = np.ravel(self._env.current_time_step().step_type)
    except ValueError:  # It was never reset.
      now = np.zeros(0)
    if not np.array_equal(now, np.ravel(frame.next_step_type)):
      raise errors.InputError(
        'env has not just made this frame, so its infos belong to another '
        'step. Pass the environment that the driver runs.'
      )
    # After a boundary frame the info is that of a reset.
    rows = [
      None if kind == LAST else self._pick(read())
      for kind, read in zip(
        np.ravel(frame.step_type), self._readers, strict=True
      )
    ]
    if not self._blank:
      found = next(filter(None, rows), None)
      if found is None:
        return None
      self._blank = {name: np.zeros_like(x) for name, x in found.items()}
    outer = np.shape(frame.step_type)
    return {
      name: _stack(
        name, [(row or self._blank)[name] for row in rows], blank
      ).reshape(outer + blank.shape)
      for name, blank in self._blank.items()
    }

  def _pick(self, info: Any) -> dict[str, np.ndarray]:
    info = info if isinstance(info, Mapping) else {}
    result = {}
    for name in self._names:
      if name not in info:
        raise errors.InputError(
          f"This step's info has no {name!r}, only {list(info)}. Name infos "
          'that every step returns, or add a wrapper that fills in a default.'
        )
      value = info[name]  # A 0 may well be followed by a 0.5.
      result[name] = np.array(value)
      if result[name].dtype.kind in 'iu' and not result[name].ndim:
        result[name] = result[name].astype(float)
      if result[name].dtype.kind not in 'biuf':
        raise errors.InputError(
          f'The info {name!r} is {value!r:.80}. Name numbers or arrays of them.'
        )
    return result


def _stack(name: str, rows: list[np.ndarray], first: np.ndarray) -> np.ndarray:
  """Joins the rows of an info, in the type of its first value."""
  for row in rows:
    if row.shape != first.shape or (
      first.dtype.kind != 'f' and (row.astype(first.dtype) != row).any()
    ):
      raise errors.InputError(
        f'The info {name!r} began as {first.dtype}{list(first.shape)}, but is '
        f'now {row}. Return floats of one shape at every step.'
      )
  return np.array(rows, first.dtype)


def _reader(env: Any) -> Callable[[], Any]:
  """Returns a function for one environment's whole info."""
  if hasattr(type(env), 'call'):  # In another process, which an error kills.
    has_info = 'info' in env.call('__dir__')()
    return (lambda: env.info) if has_info else lambda: env.call('get_info')()
  return lambda: env.info if hasattr(env, 'info') else env.get_info()
