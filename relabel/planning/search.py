"""Searches for cheap action sequences, for B states at once, in a graph.

Actions are scaled to the range -1 to 1.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import numpy as np
import tensorflow as tf

from relabel.episodes import errors

# From sequences [B, P, H, A] to their costs [B, P].
Costs = Callable[[tf.Tensor], tf.Tensor]
_FIRST_DEVIATION = 0.5


class Search(Protocol):
  """Attributes: population: P, the sequences that are scored at a time."""

  population: int

  def __call__(
    self, costs: Costs, guess: tf.Tensor, seed: tf.Tensor
  ) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the best sequences [B, H, A] that it met, and their costs [B].

    Args:
      costs: Scores sequences.
      guess: [B, H, A], where a search may begin.
      seed: [2].
    """


@dataclasses.dataclass
class Shooting:
  """Draws sequences uniformly, once."""

  population: int

  def __post_init__(self) -> None:
    self.population = errors.whole_number('population', self.population)

  def __call__(
    self, costs: Costs, guess: tf.Tensor, seed: tf.Tensor
  ) -> tuple[tf.Tensor, tf.Tensor]:
    shape = [tf.shape(guess)[0], self.population, *guess.shape[1:]]
    best, cost = _cheapest(
      costs, tf.random.stateless_uniform(shape, seed, -1, 1), 1
    )
    return best[:, 0], cost[:, 0]


@dataclasses.dataclass
class CrossEntropy:
  """Draws from a Gaussian, and fits that to the cheapest draws, repeatedly."""

  population: int
  elites: int
  iterations: int
  min_deviation: float

  def __post_init__(self) -> None:
    self.population = errors.whole_number('population', self.population)
    self.elites = errors.whole_number('elites', self.elites)
    self.iterations = errors.whole_number('iterations', self.iterations)
    self.min_deviation = errors.number(
      'min_deviation', self.min_deviation, 1e-6, 1
    )
    if self.elites > self.population:
      raise errors.InputError(
        f'There are {self.elites} elites in a population of {self.population}. '
        'Pass fewer elites, or a larger population.'
      )

  def __call__(
    self, costs: Costs, guess: tf.Tensor, seed: tf.Tensor
  ) -> tuple[tf.Tensor, tf.Tensor]:
    count = tf.shape(guess)[0]
    shape = [count, self.population, *guess.shape[1:]]
    # The mean itself is one of the draws, unless there is only one.
    noisy = (np.arange(self.population) > 0) | (self.population == 1)
    # Better elites count for more, by the weights of CMA-ES.
    weights = np.log((self.elites + 0.5) / np.arange(1, self.elites + 1))
    weights = (weights / weights.sum()).astype(np.float32)

    def iterate(
      index: tf.Tensor,
      mean: tf.Tensor,
      deviation: tf.Tensor,
      best: tf.Tensor,
      least: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
      noise = tf.random.stateless_normal(shape, tf.random.fold_in(seed, index))
      noise *= noisy.astype(np.float32)[:, None, None]
      draws = mean[:, None] + deviation[:, None] * noise
      elites, cost = _cheapest(
        costs, tf.clip_by_value(draws, -1, 1), self.elites
      )
      mean = tf.einsum('e,beha->bha', weights, elites)
      squares = tf.square(elites - mean[:, None])
      variance = tf.einsum('e,beha->bha', weights, squares)
      better = cost[:, 0] < least
      return (
        index + 1,
        mean,
        tf.maximum(tf.sqrt(variance), self.min_deviation),
        tf.where(better[:, None, None], elites[:, 0], best),
        tf.minimum(cost[:, 0], least),
      )

    first = max(_FIRST_DEVIATION, self.min_deviation)
    *_, best, least = tf.while_loop(
      lambda index, *_: index < self.iterations,
      iterate,
      (
        tf.constant(0, tf.int64),
        guess,
        tf.ones_like(guess) * first,
        guess,
        tf.ones_like(guess[:, 0, 0], tf.float64) * np.inf,
      ),
    )
    return best, least


def _cheapest(
  costs: Costs, sequences: tf.Tensor, count: int
) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns that many sequences and their costs, in order. NaN comes last."""
  cost = tf.cast(costs(sequences), tf.float64)
  cost = tf.where(tf.math.is_nan(cost), np.float64(np.inf), cost)
  gains, rows = tf.math.top_k(-cost, count)
  return tf.gather(sequences, rows, batch_dims=1), -gains
