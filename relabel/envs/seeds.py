"""The random numbers of a task."""

import numpy as np

from relabel.episodes import errors


def check(seed: int | None) -> int | None:
  return None if seed is None else errors.whole_number('seed', seed, 0)


def generator(seed: int | None) -> np.random.Generator:
  return np.random.default_rng(check(seed))
