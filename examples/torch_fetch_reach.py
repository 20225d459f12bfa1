"""DDPG in PyTorch learns FetchReach: `python -m examples.torch_fetch_reach`.

It needs `pip install torch gymnasium-robotics mujoco==3.3.7`.
"""

import copy
from typing import Any

import gymnasium
import numpy as np

import relabel

TASK = 'gymnasium_robotics:FetchReach-v4'


def features(observation: Any) -> np.ndarray:
  """Returns the robot's state and the way to its goal, in units near 1."""
  way = observation['desired_goal'] - observation['achieved_goal']
  both = np.concatenate([observation['observation'], 10 * way], axis=-1)
  return both.astype(np.float32)


def main(episodes: int = 80, eval_episodes: int = 20) -> float:
  """Trains, and returns the success rate of the policy without noise."""
  import torch  # Here, so that the module imports where PyTorch is missing.
  from torch import nn

  torch.manual_seed(0)
  torch.set_num_threads(1)  # More are slower for networks this small.
  rng = np.random.default_rng(0)
  buffer = relabel.GoalBuffer(100_000, gamma=0.95, seed=0)
  env = buffer.record(gymnasium.make(TASK))

  def network(inputs: int, outputs: int) -> Any:
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))

  actor, critic = nn.Sequential(network(13, 4), nn.Tanh()), network(13 + 4, 1)
  slow_critic = copy.deepcopy(critic)
  actor_optimizer = torch.optim.Adam(actor.parameters(), 1e-3)
  critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3)

  def value(net: Any, state: Any, action: Any) -> Any:
    return net(torch.cat([state, action], dim=1))[:, 0]

  def descend(optimizer: Any, loss: Any) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

  def train(batch: Any) -> None:
    state = torch.from_numpy(features(batch.observation))
    after = torch.from_numpy(features(batch.next_observation))
    action, reward, discount = (
      torch.from_numpy(x) for x in (batch.action, batch.reward, batch.discount)
    )
    with torch.no_grad():  # The discount already includes gamma.
      target = reward + discount * value(slow_critic, after, actor(after))
    error = value(critic, state, action) - target.clamp(max=0)
    descend(critic_optimizer, error.square().mean())
    chosen = actor(state)
    loss = chosen.square().mean() - value(critic, state, chosen).mean()
    descend(actor_optimizer, loss)
    pairs = zip(slow_critic.parameters(), critic.parameters(), strict=True)
    for slow, fast in pairs:
      slow.data.lerp_(fast.data, 0.02)

  def play(env: Any, seed: int, noise: float) -> bool:
    observation, info = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
      action = actor(torch.from_numpy(features(observation))).detach().numpy()
      action = (action + rng.normal(0, noise, 4)).clip(-1, 1).astype(np.float32)
      observation, _, terminated, truncated, info = env.step(action)
    return bool(info['is_success'])

  for episode in range(episodes):
    play(env, episode, noise=0.3)
    for _ in range(40):
      train(buffer.sample(256))

  unrecorded = gymnasium.make(TASK)
  seeds = range(episodes, episodes + eval_episodes)
  return float(np.mean([play(unrecorded, seed, noise=0) for seed in seeds]))


if __name__ == '__main__':
  print(f'Success: {main():.0%}')
