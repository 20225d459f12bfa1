"""`GoalBuffer`: a hindsight buffer for any training loop."""

import io
import json
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.formats import atomic
from relabel.goals import goal_functions, scored
from relabel.online import buffer_files, fields, goal_reader, transitions
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import forks, intake, saving, unwritten
from relabel.transforms import rescore as rescore_lib
from relabel.transforms.hindsight import Hindsight

# The arguments that may hold code, and so are never in a file.
_CODE = ('hindsight', 'rescore', 'priority_fn')
# So many bytes of restored episodes are compared with the hindsight.
_AUDITED_BYTES = 1 << 19


def _setting(name: str) -> Any:
  def change(buffer: Any, value: float) -> None:
    buffer._settings[name] = value = float(errors.number(name, value, 0, 1))
    if buffer._core:
      setattr(buffer._core, name, value)

  return property(lambda buffer: buffer._settings[name], change)


class GoalBuffer:
  """Stores each episode once, and gives steps new goals as it samples them.

  It takes and returns NumPy arrays, and never loads TensorFlow. The oldest
  episodes make room for new ones. Threads may add and sample at once. The first
  environment or episodes that it gets fix the shapes and dtypes.

  Args:
    capacity: How many frames it holds. An episode of T steps takes T + 1.
    hindsight: The layout, reward, strategy and options. By default they are
      worked out from the first environment or episodes.
    seed: Fixes the draws.
    relabel_probability: The chance that a transition gets a new goal; 0.8 by
      default. It is also an attribute.
    n_step: The most steps that a transition spans. More than 1 needs `gamma`.
    gamma: The agent's discount factor. If it is given, a batch's `discount`
      already includes it.
    priority_exponent: If given, steps are drawn in proportion to their priority
      to this power, often 0.6.
    importance_exponent: The power of the importance weights that go with that;
      0.4 by default. You may raise the attribute towards 1 during training.
    max_episode_steps: Cuts longer episodes that come by `record`.
    rescore: Scores the steps that keep their stored goal as they are sampled,
      so that a reward that is still being learned never goes stale.
    infos: The keys of `info` to store, for a reward that reads them.
    priority_fn: Maps `Episodes` to the first priority of each frame's step, as
      `Movement` does. With it, `priority_exponent` is 1 by default.
  """

  relabel_probability: float = _setting('relabel_probability')
  importance_exponent: float = _setting('importance_exponent')

  def __init__(
    self,
    capacity: int,
    hindsight: Hindsight | None = None,
    *,
    seed: int | None = None,
    relabel_probability: float = buffer_lib.DEFAULTS['relabel_probability'],
    n_step: int = 1,
    gamma: float | None = None,
    priority_exponent: float | None = None,
    importance_exponent: float = buffer_lib.DEFAULTS['importance_exponent'],
    max_episode_steps: int | None = None,
    rescore: rescore_lib.Rescore | None = None,
    infos: Iterable[str] = (),
    priority_fn: Callable[[Episodes], Any] | None = None,
  ) -> None:
    names = goal_functions.info_names(infos)
    intake.Intake(hindsight, rescore, names, priority_fn)  # It checks them.
    if priority_exponent is not None:
      errors.number('priority_exponent', priority_exponent, 0, 1)
    if max_episode_steps is not None:
      errors.whole_number('max_episode_steps', max_episode_steps)
    self._steps = transitions.check(n_step, gamma)
    self._settings: dict[str, Any] = {
      'capacity': errors.whole_number('capacity', capacity),
      'hindsight': hindsight,
      'seed': seed,
      'n_step': n_step,
      'gamma': gamma,
      'priority_exponent': priority_exponent,
      'max_episode_steps': max_episode_steps,
      'rescore': rescore,
      'infos': names,
      'priority_fn': priority_fn,
    }
    self._core: buffer_lib.BufferCore | None = None
    self._lock, self._unwritten = forks.lock(), unwritten.Unwritten()
    self._recorders: weakref.WeakSet[Any] = weakref.WeakSet()
    self._process = os.getpid()
    self.relabel_probability = relabel_probability
    self.importance_exponent = importance_exponent

  @property
  def hindsight(self) -> Hindsight | None:
    """As given or as worked out; None until then. Print it to check it."""
    return self._settings['hindsight']

  def record(self, env: Any) -> Any:
    """Returns a Gymnasium environment, wrapped so that its steps are stored.

    An episode can be sampled once it has ended.

    Args:
      env: A single environment or a vector one, in any autoreset mode.
    """
    from relabel.online import recording  # Only this needs Gymnasium.

    if any(
      env is recorder for recorder in self._recorders
    ):  # As when a notebook's cell is run again.
      return env
    recording.check(env, self._recorders, self._process)
    wrapped = recording.wrap(
      env,
      self._add_recorded,
      infos=self._settings['infos'],
      max_episode_steps=self._settings['max_episode_steps'],
    )
    like = fields.of_env(env)
    with self._lock:
      if self._core:
        self._fields.convert(like)
        self._core.intake.restart_audit()
      else:
        hindsight = self.hindsight or Hindsight.from_env(env)
        self._use(self._new_core(like, hindsight))
      self._recorders.add(wrapped)
    return wrapped

  def add_episodes(self, episodes: Episodes | Iterable[Episodes]) -> None:
    """Stores whole episodes, such as those of `load`; if any is refused, none.

    Floats are converted to the widths in the buffer. `policy_info` is dropped.
    """
    self._add(episodes, buffer_lib.BufferCore.add)

  def add_demonstrations(
    self, episodes: Episodes | Iterable[Episodes], share: float = 0.25
  ) -> None:
    """Takes `share` of each batch from these episodes and any given before.

    They are relabeled like the rest, drawn uniformly, and never evicted. Their
    rows have negative `ids`.
    """
    self._add(episodes, lambda core, x: core.add_demonstrations(x, share))

  def sample(
    self,
    batch_size: int,
    *,
    n_step: int | None = None,
    gamma: float | None = None,
  ) -> transitions.Transitions:
    """Draws transitions. `n_step` and `gamma` are the buffer's by default."""
    steps, factor = self._steps
    if n_step is not None or gamma is not None:
      steps, factor = transitions.check(
        steps if n_step is None else n_step, factor if gamma is None else gamma
      )
    core = self._core or self._started()
    frames, info = core.sample(batch_size, steps + 1, False)
    return transitions.of_windows(frames, info, steps, factor)

  def update_priorities(self, ids: Any, priorities: Any) -> None:
    """Sets the priorities [B] of the steps `ids`, unless evicted since."""
    self._started().update_priorities(ids, priorities)

  def choose_goals(self, strategy: scored.Scored, observation: Any) -> Any:
    """Returns stored goals [N, ...] to pursue from observations [N, ...]."""
    return self._started().choose_goals(strategy, observation)

  def num_frames(self) -> int:
    """Counts the stored frames, without demonstrations and open episodes."""
    return self._core.num_frames if self._core else 0

  def episodes(self) -> Episodes:
    """Returns a copy of the stored episodes, oldest first, with their goals."""
    return self._started().episodes()

  def clear(self) -> None:
    """Removes the stored episodes. Demonstrations and open episodes stay."""
    if self._core:
      self._core.clear()

  def take_unwritten(self) -> list[Episodes]:
    """Removes and returns the recorded episodes that were refused.

    Each raised its error once. Only the newest 1,000, or 256 MiB, are kept.
    """
    return self._unwritten.take()

  def save(
    self, path: str | os.PathLike[str], *, overwrite: bool | None = None
  ) -> None:
    """Writes the episodes, priorities, demonstrations, settings and draws.

    Args:
      path: The file, which appears whole or not at all.
      overwrite: Whether to replace a file that exists. By default, only an
        earlier file of a `GoalBuffer` is replaced.
    """
    path = os.fspath(path)
    if overwrite is None and buffer_files.is_buffer_file(path):
      overwrite = True
    atomic.check(path, overwrite)
    settings = {**self._settings, 'seed': None}
    settings.update({name: settings[name] is not None for name in _CODE})
    text = json.dumps(settings, default=lambda number: number.item())
    with atomic.replacing(path, overwrite) as draft:
      buffer_files.write(draft, text, self._core)

  @classmethod
  def load(
    cls,
    path: str | os.PathLike[str],
    hindsight: Hindsight | None = None,
    **options: Any,
  ) -> 'GoalBuffer':
    """Returns the buffer that `save` wrote. No code is run from the file.

    Args:
      path: The file.
      hindsight: That of the saved buffer, such as `Hindsight.from_env(env)`.
      **options: Arguments of `GoalBuffer`, which win over the saved ones. If
        the saved buffer had a `rescore` or a `priority_fn`, pass it again.
    """
    with buffer_files.reading(path) as (head, pieces):
      saved = json.loads(str(head['settings']))
      if hindsight is not None:
        options['hindsight'] = hindsight
      for name in _CODE:
        if saved.pop(name) and name not in options:
          raise errors.InputError(
            f'The saved buffer had a {name}, and a file holds no code. Pass it '
            f'again, as in GoalBuffer.load(path, {name}=...).'
          )
      buffer = cls(**{**saved, **options})
      buffer._restore(head, pieces)
    buffer._audit_stored()
    return buffer

  def restore(self, path: str | os.PathLike[str]) -> None:
    """Replaces the contents with what `save` wrote, and keeps the settings.

    Environments from `record` go on recording into this buffer.
    """
    with buffer_files.reading(path) as (head, pieces):
      saved = json.loads(str(head['settings']))
      self._restore(head, pieces)
    self._audit_stored()
    for name in ('n_step', 'gamma'):
      if saved[name] != self._settings[name]:
        errors.warn(
          f'The saved buffer had {name}={saved[name]}, but this one keeps '
          f'{self._settings[name]}, so its discounts differ. To go on as '
          'before, make the buffer with the saved value.'
        )

  def _audit_stored(self) -> None:
    """Raises, and leaves the buffer empty, if the hindsight doesn't fit."""
    if core := self._core:
      core.intake.restart_audit()
      newest = core.episodes(frames=_AUDITED_BYTES // core.store.row_bytes + 1)
      try:
        core.prepare([newest])
      except errors.InputError:
        core.clear()
        raise

  def __getstate__(self) -> dict[str, Any]:
    file = io.BytesIO()
    with self._lock:
      buffer_files.write(file, '', self._core)
      return {
        'settings': dict(self._settings),
        'file': file.getvalue(),
        'process': self._process,
        'unwritten': list(self._unwritten.episodes),
      }

  def __setstate__(self, state: dict[str, Any]) -> None:
    GoalBuffer.__init__(self, **state['settings'])
    self._process = state['process']
    with buffer_files.reading(io.BytesIO(state['file'])) as (head, pieces):
      self._restore(head, pieces)
    for episodes in state['unwritten']:
      self._unwritten.set_aside(episodes)

  def _restore(self, head: dict[str, Any], pieces: Iterable[Any]) -> None:
    if 'core' not in head:
      self.clear()
      return
    if self.hindsight is None:
      raise errors.InputError(
        'This buffer has no hindsight yet, and a file holds none. Call '
        'buffer.record(env) first, or make the buffer with a hindsight.'
      )
    like = Frames(*head['like'])
    with self._lock:
      core = self._core
      if core:
        self._fields.convert(like)
      # The saved buffer may have taken its float widths from elsewhere.
      if not core or (
        not core.shown
        and nest.row_types(like) != nest.row_types(core.store.like)
      ):
        core = self._new_core(like, self.hindsight)
      dropped = saving.restore(core, head['core'], pieces)
      self._use(core)
    if dropped:
      errors.warn(
        'This buffer is smaller than the saved one, so it kept the newest '
        f'episodes and dropped {dropped:,} frames. To keep all, make the '
        f'capacity at least {core.num_frames + dropped:,}.'
      )

  def _open_reader(self) -> goal_reader.GoalReader:
    return goal_reader.GoalReader(self._started, self._settings['gamma'])

  def _started(self) -> buffer_lib.BufferCore:
    if self._core is None:
      raise errors.InputError(
        'The buffer is empty. Finish an episode in the environment that '
        '`record` returns, or call `add_episodes`.'
      )
    return self._core

  def _new_core(
    self, like: Frames, hindsight: Hindsight
  ) -> buffer_lib.BufferCore:
    same = 'priority_exponent', 'seed', 'rescore', 'infos', 'priority_fn'
    return buffer_lib.BufferCore(
      like,
      self._settings['capacity'],
      hindsight,
      self.relabel_probability,
      gamma=1.0,  # Padding gets discount 1; `transitions` applies the real one.
      **{name: self._settings[name] for name in same},
    )

  def _use(self, core: buffer_lib.BufferCore) -> None:
    for name in buffer_lib.DEFAULTS:
      setattr(core, name, self._settings[name])
    self._settings['hindsight'] = core.hindsight
    self._fields = fields.Fields(core.store.like)
    self._core = core

  def _add(
    self,
    episodes: Episodes | Iterable[Episodes],
    add: Callable[[buffer_lib.BufferCore, Iterable[Episodes]], None],
  ) -> None:
    """Calls `add`. The first episodes fix the types only if they are taken."""
    chunks: Iterable[Episodes] = episodes_lib.chunks_of(episodes)
    with self._lock:
      if self._core is None:
        if not (chunks := list(filter(len, chunks))):
          return
        like = fields.of_episodes(chunks[0])
        chunks = list(map(fields.Fields(like).conform, chunks))
        hindsight = self.hindsight or Hindsight.from_episodes(
          Episodes.concatenate(chunks)
        )
        core = self._new_core(like, hindsight)
        add(core, chunks)
        self._use(core)
        return
    add(self._core, map(self._fields.conform, chunks))

  def _add_recorded(self, episodes: Episodes) -> None:
    """Adds episodes that no one else holds: a refused one costs no other."""
    core = self._started()
    parts: list[intake.Part] = []

    def prepare(some: Episodes) -> None:
      parts.extend(core.prepare([self._fields.conform(some)]))

    try:
      self._unwritten.store(prepare, episodes)
    finally:
      core.write(parts, only_copy=True)
