"""Carries observations and their history forward under a model, in a graph.

Observations are flat, of size D, and actions of size A.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from relabel.planning import windows as windows_lib


class Context(NamedTuple):
  """What a model knows of N states, in float32. The past is oldest first.

  Attributes:
    observation: [N, D].
    past_changes: [N, h, D], what each past step added to the observation.
    past_actions: [N, h, A].
    past_mask: [N, h], 0 for padding, where the two above are 0 too.
    latent: [N, L].
  """

  observation: Any
  past_changes: Any
  past_actions: Any
  past_mask: Any
  latent: Any


# From a context and actions [N, A] to the change's mean and deviation [N, D].
Moments = Callable[[Context, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def specs(size: int, action_size: int, history: int, latent: int) -> Context:
  """Returns the tensor specs of a context with any N."""
  rows = [(size,), (history, size), (history, action_size), (history,)]
  return Context(*(tf.TensorSpec((None, *row)) for row in [*rows, (latent,)]))


def stored(
  table: windows_lib.Table, frame: np.ndarray, history: int, latent: np.ndarray
) -> Context:
  """Returns the context of stored frames [N], in arrays."""
  past, real = table.past(frame, history)
  keep = real[..., None]
  fields = (
    table.observations[frame],
    table.changes(past) * keep,
    table.actions[past] * keep,
    real,
    latent,
  )
  return Context(*(field.astype(np.float32) for field in fields))


def fresh(
  observation: np.ndarray, like: Context, latent: np.ndarray
) -> Context:
  """Returns the context of observations [N, D] that have no history."""
  past = (np.zeros((len(observation), *s.shape[1:])) for s in like[1:4])
  return Context(*(x.astype(np.float32) for x in (observation, *past, latent)))


def advance(context: Context, action: tf.Tensor, change: tf.Tensor) -> Context:
  """Returns the context after a step."""
  return Context(
    context.observation + change,
    push(context.past_changes, change),
    push(context.past_actions, action),
    push(context.past_mask, tf.ones_like(action[:, 0])),
    context.latent,
  )


def push(past: tf.Tensor, newest: tf.Tensor) -> tf.Tensor:
  """Appends [N, ...] to [N, h, ...], and drops the oldest."""
  if past.shape[1] == 0:
    return past
  return tf.concat([past[:, 1:], newest[:, None]], axis=1)


def repeat(context: Context, times: int) -> Context:
  """Returns [N * times], with the copies of each row side by side."""
  count = tf.shape(context.observation)[0]
  rows = tf.range(count * times) // times
  return Context(*(tf.gather(field, rows) for field in context))


def roll(
  moments: Moments, context: Context, actions: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
  """Follows the mean under actions [N, H, A].

  Returns:
    The changes, and their deviations, each [N, H, D].
  """
  changes, deviations = [], []
  for action in tf.unstack(actions, axis=1):
    change, deviation = moments(context, action)
    context = advance(context, action, change)
    changes.append(change)
    deviations.append(deviation)
  return tf.stack(changes, axis=1), tf.stack(deviations, axis=1)
