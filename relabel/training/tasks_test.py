"""Tests of naming a task, choosing its recipe and making it again."""

import dataclasses
import json
import pathlib
import sys

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.envs import success
from relabel.training import settings, tasks, trainer

_CODE = """
import gymnasium
import numpy as np

class Walk(gymnasium.Env):
  metadata = {'render_modes': ['rgb_array'], 'render_fps': 1}

  def __init__(self, discrete=False, sticky=False, far=0, limit=None,
               render_mode=None):
    self.discrete, self.sticky, self.far = discrete, sticky, far
    self.limit, self.render_mode = limit, render_mode
    line = gymnasium.spaces.Box(-999, 999, (1,))
    self.observation_space = gymnasium.spaces.Dict(
      achieved_goal=line, desired_goal=line)
    self.action_space = (
      gymnasium.spaces.Discrete(2) if discrete
      else gymnasium.spaces.Box(-1, 1, (1,)))

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.x, self.goal = np.float32(self.np_random.uniform(-1, 1, (2, 1)))
    self.goal, self._time = self.goal + self.far, 0
    return self._observe(), {}

  def step(self, action):
    move = action - 0.5 if self.discrete else action[0]
    if not self.sticky or move > 0.8:
      self.x = np.float32(self.x + 0.3 * move)
    self._time += 1
    paid = float(self.compute_reward(self.x, self.goal, {}))
    return self._observe(), paid, False, self._time == self.limit, {}

  def _observe(self):
    return {'achieved_goal': self.x.copy(), 'desired_goal': self.goal.copy()}

  def compute_reward(self, achieved_goal, desired_goal, info):
    return np.float32(abs(achieved_goal - desired_goal)[..., 0] < 0.3)

def flat(**options):
  return gymnasium.wrappers.FlattenObservation(Walk(**options))
"""
_REGISTER = "gymnasium.register('OwnWalk-v0', Walk, max_episode_steps=7)\n"


class TasksTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)
    (self.folder / 'walk.py').write_text(_CODE)
    self.addCleanup(setattr, sys, 'path', list(sys.path))

  def _task(self, name='walk.py:Walk', steps=10, **env_kwargs):
    return tasks.gymnasium(
      name, folder=self.folder, max_episode_steps=steps, env_kwargs=env_kwargs
    )

  @parameterized.parameters(
    ({}, 'direct control', 'sac', 0.95),
    ({'discrete': True}, 'discrete actions', 'sac', 0.95),
    ({'sticky': True}, 'an object', 'ddpg', 0.95),
    ({'sticky': True, 'far': 5}, 'an object with far goals', 'ddpg', 0.95),
    ({'steps': 300}, 'long episodes', 'ddpg', 0.98),
    ({'steps': None, 'limit': 300}, 'long episodes', 'ddpg', 0.98),
  )
  def test_the_recipe_follows_the_behaviour(self, options, name, agent, gamma):
    task = self._task(**options)
    self.assertStartsWith(task.reason, f'Chose the recipe for {name}:')
    self.assertEqual((task.settings.agent, task.settings.gamma), (agent, gamma))

  def test_tells_pushing_from_sliding(self):
    push, slide = (tasks.gymnasium(f'Fetch{x}-v4') for x in ('Push', 'Slide'))
    self.assertEqual(push.settings, settings.RARE_MOVEMENT)
    self.assertEqual(slide.settings, settings.FETCH_SLIDE)

  def test_asks_for_a_time_limit(self):
    with self.assertRaisesRegex(relabel.InputError, 'max_episode_steps=50'):
      self._task(steps=None)
    self.assertIn('up to 50 steps', self._task(steps=50).reason)

  @parameterized.product(name=('Walk', 'flat'), probe=(True, False))
  def test_success_comes_from_the_reward(self, name, probe):
    source = json.loads(json.dumps(self._task(f'walk.py:{name}').source))
    env = tasks.from_record({'source': source}, probe=probe).make_env(seed=0)
    seen = set()
    for action in np.random.default_rng(0).uniform(-1, 1, (200, 1)):
      if not (now := env.step(action)).is_first():
        self.assertEqual(success.read(env)[0], now.reward)
        seen.add(float(now.reward))
    self.assertEqual(seen, {0, 1})

  def test_trains_on_flat_observations_with_discrete_actions(self):
    task = self._task('walk.py:flat', discrete=True)
    short = dataclasses.replace(
      task.settings, steps=400, updates=2, capacity=5000, eval_episodes=2
    )
    run = trainer.Trainer(task, short)
    self.assertLen(list(run.run()), 1)
    self.assertEqual((run.algorithm, run.agent.train_step_counter), ('DQN', 2))

  def test_finds_a_module_in_the_folder(self):
    (self.folder / 'own_walk.py').write_text(_CODE + _REGISTER)
    task = self._task('own_walk:OwnWalk-v0', steps=None)
    self.assertIn('up to 7 steps', task.reason)
    again = tasks.from_record(
      {'source': task.source}, probe=False, render_mode='rgb_array'
    )
    self.assertEqual(again.name, task.name)
    self.assertEqual(again.make_env(seed=0).gym.render_mode, 'rgb_array')

  @parameterized.parameters(
    '15 bits',
    'tabletop',
    'FetchPush-v4, max_episode_steps=10',
    'FetchPush-v4, max_episode_steps=10, terminate=False',
  )
  def test_reads_a_record_that_has_only_a_title(self, title):
    task = tasks.from_record({'task': title}, probe=False)
    self.assertEqual(task.name, title)

  @parameterized.parameters(
    ('walk.py', 'Name the class'),
    ('walk.py:Run', 'no class or function Run'),
    ('run.py:Walk', 'run.py does not exist'),
    ('no_such_module:Walk-v0', "can't be imported"),
  )
  def test_bad_names(self, name, message):
    with self.assertRaisesRegex(relabel.InputError, message):
      self._task(name)

  def test_a_bad_record(self):
    with self.assertRaisesRegex(relabel.InputError, 'what its task is'):
      tasks.from_record({'source': {'task': 'bits', 'colour': 1}})


if __name__ == '__main__':
  absltest.main()
