"""Turns goal observations into scaled vectors, inside an agent's networks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.networks import network as network_lib
from tf_agents.specs import array_spec, tensor_spec

from relabel.envs import seeds
from relabel.episodes import errors, nest
from relabel.goals import layouts, values

# As in Plappert et al. (2018): a floor on deviations, a cap on scaled inputs.
_LEAST_DEVIATION = 0.01
_LIMIT = 5.0


class GoalInputs:
  """Lets networks for one vector take any observation, centred and scaled.

  Build a stock network on `spec`, and give the agent `wrap(network)`. The
  scaling is then part of the network, so collection, training, evaluation,
  checkpoints and saved policies share it, and buffers keep the raw goals that
  rewards need.

  Args:
    observation_spec: The environment's.
    observations: A sample [N, ...]. Each entry is scaled to mean 0 and
      deviation 1 over it, and capped at 5. With None, nothing is scaled.
    layout: If given, the sample also counts with its achieved goals as desired
      goals, as relabeling will put them.
    exclude: Keys of fields, or of dictionaries of them, that networks must not
      see, such as an unsafe label.
    running: Whether the scaling goes on to follow what `update` is given.
    difference: Appends the desired minus the achieved goal. It needs `layout`.

  Attributes:
    spec: That of the vector, float32 [size].
  """

  def __init__(
    self,
    observation_spec: Any,
    observations: nest.Nest | None = None,
    *,
    layout: layouts.Layout | None = None,
    exclude: Sequence[str] = (),
    running: bool = False,
    difference: bool = False,
  ) -> None:
    self._observation_spec = tensor_spec.from_spec(observation_spec)
    specs = nest.named(self._observation_spec)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    under = [[x for x in specs if f'{x}/'.startswith(f'{k}/')] for k in exclude]
    hidden = set().union(*under)
    if not all(under) or hidden == set(specs):
      raise errors.InputError(
        f'exclude is {list(exclude)}. Name some, not all, of {list(specs)}.'
      )
    used = tuple(name not in hidden for name in specs)
    size = sum(math.prod(specs[name].shape) for name in specs.keys() - hidden)
    self._vector = _Vector(self._observation_spec, used)
    if difference:
      self._vector.gap = _gap(self._vector, layout, size)
      size += self._vector.gap.shape[1]
    self.spec = tf.TensorSpec([size], tf.float32, 'inputs')
    self._moments: Any = None
    self._sums: tf.Variable | None = None
    sums = tf.zeros([3, size], tf.float64)
    if observations is not None:
      sums = _sums(self._rows(nest.to_numpy(observations), layout))
      self._moments = _moments(sums).numpy()
    if running:
      self._sums = tf.Variable(sums, trainable=False, name='sums')
      self._moments = tf.Variable(_moments(sums), False, name='moments')

  @classmethod
  def from_env(
    cls,
    env: Any,
    *,
    layout: layouts.Layout | None = None,
    exclude: Sequence[str] = (),
    steps: int = 1000,
    seed: int | None = None,
    running: bool = False,
    difference: bool = False,
  ) -> 'GoalInputs':
    """Takes the sample from random actions in an unbatched `PyEnvironment`."""
    if env.batched:
      raise errors.InputError(
        'from_env takes one unbatched PyEnvironment. Pass one of the batch.'
      )
    random = np.random.RandomState(seeds.generator(seed).integers(2**32))
    count = errors.whole_number('steps', steps)
    actions = array_spec.sample_spec_nest(env.action_spec(), random, (count,))
    now, sample = env.reset(), []
    for action in nest.rows(actions):
      sample.append(nest.map(lambda x: np.array(x)[None], now.observation))
      now = env.reset() if now.is_last() else env.step(action)
    return cls(
      env.observation_spec(),
      nest.concatenate(sample),
      layout=layout,
      exclude=exclude,
      running=running,
      difference=difference,
    )

  def update(self, observations: nest.Nest) -> None:
    """Counts observations [..., ...] into the scaling of all wrapped networks.

    Give it the sampled batches, so that it follows the relabeled goals. It also
    works in a `tf.function`. Rows with a NaN or an infinity don't count.
    """
    if self._sums is None:
      raise errors.InputError('update needs GoalInputs with running=True.')
    size, wanted = self.spec.shape[0], nest.named(self._observation_spec)
    fits = nest.named(observations).keys() == wanted.keys()
    if not fits or (x := self._vector(observations)).shape[-1] not in (
      size,
      None,
    ):
      raise errors.InputError(
        'update takes observations that fit observation_spec. Pass '
        '`batch.observation`.'
      )
    rows = tf.reshape(x, [-1, size])
    rows = tf.boolean_mask(rows, tf.reduce_all(tf.math.is_finite(rows), 1))
    self._moments.assign(_moments(self._sums.assign_add(_sums(rows))))

  def wrap(self, network: network_lib.Network) -> network_lib.Network:
    """Adapts a network built on `spec`, or on `(spec, action_spec)`."""
    inner = network.input_tensor_spec
    is_critic = isinstance(inner, tuple | list) and len(inner) == 2
    vector = inner[0] if is_critic else inner
    if inner is not None and getattr(vector, 'shape', None) != self.spec.shape:
      raise errors.InputError(
        f'The network takes {inner}. Build it on the `spec` of these '
        'GoalInputs, or a critic on (spec, action_spec).'
      )
    return _Wrapped(network, self._vector, self._moments, self._sums, is_critic)

  def _rows(self, sample: nest.Nest, layout: layouts.Layout | None) -> Any:
    """Returns the vectors of a sample, checked."""
    wanted = nest.named(self._observation_spec)
    shapes = {key: x.shape[1:] for key, x in nest.named(sample).items()}
    if shapes != {key: tuple(spec.shape) for key, spec in wanted.items()}:
      raise errors.InputError(
        'observations must be a batch [N, ...] that fits observation_spec, but '
        f'its rows have the shapes {shapes}.'
      )
    if layout is not None:
      copy, goal = nest.map(np.copy, sample), layout.achieved(sample)
      sample = nest.concatenate([sample, layouts.set_goal(layout, copy, goal)])
    rows = self._vector(sample).numpy()
    if len(rows) < 2 or not np.isfinite(rows).all():
      raise errors.InputError(
        'observations must hold two rows or more, with no NaN or infinity.'
      )
    return rows


def _sums(rows: Any) -> tf.Tensor:
  """Returns [3, size]: the count, sum and sum of squares of rows [N, size]."""
  x = tf.cast(rows, tf.float64)
  return tf.stack([tf.reduce_sum(y, 0) for y in (tf.ones_like(x), x, x * x)])


def _moments(sums: tf.Tensor) -> tf.Tensor:
  """Returns [2, size]: the means and deviations; 0 and 1 of no rows."""
  count, total, squares = tf.unstack(sums)
  mean = tf.math.divide_no_nan(total, count)
  variance = tf.where(count > 0, squares / count - mean * mean, 1)
  deviation = tf.sqrt(tf.maximum(variance, _LEAST_DEVIATION**2))
  return tf.cast(tf.stack([mean, deviation]), tf.float32)


class _Vector:
  """Joins the fields [outer..., ...] of an observation as [outer..., size]."""

  # The places of the desired and the achieved goal, [2, goal size], if wanted.
  gap: np.ndarray | None = None

  def __init__(self, spec: Any, used: Sequence[bool]) -> None:
    self.spec, self.used = spec, used

  def __call__(self, observation: Any) -> tf.Tensor:
    parts = []
    fields = zip(*map(tf.nest.flatten, (observation, self.spec)), strict=True)
    for field, field_spec in itertools.compress(fields, self.used):
      part, rank = tf.cast(field, tf.float32), field_spec.shape.rank
      if rank != 1:
        outer = tf.shape(part)[: part.shape.rank - rank]
        size = math.prod(field_spec.shape)
        part = tf.reshape(part, tf.concat([outer, [size]], axis=0))
      parts.append(part)
    x = tf.concat(parts, axis=-1)
    if self.gap is None:
      return x
    desired, achieved = (tf.gather(x, at, axis=-1) for at in self.gap)
    return tf.concat([x, desired - achieved], axis=-1)


def _gap(vector: _Vector, layout: Any, size: int) -> np.ndarray:
  """Finds where the layout reads its goals, since it can't run in a graph."""
  if layout is None:
    raise errors.InputError('difference=True needs the layout. Pass layout=.')
  random = np.random.default_rng(0)
  probe = nest.map(lambda x: random.random((1, *x.shape)), vector.spec)
  leaves = itertools.compress(tf.nest.flatten(probe), vector.used)
  numbers = itertools.chain.from_iterable(leaf.flat for leaf in leaves)
  places = dict(zip(numbers, range(size), strict=True))
  desired, achieved = (
    [places.get(x, -1) for part in values.parts(goal) for x in part.flat]
    for goal in (layout.desired(probe), layout.achieved(probe))
  )
  if len(desired) != len(achieved) or -1 in desired + achieved:
    raise errors.InputError(
      'difference=True needs goals that are entries of the observation, not '
      'computed or excluded. Put the difference into the observation instead.'
    )
  return np.array([desired, achieved])


class _Wrapped(network_lib.Network):
  """Feeds a network the observation as one scaled vector."""

  def __init__(
    self,
    network: network_lib.Network,
    vector: _Vector,
    moments: np.ndarray | tf.Variable | None,
    sums: tf.Variable | None,
    is_critic: bool,
    name: str = 'GoalInputs',
  ) -> None:
    spec = vector.spec
    if is_critic:
      spec = (spec, network.input_tensor_spec[1])
    super().__init__(spec, network.state_spec, name)
    self._network = network
    self._vector = vector
    self._is_critic = is_critic
    # Variables, so that a checkpoint brings back the scaling it was made with.
    # Running ones are shared by all the networks.
    if isinstance(moments, np.ndarray):
      moments = tf.Variable(moments, trainable=False, name='moments')
    self._moments, self._sums = moments, sums

  def copy(self, **options: Any) -> network_lib.Network:
    """Returns the same network with new weights, as agents need for targets."""
    return super().copy(**{'network': self._network.copy(), **options})

  def call(
    self,
    inputs: Any,
    step_type: Any = None,
    network_state: Any = (),
    training: bool = False,
  ) -> tuple[Any, Any]:
    x = self._vector(inputs[0] if self._is_critic else inputs)
    if self._moments is not None:
      mean, deviation = tf.unstack(self._moments)
      x = tf.clip_by_value((x - mean) / deviation, -_LIMIT, _LIMIT)
    return self._network(
      (x, inputs[1]) if self._is_critic else x,
      step_type=step_type,
      network_state=network_state,
      training=training,
    )
