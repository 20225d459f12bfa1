"""Observers that take the place of `replay_buffer.add_batch` under a driver."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from relabel.episodes import archive, errors
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes
from relabel.goals import goal_functions
from relabel.replay import adder, bulk, collector, own_datasets, specs, tf_data
from relabel.replay import infos as infos_lib
from relabel.sampling import forks
from relabel.transforms import run as run_lib
from relabel.transforms import runner as runner_lib
from relabel.transforms import summary as summary_lib
from relabel.transforms import unsafe

_CHECKPOINT_VERSION = 2


class RelabelObserver(adder.Adder):
  """Collects frames into episodes, transforms them, and writes them in bulk.

  It works under any driver, eager or in a graph, with or without a batch axis.
  An episode is written when its boundary frame arrives.

  If the transform is a `Hindsight`, or a `Chain` with one, the buffer's own
  `as_dataset` and `get_next` stay within episodes from now on. Make the
  observer before the dataset.

  Args:
    replay_buffer: A uniform, episodic or Reverb buffer, or any object with
      `add_batch`. Its rows need not match the number of environments.
    transform: `Hindsight` or any other; None stores episodes as they are.
    seed: Fixes the random draws, both of goals and of the buffer's batches.
    max_episode_steps: Cuts longer episodes into truncated ones of this many
      steps, for tasks that never reset.
    env: The environment that the driver runs, from which to read `infos`.
    infos: The keys of its info that the transform gets, in `extras['infos']`.
  """

  def __init__(
    self,
    replay_buffer: Any,
    transform: run_lib.Transform | None = None,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    env: Any = None,
    infos: Iterable[str] = (),
  ) -> None:
    self._runner = runner_lib.Runner(transform, seed)
    if seed is None:
      forks.after_fork(self._runner, runner_lib.Runner.reseed)
    self._sink = bulk.open_sink(replay_buffer)
    spec = self._sink.spec
    names, stages = goal_functions.info_names(infos), _stages(transform)
    first = stages[0]
    frames = collector.Collector(
      max_episode_steps,
      spec.empty if spec else None,
      infos=infos_lib.Reader(env, names) if names or env is not None else None,
      splitter=first if hasattr(first, 'ends_between') else None,
    )
    super().__init__(frames)
    self._next_id = 0
    self._reported: collections.Counter[str] = collections.Counter()
    if any(hasattr(stage, 'strategy') for stage in stages):
      own_datasets.keep_within_episodes(replay_buffer, seed)

  def add(self, episodes: Episodes | Iterable[Episodes]) -> None:
    """Transforms and writes whole episodes, such as demonstrations."""
    tf_data.require_eager('add')
    with self._lock:
      self._process(map(self._numbered, episodes_lib.chunks_of(episodes)))
      self._sink.write(flush=False)

  def flush(self) -> None:
    """Writes all finished episodes, padding rows. Open episodes stay open.

    Those set aside are tried again. If they still fail, they stay, quietly.
    """
    tf_data.require_eager('flush')
    with self._lock:
      waiting = collections.deque(self.take_unwritten())
      try:
        if (
          self._unwritten.refused_batch and waiting
        ):  # The audit must see them together.
          with contextlib.suppress(errors.InputError):
            waiting = collections.deque([Episodes.concatenate(list(waiting))])
        while waiting:
          with contextlib.suppress(Exception):
            self._unwritten.store(self._queue, waiting.popleft())
      finally:
        for episodes in waiting:
          self._unwritten.set_aside(episodes)
      self._sink.write(flush=True)

  def reset(self, last_step: Any = None) -> None:
    """Ends the open episodes, and writes them.

    Args:
      last_step: The `TimeStep` that the driver returned. Without its
        observation, the last step of each open episode is lost.
    """
    tf_data.require_eager('reset')
    with self._lock:
      if (ended := self._collector.reset(last_step)) is not None:
        self._take(ended, in_graph=False)

  def close(self, last_step: Any = None) -> None:
    """Does `reset` and `flush`, and releases any connection."""
    with self._lock:
      try:
        self.reset(last_step)
      finally:
        self._sink.write(flush=True)
      self.flush()
      self._sink.close()

  def summary(self) -> summary_lib.Summary:
    """Returns the counts of all episodes so far."""
    with self._lock:
      return self._runner.summary()

  def tf_summaries(self, train_step: Any = None) -> None:
    """Writes the counters to the default summary writer, for TensorBoard.

    The shares of success cover the episodes since the last call.

    Args:
      train_step: The step to record them at.
    """
    tf_data.require_eager('tf_summaries')
    with self._lock:
      total, counts = self.summary(), self._runner.successes()
      recent, self._reported = counts - self._reported, counts
    values: dict[str, float] = {
      'episodes': total.episodes_in,
      'copies': total.copies,
    }
    for name, side in (('success_before', 'in'), ('success_after', 'out')):
      if recent[side]:
        values[name] = recent[f'success_{side}'] / recent[side]
    for name, value in values.items():
      tf.summary.scalar(f'Relabel/{name}', value, step=train_step)

  def serialize(self) -> bytes:
    """Returns the state, for `tf.train.Checkpoint`."""
    with self._lock:
      state = {
        'runner': self._runner.snapshot(),
        'next_id': self._next_id,
        'open': self._collector.snapshot(),
        'rows': len(self._sink.queues.sizes),
        'queues': self._sink.queues.waiting(),
        'cursor': self._sink.cursor,
        'unwritten': [
          (e.frames, e.lengths, e.facts, e.extras)
          for e in self._unwritten.episodes
        ],
      }
      return archive.dumps(state, _CHECKPOINT_VERSION)

  def deserialize(self, string_value: bytes) -> None:
    """Restores what `serialize` returned."""
    state = archive.loads(string_value, _CHECKPOINT_VERSION)
    with self._lock:
      self._sink.restore(
        int(state['rows']), state['queues'], int(state['cursor'])
      )
      self._runner.restore(state['runner'])
      self._reported = self._runner.successes()
      self._next_id = int(state['next_id'])
      self._collector.restore(state['open'])
      self.take_unwritten()
      for frames, lengths, facts, *extras in state['unwritten']:
        self._unwritten.set_aside(
          Episodes(frames, lengths, facts=facts, extras=dict(*extras))
        )

  def _ready(self) -> bool:
    return self._sink.ready()

  def _write_op(self, ready: Any, trajectory: Any) -> None:
    sink = self._sink
    if not sink.in_graph:
      return
    rank = trajectory.step_type.shape.rank or 0
    like = specs.empty_frames(
      tf.nest.map_structure(
        lambda x: tf.TensorSpec(x.shape[rank:], x.dtype), trajectory
      )
    )

    def write() -> Any:
      with tf.control_dependencies([sink.write_op(self._callback, like)]):
        return tf.constant(True)

    ready.set_shape([])
    tf.cond(ready, write, lambda: tf.constant(False))

  def _take(self, episodes: Episodes, in_graph: bool) -> None:
    write = not (in_graph and self._sink.in_graph)
    try:
      self._unwritten.store(
        lambda x: self._queue(x, write), self._numbered(episodes)
      )
    except Exception:
      if write:
        self._sink.write(flush=False)
      raise
    if write:
      self._sink.write(flush=False)

  def _queue(self, episodes: Episodes, write: bool = True) -> None:
    """Processes episodes that would be lost if their transform were stopped."""
    transformed = False

    def batch() -> Iterator[Episodes]:
      nonlocal transformed
      yield episodes
      transformed = True

    try:
      self._process(batch(), write)
    except (KeyboardInterrupt, SystemExit):
      if not transformed:
        self._unwritten.set_aside(episodes)
      raise

  def _process(self, batch: Iterable[Episodes], write: bool = True) -> None:
    """Queues a batch in the sink. After an error it is not counted."""
    before = self._runner.snapshot()
    try:
      chunks = (chunk for part in batch for chunk in self._runner.feed(part))
      self._sink.add(chunks, write=write)
    except BaseException:
      self._runner.restore(before)
      raise

  def _numbered(self, episodes: Episodes) -> Episodes:
    self._next_id += len(episodes)
    return episodes.renumbered(self._next_id - len(episodes))


def _stages(transform: Any) -> list[Any]:
  """Returns the transforms in a chain and in its chains, or the one given."""
  inner = getattr(transform, 'transforms', ())
  return [stage for each in inner for stage in _stages(each)] or [transform]


class UnsafeLabelObserver(RelabelObserver):
  """A `RelabelObserver` of `UnsafeLabels(**options)`.

  Args:
    replay_buffer: As for `RelabelObserver`.
    max_episode_steps: The same.
    **options: The arguments of `UnsafeLabels`.
  """

  def __init__(
    self,
    replay_buffer: Any,
    *,
    max_episode_steps: int | None = None,
    **options: Any,
  ) -> None:
    super().__init__(
      replay_buffer,
      unsafe.UnsafeLabels(**options),
      max_episode_steps=max_episode_steps,
    )
