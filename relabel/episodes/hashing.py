"""Random numbers that depend on their coordinates alone, not on any order."""

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (
  (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
  (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


def mix(*keys: np.ndarray | int) -> np.ndarray:
  """Hashes integers, which broadcast, to int64 values that are not negative.

  Each key is folded in with the output function of SplitMix64 (Steele et al.
  2014, "Fast splittable pseudorandom number generators").
  """
  state = np.zeros(1, np.uint64)
  for key in keys:
    state = state + (np.array(key, ndmin=1).astype(np.uint64) * _GOLDEN)
    state += _GOLDEN
    for shift, factor in _ROUNDS:
      state ^= state >> shift
      state *= factor
    state ^= state >> np.uint64(31)
  return (state >> np.uint64(1)).view(np.int64)


def uniform(*keys: np.ndarray | int) -> np.ndarray:
  """Returns a float64 in [0, 1) for each combination of the keys."""
  return (mix(*keys) >> 10) * 2.0**-53
