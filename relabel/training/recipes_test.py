"""Tests of finding an environment's time limit."""

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import errors
from relabel.training import recipes


class _Grid(gymnasium.Env):
  """A grid whose edge may end an episode, as may its own clock."""

  observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
  action_space = gymnasium.spaces.Discrete(4)

  def __init__(self, pit=False, truncate_at=None, terminate_at=None):
    self.pit, self.truncate_at = pit, truncate_at
    self.terminate_at = terminate_at

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.place, self.time = self.np_random.integers(0, 6, 2), 0
    return self.place, {}

  def step(self, action):
    self.place = self.place + [(0, 1), (1, 0), (0, -1), (-1, 0)][action]
    self.time += 1
    fell = self.pit and (self.place.min() <= 0 or self.place.max() >= 5)
    terminated = fell or self.time == self.terminate_at
    return self.place, 0, terminated, self.time == self.truncate_at, {}


class RecipesTest(parameterized.TestCase):
  def test_a_termination_is_no_time_limit(self):
    with self.assertRaisesRegex(errors.InputError, 'max_episode_steps=50'):
      recipes.observe(_Grid(pit=True), None)

  @parameterized.parameters(
    ({'pit': True}, 50, 50),
    ({'terminate_at': 7}, None, 7),
    ({'terminate_at': 7}, 50, 50),
    ({'truncate_at': 10}, 1000, 10),
    ({'truncate_at': 10, 'pit': True}, 1000, 10),
    ({'truncate_at': 10, 'pit': True}, None, 10),
    ({'truncate_at': 10}, 5, 5),
    ({}, 5000, 5000),
  )
  def test_length(self, options, limit, length):
    env = _Grid(**options)
    if limit:
      env = gymnasium.wrappers.TimeLimit(env, limit)
    self.assertEqual(recipes.observe(env, None).length, length)


if __name__ == '__main__':
  absltest.main()
