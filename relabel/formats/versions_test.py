"""What earlier releases wrote must load, and what later ones write must not."""

import json
import pathlib
import shutil
import tempfile

import numpy as np
import scipy.io
from absl.testing import absltest, parameterized

from relabel.episodes import assembly, errors
from relabel.episodes.episodes import Episodes
from relabel.formats import files
from relabel.testing import damage, data

_DATA = pathlib.Path(__file__).parents[2] / 'testdata'


def _stored():
  """What the files in testdata/ were saved from. Never change either."""
  return assembly.from_steps(
    [2, 3],
    observation={'at': np.arange(5, dtype=np.float32)},
    action=np.int32([1, 2, 3, 4, 5]),
    reward=np.float32([0, 1, -1, -2, 0]),
    terminated=np.array([True, False]),
    extras={'wind': np.int16([5, 6, 7, 8, 9])},
    facts={'mass': np.array([0.5, 2.0])},
  )


def _stored_v2():
  """What minari_v2 was saved from: it has reset rows and real last values."""
  episodes = _stored()
  return episodes.replace(
    action=np.arange(6, dtype=np.int32),
    extras={**episodes.extras, 'infos': {'cost': np.arange(6.0)}},
    facts={**episodes.facts, 'reset_infos/cost': np.array([-1.0, -2.0])},
  )


class VersionsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )

  def variables(self, path):
    held = scipy.io.loadmat(path)
    return {name: value for name, value in held.items() if name[0] != '_'}

  @parameterized.parameters('format_v1.mat', 'minari_v1', 'rlds_v1')
  def test_everything_is_restored(self, name):
    damage.assert_same(files.load(_DATA / name), _stored())

  def test_minari_v2_is_restored(self):
    damage.assert_same(files.load(_DATA / 'minari_v2'), _stored_v2())

  @parameterized.parameters(('minari_v1', _stored), ('minari_v2', _stored_v2))
  def test_mapped_infos_stay_on_their_frames(self, name, stored):
    got = files.load(_DATA / name, columns={'extras/gust': 'infos/wind'})
    np.testing.assert_array_equal(got.extras['gust'], stored().extras['wind'])
    np.testing.assert_array_equal(got.action, stored().action)

  @parameterized.parameters('checkpoint_v1', 'filler_v1.tfrecord')
  def test_frames_and_filler_are_restored(self, name):
    got = files.load(_DATA / name)
    self.assertEqual(got.facts['filler'].tolist(), [True, False])
    damage.assert_same(got, _stored().replace(extras={}, facts={}))

  @parameterized.parameters(
    ('checkpoint', 'buffer.json'),
    ('minari', 'data/metadata.json'),
    ('rlds', 'metadata.json'),
  )
  def test_a_newer_folder_is_refused(self, kind, name):
    with data.caught():
      files.save(_stored(), self.folder, format=kind)
    held = json.loads((self.folder / name).read_text())
    entry = held.get('relabel', held)
    newest = 2 if kind == 'minari' else 1
    self.assertEqual(entry['version'], newest)
    for version, message in (
      (newest + 1, 'Upgrade relabel'),
      ('1', 'whole number'),
    ):
      entry['version'] = version
      (self.folder / name).write_text(json.dumps(held))
      with self.assertRaisesRegex(errors.InputError, message):
        files.load(self.folder)

  def test_a_newer_mat_is_refused(self):
    path = self.folder / 'new.mat'
    files.save(_stored(), path)
    held = self.variables(path)
    entry = json.loads(held['structure'].item())
    self.assertEqual(entry['version'], 1)
    held['structure'] = json.dumps({**entry, 'version': 2})
    scipy.io.savemat(path, held)
    with self.assertRaisesRegex(errors.InputError, 'Upgrade relabel'):
      files.load(path)

  def test_a_mat_without_structure_keeps_its_ends(self):
    held = self.variables(_DATA / 'format_v1.mat')
    del held['structure']
    scipy.io.savemat(self.folder / 'edited.mat', held)
    want = _stored()
    want = want.replace(
      observation={'at': want.observation['at'][:, None]},
      action=want.action[:, None],
      extras={'wind': want.extras['wind'][:, None]},
    )
    damage.assert_same(files.load(self.folder / 'edited.mat'), want)

  def test_boundary_terminates_applies_to_a_mat(self):
    frames = data.line([0, 1, 2]).frames._replace(
      discount=np.float32([1, 1, 0])
    )
    path = self.folder / 'late.mat'
    files.save(Episodes(frames, [3]), path)
    self.assertEqual(files.load(path).discount.tolist(), [1, 1, 0])
    self.assertEqual(files.load(path, boundary_terminates=True).discount[1], 0)

  @parameterized.parameters(
    ('minari', 'data/metadata.json'), ('rlds', 'metadata.json')
  )
  def test_only_our_own_folder_is_replaced(self, kind, name):
    path = self.folder / 'set-v0'
    shutil.copytree(_DATA / f'{kind}_v1', path, copy_function=shutil.copyfile)
    files.save(data.line([0, 1]), path, format=kind)
    held = json.loads((path / name).read_text())
    del held['relabel']
    text = json.dumps({**held, 'author': 'someone'})
    (path / name).write_text(text)
    with self.assertRaisesRegex(errors.InputError, 'no mark that relabel'):
      files.save(_stored(), path, format=kind)
    self.assertEqual((path / name).read_text(), text)


if __name__ == '__main__':
  absltest.main()
