"""Marks mean what the program that wrote them meant."""

import json
import os
import pathlib

import numpy as np
import pyarrow as pa
from absl.testing import absltest, parameterized

from relabel.episodes import errors
from relabel.formats import files
from relabel.testing import data

_KEY = 'TimeLimit.truncated'


class MarksTest(parameterized.TestCase):
  def load(self, arrays, **options):
    path = os.path.join(self.create_tempdir(), 'log.npz')
    np.savez(path, **arrays)
    with data.caught() as self.warnings:
      return files.load(path, **options)

  @parameterized.parameters(False, True)
  def test_masks_decide_bootstrapping(self, compact):
    state = np.float32([0, 1, 2, 3, 10, 11, 12, 13])
    arrays = {
      'terminals': np.float32([0, 0, 1, 1] * 2),
      'valids': state % 10 < 3,
    }
    if not compact:
      state = state[state % 10 < 3]
      arrays = {'terminals': state % 10 == 2, 'next_observations': state + 1}
    masks = np.float32(~np.isin(state, (1, 12, 13)))
    arrays.update(observations=state, actions=state, masks=masks)
    got = self.load({**arrays, 'rewards': -masks})
    self.assertEmpty(self.warnings)
    self.assertEqual(got.observation.tolist(), [0, 1, 2, 3, 10, 11, 12, 13])
    self.assertEqual(got.discount.tolist(), [1, 0, 1, 1, 1, 1, 0, 1])
    self.assertEqual(got.reward.tolist(), [-1, 0, -1, 0, -1, -1, 0, 0])

  def test_oracle_data_never_terminates(self):
    state = np.float32([0, 1, 10, 11])
    arrays = dict.fromkeys(('observations', 'actions', 'oracle_reps'), state)
    arrays.update(next_observations=state + 1, terminals=state % 10)
    got = self.load(arrays)
    self.assertEmpty(self.warnings)
    self.assertEqual(got.discount.tolist(), [1] * 6)
    self.assertIn('oracle_reps', got.extras)

  @parameterized.product(is_folder=(False, True), in_every_info=(False, True))
  def test_imitation_marks_every_end(self, is_folder, in_every_info):
    other = {_KEY: False} if in_every_info else {}
    infos = [[other, other if i == 3 else {_KEY: True}] for i in range(10)]
    held = {'obs': [[0, 1, 2]] * 10, 'acts': [[0, 1]] * 10}
    if is_folder:
      folder = pathlib.Path(self.create_tempdir())
      held['infos'] = [list(map(json.dumps, steps)) for steps in infos]
      table = pa.table({**held, 'terminal': [True] * 10})
      with pa.ipc.new_stream(str(folder / 'a.arrow'), table.schema) as writer:
        writer.write_table(table)
      for name, value in (
        ('state', {'_data_files': [{'filename': 'a.arrow'}]}),
        ('dataset_info', {'features': dict.fromkeys(table.column_names)}),
      ):
        (folder / f'{name}.json').write_text(json.dumps(value))
      got = files.load(folder)
    else:
      arrays = {k: np.ravel(v) for k, v in {**held, 'infos': infos}.items()}
      arrays.update(indices=range(2, 20, 2), terminal=[True] * 10)
      got = self.load(arrays)
      self.assertEmpty(self.warnings)
    ended = got.discount[got.boundaries - 1] == 0
    self.assertEqual(ended.nonzero()[0].tolist(), [3])

  @parameterized.parameters(
    ('obs', 'acs', {}),
    (
      'observations',
      'actions',
      {'terminals': [0] * 2000, 'rewards': [0] * 2000},
    ),
  )
  def test_joined_episodes_are_refused(self, seen, acted, more):
    rng = np.random.default_rng(0)
    moves = rng.uniform(-0.05, 0.05, (20, 100, 2))
    walks = rng.uniform(-1, 1, (20, 1, 2)) + moves.cumsum(axis=1) - moves
    arrays = {seen: walks.reshape(-1, 2), acted: moves.reshape(-1, 2), **more}
    with self.assertRaisesRegex(errors.InputError, '2,000 .*episode_rows=100'):
      self.load(arrays)
    got = self.load(arrays, episode_rows=100)
    np.testing.assert_array_equal([e.observation for e in got], walks)
    self.assertLen(self.load(arrays, episode_rows=2000), 1)

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'needs public data')
  def test_a_maze_with_no_resets_gets_no_advice(self):
    with data.caught() as texts:
      files.load(os.path.join(os.environ['RELABEL_DATA'], 'maze2d/*.hdf5'))
    self.assertEmpty(texts)


if __name__ == '__main__':
  absltest.main()
