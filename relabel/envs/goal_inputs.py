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
from relabel.goals import layouts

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
    self._used = tuple(name not in hidden for name in specs)
    size = sum(math.prod(specs[name].shape) for name in specs.keys() - hidden)
    self.spec = tf.TensorSpec([size], tf.float32, 'inputs')
    self._moments: np.ndarray | None = None
    if observations is not None:
      self._moments = self._measure(nest.to_numpy(observations), layout)

  @classmethod
  def from_env(
    cls,
    env: Any,
    *,
    layout: layouts.Layout | None = None,
    exclude: Sequence[str] = (),
    steps: int = 1000,
    seed: int | None = None,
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
    )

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
    return _Wrapped(
      network, self._observation_spec, self._used, self._moments, is_critic
    )

  def _measure(
    self, sample: nest.Nest, layout: layouts.Layout | None
  ) -> np.ndarray:
    """Returns the means and the deviations, as [2, size]."""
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
    rows = (
      _vector(sample, self._observation_spec, self._used).numpy().astype(float)
    )
    if len(rows) < 2 or not np.isfinite(rows).all():
      raise errors.InputError(
        'observations must hold two rows or more, with no NaN or infinity.'
      )
    deviation = np.maximum(rows.std(axis=0), _LEAST_DEVIATION)
    return np.array([rows.mean(axis=0), deviation], np.float32)


class _Wrapped(network_lib.Network):
  """Feeds a network the observation as one scaled vector."""

  def __init__(
    self,
    network: network_lib.Network,
    observation_spec: Any,
    used: Sequence[bool],
    moments: np.ndarray | None,
    is_critic: bool,
    name: str = 'GoalInputs',
  ) -> None:
    spec = observation_spec
    if is_critic:
      spec = (spec, network.input_tensor_spec[1])
    super().__init__(spec, network.state_spec, name)
    self._network = network
    self._used = used
    self._is_critic = is_critic
    # A variable, so that a checkpoint brings back the scaling it was made with.
    self._moments = None
    if moments is not None:
      self._moments = tf.Variable(moments, trainable=False, name='moments')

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
    spec = self.input_tensor_spec
    observation, spec = (
      (inputs[0], spec[0]) if self._is_critic else (inputs, spec)
    )
    x = _vector(observation, spec, self._used)
    if self._moments is not None:
      mean, deviation = tf.unstack(self._moments)
      x = tf.clip_by_value((x - mean) / deviation, -_LIMIT, _LIMIT)
    return self._network(
      (x, inputs[1]) if self._is_critic else x,
      step_type=step_type,
      network_state=network_state,
      training=training,
    )


def _vector(observation: Any, spec: Any, used: Sequence[bool]) -> tf.Tensor:
  """Joins the fields [outer..., ...] of an observation as [outer..., size]."""
  parts = []
  fields = zip(tf.nest.flatten(observation), tf.nest.flatten(spec), strict=True)
  for field, field_spec in itertools.compress(fields, used):
    part, rank = tf.cast(field, tf.float32), field_spec.shape.rank
    if rank != 1:
      outer = tf.shape(part)[: part.shape.rank - rank]
      size = math.prod(field_spec.shape)
      part = tf.reshape(part, tf.concat([outer, [size]], axis=0))
    parts.append(part)
  return tf.concat(parts, axis=-1)
