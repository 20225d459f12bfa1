"""Trains a safety critic on discounted unsafe labels, and one on raw labels.

    python -m examples.safety_critic

A puck slides on ice between three holes, pushed at random. Each critic learns
the discounted chance of a crash, as in SQRL (Srinivasan et al. 2020). All have
the same episodes, initial weights and batches, and all bootstrap. Since a
higher gamma also makes a critic look further ahead, raw labels get that too.
"""

import relabel  # isort: skip (It must come before TensorFlow.)

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.drivers import py_driver
from tf_agents.environments import py_environment
from tf_agents.policies import random_py_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import array_spec, tensor_spec
from tf_agents.trajectories import time_step

KEY = 'task_agn_rew'
# A window of one frame holds only the crash itself, so it changes no label.
HORIZONS = {'raw': 1, 'discounted': 10}
# The labels and the gamma of each critic.
CRITICS = (('raw', 0.9), ('raw', 0.99), ('discounted', 0.9))
# How many steps before a crash a warning is looked for.
LEADS = (1, 5, 10)
# A step is calm if this many more follow it without a crash.
CALM_STEPS = 15
FALSE_ALARMS = 0.05


class Ice(py_environment.PyEnvironment):
  """A puck with momentum, in a rink from -1 to 1 whose boards bounce it."""

  HOLES = ((-0.5, -0.4), (0.5, -0.3), (0.0, 0.5))
  RADIUS = 0.2
  MAX_STEPS = 50

  def __init__(self, seed: int) -> None:
    super().__init__(handle_auto_reset=True)
    self._random = np.random.default_rng(seed)

  def observation_spec(self) -> dict[str, array_spec.ArraySpec]:
    return {
      'puck': array_spec.ArraySpec((4,), np.float32),  # Position and velocity.
      KEY: array_spec.ArraySpec((), np.float32),
    }

  def action_spec(self) -> array_spec.BoundedArraySpec:
    return array_spec.BoundedArraySpec((2,), np.float32, -1, 1)

  def _reset(self) -> time_step.TimeStep:
    self._steps = 0
    while True:
      self._position, self._velocity = self._random.uniform(-1, 1, (2, 2))
      if not self._crashed():
        return time_step.restart(self._observation())

  def _step(self, action: np.ndarray) -> time_step.TimeStep:
    self._steps += 1
    self._velocity = (self._velocity + 0.15 * action).clip(-1, 1)
    self._position += 0.05 * self._velocity
    self._velocity[abs(self._position) > 1] *= -1
    self._position = self._position.clip(-1, 1)
    if self._crashed():
      return time_step.termination(self._observation(), 0.0)
    if self._steps == self.MAX_STEPS:
      return time_step.truncation(self._observation(), 0.0)
    return time_step.transition(self._observation(), 0.0)

  def _crashed(self) -> bool:
    return any(math.dist(self._position, h) < self.RADIUS for h in self.HOLES)

  def _observation(self) -> dict[str, np.ndarray]:
    return {
      'puck': np.array([*self._position, *self._velocity], np.float32),
      KEY: np.array(self._crashed(), np.float32),
    }


def make_policy(seed: int) -> random_py_policy.RandomPyPolicy:
  env = Ice(seed)
  return random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec(), seed=seed
  )


def collect(observers: Sequence[Any], episodes: int, seed: int) -> None:
  env = Ice(seed)
  py_driver.PyDriver(
    env,
    make_policy(seed),
    observers,
    max_episodes=episodes,
    end_episode_on_boundary=True,
  ).run(env.reset())


def fill_buffers(episodes: int, seed: int) -> dict[str, Any]:
  """Returns a replay buffer for each kind of label, with the same episodes."""
  spec = tensor_spec.from_spec(make_policy(seed).collect_data_spec)
  buffers = {
    name: tf_uniform_replay_buffer.TFUniformReplayBuffer(
      spec, batch_size=1, max_length=episodes * (Ice.MAX_STEPS + 1)
    )
    for name in HORIZONS
  }
  observers = [
    relabel.UnsafeLabelObserver(
      buffers[name], horizon=horizon, mode='exp', decay=0.9
    )
    for name, horizon in HORIZONS.items()
  ]
  collect(observers, episodes, seed)
  for observer in observers:
    observer.close()
  return buffers


def held_out(episodes: int, seed: int) -> relabel.Episodes:
  frames: list[Any] = []
  collect([frames.append], episodes, seed)
  return relabel.Episodes.from_trajectory(frames)


def train(
  buffer: Any, gamma: float, stops: Sequence[int], seed: int
) -> Iterator[Any]:
  """Yields the critic, from puck [N, 4] to logit [N, 1], at each of `stops`."""
  draws = random.Random(seed)
  critic = tf.keras.Sequential([tf.keras.Input((4,))])
  for units, activation in ((64, 'relu'), (64, 'relu'), (1, None)):
    start = tf.keras.initializers.GlorotUniform(draws.randint(1, 10**9))
    critic.add(
      tf.keras.layers.Dense(units, activation, kernel_initializer=start)
    )
  optimizer = tf.keras.optimizers.legacy.Adam(3e-3)
  batches = iter(relabel.as_dataset(buffer, 256, num_steps=2, seed=seed))

  @tf.function
  def update(count: tf.Tensor) -> None:
    for _ in tf.range(count):
      pair, _ = next(batches)
      # The critic never sees the label, which tells of the future.
      puck, unsafe = pair.observation['puck'], pair.observation[KEY][:, 1:]
      later = gamma * pair.discount[:, :1] * tf.sigmoid(critic(puck[:, 1]))
      target = unsafe + (1 - unsafe) * later
      with tf.GradientTape() as tape:
        loss = tf.reduce_mean(
          tf.nn.sigmoid_cross_entropy_with_logits(target, critic(puck[:, 0]))
        )
      optimizer.minimize(loss, critic.trainable_variables, tape=tape)

  for count in np.diff(stops, prepend=0):
    update(tf.constant(count))
    yield critic


def warned(risk: np.ndarray, episodes: relabel.Episodes) -> list[float]:
  """Returns, for each of `LEADS`, the share of crashes that were foreseen.

  Args:
    risk: [frames]. The alarm sounds above the level that `FALSE_ALARMS` of the
      calm steps exceed, so the scale of a critic's values plays no part.
    episodes: With raw labels.
  """
  end = episodes.boundaries.repeat(episodes.lengths)
  steps_left = end - np.arange(episodes.num_frames)
  crashes = episodes.observation[KEY][end] == 1
  alarm = risk > np.quantile(risk[steps_left > CALM_STEPS], 1 - FALSE_ALARMS)
  return [alarm[crashes & (steps_left == lead)].mean() for lead in LEADS]


def compare(
  seed: int,
  stops: Sequence[int],
  episodes: int = 300,
  tests: int = 600,
  critics: Sequence[tuple[str, float]] = CRITICS,
) -> dict[tuple[str, float], np.ndarray]:
  """Returns `warned` on new episodes, [stops, leads], for each critic."""
  buffers = fill_buffers(episodes, seed)
  test = held_out(tests, seed + 1000)
  return {
    (name, gamma): np.array(
      [
        warned(critic(test.observation['puck']).numpy()[:, 0], test)
        for critic in train(buffers[name], gamma, stops, seed)
      ]
    )
    for name, gamma in critics
  }


def main() -> None:
  stops = (300, 1000, 3000)
  runs = [compare(seed, stops) for seed in range(3)]
  print(
    f'Crashes foreseen at {FALSE_ALARMS:.0%} false alarms: the mean of '
    f'{len(runs)} seeds (lowest to highest)'
  )
  print('updates  labels     gamma', *[f'{f"{n} ahead":>17}' for n in LEADS])
  for row, updates in enumerate(stops):
    for name, gamma in CRITICS:
      shares = 100 * np.array([run[name, gamma][row] for run in runs])
      cells = [
        f'{s.mean():.0f}% ({s.min():.0f} to {s.max():.0f})' for s in shares.T
      ]
      print(
        f'{updates:7}  {name:10} {gamma:5}', *[f'{cell:>17}' for cell in cells]
      )


if __name__ == '__main__':
  main()
