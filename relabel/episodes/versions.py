"""The check that every stored format of ours makes of its version."""

from typing import Any

import numpy as np

from relabel.episodes import errors


def check(holder: str, version: Any, newest: int) -> None:
  """Refuses a version that `holder`, say 'buffer.json', can't be read in."""
  if isinstance(version, np.ndarray) and version.size == 1:
    version = version.item()
  if isinstance(version, float) and version.is_integer():
    version = int(version)
  if isinstance(version, bool) or not isinstance(version, int) or version < 1:
    raise errors.InputError(
      f'The version in {holder} is {version!r:.40}, not a whole number from 1. '
      'Copy or write it again.'
    )
  if version > newest:
    raise errors.InputError(
      f'A newer relabel wrote it: {holder} has version {version}, and this '
      f'release reads only up to {newest}. Upgrade relabel.'
    )
