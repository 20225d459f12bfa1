"""`LearnedReward`: a model with one logit for each step, as a reward."""

import abc
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.goals import source as source_lib
from relabel.goals import steps as steps_lib
from relabel.learned import models

_OUTPUTS = {
  'logit': lambda logit: logit,
  'probability': lambda logit: np.exp(-np.logaddexp(0, -logit)),
  'softplus': lambda logit: np.logaddexp(0, logit),  # -log(1 - probability)
}
# Says only which class is likelier, and nothing of a task's tolerance.
DEFAULT_THRESHOLD = 0.5
Threshold = float | Literal['default'] | None


class LearnedReward(models.Model):
  """Scores `Steps` with the network's weights as they are at each call.

  Args:
    output: The reward: 'logit', 'probability', or 'softplus', which is
      -log(1 - probability).
    threshold: The least probability that is a success. With None, nothing is.
      'default' is 0.5, as a value that nobody has chosen; see `terminates`.
    **options: Those of `Model`.
  """

  # Tells the audit that stored rewards are no test of this one.
  learned = True
  _gives_logits = True

  def __init__(
    self, *, output: str, threshold: Threshold, **options: Any
  ) -> None:
    super().__init__(**options)
    if not isinstance(output, str) or output not in _OUTPUTS:
      raise errors.InputError(
        f'output must be one of {", ".join(_OUTPUTS)}; got {output!r}.'
      )
    self._output = output
    self._set_threshold(threshold)

  def _set_threshold(self, threshold: Threshold) -> None:
    default = isinstance(threshold, str) and threshold == 'default'
    value = DEFAULT_THRESHOLD if default else threshold
    self._threshold = (
      None if value is None else errors.number('threshold', value, 0, 1)
    )
    self._default_threshold = default

  @property
  def threshold(self) -> float | None:
    """The least probability that is a success; None if nothing is one."""
    return self._threshold

  @property
  def terminates(self) -> bool:
    """Whether a success ends a copy, unless `Hindsight` is told `terminate`.

    It does once a threshold has been given or calibrated. At the default, a
    classifier finds successes well outside a task's tolerance.
    """
    return self._threshold is not None and not self._default_threshold

  def __call__(self, steps: steps_lib.Steps) -> tuple[np.ndarray, np.ndarray]:
    logits = self.logits(steps)
    limit = math.inf if self._threshold is None else self._threshold
    return _OUTPUTS[self._output](logits), probability(logits) >= limit

  def logits(self, steps: Episodes | steps_lib.Steps) -> np.ndarray:
    """Returns float32 [N]. The inputs are gathered a piece at a time.

    Args:
      steps: `Steps`; or `Episodes`, for all their steps in order, but those
        into a filler boundary.
    """
    if isinstance(steps, Episodes):
      steps = steps_of(steps)
    elif not isinstance(steps, steps_lib.Steps):
      raise errors.InputError(
        f'A learned reward scores steps, not a {type(steps).__name__}. Pass '
        'Episodes to its logits, or apply Rescore(model) to them.'
      )
    parts = map(self._score, pieces(steps, self._piece_size()))
    return np.concatenate([np.zeros(0, np.float32), *parts])

  def _score(self, piece: steps_lib.Steps) -> np.ndarray:
    """Returns the logits [N] of as many steps as the network takes at once."""
    return self._predict(self._inputs(piece))

  @abc.abstractmethod
  def _inputs(self, steps: steps_lib.Steps) -> models.Inputs:
    """Returns what the network sees of each step, as arrays [N, ...]."""

  def _settings(self) -> dict[str, Any]:
    threshold = 'default' if self._default_threshold else self._threshold
    return {'output': self._output, 'threshold': threshold}

  def _logits(self, inputs: dict[str, tf.Tensor], training: bool) -> tf.Tensor:
    """Returns the network's logits [N] for scaled inputs."""
    return one_logit(self.network, inputs, training)

  def _outputs(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
    return self._logits(inputs, training=False)

  def _loss(self, inputs: dict[str, tf.Tensor], *targets: tf.Tensor) -> Any:
    """Returns the cross-entropy against float32 labels [N], from 0 to 1."""
    (labels,) = targets
    logits = self._logits(inputs, training=True)
    return tf.reduce_mean(
      tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    )


def probability(logits: np.ndarray) -> np.ndarray:
  """Returns what a threshold is compared with.

  That is float64, since float32 rounds the probability of a large logit to 1.
  """
  return _OUTPUTS['probability'](logits.astype(float))


def one_logit(
  network: Any, inputs: dict[str, tf.Tensor], training: bool
) -> tf.Tensor:
  """Calls a network, and returns its checked answer as float32 [N]."""
  result = network(inputs, training=training)
  if not tf.is_tensor(result) or list(result.shape[1:]) not in ([], [1]):
    raise errors.InputError(
      'The network must return one logit for each row, not '
      f'{getattr(result, "shape", type(result).__name__)}. End it with '
      'Dense(1).'
    )
  return tf.reshape(tf.cast(result, tf.float32), [-1])


def steps_of(episodes: Episodes) -> steps_lib.Steps:
  """Returns all steps whose next observation is real, as they are stored."""
  source = source_lib.EpisodeSource(episodes, None)
  return steps_lib.Steps(source, source.real_steps())


def pieces(steps: steps_lib.Steps, size: int) -> Iterator[steps_lib.Steps]:
  """Yields the steps, at most `size` at a time."""
  for start in range(0, len(steps), size):
    yield steps_lib.select(steps, slice(start, start + size))
