"""Small goal-conditioned tasks, as TF-Agents environments. Loads TensorFlow."""

from relabel.envs.tabletop import Tabletop, TabletopDemonstrator

__all__ = ['Tabletop', 'TabletopDemonstrator']
