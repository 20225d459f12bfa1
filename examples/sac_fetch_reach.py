"""SAC learns FetchReach: `python -m examples.sac_fetch_reach`.

It needs `pip install ".[gymnasium]" gymnasium-robotics mujoco==3.3.7`.
"""

import relabel  # Before TensorFlow, so that TF-Agents gets the Keras it needs.

# isort: split
import tensorflow as tf
from tf_agents.agents.ddpg import critic_network
from tf_agents.agents.sac import sac_agent, tanh_normal_projection_network
from tf_agents.drivers import py_driver
from tf_agents.networks import actor_distribution_network
from tf_agents.policies import greedy_policy, py_tf_eager_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.utils import common

from relabel import envs


def main(episodes: int = 60, eval_episodes: int = 20) -> float:
  """Trains, and returns the success rate of the greedy policy."""
  tf.keras.utils.set_random_seed(0)
  env = envs.GymnasiumEnv('FetchReach-v4', seed=0)
  hindsight = relabel.Hindsight(
    relabel.DictLayout(),
    relabel.GoalEnvReward(env),
    relabel.Future(num_goals=4),
    terminate=False,  # Fetch goes on after a success.
  )

  # The stock networks get one scaled vector; the buffer keeps the dictionary.
  inputs = envs.GoalInputs.from_env(env, layout=hindsight.layout, seed=0)
  action_spec = tensor_spec.from_spec(env.action_spec())
  actor = actor_distribution_network.ActorDistributionNetwork(
    inputs.spec,
    action_spec,
    fc_layer_params=(64, 64),
    continuous_projection_net=(
      tanh_normal_projection_network.TanhNormalProjectionNetwork
    ),
  )
  critic = critic_network.CriticNetwork(
    (inputs.spec, action_spec), joint_fc_layer_params=(64, 64)
  )
  agent = sac_agent.SacAgent(
    tensor_spec.from_spec(env.time_step_spec()),
    action_spec,
    critic_network=inputs.wrap(critic),
    actor_network=inputs.wrap(actor),
    actor_optimizer=tf.keras.optimizers.Adam(1e-3),
    critic_optimizer=tf.keras.optimizers.Adam(1e-3),
    alpha_optimizer=tf.keras.optimizers.Adam(1e-3),
    target_update_tau=0.02,
    gamma=0.95,
    initial_log_alpha=-2.3,
  )
  agent.initialize()
  buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
    agent.collect_data_spec, batch_size=1, max_length=100_000
  )

  # These two take the place of buffer.add_batch and buffer.as_dataset.
  observer = relabel.RelabelObserver(buffer, hindsight, seed=0)
  batches = iter(relabel.as_dataset(buffer, sample_batch_size=256, seed=0))

  explore = py_tf_eager_policy.PyTFEagerPolicy(agent.collect_policy, True)
  collect = py_driver.PyDriver(env, explore, [observer], max_episodes=1)
  train = common.function(agent.train)
  now = env.reset()
  for _ in range(episodes):
    now, _ = collect.run(now)
    for _ in range(50):
      train(next(batches)[0])

  success = envs.SuccessRate(env)
  greedy = py_tf_eager_policy.PyTFEagerPolicy(
    greedy_policy.GreedyPolicy(agent.policy), True
  )
  test = py_driver.PyDriver(env, greedy, [success], max_episodes=eval_episodes)
  test.run(env.reset())
  return float(success.result())


if __name__ == '__main__':
  print(f'Success: {main():.0%}')
