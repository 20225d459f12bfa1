"""Goal-conditioned tasks for TF-Agents, and their inputs. Loads TensorFlow."""

from relabel.envs.bit_flipping import BitFlipping
from relabel.envs.goal_inputs import GoalInputs
from relabel.envs.gymnasium_env import GymnasiumEnv
from relabel.envs.homing import Homing, HomingDemonstrator
from relabel.envs.payload import Payload
from relabel.envs.success import SuccessRate
from relabel.envs.tabletop import Tabletop, TabletopDemonstrator

__all__ = [
  'BitFlipping',
  'GoalInputs',
  'GymnasiumEnv',
  'Homing',
  'HomingDemonstrator',
  'Payload',
  'SuccessRate',
  'Tabletop',
  'TabletopDemonstrator',
]
