"""What an observer and a buffer share: taking frames from a driver."""

import abc
import collections
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.replay import collector as collector_lib
from relabel.replay import tf_data
from relabel.transforms import audit

# Beyond either of these, the oldest of the episodes set aside are dropped.
_MAX_UNWRITTEN = 1000
_MAX_UNWRITTEN_BYTES = 256 << 20


class Adder(tf.train.experimental.PythonState):
  """Takes frames, eagerly or in a graph, and stores the episodes that end."""

  def __init__(self, collector: collector_lib.Collector) -> None:
    self._collector = collector
    self._lock = threading.RLock()
    self._unwritten: collections.deque[Episodes] = collections.deque()
    self._unwritten_bytes = 0
    self._refused_batch = False  # Whether the audit has refused one.

  def __call__(self, trajectory: Any) -> tuple[()]:
    """Takes one frame of each environment."""
    try:
      if not hasattr(trajectory, 'next_step_type'):
        frames_lib.as_frames(trajectory)  # Says what is wrong with it.
      if not tf.executing_eagerly():
        self._observe_op(trajectory)
        return ()
      with self._lock:
        ended = self._collector.observe(trajectory)
        if ended is not None:
          self._take(ended, in_graph=False)
      return ()
    except (KeyboardInterrupt, SystemExit):
      self._collector.interrupted = True
      raise

  def take_unwritten(self) -> list[Episodes]:
    """Removes and returns the episodes on which a transform or check failed.

    Each raised its error once. Only the newest 1,000, or 256 MiB, are kept.
    """
    with self._lock:
      unwritten = list(self._unwritten)
      self._unwritten, self._unwritten_bytes = collections.deque(), 0
    return unwritten

  @abc.abstractmethod
  def _take(self, episodes: Episodes, in_graph: bool) -> None:
    """Stores episodes that no one else holds. The lock is held."""

  def _store(self, add: Callable[[Episodes], Any], episodes: Episodes) -> None:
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
          self._refused_batch = True
          self._set_aside(episodes)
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
        self._set_aside(one)
    if failure:
      raise failure

  def _set_aside(self, episodes: Episodes) -> None:
    with self._lock:
      kept = self._unwritten
      for i in range(len(episodes)):
        one = episodes[[i]]  # A copy: a view would keep the others alive.
        one.fragments.update(() if i else episodes.fragments)
        kept.append(one)
        self._unwritten_bytes += _bytes(one)
      while len(kept) > _MAX_UNWRITTEN or (
        len(kept) > 1 and self._unwritten_bytes > _MAX_UNWRITTEN_BYTES
      ):
        self._unwritten_bytes -= _bytes(kept.popleft())
        errors.warn(
          'Too many failed episodes are set aside, so the oldest are dropped. '
          'To keep them all, call take_unwritten() after each error.'
        )

  def _ready(self) -> bool:
    """Says whether `_take` has left something for a graph's ops to write."""
    return False

  def _observe_op(self, trajectory: Any) -> Any:
    """Returns the result of `_ready` after this frame, as a tensor."""
    # The callback must not hold on to the tensors of the graph.
    nests = tf.nest.map_structure(lambda _: 0, trajectory)

    def observe(*arrays: np.ndarray) -> np.bool_:
      try:
        ended = self._collector.observe(nests, list(arrays))
        if ended is not None:
          self._take(ended, in_graph=True)
      except (KeyboardInterrupt, SystemExit):
        self._collector.interrupted = True
        raise
      return np.bool_(self._ready())

    return self._callback(observe, tf.nest.flatten(trajectory), [tf.bool])[0]

  def _callback(
    self, fn: Callable[..., Any], inputs: list[Any], dtypes: list[Any]
  ) -> list[Any]:
    def locked(*arrays: np.ndarray) -> Any:
      with self._lock:
        return fn(*arrays)

    return tf.nest.flatten(tf_data.callback(locked, inputs, dtypes))


def _bytes(episodes: Episodes) -> int:
  return episodes.num_frames * episodes_lib.frame_bytes(episodes)
