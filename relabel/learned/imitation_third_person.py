"""Third-person imitation (Stadie et al. 2017), as a reward.

frame t     -> encoder -+-> class head  -> expert?
frame t + 3 -> encoder -+
frame t     -> encoder -> reversal -> domain head -> the expert's domain?
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import steps as steps_lib
from relabel.learned import (
  augmentation,
  averaging,
  fitting,
  imitation,
  models,
  networks,
  pools,
  reward,
)

__all__ = ['ThirdPersonDiscriminator']

# For expert successes, expert failures and novice episodes, in that order.
_CLASSES = np.array([1, 0, 0], np.float32)
_DOMAINS = np.array([1, 1, 0], np.float32)
_SCALING_PAIRS = 256
_FEATURES = 8
_WIDTH = 64
# The pairs of one kind: of episodes, or drawn from a buffer.
_Kind = steps_lib.Steps | pools.Pool


class ThirdPersonDiscriminator(reward.LearnedReward):
  """Rewards steps that look like an expert's, who was seen in another domain.

  Step t is scored on the frames t and t + `gap`, the latter clipped to the
  episode. No step is a success. It scores with the average of its weights over
  about the last 500 updates, so the reward changes slowly as it is refitted.

  Args:
    images: The column that it sees: 'extras/KEY', 'observation' or
      'observation/KEY'.
    gap: The steps between the frames of a pair.
    output: The reward: 'softplus', which is -log(1 - probability of "expert"),
      'logit' or 'probability'.
    domain_weight: The encoder gets minus this times the gradient of the domain
      loss. With 0, the domain head only measures what the features give away.
    augment: Whether each pair of pictures is trained on from a random viewpoint
      and in random colours. Without that, the class head learns to reject all
      of the novice's domain. It has no effect on vectors.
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
    output: str = 'softplus',
    domain_weight: float = 0.2,
    augment: bool = True,
    network: Any = None,
    batch_size: int = 64,
    learning_rate: float = 2e-3,
    seed: int | None = None,
  ) -> None:
    super().__init__(
      output=output,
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
    self._augment = bool(augment)
    self._batch_size = errors.whole_number('batch_size', batch_size)
    self._encoder = network
    self._average: averaging.Average | None = None

  def fit(
    self,
    episodes: Episodes,
    expert: Episodes,
    failures: Episodes,
    *,
    steps: int = 200,
    held_out: float = 0.1,
    progress: fitting.Progress | None = None,
  ) -> fitting.Metrics:
    """Trains on from the present weights.

    Each pair of a batch is as likely to come from one of the three sets of
    episodes as from another, whatever their sizes.

    Args:
      episodes: The novice's, in the novice's domain.
      expert: Successes, in the expert's domain. Only they are of class
        "expert".
      failures: Failures, in the expert's domain.
      steps: How many updates. The default suits one round of `imitate`; a
        single fit needs a few thousand.
      held_out: The share of the episodes of each kind that is not trained on.
      progress: Is called with the share that is done, and the latest loss.

    Returns:
      `loss`, `accuracy` and `auc` on the held-out episodes, if there are any,
      and the same for the domain head, as `domain_loss` and so on.
    """
    errors.whole_number('steps', steps)
    train, held = self._split(
      held_out, expert=expert, failure=failures, novice=episodes
    )
    self._learn(train[:2], [train[2]] * steps, progress, steps)
    return self._metrics(held)

  def update(
    self, replay: Any, expert: Episodes, failures: Episodes, *, steps: int = 1
  ) -> float:
    """Trains on while an agent does, with nothing held out.

    Args:
      replay: The novice's uniform buffer or `HindsightReplayBuffer`, of which
        only the drawn frames are read, as they are stored; or `Episodes`.
      expert: As for `fit`.
      failures: As for `fit`.
      steps: How many updates.

    Returns:
      The loss of the last.
    """
    errors.whole_number('steps', steps)
    shown, _ = self._split(0, expert=expert, failure=failures)
    novices: Iterable[_Kind]
    if isinstance(replay, Episodes):
      novices = [*self._split(0, novice=replay)[0]] * steps
    else:
      scaling = 0 if self._shapes else _SCALING_PAIRS
      novices = pools.for_updates(
        replay, steps, self._batch_size, scaling, self._random, self._gap
      )
    return self._learn(shown, novices, None, steps)

  def _split(
    self, share: float, **kinds: Episodes
  ) -> tuple[Sequence[steps_lib.Steps], Sequence[steps_lib.Steps]]:
    """Returns the steps of each kind to train on, and the held-out ones."""
    parts = [
      imitation.split_steps(name, each, share, self._random)
      for name, each in kinds.items()
    ]
    return [train for train, _ in parts], [held for _, held in parts]

  def _scale_by(self, kinds: Sequence[_Kind]) -> None:
    if not self._shapes:
      sample = self._gather(kinds, self._draw(kinds, [_SCALING_PAIRS] * 3))
      # The encoder is shared, so both frames get the same scaling.
      both = np.concatenate(list(sample.values()))
      self._build(dict.fromkeys(sample, both))
      if self._augment and both.ndim not in (2, 4):
        errors.warn(
          f'{self._images} has the shape {both.shape[1:]}, so it is neither '
          'augmented nor convolved. Give pictures as [height, width, channels].'
        )

  def _draw(
    self, kinds: Sequence[_Kind], counts: Iterable[int]
  ) -> list[np.ndarray]:
    """Returns so many random rows of each kind."""
    sizes = (k.size if isinstance(k, pools.Pool) else len(k) for k in kinds)
    return [
      self._random.integers(size, size=count)
      for size, count in zip(sizes, counts, strict=True)
    ]

  def _learn(
    self,
    shown: Sequence[_Kind],
    novices: Iterable[_Kind],
    progress: fitting.Progress | None,
    steps: int,
  ) -> float:
    """Takes `steps` updates, and returns the loss of the last.

    Args:
      shown: The successes and the failures in the expert's domain.
      novices: For each update, the novice's pairs to draw from.
      progress: As for `fit`.
      steps: The length of `novices`.
    """
    rest = iter(novices)
    first = next(rest)
    self._scale_by([*shown, first])
    if self._average is None:
      self._average = averaging.Average(self.network.weights)
    with self._average.training():
      for done, novice in enumerate(itertools.chain([first], rest), 1):
        loss = self._learn_batch([*shown, novice])
        self._average.add()
        if progress:
          progress(done / steps, {'loss': loss})
    return loss

  def _learn_batch(self, kinds: Sequence[_Kind]) -> float:
    """Takes one update on random pairs, with each kind equally likely."""
    counts = self._random.multinomial(self._batch_size, [1 / 3] * 3)
    rows = self._draw(kinds, counts)
    targets: list[np.ndarray] = [
      _CLASSES.repeat(counts),
      _DOMAINS.repeat(counts),
    ]
    if self._augment and networks.is_image(self._shapes['first']):
      targets.append(self._random.integers(2**63, size=2))
    return self._train(self._gather(kinds, rows), *targets)

  def _gather(
    self, kinds: Sequence[_Kind], rows: Sequence[np.ndarray]
  ) -> models.Inputs:
    return imitation.join(
      [
        self._pairs(kind, chosen)
        for kind, chosen in zip(kinds, rows, strict=True)
        if len(chosen)
      ]
    )

  def _pairs(self, kind: _Kind, rows: np.ndarray) -> models.Inputs:
    if isinstance(kind, steps_lib.Steps):
      return self._inputs(steps_lib.select(kind, rows))
    first, _, second = kind.select(rows).gather()
    return {
      'first': self._column({'observation': first}),
      'second': self._column({'observation': second}),
    }

  def _metrics(self, kinds: Sequence[steps_lib.Steps]) -> fitting.Metrics:
    classes = [self.logits(steps) for steps in kinds]
    domains = [self._domain_logits(steps) for steps in kinds]
    domain = fitting.metrics(np.concatenate(domains[:2]), domains[2])
    return {
      **fitting.metrics(classes[0], np.concatenate(classes[1:])),
      **{f'domain_{name}': value for name, value in domain.items()},
    }

  def _domain_logits(self, steps: steps_lib.Steps) -> np.ndarray:
    parts = [np.zeros(0, np.float32)]
    for piece in reward.pieces(steps, self._piece_size()):
      inputs = self._inputs(piece)
      parts.append(self.network(self._scaled(self._tensors(inputs)))[1].numpy())
    return np.concatenate(parts)

  def _inputs(self, steps: steps_lib.Steps) -> models.Inputs:
    return {
      'first': self._frames(steps, 0),
      'second': self._frames(steps, self._gap),
    }

  def _frames(self, steps: steps_lib.Steps, offset: int) -> np.ndarray:
    field = self._images.partition('/')[0]
    return self._column({field: getattr(steps, field)(offset)})

  def _column(self, fields: nest.Nest) -> np.ndarray:
    columns = nest.named(fields)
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
    """Returns the sum of the cross-entropies for classes and domains [N].

    A third target is the seed of an augmentation.
    """
    if len(targets) > 2:
      inputs = augmentation.recaptured(inputs, targets[2])
    heads = self.network(inputs, training=True)
    return sum(
      tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
      for labels, logits in zip(targets[:2], heads, strict=True)
    )

  def _settings(self) -> dict[str, Any]:
    return {
      'images': self._images,
      'gap': self._gap,
      'output': self._output,
      'domain_weight': self._domain_weight,
      'augment': self._augment,
      'batch_size': self._batch_size,
    }

  @classmethod
  def _from_settings(
    cls, settings: dict[str, Any], given: dict[str, Any]
  ) -> models.Model:
    # A file that lacks one of these settings was made with the value here.
    implied = {'augment': False, 'output': 'probability'}
    return super()._from_settings({**implied, **settings}, given)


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
