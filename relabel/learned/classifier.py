"""Goal classifiers as rewards, after VICE (Fu et al. 2018)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.goals import layouts
from relabel.goals import steps as steps_lib
from relabel.learned import (
  calibration,
  fitting,
  models,
  networks,
  pools,
  reward,
  sampler,
)
from relabel.learned import view as view_lib

# Held-out metrics are taken on at most this many rows of a class and a goal.
_JUDGED = 20_000
# The inputs are scaled by this many rows of a class.
_SCALING_ROWS = 512
# A draw from a buffer that misses a goal is repeated this many times as large.
_GROWTH = (1, 4, 16, 64)


class GoalClassifier(reward.LearnedReward):
  """Learns what success looks like, and rewards the steps that lead to it.

  A step is judged by the observation of frame t + 1. Examples of success are
  the positives, and whatever the agent has done the negatives.

  Args:
    layout: Makes it goal-conditioned: it sees the achieved and the desired
      goal, joined along their last axis, and positives are (goal, goal) pairs.
      A goal of several arrays is joined part by part.
    keys: The fields of the observation that it sees; by default all.
    columns: The entries that it sees of the last axis of the one array, or of
      a goal of one array; by default all.
    use_action: Whether it also sees the action of frame t. Every pool is then a
      pair (observations, actions).
    goal_index: The key or column of the observation that says which goal is
      being pursued. Each has examples, negatives and a network of its own.
    num_goals: How many of those there are.
    discretize: Maps observations [N, ...] to cells [N, ...]. The first state
      met in each cell becomes a positive, and is never a negative.
    output: The reward: 'logit', 'probability' or 'softplus'.
    threshold: The least probability that is a success. With None, nothing is.
      By default it is 0.5, and a success ends no copy of `Hindsight`. A success
      does end one once you give a number or call `calibrate`.
    network: A Keras model from a dictionary of inputs to logits [N]; with
      `goal_index`, a list of them. The inputs are named `observation` (or
      `observation/KEY`) or `goals` (or `goals/PART`), and `action`.
    batch_size: The rows of each class, and each goal index, in an update.
    learning_rate: Adam's.
    mixup_alpha: Mixup draws its weights from Beta(alpha, alpha); 0 for none.
    seed: Fixes the first weights, the held-out data and the batches.
  """

  kind = 'goal_classifier'
  _input_settings = (
    *('layout', 'keys', 'columns'),
    *('use_action', 'goal_index', 'num_goals'),
  )

  def __init__(
    self,
    *,
    layout: layouts.Layout | None = None,
    keys: Iterable[str] | None = None,
    columns: Iterable[int] | None = None,
    use_action: bool = False,
    goal_index: str | int | None = None,
    num_goals: int | None = None,
    discretize: sampler.Discretize | None = None,
    output: str = 'logit',
    threshold: reward.Threshold = 'default',
    network: Any = None,
    batch_size: int = 128,
    learning_rate: float = 1e-4,
    mixup_alpha: float = 1.0,
    seed: int | None = None,
  ) -> None:
    self._view = view_lib.View(
      layout, keys, columns, use_action, goal_index, num_goals
    )
    if goal_index is not None and network is not None:
      network = _PerGoal.checked(network, self._view.num_goals)
    super().__init__(
      output=output,
      threshold=threshold,
      network=network,
      learning_rate=learning_rate,
      seed=seed,
    )
    self._batch_size = errors.whole_number('batch_size', batch_size)
    self._alpha = errors.number('mixup_alpha', mixup_alpha, 0, 1e6)
    self._discretize = discretize
    self._sampler = sampler.Sampler(self._view, discretize, self._random)

  def fit(
    self,
    episodes: Episodes | None,
    examples: Any = None,
    *,
    negatives: Any = None,
    steps: int = 2000,
    held_out: float = 0.1,
    progress: fitting.Progress | None = None,
  ) -> fitting.Metrics:
    """Trains on from the present weights, and judges the result.

    Args:
      episodes: Their steps are the negatives. May be None with `negatives`.
      examples: Observations of success [N, ...]; with `goal_index`, a list of
        such pools. With a layout, their achieved goals make the positive pairs;
        by default the negatives' desired goals do.
      negatives: Observations [N, ...] to use in place of the episodes' steps.
      steps: How many updates.
      held_out: The share of the episodes, and of each pool's rows, that is not
        trained on.
      progress: Is called with the share that is done, and the latest loss.

    Returns:
      `loss`, `accuracy` and `auc` on the held-out data, if there is any. With
      `goal_index`, their means over the goals that have some.
    """
    errors.whole_number('steps', steps)
    if not isinstance(episodes, Episodes | None):
      raise errors.InputError(
        f'fit takes Episodes, not a {type(episodes).__name__}. To train from a '
        'replay buffer, call update.'
      )
    explicit = self._negatives(episodes, negatives)
    positives, held_positives = zip(
      *[self._split(x, held_out) for x in self._sampler.examples(examples)],
      strict=True,
    )
    if episodes is not None:
      parts = fitting.split(episodes, held_out, self._random)
      train, held = map(pools.of_episodes, parts)
      self._sampler.meet(train)
    if explicit is not None:
      train, held = self._split(explicit, held_out)
    classes = self._sampler.classes(positives, train)
    self._sampler.check(
      classes,
      'the training data',
      'Add some'
      + (f', or pass {errors.option("held_out=0")}' if held.size else ''),
    )
    for step in range(steps):
      loss = self._learn(classes)
      if progress:
        progress((step + 1) / steps, {'loss': loss})
    return self._judge(self._sampler.classes(held_positives, held))

  def update(
    self,
    replay: Any,
    examples: Any = None,
    *,
    negatives: Any = None,
    steps: int = 1,
  ) -> float:
    """Trains on while an agent does, with nothing held out.

    Args:
      replay: A replay buffer, of which only the drawn steps are read, under
        their stored goals; or `Episodes`.
      examples: As for `fit`.
      negatives: As for `fit`.
      steps: How many updates.

    Returns:
      The loss of the last.
    """
    errors.whole_number('steps', steps)
    explicit = self._negatives(replay, negatives)
    positives = self._sampler.examples(examples)
    live = not isinstance(replay, Episodes | None)
    each = pools.UPDATES_A_DRAW if live else steps
    for done in range(0, steps, each):
      count = min(each, steps - done)
      size = count * self._batch_size * self._view.num_goals
      for growth in _GROWTH if live and explicit is None else (1,):
        pool, where = explicit, 'the data'
        if live:
          pool = pools.of_buffer(replay, growth * size, self._random)
        elif replay is not None:
          pool = pools.of_episodes(replay)
        assert pool is not None
        if replay is not None:
          self._sampler.meet(pool)
        if explicit is not None:
          pool = explicit
        elif live:
          where = f'{pool.size:,} steps drawn from the buffer'
        classes = self._sampler.classes(positives, pool)
        if all(each.negatives.size for each in classes):
          break
      self._sampler.check(classes, where, 'Collect some first')
      for _ in range(count):
        loss = self._learn(classes)
    return loss

  def calibrate(
    self,
    episodes: Episodes,
    *,
    precision: float,
    success: Any = None,
    layout: layouts.Layout | None = None,
  ) -> calibration.Calibration:
    """Sets the threshold to the lowest one that reaches a precision.

    Args:
      episodes: Steps whose outcome is known, best not those it was fitted to.
      precision: The least share of the accepted steps that must be successes.
      success: Says which steps succeeded: a reward, or a label for each frame
        or each step, with NaN for unknown. By default the episodes' success
        flags do, or else the higher of exactly two stored rewards.
      layout: Where that reward finds the goals; by default the classifier's.

    Returns:
      The `threshold`, and its `precision` and `recall` on these steps.

    Raises:
      InputError: If no threshold reaches the precision. The old one then stays.
    """
    precision = errors.number('precision', precision, 0, 1)
    steps, succeeded = calibration.outcomes(
      episodes, success, self._view.layout if layout is None else layout
    )
    probability = reward.probability(self.logits(steps))
    result = calibration.choose(probability, succeeded, precision)
    self._set_threshold(result.threshold)
    return result

  def _score(self, piece: steps_lib.Steps) -> np.ndarray:
    logits = super()._score(piece)
    if self._view.goal_index is None:
      return logits
    return logits[np.arange(len(piece)), self._view.index(piece.observation(0))]

  def _negatives(self, replay: Any, negatives: Any) -> pools.Pool | None:
    if negatives is not None:
      if replay is None and self._discretize is not None:
        raise errors.InputError(
          'discretize finds first states in the replay data. Pass some.'
        )
      return pools.of_arrays('negatives', negatives, self._view.use_action)
    if replay is None:
      raise errors.InputError(
        'The classifier has no negatives. Pass replay data, or negatives.'
      )
    return None

  def _split(self, pool: Any, share: float) -> tuple[Any, Any]:
    if pool is None:
      return None, None
    held = fitting.held_out(pool.before, share, self._random)
    return pool.select(~held), pool.select(held)

  def _learn(self, classes: Sequence[sampler.Classes]) -> float:
    if not self._shapes:
      rows = -(-_SCALING_ROWS // len(classes))
      self._build(self._sampler.batch(classes, rows)[0])
    inputs, labels = self._sampler.batch(classes, self._batch_size)
    if not self._alpha:
      return self._train(inputs, labels)
    mixing = sampler.draw_mixup(
      len(classes), 2 * self._batch_size, self._alpha, self._random
    )
    return self._train(inputs, labels, *mixing)

  def _judge(self, classes: Sequence[sampler.Classes]) -> fitting.Metrics:
    def logits(goal: int, pool: pools.Pool, inputs_of: Any) -> np.ndarray:
      pool = pool.select(self._random.permutation(pool.size)[:_JUDGED])
      parts = [
        self._predict(inputs_of(piece)).reshape(piece.size, -1)[:, goal]
        for piece in pool.pieces(self._piece_size())
      ]
      return np.concatenate([np.zeros(0), *parts])

    found = []
    for goal, (examples, negatives) in enumerate(classes):
      positive = logits(
        goal,
        negatives if examples is None else examples,
        lambda x, own=examples is None: self._sampler.positive_inputs(x, own),
      )
      negative = logits(
        goal, negatives, lambda x: self._view.inputs(*x.gather())
      )
      if metrics := fitting.metrics(positive, negative):
        found.append(metrics)
    names = found[0] if found else ()
    return {name: float(np.mean([m[name] for m in found])) for name in names}

  def _inputs(self, steps: steps_lib.Steps) -> models.Inputs:
    view = self._view
    return view.inputs(
      None if view.layout is None else steps.observation(0),
      steps.action if view.use_action else (),
      steps.observation(1),
    )

  def _default_network(self, shapes: networks.Shapes) -> Any:
    each = [
      networks.default(shapes, self._random)
      for _ in range(self._view.num_goals)
    ]
    return each[0] if self._view.goal_index is None else _PerGoal(each)

  def _networks(self) -> Sequence[Any]:
    return (
      [self.network] if self._view.goal_index is None else self.network.each
    )

  def _outputs(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
    """Returns logits [N]; with `goal_index`, [N, num_goals]."""
    each = [reward.one_logit(net, inputs, False) for net in self._networks()]
    return each[0] if self._view.goal_index is None else tf.stack(each, axis=1)

  def _loss(self, inputs: dict[str, tf.Tensor], *targets: tf.Tensor) -> Any:
    labels, *mixing = targets
    if mixing:
      inputs, labels = sampler.mixup((inputs, labels), *mixing)
    size, logits = 2 * self._batch_size, []
    for goal, network in enumerate(self._networks()):
      own = {k: x[goal * size : (goal + 1) * size] for k, x in inputs.items()}
      logits.append(reward.one_logit(network, own, True))
    return tf.reduce_mean(
      tf.nn.sigmoid_cross_entropy_with_logits(labels, tf.concat(logits, 0))
    )

  def _settings(self) -> dict[str, Any]:
    return {
      **super()._settings(),
      **self._view.settings(),
      'batch_size': self._batch_size,
      'mixup_alpha': self._alpha,
      'discretize': None if self._discretize is None else 'own',
    }

  def _own_code(self) -> dict[str, Any]:
    return {'layout': self._view.layout, 'discretize': self._discretize}

  @classmethod
  def _from_settings(
    cls, settings: dict[str, Any], given: dict[str, Any]
  ) -> models.Model:
    if settings['discretize'] is not None and 'discretize' not in given:
      raise errors.InputError(
        'The model was saved with a discretize of your own, whose code is not '
        'in the file. In Python, pass it: learned.load(..., discretize=...); '
        'or None, if the model will only score.'
      )
    if given.get('layout') is None:
      given = {**given, 'layout': view_lib.restore_layout(settings['layout'])}
    return super()._from_settings(settings, given)


class _PerGoal(tf.keras.layers.Layer):
  """Holds the weights of one network for each goal index."""

  def __init__(self, each: Sequence[Any]) -> None:
    super().__init__()
    self.each = list(each)

  @classmethod
  def checked(cls, each: Any, count: int) -> '_PerGoal':
    if (
      not isinstance(each, list | tuple)
      or len(each) != count
      or not all(isinstance(x, tf.keras.layers.Layer) for x in each)
    ):
      raise errors.InputError(
        f'With goal_index, network must be a list of {count} Keras models.'
      )
    return cls(each)
