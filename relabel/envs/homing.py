"""A task for imitation: steer a puck to a spot, seen by one of two cameras."""

import math
from typing import Any, NamedTuple

import numpy as np
from tf_agents.environments import py_environment
from tf_agents.policies import py_policy
from tf_agents.specs import array_spec
from tf_agents.trajectories import policy_step, time_step

from relabel.envs import seeds, success
from relabel.episodes import errors

__all__ = ['Homing', 'HomingDemonstrator']

_HOME = np.array([0.4, 0.3])
# The puck is at home within this distance, and starts at least `_AWAY` off.
_TOLERANCE = 0.2
_AWAY = 0.6
# [9, 2], what each action adds to the position: -0.2, 0 or 0.2 along each axis.
_MOVES = 0.2 * (np.stack(np.divmod(np.arange(9), 3), axis=-1) - 1)
_PIXELS = 16
# Half the width of the picture, and the radii of the discs in it.
_VIEW = 1.4
_HOME_RADIUS, _PUCK_RADIUS = 0.3, 0.22

_OBSERVATION_SPEC = array_spec.BoundedArraySpec(
  (2,), np.float32, -1, 1, 'observation'
)
_ACTION_SPEC = array_spec.BoundedArraySpec((), np.int64, 0, 8, 'action')


class _Camera(NamedTuple):
  """A viewpoint, in degrees, and the RGB colours that it sees."""

  turn: float
  tilt: float
  table: tuple[int, int, int]
  home: tuple[int, int, int]
  puck: tuple[int, int, int]


_CAMERAS = {
  'expert': _Camera(0, 0, (30, 40, 80), (40, 150, 60), (250, 220, 70)),
  'novice': _Camera(30, 30, (80, 45, 35), (50, 120, 160), (240, 170, 220)),
}


class Homing(py_environment.PyEnvironment):
  """A puck is steered to its home at (0.4, 0.3), on a table from -1 to 1.

  An observation is the puck's position, float32 [2]. An action is a whole
  number a from 0 to 8, which moves the puck by 0.2 (a // 3 - 1, a % 3 - 1).
  A step that ends within 0.2 of home has reward 1, and any other 0. Only the
  time limit ends an episode, as a truncation.
  """

  def __init__(
    self,
    *,
    domain: str = 'novice',
    max_steps: int = 16,
    seed: int | None = None,
  ) -> None:
    """Makes the task.

    Args:
      domain: Whose camera `render` uses. That of 'expert' looks straight down.
        That of 'novice' is turned and tilted by 30 degrees, and sees table,
        home and puck in other colours.
      max_steps: The time limit.
      seed: Fixes where the puck starts in each episode.
    """
    super().__init__(handle_auto_reset=True)
    if domain not in _CAMERAS:
      raise errors.InputError(
        f"domain must be 'expert' or 'novice'; got {domain!r}."
      )
    self._camera = _CAMERAS[domain]
    self._points = _points_seen(self._camera)
    self._table = _paint(
      np.array(self._camera.table, float),
      self._points - _HOME,
      _HOME_RADIUS,
      self._camera.home,
    )
    self._max_steps = errors.whole_number('max_steps', max_steps)
    self._random = seeds.generator(seed)
    self._puck = np.zeros(2, np.float32)
    self._steps = 0

  def observation_spec(self) -> array_spec.BoundedArraySpec:
    return _OBSERVATION_SPEC

  def action_spec(self) -> array_spec.BoundedArraySpec:
    return _ACTION_SPEC

  def get_info(self) -> dict[str, np.float32]:
    return success.info(self._at_home())

  def render(self, mode: str = 'rgb_array') -> np.ndarray:
    """Returns the camera's picture of the present state, uint8 [16, 16, 3]."""
    if mode != 'rgb_array':
      raise errors.InputError(f"mode must be 'rgb_array'; got {mode!r}.")
    offsets = self._points - self._puck
    picture = _paint(self._table, offsets, _PUCK_RADIUS, self._camera.puck)
    return picture.round().astype(np.uint8)

  def _reset(self) -> time_step.TimeStep:
    while True:
      self._puck = self._random.uniform(-1, 1, 2).astype(np.float32)
      if math.dist(self._puck, _HOME) >= _AWAY:
        break
    self._steps = 0
    return time_step.restart(self._puck.copy())

  def _step(self, action: Any) -> time_step.TimeStep:
    move = np.asarray(action)
    if move.shape or move.dtype.kind not in 'iu' or not 0 <= move <= 8:
      raise errors.InputError(
        f'An action must be a whole number from 0 to 8; got {action!r}.'
      )
    self._puck = (self._puck + _MOVES[move]).clip(-1, 1).astype(np.float32)
    self._steps += 1
    last = self._steps == self._max_steps
    make = time_step.truncation if last else time_step.transition
    return make(self._puck.copy(), reward=float(self._at_home()))

  def _at_home(self) -> bool:
    return math.dist(self._puck, _HOME) <= _TOLERANCE


class HomingDemonstrator(py_policy.PyPolicy):
  """A scripted policy for `Homing`: takes the move that ends nearest home."""

  def __init__(self, *, noise: float = 0.0, seed: int | None = None) -> None:
    """Makes the policy. It takes observations with or without a batch axis.

    Args:
      noise: The probability of a uniformly random action instead.
      seed: Fixes the noise.
    """
    super().__init__(time_step.time_step_spec(_OBSERVATION_SPEC), _ACTION_SPEC)
    self._noise = errors.number('noise', noise, 0, 1)
    self._random = seeds.generator(seed)

  def _action(
    self, time_step: Any, policy_state: Any, seed: Any = None
  ) -> policy_step.PolicyStep:
    gaps = time_step.observation[..., None, :] + _MOVES - _HOME
    best = np.square(gaps).sum(axis=-1).argmin(axis=-1)
    slips = self._random.random(best.shape) < self._noise
    other = self._random.integers(len(_MOVES), size=best.shape)
    return policy_step.PolicyStep(np.where(slips, other, best), policy_state)


def _points_seen(camera: _Camera) -> np.ndarray:
  """Returns the point of the table under each pixel, [16, 16, 2]."""
  axis = ((np.arange(_PIXELS) + 0.5) * 2 / _PIXELS - 1) * _VIEW
  x, y = np.meshgrid(axis, -axis / math.cos(math.radians(camera.tilt)))
  points = (x + 1j * y) * np.exp(1j * math.radians(camera.turn))
  return np.stack([points.real, points.imag], axis=-1)


def _paint(
  picture: np.ndarray,
  offsets: np.ndarray,
  radius: float,
  colour: tuple[int, int, int],
) -> np.ndarray:
  """Adds a disc with a soft edge, given each pixel's offset from its centre."""
  inside = radius - np.linalg.norm(offsets, axis=-1, keepdims=True)
  cover = (0.5 + inside * _PIXELS / (2 * _VIEW)).clip(0, 1)
  return picture + cover * (np.array(colour) - picture)
