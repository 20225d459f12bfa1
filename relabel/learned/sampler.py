"""The one sampler of balanced batches for goal classifiers, and mixup."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.learned import models, pools
from relabel.learned import view as view_lib

# From observations [N, ...] to their cells [N, ...].
Discretize = Callable[[nest.Nest], Any]


class Classes(NamedTuple):
  """What the classifier of one goal index learns from.

  Attributes:
    examples: The positives; None for the negatives' own desired goals.
    negatives: The negatives.
  """

  examples: pools.Pool | None
  negatives: pools.Pool


class FirstStates:
  """Remembers the first state in each cell of a discretization."""

  def __init__(self, view: view_lib.View, discretize: Discretize) -> None:
    self._view = view
    self._discretize = discretize
    self._rows: dict[bytes, int] = {}
    # The inputs [cells, ...] of those states.
    self.inputs: models.Inputs = {}

  def __len__(self) -> int:
    return len(self._rows)

  def meet(self, pool: pools.Pool) -> None:
    """Takes note of steps, in their order."""
    parts = [self.inputs] if self.inputs else []
    rows = dict(self._rows)
    for piece in pool.pieces():
      cells, cell_of = self._cells(piece)
      first = np.unique(cell_of, return_index=True)[1]
      new = sorted(i for i in first if cells[cell_of[i]] not in rows)
      for i in new:
        rows[cells[cell_of[i]]] = len(rows)
      if new:
        parts.append(self._view.inputs(*piece.select(new).gather()))
    if len(rows) > len(self._rows):
      self.inputs, self._rows = _join(parts), rows

  def without(self, pool: pools.Pool) -> pools.Pool:
    """Returns the steps whose state is not the first one of its cell."""
    keep = [np.zeros(0, bool)]
    for piece in pool.pieces():
      cells, cell_of = self._cells(piece)
      row = np.array([self._rows.get(cell, -1) for cell in cells])[cell_of]
      same = row >= 0
      inputs = self._view.inputs(*piece.gather())
      for name, first in self.inputs.items():
        if not name.startswith('action'):
          equal = first[row] == inputs[name]
          same &= equal.reshape(len(row), -1).all(axis=1)
      keep.append(~same)
    return pool.select(np.concatenate(keep))

  def _cells(self, pool: pools.Pool) -> tuple[list[bytes], np.ndarray]:
    """Returns the distinct cells, and each step's place [N] among them."""
    observation = nest.take(pool.observation, pool.after)
    cells = np.asarray(self._discretize(observation))
    if cells.shape[:1] != (pool.size,) or cells.dtype.kind not in 'biuf':
      raise errors.InputError(
        f'discretize returned {cells.dtype}{list(cells.shape)} for {pool.size} '
        'observations. Return a row of numbers for each.'
      )
    if cells.dtype.kind == 'f':
      cells = cells + 0  # -0.0 and 0.0 are one cell.
    distinct, cell_of = np.unique(
      cells.reshape(pool.size, -1), axis=0, return_inverse=True
    )
    return [cell.tobytes() for cell in distinct], cell_of.ravel()


class Sampler:
  """Draws as many positives as negatives, for each goal index."""

  def __init__(
    self,
    view: view_lib.View,
    discretize: Discretize | None,
    random: np.random.Generator,
  ) -> None:
    self._view = view
    self._random = random
    self._firsts: list[FirstStates] = []
    if discretize is not None:
      errors.instance('discretize', discretize, '__call__')
      self._firsts = [
        FirstStates(view, discretize) for _ in range(view.num_goals)
      ]

  def examples(self, examples: Any) -> list[pools.Pool | None]:
    """Returns the pool of positives for each goal index."""
    view = self._view
    if examples is None:
      if view.layout is None:
        raise errors.InputError(
          'The classifier has no positives. Pass examples of success, or make '
          'it goal-conditioned with a layout.'
        )
      return [None] * view.num_goals
    if view.goal_index is None:
      return [pools.of_arrays('examples', examples, view.use_action)]
    if isinstance(examples, list):
      examples = dict(enumerate(examples))
    goals = range(view.num_goals)
    if not isinstance(examples, Mapping) or set(examples) != set(goals):
      raise errors.InputError(
        f'examples must be a list of {len(goals)} pools, one for each goal '
        'index.'
      )
    return [
      pools.of_arrays(f'examples[{goal}]', examples[goal], view.use_action)
      for goal in goals
    ]

  def by_goal(self, pool: pools.Pool) -> list[pools.Pool]:
    """Sorts steps by the goal index that they begin under."""
    if self._view.goal_index is None:
      return [pool]
    index = self._view.index(pool.observation)[pool.before]
    return [pool.select(index == goal) for goal in range(self._view.num_goals)]

  def meet(self, replay: pools.Pool) -> None:
    """Makes the states that are seen for the first time positives."""
    if self._firsts:
      for firsts, part in zip(self._firsts, self.by_goal(replay), strict=True):
        firsts.meet(part)

  def classes(
    self, examples: Sequence[pools.Pool | None], negatives: pools.Pool
  ) -> list[Classes]:
    """Pairs each goal's examples with its negatives, which may be none."""
    parts = self.by_goal(negatives)
    for goal, firsts in enumerate(self._firsts):
      parts[goal] = firsts.without(parts[goal])
    return list(map(Classes, examples, parts))

  def check(self, classes: Sequence[Classes], where: str, remedy: str) -> None:
    """Raises if some goal has no negatives."""
    for goal, each in enumerate(classes):
      if not each.negatives.size:
        which = '' if self._view.goal_index is None else f' for goal {goal}'
        firsts = ', first states aside' if self._firsts else ''
        raise errors.InputError(
          f'There are no negatives{which} in {where}{firsts}. {remedy}.'
        )

  def batch(
    self, classes: Sequence[Classes], count: int
  ) -> tuple[models.Inputs, np.ndarray]:
    """Returns inputs and labels: for each goal, `count` of 1 and then of 0."""
    parts = []
    for goal, each in enumerate(classes):
      negatives = each.negatives.draw(count, self._random)
      parts += self._positives(goal, each, count)
      parts.append(self._view.inputs(*negatives.gather()))
    labels = np.tile(np.array([1, 0], np.float32).repeat(count), len(classes))
    return _join(parts), labels

  def positive_inputs(self, pool: pools.Pool, own_goal: bool) -> models.Inputs:
    """Returns the inputs of examples, or of steps that meet their own goal."""
    before, action, after = pool.gather()
    layout = self._view.layout
    if layout is None:
      return self._view.inputs(before, action, after)
    goal = layout.desired(before) if own_goal else layout.achieved(after)
    return self._view.pair(goal, goal, action)

  def _positives(
    self, goal: int, classes: Classes, count: int
  ) -> list[models.Inputs]:
    """Draws uniformly from the examples and the first states together."""
    pool = classes.negatives if classes.examples is None else classes.examples
    parts = []
    if self._firsts and (cells := len(self._firsts[goal])):
      extra = self._random.binomial(count, cells / (cells + pool.size))
      rows = self._random.integers(cells, size=extra)
      parts.append(nest.take(self._firsts[goal].inputs, rows))
      count -= extra
    drawn = pool.draw(count, self._random)
    return [self.positive_inputs(drawn, classes.examples is None), *parts]


def draw_mixup(
  groups: int, size: int, alpha: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
  """Returns weights and partners [groups * size]; no row leaves its group."""
  rows = np.arange(groups * size).reshape(groups, size)
  weights = random.beta(alpha, alpha, rows.size).astype(np.float32)
  return weights, random.permuted(rows, axis=1).ravel()


def mixup(tensors: nest.Nest, weights: Any, partners: Any) -> nest.Nest:
  """Mixes each row of all float32 tensors [N, ...] with the same other row.

  After Zhang et al. 2018, "mixup: Beyond Empirical Risk Minimization".

  Args:
    tensors: All the inputs and the labels.
    weights: [N], the share of each row that stays.
    partners: [N], the row that gives the rest.
  """

  def mix(rows: tf.Tensor) -> tf.Tensor:
    share = tf.reshape(weights, [-1] + [1] * (len(rows.shape) - 1))
    return share * rows + (1 - share) * tf.gather(rows, partners)

  return tf.nest.map_structure(mix, tensors)


def _join(parts: Sequence[models.Inputs]) -> models.Inputs:
  return models.join(parts, 'The examples differ from the negatives')
