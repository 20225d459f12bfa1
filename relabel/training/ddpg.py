"""DDPG as it is run on Fetch: clipped targets, small actions, held noise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents import tf_agent
from tf_agents.agents.ddpg import ddpg_agent
from tf_agents.networks import network
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import policy_step

from relabel.envs import goal_inputs
from relabel.episodes import nest

# The weight of the mean squared action in the actor's loss.
_ACTION_COST = 0.1
# The deviation of exploration's noise, as a share of an action's half range.
_NOISE = 0.2
# A random action is held for 1 to this many steps.
_LONGEST_HOLD = 4
# Layer normalization adds this to a variance.
_LEAST_VARIANCE = 1e-5


class Agent(ddpg_agent.DdpgAgent):
  """Keeps targets to the returns that the rewards seen so far allow.

  As in TD3, the actor may learn in only one of `actor_period` updates.
  """

  def __init__(self, *args: Any, actor_period: int = 1, **options: Any) -> None:
    super().__init__(*args, **options)
    self._rewards = tf.Variable([0.0, 0.0], trainable=False, name='rewards')
    self._actor_period = actor_period

  def _train(self, experience: Any, weights: Any = None) -> tf_agent.LossInfo:
    """Reports an actor's loss of 0 in an update that leaves the actor out."""
    now, chosen, after = self._as_transition(experience)
    critic = _descend(
      lambda: self.critic_loss(now, chosen.action, after, weights),
      self._critic_network,
      self._critic_optimizer,
    )
    done = self.train_step_counter.assign_add(1)
    actor = tf.cond(
      tf.equal(done % self._actor_period, 0),
      lambda: _descend(
        lambda: self.actor_loss(now, weights),
        self._actor_network,
        self._actor_optimizer,
      ),
      lambda: tf.zeros([]),
    )
    self._update_target()
    return tf_agent.LossInfo(actor + critic, ddpg_agent.DdpgInfo(actor, critic))

  def critic_loss(
    self,
    time_steps: Any,
    actions: Any,
    next_time_steps: Any,
    weights: Any = None,
    training: bool = False,
  ) -> tf.Tensor:
    after, reward = next_time_steps.observation, next_time_steps.reward
    seen = tf.concat([self._rewards, reward], 0)
    bounds = tf.stack([tf.reduce_min(seen), tf.reduce_max(seen)])
    low, high = tf.unstack(
      self._rewards.assign(bounds) / max(1 - self._gamma, 1e-9)
    )
    action, _ = self._target_actor_network(after)
    later, _ = self._target_critic_network((after, action))
    target = reward + self._gamma * next_time_steps.discount * later
    target = tf.stop_gradient(tf.clip_by_value(target, low, high))
    value, _ = self._critic_network((time_steps.observation, actions))
    return _mean(tf.square(target - value), weights)

  def actor_loss(
    self, time_steps: Any, weights: Any = None, training: bool = False
  ) -> tf.Tensor:
    action, _ = self._actor_network(time_steps.observation)
    value, _ = self._critic_network((time_steps.observation, action))
    size = tf.reduce_mean(tf.square(_to_unit(action, self.action_spec)), 1)
    return _mean(_ACTION_COST * size - value, weights)


def _descend(loss_fn: Any, model: network.Network, optimizer: Any) -> tf.Tensor:
  """Takes one gradient step, and returns the loss before it."""
  variables = model.trainable_variables
  with tf.GradientTape(watch_accessed_variables=False) as tape:
    tape.watch(variables)
    loss = loss_fn()
  gradients = tape.gradient(loss, variables)
  optimizer.apply_gradients(zip(gradients, variables, strict=True))
  return tf.debugging.check_numerics(loss, 'The loss is inf or nan.')


class Actor:
  """The agent's greedy policy in NumPy, on a copy of its weights and scaling.

  It is far cheaper than a call into TensorFlow, and can act during updates.
  """

  def __init__(self, agent: Agent) -> None:
    self._wrapped = agent._actor_network
    self._spec = tensor_spec.to_array_spec(agent.action_spec)
    self._middle, self._half = _middle_and_half(self._spec)
    self.refresh()

  def refresh(self) -> None:
    """Copies the weights. The agent must not be training meanwhile."""
    mlp, moments = self._wrapped._network, self._wrapped._moments
    self._layers = [x.get_weights() for x in (*mlp._hidden, mlp._last)]
    self._moments = None if moments is None else moments.numpy()

  def action(self, time_step: Any) -> policy_step.PolicyStep:
    """Acts on a batch of time steps."""
    vector = self._wrapped._vector
    fields = zip(nest.flatten(time_step.observation), vector.used, strict=True)
    parts = [x.reshape(len(x), -1) for x, used in fields if used]
    x = np.concatenate(parts, 1, dtype=np.float32)
    if vector.gap is not None:
      x = np.concatenate([x, x[:, vector.gap[0]] - x[:, vector.gap[1]]], 1)
    if self._moments is not None:
      x = (x - self._moments[0]) / self._moments[1]
      x = x.clip(-goal_inputs._LIMIT, goal_inputs._LIMIT)
    *hidden, last = self._layers
    for kernel, bias in hidden:
      x = x @ kernel + bias
      x -= x.sum(1, keepdims=True) / len(bias)
      variance = (x * x).sum(1, keepdims=True) / len(bias)
      x = np.maximum(x / np.sqrt(variance + _LEAST_VARIANCE), 0)
    unit = np.tanh(x @ last[0] + last[1]).reshape(-1, *self._spec.shape)
    action = unit * self._half + self._middle
    return policy_step.PolicyStep(action.astype(self._spec.dtype))


class Explorer(Actor):
  """Adds noise to the actor's actions, and now and then holds a random one.

  Attributes:
    epsilon: The chance, at a step, that a random action begins.
  """

  def __init__(self, agent: Agent, num_envs: int, seed: int) -> None:
    super().__init__(agent)
    self.epsilon = 1.0
    self._random = np.random.default_rng(seed)
    self._held = np.zeros((num_envs, *self._spec.shape))
    self._left = np.zeros(num_envs, int)

  def action(self, time_step: Any) -> policy_step.PolicyStep:
    spec, random, shape = self._spec, self._random, self._held.shape
    low, high = spec.minimum, spec.maximum
    action = super().action(time_step).action
    action = action + random.normal(0, _NOISE, shape) * (high - low) / 2
    begins = (self._left <= 0) & (random.random(shape[0]) < self.epsilon)
    self._held[begins] = random.uniform(low, high, shape)[begins]
    self._left[begins] = random.integers(_LONGEST_HOLD, size=begins.sum()) + 1
    action[self._left > 0] = self._held[self._left > 0]
    self._left -= 1
    return policy_step.PolicyStep(action.clip(low, high).astype(spec.dtype))


class Mlp(network.Network):
  """An actor, or on `(vector, action)` a critic, with layer normalization."""

  def __init__(
    self,
    input_spec: Any,
    action_spec: Any,
    hidden: Sequence[int],
    name: str = 'Mlp',
  ) -> None:
    super().__init__(input_spec, (), name)
    self._is_critic = isinstance(input_spec, tuple)
    self._action_spec = action_spec
    self._hidden = [tf.keras.layers.Dense(width) for width in hidden]
    size = 1 if self._is_critic else math.prod(action_spec.shape)
    small = tf.keras.initializers.RandomUniform(-0.003, 0.003)
    self._last = tf.keras.layers.Dense(size, kernel_initializer=small)

  def call(
    self, inputs: Any, step_type: Any = None, network_state: Any = ()
  ) -> tuple[tf.Tensor, Any]:
    spec, x = self._action_spec, inputs
    if self._is_critic:
      x = tf.concat([inputs[0], _to_unit(inputs[1], spec)], 1)
    for layer in self._hidden:
      x = _normalized_relu(layer(x))
    x = self._last(x)
    if self._is_critic:
      return tf.reshape(x, [-1]), network_state
    middle, half = _middle_and_half(spec)
    unit = tf.reshape(tf.tanh(x), [-1, *spec.shape])
    return tf.cast(unit * half + middle, spec.dtype), network_state


@tf.custom_gradient
def _normalized_relu(x: tf.Tensor) -> Any:
  """Its gradient is written out, in half the ops of the derived one."""
  x -= tf.reduce_mean(x, 1, True)
  scale = tf.math.rsqrt(tf.reduce_mean(x * x, 1, True) + _LEAST_VARIANCE)
  unit = x * scale

  def gradient(up: tf.Tensor) -> tf.Tensor:
    up = tf.raw_ops.ReluGrad(gradients=up, features=unit)
    along = unit * tf.reduce_mean(up * unit, 1, True)
    return (up - tf.reduce_mean(up, 1, True) - along) * scale

  return tf.nn.relu(unit), gradient


def _middle_and_half(spec: Any) -> tuple[Any, Any]:
  low, high = np.float32(spec.minimum), np.float32(spec.maximum)
  return (high + low) / 2, np.maximum((high - low) / 2, 1e-9, dtype='f4')


def _to_unit(action: tf.Tensor, spec: Any) -> tf.Tensor:
  """Returns actions as [N, size], from -1 to 1."""
  middle, half = _middle_and_half(spec)
  unit = (tf.cast(action, tf.float32) - middle) / half
  return tf.reshape(unit, [-1, math.prod(spec.shape)])


def _mean(losses: tf.Tensor, weights: Any) -> tf.Tensor:
  return tf.reduce_mean(losses if weights is None else losses * weights)
