"""Patterns of paths, and the order of what they match."""

import collections
import glob
import os
import re
from collections.abc import Collection
from typing import Any

from relabel.episodes import errors


def pattern(path: str) -> str:
  """Escapes the folders that exist as they are spelled, as in `run[1]/*`."""
  folder = os.path.dirname(path)
  while folder != os.path.dirname(folder) and not os.path.isdir(folder):
    folder = os.path.dirname(folder)
  return glob.escape(folder) + path[len(folder) :]


def lies_in(path: str, other: str) -> bool:
  """Says whether `path` is `other`, or lies under it."""
  path, other = (os.path.join(os.path.realpath(p), '') for p in (path, other))
  return path.startswith(other)


def in_order(matches: Collection[str]) -> list[str]:
  """Sorts what a glob matched, and warns if numbered shards are missing."""
  sets = collections.Counter(
    (match[1], int(match[2]), match[3])
    for path in matches
    if (match := re.fullmatch(r'(.*)-\d{5,}-of-(\d{5,})(.*)', path))
  )
  for (stem, total, _), count in sets.items():
    if count < total:
      errors.warn(
        f'Only {count} of the {total} shards of {stem} are read. If you meant '
        'all, check the pattern, and that none is missing.'
      )
  return sorted(matches, key=natural)


def natural(path: str) -> tuple[list[Any], str]:
  parts = re.split(r'(\d+)', path)
  return [int(p) if i % 2 else p for i, p in enumerate(parts)], path
