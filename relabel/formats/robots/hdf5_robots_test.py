"""The HDF5 formats of robots, on files laid out as their writers do."""

import io
import json
import os
import pathlib
import tempfile
import tracemalloc

import h5py
import numpy as np
from absl.testing import absltest, parameterized
from PIL import Image

import relabel
from relabel.formats import base, files
from relabel.testing import damage, data


def _column(*values):
  return np.array(values, np.float32)[:, None]


def _flat(array):
  return array.ravel().tolist()


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    folder = tempfile.TemporaryDirectory()
    self.addCleanup(folder.cleanup)
    self.folder = pathlib.Path(folder.name)
    self.path = self.folder / 'set.hdf5'

  def write(self, groups, mode='w'):
    """Takes arrays by group and by name. `@name` is an attribute."""
    with h5py.File(self.path, mode) as file:
      for name, arrays in groups.items():
        group = file.require_group(name)
        for key, value in arrays.items():
          (group.attrs if key[0] == '@' else group)[key.lstrip('@')] = value

  def load(self, warns=None, **options):
    """Loads whole and in the smallest chunks, with one warning or none."""
    with data.caught() as texts:
      got = relabel.load(self.path, **options)
    self.assertLen(texts, int(bool(warns)), texts)
    if warns:
      self.assertRegex(texts[0], warns)
    with data.caught():
      small = base.Options(chunk_bytes=1, **options)
      parts = [chunk.episodes for chunk in files.read(str(self.path), small)]
    damage.assert_same(relabel.Episodes.concatenate(parts), got)
    return got

  def refuses(self, message):
    with self.assertRaisesRegex(relabel.InputError, message) as caught:
      relabel.load(self.path)
    self.assertNotIn('damaged at', str(caught.exception))

  def ends(self, got):
    return got.discount[got.boundaries - 1].tolist()


class ManiSkillTest(_Case):
  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'needs public data')
  def test_public_file(self):
    self.path = pathlib.Path(
      os.environ['RELABEL_DATA'], 'maniskill/trajectory.h5'
    )
    got = self.load()
    self.assertEqual(got.lengths.tolist(), [51, 51])
    self.assertEqual(got.facts['success'].tolist(), [False, False])
    self.assertTrue(got.discount.all())
    with h5py.File(self.path) as file:
      for ours, key in (
        (got.observation[51:], 'obs'),
        (got.action[51:-1], 'actions'),
        (got.reward[51:-1], 'rewards'),
      ):
        np.testing.assert_array_equal(ours, file['traj_1'][key])

  @parameterized.parameters('obs/agent/qpos', 'env_states/agent/qpos')
  def test_groups_ends_and_no_rewards(self, key):
    def episode(terminated):
      return {
        key: _column(0, 1, 3, 6),
        'actions': _column(1, 2, 3),
        'terminated': np.array(terminated, bool),
        'success': np.array(terminated, bool),
        'truncated': [False, False, True],
      }

    self.write(
      {
        'traj_10': episode([0, 1, 0]),
        'traj_10/obs': {},
        'traj_2': episode([0, 1, 1]),
      }
    )
    got = self.load()
    self.assertEqual(_flat(got.observation['agent']['qpos']), [0, 1, 3, 6] * 2)
    self.assertEqual(_flat(got.action), [1, 2, 3, 3] * 2)
    self.assertEqual(got.discount.tolist(), [1, 1, 0, 1, 1, 1, 1, 1])
    self.assertEqual(got.facts['success'].tolist(), [True, False])


class LiberoTest(_Case):
  def test_an_observation_follows_its_action(self):
    demo = {
      'states': _column(0, 1, 3),
      'actions': _column(1, 2, 3),
      'obs/ee_pos': _column(1, 3, 6),
      'rewards': np.uint8([0, 0, 1]),
      'dones': np.uint8([0, 0, 1]),
    }
    info = json.dumps({'language_instruction': 'open it'})
    about = {'@bddl_file_name': 'a.bddl', '@problem_info': info}
    self.write({'data': about, 'data/demo_0': demo, 'data/demo_1': demo})
    got = self.load()
    self.assertEqual(_flat(got.observation['ee_pos']), [1, 3, 6] * 2)
    self.assertEqual(_flat(got.action[:2]), [2, 3])
    self.assertEqual(got.reward.tolist(), [0, 1, 0] * 2)
    self.assertEqual(_flat(got.extras['states'][:2]), [1, 3])
    self.assertEqual(got.extras['task'].tolist(), ['open it'] * 6)
    self.assertLen(set(map(id, got.extras['task'])), 1)
    self.assertEqual(
      self.ends(self.load(columns={'terminals': 'dones'})), [0, 0]
    )
    got = self.load(columns={'observations': 'states'})
    self.assertEqual(_flat(got.observation[:3]), [0, 1, 3])
    self.assertEqual(_flat(got.action[:3]), [1, 2, 3])
    got = self.load(columns={'observations/s': 'states'})
    self.assertEqual(_flat(got.observation['s'][:3]), [0, 1, 3])
    self.assertEqual(_flat(got.action[:3]), [1, 2, 3])
    mixed = {'observations/s': 'states', 'observations/e': 'obs/ee_pos'}
    with self.assertRaisesRegex(relabel.InputError, 'only one of them'):
      relabel.load(self.path, columns=mixed)


class AlohaFolderTest(_Case):
  def episode(self, number, rows=3, **more):
    self.path = self.folder / f'episode_{number}.hdf5'
    steps = _column(1, 2, 3)[:rows]
    self.write({'/': {'observations/qpos': steps, 'action': steps, **more}})

  def test_done_and_rewards_are_judged_for_the_folder(self):
    for i, reward in enumerate([[0, 0, 1], [0, 2, 4], [0, 2, 4]]):
      self.episode(i, reward=reward, done=[False, False, True])
    for path in (self.folder, self.folder / '*.hdf5'):
      with data.caught() as texts:
        self.assertEqual(self.ends(relabel.load(path)), [1, 1, 1])
      self.assertLen(texts, 1)
    got = relabel.load(self.folder, columns={'terminals': 'done'})
    self.assertEqual(self.ends(got), [0, 0, 0])
    self.assertEqual(got.reward.sum(), 13)

  def test_empty_files_and_success_in_some(self):
    for i, rows in enumerate([0, 3, 3, 3, 0]):
      self.episode(i, rows, **({'@success': True} if i == 2 else {}))
    with data.caught() as texts:
      got = relabel.load(self.folder)
    self.assertLen(texts, 1)
    self.assertEqual(got.facts['success'].tolist(), [False, True, False])
    self.assertEqual(got.fragments['lone_boundary'], 2)
    self.refuses('no steps')

  def test_an_unusual_type_is_no_damage(self):
    self.episode(0)
    with h5py.File(self.path, 'a') as file:
      space = h5py.h5s.create_simple((3,))
      h5py.h5d.create(file.id, b'time', h5py.h5t.UNIX_D32LE, space)
    self.refuses('delete it')
    with h5py.File(self.path, 'a') as file:
      del file['time']
    self.assertLen(self.load(), 1)


class IsaacLabTest(_Case):
  def demo(self, **more):
    return {
      'initial_state/robot/pose': _column(0),
      'states/robot/pose': _column(1, 3, 6),
      'actions': _column(1, 2, 3),
      **more,
    }

  def test_an_empty_demonstration_and_success(self):
    groups = {
      f'data/demo_{i}': self.demo(obs=_column(0, 1, 3), **{'@success': i < 3})
      for i in range(13)
    }
    groups['data/demo_0'] = {
      'initial_state/robot/pose': _column(0),
      '@num_samples': 0,
    }
    self.write(groups)
    got = self.load()
    self.assertEqual(+got.fragments, {'lone_boundary': 1, 'cut_short': 12})
    self.assertEqual(got.facts['success'].tolist(), [True] * 2 + [False] * 10)
    np.testing.assert_array_equal(
      got.extras['states']['robot']['pose'], got.observation
    )

  def test_states_as_observations_and_with_no_initial_state(self):
    demo = self.demo(obs=_column(0, 1, 3))
    self.write({'data/demo_0': demo})
    got = self.load(columns={'observations': 'states'})
    self.assertEqual(_flat(got.observation['robot']['pose']), [0, 1, 3, 6])
    self.write({'data/demo_0': demo | {'states/door': _column(4, 5, 6)}})
    self.assertEqual(
      _flat(self.load().extras['next_states']['door']), [4, 5, 6]
    )

  def test_states_as_next_observations(self):
    self.write({'data/demo_0': self.demo(**{'obs/q': _column(0, 1, 3)})})
    got = self.load(columns={'next_observations/q': 'states/robot/pose'})
    self.assertEqual(_flat(got.observation['q']), [0, 1, 3, 6])

  def test_states_are_from_after_the_step(self):
    self.write({'data/demo_0': self.demo()})
    got = self.load()
    self.assertEqual(_flat(got.observation['robot']['pose']), [0, 1, 3, 6])
    self.assertEqual(_flat(got.action[:3]), [1, 2, 3])


class EpisodeFileTest(_Case):
  @parameterized.parameters('raw', 'padded', 'strings')
  def test_aloha(self, kind):
    images = np.zeros((3, 8, 8, 3), np.uint8)
    images[..., 0] = np.array([50, 120, 250])[:, None, None]
    encoded = []
    for image in images:  # OpenCV takes the first channel for blue.
      Image.fromarray(image[..., ::-1]).save(file := io.BytesIO(), 'JPEG')
      encoded.append(file.getvalue())
    padded = np.array(encoded, 'S900')
    arrays = {
      'observations/qpos': _column(0, 1, 3),
      'observations/images/top': {
        'raw': images,
        'padded': padded.view(np.uint8).reshape(3, -1),
        'strings': padded,
      }[kind],
      'action': _column(1, 2, 3),
      'compress_len': [list(map(len, encoded))],
      'language_instruction': 'fold it',
    }
    for number in (10, 2):
      self.path = self.folder / f'episode_{number}.hdf5'
      self.write({'/': {**arrays, '@success': number == 2}})
    got = self.load()
    self.assertEqual(_flat(got.action), [1, 2, 3])
    self.assertEqual(got.extras['task'].tolist(), ['fold it'] * 3)
    np.testing.assert_allclose(got.observation['images']['top'], images, atol=4)
    for path in (self.folder / '*.hdf5', self.folder):
      got = relabel.load(path)
      self.assertEqual(_flat(got.observation['qpos']), [0, 1, 3] * 2)
      self.assertEqual(got.facts['success'].tolist(), [True, False])

  def test_the_base_action_of_mobile_aloha(self):
    arrays = {'action': _column(1, 2), 'base_action': _column(3, 4)}
    self.write({'/': {'observations/qpos': _column(0, 1), **arrays}})
    mapping = {'actions/arms': 'action', 'actions/base': 'base_action'}
    self.assertEqual(_flat(self.load(columns=mapping).action['base']), [3, 4])

  @parameterized.parameters(3, 4)
  def test_obs_and_acs_as_from_npz(self, rows):
    arrays = {'obs': _column(0, 1, 3, 6)[:rows], 'acs': _column(1, 2, 3)}
    self.write({'/': arrays})
    np.savez(self.folder / 'a.npz', **arrays)
    damage.assert_same(self.load(), relabel.load(self.folder / 'a.npz'))
    self.write({'/': {'@success': True, '@task': 'go'}}, 'a')
    got = self.load()
    self.assertEqual(got.facts['success'].tolist(), [True])
    self.assertEqual(got.extras['task'].tolist(), ['go'] * rows)


class RobomimicTest(_Case):
  def demo(self, last=6, rewards=(0, 0, 0), dones=(0, 0, 1)):
    return {
      'obs/flat': _column(0, 1, 3),
      'next_obs/flat': _column(1, 3, last),
      'actions': _column(1, 2, 3),
      'rewards': np.array(rewards, float),
      'dones': np.array(dones),
    }

  def test_a_copied_last_observation(self):
    self.write({'data/demo_0': self.demo(3), 'data/demo_1': self.demo(3)})
    got = self.load()
    self.assertEqual(_flat(got.observation['flat']), [0, 1, 3] * 2)
    self.assertEqual(+got.fragments, {'cut_short': 2})
    self.write({'data/demo_2': self.demo()}, 'a')
    self.assertEqual(self.load().lengths.tolist(), [4, 4, 4])

  @parameterized.parameters(
    ((0, 0, 0), (0, 0, 1), None),
    ((-1, -1, -1), (-1, -1, 0), None),
    ((0.1, 0.2, 0.3), (0.1, 1, 1), 'last two rows'),
  )
  def test_dones_at_every_end(self, failed, solved, warns):
    self.write(
      {
        'data/demo_0': self.demo(rewards=failed),
        'data/demo_1': self.demo(rewards=solved, dones=(0, bool(warns), 1)),
      }
    )
    self.assertEqual(self.ends(self.load()), [1, 1])
    got = self.load(warns, columns={'terminals': 'dones'})
    self.assertEqual(self.ends(got), [1, 0])

  def test_language(self):
    meta = {'@ep_meta': json.dumps({'lang': 'lift it'})}
    self.write({'data/demo_0': self.demo() | meta})
    self.assertEqual(self.load().extras['task'].tolist(), ['lift it'] * 4)

  def test_unusual_files_are_not_called_damaged(self):
    self.write({'data/demo_0': self.demo(), 'data': {'demo_1': [1]}})
    self.refuses('demo_1 should be a group')
    self.write({'data/demo_0': self.demo() | {'x': h5py.SoftLink('/no')}})
    self.refuses('x is a link that leads to no array')
    link = {'x': h5py.SoftLink('/data/demo_0/actions')}
    self.write({'data/demo_0': self.demo() | link})
    self.assertEqual(_flat(self.load().extras['x'][:3]), [1, 2, 3])
    with h5py.File(self.path, 'a') as file:
      packed = file.create_dataset(
        'data/demo_0/y', (3,), 'u1', compression=399, allow_unknown_filter=True
      )
      packed.id.write_direct_chunk((0,), b'abc')
    self.refuses('y is compressed with the HDF5 filter 399')


class LimitsTest(_Case):
  def peak(self, function):
    tracemalloc.start()
    try:
      function()
      return tracemalloc.get_traced_memory()[1]
    finally:
      tracemalloc.stop()

  @parameterized.parameters('x{}', 'data/demo_0/x{}', 'data/demo_{}/obs')
  def test_many_links_to_one_array(self, pattern):
    with h5py.File(self.path, 'w') as file:
      array = file.create_dataset('observations', (4, 1 << 23), 'u1')
      for number in range(100):
        file[pattern.format(number)] = array
        parent = file[os.path.dirname(pattern.format(number)) or '/']
        if 'actions' not in parent:
          parent['actions'] = np.zeros(4)
    self.assertLess(self.peak(lambda: self.refuses('many links')), 1 << 29)

  def test_repeated_text_is_stored_once(self):
    with h5py.File(self.path, 'w') as file:
      file['data/demo_0/obs'] = file['data/demo_0/actions'] = np.zeros(1000)
      file.create_dataset(
        'data/demo_0/note', (1000,), 'S100000', chunks=(1,), compression='lzf'
      )[:] = b'x' * 100_000
      file['data'].attrs['task'] = 'y' * 1_000_000
    self.assertLess(self.peak(self.load), 30 << 20)
    self.assertEqual(self.load().extras['note'][999], b'x' * 100_000)


if __name__ == '__main__':
  absltest.main()
