"""Reads final observations from vector environments that reset in one step."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from relabel.episodes import errors, nest
from relabel.online import recording_history


class _Tap(gymnasium.vector.VectorWrapper):
  """Remembers what an environment returned, before any wrapper changes it."""

  observation: list[np.ndarray]
  finals: dict[int, tuple[Any, Any]]  # For a row: the object, and a copy of it.

  def step(self, actions: Any) -> Any:
    result = self.env.step(actions)
    self.observation = [x.copy() for x in _leaves(result[0])]
    finals = result[4].get('final_obs', ())
    # One row shows what the wrappers do.
    row = next((i for i, x in enumerate(finals) if x is not None), None)
    self.finals = {}
    if row is not None:
      self.finals[row] = (finals[row], copy.deepcopy(finals[row]))
    return result


def _leaves(value: Any) -> list[np.ndarray]:
  return [recording_history.as_array(leaf) for leaf in nest.flatten(value)]


def _same(raw: list[np.ndarray], seen: list[np.ndarray]) -> bool:
  return len(raw) == len(seen) and all(
    a.astype(b.dtype, copy=False).tobytes() == b.tobytes()
    for a, b in zip(raw, seen, strict=True)
  )


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
  return np.any(a != b, axis=tuple(range(1, a.ndim)))


class Finals:
  """Ends episodes with `info['final_obs']`, after checking that it is sound.

  Args:
    env: The vector environment. If it has wrappers, one more is put beneath
      them, which changes nothing and shows what they do to observations.
    history: Holds the environment's open episodes.
  """

  def __init__(self, env: Any, history: recording_history.History) -> None:
    self._history = history
    self._tap: _Tap | None = None
    self._changed = False  # Whether a wrapper has changed an observation.
    # The leaves that a reset may overwrite, for all that has been seen so far.
    self._doubted = list(range(len(history.observation.columns)))
    if env is not env.unwrapped:
      while env.env is not env.unwrapped:
        env = env.env
      if not isinstance(env, _Tap):
        env.env = _Tap(env.env)
        env = env.env
      self._tap = env

  def read(self, rows: np.ndarray, info: Mapping[str, Any]) -> list[np.ndarray]:
    """Returns the final observations of `rows`. Call it at every step."""
    history, tap = self._history, self._tap
    if tap and not self._changed:
      seen = [x[history.now + 1] for x in history.observation.columns]
      self._changed = not _same(tap.observation, seen)
    if not len(rows):
      return []
    finals = info.get('final_obs')
    if finals is None or any(finals[row] is None for row in rows.tolist()):
      raise errors.InputError(
        'The environment resets in the step that ends an episode, but its '
        "info has no 'final_obs'. Return the last observation there, or use "
        "autoreset_mode='NextStep'."
      )
    for row, (raw, before) in tap.finals.items() if tap else ():
      untouched = finals[row] is raw and _same(_leaves(before), _leaves(raw))
      if self._changed and untouched:
        raise errors.InputError(
          "A vector wrapper changes observations but not info['final_obs'], "
          'so the last frame of each episode would be wrong. Wrap each '
          "sub-environment instead, or use autoreset_mode='NextStep'."
        )
    return history.observation.stack([finals[row] for row in rows.tolist()])

  def end(
    self, rows: np.ndarray, terminated: np.ndarray, final: list[np.ndarray]
  ) -> None:
    """Ends the rows' episodes, without a last step that may be a reset.

    Gymnasium resets a sub-environment before it copies the final observation,
    so one that reuses its arrays reports the reset's values as final. A leaf is
    cleared of that doubt the first time that the two differ.
    """
    history = self._history
    lost = np.zeros(len(rows), bool)
    for i in self._doubted.copy():
      column = history.observation.columns[i]
      before, after = column[history.now - 1 : history.now + 1].take(rows, 1)
      if final[i].tobytes() != after.tobytes():
        self._doubted.remove(i)
      elif final[i].tobytes() != before.tobytes():
        lost |= _differ(final[i], before)
    if True not in lost.tolist():
      history.end(rows, terminated, final)
      return
    history.end(rows[lost], back=1)
    history.end(rows[~lost], terminated[~lost], [x[~lost] for x in final])
    errors.warn(
      "The last step of an episode was not stored: info['final_obs'] holds the "
      'values of the reset that followed, as it does when a sub-environment '
      'reuses its arrays. Return new arrays from reset, or use '
      "autoreset_mode='NextStep'."
    )
