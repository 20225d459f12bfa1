"""DDPG as it is run on Fetch: clipped targets, small actions, held noise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents.ddpg import ddpg_agent
from tf_agents.networks import network
from tf_agents.policies import py_policy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import policy_step

# The weight of the mean squared action in the actor's loss.
_ACTION_COST = 0.1
# The deviation of exploration's noise, as a share of an action's half range.
_NOISE = 0.2
# A random action is held for 1 to this many steps.
_LONGEST_HOLD = 4


class Agent(ddpg_agent.DdpgAgent):
  """Keeps targets to the returns that the rewards seen so far allow."""

  def __init__(self, *args: Any, **options: Any) -> None:
    super().__init__(*args, **options)
    self._rewards = tf.Variable([0.0, 0.0], trainable=False, name='rewards')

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


class Explorer(py_policy.PyPolicy):
  """Adds noise to the actor's actions, and now and then holds a random one.

  Attributes:
    epsilon: The chance, at a step, that a random action begins.
  """

  def __init__(self, agent: Agent, num_envs: int, seed: int) -> None:
    spec = tensor_spec.to_array_spec(agent.action_spec)
    super().__init__(tensor_spec.to_array_spec(agent.time_step_spec), spec)
    self.epsilon = 1.0
    self._act = greedy(agent)
    self._random = np.random.default_rng(seed)
    self._held = np.zeros((num_envs, *spec.shape))
    self._left = np.zeros(num_envs, int)

  def _action(
    self, time_step: Any, policy_state: Any, seed: Any = None
  ) -> policy_step.PolicyStep:
    spec, random, shape = self.action_spec, self._random, self._held.shape
    low, high = spec.minimum, spec.maximum
    action = self._act(time_step.observation)
    action = action + random.normal(0, _NOISE, shape) * (high - low) / 2
    begins = (self._left <= 0) & (random.random(shape[0]) < self.epsilon)
    self._held[begins] = random.uniform(low, high, shape)[begins]
    self._left[begins] = random.integers(_LONGEST_HOLD, size=begins.sum()) + 1
    action[self._left > 0] = self._held[self._left > 0]
    self._left -= 1
    return policy_step.PolicyStep(action.clip(low, high).astype(spec.dtype))


def greedy(agent: Agent) -> Any:
  """Returns the actor as a function of NumPy batches: cheaper than a policy."""
  spec = tensor_spec.add_outer_dim(agent.time_step_spec.observation)
  graph = tf.function(
    lambda *leaves: agent._actor_network(tf.nest.pack_sequence_as(spec, leaves))
  ).get_concrete_function(*tf.nest.flatten(spec))
  return lambda x: graph(*map(tf.constant, tf.nest.flatten(x)))[0].numpy()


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


def _normalized_relu(x: tf.Tensor) -> tf.Tensor:
  x -= tf.reduce_mean(x, 1, keepdims=True)
  return tf.nn.relu(x * tf.math.rsqrt(tf.reduce_mean(x * x, 1, True) + 1e-5))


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
