"""What an observer and a buffer share: taking frames from a driver."""

import abc
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.replay import collector as collector_lib
from relabel.replay import tf_data
from relabel.sampling import unwritten


class Adder(tf.train.experimental.PythonState):
  """Takes frames, eagerly or in a graph, and stores the episodes that end."""

  def __init__(self, collector: collector_lib.Collector) -> None:
    self._collector = collector
    self._lock = threading.RLock()
    self._unwritten = unwritten.Unwritten()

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
    return self._unwritten.take()

  @abc.abstractmethod
  def _take(self, episodes: Episodes, in_graph: bool) -> None:
    """Stores episodes that no one else holds. The lock is held."""

  def _ready(self) -> bool:
    """Says whether `_take` has left something for a graph's ops to write."""
    return False

  def _write_op(self, ready: Any, trajectory: Any) -> None:
    """Adds the ops that do that writing, if the tensor `ready` is true."""

  def _observe_op(self, trajectory: Any) -> None:
    """Adds the ops that take a frame; for most frames, a quick callback."""
    trajectory = tf.nest.map_structure(tf.convert_to_tensor, trajectory)
    leaves = tf.nest.flatten(trajectory)
    # The callbacks must not hold on to the tensors of the graph.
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

    def observe_if_quick(*arrays: np.ndarray) -> np.bool_:
      if not self._lock.acquire(blocking=False):
        return np.False_
      try:
        if self._ready() or not self._collector.ends_nothing(arrays[0]):
          return np.False_
        observe(*arrays)
        return np.True_
      finally:
        self._lock.release()

    # If it were inlined, each step would pay for skipping every op in it.
    @tf.function(autograph=False, experimental_attributes={'_noinline': True})
    def in_full() -> Any:
      self._write_op(self._callback(observe, leaves, [tf.bool])[0], trajectory)
      return tf.constant(True)

    (done,) = tf_data.quick_callback(observe_if_quick, leaves, [tf.bool])
    done.set_shape([])
    tf.cond(done, lambda: tf.constant(True), in_full)

  def _callback(
    self, fn: Callable[..., Any], inputs: list[Any], dtypes: list[Any]
  ) -> list[Any]:
    def locked(*arrays: np.ndarray) -> Any:
      with self._lock:
        return fn(*arrays)

    return tf_data.callback(locked, inputs, dtypes)
