"""No mark of an episode's end, and no mapped name, is passed over silently."""

import os
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import errors
from relabel.formats import base, files
from relabel.jobs import file_job
from relabel.testing import data

_ROWS = np.arange(6)
_SHORT = {'obs': _ROWS, 'acs': _ROWS}
_LONG = {'observations': _ROWS, 'actions': _ROWS}
_MIDDLE, _END = _ROWS == 2, _ROWS == 5
_BOTH = _MIDDLE | _END


def _terminated(episodes):
  return (episodes.discount[episodes.boundaries - 1] == 0).tolist()


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )

  def load(self, arrays, columns=None, warns=None):
    np.savez(self.folder / 'in.npz', **arrays)
    with data.caught() as texts:
      episodes = files.load(self.folder / 'in.npz', columns=columns)
    if warns:
      self.assertRegex(' '.join(texts), warns)
    else:
      self.assertEmpty(texts)
    return episodes


class MarksTest(_Case):
  @parameterized.product(
    fields=(
      _SHORT,
      _LONG,
      {**_SHORT, 'done': _END},
      {**_SHORT, 'next_obs': _ROWS + 1 + 7 * _BOTH},
      {**_LONG, 'next_observations': _ROWS + 1 + 7 * _BOTH},
    ),
    marks=(('terminated', 'truncated'), ('terminations', 'truncations')),
  )
  def test_gymnasium(self, fields, marks):
    is_closed = any(name.startswith('next_') for name in fields)
    got = self.load(
      {**fields, 'reward': _ROWS, marks[0]: _END, marks[1]: _MIDDLE},
      warns=None if is_closed else 'last row is left out',
    )
    self.assertEqual(got.observation[got.starts].tolist(), [0, 3])
    self.assertEqual(_terminated(got), [False, True])
    self.assertEqual(got.reward[got.starts + 1].tolist(), [1, 4])

  @parameterized.product(
    fields=(
      {**_SHORT, 'done': _END},
      {**_SHORT, 'episode_sizes': [6]},
      {**_LONG, 'timeouts': _END},
    ),
    name=('episode_starts', 'is_last'),
  )
  def test_other_marks_get_a_warning(self, fields, name):
    self.load({**fields, name: _BOTH}, warns=f'{name} may mark')
    got = self.load({**fields, name: _BOTH}, {f'extras/{name}': name})
    self.assertEqual(list(got.extras), [name])

  def test_two_spellings_are_refused(self):
    with self.assertRaisesRegex(errors.InputError, 'both timeouts and trunc'):
      self.load({**_LONG, 'timeouts': _END, 'truncated': _BOTH})

  @parameterized.parameters('terminals', 'terminated', 'done', 'truncated')
  def test_an_end_inside_an_episode_is_refused(self, name):
    with self.assertRaisesRegex(errors.InputError, 'row 2 of episode 0'):
      self.load({**_SHORT, 'episode_sizes': [6], name: _BOTH})
    vector = {'obs': np.ones((6, 2, 3)), 'acs': np.ones((6, 2, 1))}
    with self.assertRaisesRegex(errors.InputError, 'row 0 of episode 2'):
      self.load({**vector, name: np.stack([_MIDDLE] * 2, axis=1)})

  @parameterized.parameters(
    ([0, 1],), ([[0, 0], [0, 1]],), ([[0] * 3, [0, 0, 1]],)
  )
  def test_baselines_terminations(self, terminals):
    arrays = {'obs': np.ones((2, 3, 1)), 'acs': np.ones((2, 2, 1))}
    got = self.load({**arrays, 'terminals': terminals})
    self.assertEqual(_terminated(got), [False, True])

  def test_next_obs_closes_episodes_of_given_sizes(self):
    arrays = {**_SHORT, 'next_obs': [1, 2, 9, 4, 5, 8], 'done': _BOTH}
    got = self.load({**arrays, 'episode_sizes': [3, 3]})
    self.assertEqual(got.observation.tolist(), [0, 1, 2, 9, 3, 4, 5, 8])
    self.assertEqual(list(got.extras), ['done'])
    self.assertEmpty(got.fragments)
    by_episode = {k: np.reshape(v, (2, 3, 1)) for k, v in arrays.items()}
    self.assertEqual(
      self.load(by_episode).observation.ravel().tolist(),
      got.observation.tolist(),
    )
    with self.assertRaisesRegex(errors.InputError, 'next_obs is not the'):
      self.load({**arrays, 'done': _END, 'episode_sizes': [6]})


class TerminalsTest(_Case):
  def test_ogbench_or_d4rl(self):
    arrays = {**_LONG, 'terminals': _BOTH}
    for more, columns, warns, want in (
      ({}, None, 'read as OGBench', False),
      ({'qpos': _ROWS}, None, None, False),
      ({}, {'timeouts': 'terminals'}, None, False),
      ({}, {'terminals': 'terminals'}, None, True),
      ({'reward': _ROWS}, None, None, True),
    ):
      got = self.load({**arrays, **more}, columns, warns)
      self.assertEqual(_terminated(got), [want] * 2)

  def test_success_or_termination(self):
    run = _MIDDLE | (_ROWS == 1)
    for marks, more, columns, warns, want in (
      (_MIDDLE, {}, None, 'read as terminations', [True, False]),
      (_MIDDLE, {'infos/goal': _ROWS}, None, None, [False]),
      (_MIDDLE, {}, {'extras/terminals': 'terminals'}, None, [False]),
      (_ROWS < 0, {}, None, None, [False]),
      (run, {}, None, None, [False]),
      (run, {}, {'terminals': 'terminals'}, None, [True, True, False]),
    ):
      arrays = {'rewards': marks, 'terminals': marks, 'timeouts': _END}
      got = self.load({**_LONG, **arrays, **more}, columns, warns)
      self.assertEqual(_terminated(got), want)
      self.assertEqual(got.extras.keys() - {'infos'}, {'terminals'})

  def test_public_shards_merge(self):
    if not os.environ.get('RELABEL_DATA'):
      self.skipTest('RELABEL_DATA is not set.')
    got = files.load(os.path.join(os.environ['RELABEL_DATA'], 'd4rl/*.hdf5'))
    self.assertEqual(got.lengths.tolist(), [67, 701, 701])


class PathsAndTargetsTest(_Case):
  def test_a_mistyped_target(self):
    arrays = {**_SHORT, 'over': _BOTH}
    self.load(arrays, {'terminal': 'over'}, 'Did you mean terminals')
    self.load(arrays, {'zzz': 'over'}, 'It knows observations')

  def test_extras_as_a_target_in_a_folder(self):
    files.save(data.line([0, 1]), self.folder / 'set', format='minari')
    with data.caught() as texts:
      got = files.load(self.folder / 'set', columns={'extras/pay': 'rewards'})
    self.assertEmpty(texts)
    self.assertIn('pay', got.extras)

  def test_a_format_that_contradicts_the_name(self):
    with self.assertRaisesRegex(errors.InputError, 'contradicts'):
      files.save(data.line([0, 1]), self.folder / 'zz.npz', format='mat')

  def test_a_glob_leaves_out_the_output(self):
    files.save(data.line([0, 1]), self.folder / 'ant1.npz')
    output = str(self.folder / 'ant_all.npz')

    def copy(*inputs):
      paths = [str(self.folder / name) for name in inputs]
      file_job.run(paths, output, options=base.Options(), overwrite=True)
      return len(files.load(output))

    self.assertEqual(copy('ant*.npz'), 1)
    with self.assertWarnsRegex(errors.RelabelWarning, 'matches the output'):
      self.assertEqual(copy('ant*.npz'), 1)
    self.assertEqual(copy('ant1.npz', 'ant_all.npz'), 2)
    with self.assertRaisesRegex(errors.InputError, 'only the output'):
      copy('ant_*.npz')


if __name__ == '__main__':
  absltest.main()
