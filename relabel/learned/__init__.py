"""Rewards that are learned from examples. Loads TensorFlow."""

from relabel.learned.classifier import GoalClassifier
from relabel.learned.imitation import Discriminator
from relabel.learned.imitation_loop import Round, collect, imitate
from relabel.learned.imitation_third_person import ThirdPersonDiscriminator
from relabel.learned.models import load

__all__ = [
  'Discriminator',
  'GoalClassifier',
  'Round',
  'ThirdPersonDiscriminator',
  'collect',
  'imitate',
  'load',
]
