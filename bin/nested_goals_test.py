"""The binaries on goals of several arrays."""

import contextlib
import io
import json
import pathlib

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import relabel
from bin import relabel_goals, relabel_inspect, relabel_train
from relabel.testing import nested, reference

_FLAT = ('--goal_size=2', '--achieved_start=1')


class _Room(gymnasium.Env):
  """Move an arm two steps, and open a door."""

  _goal = spaces.Dict(arm=spaces.Box(0, 9, (1,)), door=spaces.Discrete(2))
  observation_space = spaces.Dict(achieved_goal=_goal, desired_goal=_goal)
  action_space = spaces.Discrete(2)

  def reset(self, *, seed=None, options=None):
    self._arm = self._door = 0
    return self._observe(), {}

  def step(self, action):
    self._arm, self._door = self._arm + action, 1 - action
    observation = self._observe()
    won = self._is_success(**observation)
    return observation, float(won), won, False, {'is_success': won}

  def _observe(self):
    return {
      'achieved_goal': {'arm': np.float32([self._arm]), 'door': self._door},
      'desired_goal': {'arm': np.float32([2]), 'door': 1},
    }

  def _is_success(self, achieved_goal, desired_goal):
    return all(np.all(x == desired_goal[k]) for k, x in achieved_goal.items())

  def compute_reward(self, achieved_goal, desired_goal, info):
    return float(self._is_success(achieved_goal, desired_goal))


gymnasium.register('NestedRoom-v0', _Room, disable_env_checker=True)


def _flags(form):
  keys = ['--achieved_key=door,arm', '--desired_key=goal_1,goal_2']
  return keys * form.listed + ['--stacked'] * form.stacked


class NestedGoalsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)

  def _run(self, binary, *flags):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
      status = binary.run(list(flags))
    self.assertEqual(status, 0, out.getvalue() + err.getvalue())
    return out.getvalue()

  def _inputs(self, form, flat):
    """Returns the flags for flat goals, and those for the same as nests."""
    relabel.save(flat, self.folder / 'flat.npz')
    relabel.save(form.episodes(flat), self.folder / 'nested.npz')
    return [
      [f'--input={self.folder}/{name}.npz', '--tolerance=0', *flags]
      for name, flags in (('flat', _FLAT), ('nested', _flags(form)))
    ]

  @parameterized.parameters(*nested.FORMS)
  def test_goals(self, form):
    results = []
    for i, flags in enumerate(self._inputs(form, nested.sound())):
      path = self.folder / f'{i}.npz'
      flags += ['--strategy=future', '--seed=0', '--noterminate']
      self._run(relabel_goals, *flags, f'--output={path}')
      results.append(relabel.load(path))
    self.assertGreater(len(results[0]), 1000)
    reference.assert_same(results[1].frames, form.episodes(results[0]).frames)

  @parameterized.parameters(nested.FORMS[0], nested.FORMS[3])
  def test_inspect(self, form):
    flat = nested.sound()
    observation = flat.observation.copy()
    observation[[3, 4], 4] += 7  # Only the second part of the goal changes.
    reward = np.where(np.arange(flat.num_frames) == 3, 0, flat.reward)
    flat = flat.replace(observation=observation, reward=reward)
    expected, flags = self._inputs(form, flat)
    picture = self.folder / 'picture.png'
    found = self._run(relabel_inspect, *flags, '--json', f'--plot={picture}')
    found = json.loads(found)
    expected = json.loads(self._run(relabel_inspect, *expected, '--json'))
    self.assertEqual(found['audit'], expected['audit'])
    (change,) = [x for x in found['hints'] if x['kind'] == 'goal_change']
    self.assertEqual([x['frame'] for x in change['places']], [3])
    self.assertStartsWith(picture.read_bytes()[1:], b'PNG')

  @parameterized.parameters('copies', 'samples')
  def test_train(self, mode):
    self._run(
      relabel_train,
      f'--relabel={mode}',
      f'--output={self.folder}',
      '--task=NestedRoom-v0',
      '--max_episode_steps=5',
      '--steps=20',
      '--eval_episodes=1',
      '--capacity=500',
      '--hidden=8',
      '--batch_size=8',
    )
    record = json.loads((self.folder / 'run.json').read_text())
    self.assertGreaterEqual(record['curve'][-1]['steps'], 20)


if __name__ == '__main__':
  absltest.main()
