"""Third-person imitation (Stadie et al. 2017), as a reward.

frame t     -> encoder -+-> class head  -> expert?
frame t + 3 -> encoder -+
frame t     -> encoder -> reversal -> domain head -> the expert's domain?
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import steps as steps_lib
from relabel.learned import fitting, imitation, models, networks, reward

__all__ = ['ThirdPersonDiscriminator']

# For expert successes, expert failures and novice episodes, in that order.
_CLASSES = np.array([1, 0, 0], np.float32)
_DOMAINS = np.array([1, 1, 0], np.float32)
_SCALING_PAIRS = 256
_FEATURES = 8
_WIDTH = 64


class ThirdPersonDiscriminator(reward.LearnedReward):
  """Rewards steps that look like an expert's, who was seen in another domain.

  The reward of step t is the probability of "expert" for the frames t and
  t + `gap`, the latter clipped to the episode. No step is a success.

  Args:
    images: The column that it sees: 'extras/KEY', 'observation' or
      'observation/KEY'.
    gap: The steps between the frames of a pair.
    domain_weight: The encoder gets minus this times the gradient of the domain
      loss. With 0, the domain head only measures what the features give away.
    network: The encoder, a Keras model from `{'image': [N, ...]}` to features
      [N, F].
    batch_size: The pairs in an update.
    learning_rate: Adam's.
    seed: Fixes the first weights, the held-out episodes and the batches.
  """

  kind = 'third_person_discriminator'
  _input_settings = ('images', 'gap')

  def __init__(
    self,
    *,
    images: str = 'extras/image',
    gap: int = 3,
    domain_weight: float = 0.2,
    network: Any = None,
    batch_size: int = 32,
    learning_rate: float = 1e-3,
    seed: int | None = None,
  ) -> None:
    super().__init__(
      output='probability',
      threshold=None,
      network=network,
      learning_rate=learning_rate,
      seed=seed,
    )
    if not isinstance(images, str) or not (
      images == 'observation' or images.startswith(('extras/', 'observation/'))
    ):
      raise errors.InputError(
        "images must be 'extras/KEY', 'observation' or 'observation/KEY'; got "
        f'{images!r:.80}.'
      )
    self._images = images
    self._gap = errors.whole_number('gap', gap)
    self._domain_weight = errors.number('domain_weight', domain_weight, 0, 1e6)
    self._batch_size = errors.whole_number('batch_size', batch_size)
    self._encoder = network

  def fit(
    self,
    episodes: Episodes,
    expert: Episodes,
    failures: Episodes,
    *,
    epochs: int = 2,
    held_out: float = 0.1,
    progress: fitting.Progress | None = None,
  ) -> fitting.Metrics:
    """Trains on from the present weights.

    Args:
      episodes: The novice's, in the novice's domain.
      expert: Successes, in the expert's domain. Only they are of class
        "expert".
      failures: Failures, in the expert's domain.
      epochs: How often each pair is trained on.
      held_out: The share of the episodes of each kind that is not trained on.
      progress: Is called with the share that is done, and the latest loss.

    Returns:
      `loss`, `accuracy` and `auc` on the held-out episodes, if there are any,
      and the same for the domain head, as `domain_loss` and so on.
    """
    errors.whole_number('epochs', epochs)
    batch_size = self._batch_size
    kinds = {'expert': expert, 'failure': failures, 'novice': episodes}
    train, held = zip(
      *(
        imitation.split_steps(name, each, held_out, self._random)
        for name, each in kinds.items()
      ),
      strict=True,
    )
    sizes = [len(steps) for steps in train]
    rows = [self._random.integers(size, size=_SCALING_PAIRS) for size in sizes]
    sample = self._gather(train, rows)
    # The encoder is shared, so both frames get the same scaling.
    both = np.concatenate(list(sample.values()))
    self._build(dict.fromkeys(sample, both))
    starts = np.cumsum([0, *sizes])
    batches = math.ceil(starts[-1] / batch_size)
    for epoch in range(epochs):
      order = self._random.permutation(starts[-1])
      for batch in range(batches):
        pairs = np.sort(order[batch * batch_size :][:batch_size])
        kind = starts.searchsorted(pairs, 'right') - 1
        rows = [pairs[kind == k] - starts[k] for k in range(len(train))]
        loss = self._train(
          self._gather(train, rows), _CLASSES[kind], _DOMAINS[kind]
        )
        if progress:
          progress((epoch + (batch + 1) / batches) / epochs, {'loss': loss})
    return self._metrics(held)

  def _gather(
    self, kinds: Sequence[steps_lib.Steps], rows: Sequence[np.ndarray]
  ) -> models.Inputs:
    return imitation.join(
      [
        self._inputs(steps_lib.select(steps, chosen))
        for steps, chosen in zip(kinds, rows, strict=True)
        if len(chosen)
      ]
    )

  def _metrics(self, kinds: Sequence[steps_lib.Steps]) -> fitting.Metrics:
    classes = [self.logits(steps) for steps in kinds]
    domains = [self._domain_logits(steps) for steps in kinds]
    domain = fitting.metrics(np.concatenate(domains[:2]), domains[2])
    return {
      **fitting.metrics(classes[0], np.concatenate(classes[1:])),
      **{f'domain_{name}': value for name, value in domain.items()},
    }

  def _domain_logits(self, steps: steps_lib.Steps) -> np.ndarray:
    size, parts = self._piece_size(), [np.zeros(0, np.float32)]
    for start in range(0, len(steps), size):
      inputs = self._inputs(steps_lib.select(steps, slice(start, start + size)))
      parts.append(self.network(self._scaled(self._tensors(inputs)))[1].numpy())
    return np.concatenate(parts)

  def _inputs(self, steps: steps_lib.Steps) -> models.Inputs:
    return {
      'first': self._frames(steps, 0),
      'second': self._frames(steps, self._gap),
    }

  def _frames(self, steps: steps_lib.Steps, offset: int) -> np.ndarray:
    field = self._images.partition('/')[0]
    columns = nest.named({field: getattr(steps, field)(offset)})
    if self._images not in columns:
      raise errors.InputError(
        f'These steps have no column {self._images!r}, only '
        f'{list(columns) or "the fields of a Trajectory"}. Add it, or name '
        'another as `images`. Replay buffers keep no extras.'
      )
    rows = columns[self._images]
    return rows[:, None] if rows.ndim == 1 else rows

  def _connect(self, shapes: dict[str, tuple[int, ...]]) -> None:
    encoder = self._encoder
    if encoder is None:
      body = networks.default(
        {'image': shapes['first']}, self._random, hidden=(), outputs=_FEATURES
      )
      # Unbounded features let the domain head saturate, and its gradient die.
      bound = tf.keras.layers.LayerNormalization(center=False, scale=False)
      encoder = tf.keras.Model(body.input, bound(body.output))
    self.network = _Network(encoder, self._domain_weight, self._random)
    super()._connect(shapes)

  def _logits(self, inputs: dict[str, tf.Tensor], training: bool) -> tf.Tensor:
    return self.network(inputs, training=training)[0]

  def _loss(self, inputs: dict[str, tf.Tensor], *targets: tf.Tensor) -> Any:
    """Returns the sum of the cross-entropies for classes and domains [N]."""
    heads = self.network(inputs, training=True)
    return sum(
      tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
      for labels, logits in zip(targets, heads, strict=True)
    )

  def _settings(self) -> dict[str, Any]:
    return {
      'images': self._images,
      'gap': self._gap,
      'domain_weight': self._domain_weight,
      'batch_size': self._batch_size,
    }


class _Network(tf.keras.Model):
  """From pairs of frames to the logits [N] of their class and their domain."""

  def __init__(
    self, encoder: Any, domain_weight: float, random: np.random.Generator
  ) -> None:
    super().__init__()
    self.encoder = encoder
    self.class_head, self.domain_head = (
      tf.keras.Sequential(
        [networks.dense(_WIDTH, random, 'relu'), networks.dense(1, random)]
      )
      for _ in range(2)
    )
    self._domain_weight = domain_weight

  def call(
    self, inputs: dict[str, tf.Tensor], training: bool = False
  ) -> tuple[tf.Tensor, tf.Tensor]:
    frames = tf.concat([inputs['first'], inputs['second']], axis=0)
    features = self.encoder({'image': frames}, training=training)
    if not tf.is_tensor(features) or features.shape.rank != 2:
      raise errors.InputError(
        "The encoder must map {'image': [N, ...]} to features [N, F]. End it "
        'with Flatten or Dense.'
      )
    first, second = tf.split(features, 2)
    return (
      self.class_head(tf.concat([first, second], axis=1))[:, 0],
      self.domain_head(_reverse_gradient(first, self._domain_weight))[:, 0],
    )


def _reverse_gradient(features: tf.Tensor, weight: float) -> tf.Tensor:
  """Returns `features`, through which gradients flow times minus `weight`."""
  fixed = tf.stop_gradient(features)
  return fixed - weight * (features - fixed)
