"""A small stock SAC agent, which the examples share."""

from typing import Any

import tensorflow as tf
from tf_agents.agents.ddpg import critic_network
from tf_agents.agents.sac import sac_agent, tanh_normal_projection_network
from tf_agents.networks import actor_distribution_network
from tf_agents.specs import tensor_spec

from relabel import envs


def critic(env: Any, inputs: envs.GoalInputs) -> Any:
  """Returns a network from `(observation, action)` to a number."""
  return inputs.wrap(
    critic_network.CriticNetwork(
      (inputs.spec, tensor_spec.from_spec(env.action_spec())),
      joint_fc_layer_params=(64, 64),
      kernel_initializer='glorot_uniform',
      last_kernel_initializer='glorot_uniform',
    )
  )


def build(env: Any, inputs: envs.GoalInputs, **options: Any) -> tuple[Any, Any]:
  """Returns the agent, and the first of its critics."""
  action_spec = tensor_spec.from_spec(env.action_spec())
  actor = actor_distribution_network.ActorDistributionNetwork(
    inputs.spec,
    action_spec,
    fc_layer_params=(64, 64),
    continuous_projection_net=(
      tanh_normal_projection_network.TanhNormalProjectionNetwork
    ),
  )
  first = critic(env, inputs)
  agent = sac_agent.SacAgent(
    tensor_spec.from_spec(env.time_step_spec()),
    action_spec,
    critic_network=first,
    actor_network=inputs.wrap(actor),
    actor_optimizer=tf.keras.optimizers.legacy.Adam(1e-3),
    critic_optimizer=tf.keras.optimizers.legacy.Adam(1e-3),
    alpha_optimizer=tf.keras.optimizers.legacy.Adam(1e-3),
    target_update_tau=0.02,
    **options,
  )
  agent.initialize()
  return agent, first
