"""Keeps the episodes that were refused and that no one else holds."""

import collections
from collections.abc import Callable
from typing import Any

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.sampling import forks
from relabel.transforms import audit

# Beyond either of these, the oldest of the episodes set aside are dropped.
_MAX_EPISODES = 1000
_MAX_BYTES = 256 << 20


class Unwritten:
  """The newest episodes that could not be stored.

  Attributes:
    episodes: One `Episodes` for each, oldest first.
    refused_batch: Whether the audit has refused several episodes at once.
  """

  def __init__(self) -> None:
    self.episodes: collections.deque[Episodes] = collections.deque()
    self.refused_batch = False
    self._bytes = 0
    self._lock = forks.lock()

  def store(self, add: Callable[[Episodes], Any], episodes: Episodes) -> None:
    """Adds all but the episodes that fail; then raises the first one's error.

    If the audit refuses them, none is added. Its finding is about the settings,
    which are just as wrong for an episode that doesn't show the fault.

    Args:
      add: Stores all that it is given, or raises and stores none.
      episodes: Those that fail are set aside.
    """
    if len(episodes) != 1:
      try:
        add(episodes)
        return
      except Exception as error:  # Any other error will come again, below.
        if isinstance(error, audit.Refusal):
          self.refused_batch = True
          self.set_aside(episodes)
          raise
    parts = [episodes] if len(episodes) == 1 else list(episodes)
    failure = None
    for one in parts:
      if one is parts[0]:
        one.fragments = episodes.fragments
      try:
        add(one)
      except Exception as error:
        failure = failure or error
        self.set_aside(one)
    if failure:
      raise failure

  def set_aside(self, episodes: Episodes) -> None:
    with self._lock:
      kept = self.episodes
      for i in range(len(episodes)):
        one = episodes[[i]]  # A copy: a view would keep the others alive.
        one.fragments.update(() if i else episodes.fragments)
        kept.append(one)
        self._bytes += _bytes(one)
      while len(kept) > _MAX_EPISODES or (
        len(kept) > 1 and self._bytes > _MAX_BYTES
      ):
        self._bytes -= _bytes(kept.popleft())
        errors.warn(
          'Too many failed episodes are set aside, so the oldest are dropped. '
          'To keep them all, call take_unwritten() after each error.'
        )

  def take(self) -> list[Episodes]:
    """Removes and returns the episodes."""
    with self._lock:
      taken = list(self.episodes)
      self.episodes, self._bytes = collections.deque(), 0
    return taken


def _bytes(episodes: Episodes) -> int:
  return episodes.num_frames * episodes_lib.frame_bytes(episodes)
