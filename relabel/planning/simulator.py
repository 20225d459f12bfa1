"""`Simulator`: what rollouts, planners and inference need of any model."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.planning import inference, rollouts, vectors
from relabel.planning import windows as windows_lib

# A network gets about this many rows in one call.
PIECE_ROWS = 16384


class Simulator:
  """A model of flat observations, with its history and its tasks.

  Attributes:
    moments: The model.
    specs: Those of its context.
    grid: For inferring the latent; None if there is none.
    history: The steps that it looks back.
    recent: How many steps a latent is inferred from.
    variables: The model's.
  """

  def __init__(
    self,
    moments: rollouts.Moments,
    sizes: Mapping[str, Mapping[str, int]],
    *,
    history: int = 0,
    tasks: Any = (),
    latents: Any = None,
    recent: int = 0,
    variables: Any = (),
  ) -> None:
    """Wraps a model.

    Args:
      moments: The model.
      sizes: Those of `vectors.sizes`, for 'observation' and 'action'.
      history: The steps that it looks back.
      tasks: The sorted ids [K] of the known tasks.
      latents: A variable [K, L] with the mean latent of each.
      recent: How many steps an unknown task's latent is inferred from.
      variables: The model's.
    """
    self.moments, self.recent, self.variables = moments, recent, variables
    self._sizes, self.history = sizes, history
    self._tasks, self._latents = np.array(tasks, np.int64), latents
    self._latent_size = latents.shape[1] if len(tasks) else 0
    self.grid = inference.Grid(self._latent_size) if len(tasks) else None
    size, action_size = (
      sum(sizes[name].values()) for name in ('observation', 'action')
    )
    self.specs = rollouts.specs(size, action_size, history, self._latent_size)
    self._rolls: dict[int, Any] = {}
    self._evidence = tf.function(
      self.evidence,
      [self.specs, tf.TensorSpec((None, action_size)), self.specs.observation],
      autograph=False,
    )

  def check(self, **fields: nest.Nest) -> None:
    """Raises unless an `observation` or `action` [N, ...] fits the model."""
    for name, like in fields.items():
      vectors.check(name, like, self._sizes[name])

  def check_table(self, table: windows_lib.Table) -> None:
    self.check(observation=table.frames.observation, action=table.frames.action)

  def evidence(
    self, context: rollouts.Context, action: tf.Tensor, change: tf.Tensor
  ) -> tf.Tensor:
    assert self.grid
    return self.grid.evidence(self.moments, context, action, change)

  def latent_of(self, task: int) -> Callable[[], tf.Tensor]:
    """Returns a function that reads the present latent [L] of a known task."""
    if task not in self._tasks:
      raise errors.InputError(
        f'The model has latents for the tasks {self._tasks.tolist()}, not for '
        f'{task}. Pass task=-1 to infer one.'
      )
    row = int(self._tasks.searchsorted(task))
    return lambda: self._latents[row]

  def infer(self, windows: windows_lib.Windows) -> inference.Latent:
    """Returns arrays [N, L], from the `recent` steps before each window."""
    table = windows._table
    self.check_table(table)
    result = np.zeros((2, len(windows), self._latent_size), np.float32)
    if self.grid is None:
      return inference.Latent(*result)
    order = windows._frame.argsort()  # Neighbours share most of their steps.
    for rows in pieces(len(order), PIECE_ROWS // self.recent):
      frame = windows._frame[order[rows]]
      total = self.recent_evidence(table, frame).sum(axis=1)
      result[:, order[rows]] = self.grid.posterior(total)
    return inference.Latent(*result)

  def recent_evidence(
    self, table: windows_lib.Table, frames: np.ndarray
  ) -> np.ndarray:
    """Returns [N, recent, M] for the steps before frames [N]; 0 if none."""
    past, real = table.past(frames, self.recent)
    steps, place = np.unique(past, return_inverse=True)
    assert self.grid
    parts = []
    for rows in pieces(len(steps), PIECE_ROWS // len(self.grid.points)):
      frame = steps[rows]
      unused = np.zeros((len(frame), self._latent_size))
      parts.append(
        self._evidence(
          rollouts.stored(table, frame, self.history, unused),
          table.actions[frame].astype(np.float32),
          table.changes(frame).astype(np.float32),
        )
      )
    return np.concatenate(parts)[place.reshape(past.shape)] * real[..., None]

  def start(
    self, start: Any, latent: Any = None
  ) -> tuple[nest.Nest, rollouts.Context]:
    """Returns the observations [N, ...] to start from, and their context.

    Args:
      start: `Windows`; or observations [N, ...], which have no history.
      latent: [L] or [N, L]. By default that of a window's task, if it is known,
        and else inferred; with no history that gives the prior's mean.
    """
    if not isinstance(start, windows_lib.Windows):
      observation = as_arrays('observation', start)
      self.check(observation=observation)
      flat = finite('observation', vectors.flatten(observation))
      given = self._given(0 if latent is None else latent, len(flat))
      return observation, rollouts.fresh(flat, self.specs, given)
    table = start._table
    self.check_table(table)
    given = self._given(0 if latent is None else latent, len(start))
    if latent is None and self.grid:
      known = np.isin(start.task, self._tasks)
      rows = self._tasks.searchsorted(start.task[known])
      given[known] = self._latents.numpy()[rows]
      given[~known] = self.infer(start[~known]).mean
    context = rollouts.stored(table, start._frame, self.history, given)
    return start.observation, context

  def _given(self, latent: Any, count: int) -> np.ndarray:
    shape = (count, self._latent_size)
    values = finite('latent', np.asarray(latent, np.float32))
    if values.shape not in ((), shape[1:], shape):
      raise errors.InputError(
        f'latent must have the shape {shape[1:]} or {shape}, not '
        f'{values.shape}. Pass the `mean` of a belief.'
      )
    return np.broadcast_to(values, shape).copy()

  def roll(
    self, context: rollouts.Context, actions: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray]:
    """Does `rollouts.roll` on arrays, with one graph for each horizon."""
    horizon = actions.shape[1]
    if horizon not in self._rolls:
      graph = tf.function(
        lambda context, actions: rollouts.roll(self.moments, context, actions),
        [self.specs, tf.TensorSpec((None, *actions.shape[1:]))],
        autograph=False,
      )
      graph.get_concrete_function()  # Else TensorFlow warns of retracing.
      self._rolls[horizon] = graph
    arguments = context, actions.astype(np.float32)
    return in_pieces(self._rolls[horizon], arguments, PIECE_ROWS)


def known(
  dynamics: Callable[[Any, Any], Any], observation: nest.Nest, action: nest.Nest
) -> Simulator:
  """Wraps a function from observations and actions to next observations."""
  sizes = {
    'observation': vectors.sizes('observation', observation),
    'action': vectors.sizes('action', action),
  }

  def moments(
    context: rollouts.Context, actions: tf.Tensor
  ) -> tuple[tf.Tensor, tf.Tensor]:
    before = vectors.unflatten_tensors(context.observation, observation)
    after = dynamics(before, vectors.unflatten_tensors(actions, action))
    wanted, found = (
      {
        name: list(leaf.shape[1:]) if tf.is_tensor(leaf) else None
        for name, leaf in nest.named({'observation': tensors}).items()
      }
      for tensors in (before, after)
    )
    if found != wanted:
      raise errors.InputError(
        f'The model must return next observations, as tensors with the rows '
        f'{wanted}, but gave {found}.'
      )
    change = vectors.flatten_tensors(after, observation) - context.observation
    return change, tf.zeros_like(change)

  return Simulator(moments, sizes)


def as_arrays(name: str, values: Any) -> nest.Nest:
  """Converts a user's nest, in which a list is an array."""
  if isinstance(values, Episodes):
    raise errors.InputError(
      f'{name} must be arrays, not Episodes. To start from their steps, pass '
      'Windows(episodes, horizon).'
    )
  if isinstance(values, Mapping):
    return {key: as_arrays(name, value) for key, value in values.items()}
  try:
    is_list = isinstance(values, list)
    return np.asarray(values, float) if is_list else nest.to_numpy(values)
  except (TypeError, ValueError) as error:
    raise errors.InputError(f'{name} must be arrays: {error}') from error


def finite(name: str, values: np.ndarray) -> np.ndarray:
  if not np.isfinite(values).all():
    raise errors.InputError(f'{name} holds NaN or infinity. Mend it.')
  return values


def pieces(count: int, size: int) -> list[slice]:
  size = max(size, 1)
  return [slice(start, start + size) for start in range(0, count, size)]


def in_pieces(graph: Callable[..., Any], arguments: Any, size: int) -> Any:
  """Calls a graph on `size` rows of all its arguments at a time."""
  count = len(nest.flatten(arguments)[0])
  if not count:
    raise errors.InputError('There is no state to start from. Pass some.')
  parts = (
    nest.map(operator.itemgetter(rows), arguments)
    for rows in pieces(count, size)
  )
  return nest.concatenate([nest.to_numpy(graph(*part)) for part in parts])


def reached(observation: nest.Nest, changes: np.ndarray) -> nest.Nest:
  """Adds changes [N, H, D] in turn to observations [N, ...].

  It works in float64, so that what doesn't change keeps every bit.
  """
  flat = vectors.flatten(observation)[:, None] + changes.cumsum(1, float)
  return vectors.unflatten(flat, observation)
