"""The Gymnasium wrappers that `recording.wrap` returns."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.online import recording_finals
from relabel.online.recording_history import History, as_array

_MODES = ('NextStep', 'SameStep', 'Disabled')
_NOT_RESET = (
  'The recorder has not seen how the episodes began. Call reset() on the '
  'environment that record returned, with no reset_mask, before anything else.'
)


def _no_info(name: str, info: Mapping[str, Any]) -> errors.InputError:
  return errors.InputError(
    f"This step's info has no {name!r} for an environment (the keys are "
    f'{list(info)}). Name infos that every step returns, or add a wrapper that '
    'fills in a default.'
  )


class RecordSteps(gymnasium.Wrapper[Any, Any, Any, Any]):
  """Records a single environment. `recording.wrap` explains the arguments."""

  def __init__(
    self,
    env: Any,
    add: Callable[[Episodes], Any],
    infos: tuple[str, ...],
    max_episode_steps: int | None,
  ) -> None:
    super().__init__(env)
    self._history = History(
      env.observation_space, env.action_space, (), add, max_episode_steps
    )
    self._names = infos
    self._was_reset = False
    self._follows = False  # Whether the next step goes on from the history.
    self._ended = False
    # Gymnasium's `Autoreset` shows whether its next step will be a reset.
    self._resetters = []
    while env is not None:
      if isinstance(vars(env).get('autoreset'), bool | np.bool_):
        self._resetters.append(env)
      env = vars(env).get('env')

  @property
  def spec(self) -> Any:  # type: ignore[override]
    """The inner spec, from which `gymnasium.make` can still make a copy."""
    return self.env.spec

  def reset(self, *, seed: Any = None, options: Any = None) -> Any:
    history = self._history
    self._follows = self._ended = False
    history.end(history.rows)
    try:
      result = self.env.reset(seed=seed, options=options)
      history.observation.put(history.now, result[0])
      self._was_reset = self._follows = True
    finally:
      history.deliver()
    return result

  def step(self, action: Any) -> Any:
    history = self._history
    if not self._follows or (self._resetters and self._will_reset()):
      return self._step_unrecorded(action)
    now = history.now
    history.action.put(now, action)  # The environment may clip it in place.
    self._follows = False  # It stays so if the step raises.
    result = self.env.step(action)
    observation, reward, terminated, truncated, info = result
    history.observation.put(now + 1, observation)
    if isinstance(reward, float | np.floating | int):
      history.reward.columns[0][now, 0] = reward
    else:
      history.reward.put(now, reward)
    for name in self._names:
      if name not in info:
        raise _no_info(name, info)
      history.put_info(name, slice(None), as_array(info[name])[None])
    history.now = now + 1
    if terminated or truncated:
      self._ended = True
      history.end(history.rows, np.array([bool(terminated)]))
    else:
      self._follows = True
    if history.now >= history.due:
      history.tidy()
    if history.ended:
      history.deliver()
    return result

  def close(self) -> None:
    """Stores the open episode as a truncation, and closes the environment."""
    try:
      self._history.end(self._history.rows)
      self._history.deliver()
    finally:
      self.env.close()

  def _will_reset(self) -> bool:
    return any(wrapper.autoreset for wrapper in self._resetters)

  def _step_unrecorded(self, action: Any) -> Any:
    """Takes a step that is no known move, and starts an episode after it."""
    if not self._was_reset:
      raise errors.InputError(_NOT_RESET)
    if self._ended and not self._will_reset():
      errors.warn(
        'step() was called after the episode had ended, and that step is not '
        'stored. Call reset() when an episode is terminated or truncated.'
      )
    history = self._history
    self._follows = False
    history.end(history.rows)
    result = self.env.step(action)
    history.observation.put(history.now, result[0])
    self._ended = bool(result[2] or result[3])
    self._follows = not self._ended
    history.deliver()
    return result


def _autoreset_mode(env: Any) -> str:
  # Gymnasium writes the mode into metadata that all environments of one class
  # share, so the last one made overwrites it. The attribute is each one's own.
  mode = getattr(env.unwrapped, 'autoreset_mode', None)
  mode = mode or env.metadata.get('autoreset_mode')
  if mode is None and not hasattr(gymnasium.vector, 'AutoresetMode'):
    return 'NextStep'  # Gymnasium 1.0 has no other mode.
  name = getattr(mode, 'value', mode)
  if name not in _MODES:
    raise errors.InputError(
      f"The vector environment's autoreset mode is {mode!r}, so its resets "
      "can't be told from its moves. Set env.metadata['autoreset_mode'] to "
      'the gymnasium.vector.AutoresetMode that it follows.'
    )
  return str(name)


def _by_key(infos: list[Mapping[str, Any]]) -> dict[str, Any]:
  """Undoes Gymnasium's `DictInfoToList`."""
  result: dict[str, Any] = {}
  for key in {key for info in infos for key in info}:
    result[key] = np.empty(len(infos), object)
    for row, info in enumerate(infos):
      result[key][row] = info.get(key)
    result[f'_{key}'] = np.array([key in info for info in infos])
  if 'final_info' in result:
    result['final_info'] = _by_key([x or {} for x in result['final_info']])
  return result


class RecordVectorSteps(gymnasium.vector.VectorWrapper):
  """Records a vector environment. `recording.wrap` explains the arguments."""

  def __init__(
    self,
    env: Any,
    add: Callable[[Episodes], Any],
    infos: tuple[str, ...],
    max_episode_steps: int | None,
  ) -> None:
    super().__init__(env)
    self._history = History(
      env.single_observation_space,
      env.single_action_space,
      (env.num_envs,),
      add,
      max_episode_steps,
    )
    self._names = infos
    mode = _autoreset_mode(env)
    self._finals = None
    if mode == 'SameStep':
      self._finals = recording_finals.Finals(env, self._history)
    # Without shared memory, an asynchronous environment still makes the
    # automatic reset that was due when it was reset by hand.
    self._resets_twice = mode == 'NextStep' and not getattr(
      env.unwrapped, 'shared_memory', True
    )
    self._idle = np.zeros(env.num_envs, bool)  # Their next step is no move.
    self._was_reset = False
    self._interrupted = False  # Whether a call raised, and may have moved.

  def reset(self, *, seed: Any = None, options: Any = None) -> Any:
    history = self._history
    mask = (options or {}).get('reset_mask')  # The environment removes it.
    if mask is not None and not self._was_reset and not np.all(mask):
      raise errors.InputError(_NOT_RESET)
    self._begin()
    result = self.env.reset(seed=seed, options=options)
    rows = history.rows if mask is None else history.rows[as_array(mask) != 0]
    history.end(rows)
    # The other rows keep their frames, whatever a wrapper returns for them now.
    history.observation.put(history.now + 1, result[0])
    for column in history.observation.columns:
      column[history.now, rows] = column[history.now + 1, rows]
    if not self._resets_twice:
      self._idle[rows] = False
    self._was_reset, self._interrupted = True, False
    history.deliver()
    return result

  def step(self, actions: Any) -> Any:
    if not self._was_reset:
      raise errors.InputError(_NOT_RESET)
    history = self._history
    history.action.put(history.now, actions)  # The step may clip them in place.
    self._begin()
    result = self.env.step(actions)
    observation, reward, terminated, truncated, info = result
    history.observation.put(history.now + 1, observation)
    history.reward.put(history.now, reward)
    terminated = as_array(terminated).astype(bool, copy=False)
    done = np.logical_or(terminated, as_array(truncated))
    (rows,) = done.nonzero()
    idle, finals = self._idle, self._finals
    if isinstance(info, list) and (finals or self._names):
      info = _by_key(info)
    final = finals.read(rows, info) if finals else []
    if self._names and finals:
      self._put_infos(info, ~(idle | done))
      self._put_infos(info.get('final_info', {}), done & ~idle)
    elif self._names:
      self._put_infos(info, ~idle)
    history.now += 1
    history.starts[idle] = history.now
    self._idle = np.zeros(len(done), bool) if finals else done
    if len(rows) and finals:
      finals.end(rows, terminated[rows], final)
    elif len(rows):
      history.end(rows, terminated[rows])
    self._interrupted = False
    if history.now >= history.due:
      history.tidy()
    history.deliver()
    return result

  def close(self, **kwargs: Any) -> None:
    """Stores the open episodes as truncations, and closes the environment."""
    try:
      self._history.end(self._history.rows)
      self._history.deliver()
    finally:
      self.env.close(**kwargs)

  def _begin(self) -> None:
    """Ends all episodes if the last call raised, and marks this one begun."""
    if self._interrupted:
      self._history.end(self._history.rows)
      self._history.tidy()
      self._idle[:] = True
    self._interrupted = True

  def _put_infos(self, info: Mapping[str, Any], moved: np.ndarray) -> None:
    (rows,) = moved.nonzero()
    for name in self._names if len(rows) else ():
      present = info.get(f'_{name}', moved)
      if name not in info or not as_array(present)[rows].all():
        raise _no_info(name, info)
      self._history.put_info(name, rows, as_array(info[name])[rows])
