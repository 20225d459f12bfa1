"""Builds TF-Agents' DQN, SAC or DDPG for a task."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents.ddpg import critic_network
from tf_agents.agents.dqn import dqn_agent
from tf_agents.agents.sac import sac_agent, tanh_normal_projection_network
from tf_agents.networks import actor_distribution_network, q_network
from tf_agents.specs import tensor_spec
from tf_agents.utils import common

from relabel import envs
from relabel.episodes import errors
from relabel.training import ddpg
from relabel.training import settings as settings_lib


def choose(action_spec: Any, settings: settings_lib.Settings) -> str:
  """Returns 'DQN', 'SAC' or 'DDPG', whichever can take these actions."""
  if tensor_spec.is_bounded(action_spec):
    low, high = action_spec.minimum, action_spec.maximum
    if action_spec.dtype.kind in 'iu':
      if not action_spec.shape and low == 0:
        if settings.agent == 'ddpg':
          raise errors.InputError(
            'These actions are discrete, so DQN learns them. Leave out '
            f'{errors.option("agent")}.'
          )
        return 'DQN'
    elif np.abs([*low.flat, *high.flat]).max() < np.finfo(np.float32).max:
      if settings.n_step > 1:
        raise errors.InputError(
          f'{errors.option("n_step")} must be 1 for continuous actions: SAC '
          'and DDPG have no n-step return.'
        )
      return settings.agent.upper()
  raise errors.InputError(
    f'Neither DQN nor SAC takes the actions {action_spec}. They need one whole '
    'number counted from 0, or one array of floats with finite bounds.'
  )


def build(
  env: Any, inputs: envs.GoalInputs, settings: settings_lib.Settings
) -> Any:
  """Returns an initialized agent for a `PyEnvironment`."""
  makers = {'DQN': _dqn, 'SAC': _sac, 'DDPG': _ddpg}
  agent = makers[choose(env.action_spec(), settings)](
    tensor_spec.from_spec(env.time_step_spec()),
    tensor_spec.from_spec(env.action_spec()),
    inputs,
    settings,
  )
  agent.initialize()
  return agent


def _dqn(
  time_step_spec: Any,
  action_spec: Any,
  inputs: envs.GoalInputs,
  settings: settings_lib.Settings,
) -> Any:
  network = q_network.QNetwork(
    inputs.spec, action_spec, fc_layer_params=settings.hidden
  )
  return dqn_agent.DqnAgent(
    time_step_spec,
    action_spec,
    q_network=inputs.wrap(network),
    optimizer=_adam(settings),
    epsilon_greedy=settings.epsilon,
    n_step_update=settings.n_step,
    target_update_period=settings.updates,
    td_errors_loss_fn=common.element_wise_squared_loss,
    gamma=settings.gamma,
    train_step_counter=common.create_variable('train_step'),
  )


def _sac(
  time_step_spec: Any,
  action_spec: Any,
  inputs: envs.GoalInputs,
  settings: settings_lib.Settings,
) -> Any:
  actor = actor_distribution_network.ActorDistributionNetwork(
    inputs.spec,
    action_spec,
    fc_layer_params=settings.hidden,
    continuous_projection_net=(
      tanh_normal_projection_network.TanhNormalProjectionNetwork
    ),
  )
  critic = critic_network.CriticNetwork(
    (inputs.spec, action_spec),
    joint_fc_layer_params=settings.hidden,
    kernel_initializer='glorot_uniform',
    last_kernel_initializer='glorot_uniform',
  )
  return sac_agent.SacAgent(
    time_step_spec,
    action_spec,
    critic_network=inputs.wrap(critic),
    actor_network=inputs.wrap(actor),
    actor_optimizer=_adam(settings),
    critic_optimizer=_adam(settings),
    alpha_optimizer=_adam(settings),
    target_update_tau=0.02,
    gamma=settings.gamma,
    initial_log_alpha=math.log(settings.alpha),
    train_step_counter=common.create_variable('train_step'),
  )


def _ddpg(
  time_step_spec: Any,
  action_spec: Any,
  inputs: envs.GoalInputs,
  settings: settings_lib.Settings,
) -> Any:
  actor = ddpg.Mlp(inputs.spec, action_spec, settings.hidden)
  critic = ddpg.Mlp((inputs.spec, action_spec), action_spec, settings.hidden)
  return ddpg.Agent(
    time_step_spec,
    action_spec,
    actor_network=inputs.wrap(actor),
    critic_network=inputs.wrap(critic),
    actor_optimizer=_adam(settings),
    critic_optimizer=_adam(settings),
    actor_period=settings.actor_period,
    target_update_tau=settings.target_rate,
    target_update_period=5,
    gamma=settings.gamma,
    train_step_counter=common.create_variable('train_step'),
  )


def _adam(settings: settings_lib.Settings) -> Any:
  # It updates a variable in one op, where Keras's newer Adam takes a dozen.
  return tf.keras.optimizers.legacy.Adam(settings.learning_rate)
