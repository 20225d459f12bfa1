"""`HindsightReplayBuffer`: relabeling at sample time, as a TF-Agents buffer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import replay_buffer
from tf_agents.trajectories import trajectory

from relabel.episodes import archive, errors
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.episodes import Episodes
from relabel.goals import goal_functions, scored
from relabel.replay import (
  adder,
  checkpoints,
  collector,
  reverb_queue,
  specs,
  tf_data,
)
from relabel.replay import infos as infos_lib
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import reading, saving, snapshots, windows
from relabel.transforms import hindsight as hindsight_lib
from relabel.transforms import rescore as rescore_lib

_CHECKPOINT_VERSION = 3


def _setting(name: str) -> Any:
  def change(buffer: Any, value: float) -> None:
    setattr(buffer._state.core, name, errors.number(name, value, 0, 1))

  return property(lambda buffer: getattr(buffer._state.core, name), change)


class HindsightReplayBuffer(replay_buffer.ReplayBuffer):
  """Stores each episode once, and gives windows new goals as it samples them.

  Rewards, terminations and n-step padding are worked out for each window. The
  oldest episodes make room for new ones. Threads may add and sample at once.
  It is a TF-Agents `ReplayBuffer`, with `add_batch`, `as_dataset`, `get_next`,
  `num_frames` and `clear`.

  Args:
    data_spec: A `Trajectory` of specs, such as `agent.collect_data_spec`.
    batch_size: The number of environments whose frames `add_batch` takes.
    max_length: The buffer holds `batch_size * max_length` frames in all.
    hindsight: The layout, reward, strategy and options; None for no new goals.
    relabel_probability: The chance that a window gets a new goal; 0.8 by
      default. It is also an attribute.
    gamma: The agent's discount factor. Required for windows of over 2 frames.
    seed: Fixes the draws.
    priority_exponent: If given, steps are drawn in proportion to their priority
      to this power, often 0.6.
    importance_exponent: The power of the importance weights that go with that;
      0.4 by default. You may raise the attribute towards 1 during training.
    max_episode_steps: Cuts longer episodes that come by `add_batch`.
    rescore: Scores the windows that keep their stored goal as they are sampled,
      so that a reward that is still being learned never goes stale.
    infos: The keys of `extras['infos']` to store, for a reward that reads them.
    env: The environment from which `add_batch` reads those: the driver's.
    priority_fn: Maps `Episodes` to the first priority of each frame's step, as
      `Movement` does. With it, `priority_exponent` is 1 by default.
  """

  relabel_probability: float = _setting('relabel_probability')
  importance_exponent: float = _setting('importance_exponent')

  def __init__(
    self,
    data_spec: Any,
    batch_size: int,
    max_length: int,
    *,
    hindsight: hindsight_lib.Hindsight | None,
    relabel_probability: float = buffer_lib.DEFAULTS['relabel_probability'],
    gamma: float | None = None,
    seed: int | None = None,
    priority_exponent: float | None = None,
    importance_exponent: float = buffer_lib.DEFAULTS['importance_exponent'],
    max_episode_steps: int | None = None,
    rescore: rescore_lib.Rescore | None = None,
    infos: Iterable[str] = (),
    env: Any = None,
    priority_fn: Callable[[Episodes], Any] | None = None,
  ) -> None:
    names = goal_functions.info_names(infos)
    rows = errors.whole_number('batch_size', batch_size)
    capacity = rows * errors.whole_number('max_length', max_length)
    super().__init__(data_spec, capacity, stateful_dataset=True)
    spec = specs.Spec(data_spec)
    core = buffer_lib.BufferCore(
      trajectory.Trajectory(*spec.empty),
      capacity,
      hindsight,
      relabel_probability,
      gamma,
      priority_exponent,
      seed,
      rescore,
      names,
      priority_fn,
    )
    reader = None if env is None else infos_lib.Reader(env, names)
    frames = collector.Collector(max_episode_steps, spec.empty, rows, reader)
    # Checkpoints name it so.
    self._state = HindsightAdder(frames, spec, core, rows)
    if tf.compat.v1.executing_eagerly_outside_functions():
      # A `Session` never runs the restoring of a registered saver.
      saved = checkpoints.Piecewise(self._state)
      self._track_trackable(saved, '_state', overwrite=True)
    self.importance_exponent = importance_exponent

  def add_episodes(self, episodes: Episodes | Iterable[Episodes]) -> None:
    """Stores whole episodes; if any is refused, none."""
    tf_data.require_eager('add_episodes')
    self._state.add(episodes_lib.chunks_of(episodes))

  def add_demonstrations(
    self, episodes: Episodes | Iterable[Episodes], share: float = 0.25
  ) -> None:
    """Takes `share` of each batch from these episodes and any given before.

    They are relabeled like the rest, drawn uniformly, and never evicted. Their
    rows have negative `info.ids`.
    """
    tf_data.require_eager('add_demonstrations')
    chunks = map(self._state.conform, episodes_lib.chunks_of(episodes))
    self._state.core.add_demonstrations(chunks, share)

  def choose_goals(self, strategy: scored.Scored, observation: Any) -> Any:
    """Returns stored goals [N, ...] to pursue from observations [N, ...]."""
    tf_data.require_eager('choose_goals')
    return self._state.core.choose_goals(strategy, observation)

  def sample(
    self, batch_size: int, num_steps: int | None = 2
  ) -> tuple[Any, windows.SampleInfo]:
    """Returns a NumPy `Trajectory` [batch_size, num_steps, ...], and info."""
    tf_data.require_eager('sample')
    return self._state.core.sample(batch_size, num_steps)

  def update_priorities(self, ids: Any, priorities: Any) -> None:
    """Sets the priorities [B] of the steps `info.ids`, unless evicted since."""
    _call(self._state.core.update_priorities, ids, priorities)

  def drain(self, queue: Any) -> int:
    """Moves the episodes that wait in a Reverb queue into this buffer.

    Args:
      queue: A `ReverbReplayBuffer` with `sequence_length=None` on a
        `reverb.Table.queue`, which nothing else reads.

    Returns:
      How many episodes the table let go. It never waits for more.
    """
    tf_data.require_eager('drain')
    self._state.spec.conform(specs.Spec(queue.data_spec).empty)
    return reverb_queue.drain(queue, self._state.add_each)

  def take_unwritten(self) -> list[Episodes]:
    """Removes and returns the episodes that `add_batch` or `drain` refused."""
    return self._state.take_unwritten()

  def _open_reader(self) -> reading.Reader:
    core = self._state.core
    return _Reader(lambda: core)

  def _add_batch(self, items: Any) -> tuple[()]:
    return self._state.__call__(items)  # Quicker than calling the object.

  def _num_frames(self) -> Any:
    core = self._state.core
    count = tf_data.callback(lambda: np.int64(core.num_frames), [], [tf.int64])
    return tf.reshape(count[0], [])

  def _clear(self) -> None:
    _call(self._state.clear)

  def _get_next(
    self,
    sample_batch_size: int | None = None,
    num_steps: int | None = None,
    time_stacked: bool = True,
  ) -> tuple[Any, windows.SampleInfo]:
    frames, info = self._sampler(sample_batch_size, num_steps)()
    if num_steps is not None and not time_stacked:
      batched = sample_batch_size is not None
      frames = tf_data.unstack_time(frames, num_steps, batched)
    return frames, info

  def _sampler(
    self, sample_batch_size: int | None, num_steps: int | None
  ) -> Any:
    """Returns an op for batches; with no size, for single windows."""
    core, like = self._state.core, self._state.spec.empty
    count = 1 if sample_batch_size is None else sample_batch_size
    errors.whole_number('sample_batch_size', count)
    windows.boundary_discount(windows.size_of(num_steps), core.gamma)
    sample = functools.partial(core.sample, count, num_steps)
    op = tf_data.sample_op(sample, like, count, num_steps)
    return (lambda: tf_data.cut(op(), 0)) if sample_batch_size is None else op

  def _as_dataset(
    self,
    sample_batch_size: int | None = None,
    num_steps: int | None = None,
    sequence_preprocess_fn: Any = None,
    num_parallel_calls: int | None = None,
  ) -> tf.data.Dataset:
    del num_parallel_calls  # Batches are drawn one at a time.
    if sequence_preprocess_fn is not None:
      raise errors.InputError(
        'sequence_preprocess_fn is not supported. Map over the dataset, or '
        'transform episodes as they come in, with a RelabelObserver.'
      )
    return tf_data.Endless(self._sampler(sample_batch_size, num_steps))

  def _single_deterministic_pass_dataset(self, *_: Any, **__: Any) -> Any:
    raise errors.InputError(
      'This buffer only samples. For all that it stores, call '
      'relabel.read_episodes(buffer).'
    )

  def _gather_all(self) -> Any:
    tf_data.require_eager('gather_all')
    frames = self._state.core.episodes().to_trajectory()
    return tf.nest.map_structure(lambda x: tf.constant(x[None]), frames)


class _Reader(reading.CoreReader):
  def episodes(self, last_step: Any, boundary_terminates: bool) -> Episodes:
    tf_data.require_eager('read_episodes')
    return super().episodes(last_step, boundary_terminates)


class HindsightAdder(adder.Adder):
  """The Python side of the buffer, safe from `tf.Module`'s wrappers."""

  def __init__(
    self,
    frames: collector.Collector,
    spec: specs.Spec,
    core: buffer_lib.BufferCore,
    rows: int,
  ) -> None:
    super().__init__(frames)
    self.spec, self.core, self._rows = spec, core, rows

  def add(self, chunks: Iterable[Episodes]) -> None:
    self.core.add(map(self.conform, chunks))

  def add_each(self, episodes: Episodes, conform: bool = True) -> None:
    """Adds episodes that no one else holds: a refused one costs no other."""
    parts: list[Any] = []

    def prepare(some: Episodes) -> None:
      parts.extend(self.core.prepare([self.conform(some) if conform else some]))

    try:
      self._unwritten.store(prepare, episodes)
    finally:
      self.core.write(parts, only_copy=True)

  def _take(self, episodes: Episodes, in_graph: bool) -> None:
    self.add_each(episodes, conform=not self._collector.conforms)

  def conform(self, chunk: Episodes) -> Episodes:
    frames = self.spec.conform(chunk.frames)
    return episodes_lib.unchecked(
      frames, chunk.lengths, chunk.extras, chunk.facts
    )

  def clear(self) -> None:
    with self._lock:
      self._collector.restore({})
      self.core.clear()

  def serialize(self) -> bytes:
    with self._lock, self.core.lock:
      return archive.dumps(self._snapshot(), _CHECKPOINT_VERSION)

  def deserialize(self, string_value: bytes) -> None:
    self.read_pieces(iter([string_value]))

  def write_pieces(self, write: Callable[[bytes], None]) -> None:
    with self._lock, self.core.lock:
      state = self._snapshot()
      store = state['core']['store']
      pieces = list(snapshots.pieces(store))
      state['core']['store'] = snapshots.head(store)
      for each in ({**state, 'pieces': len(pieces)}, *pieces):
        write(archive.dumps(each, _CHECKPOINT_VERSION))

  def read_pieces(self, pieces: Iterator[bytes]) -> None:
    nests = (archive.loads(each, _CHECKPOINT_VERSION) for each in pieces)
    state, rest = next(nests), None
    if 'pieces' in state:
      rest = itertools.islice(nests, int(state['pieces']))
    ours = {name: getattr(self.core, name) for name in buffer_lib.DEFAULTS}
    with self._lock:
      dropped = saving.restore(self.core, state['core'], rest)
      rows = len(state['open']['sizes']) if state['open'] else self._rows
      self._collector.restore(state['open'] if rows == self._rows else {})
    for name, was in ours.items():
      now = getattr(self.core, name)
      if was not in (buffer_lib.DEFAULTS[name], now):
        errors.warn(
          f'The checkpoint changed {name} from {was} to {now}. To keep yours, '
          'set that attribute after restoring.'
        )
    if rows != self._rows:
      errors.warn(
        f"The checkpoint's {rows} environments had episodes under way, which "
        f'were dropped. To continue them, pass batch_size={rows}.'
      )
    if dropped:
      errors.warn(
        'This buffer is smaller than the checkpoint, so it kept the newest '
        f'episodes and dropped {dropped:,} frames. To keep all, make '
        f'batch_size * max_length at least {self.core.num_frames + dropped:,}.'
      )

  def _snapshot(self) -> dict[str, Any]:
    return {
      'core': saving.snapshot(self.core),
      'open': self._collector.snapshot(),
    }


def state_of(buffer: Any) -> HindsightAdder | None:
  """Returns the Python side of a `HindsightReplayBuffer`; None of any other."""
  return buffer._state if isinstance(buffer, HindsightReplayBuffer) else None


def _call(fn: Callable[..., None], *arguments: Any) -> None:
  """Calls `fn` now, or in a graph whenever that runs."""
  if tf.executing_eagerly():
    fn(*arguments)
  else:
    tf_data.callback(fn, arguments, [])
