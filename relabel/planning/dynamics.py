"""`Dynamics`: the model of Belkhale et al. 2021.

"Model-Based Meta-Reinforcement Learning for Flight with Suspended Payloads".
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, hashing, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts, values
from relabel.learned import fitting, models, view
from relabel.planning import inference, rollouts, vectors
from relabel.planning import network as network_lib
from relabel.planning import simulator as simulator_lib
from relabel.planning import windows as windows_lib
from relabel.planning.windows import UNKNOWN, Windows

__all__ = ['Dynamics']


class Prediction(NamedTuple):
  """Nests [N, H, ...] like the observation.

  Attributes:
    observations: Where each action leads, on average.
    deviations: Those of each single step's change. They don't accumulate.
  """

  observations: nest.Nest
  deviations: nest.Nest


class Dynamics(models.Model):
  """A Gaussian over the change in observation, for a family of tasks.

  Args:
    layout: Where the observation keeps its desired goal, which the model then
      neither sees nor changes. Planners use this layout by default.
    history: How many past steps it sees.
    latent_size: That of each task's Gaussian latent. With 0, or if the first
      fit meets no known task, there is none.
    kl_weight: The weight of a latent's divergence from N(0, I), against the
      loss of one step.
    recent: How many steps an unknown task's latent is inferred from.
    network: A Keras model from a dictionary of inputs to [N, 2 * D]: the mean
      of each standardized change, then the log of its deviation.
    batch_size: The steps in an update.
    learning_rate: Adam's.
    seed: Fixes the first weights, the held-out episodes and the batches.
  """

  kind = 'dynamics'
  _input_settings = ('layout', 'history', 'latent_size')

  def __init__(
    self,
    *,
    layout: layouts.Layout | None = None,
    history: int = 10,
    latent_size: int = 1,
    kl_weight: float = 0.1,
    recent: int = 50,
    network: Any = None,
    batch_size: int = 256,
    learning_rate: float = 5e-4,
    seed: int | None = None,
  ) -> None:
    super().__init__(network=network, learning_rate=learning_rate, seed=seed)
    layouts.check(layout)
    self.layout = layout
    self._history = errors.whole_number('history', history, 0)
    self._latent_size = errors.whole_number('latent_size', latent_size, 0)
    self._kl_weight = errors.number('kl_weight', kl_weight, 0, 1e6)
    self._recent = errors.whole_number('recent', recent)
    self._batch_size = errors.whole_number('batch_size', batch_size)
    self._body = network
    self._simulator: simulator_lib.Simulator

  def fit(
    self,
    episodes: Episodes,
    *,
    steps: int = 5000,
    held_out: float = 0.1,
    progress: fitting.Progress | None = None,
  ) -> fitting.Metrics:
    """Trains the network and the known tasks' latents, from where they are.

    Args:
      episodes: With their task in the fact `task`, or in a column `latent`.
      steps: How many updates.
      held_out: The share of the episodes that is not trained on.
      progress: Is called with the share that is done, and the latest loss.

    Returns:
      For held-out episodes, if there are any, the mean Euclidean `error` one
      step ahead, and the `no_change_error` of predicting the same observation.
    """
    errors.whole_number('steps', steps)
    errors.number('held_out', held_out, 0, 0.9)
    windows = self._usable(windows_lib.of_real(episodes))
    if self._shapes:
      self._check_unsurprising(windows)
    else:
      self._build_for(windows)
    train, held = self._split(windows, held_out)
    for step in range(steps):
      rows = self._random.integers(len(train), size=self._batch_size)
      loss = self._learn(train[rows])
      if progress:
        progress((step + 1) / steps, {'loss': loss})
    if not len(held):
      return {}
    now = held._table.observations[held._frame]
    after = held._table.observations[held._frame + 1]
    predicted = vectors.flatten(self.predict(held).observations)
    return {
      name: float(np.linalg.norm(guess - after, axis=1).mean())
      for name, guess in (('error', predicted), ('no_change_error', now))
    }

  def predict(
    self, start: Any, actions: nest.Nest = None, *, latent: Any = None
  ) -> Prediction:
    """Rolls forward, with each prediction joining the history.

    Args:
      start: `Windows`; or observations [N, ...], which have no history.
      actions: [N, H, ...]. By default those of the windows.
      latent: [latent_size] or [N, latent_size]. By default that of a window's
        task, or `infer`'s if the model doesn't know the task.
    """
    self._check_fitted()
    simulator = self._simulator
    observation, context = simulator.start(start, latent)
    if actions is None and isinstance(start, Windows):
      actions = start.actions
    actions = simulator_lib.as_arrays('actions', actions)
    outer = {leaf.shape[:2] for leaf in nest.flatten(actions)}
    count = len(context.observation)
    shape = outer.pop() if len(outer) == 1 else ()
    if len(shape) < 2 or shape[0] != count or not shape[1]:
      raise errors.InputError(
        f'Pass actions [{count}, horizon, ...]: a sequence for each start.'
      )
    simulator.check(action=nest.map(lambda leaf: leaf[:, 0], actions))
    flat = simulator_lib.finite('actions', vectors.flatten(actions, 2))
    changes, deviations = simulator.roll(context, flat)
    return Prediction(
      simulator_lib.reached(observation, changes),
      vectors.unflatten(deviations, observation, np.float32),
    )

  def infer(self, windows: Windows) -> inference.Latent:
    """Returns the belief [N, latent_size] from the steps before each window."""
    if not isinstance(windows, Windows):
      raise errors.InputError(
        f'infer takes Windows, not a {type(windows).__name__}. Pass '
        'Windows(episodes).'
      )
    self._check_fitted()
    return self._simulator.infer(windows)

  @property
  def latents(self) -> dict[int, inference.Latent]:
    """The learned `mean` and `deviation` [latent_size] of each known task."""
    self._check_fitted()
    means = self.network.latent_mean.numpy()
    deviations = np.exp(self.network.latent_log_deviation.numpy())
    return {
      task: inference.Latent(means[row], deviations[row])
      for row, task in enumerate(self._found['tasks'])
    }

  def _tasks(self, windows: Windows) -> np.ndarray:
    return windows.task if self._latent_size else np.full(len(windows), UNKNOWN)

  def _usable(self, windows: Windows) -> Windows:
    """Leaves out the steps of unknown tasks, unless no task is known."""
    task = self._tasks(windows)
    known = task != UNKNOWN
    if self._shapes:
      self._check_tasks(task)
    if known.any() and not known.all():
      errors.warn(
        f'{(~known).sum():,} steps of unknown task (-1) are not trained on. '
        'To use them, give them a task.'
      )
      return windows[known]
    return windows

  def _split(self, windows: Windows, share: float) -> tuple[Windows, Windows]:
    """Returns the steps to train on, and those of held-out episodes.

    An episode's id decides, so that a later fit doesn't test on what an earlier
    one was trained on.
    """
    task = self._tasks(windows)
    source = windows._table.episodes.facts['source_id'][windows.episode]
    draws = hashing.uniform(self._found['salt'], source)
    held = (draws < share) | ((draws == draws.min()) & (share > 0))
    held &= draws < draws.max()
    # Every task needs some episode to learn its latent from.
    held &= ~np.isin(source, source[~np.isin(task, task[~held])])
    return windows[~held], windows[held]

  def _check_tasks(self, task: np.ndarray) -> None:
    tasks = self._found['tasks']
    new = np.setdiff1d(task, [UNKNOWN, *tasks]).tolist()
    if new or (tasks and (task == UNKNOWN).all()):
      raise errors.InputError(
        f'The first fit fixed the tasks as {tasks}, but these episodes have '
        f'{new or "none"}. Set their fact `task`, or fit a new model to all '
        'the episodes.'
      )

  def _spreads(self, windows: Windows) -> list[windows_lib.Spread]:
    """Returns those of observations, changes and actions, less the goal's."""
    table = windows._table
    spreads = list(table.spreads(windows._frame))
    if self.layout is not None:
      hidden = _set_by_goal(self.layout, table.frames.observation)
      for mean, deviation in spreads[:2]:
        mean[hidden] = deviation[hidden] = 0
    return spreads

  def _build_for(self, windows: Windows) -> None:
    frames, history = windows._table.frames, self._history
    now, change, action = self._spreads(windows)
    tasks = np.setdiff1d(self._tasks(windows), UNKNOWN).tolist()
    self._found = {
      'tasks': tasks,
      'salt': int(self._random.integers(2**31)),
      'observation': vectors.sizes('observation', frames.observation),
      'action': vectors.sizes('action', frames.action),
    }
    as_it_is = windows_lib.Spread(np.zeros(()), np.ones(()))
    inputs = {
      'observation': (now, now.mean.shape),
      'action': (action, action.mean.shape),
    }
    if history:
      inputs['past_changes'] = change, (history, *change.mean.shape)
      inputs['past_actions'] = action, (history, *action.mean.shape)
      inputs['past_mask'] = as_it_is, (history,)
    if tasks:
      inputs['latent'] = as_it_is, (self._latent_size,)
    for name, ((mean, deviation), _) in inputs.items():
      # Nothing is learned about a constant, so it is scaled to 0 for good.
      scale = np.where(deviation > 0, deviation, np.inf)
      self._scaling[f'center/{name}'] = mean.astype(np.float32)
      self._scaling[f'scale/{name}'] = scale.astype(np.float32)
    self._connect({name: shape for name, (_, shape) in inputs.items()})
    self.network.change_center.assign(change.mean.astype(np.float32))
    self.network.change_scale.assign(change.deviation.astype(np.float32))

  def _check_unsurprising(self, windows: Windows) -> None:
    """Refuses data that varies where the first fit saw a constant."""
    self._simulator.check_table(windows._table)
    constant = (
      np.isinf(self._scaling['scale/observation']),
      self.network.change_scale.numpy() == 0,
      np.isinf(self._scaling['scale/action']),
    )
    names = ('observation', "observation's change", 'action')
    for name, was, spread in zip(
      names, constant, self._spreads(windows), strict=True
    ):
      if (new := was & (spread.deviation > 0)).any():
        raise errors.InputError(
          f'Entry {new.argmax()} of the {name} was constant in the first fit, '
          "so the model can't learn it. Fit a new model to all the episodes."
        )

  def _connect(self, shapes: dict[str, tuple[int, ...]]) -> None:
    (size,), tasks = shapes['observation'], self._found['tasks']
    body = self._body
    if body is None:
      body = network_lib.default(shapes, size, self._random)
    self.network = network_lib.Network(
      body, size, len(tasks), self._latent_size
    )
    super()._connect(shapes)
    self._simulator = simulator_lib.Simulator(
      self._moments,
      self._found,
      history=self._history,
      tasks=tasks,
      latents=self.network.latent_mean,
      recent=self._recent,
      variables=self.network.weights,
    )

  def _inputs(self, context: rollouts.Context, action: Any) -> dict[str, Any]:
    fields = {**context._asdict(), 'action': action}
    return {name: fields[name] for name in self._shapes}

  def _moments(
    self, context: rollouts.Context, action: tf.Tensor
  ) -> tuple[tf.Tensor, tf.Tensor]:
    network = self.network
    mean, deviation = network(self._scaled(self._inputs(context, action)))
    scale = network.change_scale
    return network.change_center + scale * mean, scale * deviation

  def _learn(self, batch: Windows) -> float:
    table, frame, tasks = batch._table, batch._frame, self._found['tasks']
    noise = self._random.normal(size=(len(frame), self._latent_size))
    context = rollouts.stored(table, frame, self._history, noise)
    # With the whole history always in view, the network would read the task
    # from that, and ignore its latent.
    cut = self._random.integers(self._history + 1, size=(len(frame), 1))
    context.past_mask[np.arange(self._history) < cut] = 0
    targets: list[np.ndarray] = [table.changes(frame).astype(np.float32)]
    if tasks:
      targets.append(np.searchsorted(tasks, batch.task))
    return self._train(self._inputs(context, table.actions[frame]), *targets)

  def _loss(self, inputs: dict[str, tf.Tensor], *targets: tf.Tensor) -> Any:
    """Takes changes [N, D] and task rows [N]; the input `latent` is noise."""
    network, divergence = self.network, 0.0
    if 'latent' in inputs:
      center, log = (
        tf.gather(table, targets[1])
        for table in (network.latent_mean, network.latent_log_deviation)
      )
      inputs = {**inputs, 'latent': center + tf.exp(log) * inputs['latent']}
      terms = (tf.square(center) + tf.exp(2 * log) - 1) / 2 - log
      divergence = tf.reduce_mean(tf.reduce_sum(terms, axis=1))
    mean, deviation = network(inputs, training=True)
    change = tf.math.divide_no_nan(
      targets[0] - network.change_center, network.change_scale
    )
    losses = inference.negative_log_likelihood(change - mean, deviation)
    # A plain likelihood neglects the mean wherever the variance is high. This
    # is the remedy of Seitzer et al. 2022 (beta-NLL), with a mean weight of 1.
    weights = tf.stop_gradient(deviation)
    count = tf.reduce_sum(tf.sign(weights))
    losses *= tf.math.divide_no_nan(count * weights, tf.reduce_sum(weights))
    return (
      tf.reduce_mean(tf.reduce_sum(losses, axis=1))
      + self._kl_weight * divergence
    )

  def _settings(self) -> dict[str, Any]:
    return {
      'layout': view.saved_layout(self.layout),
      'history': self._history,
      'latent_size': self._latent_size,
      'kl_weight': self._kl_weight,
      'recent': self._recent,
      'batch_size': self._batch_size,
    }

  def _own_code(self) -> dict[str, Any]:
    return {'layout': self.layout}

  @classmethod
  def _from_settings(
    cls, settings: dict[str, Any], given: dict[str, Any]
  ) -> 'Dynamics':
    if 'layout' not in given:
      given = {**given, 'layout': view.restore_layout(settings['layout'])}
    return cls(**{**settings, **given})


def _set_by_goal(layout: layouts.Layout, like: nest.Nest) -> np.ndarray:
  """Returns [D]: the entries in which all observations agree, given a goal."""
  random, count = np.random.default_rng(0), 64

  def varied(leaf: np.ndarray) -> np.ndarray:
    rows = random.uniform(1, 100, (count, *leaf.shape[1:]))
    return rows > 50 if leaf.dtype == bool else rows.astype(leaf.dtype)

  rows = nest.map(varied, like)
  goal = nest.take(values.convert(layout.desired(rows)), np.zeros(count, int))
  flat = vectors.flatten(layouts.set_goal(layout, rows, goal))
  return np.all(flat == flat[0], axis=0)


def check_precision(model: Dynamics) -> None:
  """Refuses to plan, in float32, where that can't show a step's change."""
  center = np.abs(model._scaling['center/observation'])
  change = model.network.change_scale.numpy()
  if (coarse := (change > 0) & (10 * np.spacing(center) > change)).any():
    entry = coarse.argmax()
    raise errors.InputError(
      f'Entry {entry} of the observation is about {center[entry]:.3g}, so that '
      f"float32 can't show its changes of about {change[entry]:.2g}. Subtract "
      'an origin from it and from the goals, and fit a new model.'
    )


def resolve(
  model: Any,
  layout: layouts.Layout | None,
  observation: nest.Nest,
  action: nest.Nest,
) -> tuple[simulator_lib.Simulator, layouts.Layout | None]:
  """Returns the simulator of a user's model, and the layout to use with it.

  Args:
    model: A fitted `Dynamics`, whose later fits the simulator follows; or a
      function.
    layout: The user's, or None for the model's.
    observation: A `like` of `vectors`.
    action: The same.
  """
  if isinstance(model, Dynamics):
    model._check_fitted()
    model._simulator.check(observation=observation, action=action)
    return model._simulator, model.layout if layout is None else layout
  if not callable(model) or isinstance(model, models.Model | type):
    raise errors.InputError(
      'model must be a fitted Dynamics, or a function from observations and '
      f'actions to next observations; got {model!r:.80}.'
    )
  return simulator_lib.known(model, observation, action), layout
