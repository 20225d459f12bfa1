"""DQN learns to flip 15 bits: `python -m examples.dqn_bit_flipping`."""

import relabel  # Before TensorFlow, so that TF-Agents gets the Keras it needs.

# isort: split
import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.drivers import py_driver
from tf_agents.networks import q_network
from tf_agents.policies import py_tf_eager_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.utils import common

from relabel import envs


def main(num_bits: int = 15, rounds: int = 70) -> float:
  """Trains, and returns the success rate of the greedy policy."""
  tf.keras.utils.set_random_seed(0)
  env = envs.BitFlipping(num_bits, seed=0)
  hindsight = relabel.Hindsight(
    relabel.ConcatLayout(goal_size=num_bits),
    relabel.SparseReward(0, success_reward=0, failure_reward=-1),
    relabel.Future(num_goals=4),
  )

  inputs = envs.GoalInputs.from_env(env, layout=hindsight.layout, seed=0)
  action_spec = tensor_spec.from_spec(env.action_spec())
  network = q_network.QNetwork(inputs.spec, action_spec, fc_layer_params=[256])
  agent = dqn_agent.DqnAgent(
    tensor_spec.from_spec(env.time_step_spec()),
    action_spec,
    q_network=inputs.wrap(network),
    optimizer=tf.keras.optimizers.Adam(1e-3),
    epsilon_greedy=0.2,
    target_update_period=40,
    td_errors_loss_fn=common.element_wise_squared_loss,
    gamma=0.98,
  )
  agent.initialize()
  buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
    agent.collect_data_spec, batch_size=1, max_length=200_000
  )

  # These two take the place of buffer.add_batch and buffer.as_dataset.
  observer = relabel.RelabelObserver(buffer, hindsight, seed=0)
  batches = iter(relabel.as_dataset(buffer, sample_batch_size=128, seed=0))

  explore = py_tf_eager_policy.PyTFEagerPolicy(agent.collect_policy, True)
  collect = py_driver.PyDriver(env, explore, [observer], max_episodes=16)
  train = common.function(agent.train)
  now = env.reset()
  for _ in range(rounds):
    now, _ = collect.run(now)
    for _ in range(40):
      train(next(batches)[0])

  success = envs.SuccessRate(env)
  greedy = py_tf_eager_policy.PyTFEagerPolicy(agent.policy, True)
  py_driver.PyDriver(env, greedy, [success], max_episodes=100).run(env.reset())
  return float(success.result())


if __name__ == '__main__':
  print(f'Success: {main():.0%}')
