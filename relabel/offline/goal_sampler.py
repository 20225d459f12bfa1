"""`GoalSampler`: goal-conditioned NumPy batches, straight from files."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from relabel.episodes import errors
from relabel.goals import layouts, strategies
from relabel.goals import rewards as rewards_lib
from relabel.offline import batches, mixing, sources, streams
from relabel.offline import rows as rows_lib
from relabel.transforms import runner


class GoalSampler:
  """Draws steps uniformly, each with named goals that are whole frames.

  It needs no TensorFlow. An `.npz` that relabel wrote, LeRobot's videos and the
  images of HDF5 files are read only for the frames of each batch. Iterating it
  gives batches for ever. In a worker process it draws batches of its own.

  Args:
    source: A path, a glob, a list of them, `Episodes` or a buffer. A buffer is
      copied once, now: the sampler is a snapshot, and never sees what is added
      later. To mix several sources, pass `{source: weight}` or a list of
      (source, weight) pairs. The weights set the sources' shares of the rows,
      whatever their sizes.
    goals: A strategy for each name, as in `{'actor': relabel.Future()}`.
    history: How many frames make an observation.
    chunk: How many steps' actions to give.
    subgoal_steps: How far ahead subgoals lie, at most.
    seed: Fixes the batches, given the same order of calls.
    batch_size: The size of a batch, unless `sample` is told another.
    reward: Gives each goal a reward and a discount, by the rules for copies.
      With 'ogbench' a step succeeds if the goal is its own frame, and gets
      reward 0 and discount 0; any other gets -1 and 1.
    layout: Picks the goals that `reward` compares; by default it gets whole
      observations.
    terminate: Whether a success by `reward` has discount 0. By default it
      does, unless the reward's environment or, with a `layout`, the stored
      episodes go on after a success.
    audit: As for `Hindsight`, if there is a `layout`.
    facts: The names of the episodes' facts to give.
    extras: The names, or paths like `infos/goal`, of the extras to give for
      each step and each goal.
    keys: The parts of a dictionary observation to give. A camera that is named
      here needs no `videos=True`.
    image_size: The (height, width) to which the observation's images are
      resized.
    split: As for `load`.
    videos: As for `load`.
    columns: As for `load`.
    salvage: As for `load`.
    boundary_terminates: As for `load`.
    autoreset: As for `load`.
    episode_rows: As for `load`.
    previous_actions: As for `load`.
  """

  def __init__(
    self,
    source: Any,
    goals: Mapping[str, strategies.Strategy],
    *,
    history: int | None = None,
    chunk: int | None = None,
    subgoal_steps: int | None = None,
    seed: int | None = None,
    batch_size: int = 256,
    reward: rewards_lib.Reward | str | None = None,
    layout: layouts.Layout | None = None,
    terminate: bool | None = None,
    audit: str = 'error',
    facts: Iterable[str] = (),
    extras: Iterable[str] = (),
    keys: Iterable[str] | None = None,
    image_size: tuple[int, int] | None = None,
    split: str | None = None,
    videos: bool = False,
    columns: Mapping[str, str] | None = None,
    salvage: bool = False,
    boundary_terminates: bool = False,
    autoreset: str | None = None,
    episode_rows: int | None = None,
    previous_actions: bool | None = None,
  ) -> None:
    if not isinstance(goals, Mapping) or not all(
      hasattr(x, 'draw') or hasattr(x, 'propose') for x in goals.values()
    ):
      raise errors.InputError(
        "goals must name its strategies, as in {'actor': relabel.Future()}."
      )
    for strategy in goals.values():
      rows_lib.check(strategy)
    sizes = {'history': history, 'chunk': chunk, 'subgoal_steps': subgoal_steps}
    history, chunk, subgoal_steps = [
      None if size is None else errors.whole_number(name, size)
      for name, size in sizes.items()
    ]
    if not (reward is None or reward == 'ogbench' or callable(reward)):
      raise errors.InputError(
        f"reward must be a reward such as SparseReward(...), or 'ogbench'; "
        f'got {reward!r:.80}.'
      )
    if callable(reward):
      errors.instance('reward', reward, '__call__')
    elif layout is not None:
      raise errors.InputError(
        'layout only picks the goals that a reward compares. Pass one, or '
        'leave the layout out.'
      )
    if isinstance(reward, rewards_lib.ObservationReward) and layout is None:
      raise errors.InputError(
        'An ObservationReward sees a goal only where a layout writes it into '
        'the observation. Pass layout.'
      )
    layouts.check(layout)
    self.batch_size = errors.whole_number('batch_size', batch_size)
    self._sources, self._shares = mixing.weighted(source, boundary_terminates)
    if terminate is None:
      terminate = getattr(reward, 'terminates', None)
    self._settings = batches.Settings(
      dict(goals),
      history,
      chunk,
      subgoal_steps,
      reward,
      layout,
      terminate,
      audit,
      _listed(facts),
      _listed(extras),
    )
    self._options = sources.options(
      boundary_terminates=boundary_terminates,
      columns=columns,
      salvage=salvage,
      split=split,
      videos=videos,
      autoreset=autoreset,
      episode_rows=episode_rows,
      previous_actions=previous_actions,
    )
    self._keys = _listed(keys) if isinstance(keys, Iterable) else keys
    self._image_size = image_size
    seed = runner.resolve_seed(seed)
    self._stream = streams.Stream(seed, streams.torch_worker())
    self._num_frames, self._checksums = self._open()

  def sample(self, batch_size: int | None = None) -> batches.GoalBatch:
    """Returns the next batch, in arrays of its own."""
    count = errors.whole_number(
      'batch_size', self.batch_size if batch_size is None else batch_size
    )
    key = self._stream.here().next_key()
    return mixing.sample(self._batchers, self._shares, key, count)

  def __iter__(self) -> Iterator[batches.GoalBatch]:
    while True:
      yield self.sample()

  def for_worker(self, index: int) -> 'GoalSampler':
    """Returns a sampler whose batches are fixed by the seed and `index`.

    It shares this one's data. Workers of a PyTorch `DataLoader` that inherit it
    still draw batches of their own.
    """
    index = errors.whole_number('index', index, 0)
    seed = streams.key('worker', self._stream.seed, index)
    other = object.__new__(type(self))
    vars(other).update(vars(self))
    other._stream = streams.Stream(seed, is_chosen=True)
    other._batchers = [batcher.anew() for batcher in self._batchers]
    return other

  @property
  def state(self) -> dict[str, int]:
    """A few integers. Assign them to a like sampler to resume from here."""
    return self._stream.here().state(self._num_frames)

  @state.setter
  def state(self, state: Mapping[str, int]) -> None:
    self._stream = self._stream.resumed(state, self._num_frames)

  def __getstate__(self) -> dict[str, Any]:
    """Leaves out the data, unless it came as `Episodes`: files are reopened."""
    stream = self._stream.here().arguments()
    return {**vars(self), '_batchers': None, '_stream': stream}

  def __setstate__(self, state: dict[str, Any]) -> None:
    vars(self).update(state, _stream=streams.Stream(*state['_stream']))
    num_frames, checksums = self._open()
    if num_frames != self._num_frames:
      raise errors.InputError(
        f'The files had {self._num_frames:,} frames when the sampler was made, '
        f'and now have {num_frames:,}. Make a new sampler.'
      )
    if checksums != self._checksums:
      raise errors.InputError(
        'The files hold other data than when the sampler was made. Make a new '
        'sampler.'
      )

  def _open(self) -> tuple[int, list[int]]:
    """Opens the sources. Returns their frames' count, and their checksums."""
    self._batchers: list[batches.Batcher] = []
    checksums: list[int] = []
    for source in self._sources:
      parts = sources.open_parts(
        source, self._options, self._keys, self._image_size, checksums
      )
      self._batchers.append(batches.Batcher(parts, self._settings))
    mixing.check_alike(self._batchers)
    # As within one source, any episodes that go on after a success decide.
    terminate = all(batcher.terminate for batcher in self._batchers)
    for batcher in self._batchers:
      batcher.terminate = terminate
    return sum(x.store.num_frames for x in self._batchers), checksums


def _listed(names: Iterable[str]) -> list[str]:
  return [names] if isinstance(names, str) else list(names)
