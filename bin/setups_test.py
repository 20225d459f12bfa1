"""relabel-goals works out the set-up, and relabel-inspect suggests it."""

import contextlib
import io
import json
import os
import pathlib
import shlex
import sys
import tempfile
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_goals, relabel_inspect
from relabel.jobs import inference

_SAMPLE = pathlib.Path(__file__).absolute().parents[1] / 'testdata/tabletop.npz'
_FLAT = ['--goal_size=2', '--achieved_start=1', '--desired_start=3']
_PAYS = ['--success_reward=0', '--failure_reward=-1']
_ENV = """
import gymnasium
import numpy as np

class Walk(gymnasium.Env):
  box = gymnasium.spaces.Box(-9, 9, (2,), np.float32)
  keys = 'observation', 'achieved_goal', 'desired_goal'
  observation_space = gymnasium.spaces.Dict(dict.fromkeys(keys, box))
  action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.at, self.goal = np.float32(self.np_random.uniform(-1, 1, (2, 2)))
    return self.observe(), {}

  def step(self, action):
    self.at = np.float32(self.at + 0.1 * action)
    reward = float(self.compute_reward(self.at, self.goal, {}))
    return self.observe(), reward, False, False, {'is_success': reward == 0}

  def observe(self):
    return dict(zip(self.keys, np.array([self.at, self.at, self.goal])))

  def compute_reward(self, achieved_goal, desired_goal, info):
    return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= 0.2) - 1.0

gymnasium.register('SetupWalk-v0', Walk, max_episode_steps=12)
"""


def _flat(noise, at, goal):
  return np.concatenate([noise[..., :1], at, goal, noise[..., 1:]], -1)


def _keyed(noise, at, goal):
  return {'observation': at, 'achieved_goal': at, 'desired_goal': goal}


class SetupTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.output = self.folder / 'out.npz'

  def walks(self, name='in.npz', observe=_flat, reach=1.0, tolerance=0.2):
    """Saves walks that cover `reach` of the way to their goals, and go on."""
    rng = np.random.default_rng(list(name.encode()))
    start, angle = rng.uniform(-1, 1, (30, 1, 2)), rng.uniform(0, 7, (30, 1))
    way = np.stack([np.cos(angle), np.sin(angle)], -1)
    share = np.minimum(np.arange(13) / 9, 1)[:, None] * reach
    at = np.float32(start + share * way + rng.normal(0, 0.05, (30, 13, 2)))
    goal = np.float32(start + way).repeat(13, 1)
    observation = observe(np.float32(rng.normal(size=(30, 13, 3))), at, goal)
    if not isinstance(observation, dict):
      observation = {'': observation}
    columns = {}
    for key, x in observation.items():
      for prefix, rows in (('', x[:, :-1]), ('next_', x[:, 1:])):
        columns[f'{prefix}observations/{key}'.rstrip('/')] = np.vstack(rows)
    won = np.linalg.norm(at - goal, axis=-1)[:, 1:] <= tolerance
    np.savez(
      self.folder / name,
      **columns,
      actions=np.vstack(np.diff(at, axis=1)),
      rewards=np.float32(won.ravel()) - 1,
      terminals=np.zeros(360, bool),
      timeouts=np.arange(360) % 12 == 11,
    )
    return self.folder / name

  def call(self, binary, source, *flags):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
      status = binary.run([f'--input={source}', *flags])
    return status, out.getvalue(), err.getvalue()

  def goals(self, source, *flags):
    self.output.unlink(missing_ok=True)
    return self.call(relabel_goals, source, f'--output={self.output}', *flags)

  def chosen(self, source, *flags):
    """Returns the flags that a successful job prints."""
    status, out, err = self.goals(source, *flags)
    self.assertEqual(status, 0, err)
    return shlex.split(out.splitlines()[0].removeprefix('Set-up:'))

  def refused(self, source, *flags):
    status, _, err = self.goals(source, *flags)
    self.assertEqual(status, 1, err)
    self.assertFalse(self.output.exists())
    return err

  def suggestion(self, source, *flags):
    status, out, err = self.call(relabel_inspect, source, '--json', *flags)
    self.assertIn(status, (0, 3), err)
    return json.loads(out)['setup']

  def test_no_flags_give_what_the_right_flags_give(self):
    _, out, _ = self.goals(_SAMPLE)
    self.assertStartsWith(
      out, 'Set-up: --goal_size=2 --tolerance=0.1 --terminate\nThe tolerance '
    )
    self.assertRegex(out, r'between 0\.098\d* and 0\.101')
    found = self.output.read_bytes()
    self.chosen(_SAMPLE, '--goal_size=2', '--tolerance=0.1', '--terminate')
    self.assertEqual(self.output.read_bytes(), found)

  @parameterized.parameters(
    ([],), (_FLAT,), (['--tolerance=0.2', *_PAYS],), (_PAYS,)
  )
  def test_each_group_that_is_not_given_is_worked_out(self, flags):
    self.assertEqual(
      self.chosen(self.walks(), *flags),
      [*_FLAT, '--tolerance=0.2', *_PAYS, '--noterminate'],
    )

  @parameterized.parameters(
    '--goal_size=2', '--tolerance=0.2', '--terminate', '--failure_reward=-5'
  )
  def test_a_flag_that_does_not_fit_leaves_no_output(self, flag):
    self.refused(self.walks(), flag)

  def test_the_audit_can_warn_or_be_off(self):
    source = self.walks()
    self.assertIn('--audit=warn', self.refused(source, '--terminate'))
    status, _, err = self.goals(source, '--terminate', '--audit=warn')
    self.assertEqual(status, 0)
    self.assertRegex(err, 'warning: .*--noterminate')
    self.assertEqual(
      self.goals(source, '--terminate', '--audit=off')[::2], (0, '')
    )

  @parameterized.parameters(([],), (_FLAT,))
  def test_an_offset_follows_the_new_goal(self, flags):
    def observe(noise, at, goal):
      return np.concatenate([_flat(noise, at, goal), goal - at], -1)

    status, out, err = self.goals(self.walks(observe=observe), *flags)
    self.assertEqual(status, 0, err)
    self.assertIn('OffsetLayout', out)
    got = relabel.load(self.output).observation
    np.testing.assert_allclose(got[:, 7:], got[:, 3:5] - got[:, 1:3], atol=1e-5)

  def test_a_distance_to_the_goal_is_refused_until_the_audit_only_warns(self):
    def observe(noise, at, goal):
      distance = np.linalg.norm(goal - at, axis=-1, keepdims=True)
      return {**_keyed(noise, at, goal), 'observation': distance}

    source = self.walks(observe=observe)
    self.assertIn('--audit=warn', self.refused(source))
    self.chosen(source, '--audit=warn')

  def test_later_files_are_searched_up_to_a_bound(self):
    first, second = self.walks('a.npz', reach=0.3), self.walks('b.npz')
    with mock.patch.object(inference, 'SIZES', (1000, 1 << 20)):
      self.assertIn('--noterminate', self.chosen(f'{first},{second}'))
    self.assertLen(relabel.load(self.output), 120)
    with mock.patch.object(inference, 'SIZES', (1000, 2000)):
      self.assertIn('No episode has succ', self.refused(f'{first},{second}'))

  def test_a_later_step_that_contradicts_the_fit_stops_the_job(self):
    files = [self.walks('a.npz'), self.walks('b.npz')]
    files.append(self.walks('c.npz', tolerance=0.25))
    with mock.patch.object(inference, 'SIZES', (10_000,)):
      err = self.refused(','.join(map(str, files)))
    self.assertIn('does not explain a later step', err)

  def test_an_environment_gives_the_setup_and_flags_win(self):
    (self.folder / 'setup_walk.py').write_text(_ENV)
    self.addCleanup(setattr, sys, 'path', list(sys.path))
    env = f'--env={self.folder}/setup_walk:SetupWalk-v0'
    source = self.walks(observe=_keyed, reach=0.3)
    self.assertIn('--env=ID', self.refused(source))
    self.assertIn('--noterminate', self.chosen(source, env))
    found = relabel.load(self.output)
    self.chosen(source, '--tolerance=0.2', *_PAYS, '--noterminate')
    np.testing.assert_equal(found.frames, relabel.load(self.output).frames)
    self.assertIn('--terminate', self.chosen(source, env, '--terminate'))
    self.assertEqual(relabel.load(self.output).discount.min(), 0)
    self.assertIn('Absent', self.refused(source, '--env=Absent-v0'))

  @parameterized.parameters(_flat, _keyed)
  def test_the_suggestion_can_be_pasted(self, observe):
    source = self.walks(observe=observe)
    suggestion = self.suggestion(source)
    low, high = suggestion['tolerance_range']
    self.assertBetween(0.2, low, high)
    self.assertEqual(self.chosen(source), suggestion['flags'])
    found = self.output.read_bytes()
    _, text, _ = self.call(relabel_inspect, source)
    (line,) = [x for x in text.splitlines() if x.startswith('Set-up')]
    self.assertEqual(shlex.split(line)[1:], suggestion['flags'])
    self.chosen(source, *suggestion['flags'])
    self.assertEqual(self.output.read_bytes(), found)

  def test_no_suggestion_is_no_fault(self):
    source = self.walks(reach=0.3)
    suggestion = self.suggestion(source)
    self.assertIsNone(suggestion['flags'])
    self.assertIn('No episode has succeeded', suggestion['problem'])
    self.assertEqual(self.call(relabel_inspect, source)[0], 0)

  def test_a_file_that_fails_during_the_search_fails_the_inspection(self):
    (self.folder / 'bad.npz').write_bytes(self.walks().read_bytes()[:500])
    source = f'{self.walks()},{self.folder}/bad.npz'
    status, _, err = self.call(relabel_inspect, source)
    self.assertEqual(status, 1)
    self.assertIn('bad.npz', err)

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'needs public data')
  def test_each_listed_candidate_can_be_pasted(self):
    source = pathlib.Path(os.environ['RELABEL_DATA'], 'earl/*forward.pkl')
    err = self.refused(source)
    _, text, _ = self.call(relabel_inspect, source)
    listed = [x.strip() for x in text.splitlines() if '  --goal_size' in x]
    self.assertLen(listed, 3)
    for flags in listed:
      self.assertIn(f'[{flags}]', err)
      self.chosen(source, *flags.split())


if __name__ == '__main__':
  absltest.main()
