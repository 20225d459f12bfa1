"""Hindsight for plain Gymnasium loops, with no TensorFlow."""
