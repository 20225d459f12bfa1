import contextlib
import io
import json
import logging
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_inspect
from relabel.testing import data

_ROOT = pathlib.Path(__file__).absolute().parent.parent
_SAMPLE = _ROOT / 'testdata' / 'tabletop.npz'
_TABLETOP = ('--goal_size=2', '--tolerance=0.1')
_LINE = (
  '--goal_size=1',
  '--tolerance=0',
  '--success_reward=0',
  '--failure_reward=-1',
)


def _kinds(findings):
  return [finding['kind'] for finding in findings]


def _places(finding):
  return [(place['episode'], place['frame']) for place in finding['places']]


class RelabelInspectTest(parameterized.TestCase):
  def setUp(self):
    # In a sandbox, matplotlib logs that it has to build its cache afresh.
    logging.getLogger('matplotlib').setLevel(logging.ERROR)
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.png = self.folder / 'out.png'

  def saved(self, episodes, name='in.npz'):
    relabel.save(episodes, self.folder / name)
    return self.folder / name

  def inspect(self, source, *flags):
    if isinstance(source, relabel.Episodes):
      source = self.saved(source)
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
      status = relabel_inspect.run([f'--input={source}', *flags])
    return status, out.getvalue(), err.getvalue()

  def report(self, source, *flags):
    status, out, err = self.inspect(source, '--json', *flags)
    self.assertIn(status, (0, 3), err)
    report = json.loads(out, parse_constant=self.fail)
    self.assertEqual(status, 3 if report['faults'] else 0)
    return report

  @parameterized.parameters('timeouts', 'terminals')
  def test_the_advice_on_shifted_actions(self, mark):
    actions = np.random.default_rng(0).uniform(-1, 1, (20, 30, 2))
    actions[:, 0] = 0  # Nothing led into a first observation.
    path = self.folder / 'log.npz'
    np.savez(
      path,
      observations=actions.cumsum(axis=1).reshape(-1, 2),
      actions=actions.reshape(-1, 2),
      **{mark: np.arange(600) % 30 == 29},
    )
    hints = {hint['kind']: hint for hint in self.report(path)['hints']}
    (flag,) = re.findall(r'--\w+', hints['shifted_actions']['message'])
    self.assertNotIn(
      'shifted_actions', _kinds(self.report(path, flag)['hints'])
    )
    got = relabel.load(path, **{flag[2:]: True})
    self.assertLen(got, 20)
    for episode in got:
      moves = np.diff(episode.observation, axis=0)
      np.testing.assert_allclose(moves, episode.action[:-1], atol=1e-9)

  def test_a_goal_is_added(self):
    path = self.folder / 'walk.npz'
    np.savez(path, obs=[[0, 5], [1, 5], [2, 5]], acs=[1] * 3, reward=[7] * 3)
    report = self.report(path, '--achieved_from=0', '--tolerance=0')
    self.assertEqual(report['audit']['successful_steps'], 1)
    self.assertEqual(report['fragments'], {'cut_short': 1})
    self.assertEmpty(report['faults'])
    _, _, err = self.inspect(path, '--desired_from=goal')
    self.assertIn('without --achieved_from', err)

  def test_a_suggested_flag_is_punctuated(self):
    _, _, err = self.inspect(_SAMPLE, '--achieved_stat=0')
    self.assertEndsWith(err, '--achieved_start? See --help.\n')

  def test_warnings_cannot_steer_the_terminal(self):
    path = self.folder / 'odd.npz'
    np.savez(path, obs=[0, 1], acs=[0, 1], **{'\x1b[2J': [1, 2, 3]})
    _, _, err = self.inspect(path)
    self.assertIn(r'warning: Left out \x1b[2J', err)

  def test_counts_agree_with_a_loop(self):
    episodes = relabel.load(_SAMPLE)
    report = self.report(_SAMPLE, *_TABLETOP)
    returns = [e.reward[:-1].sum() for e in episodes]
    ended = sum(e.discount[-2] == 0 for e in episodes)
    self.assertEqual(report['version'], 1)
    self.assertEqual(report['frames'], episodes.num_frames)
    self.assertEqual(report['terminated'], ended)
    self.assertEqual(report['truncated'], len(episodes) - ended)
    self.assertEqual(report['lengths']['max'], episodes.lengths.max() - 1)
    self.assertAlmostEqual(report['returns']['mean'], np.mean(returns), 5)
    self.assertEqual(report['specs']['observation']['shape'], [6])
    self.assertEqual(report['audit']['successful_steps'], sum(returns))
    self.assertEqual(report['faults'] + report['hints'], [])

  @parameterized.parameters(np.float32, np.int64)
  def test_a_missing_episode_mark(self, dtype):
    episodes = data.line([0, 1, 2, 20, 21, 22])
    episodes = episodes.replace(observation=episodes.observation.astype(dtype))
    status, out, _ = self.inspect(episodes)
    self.assertEqual(status, 3)
    self.assertRegex(out, r'(?s)Fault: .* jumps .*episode 0, frame 2\n')

  def test_a_missing_mark_among_transitions(self):
    now, zeros = np.array([0.0, 1, 20, 21]), np.zeros(4)
    np.savez(
      self.folder / 'in.npz',
      observations=now,
      next_observations=now + 1,
      **dict.fromkeys(('actions', 'rewards', 'terminals'), zeros),
    )
    report = self.report(self.folder / 'in.npz')
    self.assertEqual(_kinds(report['faults']), ['unmarked_end'])

  def test_nan_and_infinity_have_a_file_and_a_place(self):
    clean = data.lines([0, 1, 2], [0, 1, 2, 3], [0, 1])
    observation, reward = clean.observation.copy(), clean.reward.copy()
    observation[5, 0], reward[7] = np.nan, np.inf
    self.saved(clean, 'a.npz')
    self.saved(clean.replace(observation=observation, reward=reward), 'b.npz')
    report = self.report(self.folder / '*.npz', *_LINE, f'--plot={self.png}')
    self.assertEqual(
      [(f['kind'], f['field'], _places(f)) for f in report['faults']],
      [('nan', 'observation', [(1, 2)]), ('infinity', 'reward', [(2, 0)])],
    )
    self.assertEndsWith(report['faults'][0]['places'][0]['file'], 'b.npz')
    self.assertEqual(report['audit']['episodes'], 4)

  def test_discounts_and_extras(self):
    episodes = data.line([0, 1, 2, 3]).replace(
      discount=np.array([0, 2, 1, 1], np.float32),
      extras={'speed': np.full(4, np.nan)},
    )
    report = self.report(episodes)
    self.assertEqual(_kinds(report['faults']), ['discount'])
    self.assertEqual(_kinds(report['hints']), ['early_termination', 'nan'])
    self.assertIsNone(report['specs']['extras/speed']['mean'])

  def test_a_time_limit_unless_those_are_successes(self):
    episodes = data.lines(*[[0, 1, 2]] * 3, goal=2, discount=0.0)
    (hint,) = self.report(episodes)['hints']
    self.assertIn('--time_limit=2', hint['message'])
    self.assertEmpty(self.report(episodes, *_LINE)['hints'])

  def test_the_audit(self):
    report = self.report(_SAMPLE, '--goal_size=2', '--tolerance=0.3')
    self.assertEqual(_kinds(report['faults']), ['audit'])
    self.assertGreater(report['audit']['differing_rewards'], 0)
    report = self.report(data.lines([0, 1, 2], [0, 2, 1], goal=1), *_LINE)
    self.assertEmpty(report['faults'])
    self.assertEqual(report['audit']['went_on_after_success'], 1)
    self.assertEqual(report['audit']['success_rate'], 0.5)

  def test_unsafe_labels(self):
    episodes = data.lines([0, 0, 0, 1], [0, 1, 0], [0, 0])
    labelled = relabel.apply(relabel.UnsafeLabels(0, horizon=3), episodes)
    self.assertEqual(
      self.report(labelled)['unsafe'],
      {
        'key': 0,
        'frames': 2,
        'episodes': 2,
        'episodes_ending': 1,
        'discounted_frames': 2,
      },
    )

  def test_no_episodes(self):
    report = self.report(data.line([0, 1])[:0], *_LINE, f'--plot={self.png}')
    self.assertEqual(_kinds(report['faults']), ['empty'])

  @parameterized.parameters(
    ('--input=missing.npz', 'No such file'),
    ('--goal_size=9', 'too few'),
    ('--success_fn=a:b', 'without --reward_fn'),
    ('--goal_dims=0', 'pass --tolerance'),
    ('--unsafe_key=0', 'unsafe label'),
    ('--plot=out.npz', 'in .png'),
    ('--output=x', 'Unknown'),
  )
  def test_a_bad_call(self, flag, message):
    status, out, err = self.inspect(_SAMPLE, flag)
    self.assertEqual((status, out), (1, ''))
    self.assertRegex(err, rf'\Arelabel-inspect: error: .*{message}.*\n\Z')

  def test_a_reward_is_audited_under_the_layout_that_is_found(self):
    right, wrong = (self.report(_SAMPLE, f'--tolerance={x}') for x in (0.1, 1))
    self.assertEqual(right['audit']['successful_steps'], 11)
    self.assertEqual(
      (right['faults'], _kinds(wrong['faults'])), ([], ['audit'])
    )

  def test_names_stay_plain_text(self):
    episodes = data.line([0, 1]).replace(extras={'\x1b[2J': np.zeros(2)})
    path = self.saved(episodes, '$\\bad{$\x1b.npz')
    status, out, err = self.inspect(path, f'--plot={self.png}')
    self.assertEqual((status, err), (0, ''))
    self.assertIn(r'extras/\x1b[2J', out)
    self.assertNotIn('\x1b', out)
    self.assertStartsWith(self.png.read_bytes(), b'\x89PNG')

  def test_tensorflow_and_matplotlib_are_not_loaded(self):
    code = (
      'import sys; from bin import relabel_inspect; '
      'status = relabel_inspect.run(); '
      'sys.exit(status or bool({"tensorflow", "matplotlib"} & {*sys.modules}))'
    )
    result = subprocess.run(
      [sys.executable, '-c', code, f'--input={_SAMPLE}', *_TABLETOP],
      cwd=_ROOT,
      capture_output=True,
    )
    self.assertEqual(result.returncode, 0, result.stderr)

  def public(self, name):
    if not os.environ.get('RELABEL_DATA'):
      self.skipTest('RELABEL_DATA is not set.')
    return os.path.join(os.environ['RELABEL_DATA'], name)

  @parameterized.parameters(
    'earl/*.pkl',
    'd4rl/antmaze-umaze-v0.hdf5',
    'd4rl/antmaze-medium-diverse-v0.hdf5',
    'minari/door/human-v2',
    'tf_agents/door-human-v0_0.tfrecord',
    'tf_agents/antmaze-medium-play-v0_0.tfrecord',
  )
  def test_public_data_has_no_jumps(self, name):
    self.assertNotIn('jump', _kinds(self.report(self.public(name))['faults']))

  def test_public_data_with_no_rewards(self):
    path = self.public('fetch/data_fetch_random_10.npz')
    report = self.report(path, '--tolerance=0.05')
    self.assertEmpty(report['faults'])
    self.assertEqual(_kinds(report['hints']), ['unscored'])
    self.assertEqual(report['audit']['successful_steps'], 211)


if __name__ == '__main__':
  absltest.main()
