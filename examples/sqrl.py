"""A safety critic filters the actions of an agent that is learning.

    python -m examples.sqrl

The puck of `safety_critic.py` is paid for its speed. As in SQRL (Srinivasan et
al. 2020), a critic on (state, action) first learns the risk of a crash, here
from random play. Of 50 actions that SAC proposes, the first whose risk is under
0.1 is then taken, or else the safest. The random play, 1,000 episodes that
only the filter gets, counts toward neither the crashes nor the return.
"""

import relabel  # isort: skip (It must come before TensorFlow.)

from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.drivers import py_driver
from tf_agents.environments import batched_py_environment
from tf_agents.policies import py_policy
from tf_agents.trajectories import policy_step, time_step

from examples import sac, safety_critic
from relabel import envs

KEY = safety_critic.KEY


class Race(safety_critic.Ice):
  def _step(self, action: np.ndarray) -> time_step.TimeStep:
    now = super()._step(action)
    return now._replace(reward=np.linalg.norm(now.observation['puck'][2:]))


def fit_risk(inputs: envs.GoalInputs, seed: int, updates: int) -> Any:
  """Returns a network from (observation, action) to the logit of the risk."""
  risk = sac.critic(Race(seed), inputs)
  risk.create_variables()
  optimizer = tf.keras.optimizers.legacy.Adam(3e-3)
  # An `UnsafeLabelObserver` fills it. Only the crash itself has the label 1.
  buffer = safety_critic.fill_buffers(max(updates // 5, 20), seed)['raw']
  batches = iter(relabel.as_dataset(buffer, 256, num_steps=2, seed=seed))

  @tf.function
  def fit() -> None:
    for _ in tf.range(updates):
      pair, _ = next(batches)
      now, after = (
        tf.nest.map_structure(lambda x, t=t: x[:, t], pair) for t in (0, 1)
      )
      action = tf.random.uniform([256, 2], -1.0, 1.0)
      later = tf.sigmoid(risk((after.observation, action))[0])
      crash = after.observation[KEY]
      target = crash + (1 - crash) * 0.9 * now.discount * later
      with tf.GradientTape() as tape:
        logit, _ = risk((now.observation, now.action))
        loss = tf.reduce_mean(
          tf.nn.sigmoid_cross_entropy_with_logits(target, logit)
        )
      optimizer.minimize(loss, risk.trainable_variables, tape=tape)

  fit()
  return risk


class Filtered(py_policy.PyPolicy):
  """Takes one of `count` actions that a policy proposes for each row."""

  def __init__(self, env: Any, policy: Any, risk: Any, count: int) -> None:
    super().__init__(env.time_step_spec(), env.action_spec())

    @tf.function
    def choose(now: time_step.TimeStep) -> tf.Tensor:
      now = tf.nest.map_structure(lambda x: tf.repeat(x, count, 0), now)
      actions = policy.action(now).action
      risks = tf.sigmoid(risk((now.observation, actions))[0])
      # All risks under the limit are as good, and a tie goes to the first.
      best = tf.argmin(tf.reshape(tf.maximum(risks, 0.1), [-1, count]), 1)
      return tf.gather(tf.reshape(actions, [-1, count, 2]), best, batch_dims=1)

    self._choose = choose

  def _action(self, now: Any, state: tuple[()]) -> policy_step.PolicyStep:
    return policy_step.PolicyStep(self._choose(now).numpy(), state)


def run(
  seed: int, count: int, rounds: int = 75, risk_updates: int = 5000
) -> relabel.Episodes:
  """Collects `rounds` times 200 steps. A `count` of 1 is no filter."""
  tf.keras.utils.set_random_seed(seed)
  env = batched_py_environment.BatchedPyEnvironment(
    [Race(100 * seed + row + 10) for row in range(20)], multithreading=False
  )
  # No network sees the label.
  inputs = envs.GoalInputs(env.observation_spec(), exclude=[KEY])
  agent, _ = sac.build(env, inputs, gamma=0.95)
  risk = fit_risk(inputs, seed, risk_updates if count > 1 else 1)
  buffer = relabel.HindsightReplayBuffer(
    agent.collect_data_spec, 20, 20 * rounds, hindsight=None, seed=seed
  )
  policy = Filtered(env, agent.collect_policy, risk, count)
  driver = py_driver.PyDriver(env, policy, [buffer.add_batch], max_steps=200)
  batches = iter(buffer.as_dataset(256, 2))

  @tf.function
  def update() -> None:
    for _ in tf.range(50):
      agent.train(next(batches)[0])

  now = env.reset()
  for _ in range(rounds):
    now, _ = driver.run(now)
    if buffer.num_frames():
      update()
  return relabel.read_episodes(buffer)


def main() -> None:
  for seed in range(3):
    for name, count in (('no filter', 1), ('filter', 50)):
      episodes = run(seed, count)
      crashed = episodes.observation[KEY][episodes.boundaries]
      returns = np.add.reduceat(episodes.reward, episodes.starts)
      print(
        f'seed {seed}, {name}: {crashed.sum():.0f} crashes in {len(episodes)} '
        f'episodes; return {returns.mean():.1f}, and '
        f'{returns[-100:].mean():.1f} in the last 100',
        flush=True,
      )


if __name__ == '__main__':
  main()
