"""Rewards that are learned from examples. Loads TensorFlow."""

from relabel.learned.models import load

__all__ = ['load']
