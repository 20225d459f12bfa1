"""A store for each task, and what the buffers that are made of them share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from relabel.episodes import archive, errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.multitask import episode_ids
from relabel.sampling import forks, sampler, snapshots
from relabel.sampling import store as store_lib

_CHECKPOINT_VERSION = 2

Tasks = int | Iterable[int]
_Sampler = TypeVar('_Sampler', bound=sampler.Sampler)
_Writes = list[tuple[int, episode_ids.TaskStore, Episodes]]


class Transitions(NamedTuple):
  """A batch of moves, in arrays that share their first axes.

  Attributes:
    observation: Where the move began.
    action: What was chosen there.
    reward: What it earned.
    discount: 0 after a termination, and more after a truncation.
    next_observation: Where it ended, always in the same episode.
  """

  observation: nest.Nest
  action: nest.Nest
  reward: np.ndarray
  discount: np.ndarray
  next_observation: nest.Nest


def transitions(store: store_lib.Store, position: np.ndarray) -> Transitions:
  """Returns copies of the steps that begin at `position` [N]."""
  frames = store.columns.frames
  step = (frames.observation, frames.action, frames.reward, frames.discount)
  return Transitions._make(
    (*nest.take(step, position), nest.take(frames.observation, position + 1))
  )


def sample(samplers: Sequence[sampler.Sampler], count: int) -> Transitions:
  """Returns transitions [len(samplers), count, ...]."""
  joined: list[np.ndarray] = []
  for index, each in enumerate(samplers):
    frames, _ = each.sample(count, 2, judge_last=False)
    step = (frames.observation, frames.action, frames.reward, frames.discount)
    parts = [x[:, 0] for x in nest.flatten(step)]
    parts += [x[:, 1] for x in nest.flatten(frames.observation)]
    joined = joined or [
      np.empty((len(samplers), *x.shape), x.dtype) for x in parts
    ]
    # Each batch is copied at once, while it is still in the processor's cache.
    for column, part in zip(joined, parts, strict=True):
      column[index] = part
  return Transitions._make(nest.pack((*step, frames.observation), joined))


def stack(parts: Sequence[nest.Nest]) -> nest.Nest:
  """Joins nests of one structure along a new first axis."""
  columns = zip(*map(nest.flatten, parts), strict=True)
  return nest.pack(parts[0], [np.stack(column) for column in columns])


def share_out(
  stores: Mapping[int, store_lib.Store], rng: np.random.Generator, count: int
) -> tuple[dict[int, int], int]:
  """Draws how many of `count` uniform steps fall to each task that gets any.

  Returns:
    Those numbers, and how many steps all the stores hold.
  """
  sizes = np.array([store.num_steps for store in stores.values()])
  counts = rng.multinomial(count, sizes / sizes.sum()).tolist()
  pairs = zip(stores, counts, strict=True)
  return {task: size for task, size in pairs if size}, int(sizes.sum())


def task_list(tasks: Tasks) -> list[int]:
  """Returns one task or many as a checked list."""
  given: Any = np.asarray(tasks).tolist() if hasattr(tasks, 'shape') else tasks
  many = given if isinstance(given, Iterable) else [given]
  return [errors.whole_number('A task', task, 0) for task in many]


class TaskStores:
  """Stores of one size and row type, each made at its task's first episode."""

  def __init__(self, name: str, capacity: int) -> None:
    self.name = name
    self.capacity = errors.whole_number(f'The {name} capacity', capacity, 2)
    self.stores: dict[int, episode_ids.TaskStore] = {}
    self._repeats = episode_ids.Repeats()
    self._samplers: dict[int, Any] = {}
    self._like: tuple[Frames, dict[str, nest.Nest]] | None = None

  def prepare(self, episodes: Episodes) -> _Writes:
    """Checks episodes, with their extras and tasks. Changes nothing."""
    if not len(episodes):
      return []
    like = (episodes.frames, episodes.extras)
    if self._like and (
      problem := nest.differences(_types(*like), _types(*self._like))
    ):
      raise errors.InputError(
        f'These episodes differ from the stored ones: {problem}. All tasks '
        'need the same fields, shapes and dtypes.'
      )
    writes, tasks = [], episodes.facts['task']
    for task in np.unique(tasks).tolist():
      store = self.stores.get(task) or self._new_store(self._like or like)
      part = episodes[tasks == task]
      store.check(part)
      errors.check_fit(part.num_frames, self.capacity, f'frames of task {task}')
      writes.append((task, store, part))
    return writes

  def write(self, writes: _Writes) -> None:
    for task, store, part in writes:
      if self._like is None:
        self._like = nest.take((part.frames, part.extras), np.arange(0))
      part = self._repeats.mark(part, self.stores.values())
      with store.lock:
        store.add(part, part.extras)
      self.stores[task] = store

  def num_steps(self) -> dict[int, int]:
    """Returns the steps of each task that has any, in the order of tasks."""
    counts = {task: self.stores[task].num_steps for task in sorted(self.stores)}
    return {task: count for task, count in counts.items() if count}

  def filled(self, tasks: Tasks) -> list[store_lib.Store]:
    """Returns the stores of `tasks`, and raises if any holds no step."""
    wanted = task_list(tasks)
    if not wanted:
      raise errors.InputError('The list of tasks is empty. Name at least one.')
    found = [self.stores.get(task) for task in wanted]
    pairs = zip(wanted, found, strict=True)
    if empty := {task for task, s in pairs if not (s and s.num_steps)}:
      names = ', '.join(map(str, sorted(empty)))
      raise errors.InputError(
        f'The {self.name} store is empty for task {names}. Add a whole '
        'episode of each task before you sample it.'
      )
    return [self.stores[task] for task in wanted]

  def samplers(
    self, tasks: Tasks, make: Callable[[store_lib.Store], _Sampler]
  ) -> list[_Sampler]:
    """Returns a sampler on each store of `filled`, made at its first use."""
    wanted = task_list(tasks)
    for task, store in zip(wanted, self.filled(wanted), strict=True):
      if task not in self._samplers:
        self._samplers[task] = make(store)
    return [self._samplers[task] for task in wanted]

  def clear(self, tasks: list[int] | None) -> None:
    for task in list(self.stores) if tasks is None else tasks:
      self._samplers.pop(task, None)
      self.stores.pop(task, None)

  def snapshot(self) -> dict[str, Any]:
    """Returns a nest for `restored`, which shares memory with the stores."""
    stores = {}
    for task, store in self.stores.items():
      with store.lock:
        stores[task] = {**snapshots.take(store), 'facts': store.facts()}
    return {'like': self._like or (), 'stores': stores}

  def restored(self, snapshot: dict[str, Any]) -> 'TaskStores':
    """Returns new stores like these, with the contents of a snapshot."""
    result = TaskStores(self.name, self.capacity)
    if snapshot['like']:
      frames, extras = snapshot['like']
      result._like = (Frames(*frames), extras)
      for task, state in snapshot['stores'].items():
        result.stores[task] = store = self._new_store(result._like)
        snapshots.check(store, state)
        snapshots.restore(store, state, snapshots.pieces(state))
        if state.get('facts'):
          store.set_facts(state['facts'])
    return result

  def _new_store(
    self, like: tuple[Frames, dict[str, Any]]
  ) -> episode_ids.TaskStore:
    frames, extras = nest.take(like, np.arange(0))
    return episode_ids.TaskStore(frames, self.capacity, extras)


class MultiStoreBuffer:
  """Named `TaskStores` under one lock, with one random generator.

  No code of the user's runs under the lock. A writer also takes the lock of the
  store that it changes, which is the only one that a `Sampler` takes.
  """

  def __init__(
    self,
    capacities: Mapping[str, int],
    settings: Mapping[str, Any],
    seed: int | None,
  ) -> None:
    """`settings` shape what is stored, so a checkpoint must agree with them."""
    self._stores = {n: TaskStores(n, size) for n, size in capacities.items()}
    self._settings = {name: str(value) for name, value in settings.items()}
    for name, stores in self._stores.items():
      self._settings[f'the {name} capacity'] = str(stores.capacity)
    self._rng = forks.generator(seed, self)
    self._lock = forks.lock()

  def clear(self, tasks: Tasks | None = None) -> None:
    """Forgets all that is stored for `tasks`; by default, for every task."""
    self._clear(self._stores, tasks)

  def serialize(self) -> bytes:
    """Returns the contents and the random state, in a versioned form."""
    with self._lock:
      state = {
        'settings': json.dumps(self._settings),
        'rng': json.dumps(self._rng.bit_generator.state),
        'stores': {name: s.snapshot() for name, s in self._stores.items()},
        **self._learned(),
      }
      return archive.dumps(state, _CHECKPOINT_VERSION)

  def deserialize(self, data: bytes, /) -> None:
    """Replaces the contents with those that `serialize` returned."""
    state = archive.loads(data, _CHECKPOINT_VERSION)
    settings = state['settings'].item() if 'settings' in state else '{}'
    if problem := nest.differences(json.loads(settings), self._settings):
      raise errors.InputError(
        f"The checkpoint doesn't match this buffer: {problem}. Restore into a "
        f'{type(self).__name__} made with the same arguments.'
      )
    with self._lock:
      self._stores = {
        name: stores.restored(state['stores'][name])
        for name, stores in self._stores.items()
      }
      self._rng.bit_generator.state = json.loads(state['rng'].item())
      self._restore_learned(state)

  def _learned(self) -> dict[str, Any]:
    """Returns what the episodes have shown that a checkpoint must keep."""
    return {}

  def _restore_learned(self, state: dict[str, Any]) -> None:
    """Takes back what `_learned` put into a checkpoint."""

  def _filled(self, name: str) -> dict[int, episode_ids.TaskStore]:
    """Returns the stores of that name which hold a step, by task."""
    with self._lock:
      level = self._stores[name]
      return {task: level.stores[task] for task in level.num_steps()}

  def _add(self, parts: Mapping[str, Episodes]) -> None:
    """Writes each part into the stores of its name: all of them, or none."""
    with self._lock:
      writes = {n: self._stores[n].prepare(part) for n, part in parts.items()}
      for name, prepared in writes.items():
        self._stores[name].write(prepared)

  def _clear(self, names: Iterable[str], tasks: Tasks | None) -> None:
    chosen = None if tasks is None else task_list(tasks)
    with self._lock:
      for name in names:
        self._stores[name].clear(chosen)


def _types(frames: Frames, extras: dict[str, nest.Nest]) -> dict[str, str]:
  return nest.row_types({**frames._asdict(), **extras})
