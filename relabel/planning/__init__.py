"""Learned dynamics, planners and imagined episodes. Loads TensorFlow."""

from relabel.planning.dynamics import Dynamics
from relabel.planning.imagination import imagine
from relabel.planning.policies import CrossEntropyMethod, RandomShooting
from relabel.planning.windows import Windows

__all__ = [
  'CrossEntropyMethod',
  'Dynamics',
  'RandomShooting',
  'Windows',
  'imagine',
]
